// Plans a checkpointed function twice: beneath autograd, and for the backward pass to run again.
#include "runtime/recompute.h"

#include <algorithm>
#include <unordered_set>

#include "compile/backward/pass_writer.h"
#include "compile/passes.h"
#include "compile/pipeline.h"
#include "ir/history.h"

namespace slipstream::compile {
namespace {

// Whether a second run would do just the same, and nothing could tell that there was none.
bool is_repeatable(const ir::Graph& graph) {
  std::unordered_set<std::int32_t> given;
  for (const ir::ValueId id : graph.inputs) given.insert(graph[id].storage);
  const auto is_given = [&](ir::ValueId id) { return given.contains(graph[id].storage); };
  const auto is_elsewhere = [](const ir::Value& value) {
    return value.kind == ir::ValueKind::Tensor && !value.type.device.is_cpu();
  };
  return std::ranges::none_of(graph.outputs, is_given) &&
         std::ranges::none_of(graph.values, is_elsewhere) &&
         std::ranges::none_of(graph.nodes, [&](const ir::Node& node) {
           // A view that is taken under `no_grad` requires grad, and yet has no history.
           bool is_blind = false;
           ir::for_each_result(graph, node, [&](ir::ValueId id) {
             is_blind |= !node.grad_enabled && graph[id].type.requires_grad;
           });
           return is_blind || node.effect > ir::Effect::Draws || node.reads_data ||
                  node.op == ops::known().require_grad ||
                  std::ranges::any_of(node.writes, is_given);
         });
}

// None unless just one output has a history, and no other lies in its memory.
std::optional<std::size_t> differentiable_output(const ir::Graph& graph) {
  const auto has_history = [&](ir::ValueId id) { return graph[id].type.requires_grad; };
  const auto found = std::ranges::find_if(graph.outputs, has_history);
  if (found == graph.outputs.end()) return std::nullopt;
  const auto is_rival = [&](ir::ValueId id) {
    return id != *found && (has_history(id) || graph[id].storage == graph[*found].storage);
  };
  if (std::ranges::any_of(graph.outputs, is_rival)) return std::nullopt;
  return found - graph.outputs.begin();
}

ir::Graph beneath_autograd(ir::Graph graph) {
  for (ir::Value& value : graph.values) value.type.requires_grad = false;
  for (ir::Node& node : graph.nodes) {
    node.bare = node.op.has_value();
    node.grad_enabled = false;
  }
  return graph;
}

}  // namespace

std::unique_ptr<runtime::Program> plan_recomputed(ir::Graph graph, std::size_t numbers) {
  const std::optional<std::size_t> output = differentiable_output(graph);
  // PyTorch's hooks would let such a write pass, and autograd would not.
  if (!output || !is_repeatable(graph) || may_overwrite_saved(graph)) return nullptr;
  ir::Graph forward = beneath_autograd(graph);
  expand_dropouts(forward);
  if (!admit_generators(forward).empty()) return nullptr;

  runtime::Recomputation programs{
      .forward = plan_drawing(std::move(forward), {}),
      .output = *output,
      .numbers = numbers,
      .draws = std::ranges::count(graph.nodes, ir::Effect::Draws, &ir::Node::effect) != 0};
  graph.outputs = {graph.outputs[*output]};
  const ir::Families ancestors = ir::History(graph, graph.nodes).ancestors(graph.outputs);
  for (const ir::ValueId id : graph.inputs) {
    if (graph[id].type.requires_grad && ancestors.contains(id))
      programs.edges.push_back(programs.is_weight.size());
    programs.is_weight.push_back(graph[id].is_weight);
  }
  programs.again_boxed = runtime::make_boxed(graph, false);
  programs.again = plan_drawing(std::move(graph), {.fuses_histories = true});
  return runtime::make_program(std::move(programs));
}

}  // namespace slipstream::compile
