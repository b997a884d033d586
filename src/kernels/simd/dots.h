// Matrix products as dot products, for operands that both run along the summed dimension. Nothing
// is copied and no lane is idle, however few the rows.
#pragma once

#include <cstdint>

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// out[r][c] = addend[r][c] + the dot product of left[r] and right[c], which have `depth` elements.
template <class E>
struct Dots {
  const float* left;
  std::int64_t left_row;
  const E* right;
  std::int64_t right_row;
  std::int64_t depth;
  const float* addend;  // May be null, or `out`.
  std::int64_t addend_row;
  float* out;
  std::int64_t out_row;
};

// Reads `right` from memory once, and `left` many times.
template <class E>
void multiply_dots(const Dots<E>& dots, std::int64_t rows, std::int64_t columns);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
