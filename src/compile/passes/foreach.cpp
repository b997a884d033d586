// On the CPU, a `_foreach_` operator is a loop that calls the ordinary one for each tensor.
#include <algorithm>
#include <optional>

#include "compile/passes.h"
#include "ops/relatives.h"

namespace slipstream::compile {
namespace {

bool may_unroll(const ir::Graph& graph, const ir::Node& node) {
  if (!node.is(ops::Foreach)) return false;
  const bool in_place = node.is(ops::InPlace);
  bool fits = graph[node.inputs[0]].kind == ir::ValueKind::List &&
              node.outputs.size() == (in_place ? 0 : 1);
  node.for_each_read(graph, [&](ir::ValueId id) {
    const ir::Value& value = graph[id];
    fits &= value.kind != ir::ValueKind::Tensor ||
            (value.type.is_plain() && !(value.type.requires_grad && node.grad_enabled));
  });
  return fits;
}

void unroll(ir::Graph& graph, const ir::Node& node, const ops::Substitute& single) {
  const std::vector<ir::ValueId> selves = graph[node.inputs[0]].items;
  for (std::size_t index = 0; index < selves.size(); ++index) {
    ir::Node each{.op = single.op,
                  .effect = node.effect,
                  .grad_enabled = node.grad_enabled,
                  .site = node.site,
                  .bare = node.bare};
    for (std::size_t i = 0; i < single.positions.size(); ++i) {
      const std::optional<std::size_t> position = single.positions[i];
      if (!position) {
        each.inputs.push_back(graph.add_constant(
            single.op.schema().arguments()[i].default_value().value_or(c10::IValue())));
        continue;
      }
      const ir::ValueId given = node.inputs[*position];
      const ir::Value& value = graph[given];
      each.inputs.push_back(value.kind == ir::ValueKind::List ? value.items[index]
                            : value.constant.isList()
                                ? graph.add_constant(value.constant.toListRef()[index])
                                : given);
    }
    if (node.outputs.empty()) {
      each.writes = {selves[index]};
      ir::Value result = graph[selves[index]];
      each.outputs = {graph.add(std::move(result))};
    } else {
      each.outputs = {graph[node.outputs[0]].items[index]};
    }
    graph.nodes.push_back(std::move(each));
  }
}

}  // namespace

void unroll_foreach(ir::Graph& graph) {
  if (std::ranges::none_of(graph.nodes,
                           [&](const ir::Node& node) { return may_unroll(graph, node); }))
    return;
  for (ir::Node& node : std::exchange(graph.nodes, {})) {
    const std::optional<ops::Substitute> single =
        may_unroll(graph, node) ? ops::for_one_tensor(*node.op) : std::nullopt;
    if (single) {
      unroll(graph, node, *single);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
}

}  // namespace slipstream::compile
