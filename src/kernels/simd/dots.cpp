#include "kernels/simd/dots.h"

#include "kernels/simd/narrow.h"
#include "kernels/simd/quads.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

constexpr int kTallest = kRegisters == 32 ? 4 : 2;
// Running sums are set aside after this many elements, which keeps rounding errors small.
constexpr int64_t kSummedDepth = 64 * kLanes;
// How many floats of `right` are asked for ahead of their use, at least.
constexpr int64_t kPrefetchDistance = 1024;
// How many floats of `right` stay in cache while the rows of `left` pass over them.
constexpr int64_t kStripFloats = 4096;

// From this many floats on, `right` is taken to come from memory.
constexpr int64_t kLargeOperand = 1 << 16;

// Adds the dot products over [begin, end) to `totals`.
template <int Rows, class E>
SLIPSTREAM_INLINE void add_dots(const float* left, int64_t left_row, const E* const (&right)[4],
                                int64_t begin, int64_t end, int64_t ahead, Quad (&totals)[Rows]) {
  Vec sums[Rows][4];
  SLIPSTREAM_UNROLL
  for (int i = 0; i < Rows * 4; ++i) sums[i / 4][i % 4] = Vec{};
  const auto step = [&](int64_t at, auto read) __attribute__((always_inline)) {
    Vec factors[Rows];
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) factors[r] = read(left + r * left_row + at);
    SLIPSTREAM_UNROLL
    for (int c = 0; c < 4; ++c) {
      const Vec other = read(right[c] + at);
      SLIPSTREAM_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][c] = fma(factors[r], other, sums[r][c]);
    }
  };
  const auto whole = [](const auto* from) { return widen(from); };
  constexpr int kLine = 64 / sizeof(E);
  int64_t at = begin;
  for (; at + kLine <= end; at += kLine) {
    if (ahead != 0) {
      SLIPSTREAM_UNROLL
      for (const E* row : right) __builtin_prefetch(row + at + ahead, 0, 3);
    }
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kLine; i += kLanes) step(at + i, whole);
  }
  if constexpr (sizeof(E) < sizeof(float)) {
    for (; at + kLanes <= end; at += kLanes) step(at, whole);
  }
  for (; at < end; at += kLanes) {
    const int count = static_cast<int>(min<int64_t>(end - at, kLanes));
    step(at, [count](const auto* from) { return widen_first(from, count); });
  }
  SLIPSTREAM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    totals[r] += sum_lanes_of_four(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
  }
}

// How many rows of `right` the prefetches run ahead, and how many there are. They stop at the end,
// because prefetching an unmapped page costs a walk of the page tables every time.
struct Lead {
  int64_t rows;
  int64_t limit;
};

// Four columns at a time. Where fewer are left, the last is computed again and dropped.
template <int Rows, class E>
void multiply_band(const Dots<E>& dots, int64_t row, int64_t column, int64_t end, Lead lead) {
  const float* left = dots.left + row * dots.left_row;
  for (; column < end; column += 4) {
    const int64_t count = min<int64_t>(end - column, 4);
    const E* right[4];
    SLIPSTREAM_UNROLL
    for (int c = 0; c < 4; ++c) right[c] = dots.right + min(column + c, end - 1) * dots.right_row;
    const int64_t ahead = column + 4 + lead.rows <= lead.limit ? lead.rows * dots.right_row : 0;
    Quad totals[Rows] = {};
    for (int64_t at = 0; at < dots.depth; at += kSummedDepth) {
      add_dots(left, dots.left_row, right, at, min(at + kSummedDepth, dots.depth), ahead, totals);
    }
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      float* out = dots.out + (row + r) * dots.out_row + column;
      const std::int64_t added = (row + r) * dots.addend_row + column;
      Quad total = totals[r];
      if (count == 4) {
        if (dots.addend != nullptr) total += load_quad(dots.addend + added);
        __builtin_memcpy(out, &total, sizeof total);
        continue;
      }
      for (int c = 0; c < count; ++c) {
        out[c] = dots.addend != nullptr ? total[c] + dots.addend[added + c] : total[c];
      }
    }
  }
}

// One column from each quarter of the first 4 * `quarter`. Memory delivers four distant streams
// nearly twice as fast as one, and the processor's own prefetcher follows them best.
template <int Rows = kTallest, class E>
void multiply_quarters(const Dots<E>& dots, int64_t row, int64_t rows, int64_t column,
                       int64_t quarter) {
  const E* right[4];
  SLIPSTREAM_UNROLL
  for (int c = 0; c < 4; ++c) right[c] = dots.right + (column + c * quarter) * dots.right_row;
  for (; row + Rows <= rows; row += Rows) {
    // With several bands, memory would be idle after the first.
    const int64_t ahead = row > 0 && column + 1 < quarter ? dots.right_row : 0;
    Quad totals[Rows] = {};
    for (int64_t at = 0; at < dots.depth; at += kSummedDepth) {
      add_dots(dots.left + row * dots.left_row, dots.left_row, right, at,
               min(at + kSummedDepth, dots.depth), ahead, totals);
    }
    SLIPSTREAM_UNROLL
    for (int i = 0; i < 4 * Rows; ++i) {
      const int64_t at = column + i % 4 * quarter;
      const float total = totals[i / 4][i % 4];
      dots.out[(row + i / 4) * dots.out_row + at] =
          dots.addend != nullptr ? total + dots.addend[(row + i / 4) * dots.addend_row + at]
                                 : total;
    }
  }
  if constexpr (Rows > 1) multiply_quarters<Rows - 1>(dots, row, rows, column, quarter);
}

template <int Rows = kTallest, class E>
void multiply_strip(const Dots<E>& dots, int64_t row, int64_t rows, int64_t begin, int64_t end,
                    Lead lead) {
  for (; row + Rows <= rows; row += Rows) multiply_band<Rows>(dots, row, begin, end, lead);
  if constexpr (Rows > 1) multiply_strip<Rows - 1>(dots, row, rows, begin, end, lead);
}

// The fewest rows of `right`, as a power of two from four up, that hold `floats` floats.
int64_t rows_holding(int64_t floats, int64_t depth) {
  int64_t rows = 4;
  while (rows * max<int64_t>(depth, 16) < floats) rows *= 2;
  return rows;
}

}  // namespace

template <class E>
void multiply_dots(const Dots<E>& dots, int64_t rows, int64_t columns) {
  const int64_t quarter = columns * dots.depth >= kLargeOperand ? columns / 4 : 0;
  for (int64_t column = 0; column < quarter; ++column)
    multiply_quarters(dots, 0, rows, column, quarter);
  const bool one_band = rows <= kTallest;
  const int64_t lead = rows_holding(one_band ? kPrefetchDistance : kStripFloats / 2, dots.depth);
  const int64_t strip = one_band ? columns : lead;
  for (int64_t column = 4 * quarter; column < columns; column += strip) {
    multiply_strip(dots, 0, rows, column, min(column + strip, columns), {lead, columns});
  }
}

template void multiply_dots(const Dots<float>&, int64_t, int64_t);
template void multiply_dots(const Dots<Brain>&, int64_t, int64_t);
template void multiply_dots(const Dots<Half>&, int64_t, int64_t);
template void multiply_dots(const Dots<std::int8_t>&, int64_t, int64_t);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
