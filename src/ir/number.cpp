#include "ir/number.h"

#include <cmath>
#include <limits>

namespace slipstream::ir {
namespace {

using Result = std::optional<Number>;

// Whether a double holds it exactly.
bool is_exact(Number number) {
  constexpr std::int64_t kLargest = std::int64_t{1} << 53;
  return number.is_float() || (number.bits >= -kLargest && number.bits <= kLargest);
}

// Python raises wherever one of its functions leaves the finite numbers.
Result finite(double value) { return std::isfinite(value) ? Result(Number::of(value)) : Result(); }

Result whole(double value) {
  if (!(std::abs(value) < 0x1p63)) return {};
  return Number::of(static_cast<std::int64_t>(value));
}

Result power(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0) return {};
  std::int64_t result = 1;
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0 && __builtin_mul_overflow(result, base, &result)) return {};
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return {};
  }
  return Number::of(result);
}

// The quotient that goes with Python's remainder. That is not always the floor of `a / b`.
Result floored(double a, double b) {
  const double rest = std::fmod(a, b);
  const double near = ((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (near == 0) return Number::of(std::copysign(0.0, a / b));
  const double below = std::floor(near);
  return finite(near - below > 0.5 ? below + 1 : below);
}

Result of_bits(Compute op, Number a, Number b) {
  if (a.kind != Number::Kind::Int || b.kind != Number::Kind::Int) return {};
  constexpr std::int64_t kMostShift = 62;
  switch (op) {
    case Compute::Invert: return Number::of(~a.bits);
    case Compute::And: return Number::of(a.bits & b.bits);
    case Compute::Or: return Number::of(a.bits | b.bits);
    case Compute::Xor: return Number::of(a.bits ^ b.bits);
    default: break;
  }
  if (b.bits < 0 || b.bits > kMostShift) return {};
  return evaluate(op == Compute::ShiftLeft ? Compute::Multiply : Compute::FloorDivide, a,
                  Number::of(std::int64_t{1} << b.bits));
}

Result of_floats(Compute op, double a, double b) {
  switch (op) {
    case Compute::Negate: return Number::of(-a);
    case Compute::Abs: return Number::of(std::abs(a));
    case Compute::ToFloat: return Number::of(a);
    case Compute::Truncate: return whole(std::trunc(a));
    case Compute::Floor: return whole(std::floor(a));
    case Compute::Ceil: return whole(std::ceil(a));
    case Compute::Round: return whole(std::nearbyint(a));
    case Compute::Sqrt: return finite(std::sqrt(a));
    case Compute::Exp: return finite(std::exp(a));
    case Compute::Log: return finite(std::log(a));
    case Compute::Log2: return finite(std::log2(a));
    case Compute::Sin: return finite(std::sin(a));
    case Compute::Cos: return finite(std::cos(a));
    case Compute::Add: return Number::of(a + b);
    case Compute::Subtract: return Number::of(a - b);
    case Compute::Multiply: return Number::of(a * b);
    case Compute::Divide: return b != 0 ? Result(Number::of(a / b)) : Result();
    case Compute::Power: return finite(std::pow(a, b));
    case Compute::FloorDivide: return floored(a, b);
    case Compute::Remainder: {
      const double rest = std::fmod(a, b);  // it takes the sign of `b`
      if (rest == 0) return Number::of(std::copysign(0.0, b));
      return finite((rest < 0) != (b < 0) ? rest + b : rest);
    }
    case Compute::Less: return Number::of(a < b);
    case Compute::LessEqual: return Number::of(a <= b);
    case Compute::Equal: return Number::of(a == b);
    default: return {};
  }
}

Result divided(Compute op, std::int64_t a, std::int64_t b) {
  if (b == 0 || a == std::numeric_limits<std::int64_t>::min()) return {};
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  if (op == Compute::FloorDivide) return Number::of((a / b) - (rounded_up ? 1 : 0));
  return Number::of((a % b) + (rounded_up ? b : 0));
}

}  // namespace

Result evaluate(Compute op, Number a, Number b) {
  if (op < Compute::Add) b = a;
  if (op == Compute::Min || op == Compute::Max) {
    if (a.kind != b.kind) return {};
    const Result replaces =
        op == Compute::Min ? evaluate(Compute::Less, b, a) : evaluate(Compute::Less, a, b);
    return replaces == Number::of(true) ? b : a;
  }
  if (!a.is_float() && !b.is_float()) {
    std::int64_t result = 0;
    const auto unless = [&](bool overflow) { return overflow ? Result() : Number::of(result); };
    switch (op) {
      case Compute::Abs:
        if (a.bits >= 0) return Number::of(a.bits);
        [[fallthrough]];
      case Compute::Negate: return unless(__builtin_sub_overflow(0, a.bits, &result));
      case Compute::Truncate:
      case Compute::Floor:
      case Compute::Round:
      case Compute::Ceil: return Number::of(a.bits);
      case Compute::Add: return unless(__builtin_add_overflow(a.bits, b.bits, &result));
      case Compute::Subtract: return unless(__builtin_sub_overflow(a.bits, b.bits, &result));
      case Compute::Multiply: return unless(__builtin_mul_overflow(a.bits, b.bits, &result));
      case Compute::FloorDivide:
      case Compute::Remainder: return divided(op, a.bits, b.bits);
      case Compute::Power: return power(a.bits, b.bits);
      case Compute::Invert:
      case Compute::ShiftLeft:
      case Compute::ShiftRight:
      case Compute::And:
      case Compute::Or:
      case Compute::Xor: return of_bits(op, a, b);
      case Compute::Less: return Number::of(a.bits < b.bits);
      case Compute::LessEqual: return Number::of(a.bits <= b.bits);
      case Compute::Equal: return Number::of(a.bits == b.bits);
      default: break;
    }
  }
  return is_exact(a) && is_exact(b) ? of_floats(op, a.real(), b.real()) : Result();
}

}  // namespace slipstream::ir
