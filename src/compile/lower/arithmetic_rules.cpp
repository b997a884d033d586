// Arithmetic whose formula depends on the type, or on the value of an operand.
#include <bit>
#include <cmath>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;

// ---- Powers ----

// Each product adds up to half an ulp.
constexpr double kLargestMultipliedPower = 12;

Array whole_power(Builder& b, const Array& x, std::int64_t exponent) {
  if (exponent == 1) return x;
  const Array even = b.map(Square, {whole_power(b, x, exponent / 2)});
  return exponent % 2 == 0 ? even : b.map(Mul, {even, x});
}

// For a positive multiple of one half.
Array multiplied_power(Builder& b, const Array& x, double exponent) {
  const auto whole = static_cast<std::int64_t>(exponent);
  if (exponent == std::trunc(exponent)) return whole_power(b, x, whole);
  if (whole == 0) return b.map(Sqrt, {x});
  // Unlike a root, these powers make a positive number of a negative infinity or zero.
  const Array base = b.map(Where, {b.map(Equal, {x, -HUGE_VAL}), HUGE_VAL, x});
  const Array power = b.map(Mul, {b.map(Sqrt, {base}), whole_power(b, base, whole)});
  return whole % 2 == 0 ? b.map(Abs, {power}) : power;
}

void power(Builder& b) {
  const Array x = b.input("self");
  const Array exponent = b.input("exponent");
  // ATen chooses its formula by the value of a number.
  b.require(!exponent.is_variable && b.result().dtype == b.domain());
  // It takes some elements to the exact power, and others to the rounded one.
  b.require(exponent.number == 0 || static_cast<float>(exponent.number) != 0);
  b.require(!b.widened_from() ||
            (exponent.is_number() && (exponent.number == 2 || exponent.number == 3)));
  b.finish(exponent.is_number() ? raised(b, x, exponent.number) : b.map(Pow, {x, exponent}));
}

// ---- Divisions ----

// Leaves it to ATen to raise for an integer that is zero.
Array divisor_of(Builder& b) {
  const Array y = b.input("other");
  b.require(b.result().dtype == b.domain());
  if (b.is_real()) return y;
  if (y.is_number()) {
    b.require(y.number != 0);
  } else {
    b.forbid(b.map(Equal, {y, 0.0}));
  }
  return y;
}

// The power of two that an integer divisor is, or -1.
int bits_in(const Builder& b, const Array& y) {
  if (b.is_real() || !y.is_number() || !b.fits_domain(y) || y.number < 1) return -1;
  const auto divisor = static_cast<std::uint64_t>(y.number);
  return std::has_single_bit(divisor) ? std::countr_zero(divisor) : -1;
}

Array rest_of(Builder& b, const Array& x, const Array& y) {
  if (!b.is_real()) return b.map(Rest, {x, y});
  // Where a quotient nearly overflows, ATen's result depends on the element's place in its vectors.
  const Array size = b.map(Abs, {x});
  const Array limit = b.map(Mul, {b.map(Abs, {y}), b.domain() == at::kFloat ? 1e37 : 1e299});
  const Array is_plain = b.map(And, {b.map(Less, {size, HUGE_VAL}), b.map(NotEqual, {y, 0.0})});
  b.forbid(b.map(And, {b.map(Less, {limit, size}), is_plain}));
  return b.map(Fmod, {x, y});
}

// Whether rounding the quotient towards zero has rounded it up.
Array was_rounded_up(Builder& b, const Array& rest, const Array& y) {
  if (y.is_number()) return y.number < 0 ? b.map(Less, {0.0, rest}) : b.map(Less, {rest, 0.0});
  const Array differ = b.map(NotEqual, {b.map(Less, {y, 0.0}), b.map(Less, {rest, 0.0})});
  return b.map(And, {differ, b.map(NotEqual, {rest, 0.0})});
}

void fmod(Builder& b) { b.finish(rest_of(b, b.input("self"), divisor_of(b))); }

void remainder(Builder& b) {
  const Array x = b.input("self");
  const Array y = divisor_of(b);
  if (bits_in(b, y) >= 0) return b.finish(b.map(BitAnd, {x, y.number - 1}));
  const Array rest = rest_of(b, x, y);
  b.finish(b.map(Where, {was_rounded_up(b, rest, y), b.map(Add, {rest, y}), rest}));
}

void floor_divide(Builder& b) {
  const Array x = b.input("self");
  const Array y = divisor_of(b);
  if (const int bits = bits_in(b, y); bits >= 0)
    return b.finish(b.map(ShiftRight, {x, static_cast<double>(bits)}));
  if (!b.is_real()) {
    const Array quotient = b.map(Quotient, {x, y});
    const Array rest = b.map(Sub, {x, b.map(Mul, {quotient, y})});
    return b.finish(b.map(Sub, {quotient, was_rounded_up(b, rest, y)}));
  }
  // As in Python, the quotient agrees with the remainder, and not with the rounded `x / y`.
  const Array rest = rest_of(b, x, y);
  const Array near =
      b.map(Sub, {b.map(Div, {b.map(Sub, {x, rest}), y}), was_rounded_up(b, rest, y)});
  const Array below = b.map(Floor, {near});
  const Array whole = b.map(Add, {below, b.map(Less, {0.5, b.map(Sub, {near, below})})});
  const Array plain = b.map(Div, {x, y});
  const Array result =
      b.map(Where, {b.map(Equal, {near, 0.0}), b.map(CopySign, {0.0, plain}), whole});
  b.finish(b.map(Where, {b.map(Equal, {y, 0.0}), plain, result}));
}

void divide(Builder& b) {
  if (!b.has("rounding_mode")) return b.finish(b.map(Div, {b.input("self"), b.input("other")}));
  if (b.constant("rounding_mode").toStringRef() == "floor") return floor_divide(b);
  const Array x = b.input("self");
  const Array y = divisor_of(b);
  b.finish(b.is_real() ? b.map(Trunc, {b.map(Div, {x, y})}) : b.map(Quotient, {x, y}));
}

// ---- Differences and cross products ----

void difference(Builder& b) {
  Array x = b.input("self");
  const std::int64_t dim = b.constant("dim").toInt();
  const std::int64_t times = b.constant("n").toInt();
  if (!b.require(!b.has("prepend") && !b.has("append") && x.dtype == b.domain() && x.has_dim(dim) &&
                 times <= 4))
    return;
  for (std::int64_t i = 0; i < times; ++i) {
    const std::int64_t length = x.sizes[x.wrap(dim)] - 1;
    x = b.map(Sub, {x.narrow(dim, 1, length), x.narrow(dim, 0, length)});
  }
  b.finish(x);
}

void cross_product(Builder& b) {
  const Array x = b.input("self");
  const Array y = b.input("other");
  const Array& out = b.result();
  // Without a dimension, ATen warns.
  if (!b.require(b.has("dim") && x.dtype == b.domain() && y.dtype == x.dtype &&
                 x.rank() == y.rank()))
    return;
  const std::int64_t dim = b.constant("dim").toInt();
  const auto at = [&](const Array& v, std::int64_t i) { return v.narrow(dim, i % 3, 1); };
  // As in ATen, only the second product is rounded.
  for (std::int64_t i = 0; i < 3; ++i) {
    const Array second = b.map(Neg, {b.map(Mul, {at(x, i + 2), at(y, i + 1)})});
    b.copy(b.map(MulAdd, {at(x, i + 1), at(y, i + 2), second}), at(out, i), true);
  }
}

// ---- Shifts ----

// A count that is negative, or as large as the type is wide, shifts every bit out.
template <kernels::Op Direction>
void shift(Builder& b) {
  const Array x = b.input("self");
  const Array count = b.input("other");
  const auto last = static_cast<double>(8 * b.result().item_size() - 1);
  if (count.is_number()) {
    b.require(count.number >= 0 && count.number <= last);
    return b.finish(b.map(Direction, {x, count}));
  }
  const Array safe = b.map(BitAnd, {count, last});
  const bool keeps_sign = Direction == ShiftRight && b.domain() != at::kByte;
  const Array rest = keeps_sign ? b.map(ShiftRight, {x, last}) : Array(0.0);
  b.finish(b.map(Where, {b.map(Equal, {safe, count}), b.map(Direction, {x, safe}), rest}));
}

constexpr Rule kArithmeticRules[] = {
    {"pow", power},
    {"div", divide},
    {"divide", divide},
    {"true_divide", divide},
    {"floor_divide", floor_divide},
    {"remainder", remainder},
    {"fmod", fmod},
    {"diff", difference},
    {"cross", cross_product},
    {"linalg_cross", cross_product},
    {"bitwise_left_shift", shift<ShiftLeft>},
    {"bitwise_right_shift", shift<ShiftRight>},
    {"__lshift__", shift<ShiftLeft>},
    {"__rshift__", shift<ShiftRight>},
};

}  // namespace

Array raised(Builder& b, const Array& x, double exponent) {
  const double size = std::abs(exponent);
  // Rounding might make an odd exponent even, which ATen does only in its vectors.
  b.require(size < 0x1p24 || b.domain() != at::kFloat);
  if (size > kLargestMultipliedPower || 2 * size != std::trunc(2 * size))
    return b.map(Pow, {x, exponent});
  if (size == 0) return 1.0;
  const Array positive = multiplied_power(b, x, size);
  return exponent > 0 ? positive : b.map(Div, {1.0, positive});
}

std::span<const Rule> arithmetic_rules() { return kArithmeticRules; }

}  // namespace slipstream::compile
