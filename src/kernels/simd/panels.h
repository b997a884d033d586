// Products in which one operand has been copied into panels, and the other, a weight, is broadcast
// from where it lies.
#pragma once

#include <cstdint>

#include "kernels/matmul.h"
#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// Running sums are set aside after this many terms, which keeps rounding errors small.
inline constexpr std::int64_t kSummedDepth = 128;
// The same, where a sum is cut into equal pieces.
inline constexpr std::int64_t kLongestSum = kSummedDepth + kSummedDepth / 4;
// A weight of up to this many elements is taken to be in cache.
inline constexpr std::int64_t kSmallMatrix = 16384;
// Columns of a weight that pass over a panel while it is in the first-level cache.
inline constexpr std::int64_t kStripColumns = 24;

// A matrix of `rows` by `depth`, as the transposes of its bands of kPanelColumns rows.
struct Panels {
  float* data;
  std::int64_t rows;  // Rounded up to whole vectors.
  std::int64_t depth;

  // The first term of the vector that starts at `row`, and how far each term is from the next.
  [[nodiscard]] SLIPSTREAM_INLINE float* lanes_at(std::int64_t row) const {
    return data + row / kPanelColumns * kPanelColumns * depth + row % kPanelColumns;
  }
  [[nodiscard]] SLIPSTREAM_INLINE std::int64_t width_at(std::int64_t row) const {
    return min<std::int64_t>(kPanelColumns, rows - row / kPanelColumns * kPanelColumns);
  }
};

// Copies `depth` rows of `b` into panels, which have a lane for each of its `columns`.
template <class E>
void pack_panels(const E* b, MatrixStrides strides, std::int64_t depth, std::int64_t columns,
                 float* to);

// Adds `count` terms from the `first` on to sums[c][r], the dot product of column c of `b` and row
// r of the panels. `b` starts at those terms. The very first replace what `sums` holds.
void multiply_terms(const Panels& panels, std::int64_t first, std::int64_t count, const float* b,
                    MatrixStrides strides, std::int64_t columns, float* sums, Prefetcher& ahead);

// The same for all terms.
void multiply_strip(const Panels& panels, const float* b, MatrixStrides strides,
                    std::int64_t columns, float* sums, Prefetcher& ahead);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
