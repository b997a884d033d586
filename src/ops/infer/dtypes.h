// Sets of dtypes, and how dtypes are promoted.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <initializer_list>

#include "ops/inference.h"

namespace slipstream::ops::infer {

using Dtype = c10::ScalarType;
using Dtypes = std::uint64_t;

template <class... Each>
constexpr Dtypes set_of(Each... dtypes) {
  return ((Dtypes{1} << static_cast<unsigned>(dtypes)) | ...);
}

constexpr bool is_in(Dtype dtype, Dtypes set) {
  return static_cast<unsigned>(dtype) < 64 && (set_of(dtype) & set) != 0;
}

inline constexpr Dtypes kBools = set_of(c10::kBool);
inline constexpr Dtypes kIndices = set_of(c10::kInt, c10::kLong);
inline constexpr Dtypes kIntegers = kIndices | set_of(c10::kByte, c10::kChar, c10::kShort);
inline constexpr Dtypes kNarrowFloats = set_of(c10::kHalf, c10::kBFloat16);
inline constexpr Dtypes kWideFloats = set_of(c10::kFloat, c10::kDouble);
inline constexpr Dtypes kFloats = kNarrowFloats | kWideFloats;
inline constexpr Dtypes kComplexes = set_of(c10::kComplexFloat, c10::kComplexDouble);
inline constexpr Dtypes kExact = kBools | kIntegers;
inline constexpr Dtypes kInexact = kFloats | kComplexes;
inline constexpr Dtypes kReals = kExact | kFloats;
// Type functions know of no others.
inline constexpr Dtypes kAnyDtype = kReals | kComplexes;

// As `torch.result_type`. It may be `ComplexHalf`, which is not in `kAnyDtype`.
Dtype promoted(std::initializer_list<Strided> operands, Dtype default_dtype);

// Whether converting the number to that dtype passes PyTorch's check for overflow. Where that is in
// doubt, it is false.
bool fits_in(const Operand& number, Dtype dtype);

// The dtype in which a kernel accumulates.
constexpr Dtype widened(Dtype dtype) { return is_in(dtype, kNarrowFloats) ? c10::kFloat : dtype; }

}  // namespace slipstream::ops::infer
