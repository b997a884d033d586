#include "compile/graph_writer.h"

#include <algorithm>
#include <span>

namespace slipstream::compile {
namespace {

ops::Modes modes_of_expansion(const ir::Node& node, bool with_gradients) {
  ops::Modes modes = ops::Modes::current();
  modes.grad_enabled = with_gradients && !node.bare;
  modes.bare = node.bare;
  return modes;
}

}  // namespace

ir::ValueId GraphWriter::call(const ops::Operator& op, std::vector<ir::ValueId> inputs) {
  using Kind = ops::Result::Kind;
  if (failed_) return inputs[0];
  ir::Node node{.op = op,
                .inputs = std::move(inputs),
                .effect = op.is(ops::Seeded) && op.schema().argumentIndexWithName("generator")
                              ? ir::Effect::Draws
                              : ir::Effect::Pure,
                .grad_enabled = modes_.grad_enabled,
                .site = site_,
                .bare = modes_.bare,
                .derivable = true};
  for (const c10::Argument& rest : std::span(op.schema().arguments()).subspan(node.inputs.size()))
    node.inputs.push_back(value(rest.default_value().value_or(c10::IValue())));
  if (!require(typing_.derive(graph_, node, modes_) == ops::Verdict::Known) ||
      typing_.results()[0].kind == Kind::Same)
    return node.inputs[0];
  for (const ops::Result& result : typing_.results()) {
    node.outputs.push_back(
        result.kind == Kind::Undefined
            ? value(at::Tensor())
            : graph_.add({.kind = ir::ValueKind::Tensor,
                          .lineage = result.lineage,
                          .type = result.type,
                          .storage = result.kind == Kind::View ? graph_[node.inputs[0]].storage
                                                               : next_storage_++,
                          .offset = result.offset}));
  }
  return nodes_.emplace_back(std::move(node)).outputs[0];
}

Expansion::Expansion(ir::Graph& graph, const ir::Node& node, std::int32_t& next_storage,
                     bool with_gradients)
    : GraphWriter(graph, next_storage, modes_of_expansion(node, with_gradients)), node_(node) {
  site_ = node.site;
}

void Expansion::keep_writes() {
  if (failed()) return;
  nodes_.back().writes = node_.writes;
  nodes_.back().effect = node_.effect;
}

void Expansion::give_as(ir::ValueId wanted, ir::ValueId id) {
  require(graph_[id].type == graph_[wanted].type);
  for (ir::Node& node : nodes_) {
    std::ranges::replace(node.inputs, id, wanted);
    std::ranges::replace(node.outputs, id, wanted);
  }
  results_.emplace_back(wanted, graph_[id].storage);
}

void Expansion::finish() && {
  if (failed()) return graph_.nodes.push_back(node_);
  for (ir::Node& node : nodes_) {
    for (const auto& [result, storage] : results_) {
      ir::Value& made = graph_.values[node.outputs[0]];
      if (made.storage == storage) made.storage = graph_[result].storage;
    }
    graph_.nodes.push_back(std::move(node));
  }
}

std::int32_t unused_storage(const ir::Graph& graph) {
  return std::ranges::max_element(graph.values, {}, &ir::Value::storage)->storage + 1;
}

}  // namespace slipstream::compile
