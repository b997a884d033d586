#include "compile/pipeline.h"

#include <algorithm>
#include <utility>

#include "compile/dynamic/specialise.h"
#include "compile/passes.h"
#include "ir/compute.h"
#include "runtime/run_plan.h"

namespace slipstream::compile {
namespace {

enum class Writes : std::uint8_t { ToOwnMemory, ToInputs };

Planned run_passes(ir::Graph graph, Writes writes, const Tuning& tuning) {
  unroll_foreach(graph);
  expand_fused(graph);
  if (tuning.fuses_histories) fuse_histories(graph, tuning.isa);
  Storages storages = study_storages(graph);
  simplify(graph, storages);
  Schedule schedule = lower(std::move(graph), std::move(storages));
  find_attention(schedule);
  if (writes == Writes::ToInputs) {
    std::vector<ir::Node> obstacles = defer_writes(schedule);
    if (!obstacles.empty()) return {.obstacles = std::move(obstacles)};
  }
  absorb(schedule);
  read_narrow_weights(schedule);
  unroll(schedule);
  fuse(schedule);
  remap(schedule);
  displace(schedule);
  return {runtime::make_program(lay_out(schedule, group(schedule), tuning.isa, tuning.freezer))};
}

}  // namespace

std::unique_ptr<runtime::Program> plan_stretch(ir::Graph graph, const Tuning& tuning) {
  if (graph.intercepted) return runtime::make_boxed(std::move(graph), false);
  const std::size_t inputs = graph.inputs.size();
  std::vector<runtime::Fold> folds =
      tuning.freezer ? fold_weights(graph) : std::vector<runtime::Fold>();
  narrow_to_what_is_read(graph);
  const auto planner = [tuning](ir::Graph fixed) {
    return run_passes(std::move(fixed), Writes::ToOwnMemory, tuning).program;
  };
  auto program = ir::is_dynamic(graph) ? plan_dynamic(graph, planner, runtime::Foresight::Derive)
                                       : planner(std::move(graph));
  return runtime::make_folded(std::move(folds), std::move(program), inputs, tuning.freezer);
}

std::unique_ptr<runtime::Program> plan_drawing(ir::Graph graph, const Tuning& tuning) {
  const auto planner = [tuning](ir::Graph fixed) {
    expand_dropouts(fixed);
    return run_passes(std::move(fixed), Writes::ToOwnMemory, tuning).program;
  };
  return ir::is_dynamic(graph) ? plan_dynamic(graph, planner, runtime::Foresight::Derive)
                               : planner(std::move(graph));
}

std::unique_ptr<runtime::Program> plan_unverified(const ir::Graph& graph, const Tuning& tuning) {
  const auto planner = [tuning](ir::Graph fixed) {
    return run_passes(std::move(fixed), Writes::ToOwnMemory, tuning).program;
  };
  return plan_dynamic(graph, planner, runtime::Foresight::Derive);
}

bool may_fail_after_an_effect(const ir::Graph& graph, std::span<const at::Tensor* const> inputs,
                              std::span<const ir::Number> numbers) {
  std::vector<runtime::Shape> shapes;
  shapes.reserve(inputs.size());
  for (const at::Tensor* input : inputs) shapes.push_back({input->sizes(), input->strides()});
  const Specialised special =
      specialise(graph, {shapes, numbers, std::vector<bool>(numbers.size())});
  if (!special.graph) return true;
  bool has_had_effect = false;
  return std::ranges::any_of(special.graph->nodes, [&](const ir::Node& node) {
    const bool may_fail =
        node.op ? node.varies && !keeps_shape(node) : node.compute != ir::Compute::Wrap;
    has_had_effect |= node.effect != ir::Effect::Pure;
    return has_had_effect && may_fail;
  });
}

Planned plan_transaction(ir::Graph graph, bool fuses_histories) {
  const bool draws = std::ranges::count(graph.nodes, ir::Effect::Draws, &ir::Node::effect) != 0;
  const Tuning tuning{.fuses_histories = fuses_histories};
  expand_dropouts(graph);
  std::vector<ir::Node> obstacles = admit_generators(graph);
  std::vector<runtime::TransactionInput> inputs = study_inputs(graph);
  const std::size_t outputs = graph.outputs.size();
  const bool is_dynamic = ir::is_dynamic(graph);
  if (is_dynamic) shadow_inputs(graph, inputs);
  Planned planned = is_dynamic ? Planned{plan_drawing(std::move(graph), tuning)}
                               : run_passes(std::move(graph), Writes::ToInputs, tuning);
  obstacles.insert(obstacles.end(), planned.obstacles.begin(), planned.obstacles.end());
  if (!obstacles.empty()) return {.obstacles = std::move(obstacles)};
  return {runtime::make_transaction(std::move(planned.program), std::move(inputs), outputs, draws)};
}

}  // namespace slipstream::compile
