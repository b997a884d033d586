// Scans along the middle dimension of a dense array.
#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "kernels/parallel.h"
#include "kernels/per_isa.h"
#include "kernels/routine.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

constexpr int64_t kElementsForAThread = 1 << 16;
// Neighbouring lines that are worked on together, so that whole cache lines are used.
constexpr int64_t kSideBySide = 64;

// Sums of integers wrap around, and those of floats are kept in double, as ATen's running sums are.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;

// Along `count` neighbouring lines that lie `apart`, and whose elements lie `step` apart.
template <ReductionInfo::Combine How, class T>
[[gnu::always_inline]] inline void scan(const T* from, T* to, int64_t length, int64_t step,
                                        int64_t count, int64_t apart) {
  constexpr bool kPicks = How == ReductionInfo::Greatest || How == ReductionInfo::Least;
  std::conditional_t<kPicks, T, Total<T>> totals[kSideBySide];
  for (int64_t i = 0; i < count; ++i)
    totals[i] = kPicks ? from[i * apart] : How == ReductionInfo::Multiply ? 1 : 0;
  for (; length > 0; --length, from += step, to += step) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      auto& total = totals[i];
      const T x = from[i * apart];
      if constexpr (How == ReductionInfo::Add) total += x;
      if constexpr (How == ReductionInfo::Multiply) total *= x;
      // A NaN in the first argument stays.
      if constexpr (How == ReductionInfo::Greatest) total = std::isnan(x) ? x : std::max(total, x);
      if constexpr (How == ReductionInfo::Least) total = std::isnan(x) ? x : std::min(total, x);
      to[i * apart] = static_cast<T>(total);
    }
  }
}

template <ReductionInfo::Combine How, class T>
void scan_lines(const Lines& lines, const T* from, T* to) {
  const int64_t length = lines.length;
  const int64_t inner = lines.inner;
  if (inner == 1) {
    // Each step waits for the one before it, so several lines go together.
    constexpr int64_t kRows = 4;
    return parallel_for(
        lines.outer, 1 + kElementsForAThread / length, [&](int64_t row, int64_t end) {
          for (; row + kRows <= end; row += kRows)
            scan<How>(from + row * length, to + row * length, length, 1, kRows, length);
          for (; row < end; ++row)
            scan<How>(from + row * length, to + row * length, length, 1, 1, 0);
        });
  }
  const int64_t bundles = (inner + kSideBySide - 1) / kSideBySide;
  const int64_t grain = 1 + kElementsForAThread / (length * std::min(inner, kSideBySide));
  parallel_for(lines.outer * bundles, grain, [&](int64_t bundle, int64_t end) {
    for (; bundle < end; ++bundle) {
      const int64_t column = bundle % bundles * kSideBySide;
      const int64_t first = bundle / bundles * length * inner + column;
      scan<How>(from + first, to + first, length, inner, std::min(kSideBySide, inner - column), 1);
    }
  });
}

}  // namespace

bool run(Isa /*isa*/, const Scan& shape, std::byte* const* operands) {
  with_lane(shape.lines.format, [&]<class T> {
    using enum ReductionInfo::Combine;
    constexpr std::array kKernels = {scan_lines<Add, T>, scan_lines<Multiply, T>,
                                     scan_lines<Greatest, T>, scan_lines<Least, T>};
    const auto kernel = kKernels[shape.combine];
    kernel(shape.lines, reinterpret_cast<const T*>(operands[0]), reinterpret_cast<T*>(operands[1]));
  });
  return true;
}

}  // namespace slipstream::kernels
