// Complex numbers, as formulas in their real and imaginary parts. As in eager, a real operand first
// gets an imaginary part of zero, which matters beside an infinity.
#include <cmath>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;

struct Complex {
  Array re;
  Array im;
};

Complex parts_of(const Array& array) {
  if (array.is_number()) return {array.number, array.imaginary};
  if (!c10::isComplexType(array.dtype)) return {array, 0.0};
  Complex parts{array, array};
  parts.re.dtype = parts.im.dtype = c10::toRealValueType(array.dtype);
  parts.im.offset += parts.re.item_size();
  return parts;
}

// Also makes the builder compute in the precision of the result.
Complex operand(Builder& b, std::string_view name) {
  const c10::ScalarType precision = c10::toRealValueType(b.result().dtype);
  if (b.require(precision == at::kFloat || precision == at::kDouble)) b.compute_in(precision);
  return parts_of(b.complex_input(name));
}

void finish(Builder& b, const Complex& z) {
  const Complex result = parts_of(b.result());
  b.copy(z.re, result.re);
  b.copy(z.im, result.im);
}

Array product(Builder& b, const Array& x, const Array& y) {
  if (y.is_number() && y.number == 1) return x;
  // Beside a zero, the product is the same in any precision.
  if (x.is_number() && y.is_number() && (x.number == 0 || y.number == 0))
    return x.number * y.number;
  return b.map(Mul, {x, y});
}

Complex product(Builder& b, const Complex& x, const Complex& y) {
  return {b.map(Sub, {product(b, x.re, y.re), product(b, x.im, y.im)}),
          b.map(Add, {product(b, x.re, y.im), product(b, x.im, y.re)})};
}

// Smith's method, which scales by the larger part of the divisor so that nothing overflows early.
Complex quotient(Builder& b, const Complex& x, const Complex& y) {
  if (y.im.is_number() && y.im.number == 0) {
    const Array is_zero = b.map(Equal, {y.re, 0.0});
    const Array scale = b.map(Where, {is_zero, HUGE_VAL, b.map(Div, {1.0, y.re})});
    const Complex z = product(b, x, {1.0, -0.0});
    return {b.map(Mul, {b.map(Where, {is_zero, x.re, z.re}), scale}),
            b.map(Mul, {b.map(Where, {is_zero, x.im, z.im}), scale})};
  }
  const Array is_flat = b.map(LessEqual, {b.map(Abs, {y.im}), b.map(Abs, {y.re})});
  const auto either = [&](const Array& flat, const Array& steep) {
    return b.map(Where, {is_flat, flat, steep});
  };
  const Array larger = either(y.re, y.im);
  const Array smaller = either(y.im, y.re);
  const Array is_zero = b.map(And, {is_flat, b.map(Equal, {y.re, 0.0})});
  const Array ratio = b.map(Div, {smaller, larger});
  const Array scale = b.map(Div, {1.0, b.map(Add, {larger, b.map(Mul, {smaller, ratio})})});
  const Array re = b.map(Add, {either(x.re, x.im), b.map(Mul, {either(x.im, x.re), ratio})});
  const Array turned = b.map(Mul, {either(x.re, x.im), ratio});
  const Array im = either(b.map(Sub, {x.im, turned}), b.map(Sub, {turned, x.re}));
  const auto scaled = [&](const Array& part, const Array& given) {
    return b.map(Where, {is_zero, b.map(Mul, {given, HUGE_VAL}), b.map(Mul, {part, scale})});
  };
  return {scaled(re, x.re), scaled(im, x.im)};
}

template <bool Subtracts, bool Reversed = false>
void scaled_sum(Builder& b) {
  const Complex x = operand(b, Reversed ? "other" : "self");
  const double alpha = b.number("alpha", 1);
  const Complex y =
      product(b, operand(b, Reversed ? "self" : "other"), {Subtracts ? -alpha : alpha, 0.0});
  finish(b, {b.map(Add, {x.re, y.re}), b.map(Add, {x.im, y.im})});
}

void multiply(Builder& b) {
  const Complex x = operand(b, "self");
  finish(b, product(b, x, operand(b, "other")));
}

void divide_complex(Builder& b) {
  b.require(!b.has("rounding_mode"));
  const Complex x = operand(b, "self");
  finish(b, quotient(b, x, operand(b, "other")));
}

void negate(Builder& b) {
  const Complex x = operand(b, "self");
  finish(b, {b.map(Neg, {x.re}), b.map(Neg, {x.im})});
}

void square_complex(Builder& b) {
  const Complex x = operand(b, "self");
  b.require(b.number("exponent", 2) == 2 && !x.re.is_number());
  finish(b, product(b, x, x));
}

void exponential(Builder& b) {
  const Complex x = operand(b, "self");
  const Array size = b.map(Exp, {x.re});
  // ATen has rules of its own where either factor is not finite.
  const Array zero = b.map(Mul, {b.map(Add, {size, x.im}), 0.0});
  b.forbid(b.map(NotEqual, {zero, 0.0}));
  finish(b, {b.map(Mul, {size, b.map(Cos, {x.im})}), b.map(Mul, {size, b.map(Sin, {x.im})})});
}

void magnitude(Builder& b) {
  const Complex x = operand(b, "self");
  if (b.require(b.result().dtype == b.domain())) b.finish(b.map(Hypot, {x.re, x.im}));
}

void angle(Builder& b) {
  const Complex x = operand(b, "self");
  if (b.require(b.result().dtype == b.domain())) b.finish(b.map(Atan2, {x.im, x.re}));
}

void from_parts(Builder& b) {
  const Complex x = operand(b, "real");
  finish(b, {x.re, operand(b, "imag").re});
}

void from_polar(Builder& b) {
  const Array size = operand(b, "abs").re;
  const Array turn = operand(b, "angle").re;
  finish(b, {b.map(Mul, {size, b.map(Cos, {turn})}), b.map(Mul, {size, b.map(Sin, {turn})})});
}

void choose_complex(Builder& b) {
  const Array condition = b.input("condition");
  const Complex x = operand(b, "self");
  const Complex y = operand(b, "other");
  b.require(condition.dtype == at::kBool);
  finish(b, {b.map(Where, {condition, x.re, y.re}), b.map(Where, {condition, x.im, y.im})});
}

void sum(Builder& b) {
  const Complex x = operand(b, "self");
  const Dims dims = named_dims(b, x.re);
  if (!b.require(!x.im.is_number())) return;
  const auto total = [&](const Array& part) {
    return without_reduced(b, b.reduce(kernels::Reduction::Sum, part, dims), dims);
  };
  finish(b, {total(x.re), total(x.im)});
}

constexpr Rule kComplexRules[] = {
    {"add", scaled_sum<false>},
    {"sub", scaled_sum<true>},
    {"rsub", scaled_sum<true, true>},
    {"mul", multiply},
    {"div", divide_complex},
    {"true_divide", divide_complex},
    {"neg", negate},
    {"square", square_complex},
    {"pow", square_complex},
    {"exp", exponential},
    {"abs", magnitude},
    {"angle", angle},
    {"complex", from_parts},
    {"polar", from_polar},
    {"where", choose_complex},
    {"sum", sum},
};

}  // namespace

std::span<const Rule> complex_rules() { return kComplexRules; }

}  // namespace slipstream::compile
