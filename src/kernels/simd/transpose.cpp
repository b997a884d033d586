#include "kernels/simd/transpose.h"

#include "kernels/simd/quads.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

using std::int64_t;

void transpose_in(const float* from, MatrixStrides strides, int64_t rows, int64_t columns,
                  float* panel) {
  const int64_t width = round_up(rows, kLanes);
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int count = static_cast<int>(min<int64_t>(rows - row, kLanes));
    float* to = panel + row;
    if (strides.row == 1) {
      for (int64_t column = 0; column < columns; ++column) {
        store(to + column * width, load_up_to(from + row + column * strides.column, count));
      }
      continue;
    }
    const LaneRows lanes(from + row * strides.row, strides.row, count);
    if (strides.column == 1 && columns >= 4) {
      for (int64_t next = 0; next < columns; next += 4) {
        const int64_t column = min(next, columns - 4);
        Vec four[4];
        lanes.read_four(column, four);
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i) store(to + (column + i) * width, four[i]);
      }
      continue;
    }
    for (int64_t column = 0; column < columns; ++column) {
      SLIPSTREAM_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        to[column * width + lane] = lanes.starts[lane][column * strides.column];
      }
    }
  }
}

void transpose_out(const float* panel, int64_t rows, int64_t columns, Destination to) {
  const int64_t width = round_up(rows, kLanes);
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int count = static_cast<int>(min<int64_t>(columns - column, kLanes));
    const LaneRows lanes(panel + column * width, width, count);
    for (int64_t row = 0; row < rows; row += 4) {
      Vec four[4];
      lanes.read_four(row, four);
      SLIPSTREAM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (row + i == rows) break;
        if (to.addend != nullptr) {
          four[i] += load_up_to(to.addend + (row + i) * to.addend_row + column, count);
        }
        store_up_to(to.out + (row + i) * to.out_row + column, four[i], count);
      }
    }
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
