// The kernel under a reduction. It works on a bundle of lines, and gives one result for each.
#pragma once

#include "kernels/reduce.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

inline constexpr std::int64_t kLargestBundle = 512;

// Either rows, whose elements are adjacent and which lie `stride` apart, or adjacent columns,
// whose elements lie that far apart.
template <class T>
struct LineBundle {
  const T* data;
  std::int64_t count;
  std::int64_t length;
  std::int64_t stride;
  bool are_rows;
};

// What a mean takes distances from. Those from a larger number might overflow, or be NaN.
template <class T, class Numbers>
SLIPSTREAM_INLINE Numbers origin_for(Numbers first) {
  constexpr T kLargest = sizeof(T) == sizeof(float) ? 0x1p100 : 0x1p900;
  return max(first, -first) < kLargest ? first : Numbers{};
}

template <class T>
void fold(Reduction reduction, const LineBundle<T>& lines, T* out);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
