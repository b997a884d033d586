// Takes a short dimension out of the loops, so that vectors run along the others. A buffer of
// points becomes one buffer for each component, and a kernel one kernel for each. A sum over the
// components is then plain addition, which fuses like any other.
//
// Splitting a kernel is right whatever becomes of its buffers: it reads a buffer that stays whole,
// such as an input, with a stride.
#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <utility>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::Op;
using kernels::ReductionInfo;

// In a smaller kernel, starting more loops would cost more than it saves.
constexpr std::int64_t kFewestUnrolled = 1024;
constexpr std::int64_t kMostComponents = 4;
// Where little is then read with a stride: a broadcast has made the array, or its components are
// whole planes.
constexpr std::int64_t kMostCheapComponents = 9;
// Below this, a band keeps the planes of a sum in cache.
constexpr std::int64_t kSmallestPlane = 1024;
// A matrix for each point has two short dimensions.
constexpr int kRounds = 2;

// Element `inner + below * (component + parts * outer)`, of a kernel or a buffer, becomes element
// `inner + below * outer` of that component's.
struct Unrolling {
  std::int64_t below = 1;
  std::int64_t parts = 1;
};

// The access of the first component, and the bytes from one component to the next.
struct Component {
  Access access;
  std::int64_t step = 0;

  [[nodiscard]] Access at(std::int64_t component) const {
    Access moved = access;
    moved.offset += component * step;
    return moved;
  }
};

std::optional<Component> component_of(const Access& whole, Unrolling unrolling) {
  Component component{{whole.buffer, whole.format, whole.offset}};
  auto [below, parts] = unrolling;
  for (Extent extent : whole.extents) {
    if (below > 1) {
      const std::int64_t taken = std::min(below, extent.size);
      if (below % taken != 0 || extent.size % taken != 0) return std::nullopt;
      component.access.add_outer({taken, extent.stride});
      below /= taken;
      extent = {extent.size / taken, extent.stride * taken};
    }
    if (parts > 1 && extent.size > 1) {
      if (extent.size % parts != 0) return std::nullopt;
      component.step = extent.stride;
      extent = {extent.size / parts, extent.stride * parts};
      parts = 1;
    }
    component.access.add_outer(extent);
  }
  return component;
}

// How a buffer would be split to suit the component.
Unrolling unrolling_for(const Component& component, std::int64_t parts) {
  const std::int64_t item = info(component.access.format).size;
  if (std::abs(component.step) > item) return {std::abs(component.step) / item, parts};
  // The kernel may take only some of the buffer's components.
  std::int64_t period = 0;
  for (const Extent& extent : component.access.extents) period = std::gcd(period, extent.stride);
  return {1, component.step == 0 ? 1 : period / item};
}

// Whether a step along the extent stays with its component, by passing all the others.
bool skips_components(const Access& access, const Extent& extent, Unrolling split) {
  return extent.stride % (split.below * split.parts * info(access.format).size) == 0;
}

bool keeps_to_one_component(const Access& access, Unrolling split) {
  const std::int64_t bytes = split.below * info(access.format).size;
  std::int64_t lowest = access.offset % bytes;
  std::int64_t highest = lowest;
  for (const Extent& extent : access.extents) {
    if (!skips_components(access, extent, split))
      (extent.stride < 0 ? lowest : highest) += (extent.size - 1) * extent.stride;
  }
  return lowest >= 0 && highest < bytes;
}

Op combination_of(const ReductionInfo& row) {
  constexpr Op kOps[] = {Op::Add, Op::Mul, Op::Max, Op::Min};
  return kOps[row.combine];
}

// Whether the results for a line's components can be combined into its own.
bool has_partial_results(const ReduceWork& work) {
  return work.result == ReduceWork::Result::Value &&
         info(work.reduction).term != ReductionInfo::Distance;
}

// How many components a kernel suggests that its operand has.
std::int64_t suggested_parts(const Kernel& kernel, const Access& operand) {
  if (kernel.elements * kMostComponents < kFewestUnrolled || operand.buffer == kNone) return 1;
  std::int64_t parts = 1;
  if (const auto* reduce = std::get_if<ReduceWork>(&kernel.work)) {
    if (&operand == kernel.operands.data()) parts = reduce->lines.inner;
  } else if (std::holds_alternative<PointwiseWork>(kernel.work) && !operand.extents.empty()) {
    parts = std::abs(operand.extents[0].stride) / info(operand.format).size;
    return parts <= kMostComponents && kernel.elements * parts >= kFewestUnrolled ? parts : 1;
  }
  return parts <= kMostComponents && kernel.elements >= kFewestUnrolled ? parts : 1;
}

// Whether it is better written out. Its operand may come from a loop, and there from a broadcast.
bool is_short_reduction(const Kernel& kernel, bool is_computed, bool is_broadcast) {
  const auto* work = std::get_if<ReduceWork>(&kernel.work);
  if (work == nullptr || !has_partial_results(*work) || kernel.elements < kFewestUnrolled)
    return false;
  const auto [format, outer, length, inner] = work->lines;
  const bool is_cheap = inner == 1 ? is_broadcast : is_computed;
  return (inner == 1 || inner >= kSmallestPlane) && length > 1 &&
         length <= (is_cheap ? kMostCheapComponents : kMostComponents) &&
         component_of(kernel.operands[0], {inner, length});
}

class Unroller {
 public:
  explicit Unroller(Schedule& schedule) : schedule_(schedule), kernels_(schedule.kernels) {}

  // Returns whether it has split a buffer.
  bool run() {
    const std::vector<Proposal> summed = write_out_short_reductions();
    study_buffers();
    unrollings_.resize(kernels_.size());
    for (const auto& [buffer, split] : summed) propose(buffer, split);
    for (const Kernel& kernel : kernels_) {
      for (const Access& operand : kernel.operands)
        propose(operand.buffer, {1, suggested_parts(kernel, operand)});
    }
    if (proposed_.empty()) return false;
    while (!proposed_.empty()) {
      const BufferId buffer = proposed_.back();
      proposed_.pop_back();
      for (const std::size_t user : plans_[buffer].users) unroll_for(user, buffer);
    }
    for (std::size_t index = 0; index < kernels_.size(); ++index) keep_whole_if_needed(index);
    std::size_t index = 0;
    for (Kernel& kernel : std::exchange(kernels_, {}))
      rewrite(std::move(kernel), unrollings_[index++]);
    return true;
  }

 private:
  using Proposal = std::pair<BufferId, Unrolling>;

  struct BufferPlan {
    c10::SmallVector<std::size_t, 4> users;
    bool is_free = false;
    Unrolling split;
    BufferId first = kNone;  // of the components' buffers
  };

  Access temporary(kernels::Format format, std::int64_t elements) {
    Access access{schedule_.add_buffer(elements * info(format).size), format};
    access.add_outer({elements, info(format).size});
    return access;
  }

  void add_pointwise(const Kernel& origin, Op op, std::vector<Access> operands) {
    const auto& work = std::get<ReduceWork>(origin.work);
    std::int64_t elements = 1;
    for (const Extent& extent : operands.back().extents) elements *= extent.size;
    const std::size_t reads = operands.size() - 1;
    kernels_.push_back(
        {PointwiseWork{op, work.lines.format}, elements, std::move(operands), reads, origin.nodes});
  }

  // Adds the kernels that combine `term(0)` to `term(count - 1)` into the reduction's result.
  template <class Term>
  void combine(const Kernel& reduction, std::int64_t count, Term term) {
    const auto& work = std::get<ReduceWork>(reduction.work);
    const auto fresh = [&] { return temporary(work.lines.format, work.results()); };
    Access total = term(0);
    // A sum starts from zero, which shows if all its terms are -0.
    if (work.reduction == kernels::Reduction::Sum && is_real(work.lines.format)) {
      const Access first = std::exchange(total, fresh());
      add_pointwise(reduction, Op::Add, {first, Access(), total});
    }
    for (std::int64_t i = 1; i < count; ++i) {
      const Access next = term(i);
      const Access before = std::exchange(total, i + 1 < count ? fresh() : reduction.operands[1]);
      add_pointwise(reduction, combination_of(info(work.reduction)), {before, next, total});
    }
  }

  // Gives the buffers that they read, and the components in each.
  std::vector<Proposal> write_out_short_reductions() {
    std::vector<Proposal> summed;
    // For each buffer, the largest of those that loops make it from.
    std::vector<std::int64_t> fed_by(schedule_.buffers.size());
    for (Kernel& kernel : std::exchange(kernels_, {})) {
      std::int64_t fed = 0;
      for (const Access& read : kernel.reads()) {
        if (read.buffer == kNone) continue;
        fed = std::max(fed, fed_by[read.buffer] != 0 ? fed_by[read.buffer]
                                                     : schedule_.buffers[read.buffer].bytes);
      }
      const bool is_broadcast = kMostComponents * fed <= kernel.elements * kFloatBytes;
      const bool is_computed =
          std::holds_alternative<ReduceWork>(kernel.work) && fed_by[kernel.operands[0].buffer] != 0;
      if (!is_short_reduction(kernel, is_computed, is_broadcast)) {
        if (std::holds_alternative<PointwiseWork>(kernel.work)) {
          std::int64_t& known = fed_by[kernel.operands.back().buffer];
          known = std::max(known, fed);
        }
        kernels_.push_back(std::move(kernel));
        continue;
      }
      const auto& work = std::get<ReduceWork>(kernel.work);
      const Component source =
          *component_of(kernel.operands[0], {work.lines.inner, work.lines.length});
      summed.emplace_back(source.access.buffer, unrolling_for(source, work.lines.length));
      combine(kernel, work.lines.length, [&](std::int64_t i) {
        if (info(work.reduction).term != ReductionInfo::Square) return source.at(i);
        Access square = temporary(work.lines.format, work.results());
        add_pointwise(kernel, Op::Square, {source.at(i), square});
        return square;
      });
    }
    return summed;
  }

  void study_buffers() {
    const std::vector<bool> is_private = schedule_.private_buffers();
    plans_.resize(is_private.size());
    std::vector<std::optional<kernels::Format>> formats(plans_.size());
    for (std::size_t id = 0; id < plans_.size(); ++id) plans_[id].is_free = is_private[id];
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      const Kernel& kernel = kernels_[index];
      for (const Access& access : kernel.operands) {
        if (access.buffer == kNone) continue;
        BufferPlan& plan = plans_[access.buffer];
        plan.users.push_back(index);
        const bool is_reduced = std::holds_alternative<ReduceWork>(kernel.work) &&
                                &access == kernel.operands.data() && access.is_adjacent();
        plan.is_free &=
            (is_reduced || std::holds_alternative<PointwiseWork>(kernel.work)) &&
            std::exchange(formats[access.buffer], access.format).value_or(access.format) ==
                access.format;
      }
    }
  }

  [[nodiscard]] static bool can_split(const Kernel& reduction, Unrolling split) {
    const auto& work = std::get<ReduceWork>(reduction.work);
    if (split.below != 1) return false;
    return work.lines.inner == 1 ? has_partial_results(work) && work.lines.length % split.parts == 0
                                 : work.lines.inner % split.parts == 0;
  }

  void propose(BufferId buffer, Unrolling split) {
    if (split.parts < 2 || split.parts > kMostCheapComponents) return;
    BufferPlan& plan = plans_[buffer];
    const auto allows = [&](std::size_t user) {
      return !std::holds_alternative<ReduceWork>(kernels_[user].work) ||
             can_split(kernels_[user], split);
    };
    if (!plan.is_free || plan.split.parts != 1 || !std::ranges::all_of(plan.users, allows)) return;
    plan.split = split;
    proposed_.push_back(buffer);
  }

  // Unrolls the kernel where it goes from one component of the buffer to the next.
  void unroll_for(std::size_t index, BufferId buffer) {
    const Kernel& kernel = kernels_[index];
    if (!std::holds_alternative<PointwiseWork>(kernel.work) || unrollings_[index].parts != 1)
      return;
    const Unrolling split = plans_[buffer].split;
    Unrolling unrolling;
    for (const Access& access : kernel.operands) {
      if (access.buffer != buffer) continue;
      const std::int64_t apart = split.below * info(access.format).size;
      std::int64_t below = 1;
      for (const Extent& extent : access.extents) {
        if (!skips_components(access, extent, split) && apart % extent.stride == 0) {
          const std::int64_t steps = apart / std::abs(extent.stride);
          if (extent.size > steps)
            unrolling = {below * steps, std::min(split.parts, extent.size / steps)};
        }
        below *= extent.size;
      }
    }
    if (unrolling.parts == 1) return;
    c10::SmallVector<Proposal, 4> others;
    Cuts cuts;
    for (const Access& access : kernel.operands) {
      const std::optional<Component> component = component_of(access, unrolling);
      if (!component || !cuts.add(component->access)) return;
      others.emplace_back(access.buffer, unrolling_for(*component, unrolling.parts));
    }
    unrollings_[index] = unrolling;
    for (const auto& [other, its_split] : others) propose(other, its_split);
  }

  void keep_whole_if_needed(std::size_t index) {
    const Kernel& kernel = kernels_[index];
    if (!std::holds_alternative<PointwiseWork>(kernel.work)) return;
    const Unrolling unrolling = unrollings_[index];
    for (const Access& access : kernel.operands) {
      if (parts_of(access) == 1) continue;
      const Component component = *component_of(access, unrolling);
      Unrolling& split = plans_[access.buffer].split;
      for (std::int64_t i = 0; i < unrolling.parts; ++i) {
        if (!keeps_to_one_component(component.at(i), split)) split = {};
      }
    }
  }

  [[nodiscard]] std::int64_t parts_of(const Access& access) const {
    return access.buffer == kNone ? 1 : plans_[access.buffer].split.parts;
  }

  // The same elements, in their component's own buffer.
  Access relocated(Access access) {
    if (parts_of(access) == 1) return access;
    BufferPlan& plan = plans_[access.buffer];
    const std::int64_t parts = plan.split.parts;
    const std::int64_t apart = plan.split.below * info(access.format).size;
    if (plan.first == kNone) {
      const std::int64_t turns = (schedule_.buffers[access.buffer].bytes - 1) / (apart * parts) + 1;
      plan.first = static_cast<BufferId>(schedule_.buffers.size());
      for (std::int64_t i = 0; i < parts; ++i) schedule_.add_buffer(turns * apart);
    }
    const std::int64_t run = access.offset / apart;
    Access moved{plan.first + static_cast<BufferId>(run % parts), access.format,
                 run / parts * apart + access.offset % apart};
    for (const Extent& extent : access.extents)
      moved.add_outer({extent.size, skips_components(access, extent, plan.split)
                                        ? extent.stride / parts
                                        : extent.stride});
    return moved;
  }

  // One reduction for each component, and then loops that put their results together.
  void split_reduction(const Kernel& kernel) {
    const std::int64_t parts = parts_of(kernel.operands[0]);
    ReduceWork work = std::get<ReduceWork>(kernel.work);
    const bool keeps_components = work.lines.inner != 1;
    (keeps_components ? work.lines.inner : work.lines.length) /= parts;
    work.stride /= parts;
    const Component source = *component_of(kernel.operands[0], {1, parts});
    c10::SmallVector<Access, kMostComponents> results;
    for (std::int64_t i = 0; i < parts; ++i) {
      results.push_back(temporary(kernel.operands[1].format, work.results()));
      kernels_.push_back({work,
                          kernel.elements / parts,
                          {relocated(source.at(i)), results.back()},
                          1,
                          kernel.nodes});
    }
    if (!keeps_components)
      return combine(kernel, parts, [&](std::int64_t i) { return results[i]; });
    const Component target = *component_of(kernel.operands[1], {1, parts});
    for (std::int64_t i = 0; i < parts; ++i) {
      kernels_.push_back({PointwiseWork{.domain = target.access.format},
                          work.results(),
                          {results[i], target.at(i)},
                          1,
                          kernel.nodes});
    }
  }

  void rewrite(Kernel kernel, Unrolling unrolling) {
    if (std::holds_alternative<ReduceWork>(kernel.work) && parts_of(kernel.operands[0]) != 1)
      return split_reduction(kernel);
    if (unrolling.parts == 1) {
      for (Access& access : kernel.operands) access = relocated(std::move(access));
      return kernels_.push_back(std::move(kernel));
    }
    kernel.elements /= unrolling.parts;
    const std::size_t first = kernels_.size();
    kernels_.insert(kernels_.end(), unrolling.parts, kernel);
    for (std::size_t operand = 0; operand < kernel.operands.size(); ++operand) {
      const Component component = *component_of(kernel.operands[operand], unrolling);
      for (std::int64_t i = 0; i < unrolling.parts; ++i)
        kernels_[first + i].operands[operand] = relocated(component.at(i));
    }
  }

  Schedule& schedule_;
  std::vector<Kernel>& kernels_;
  std::vector<BufferPlan> plans_;      // for each buffer
  std::vector<Unrolling> unrollings_;  // for each kernel
  std::vector<BufferId> proposed_;
};

}  // namespace

void unroll(Schedule& schedule) {
  const auto has_components = [&](const Kernel& kernel) {
    return is_short_reduction(kernel, true, true) ||
           std::ranges::any_of(kernel.operands, [&](const Access& operand) {
             return suggested_parts(kernel, operand) > 1 && !schedule.buffers[operand.buffer].given;
           });
  };
  for (int round = 0; round < kRounds; ++round) {
    if (std::ranges::none_of(schedule.kernels, has_components) || !Unroller(schedule).run()) return;
  }
}

}  // namespace slipstream::compile
