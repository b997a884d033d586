#include "exec/leaps.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <unordered_set>

#include "exec/leap_writer.h"
#include "exec/operands.h"
#include "exec/tensor/transaction.h"

namespace slipstream::exec {
namespace {

using ir::ValueId;

// How often a run of stages is cut at its obstacles and tried again.
constexpr int kMaxAttempts = 3;

using Obstacles = std::set<std::size_t>;  // stages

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
      if (stages_[stage].barrier == nullptr) continue;
      for_each_operand(barrier_of(stage).commit, read);
      for_each_operand(barrier_of(stage).gradients, read);
    }
    const auto stop = end < stages_.size() ? stages_[end].first_output
                                           : static_cast<std::int32_t>(last_read_.size());
    std::vector<std::int32_t> outputs;
    for (std::int32_t index = stages_[first].first_output; index < stop; ++index) {
      if (last_read_[index] >= end || stored.contains(index)) outputs.push_back(index);
    }
    return outputs;
  }

  // The commit that follows the stages counts too, since a replay cannot leave between the two.
  [[nodiscard]] bool stores_within(std::size_t first, std::size_t end) const {
    const auto stores = [](const Stage& stage) {
      return stage.barrier != nullptr && stage.barrier->stores;
    };
    return std::ranges::any_of(stages_.subspan(first, end - first), stores) ||
           (end < stages_.size() ? stores(stages_[end]) : trace_.recording_.stores_last);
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
    LeapWriter writer(work_, nodes_of(first, end), outputs);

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
    for (const TensorId tensor : outputs) graph.outputs.push_back(writer.slicer.latest.at(tensor));
    if (first > 0) leap.input_types = std::move(writer.input_types);
    leap.stores = stores_within(first, end);
    writer.finish(leap);
    ir::insist_on_soundness(graph);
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
