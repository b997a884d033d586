// What a transaction must know of the writes and the random numbers in its graph.
#include <algorithm>
#include <iterator>
#include <optional>
#include <unordered_map>

#include "compile/graph_writer.h"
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
    inputs.push_back(
        {.bytes = graph[id].type.span_in_bytes(), .is_dynamic = graph[id].type.dynamic});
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

bool fits_a_shadow(const ir::Graph& graph, const ir::Node& writer, ir::ValueId written) {
  ir::TensorType example = graph[written].type;
  example.dynamic = false;
  return !writer.is(ops::Selective) && example.is_plain() && !example.requires_grad &&
         example.numel() <= runtime::kSmallShadow;
}

std::vector<ir::Node> writes_without_shadow(const ir::Graph& graph) {
  // For each storage of an input, whether the graph knows it only as that tensor. Autograd must not
  // save a shadow either, since it would then miss a later write to the input.
  std::unordered_map<std::int32_t, bool> is_alone;
  for (const ir::ValueId id : graph.inputs) {
    const auto [entry, is_new] = is_alone.try_emplace(graph[id].storage, true);
    entry->second = is_new;
  }
  const auto rule_out = [&](ir::ValueId id) {
    if (const auto entry = is_alone.find(graph[id].storage); entry != is_alone.end())
      entry->second = false;
  };
  std::ranges::for_each(graph.outputs, rule_out);
  for (const ir::Node& node : graph.nodes) {
    if (node.writes.empty()) ir::for_each_result(graph, node, rule_out);
    if (ir::is_differentiated(graph, node) &&
        !(node.is(ops::KeepsVersions) && !node.writes.empty()))
      node.for_each_read(graph, rule_out);
  }
  std::vector<ir::Node> writers;
  std::ranges::copy_if(graph.nodes, std::back_inserter(writers), [&](const ir::Node& node) {
    return std::ranges::any_of(node.writes, [&](ir::ValueId id) {
      const auto entry = is_alone.find(graph[id].storage);
      return entry != is_alone.end() && !(entry->second && fits_a_shadow(graph, node, id));
    });
  });
  return writers;
}

void shadow_inputs(ir::Graph& graph, std::span<runtime::TransactionInput> inputs) {
  static const ops::Operator clone = ops::Operator::named("clone");
  std::int32_t next_storage = unused_storage(graph);
  // The input's value becomes the shadow, so that no reader has to change.
  std::unordered_map<ir::ValueId, ir::ValueId> originals;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].written) continue;
    inputs[index].is_shadowed = true;
    const ir::ValueId shadow = graph.inputs[index];
    originals[shadow] = graph.inputs[index] = graph.add(graph[shadow]);
    graph.values[graph.inputs[index]].storage = next_storage++;
    graph.outputs.push_back(shadow);
  }
  for (ir::Node& node : std::exchange(graph.nodes, {})) {
    std::vector<ir::ValueId> operands;
    node.for_each_read(graph, [&](ir::ValueId id) { operands.push_back(id); });
    for (const ir::ValueId id : operands) {
      const auto original = originals.extract(id);
      if (!original) continue;
      graph.nodes.push_back({.op = clone,
                             .inputs = {original.mapped(), graph.add_constant({})},
                             .outputs = {id},
                             .site = node.site,
                             .varies = graph[id].type.dynamic,
                             .derivable = true});
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace slipstream::compile
