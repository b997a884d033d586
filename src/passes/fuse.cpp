// Fusion and dead code, in one walk from the last task to the first. A pointwise task sinks into
// the loop that first depends on it, and so a result that only that loop reads is never stored.
#include <algorithm>
#include <limits>
#include <utility>

#include "passes/passes.h"

namespace slipstream::passes {

bool Cuts::add(const Access& access) {
  std::int64_t count = 1;
  for (const Extent& extent : access.extents) {
    count *= extent.size;
    std::int64_t* const begin = counts_.data();
    std::int64_t* const end = begin + size_;
    std::int64_t* const above = std::lower_bound(begin, end, count);
    if (above != end && *above == count) continue;
    if (size_ == counts_.size() || (above != end && *above % count != 0) ||
        (above != begin && count % *(above - 1) != 0)) {
      return false;
    }
    std::copy_backward(above, end, end + 1);
    *above = count;
    ++size_;
  }
  return true;
}

namespace {

using kernels::Op;

// Unrelated work this small shares a loop, to save the cost of starting one.
constexpr std::int64_t kSmallLoop = 2048;
// A buffer of this many bytes is worth freeing early.
constexpr std::int64_t kLargeBuffer = std::int64_t{1} << 16;

struct Member {
  const Task* task;
  bool stored;  // whether anything after its loop reads its result
};

// One step of the new schedule: a loop, or any other single task.
struct Stage {
  std::vector<Member> members;  // last first
  bool is_loop = false;
  std::vector<const Access*> loads;
  int stores = 0;
  int terms = 0;
  Cuts cuts;
};

// Stages are numbered from the end of the program, so a higher number runs sooner.
struct Dependents {
  int next_reader = kNone;
  int next_writer = kNone;
  int last_reader = std::numeric_limits<int>::max();
};

kernels::Format domain_of(const Task& task) { return std::get<PointwiseWork>(task.work).domain; }

// Turns the members of a stage into one formula.
class LoopWriter {
 public:
  Task write(const Stage& stage) && {
    for (std::size_t i = stage.members.size(); i-- > 0;) add(stage.members[i]);
    const std::size_t read_count = operands_.size();
    for (const Known& known : known_) {
      if (!known.stored) continue;
      const int stored = stream(*known.access);
      if (known.load != kNone) terms_[known.load].overwritten_by = stored;
      push({.op = Op::Store, .arguments = {known.term}, .stream = stored});
    }
    const std::int64_t elements = stage.members[0].task->elements;
    return {LoopWork{std::move(terms_), domain_of(*stage.members[0].task)}, elements,
            std::move(operands_), read_count, std::move(nodes_)};
  }

 private:
  struct Known {
    const Access* access;
    int term = kNone;  // what it holds now
    int load = kNone;  // what it held before the loop, if that is read
    bool stored = false;
  };

  int push(const kernels::Term& term) {
    terms_.push_back(term);
    return static_cast<int>(terms_.size()) - 1;
  }

  int stream(const Access& access) {
    operands_.push_back(access);
    return static_cast<int>(operands_.size()) - 1;
  }

  Known& find(const Access& access) {
    for (Known& known : known_) {
      if (*known.access == access) return known;
    }
    return known_.emplace_back(Known{&access});
  }

  int read(const Access& access, double constant) {
    if (access.buffer == kNone) return push({.op = Op::Constant, .constant = constant});
    Known& known = find(access);
    if (known.term == kNone) {
      known.term = known.load = push({.op = Op::Load, .stream = stream(access)});
    }
    return known.term;
  }

  void add(const Member& member) {
    const Task& task = *member.task;
    nodes_.append(task.nodes.begin(), task.nodes.end());
    const auto& work = std::get<PointwiseWork>(task.work);
    kernels::Term term{.op = work.op};
    for (std::size_t i = 0; i < task.read_count; ++i) {
      term.arguments[i] = read(task.operands[i], work.constants[i]);
    }
    Known& result = find(task.operands.back());
    result.term = work.op == Op::Load ? term.arguments[0] : push(term);
    result.stored = member.stored;
  }

  std::vector<kernels::Term> terms_;
  std::vector<Access> operands_;
  std::vector<Known> known_;
  decltype(Task::nodes) nodes_;
};

class Fuser {
 public:
  explicit Fuser(Schedule& schedule)
      : schedule_(schedule),
        graph_(schedule.graph),
        dependents_(schedule.storages.size()),
        is_input_(schedule.storages.size()) {
    for (const ir::ValueId id : graph_.inputs) is_input_[graph_[id].storage] = true;
  }

  void run() {
    schedule_.needs_tensor.assign(graph_.values.size(), false);
    for (const ir::ValueId id : graph_.outputs) schedule_.needs_tensor[id] = true;
    for (std::size_t index = schedule_.tasks.size(); index-- > 0;) {
      const Task& task = schedule_.tasks[index];
      if (const auto* boxed = std::get_if<BoxedWork>(&task.work)) {
        place_boxed(task, *boxed);
      } else if (is_needed(task)) {
        place_kernel(task);
      }
    }
    std::vector<Task> fused;
    fused.reserve(stages_.size());
    for (std::size_t index = stages_.size(); index-- > 0;) {
      const Stage& stage = stages_[index];
      fused.push_back(stage.is_loop ? LoopWriter().write(stage) : *stage.members[0].task);
    }
    schedule_.tasks = std::move(fused);
  }

 private:
  [[nodiscard]] int newest() const { return static_cast<int>(stages_.size()) - 1; }

  void note_read(std::int32_t storage, int stage) {
    Dependents& dependents = dependents_[storage];
    dependents.next_reader = std::max(dependents.next_reader, stage);
    dependents.last_reader = std::min(dependents.last_reader, stage);
  }

  void note_write(std::int32_t storage, int stage) {
    dependents_[storage].next_writer = std::max(dependents_[storage].next_writer, stage);
  }

  [[nodiscard]] bool is_read_after(const Task& task, int stage) const {
    const std::int32_t storage = schedule_.storage_of(task.operands.back());
    return schedule_.storages[storage].escapes || dependents_[storage].last_reader < stage;
  }

  // A routine that may fail stays for the sake of the operator's error.
  [[nodiscard]] bool is_needed(const Task& task) const {
    if (std::holds_alternative<NumberWork>(task.work)) return true;
    const auto* routine = std::get_if<kernels::Routine>(&task.work);
    return is_read_after(task, newest() + 1) || (routine != nullptr && kernels::may_fail(*routine));
  }

  // Any boxed call but a view may raise, so it stays whether or not its results are used.
  void place_boxed(const Task& task, const BoxedWork& work) {
    const ir::Node& node = graph_.nodes[work.node];
    if (work.is_view) {
      bool needed = false;
      graph_.for_each_leaf(node.outputs[0],
                           [&](ir::ValueId id) { needed |= schedule_.needs_tensor[id]; });
      if (!needed) return;
    }
    stages_.push_back({.members = {{&task, true}}});
    if (!work.is_view) next_producer_ = newest();
    node.for_each_read(graph_, [&](ir::ValueId id) {
      schedule_.needs_tensor[id] = true;
      if (!work.is_view && is_tensor(graph_[id])) note_read(graph_[id].storage, newest());
    });
    for (const ir::ValueId id : node.writes) note_write(graph_[id].storage, newest());
  }

  void place_kernel(const Task& task) {
    const bool is_pointwise = std::holds_alternative<PointwiseWork>(task.work);
    int stage = is_pointwise ? sink(task) : kNone;
    if (stage == kNone) {
      stages_.push_back({.is_loop = is_pointwise});
      stage = newest();
      if (is_pointwise) {
        TORCH_INTERNAL_ASSERT(join(task, stage), "a task does not fit an empty loop");
      } else {
        stages_.back().members.push_back({&task, true});
        if (!std::holds_alternative<NumberWork>(task.work)) next_producer_ = stage;
      }
    }
    for (const Access& read : task.reads()) {
      if (read.buffer != kNone) note_read(schedule_.storage_of(read), stage);
    }
    for (const Access& written : task.writes()) note_write(schedule_.storage_of(written), stage);
  }

  // Puts the task into an existing loop, if it can, and returns that loop.
  int sink(const Task& task) {
    const Dependents& result = dependents_[schedule_.storage_of(task.operands.back())];
    int limit = std::max(result.next_reader, result.next_writer);
    for (const Access& read : task.reads()) {
      if (read.buffer == kNone) continue;
      limit = std::max(limit, dependents_[schedule_.storage_of(read)].next_writer);
    }
    if (limit != kNone && !would_hoard(task, limit) && join(task, limit)) return limit;
    if (limit < newest() && task.elements <= kSmallLoop && join(task, newest())) return newest();
    return kNone;
  }

  // Whether waiting for that stage would keep more alive than it saves. A running total of many
  // products must not keep them all, to add them up in one loop at the end. Nor may one column of
  // each.
  [[nodiscard]] bool would_hoard(const Task& task, int stage) const {
    if (next_producer_ <= stage) return false;
    int large = 0;
    std::int64_t held = 0;
    for (const Access& read : task.reads()) {
      if (read.buffer == kNone) continue;
      const Buffer& buffer = schedule_.buffers[read.buffer];
      if (dependents_[buffer.storage].last_reader <= stage) continue;
      if (buffer.bytes >= kLargeBuffer) ++large;
      if (!is_input_[buffer.storage] && !schedule_.storages[buffer.storage].escapes)
        held = std::max(held, buffer.bytes);
    }
    const std::int64_t saved = schedule_.buffers[task.operands.back().buffer].bytes;
    return large > 1 || (held >= kLargeBuffer && held > 2 * saved);
  }

  // Whether the two may run element by element: they share written memory only in step.
  [[nodiscard]] bool can_interleave(const Task& first, const Task& second) const {
    const auto agree = [&](const Access& written, const Access& other) {
      return other.buffer == kNone ||
             schedule_.storage_of(written) != schedule_.storage_of(other) || written == other;
    };
    const Access& early = first.operands.back();
    const Access& late = second.operands.back();
    const bool disjoint = std::get<PointwiseWork>(first.work).is_piece &&
                          std::get<PointwiseWork>(second.work).is_piece;
    return (disjoint || agree(early, late)) &&
           std::ranges::all_of(second.reads(), [&](const Access& a) { return agree(early, a); }) &&
           std::ranges::all_of(first.reads(), [&](const Access& a) { return agree(late, a); });
  }

  bool join(const Task& task, int index) {
    Stage& stage = stages_[index];
    if (!stage.is_loop) return false;
    for (const Member& member : stage.members) {
      if (member.task->elements != task.elements || domain_of(*member.task) != domain_of(task) ||
          !can_interleave(task, *member.task)) {
        return false;
      }
    }
    Cuts cuts = stage.cuts;
    if (!std::ranges::all_of(task.operands, [&](const Access& a) { return cuts.add(a); })) {
      return false;
    }
    std::vector<const Access*> loads = stage.loads;
    const auto is = [](const Access& access) {
      return [&access](const Access* other) { return *other == access; };
    };
    std::erase_if(loads, is(task.operands.back()));
    int terms = stage.terms + 1;
    for (const Access& read : task.reads()) {
      if (read.buffer == kNone) {
        ++terms;
      } else if (std::ranges::none_of(loads, is(read))) {
        loads.push_back(&read);
      }
    }
    const bool stored = is_read_after(task, index);
    const int stores = stage.stores + (stored ? 1 : 0);
    if (std::ssize(loads) + stores > kernels::kMaxStreams ||
        terms + kernels::kMaxStreams > kernels::kMaxTerms) {
      return false;
    }
    stage.members.push_back({&task, stored});
    stage.loads = std::move(loads);
    stage.stores = stores;
    stage.terms = terms;
    stage.cuts = cuts;
    return true;
  }

  Schedule& schedule_;
  const ir::Graph& graph_;
  std::vector<Dependents> dependents_;  // for each storage
  std::vector<bool> is_input_;          // for each storage
  std::vector<Stage> stages_;
  int next_producer_ = kNone;  // the next stage that is neither a loop nor a view
};

}  // namespace

void fuse(Schedule& schedule) { Fuser(schedule).run(); }

}  // namespace slipstream::passes
