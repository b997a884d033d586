#include "ops/infer/dtypes.h"

#include <cmath>
#include <limits>

namespace slipstream::ops::infer {
namespace {

Dtype joined(Dtype a, Dtype b) {
  if (a == Dtype::Undefined || a == b) return b;
  return b == Dtype::Undefined ? a : c10::promoteTypes(a, b);
}

// A weaker operand has a say only if it is of a higher category: bool, integer, float, complex.
Dtype overruled(Dtype strong, Dtype weak) {
  if (strong == Dtype::Undefined) return weak;
  if (weak == Dtype::Undefined || c10::isComplexType(strong)) return strong;
  if (c10::isComplexType(weak)) {
    if (is_in(strong, kNarrowFloats)) return c10::kComplexHalf;
    return is_in(strong, kFloats) ? c10::toComplexType(strong) : weak;
  }
  if (is_in(strong, kFloats)) return strong;
  return strong == c10::kBool || is_in(weak, kFloats) ? joined(strong, weak) : strong;
}

template <class T>
bool is_within(const Operand& number) {
  using Limits = std::numeric_limits<T>;
  if (number.dtype != c10::kDouble && Limits::is_integer) {
    return number.integer >= static_cast<std::int64_t>(Limits::lowest()) &&
           number.integer <= static_cast<std::int64_t>(Limits::max());
  }
  const double value =
      number.dtype == c10::kDouble ? number.real : static_cast<double>(number.integer);
  if (!std::isfinite(value)) return !Limits::is_integer;
  const auto most = static_cast<double>(Limits::max());
  return value >= static_cast<double>(Limits::lowest()) &&
         (Limits::is_integer ? value < most : value <= most);
}

}  // namespace

Dtype promoted(std::initializer_list<Strided> operands, Dtype default_dtype) {
  Dtype of_arrays = Dtype::Undefined;
  Dtype of_scalars = Dtype::Undefined;
  Dtype of_numbers = Dtype::Undefined;
  for (const Strided& operand : operands) {
    if (!operand.is_number) {
      Dtype& so_far = operand.sizes.empty() ? of_scalars : of_arrays;
      so_far = joined(so_far, operand.dtype);
    } else if (is_in(operand.dtype, kComplexes)) {
      of_numbers =
          joined(of_numbers, is_in(default_dtype, kWideFloats) ? c10::toComplexType(default_dtype)
                                                               : c10::kComplexHalf);
    } else {
      of_numbers =
          joined(of_numbers, is_in(operand.dtype, kFloats) ? default_dtype : operand.dtype);
    }
  }
  return overruled(of_arrays, overruled(of_scalars, of_numbers));
}

bool fits_in(const Operand& number, Dtype dtype) {
  if (is_in(number.dtype, kComplexes)) return is_in(dtype, kComplexes);
  if (!number.has_value || number.dtype == c10::kBool) return true;
  switch (dtype) {
    case c10::kByte: return is_within<std::uint8_t>(number);
    case c10::kChar: return is_within<std::int8_t>(number);
    case c10::kShort: return is_within<std::int16_t>(number);
    case c10::kInt: return is_within<std::int32_t>(number);
    case c10::kLong: return is_within<std::int64_t>(number);
    case c10::kHalf: return is_within<c10::Half>(number);
    case c10::kBFloat16: return is_within<c10::BFloat16>(number);
    case c10::kFloat:
    case c10::kComplexFloat: return is_within<float>(number);
    default: return true;
  }
}

}  // namespace slipstream::ops::infer
