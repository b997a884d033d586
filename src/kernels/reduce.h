// Reductions of rows of adjacent floats, along them or across them.
#pragma once

#include <cstdint>

#include "kernels/per_isa.h"

namespace slipstream::kernels {

// Max and Min give NaN for a row that has one. Mean adds up the distances from the row's first
// element, so the mean of equal numbers is exact. A norm would magnify any error in it.
enum class Reduction : std::uint8_t { Sum, SumOfSquares, Mean, Max, Min };

struct Rows {
  const float* data = nullptr;
  std::int64_t count = 0;
  std::int64_t width = 0;   // at least 1
  std::int64_t stride = 0;  // in elements
};

// Writes one float for each row, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(void reduce_rows(Reduction reduction, const Rows& rows, float* out));

inline constexpr std::int64_t kWidestColumns = 512;

// Writes one float for each of at most kWidestColumns columns, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(void reduce_columns(Reduction reduction, const Rows& rows, float* out));

inline void reduce(Isa isa, Reduction reduction, const Rows& rows, float* out) {
  SLIPSTREAM_FOR_ISA(isa, reduce_rows)(reduction, rows, out);
}

}  // namespace slipstream::kernels
