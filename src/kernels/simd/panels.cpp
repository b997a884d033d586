#include "kernels/simd/panels.h"

#include "kernels/simd/narrow.h"
#include "kernels/simd/transpose.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

using std::int64_t;

namespace {

// As the one for floats, through a few lines of each row at a time.
template <class E>
void transpose_in(const E* from, MatrixStrides strides, int64_t rows, int64_t columns,
                  float* panel) {
  constexpr int64_t kStretch = 128;
  Vec room[kPanelColumns * kStretch / kLanes];
  auto* wide = reinterpret_cast<float*>(room);
  for (int64_t first = 0; first < columns; first += kStretch) {
    const int64_t count = min(kStretch, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      const E* line = from + row * strides.row + first * strides.column;
      float* to = wide + row * kStretch;
      int64_t i = 0;
      if (strides.column == 1) {
#pragma GCC unroll 4
        for (; i + kLanes <= count; i += kLanes) store(to + i, widen(line + i));
      }
      for (; i < count; ++i) to[i] = line[i * strides.column];
    }
    SLIPSTREAM_ISA::transpose_in(static_cast<const float*>(wide), {kStretch, 1}, rows, count,
                                 panel + first * round_up(rows, kLanes));
  }
}

}  // namespace

template <class E>
void pack_panels(const E* b, MatrixStrides strides, int64_t depth, int64_t columns, float* to) {
  int64_t column = 0;
  if (strides.column == 1) {
    column = columns / kPanelColumns * kPanelColumns;
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t c = 0; c < column; c += kPanelColumns) {
        SLIPSTREAM_UNROLL
        for (int v = 0; v < kPanelColumns; v += kLanes) {
          store(to + c * depth + k * kPanelColumns + v, widen(b + k * strides.row + c + v));
        }
      }
    }
  }
  for (; column < columns; column += kPanelColumns) {
    transpose_in(b + column * strides.column, {strides.column, strides.row},
                 min<int64_t>(kPanelColumns, columns - column), depth, to + column * depth);
  }
}

template void pack_panels(const float*, MatrixStrides, int64_t, int64_t, float*);
template void pack_panels(const Brain*, MatrixStrides, int64_t, int64_t, float*);
template void pack_panels(const Half*, MatrixStrides, int64_t, int64_t, float*);
template void pack_panels(const std::int8_t*, MatrixStrides, int64_t, int64_t, float*);

void multiply_terms(const Panels& panels, int64_t first, int64_t count, const float* b,
                    MatrixStrides strides, int64_t columns, float* sums, Prefetcher& ahead) {
  for (int64_t row = 0; row < panels.rows; row += kPanelColumns) {
    const int64_t width = panels.width_at(row);
    multiply_tiles({b, strides.column, strides.row, panels.lanes_at(row) + first * width, width,
                    count, first > 0 ? sums + row : nullptr, panels.rows, sums + row, panels.rows},
                   columns, width, ahead);
  }
}

void multiply_strip(const Panels& panels, const float* b, MatrixStrides strides, int64_t columns,
                    float* sums, Prefetcher& ahead) {
  const int64_t piece = even_piece(panels.depth, kLongestSum, 16);
  for (int64_t k = 0; k < panels.depth; k += piece) {
    multiply_terms(panels, k, min(piece, panels.depth - k), b + k * strides.row, strides, columns,
                   sums, ahead);
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
