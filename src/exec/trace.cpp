// Cuts a recording's graph at its barriers, and gives registers to the tensors that cross a cut.
#include "exec/trace.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <span>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include "exec/backend.h"
#include "exec/digest.h"
#include "exec/leaps.h"
#include "exec/operands.h"
#include "exec/slicer.h"
#include "exec/tensor/frames.h"
#include "exec/tensor/program.h"
#include "ir/graph.h"

namespace slipstream::exec {

class StageBuilder {
 public:
  StageBuilder(Trace& trace, const TensorWork& work, Tier tier)
      : trace_(trace),
        work_(work),
        tier_(std::move(tier)),
        last_use_(work.held_of_tensor.size(), kUnused),
        register_of_(trace.register_of_) {
    register_of_.assign(work.held_of_tensor.size(), kUnused);
  }

  void build() {
    cut();
    find_last_uses();
    trace_.stages_.resize(ranges_.size());
    for (int index = 0; std::cmp_less(index, ranges_.size()); ++index) lower(index);
    auto to_register = [&](Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) operand.index = register_for(operand.index);
    };
    for (Barrier& barrier : trace_.recording_.barriers) for_each_operand(barrier, to_register);
    for_each_operand(trace_.recording_.result, to_register);
    trace_.prelude_ = make_prelude();
    if (tier_.planned && !tier_.backend) find_leaps(trace_, work_);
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

  [[nodiscard]] std::int32_t register_for(TensorId tensor) const {
    if (register_of_.at(tensor) == kUnused)
      throw std::logic_error("a tensor is read that no operator gives");
    return register_of_[tensor];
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
    int stage = 0;
    const auto use = [&](TensorId id) { last_use_[id] = std::max(last_use_[id], stage); };
    auto use_operand = [&](const Operand& operand) {
      if (operand.kind == Operand::Kind::Tensor) use(operand.index);
    };
    for (const Range& range : ranges_) {
      for (std::size_t node = range.first; node < range.end; ++node) {
        work_.graph.nodes[node].for_each_read(work_.graph, [&](ir::ValueId id) {
          if (work_.graph[id].kind == ir::ValueKind::Tensor) use(work_.tensor_of_value[id]);
        });
      }
      ++stage;  // an exit from the next stage still resumes at this barrier
      if (range.barrier != nullptr) for_each_operand(*range.barrier, use_operand);
    }
    for_each_operand(trace_.recording_.result, use_operand);
  }

  void lower(int index) {
    const Range& range = ranges_[index];
    Stage& stage = trace_.stages_[index];
    Slicer slicer(work_, trace_.recording_.epochs[epoch_].state.autocast);
    for (std::size_t node = range.first; node < range.end; ++node) {
      slicer.add(work_.graph.nodes[node]);
    }
    ir::Graph& graph = slicer.slice;
    for (const TensorId tensor : slicer.input_tensors) {
      const std::int32_t held = work_.held_of_tensor[tensor];
      stage.inputs.push_back(held >= 0 ? Operand{Operand::Kind::Held, held}
                                       : Operand{Operand::Kind::Tensor, register_for(tensor)});
    }
    if (index > 0 && range.barrier == nullptr) {
      for (const ir::ValueId id : graph.inputs) stage.input_types.push_back(graph[id].type);
    }
    stage.first_output = static_cast<std::int32_t>(trace_.tensor_of_register_.size());
    for (const TensorId tensor : slicer.new_tensors) {
      if (last_use_[tensor] <= index) continue;
      graph.outputs.push_back(slicer.latest[tensor]);
      register_of_[tensor] = static_cast<std::int32_t>(trace_.tensor_of_register_.size());
      trace_.tensor_of_register_.push_back(tensor);
      if (std::cmp_less(last_use_[tensor], ranges_.size())) {
        trace_.stages_[last_use_[tensor]].retired.push_back(register_of_[tensor]);
      }
    }
    ir::insist_on_soundness(graph);
    stage.barrier = range.barrier;
    stage.first_node = range.first;
    stage.end_node = range.end;
    for (const ir::Mark& mark : range.marks) {
      stage.has_marks = true;
      stage.has_tasks |= (*trace_.recording_.outline.spans)[mark.span].kind == ir::Span::Kind::Task;
    }
    if (range.barrier != nullptr) {
      range.barrier->stage = index;
      epoch_ = std::max(epoch_, range.barrier->epoch);
    }
    Planner planner = [](ir::Graph part) { return make_plan(std::move(part)); };
    if (tier_.backend) planner = tier_.backend->planner(trace_.recording_.epochs[epoch_].state);
    if (!tier_.planned || range.barrier != nullptr || slicer.reshapes_in_place) {
      planner = [&](ir::Graph part) {
        return make_boxed(std::move(part), range.barrier != nullptr);
      };
    }
    stage.program = range.marks.empty()
                        ? planner(std::move(graph))
                        : make_framed(std::move(graph),
                                      {trace_.recording_.outline.spans, range.marks}, planner);
  }

  // The checks past the first barrier that need only the numbers which the call began with. Made
  // first, they let the call choose another trace, or be recorded, before it has done anything.
  [[nodiscard]] std::unique_ptr<Program> make_prelude() const {
    const Recording& recording = trace_.recording_;
    if (recording.barriers.empty() || recording.epochs[0].numbers.empty()) return nullptr;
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
      } else if (std::cmp_less(&node - graph.nodes.data(), recording.barriers[0].first_node)) {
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
    Slicer slicer(work_, false);
    for (const ir::Node* node : nodes) {
      if (node != nullptr) slicer.add(*node);
    }
    return needed.empty() ? nullptr : make_boxed(std::move(slicer.slice), false);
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
    for (Stage& stage : trace_.stages_) {
      std::ranges::for_each(stage.inputs, std::ref(visit));
      if (!stage.leap) continue;
      std::ranges::for_each(stage.leap->inputs, std::ref(visit));
      std::ranges::for_each(stage.leap->leaves, std::ref(visit));
      for (Leap::Spent& spent : stage.leap->spent)
        std::ranges::for_each(spent.ancestors, std::ref(visit));
    }
    for (Barrier& barrier : recording.barriers) {
      for_each_operand(barrier, visit);
      std::ranges::for_each(barrier.kept, renumber);
      if (barrier.call) renumber(barrier.call->result);
      for (Statement& statement : barrier.commit) {
        if (statement.action == Action::Keep) renumber(statement.number);
      }
    }
    for_each_operand(recording.result, visit);
    for (Epoch& epoch : recording.epochs) {
      for (Epoch::Link& link : epoch.given) renumber(link.first);
      for (Target& target : epoch.targets) renumber(target.held);
    }
    for (Epoch& epoch : recording.epochs) {
      std::erase_if(epoch.taken,
                    [&](const auto& link) { return renumbered[link.first] == kUnused; });
      for (Epoch::Link& link : epoch.taken) renumber(link.first);
    }
  }

  Trace& trace_;
  const TensorWork& work_;
  Tier tier_;
  std::vector<Range> ranges_;
  std::size_t next_mark_ = 0;
  std::vector<int> last_use_;  // per tensor, a stage; one past the last for the result
  std::vector<std::int32_t>& register_of_;
  std::size_t epoch_ = 0;
};

Trace::Trace(Recording recording, const TensorWork& work, const Tier& tier)
    : recording_(std::move(recording)) {
  ir::insist_on_soundness(work.graph);
  write_digests(work.graph, recording_);
  StageBuilder(*this, work, tier).build();
  if (tier.backend) tier.backend->compile_waiting(work.example);
  trees_.resize(recording_.epochs.size());
  std::size_t leap_end = 0;
  for (std::size_t index = 0; index < stages_.size(); ++index) {
    const Stage& stage = stages_[index];
    if (stage.leap && !stage.leap->builds_graph) leap_end = stage.leap->end_stage;
    for (std::size_t at = stage.first_node; at < stage.end_node; ++at) {
      const ir::Node& node = work.graph.nodes[at];
      const bool differentiated = index >= leap_end && ir::is_differentiated(work.graph, node);
      if (node.op)
        operators_.push_back({c10::toString(node.op->operator_name()), node.site, differentiated});
      if (node.effect != ir::Effect::Backward) continue;
      for (const ir::Node& part : node.parts) {
        if (part.op)
          operators_.push_back({c10::toString(part.op->operator_name()), node.site, false});
      }
    }
  }
}

Trace::~Trace() = default;

guards::Tree& Trace::guards_of(std::size_t epoch) const {
  if (!trees_[epoch]) {
    trees_[epoch] = std::make_unique<guards::Tree>();
    trees_[epoch]->insert(recording_.epochs[epoch].guards, wanted_slots(recording_.epochs[epoch]),
                          0, true);
  }
  return *trees_[epoch];
}

std::vector<std::pair<std::int32_t, TensorId>> Trace::live_after(const Stage& stage) const {
  const Stage* next = &stage + 1;
  const bool is_last = next == stages_.data() + stages_.size();
  std::vector<bool> live(is_last ? tensor_of_register_.size() : next->first_output, true);
  for (const Stage& earlier : std::span(stages_.data(), next)) {
    for (const std::int32_t index : earlier.retired) live[index] = false;
  }
  std::vector<std::pair<std::int32_t, TensorId>> found;
  for (std::int32_t index = 0; index < std::ssize(live); ++index) {
    if (live[index]) found.emplace_back(index, tensor_of_register_[index]);
  }
  return found;
}

std::vector<Operator> Trace::operators() const {
  std::vector<Operator> all;
  all.reserve(operators_.size());
  for (const auto& [name, site, differentiated] : operators_) {
    all.push_back({name, &recording_.sites[site], differentiated});
  }
  return all;
}

std::vector<passes::KernelText> Trace::kernels() const {
  std::vector<passes::KernelText> all;
  for (std::size_t index = 0; index < stages_.size();) {
    const Stage& stage = stages_[index];
    const Program& program = stage.leap ? *stage.leap->program : *stage.program;
    std::ranges::move(program.kernels(), std::back_inserter(all));
    index = stage.leap ? stage.leap->end_stage : index + 1;
  }
  return all;
}

std::string Trace::describe() const {
  if (recording_.lost_an_operator()) return "one of its operators has been deregistered\n";
  std::string text;
  for (const Stage& stage : stages_) {
    if (stage.leap) {
      text += "leap over the next " +
              std::to_string(&stages_[stage.leap->end_stage - 1] - &stage + 1) + " stages, taken " +
              std::to_string(stage.leap->taken) + " times:\n" + stage.leap->program->describe();
    }
    if (stage.barrier != nullptr && stage.barrier->call) {
      text += "opaque call, line " + std::to_string(recording_.sites[stage.barrier->site].line()) +
              "\n";
      continue;
    }
    text += stage.barrier != nullptr ? "barrier:\n" : "stretch:\n";
    text += stage.program->describe();
  }
  return text;
}

}  // namespace slipstream::exec
