// The kernels that take part in no fusion. Each has a shape, and reads its operands in the order
// given here; the last is the result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "kernels/convolution.h"
#include "kernels/fourier.h"
#include "kernels/isa.h"
#include "kernels/lookup.h"
#include "kernels/matmul.h"
#include "kernels/pointwise.h"
#include "kernels/reduce.h"
#include "kernels/resample.h"

namespace slipstream::kernels {

// Lines, and their running sums, products or extremes.
struct Scan {
  Lines lines;
  ReductionInfo::Combine combine = ReductionInfo::Add;
};

// Dense planes of Float, the maxima of their windows, and the int64 position of each in its plane:
// that of the last NaN, or else of the first maximum. There is no dilation.
struct Peaks {
  std::int64_t planes = 1;
  WindowAxis height;
  WindowAxis width;
};

// One number, and a result that is never written. Fails unless the number is zero.
struct Forbid {
  Format domain = Format::Float;
};

// A, B and X, of Float or Double, with A @ X = B. A is square, and `shape.inner` is the only batch.
// Fails if A is so nearly singular that LAPACK might call it so, or is not finite.
struct Solve {
  static constexpr std::int64_t kLargest = 16;

  Format format = Format::Float;
  MatmulShape shape;
  std::int64_t x_column_stride = 1;
};

// A, B and their product, in float64.
struct WideProduct {
  MatmulShape shape;
};

using Routine = std::variant<Bags, Scan, Resample, Peaks, Forbid, Solve, WideProduct, Fourier>;

inline constexpr std::size_t kMaxRoutineOperands = 5;

// These return false on failure, and the operator is then to be left to ATen.
bool run(Isa isa, const Bags& shape, std::byte* const* operands);
bool run(Isa isa, const Scan& shape, std::byte* const* operands);
bool run(Isa isa, const Resample& shape, std::byte* const* operands);
bool run(Isa isa, const Peaks& shape, std::byte* const* operands);
inline bool run(Isa /*isa*/, Forbid shape, std::byte* const* operands) {
  return with_lane(shape.domain, [&]<class T> { return *reinterpret_cast<T*>(operands[0]) == 0; });
}
bool run(Isa isa, const Solve& shape, std::byte* const* operands);
bool run(Isa isa, const WideProduct& shape, std::byte* const* operands);
bool run(Isa isa, const Fourier& transform, std::byte* const* operands);

inline bool may_fail(const Routine& routine) {
  return std::holds_alternative<Bags>(routine) || std::holds_alternative<Forbid>(routine) ||
         std::holds_alternative<Solve>(routine) || std::holds_alternative<Fourier>(routine);
}

}  // namespace slipstream::kernels
