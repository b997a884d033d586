// Copies between strided matrices and panels: dense blocks of scratch whose rows are whole vectors.
#pragma once

#include <cstdint>

#include "kernels/matmul.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// panel[c][r] = from[r][c], where a row of the panel is `rows` rounded up to whole vectors. The
// padding holds zeros or copies of the last row.
void transpose_in(const float* from, MatrixStrides strides, std::int64_t rows, std::int64_t columns,
                  float* panel);

// A matrix with adjacent columns, and what to add to it on the way there.
struct Destination {
  float* out;
  std::int64_t out_row;
  const float* addend;  // May be null, or `out`.
  std::int64_t addend_row;
};

// out[r][c] = addend[r][c] + panel[c][r], the way back.
void transpose_out(const float* panel, std::int64_t rows, std::int64_t columns, Destination to);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
