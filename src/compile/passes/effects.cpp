// What a transaction must know of the writes and the random numbers in its graph.
#include <optional>

#include "compile/passes.h"
#include "compile/pipeline.h"
#include "ops/relatives.h"

namespace slipstream::compile {
namespace {

bool admit_generator(ir::Graph& graph, ir::Node& node) {
  bool on_cpu = true;
  ir::for_each_result(graph, node,
                      [&](ir::ValueId id) { on_cpu &= graph[id].type.device.is_cpu(); });
  if (!on_cpu || !node.op) return false;
  if (const std::optional<int> given = node.op->schema().argumentIndexWithName("generator")) {
    const ir::Value& generator = graph[node.inputs[*given]];
    return generator.kind == ir::ValueKind::Constant && generator.constant.isNone();
  }
  const std::optional<ops::Substitute> seeded = ops::with_generator(*node.op);
  if (!seeded) return false;
  node.op = seeded->op;
  const std::vector<ir::ValueId> given = std::exchange(node.inputs, {});
  for (const std::optional<std::size_t> position : seeded->positions)
    node.inputs.push_back(position ? given[*position] : graph.add_constant({}));
  return true;
}

}  // namespace

std::vector<ir::Node> admit_generators(ir::Graph& graph) {
  std::vector<ir::Node> obstacles;
  for (ir::Node& node : graph.nodes) {
    if (node.varies && drops_out(graph, node)) continue;  // it is expanded once sizes are known
    if (node.effect == ir::Effect::Draws && !admit_generator(graph, node))
      obstacles.push_back(node);
  }
  return obstacles;
}

std::vector<runtime::TransactionInput> study_inputs(const ir::Graph& graph) {
  std::vector<runtime::TransactionInput> inputs;
  struct Origin {
    std::size_t input;
    bool shares_version;
  };
  std::vector<std::optional<Origin>> origins(graph.values.size());
  for (const ir::ValueId id : graph.inputs) {
    origins[id] = {inputs.size(), true};
    inputs.push_back({.bytes = graph[id].type.span_in_bytes()});
  }
  for (const ir::Node& node : graph.nodes) {
    if (!node.op) continue;
    for (const ir::ValueId id : node.writes) {
      const std::optional<Origin>& origin = origins[id];
      if (!origin) continue;
      inputs[origin->input].written = true;
      if (origin->shares_version && !node.is(ops::KeepsVersions)) ++inputs[origin->input].versions;
    }
    ir::for_each_result(graph, node, [&](ir::ValueId result) {
      node.for_each_read(graph, [&](ir::ValueId operand) {
        const std::optional<Origin> origin = origins[operand];
        if (origins[result] || !origin || graph[operand].storage != graph[result].storage) return;
        origins[result] = {origin->input, origin->shares_version && !node.is(ops::OwnVersion)};
      });
    });
  }
  return inputs;
}

}  // namespace slipstream::compile
