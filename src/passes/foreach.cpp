// On the CPU, a `_foreach_` operator is a loop that calls the ordinary one for each tensor.
#include <algorithm>
#include <optional>

#include "passes/overloads.h"
#include "passes/passes.h"

namespace slipstream::passes {
namespace {

constexpr std::string_view kPrefix = "aten::_foreach_";

c10::TypePtr item_type(const c10::Argument& argument) {
  const auto list = argument.real_type()->cast<c10::ListType>();
  return list ? list->getElementType() : argument.real_type();
}

// An operator for one tensor, and where each of its arguments comes from.
struct Single {
  c10::OperatorHandle op;
  std::vector<std::optional<std::size_t>> positions;  // none for its default
};

std::optional<Single> single_for(const c10::FunctionSchema& schema) {
  std::string name = "aten::" + schema.name().substr(kPrefix.size());
  if (name == "aten::norm") name = "aten::linalg_vector_norm";
  const std::vector<c10::Argument>& given = schema.arguments();
  for (const c10::OperatorHandle& op : overloads_of(name)) {
    Single single{op};
    std::size_t next = 0;
    bool fits = op.schema().returns().size() == 1;
    for (const c10::Argument& argument : op.schema().arguments()) {
      const bool takes = next < given.size() && *item_type(given[next]) == *argument.real_type();
      fits &= !argument.is_out() && (takes || argument.default_value().has_value());
      single.positions.push_back(takes ? std::optional(next++) : std::nullopt);
    }
    if (fits && next == given.size()) return single;
  }
  return std::nullopt;
}

bool may_unroll(const ir::Graph& graph, const ir::Node& node) {
  if (!node.op || !node.op->schema().name().starts_with(kPrefix)) return false;
  const bool in_place = node.op->schema().name().ends_with('_');
  bool fits = graph[node.inputs[0]].kind == ir::ValueKind::List &&
              node.outputs.size() == (in_place ? 0 : 1);
  node.for_each_read(graph, [&](ir::ValueId id) {
    const ir::Value& value = graph[id];
    fits &= value.kind != ir::ValueKind::Tensor ||
            (is_plain(value.type) && !(value.type.requires_grad && node.grad_enabled));
  });
  return fits;
}

void unroll(ir::Graph& graph, const ir::Node& node, const Single& single) {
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
    const std::optional<Single> single =
        may_unroll(graph, node) ? single_for(node.op->schema()) : std::nullopt;
    if (single) {
      unroll(graph, node, *single);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
}

}  // namespace slipstream::passes
