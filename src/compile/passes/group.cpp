// Keeps large intermediate results in cache, by running neighbouring kernels a block at a time.
#include <algorithm>
#include <numeric>
#include <utility>

#include "compile/passes.h"
#include "kernels/parallel.h"

namespace slipstream::compile {
namespace {

// A smaller result is still in cache when the next kernel starts.
constexpr std::int64_t kLargeKernel = std::int64_t{1} << 13;
// Longer rows would leave the cache, and might be too few to share among threads.
constexpr std::int64_t kLongestBandRow = std::int64_t{1} << 16;
// A stencil in place does not stop to look for a signal.
constexpr std::int64_t kLargestStencil = std::int64_t{1} << 24;
constexpr std::size_t kLongestBand = 24;
// How many runs of kernels may wait for one that joins them.
constexpr std::size_t kMostStrands = 4;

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

// What the last kernel leaves of the band's rows: the most that suit it, and all that it shares.
std::int64_t rows_with_last(const Schedule& schedule, std::span<const Kernel> band) {
  const Kernel& added = band.back();
  std::int64_t rows = added.most_parts();
  const auto share = [&](const Kernel& writer, const Kernel& user) {
    for (const Access& written : writer.writes()) {
      for (const Access& access : user.operands) {
        if (schedule.storage_of(access) != schedule.storage_of(written)) continue;
        const Buffer& buffer = schedule.buffers[access.buffer];
        const std::int64_t slabs =
            std::gcd(most_slabs(access, buffer), most_slabs(written, buffer));
        rows = access.buffer == written.buffer ? std::gcd(rows, slabs) : 1;
      }
    }
  };
  // A scatter writes all over its table, which does no harm while no other kernel touches that.
  if (!added.scatters()) share(added, added);
  for (const Kernel& kernel : band.first(band.size() - 1)) {
    share(kernel, added);
    share(added, kernel);
  }
  return rows;
}

bool feeds(const Schedule& schedule, const Kernel& writer, const Kernel& reader) {
  return std::ranges::any_of(reader.reads(),
                             [&](const Access& a) { return writes_storage(schedule, writer, a); });
}

// The longest run of kernels that make a band, and that data flowing between them connects.
Group band_at(const Schedule& schedule, std::size_t first) {
  const std::span<const Kernel> rest = std::span(schedule.kernels).subspan(first);
  Group group{.first = first, .rows = rest[0].most_parts()};
  std::int64_t rows = 0;
  std::int64_t largest = 0;
  bool may_fail = false;
  bool commits = false;
  c10::SmallVector<std::uint32_t, kMostStrands + 1> strands;  // sets of connected kernels
  for (std::size_t last = 0; last < std::min(rest.size(), kLongestBand); ++last) {
    const Kernel& kernel = rest[last];
    // A band that scatters runs on one thread.
    if (kernel.most_parts() == 0 || (kernel.scatters() && kernels::thread_count() > 1)) break;
    rows = std::gcd(rows, rows_with_last(schedule, rest.first(last + 1)));
    largest = std::max(largest, kernel.elements);
    may_fail |= kernel.checks_data();
    commits |= schedule.writes_outside(kernel);
    if (rows == 1 || largest / rows > kLongestBandRow || (may_fail && commits)) break;
    std::uint32_t strand = 1U << last;
    for (std::size_t other = 0; other < last; ++other) {
      if (feeds(schedule, rest[other], kernel)) strand |= 1U << other;
    }
    for (std::size_t i = strands.size(); i-- > 0;) {
      if ((strands[i] & strand) == 0) continue;
      strand |= strands[i];
      strands.erase(strands.begin() + i);
    }
    strands.push_back(strand);
    if (strands.size() > kMostStrands) break;
    if (strands.size() == 1 && last > 0) group = {first, last + 1, rows};
  }
  return group;
}

// Whether the access goes up through memory, and never back.
bool rises(const Access& access) {
  std::int64_t span = 0;
  for (const Extent& extent : access.extents) {
    if (extent.stride <= span) return false;
    span += (extent.size - 1) * extent.stride;
  }
  return true;
}

// In `u[1:-1] += u[:-2] + u[2:]`, one loop reads `u` and the next overwrites it. They can take
// turns if the second keeps behind. The group has no lag if they are not such loops.
Group stencil_at(const Schedule& schedule, std::size_t first) {
  const Kernel& reader = schedule.kernels[first];
  const Kernel& writer = schedule.kernels[first + 1];
  if (!std::holds_alternative<LoopWork>(reader.work) ||
      !std::holds_alternative<LoopWork>(writer.work) || reader.elements != writer.elements ||
      reader.elements > kLargestStencil || writer.writes().size() != 1 ||
      !feeds(schedule, reader, writer) || kernels::thread_count() > 1) {
    return {};
  }
  const Access& target = writer.operands.back();
  if (!rises(target) || writes_storage(schedule, reader, target)) return {};
  const auto [rows, row_bytes] = target.extents.back();
  std::int64_t lag = 0;
  for (Access read : reader.reads()) {
    if (!writes_storage(schedule, writer, read)) continue;
    lag =
        std::max(lag, (target.offset - std::exchange(read.offset, target.offset) + row_bytes - 1) /
                          row_bytes);
    if (read != target) return {};
  }
  for (const Kernel* kernel : {&reader, &writer}) {
    for (const Access& access : kernel->operands) {
      if (!writes_storage(schedule, reader, access)) continue;
      if (std::ranges::count(reader.writes(), access) == 0 ||
          most_slabs(access, schedule.buffers[access.buffer]) % rows != 0)
        return {};
    }
  }
  if (lag * (reader.elements / rows) > kLongestBandRow / 4 || 8 * lag > rows) return {};
  return {first, 2, rows, lag};
}

Group group_at(const Schedule& schedule, std::size_t first) {
  const std::span<const Kernel> rest = std::span(schedule.kernels).subspan(first);
  if (rest[0].elements < kLargeKernel || rest.size() == 1)
    return {.first = first, .rows = rest[0].most_parts()};
  if (is_epilogue(schedule, rest[0], rest[1])) return {.first = first, .count = 2};
  const Group stencil = stencil_at(schedule, first);
  return stencil.lag != 0 ? stencil : band_at(schedule, first);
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
