#include "exec/leaps.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <unordered_set>

#include "exec/operands.h"
#include "exec/slicer.h"
#include "exec/tensor/autograd.h"
#include "exec/tensor/transaction.h"
#include "ir/history.h"
#include "passes/storages.h"

namespace slipstream::exec {
namespace {

using ir::ValueId;
using ir::ValueKind;

// How often a run of stages is cut at its obstacles and tried again.
constexpr int kMaxAttempts = 3;

using Obstacles = std::set<std::size_t>;  // stages

// Copies a run of stages into one graph, in which autograd sees only what leads to a tensor that
// leaves with a graph that can still be used.
class LeapWriter {
 public:
  LeapWriter(const TensorWork& work, std::span<const ir::Node> nodes)
      : slicer(work, false),
        work_(work),
        graph_(work.graph),
        nodes_(nodes),
        history_(graph_, nodes) {
    for (const ir::Node& node : nodes_) {
      ir::for_each_result(graph_, node, [&](ValueId id) {
        defined_.insert(id);
        if (graph_[id].kind == ValueKind::Tensor) latest_[work_.tensor_of_value[id]] = id;
        if (!node.op && node.compute == ir::Compute::Wrap) wrapped_.insert(id);
      });
    }
  }

  void study(std::span<const TensorId> outputs) {
    std::vector<ValueId> roots;
    std::vector<ValueId> spends;
    std::vector<ValueId> live;
    for (const ir::Node& node : nodes_) {
      if (node.effect == ir::Effect::Backward) {
        std::ranges::copy(graph_[node.inputs[kRoots]].items, std::back_inserter(roots));
        std::ranges::copy(node.spends, std::back_inserter(spends));
      } else if (gives_history_to_older(node)) {
        live.push_back(node.writes[0]);
        ir::for_each_result(graph_, node, [&](ValueId id) { live.push_back(id); });
      }
    }
    differentiated_ = history_.ancestors(roots);
    spent_ = history_.descendants(spends);
    for (const TensorId tensor : outputs) {
      const ValueId id = latest_.at(tensor);
      if (graph_[id].type.requires_grad && !spent_.contains(history_.family(id)))
        live.push_back(id);
    }
    kept_ = history_.ancestors(live);
  }

  // False if it is a backward pass that only the engine can run.
  bool add(const ir::Node& node, std::size_t stage) {
    bool requires_grad = false;
    bool is_kept = false;
    bool is_read_back = false;
    ir::for_each_result(graph_, node, [&](ValueId id) {
      if (!graph_[id].type.requires_grad) return;
      requires_grad = true;
      is_kept |= kept_.contains(history_.family(id));
      is_read_back |= differentiated_.contains(history_.family(id));
    });
    stage_of_site[node.site] = stage;
    const bool is_backward = node.effect == ir::Effect::Backward;
    if (is_backward && (unknown_to(node) != nullptr || !has_graph_of(node))) return false;
    const bool opens = is_backward || ((is_read_back || node.effect == ir::Effect::Draws) &&
                                       !node.parts.empty() && has_fixed_operands(node));
    for (const ir::Node& each : opens ? std::span(node.parts) : std::span(&node, 1)) {
      add_one(each, node.site, (requires_grad || is_backward) && !is_kept);
    }
    builds_graph |= is_kept;
    return true;
  }

  // A node that the pass depends on and that is not known part by part, or null.
  [[nodiscard]] const ir::Node* unknown_to(const ir::Node& pass) const {
    for (const ir::Node* node :
         forward_of(pass, history_.ancestors(graph_[pass.inputs[kRoots]].items))) {
      if (node->hides_parts || !has_fixed_operands(*node)) return node;
    }
    return pass.hides_parts ? &pass : nullptr;
  }

  // Empty unless it leaves with a graph that has been used up.
  [[nodiscard]] std::string spent_name(TensorId tensor) const {
    const ValueId id = latest_.at(tensor);
    if (!graph_[id].type.requires_grad || !spent_.contains(history_.family(id))) return "";
    const auto name = work_.grad_fns.find(id);
    return name != work_.grad_fns.end() && !name->second.empty() ? name->second : "CopySlices";
  }

  Slicer slicer;
  std::vector<ir::TensorType> input_types;                    // as they really are
  std::vector<std::size_t> input_stages;                      // where each is first read
  std::unordered_map<ir::SiteId, std::size_t> stage_of_site;  // the last, if it has two
  bool builds_graph = false;

 private:
  [[nodiscard]] bool gives_history_to_older(const ir::Node& node) const {
    if (node.writes.empty() || defined_.contains(history_.family(node.writes[0]))) return false;
    bool gains = false;
    ir::for_each_result(graph_, node, [&](ValueId id) {
      gains |= graph_[id].storage == graph_[node.writes[0]].storage &&
               graph_[id].type.requires_grad &&
               (node.grad_enabled || !graph_[node.writes[0]].type.requires_grad);
    });
    return gains;
  }

  // Parts and backward operators have the numbers of the recorded call as constants.
  [[nodiscard]] bool has_fixed_operands(const ir::Node& node) const {
    bool fixed = true;
    node.for_each_read(graph_, [&](ValueId id) {
      fixed &= graph_[id].kind != ValueKind::Scalar &&
               (!wrapped_.contains(id) || passes::converts_number(node.op->schema()));
    });
    return fixed;
  }

  // The nodes whose gradients the pass computes.
  [[nodiscard]] std::vector<const ir::Node*> forward_of(const ir::Node& pass,
                                                        const ir::Families& families) const {
    std::vector<const ir::Node*> forward;
    for (const ir::Node* node = nodes_.data(); node != &pass; ++node) {
      bool is_ancestor = false;
      ir::for_each_result(graph_, *node,
                          [&](ValueId id) { is_ancestor |= is_among(id, families); });
      if (is_ancestor && node->grad_enabled) forward.push_back(node);
    }
    return forward;
  }

  [[nodiscard]] bool is_among(ValueId id, const ir::Families& families) const {
    return graph_[id].type.requires_grad && families.contains(history_.family(id));
  }

  // Whether the whole graph that the pass runs through is made here.
  [[nodiscard]] bool has_graph_of(const ir::Node& pass) const {
    const std::vector<ValueId>& roots = graph_[pass.inputs[kRoots]].items;
    const ir::Families families = history_.ancestors(roots);
    std::unordered_set<TensorId> leaves;
    for (const ValueId id : graph_[pass.inputs[kLeaves]].items)
      leaves.insert(work_.tensor_of_value[id]);
    bool known = true;
    const auto read = [&](ValueId id) {
      known &= !is_among(id, families) || defined_.contains(id) ||
               leaves.contains(work_.tensor_of_value[id]);
    };
    std::ranges::for_each(roots, read);
    for (const ir::Node* node : forward_of(pass, families)) node->for_each_read(graph_, read);
    return known;
  }

  void add_one(ir::Node node, ir::SiteId site, bool bare) {
    if (bare && node.op && node.op->schema().name() == "aten::requires_grad_") {
      node = {.op = ir::identity_operator(),
              .inputs = {node.inputs[0], node.inputs[0]},
              .outputs = node.outputs};
    }
    node.site = site;
    node.bare = bare;
    slicer.add(node);
    ir::Graph& slice = slicer.slice;
    node.for_each_read(graph_, [&](ValueId id) {
      const std::size_t next = input_types.size();
      if (next == slice.inputs.size() || slice.inputs[next] != slicer.copy_of(id)) return;
      input_types.push_back(graph_[id].type);
      input_stages.push_back(stage_of_site.at(site));
      slice.values[slice.inputs[next]].type.requires_grad &= kept_.contains(history_.family(id));
    });
    ir::for_each_result(slice, slice.nodes.back(),
                        [&](ValueId id) { slice.values[id].type.requires_grad &= !bare; });
  }

  const TensorWork& work_;
  const ir::Graph& graph_;
  std::span<const ir::Node> nodes_;
  ir::History history_;
  std::unordered_set<ValueId> defined_;
  std::unordered_set<ValueId> wrapped_;
  std::unordered_map<TensorId, ValueId> latest_;
  ir::Families differentiated_;  // a backward pass runs through them
  ir::Families spent_;
  ir::Families kept_;  // autograd must see them
};

}  // namespace

class LeapFinder {
 public:
  LeapFinder(Trace& trace, const TensorWork& work)
      : trace_(trace),
        work_(work),
        stages_(trace.stages_),
        last_read_(trace.tensor_of_register_.size()) {}

  void run() {
    find_last_reads();
    Obstacles obstacles;
    std::size_t epoch = 0;
    for (std::size_t index = 0; index < stages_.size(); ++index) {
      const Stage& stage = stages_[index];
      if (!may_lie_within(stage) || trace_.recording_.epochs[epoch].state.autocast) {
        obstacles.insert(index);
      }
      if (stage.barrier != nullptr) epoch = std::max(epoch, stage.barrier->epoch);
    }
    attempt_between(0, stages_.size(), obstacles, 0);
    blame();
  }

 private:
  [[nodiscard]] std::span<const ir::Node> nodes_of(std::size_t first, std::size_t end) const {
    const ir::Node* all = work_.graph.nodes.data();
    return {all + stages_[first].first_node, all + stages_[end - 1].end_node};
  }

  [[nodiscard]] bool may_lie_within(const Stage& stage) const {
    if (stage.has_tasks || (stage.barrier != nullptr && stage.barrier->epoch != 0)) return false;
    bool fits = true;
    for (std::size_t index = stage.first_node; index < stage.end_node; ++index) {
      const ir::Node& node = work_.graph.nodes[index];
      node.for_each_read(work_.graph, [&](ValueId id) {
        fits &= !work_.graph[id].type.loose && work_.graph[id].type.device.is_cpu();
      });
      fits &= !node.varies;
    }
    return fits;
  }

  // The cause is taken to be the nearest obstacle, before the pass if there is one.
  void blame() {
    for (std::size_t index = 0; index < stages_.size();) {
      if (const Leap* leap = stages_[index].leap.get()) {
        index = leap->end_stage;
        continue;
      }
      const std::span<const ir::Node> nodes = nodes_of(index, index + 1);
      const auto pass = std::ranges::find(nodes, ir::Effect::Backward, &ir::Node::effect);
      ++index;
      if (pass == nodes.end()) continue;
      auto cause = causes_.lower_bound(index);
      if (cause != causes_.begin()) --cause;
      trace_.unfused_backward_ = cause != causes_.end()
                                     ? cause->second
                                     : Obstacle{"a task, or another device", pass->site};
      return;
    }
  }

  void find_last_reads() {
    std::size_t stage = 0;
    auto read = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) last_read_[operand.index] = stage;
    };
    for (; stage < stages_.size(); ++stage) {
      std::ranges::for_each(stages_[stage].inputs, read);
      if (stages_[stage].barrier != nullptr) for_each_operand(barrier_of(stage), read);
    }
    for_each_operand(trace_.recording_.result, read);
  }

  Barrier& barrier_of(std::size_t stage) {
    std::vector<Barrier>& barriers = trace_.recording_.barriers;
    return barriers[stages_[stage].barrier - barriers.data()];
  }

  void attempt_between(std::size_t first, std::size_t end, Obstacles obstacles, int attempts) {
    obstacles.insert(end);
    for (const std::size_t obstacle : obstacles) {
      std::size_t stop = obstacle;
      // A stretch may have to resume at the barrier before it, which therefore stays as it is.
      if (stop > first && stop < stages_.size() && stages_[stop].barrier == nullptr) --stop;
      if (stop > first) attempt(first, stop, attempts);
      first = obstacle + 1;
    }
  }

  // The registers that the stages fill, and that their stores or later stages read.
  std::vector<std::int32_t> outputs_of(std::size_t first, std::size_t end) {
    std::unordered_set<std::int32_t> stored;
    auto read = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) stored.insert(operand.index);
    };
    for (std::size_t stage = first; stage < end; ++stage) {
      if (stages_[stage].barrier != nullptr) for_each_operand(barrier_of(stage).commit, read);
    }
    const auto stop = end < stages_.size() ? stages_[end].first_output
                                           : static_cast<std::int32_t>(last_read_.size());
    std::vector<std::int32_t> outputs;
    for (std::int32_t index = stages_[first].first_output; index < stop; ++index) {
      if (last_read_[index] >= end || stored.contains(index)) outputs.push_back(index);
    }
    return outputs;
  }

  void attempt(std::size_t first, std::size_t end, int attempts) {
    const auto gains = [&](const Stage& stage) {
      const std::size_t index = &stage - stages_.data();
      return stage.barrier != nullptr &&
             std::ranges::any_of(nodes_of(index, index + 1), [](const ir::Node& node) {
               return node.effect == ir::Effect::Writes || node.effect == ir::Effect::Backward;
             });
    };
    if (attempts == kMaxAttempts ||
        std::ranges::none_of(stages_.subspan(first, end - first), gains)) {
      return;
    }
    auto leap = std::make_unique<Leap>();
    Obstacles obstacles;
    for (std::size_t stage : build(*leap, first, end)) {
      // What a stretch cannot do within a leap, it can do after the barrier.
      if (stages_[stage].barrier == nullptr && stage > first) --stage;
      obstacles.insert(stage);
    }
    if (!obstacles.empty()) return attempt_between(first, end, std::move(obstacles), attempts + 1);
    stages_[first].leap = std::move(leap);
  }

  Obstacles build(Leap& leap, std::size_t first, std::size_t end) {
    leap.end_stage = end;
    leap.outputs = outputs_of(first, end);
    std::vector<TensorId> outputs;
    outputs.reserve(leap.outputs.size());
    for (const std::int32_t index : leap.outputs)
      outputs.push_back(trace_.tensor_of_register_[index]);
    LeapWriter writer(work_, nodes_of(first, end));
    writer.study(outputs);

    Obstacles obstacles;
    for (std::size_t stage = first; stage < end; ++stage) {
      leap.has_marks |= stages_[stage].has_marks;
      for (const ir::Node& node : nodes_of(stage, stage + 1)) {
        if (writer.add(node, stage)) continue;
        obstacles.insert(stage);
        if (const ir::Node* unknown = writer.unknown_to(node))
          causes_.try_emplace(stage, Obstacle{ir::name_of(*unknown), unknown->site});
      }
    }
    if (!obstacles.empty()) return obstacles;
    for (std::size_t i = 0; i < writer.input_stages.size(); ++i) {
      const TensorId tensor = writer.slicer.input_tensors[i];
      const std::int32_t held = work_.held_of_tensor[tensor];
      const std::int32_t index = trace_.register_of_[tensor];
      const bool is_at_hand =
          index >= 0 && index < stages_[first].first_output && last_read_[index] >= first;
      if (held < 0 && !is_at_hand) obstacles.insert(writer.input_stages[i]);
      leap.inputs.push_back(held >= 0 ? Operand{Operand::Kind::Held, held}
                                      : Operand{Operand::Kind::Tensor, index});
    }
    if (!obstacles.empty()) return obstacles;

    ir::Graph& graph = writer.slicer.slice;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      graph.outputs.push_back(writer.slicer.latest.at(outputs[i]));
      std::string name = writer.spent_name(outputs[i]);
      if (!name.empty()) leap.spent.emplace_back(leap.outputs[i], std::move(name));
    }
    if (first > 0) leap.input_types = std::move(writer.input_types);
    leap.builds_graph = writer.builds_graph;
    const std::optional<std::string> problem = ir::verify(graph);
    TORCH_INTERNAL_ASSERT(!problem, problem.value_or(""));
    Transaction transaction = make_transaction(std::move(graph));
    leap.program = std::move(transaction.program);
    for (const ir::Node& node : transaction.obstacles) {
      const std::size_t stage = *obstacles.insert(writer.stage_of_site.at(node.site)).first;
      causes_.try_emplace(stage, Obstacle{ir::name_of(node), node.site});
    }
    return obstacles;
  }

  Trace& trace_;
  const TensorWork& work_;
  std::span<Stage> stages_;
  std::map<std::size_t, Obstacle> causes_;  // of some of the stages that are obstacles
  std::vector<std::size_t>
      last_read_;  // for each register, a stage; one past the last for the result
};

void find_leaps(Trace& trace, const TensorWork& work) {
  if (!trace.recording().barriers.empty()) LeapFinder(trace, work).run();
}

}  // namespace slipstream::exec
