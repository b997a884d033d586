#include "replay/segments.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include "backends/backend.h"
#include "compile/pipeline.h"
#include "compile/slicer.h"
#include "ir/compute.h"
#include "replay/transactions.h"
#include "trace/operands.h"

namespace slipstream::replay {

class SegmentBuilder {
 public:
  SegmentBuilder(Trace& trace, const ir::TensorWork& work, const Tier& tier)
      : trace_(trace),
        work_(work),
        tier_(tier),
        last_use_(work.held_of_tensor.size(), kUnused),
        register_of_(trace.register_of_) {
    register_of_.assign(work.held_of_tensor.size(), kUnused);
  }

  void build() {
    cut();
    find_last_uses();
    trace_.segments_.resize(ranges_.size());
    for (int index = 0; std::cmp_less(index, ranges_.size()); ++index) lower(index);
    auto to_register = [&](Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) operand.index = register_for(operand.index);
    };
    for (Barrier& barrier : trace_.recording_.barriers) for_each_operand(barrier, to_register);
    for_each_operand(trace_.recording_.result, to_register);
    trace_.prelude_ = make_prelude();
    if (!tier_.boxed && tier_.backend == nullptr)
      find_transactions(trace_, work_, tier_.tuning.fuses_histories);
    drop_unused_held();
  }

 private:
  static constexpr int kUnused = -1;

  struct Range {
    std::size_t first;
    std::size_t end;
    Barrier* barrier;
    std::vector<ir::Mark> marks;  // counted from `first`
  };

  [[nodiscard]] std::int32_t register_for(ir::TensorId tensor) const {
    if (register_of_.at(tensor) == kUnused)
      throw std::logic_error("a tensor is read that no operator gives");
    return register_of_[tensor];
  }

  [[nodiscard]] bridge::ThreadState state() const {
    return trace_.recording_.epochs[epoch_].state.without_cpu_autocast();
  }

  // It takes the marks at both its ends, and may have nothing else.
  void add_stretch(std::size_t first, std::size_t end) {
    Range range{first, end, nullptr};
    const std::vector<ir::Mark>& marks = trace_.recording_.outline.marks;
    for (; next_mark_ < marks.size() && marks[next_mark_].node <= end; ++next_mark_) {
      range.marks.emplace_back(marks[next_mark_]).node -= first;
    }
    if (first < end || !range.marks.empty()) ranges_.push_back(std::move(range));
  }

  void cut() {
    std::size_t done = 0;
    for (Barrier& barrier : trace_.recording_.barriers) {
      add_stretch(done, barrier.first_node);
      ranges_.push_back({barrier.first_node, barrier.end_node, &barrier});
      done = barrier.end_node;
    }
    add_stretch(done, work_.graph.nodes.size());
  }

  void find_last_uses() {
    int segment = 0;
    const auto use = [&](ir::TensorId id) { last_use_[id] = std::max(last_use_[id], segment); };
    auto use_operand = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) use(operand.index);
    };
    for (const Range& range : ranges_) {
      for (std::size_t node = range.first; node < range.end; ++node) {
        work_.graph.nodes[node].for_each_read(work_.graph, [&](ir::ValueId id) {
          if (work_.graph[id].kind == ir::ValueKind::Tensor) use(work_.tensor_of_value[id]);
        });
      }
      ++segment;  // an exit from the next segment still resumes at this barrier
      if (range.barrier != nullptr) for_each_operand(*range.barrier, use_operand);
    }
    for_each_operand(trace_.recording_.result, use_operand);
  }

  void lower(int index) {
    const Range& range = ranges_[index];
    Segment& segment = trace_.segments_[index];
    compile::Slicer slicer(work_, state().autocast);
    for (std::size_t node = range.first; node < range.end; ++node) {
      slicer.add(work_.graph.nodes[node]);
    }
    ir::Graph& graph = slicer.slice;
    for (const ir::TensorId tensor : slicer.input_tensors) {
      const std::int32_t held = work_.held_of_tensor[tensor];
      segment.inputs.push_back(held >= 0 ? Operand{Operand::Kind::Held, held}
                                         : Operand{Operand::Kind::Tensor, register_for(tensor)});
    }
    if (index > 0 && range.barrier == nullptr) {
      for (const ir::ValueId id : graph.inputs) segment.input_types.push_back(graph[id].type);
    }
    segment.first_output = static_cast<std::int32_t>(trace_.tensor_of_register_.size());
    for (const ir::TensorId tensor : slicer.new_tensors) {
      if (last_use_[tensor] <= index) continue;
      graph.outputs.push_back(slicer.latest[tensor]);
      register_of_[tensor] = static_cast<std::int32_t>(trace_.tensor_of_register_.size());
      trace_.tensor_of_register_.push_back(tensor);
      if (std::cmp_less(last_use_[tensor], ranges_.size())) {
        trace_.segments_[last_use_[tensor]].retired.push_back(register_of_[tensor]);
      }
    }
    ir::insist_on_soundness(graph);
    if (ir::is_dynamic(graph)) merge_sites(graph, trace_.recording_);
    segment.barrier = range.barrier;
    segment.first_node = range.first;
    segment.end_node = range.end;
    for (const ir::Mark& mark : range.marks) {
      segment.has_marks = true;
      segment.has_tasks |=
          (*trace_.recording_.outline.spans)[mark.span].kind == ir::Span::Kind::Task;
    }
    if (range.barrier != nullptr) epoch_ = std::max(epoch_, range.barrier->epoch);
    compile::Planner planner = [&](ir::Graph part) {
      return compile::plan_stretch(std::move(part), tier_.tuning);
    };
    if (tier_.backend != nullptr) planner = tier_.backend->planner(state());
    if (tier_.boxed || range.barrier != nullptr || slicer.reshapes_in_place) {
      planner = [&](ir::Graph part) {
        return runtime::make_boxed(std::move(part), range.barrier != nullptr);
      };
    }
    if (trace_.recording_.recomputes) {
      if (!tier_.boxed && !slicer.reshapes_in_place && range.marks.empty())
        segment.program = compile::plan_recomputed(std::move(graph), trace_.recording_.numbers);
      return;
    }
    segment.program =
        range.marks.empty()
            ? planner(std::move(graph))
            : compile::plan_tasks(std::move(graph), {trace_.recording_.outline.spans, range.marks},
                                  planner);
  }

  // The checks past the first barrier, or past much work, that need only the numbers which the call
  // began with. Made first, they let the call choose another trace before it has done anything.
  [[nodiscard]] std::unique_ptr<runtime::Program> make_prelude() const {
    const Recording& recording = trace_.recording_;
    if (recording.epochs[0].numbers.empty()) return nullptr;
    const std::size_t first_barrier =
        recording.barriers.empty() ? SIZE_MAX : recording.barriers[0].first_node;
    const ir::Graph& graph = work_.graph;
    std::unordered_set<ir::NumberId> known;
    for (const Epoch::Link& link : recording.epochs[0].numbers) known.insert(link.first);
    const auto is_known = [&](ir::ValueId id) {
      return graph[id].kind == ir::ValueKind::Constant || known.contains(graph[id].number);
    };
    std::vector<const ir::Node*> nodes;
    for (const ir::Node& node : graph.nodes) {
      if (node.op || !std::ranges::all_of(node.inputs, is_known)) continue;
      if (node.kind == ir::NodeKind::Compute) {
        if (node.compute == ir::Compute::Wrap) continue;
        known.insert(graph[node.outputs[0]].number);
      } else if (std::cmp_less(&node - graph.nodes.data(), first_barrier) &&
                 recording.progress[node.site] < trace::cost::kCut) {
        continue;
      }
      nodes.push_back(&node);
    }
    std::unordered_set<ir::ValueId> needed;
    for (const ir::Node*& node : std::views::reverse(nodes)) {
      if (node->outputs.empty() || needed.contains(node->outputs[0])) {
        needed.insert(node->inputs.begin(), node->inputs.end());
      } else {
        node = nullptr;
      }
    }
    compile::Slicer slicer(work_, false);
    for (const ir::Node* node : nodes) {
      if (node != nullptr) slicer.add(*node);
    }
    return needed.empty() ? nullptr : runtime::make_boxed(std::move(slicer.slice), false);
  }

  // A tensor of which only the type was read is the guards' business alone.
  void drop_unused_held() {
    Recording& recording = trace_.recording_;
    std::vector<std::int32_t> renumbered(std::exchange(recording.held, 0), kUnused);
    const auto renumber = [&](auto& index) {
      if (renumbered[index] == kUnused) renumbered[index] = recording.held++;
      index = renumbered[index];
    };
    auto visit = [&](Operand& operand) {
      if (operand.kind == Operand::Kind::Held) renumber(operand.index);
    };
    for (Segment& segment : trace_.segments_) {
      std::ranges::for_each(segment.inputs, std::ref(visit));
      if (!segment.transaction) continue;
      std::ranges::for_each(segment.transaction->inputs, std::ref(visit));
      std::ranges::for_each(segment.transaction->leaves, std::ref(visit));
    }
    for (Barrier& barrier : recording.barriers) {
      for_each_operand(barrier, visit);
      if (barrier.call) renumber(barrier.call->result);
      for (Statement& statement : barrier.commit) {
        if (statement.action == trace::Action::Keep) renumber(statement.number);
      }
    }
    for_each_operand(recording.result, visit);
    for (Epoch& epoch : recording.epochs) {
      for (Epoch::Link& link : epoch.given) renumber(link.first);
      for (trace::Target& target : epoch.targets) renumber(target.held);
    }
    for (Epoch& epoch : recording.epochs) {
      std::erase_if(epoch.taken,
                    [&](const auto& link) { return renumbered[link.first] == kUnused; });
      for (Epoch::Link& link : epoch.taken) renumber(link.first);
    }
  }

  Trace& trace_;
  const ir::TensorWork& work_;
  const Tier& tier_;
  std::vector<Range> ranges_;
  std::size_t next_mark_ = 0;
  std::vector<int> last_use_;  // per tensor, a segment; one past the last for the result
  std::vector<std::int32_t>& register_of_;
  std::size_t epoch_ = 0;
};

void merge_sites(ir::Graph& graph, const Recording& recording) {
  std::map<Site, ir::SiteId> firsts;
  for (ir::Node& node : graph.nodes)
    node.site = firsts.try_emplace(recording.sites[node.site], node.site).first->second;
}

void build_segments(Trace& trace, const ir::TensorWork& work, const Tier& tier) {
  SegmentBuilder(trace, work, tier).build();
}

}  // namespace slipstream::replay
