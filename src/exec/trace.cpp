// Cuts a recording's graph at its barriers, and gives registers to the tensors that cross a cut.
#include "exec/trace.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <unordered_map>
#include <utility>

#include "exec/digest.h"
#include "exec/tensor/frames.h"
#include "exec/tensor/program.h"
#include "ir/graph.h"

namespace slipstream::exec {
namespace {

template <class Visit>
void for_each_operand(Script& script, Visit& visit) {
  for (Statement& statement : script) std::ranges::for_each(statement.operands, std::ref(visit));
}

template <class Visit>
void for_each_operand(Expression& expression, Visit& visit) {
  for_each_operand(expression.script, visit);
  visit(expression.value);
}

template <class Visit>
void for_each_operand(Barrier& barrier, Visit& visit) {
  for_each_operand(barrier.commit, visit);
  for_each_operand(barrier.locals, visit);
  for_each_operand(barrier.result, visit);
  if (barrier.call) std::ranges::for_each(barrier.call->operands, std::ref(visit));
  for (FrameRecipe& frame : barrier.frames) {
    visit(frame.function);
    visit(frame.substitute);
    visit(frame.generator);
    std::ranges::for_each(frame.slots, std::ref(visit));
  }
}

// Copies a range of nodes into a graph of their own.
class Slicer {
 public:
  Slicer(const TensorWork& work, bool intercepted) : work_(work) {
    slice.intercepted = intercepted;
  }

  void add(ir::Node node) {
    reshapes_in_place |= node.varies && node.op->hasTag(at::Tag::inplace_view);
    for (ir::ValueId& id : node.inputs) id = copy(id, false);
    for (ir::ValueId& id : node.writes) id = copy(id, false);
    for (ir::ValueId& id : node.outputs) id = copy(id, true);
    slice.nodes.push_back(std::move(node));
  }

  ir::Graph slice;
  std::vector<TensorId> input_tensors;
  std::vector<TensorId> new_tensors;
  std::unordered_map<TensorId, ir::ValueId> latest;
  bool reshapes_in_place = false;

 private:
  ir::ValueId copy(ir::ValueId id, bool is_result) {
    if (const auto known = copies_.find(id); known != copies_.end()) return known->second;
    ir::Value value = work_.graph[id];
    for (ir::ValueId& item : value.items) item = copy(item, is_result);
    const ir::ValueId own = copies_[id] = slice.add(std::move(value));
    if (slice[own].kind != ir::ValueKind::Tensor) return own;
    const TensorId tensor = work_.tensor_of_value[id];
    const auto [entry, is_new] = latest.try_emplace(tensor, own);
    if (!is_result) {
      slice.inputs.push_back(own);
      input_tensors.push_back(tensor);
    } else if (is_new) {
      new_tensors.push_back(tensor);
    } else {
      const ir::Value& before = slice[std::exchange(entry->second, own)];
      reshapes_in_place |= before.type != slice[own].type || before.offset != slice[own].offset ||
                           before.storage != slice[own].storage;
    }
    return own;
  }

  const TensorWork& work_;
  std::unordered_map<ir::ValueId, ir::ValueId> copies_;
};

}  // namespace

class StageBuilder {
 public:
  StageBuilder(Trace& trace, const TensorWork& work, bool planned)
      : trace_(trace),
        work_(work),
        planned_(planned),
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
      if (operand.kind == Operand::Kind::Tensor) operand.index = register_of_[operand.index];
    };
    for (Barrier& barrier : trace_.recording_.barriers) for_each_operand(barrier, to_register);
    for_each_operand(trace_.recording_.result, to_register);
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
                                       : Operand{Operand::Kind::Tensor, register_of_[tensor]});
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
    const std::optional<std::string> problem = ir::verify(graph);
    TORCH_INTERNAL_ASSERT(!problem, problem.value_or(""));
    stage.barrier = range.barrier;
    if (range.barrier != nullptr) {
      range.barrier->stage = index;
      epoch_ = std::max(epoch_, range.barrier->epoch);
    }
    const bool plan = planned_ && range.barrier == nullptr && !slicer.reshapes_in_place;
    if (!range.marks.empty()) {
      stage.program =
          make_framed(std::move(graph), {trace_.recording_.outline.spans, range.marks}, plan);
    } else if (plan) {
      stage.program = make_plan(std::move(graph));
    } else {
      stage.program = make_boxed(std::move(graph), range.barrier != nullptr);
    }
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
    for (Stage& stage : trace_.stages_) std::ranges::for_each(stage.inputs, std::ref(visit));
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
    }
    for (Epoch& epoch : recording.epochs) {
      std::erase_if(epoch.taken,
                    [&](const auto& link) { return renumbered[link.first] == kUnused; });
      for (Epoch::Link& link : epoch.taken) renumber(link.first);
    }
  }

  Trace& trace_;
  const TensorWork& work_;
  bool planned_;
  std::vector<Range> ranges_;
  std::size_t next_mark_ = 0;
  std::vector<int> last_use_;  // per tensor, a stage; one past the last for the result
  std::vector<std::int32_t>& register_of_;
  std::size_t epoch_ = 0;
};

Trace::Trace(Recording recording, const TensorWork& work, bool planned)
    : recording_(std::move(recording)) {
  write_digests(work.graph, recording_);
  StageBuilder(*this, work, planned).build();
  trees_.resize(recording_.epochs.size());
  for (const ir::Node& node : work.graph.nodes) {
    if (!node.op) continue;
    bool differentiated = false;
    for (const ir::ValueId output : node.outputs) {
      work.graph.for_each_leaf(
          output, [&](ir::ValueId id) { differentiated |= work.graph[id].type.requires_grad; });
    }
    operators_.push_back(
        {&node.op->operator_name(), node.site, differentiated && node.grad_enabled});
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
    all.push_back({c10::toString(*name), &recording_.sites[site], differentiated});
  }
  return all;
}

std::vector<std::string> Trace::kernels() const {
  std::vector<std::string> all;
  for (const Stage& stage : stages_) {
    std::ranges::move(stage.program->kernels(), std::back_inserter(all));
  }
  return all;
}

std::string Trace::describe() const {
  std::string text;
  for (const Stage& stage : stages_) {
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
