// Keeps large intermediate results in cache, by running neighbouring kernels a block at a time.
#include <algorithm>
#include <numeric>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

// A smaller result is still in cache when the next kernel starts.
constexpr std::int64_t kLargeKernel = std::int64_t{1} << 13;
// Longer rows would leave the cache, and might be too few to share among threads.
constexpr std::int64_t kLongestBandRow = std::int64_t{1} << 16;
constexpr std::size_t kLongestBand = 24;

bool writes_storage(const Schedule& schedule, const Kernel& kernel, const Access& access) {
  return access.buffer != kNone && std::ranges::any_of(kernel.writes(), [&](const Access& written) {
           return schedule.storage_of(written) == schedule.storage_of(access);
         });
}

bool is_epilogue(const Schedule& schedule, const Kernel& product, const Kernel& loop) {
  if (!std::holds_alternative<kernels::MatmulShape>(product.work) ||
      !std::holds_alternative<LoopWork>(loop.work) || loop.elements != product.elements) {
    return false;
  }
  const Access& result = product.operands.back();
  const auto in_step = [&](const Access& a) {
    return a == result || !writes_storage(schedule, product, a);
  };
  const auto overwritten = [&](const Access& a) { return writes_storage(schedule, loop, a); };
  return std::ranges::count(loop.reads(), result) != 0 &&
         std::ranges::all_of(loop.operands, in_step) &&
         std::ranges::none_of(product.reads(), overwritten);
}

// The most equal parts that the kernel can be cut into; zero if it cannot be in a band.
std::int64_t most_parts(const Kernel& kernel) {
  if (const auto* reduce = std::get_if<ReduceWork>(&kernel.work)) return reduce->lines.outer;
  return std::holds_alternative<LoopWork>(kernel.work) ? kernel.elements : 0;
}

// The most equal slabs that the access cuts its whole buffer into, visiting one after another.
std::int64_t most_slabs(const Access& access, const Buffer& buffer) {
  if (access.extents.empty()) return 1;
  const Extent& outer = access.extents.back();
  std::int64_t last = access.offset;
  for (std::size_t i = 0; i + 1 < access.extents.size(); ++i) {
    last += (access.extents[i].size - 1) * access.extents[i].stride;
  }
  return outer.size * outer.stride == buffer.bytes && last < outer.stride ? outer.size : 1;
}

// The rows of a band of these kernels, or zero if they do not make one.
std::int64_t band_rows(const Schedule& schedule, std::span<const Kernel> kernels) {
  const Kernel& added = kernels.back();
  const auto feeds_it = [&](const Kernel& kernel) {
    return std::ranges::any_of(
        added.reads(), [&](const Access& a) { return writes_storage(schedule, kernel, a); });
  };
  if (most_parts(added) == 0 || std::ranges::none_of(kernels.first(kernels.size() - 1), feeds_it)) {
    return 0;
  }
  std::int64_t rows = 0;
  std::int64_t largest = 0;
  for (const Kernel& writer : kernels) {
    rows = std::gcd(rows, most_parts(writer));
    largest = std::max(largest, writer.elements);
    for (const Access& written : writer.writes()) {
      for (const Kernel& kernel : kernels) {
        for (const Access& access : kernel.operands) {
          if (schedule.storage_of(access) != schedule.storage_of(written)) continue;
          if (access.buffer != written.buffer) return 0;
          rows = std::gcd(rows, most_slabs(access, schedule.buffers[access.buffer]));
        }
      }
    }
  }
  return rows > 1 && largest / rows <= kLongestBandRow ? rows : 0;
}

Group group_at(const Schedule& schedule, std::size_t first) {
  const std::span<const Kernel> rest = std::span(schedule.kernels).subspan(first);
  Group group{.first = first, .rows = most_parts(rest[0])};
  if (rest[0].elements < kLargeKernel || rest.size() == 1) return group;
  if (is_epilogue(schedule, rest[0], rest[1])) return {.first = first, .count = 2};
  while (group.rows != 0 && group.count < std::min(rest.size(), kLongestBand)) {
    const std::int64_t rows = band_rows(schedule, rest.first(group.count + 1));
    if (rows == 0) break;
    group.rows = rows;
    ++group.count;
  }
  return group;
}

}  // namespace

std::vector<Group> group(const Schedule& schedule) {
  std::vector<Group> groups;
  for (std::size_t first = 0; first < schedule.kernels.size(); first += groups.back().count) {
    Group& group = groups.emplace_back(group_at(schedule, first));
    // Alone, a reduction can share out its columns too.
    const auto* reduce = std::get_if<ReduceWork>(&schedule.kernels[first].work);
    if (reduce != nullptr && group.count == 1) group.rows = reduce->results();
  }
  return groups;
}

}  // namespace slipstream::compile
