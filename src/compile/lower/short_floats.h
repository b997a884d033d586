// How operators treat bfloat16 and float16.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "kernels/pointwise.h"
#include "ops/table.h"

namespace slipstream::compile {

inline bool is_short_float(c10::ScalarType dtype) {
  return dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

inline kernels::Op rounding_to(c10::ScalarType dtype) {
  return dtype == c10::kHalf ? kernels::Op::RoundToHalf : kernels::Op::RoundToBrain;
}

inline float rounded_to(c10::ScalarType dtype, double number) {
  const auto single = static_cast<float>(number);
  return dtype == c10::kHalf ? static_cast<float>(c10::Half(single))
                             : static_cast<float>(c10::BFloat16(single));
}

// In the last three ways, eager computes in float32 and rounds its result once. So the rule is
// shown operands and results of float32, and the builder converts them.
enum class ShortFloats : std::uint8_t {
  Refused,
  Moved,           // it computes nothing, and the rule sees the tensors as they are
  RoundedNumbers,  // a number among the arguments takes the tensors' type first
  ExactNumbers,
  FloatParameters,  // the same, and its weights may be in float32 already
};

// Whether the processor multiplies matrices in this type itself. It may also be int8.
bool has_native_products(c10::ScalarType dtype);

}  // namespace slipstream::compile
