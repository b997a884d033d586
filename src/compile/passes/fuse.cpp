// Fusion and dead code, in one walk from the last kernel to the first. A pointwise kernel sinks
// into the loop that first depends on it, and so a result that only that loop reads is never
// stored.
#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "compile/passes.h"

namespace slipstream::compile {

namespace {

using kernels::Op;

// Unrelated work this small shares a loop, to save the cost of starting one.
constexpr std::int64_t kSmallLoop = 2048;
// A buffer of this many bytes is worth freeing early.
constexpr std::int64_t kLargeBuffer = std::int64_t{1} << 16;

struct Member {
  const Kernel* kernel;
  bool stored;  // whether anything after its loop reads its result
};

// One step of the new schedule: a loop, or any other single kernel.
struct Fusion {
  c10::SmallVector<Member, 4> members;  // last first
  bool is_loop = false;
  std::optional<kernels::Format> domain;  // none while any would do
  c10::SmallVector<const Access*, 8> loads;
  int stores = 0;
  int terms = 0;
  Cuts cuts;
};

// Fusions are numbered from the end of the program, so a higher number runs sooner.
struct Dependents {
  int next_reader = kNone;
  int next_writer = kNone;
  int last_reader = std::numeric_limits<int>::max();
};

// None for logic on truth values, which any domain does alike.
std::optional<kernels::Format> domain_of(const Kernel& kernel) {
  const auto& work = std::get<PointwiseWork>(kernel.work);
  const Op op = work.op;
  bool is_logic = op == Op::Load || op == Op::Where || (op >= Op::Less && op <= Op::Or);
  for (std::size_t i = 0; is_logic && i < kernel.operands.size(); ++i) {
    const Access& access = kernel.operands[i];
    is_logic = access.buffer != kNone ? access.format == kernels::Format::Bool
                                      : work.constants[i] == 0 || work.constants[i] == 1;
  }
  return is_logic ? std::nullopt : std::optional(work.domain);
}

// Whether the two take turns within each step, as two columns of a narrow matrix do.
bool are_interleaved(const Access& a, const Access& b) {
  if (a.buffer != b.buffer || a.format != b.format) return false;
  std::int64_t step = 0;
  for (const Access* access : {&a, &b}) {
    for (const Extent& extent : access->extents) step = std::gcd(step, extent.stride);
  }
  return step != 0 && (a.offset - b.offset) % step != 0;
}

// Turns the members of a fusion into one formula.
class LoopWriter {
 public:
  Kernel write(const Fusion& fusion) && {
    const std::size_t streams = fusion.loads.size() + fusion.stores;
    terms_.reserve(fusion.terms + streams);
    operands_.reserve(streams);
    for (std::size_t i = fusion.members.size(); i-- > 0;) add(fusion.members[i]);
    const std::size_t read_count = operands_.size();
    for (const Known& known : known_) {
      if (!known.stored) continue;
      const int stored = stream(*known.access);
      if (known.load != kNone) terms_[known.load].overwritten_by = stored;
      push({.op = Op::Store, .arguments = {known.term}, .stream = stored});
    }
    const std::int64_t elements = fusion.members[0].kernel->elements;
    return {LoopWork{std::move(terms_), fusion.domain.value_or(kernels::Format::Int32)}, elements,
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
    const Kernel& kernel = *member.kernel;
    nodes_.append(kernel.nodes.begin(), kernel.nodes.end());
    const auto& work = std::get<PointwiseWork>(kernel.work);
    kernels::Term term{.op = work.op};
    for (std::size_t i = 0; i < kernel.read_count; ++i) {
      term.arguments[i] = read(kernel.operands[i], work.constants[i]);
    }
    Known& result = find(kernel.operands.back());
    result.term = work.op == Op::Load ? term.arguments[0] : push(term);
    result.stored = member.stored;
  }

  std::vector<kernels::Term> terms_;
  std::vector<Access> operands_;
  c10::SmallVector<Known, 32> known_;
  decltype(Kernel::nodes) nodes_;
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
    for (std::size_t index = schedule_.kernels.size(); index-- > 0;) {
      const Kernel& kernel = schedule_.kernels[index];
      if (const auto* boxed = std::get_if<BoxedWork>(&kernel.work)) {
        place_boxed(kernel, *boxed);
      } else if (is_needed(kernel)) {
        place_kernel(kernel);
      }
    }
    std::vector<Kernel> fused;
    fused.reserve(fusions_.size());
    for (std::size_t index = fusions_.size(); index-- > 0;) {
      const Fusion& fusion = fusions_[index];
      Kernel& first = schedule_.kernels[fusion.members[0].kernel - schedule_.kernels.data()];
      fused.push_back(fusion.is_loop ? LoopWriter().write(fusion) : std::move(first));
    }
    schedule_.kernels = std::move(fused);
  }

 private:
  [[nodiscard]] int newest() const { return static_cast<int>(fusions_.size()) - 1; }

  void note_read(std::int32_t storage, int fusion) {
    Dependents& dependents = dependents_[storage];
    dependents.next_reader = std::max(dependents.next_reader, fusion);
    dependents.last_reader = std::min(dependents.last_reader, fusion);
  }

  void note_write(std::int32_t storage, int fusion) {
    dependents_[storage].next_writer = std::max(dependents_[storage].next_writer, fusion);
  }

  [[nodiscard]] bool is_read_after(const Kernel& kernel, int fusion) const {
    const std::int32_t storage = schedule_.storage_of(kernel.operands.back());
    return schedule_.storages[storage].escapes || dependents_[storage].last_reader < fusion;
  }

  // A kernel that may fail stays for the sake of the operator's error.
  [[nodiscard]] bool is_needed(const Kernel& kernel) const {
    return std::holds_alternative<NumberWork>(kernel.work) || kernel.checks_data() ||
           is_read_after(kernel, newest() + 1);
  }

  // Any boxed call but a view may raise, so it stays whether or not its results are used.
  void place_boxed(const Kernel& kernel, const BoxedWork& work) {
    const ir::Node& node = graph_.nodes[work.node];
    if (work.is_view) {
      bool needed = false;
      graph_.for_each_leaf(node.outputs[0],
                           [&](ir::ValueId id) { needed |= schedule_.needs_tensor[id]; });
      if (!needed) return;
    }
    fusions_.push_back({.members = {{&kernel, true}}});
    if (!work.is_view) next_producer_ = newest();
    node.for_each_read(graph_, [&](ir::ValueId id) {
      schedule_.needs_tensor[id] = true;
      if (!work.is_view && is_tensor(graph_[id])) note_read(graph_[id].storage, newest());
    });
    for (const ir::ValueId id : node.writes) note_write(graph_[id].storage, newest());
  }

  void place_kernel(const Kernel& kernel) {
    const bool is_pointwise = std::holds_alternative<PointwiseWork>(kernel.work);
    int fusion = is_pointwise ? sink(kernel) : kNone;
    if (fusion == kNone) {
      fusions_.push_back({.is_loop = is_pointwise});
      fusion = newest();
      if (is_pointwise) {
        TORCH_INTERNAL_ASSERT(join(kernel, fusion), "a kernel does not fit an empty loop");
      } else {
        fusions_.back().members.push_back({&kernel, true});
        if (!std::holds_alternative<NumberWork>(kernel.work)) next_producer_ = fusion;
      }
    }
    for (const Access& read : kernel.reads()) {
      if (read.buffer != kNone) note_read(schedule_.storage_of(read), fusion);
    }
    for (const Access& written : kernel.writes()) note_write(schedule_.storage_of(written), fusion);
  }

  // Puts the kernel into an existing loop, if it can, and returns that loop.
  int sink(const Kernel& kernel) {
    const Dependents& result = dependents_[schedule_.storage_of(kernel.operands.back())];
    int limit = std::max(result.next_reader, result.next_writer);
    for (const Access& read : kernel.reads()) {
      if (read.buffer == kNone) continue;
      limit = std::max(limit, dependents_[schedule_.storage_of(read)].next_writer);
    }
    if (limit != kNone && !would_hoard(kernel, limit) && join(kernel, limit)) return limit;
    if (limit >= newest() || (kernel.elements > kSmallLoop && !shares_a_load(kernel))) return kNone;
    return join(kernel, newest()) ? newest() : kNone;
  }

  // Whether the next loop reads one of the kernel's arrays too, which may then never be stored.
  [[nodiscard]] bool shares_a_load(const Kernel& kernel) const {
    if (std::get<PointwiseWork>(kernel.work).is_piece) return false;
    return std::ranges::any_of(fusions_.back().loads, [&](const Access* load) {
      return !schedule_.buffers[load->buffer].given &&
             std::ranges::count(kernel.reads(), *load) != 0;
    });
  }

  // Whether waiting for that fusion would keep more alive than it saves. A running total of many
  // products must not keep them all, to add them up in one loop at the end. Nor may one column of
  // each.
  [[nodiscard]] bool would_hoard(const Kernel& kernel, int fusion) const {
    if (next_producer_ <= fusion) return false;
    int large = 0;
    std::int64_t held = 0;
    for (const Access& read : kernel.reads()) {
      if (read.buffer == kNone) continue;
      const Buffer& buffer = schedule_.buffers[read.buffer];
      if (dependents_[buffer.storage].last_reader <= fusion) continue;
      if (buffer.bytes >= kLargeBuffer) ++large;
      if (!is_input_[buffer.storage] && !schedule_.storages[buffer.storage].escapes)
        held = std::max(held, buffer.bytes);
    }
    const std::int64_t saved = schedule_.buffers[kernel.operands.back().buffer].bytes;
    return large > 1 || (held >= kLargeBuffer && held > 2 * saved);
  }

  // Whether the two may run element by element: they share written memory only in step.
  [[nodiscard]] bool can_interleave(const Kernel& first, const Kernel& second) const {
    const auto agree = [&](const Access& written, const Access& other) {
      return other.buffer == kNone ||
             schedule_.storage_of(written) != schedule_.storage_of(other) || written == other ||
             are_interleaved(written, other);
    };
    const Access& early = first.operands.back();
    const Access& late = second.operands.back();
    const bool disjoint = std::get<PointwiseWork>(first.work).is_piece &&
                          std::get<PointwiseWork>(second.work).is_piece;
    return (disjoint || agree(early, late)) &&
           std::ranges::all_of(second.reads(), [&](const Access& a) { return agree(early, a); }) &&
           std::ranges::all_of(first.reads(), [&](const Access& a) { return agree(late, a); });
  }

  bool join(const Kernel& kernel, int index) {
    Fusion& fusion = fusions_[index];
    if (!fusion.is_loop) return false;
    const std::optional<kernels::Format> domain = domain_of(kernel);
    if (domain && fusion.domain && domain != fusion.domain) return false;
    for (const Member& member : fusion.members) {
      if (member.kernel->elements != kernel.elements || !can_interleave(kernel, *member.kernel))
        return false;
    }
    Cuts cuts = fusion.cuts;
    if (!std::ranges::all_of(kernel.operands, [&](const Access& a) { return cuts.add(a); })) {
      return false;
    }
    auto loads = fusion.loads;
    const auto is = [](const Access& access) {
      return [&access](const Access* other) { return *other == access; };
    };
    loads.erase(std::ranges::remove_if(loads, is(kernel.operands.back())).begin(), loads.end());
    int terms = fusion.terms + 1;
    for (const Access& read : kernel.reads()) {
      if (read.buffer == kNone) {
        ++terms;
      } else if (std::ranges::none_of(loads, is(read))) {
        loads.push_back(&read);
      }
    }
    const bool stored = is_read_after(kernel, index);
    const int stores = fusion.stores + (stored ? 1 : 0);
    if (std::ssize(loads) + stores > kernels::kMaxStreams ||
        terms + kernels::kMaxStreams > kernels::kMaxTerms) {
      return false;
    }
    fusion.members.push_back({&kernel, stored});
    if (domain) fusion.domain = domain;
    fusion.loads = std::move(loads);
    fusion.stores = stores;
    fusion.terms = terms;
    fusion.cuts = cuts;
    return true;
  }

  Schedule& schedule_;
  const ir::Graph& graph_;
  std::vector<Dependents> dependents_;  // for each storage
  std::vector<bool> is_input_;          // for each storage
  std::vector<Fusion> fusions_;
  int next_producer_ = kNone;  // the next fusion that is neither a loop nor a view
};

bool must_keep_order(const Schedule& schedule, const Kernel& first, const Kernel& second) {
  bool meet = false;
  schedule.for_each_storage(first, [&](std::int32_t storage, bool written) {
    schedule.for_each_storage(second, [&](std::int32_t other, bool also_written) {
      meet |= storage == other && (written || also_written);
    });
  });
  return meet;
}

// The loop that fills a scatter's table has sunk to just before it. That parts the scatter from the
// kernels that make its values, with which it could share a band. So the loop rises past those.
void clear_the_way_for_scatters(Schedule& schedule) {
  constexpr std::size_t kFarthest = 16;
  std::vector<Kernel>& kernels = schedule.kernels;
  for (std::size_t scatter = 1; scatter < kernels.size(); ++scatter) {
    if (!kernels[scatter].scatters() ||
        !std::holds_alternative<LoopWork>(kernels[scatter - 1].work) ||
        kernels[scatter - 1].operands.back().buffer != kernels[scatter].operands.back().buffer) {
      continue;
    }
    for (std::size_t at = scatter - 1; at > 0 && scatter - at < kFarthest; --at) {
      const Kernel& before = kernels[at - 1];
      if (before.most_parts() == 0 || before.scatters() || schedule.writes_outside(kernels[at]) ||
          must_keep_order(schedule, before, kernels[at])) {
        break;
      }
      std::swap(kernels[at - 1], kernels[at]);
    }
  }
}

}  // namespace

void fuse(Schedule& schedule) {
  Fuser(schedule).run();
  clear_the_way_for_scatters(schedule);
}

}  // namespace slipstream::compile
