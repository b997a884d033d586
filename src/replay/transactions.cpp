#include "replay/transactions.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <unordered_set>

#include "compile/pipeline.h"
#include "replay/segments.h"
#include "trace/operands.h"

namespace slipstream::replay {
namespace {

using ir::ValueId;

// How often a run of segments is cut at its obstacles and tried again.
constexpr int kMaxAttempts = 3;

using Obstacles = std::set<std::size_t>;  // segments

}  // namespace

class TransactionFinder {
 public:
  TransactionFinder(Trace& trace, const ir::TensorWork& work, bool fuses_histories)
      : trace_(trace),
        work_(work),
        fuses_histories_(fuses_histories),
        segments_(trace.segments_),
        last_read_(trace.tensor_of_register_.size()) {}

  void run() {
    find_last_reads();
    // With changing sizes, a transaction may draw, and write to what it has made or can shadow.
    is_dynamic_ = true;
    if (std::ranges::any_of(work_.graph.nodes,
                            [&](const ir::Node& node) { return is_worth_fusing(node); })) {
      attempt_between(0, segments_.size(),
                      obstacles_to([&](const Segment& each) { return keeps_to_itself(each); }), 0);
    }
    is_dynamic_ = false;
    attempt_between(0, segments_.size(),
                    obstacles_to([&](const Segment& each) { return is_fixed(each); }), 0);
    blame();
  }

 private:
  [[nodiscard]] std::span<const ir::Node> nodes_of(std::size_t first, std::size_t end) const {
    const ir::Node* all = work_.graph.nodes.data();
    return {all + segments_[first].first_node, all + segments_[end - 1].end_node};
  }

  [[nodiscard]] std::span<const ir::Node> nodes_of(const Segment& segment) const {
    return std::span(work_.graph.nodes)
        .subspan(segment.first_node, segment.end_node - segment.first_node);
  }

  // `fits` is asked of segments in their order.
  Obstacles obstacles_to(c10::function_ref<bool(const Segment&)> fits) {
    Obstacles obstacles;
    std::size_t epoch = 0;
    std::size_t taken_end = 0;
    for (std::size_t index = 0; index < segments_.size(); ++index) {
      const Segment& segment = segments_[index];
      if (segment.transaction) taken_end = segment.transaction->end_segment;
      bool is_obstacle = index < taken_end || segment.has_tasks ||
                         (segment.barrier != nullptr && segment.barrier->epoch != 0) ||
                         trace_.recording_.epochs[epoch].state.without_cpu_autocast().autocast;
      for (const ir::Node& node : nodes_of(segment)) {
        node.for_each_read(
            work_.graph, [&](ValueId id) { is_obstacle |= !work_.graph[id].type.device.is_cpu(); });
      }
      if (is_obstacle || !fits(segment)) {
        obstacles.insert(index);
        made_.clear();
      }
      if (segment.barrier != nullptr) epoch = std::max(epoch, segment.barrier->epoch);
    }
    return obstacles;
  }

  [[nodiscard]] bool is_fixed(const Segment& segment) const {
    bool fixed = true;
    for (const ir::Node& node : nodes_of(segment)) {
      node.for_each_read(work_.graph, [&](ValueId id) { fixed &= !work_.graph[id].type.dynamic; });
      fixed &= !node.varies;
    }
    return fixed;
  }

  [[nodiscard]] bool has_shadow(const ir::Node& node, ValueId written) const {
    return work_.held_of_tensor[work_.tensor_of_value[written]] >= 0 &&
           compile::fits_a_shadow(work_.graph, node, written);
  }

  [[nodiscard]] bool is_worth_fusing(const ir::Node& node) const {
    if (compile::drops_out(work_.graph, node)) return !is_dynamic_ || node.varies;
    if (!is_dynamic_)
      return node.effect == ir::Effect::Writes || node.effect == ir::Effect::Backward;
    // Such a write, as a batch norm's, would cut the history that could otherwise be fused.
    return node.varies && node.effect == ir::Effect::Writes &&
           ir::is_differentiated(work_.graph, node) &&
           std::ranges::all_of(node.writes, [&](ValueId id) { return has_shadow(node, id); });
  }

  bool keeps_to_itself(const Segment& segment) {
    const ir::Graph& graph = work_.graph;
    return std::ranges::all_of(nodes_of(segment), [&](const ir::Node& node) {
      const auto may_write = [&](ValueId id) {
        return made_.contains(graph[id].storage) || has_shadow(node, id);
      };
      if (node.op && node.writes.empty() && !ir::gives_view(graph, node))
        ir::for_each_result(graph, node, [&](ValueId id) { made_.insert(graph[id].storage); });
      return !node.is(ops::Reshapes) && std::ranges::all_of(node.writes, may_write) &&
             (node.effect <= ir::Effect::Writes || compile::drops_out(graph, node));
    });
  }

  // The cause is taken to be the nearest obstacle, before the pass if there is one.
  void blame() {
    for (std::size_t index = 0; index < segments_.size();) {
      if (const Transaction* transaction = segments_[index].transaction.get()) {
        index = transaction->end_segment;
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
    std::size_t segment = 0;
    auto read = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) last_read_[operand.index] = segment;
    };
    for (; segment < segments_.size(); ++segment) {
      std::ranges::for_each(segments_[segment].inputs, read);
      if (segments_[segment].barrier != nullptr) for_each_operand(barrier_of(segment), read);
    }
    for_each_operand(trace_.recording_.result, read);
  }

  Barrier& barrier_of(std::size_t segment) {
    std::vector<Barrier>& barriers = trace_.recording_.barriers;
    return barriers[segments_[segment].barrier - barriers.data()];
  }

  void attempt_between(std::size_t first, std::size_t end, Obstacles obstacles, int attempts) {
    obstacles.insert(end);
    for (const std::size_t obstacle : obstacles) {
      std::size_t stop = obstacle;
      // A stretch may have to resume at the barrier before it, which therefore stays as it is.
      if (stop > first && stop < segments_.size() && segments_[stop].barrier == nullptr) --stop;
      if (stop > first) attempt(first, stop, attempts);
      first = obstacle + 1;
    }
  }

  // The registers that the segments fill, and that their stores or later segments read.
  std::vector<std::int32_t> outputs_of(std::size_t first, std::size_t end) {
    std::unordered_set<std::int32_t> stored;
    auto read = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) stored.insert(operand.index);
    };
    for (std::size_t segment = first; segment < end; ++segment) {
      if (segments_[segment].barrier == nullptr) continue;
      for_each_operand(barrier_of(segment).commit, read);
      for_each_operand(barrier_of(segment).gradients, read);
    }
    const auto stop = end < segments_.size() ? segments_[end].first_output
                                             : static_cast<std::int32_t>(last_read_.size());
    std::vector<std::int32_t> outputs;
    for (std::int32_t index = segments_[first].first_output; index < stop; ++index) {
      if (last_read_[index] >= end || stored.contains(index)) outputs.push_back(index);
    }
    return outputs;
  }

  // The commit that follows the segments counts too, since a replay cannot leave between the two.
  [[nodiscard]] bool stores_within(std::size_t first, std::size_t end) const {
    const auto stores = [](const Segment& segment) {
      return segment.barrier != nullptr && segment.barrier->stores;
    };
    return std::ranges::any_of(segments_.subspan(first, end - first), stores) ||
           (end < segments_.size() ? stores(segments_[end]) : trace_.recording_.stores_last);
  }

  void attempt(std::size_t first, std::size_t end, int attempts) {
    const auto is_worth = [&](const ir::Node& node) { return is_worth_fusing(node); };
    const auto gains = [&](const Segment& segment) {
      return segment.barrier != nullptr &&
             (!segment.barrier->resumes || std::ranges::any_of(nodes_of(segment), is_worth));
    };
    const std::span<Segment> run = segments_.subspan(first, end - first);
    if (attempts == kMaxAttempts || std::ranges::none_of(run, gains) ||
        (is_dynamic_ &&
         std::ranges::all_of(run, [&](const Segment& each) { return is_fixed(each); }))) {
      return;
    }
    auto transaction = std::make_unique<Transaction>();
    Obstacles obstacles;
    for (std::size_t segment : build(*transaction, first, end)) {
      // What a stretch cannot do within a transaction, it can do after the barrier.
      if (segments_[segment].barrier == nullptr && segment > first) --segment;
      obstacles.insert(segment);
    }
    if (!obstacles.empty()) return attempt_between(first, end, std::move(obstacles), attempts + 1);
    segments_[first].transaction = std::move(transaction);
  }

  Obstacles build(Transaction& transaction, std::size_t first, std::size_t end) {
    transaction.end_segment = end;
    transaction.outputs = outputs_of(first, end);
    std::vector<ir::TensorId> outputs;
    outputs.reserve(transaction.outputs.size());
    for (const std::int32_t index : transaction.outputs)
      outputs.push_back(trace_.tensor_of_register_[index]);
    compile::AutogradStripper stripper(work_, nodes_of(first, end), outputs);

    Obstacles obstacles;
    for (std::size_t segment = first; segment < end; ++segment) {
      transaction.has_marks |= segments_[segment].has_marks;
      for (const ir::Node& node : nodes_of(segment, segment + 1)) {
        if (stripper.add(node, segment)) continue;
        obstacles.insert(segment);
        if (const ir::Node* unknown = stripper.unknown_to(node))
          causes_.try_emplace(segment, Obstacle{ir::name_of(*unknown), unknown->site});
      }
    }
    if (!obstacles.empty()) return obstacles;
    for (std::size_t i = 0; i < stripper.input_segments.size(); ++i) {
      const ir::TensorId tensor = stripper.slicer.input_tensors[i];
      const std::int32_t held = work_.held_of_tensor[tensor];
      const std::int32_t index = trace_.register_of_[tensor];
      const bool is_at_hand =
          index >= 0 && index < segments_[first].first_output && last_read_[index] >= first;
      if (held < 0 && !is_at_hand) obstacles.insert(stripper.input_segments[i]);
      transaction.inputs.push_back(held >= 0 ? Operand{Operand::Kind::Held, held}
                                             : Operand{Operand::Kind::Tensor, index});
    }
    if (!obstacles.empty()) return obstacles;

    ir::Graph& graph = stripper.slicer.slice;
    for (const ir::TensorId tensor : outputs)
      graph.outputs.push_back(stripper.slicer.latest.at(tensor));
    if (first > 0) transaction.input_types = std::move(stripper.input_types);
    transaction.autograd = stripper.duties();
    transaction.stores = stores_within(first, end) || transaction.autograd.accumulates;
    for (const ir::TensorId leaf : transaction.autograd.leaves)
      transaction.leaves.push_back({Operand::Kind::Held, work_.held_of_tensor[leaf]});
    ir::insist_on_soundness(graph);
    if (is_dynamic_) {
      if (stripper.slicer.reshapes_in_place) return {first};
      for (const ir::Node& node : compile::writes_without_shadow(graph))
        obstacles.insert(stripper.segment_of_site.at(node.site));
      if (!obstacles.empty()) return obstacles;
      merge_sites(graph, trace_.recording_);
    }
    compile::Planned planned = compile::plan_transaction(std::move(graph), fuses_histories_);
    transaction.program = std::move(planned.program);
    for (const ir::Node& node : planned.obstacles) {
      const std::size_t segment = *obstacles.insert(stripper.segment_of_site.at(node.site)).first;
      causes_.try_emplace(segment, Obstacle{ir::name_of(node), node.site});
    }
    return obstacles;
  }

  Trace& trace_;
  const ir::TensorWork& work_;
  bool fuses_histories_;
  bool is_dynamic_ = false;                // of the transactions that are now sought
  std::unordered_set<std::int32_t> made_;  // storages, since the last obstacle
  std::span<Segment> segments_;
  std::map<std::size_t, Obstacle> causes_;  // of some of the segments that are obstacles
  std::vector<std::size_t>
      last_read_;  // for each register, a segment; one past the last for the result
};

void find_transactions(Trace& trace, const ir::TensorWork& work, bool fuses_histories) {
  if (!trace.recording().barriers.empty()) TransactionFinder(trace, work, fuses_histories).run();
}

}  // namespace slipstream::replay
