// Pointwise operators as formulas. Each follows ATen's own order of operations.
#include <cmath>
#include <limits>
#include <numbers>

#include <c10/core/DefaultDtype.h>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Op;
using enum kernels::Op;

template <Op Operation>
void unary(Builder& b) {
  b.finish(b.map(Operation, {b.input(0)}));
}

template <Op Operation>
void binary(Builder& b) {
  b.finish(b.map(Operation, {b.input("self"), b.input("other")}));
}

template <Array (*Formula)(Builder&, const Array&)>
void formula(Builder& b) {
  b.finish(Formula(b, b.input(0)));
}

template <Op AddOrSub, bool Reversed = false>
void scaled_sum(Builder& b) {
  const Array x = b.input(Reversed ? "other" : "self");
  const Array y = b.input(Reversed ? "self" : "other");
  Array alpha = b.has("alpha") ? b.input("alpha") : 1.0;
  if (b.result().dtype == at::kBool) alpha = b.truth(alpha);
  if (alpha.is_number() && alpha.number == 1) return b.finish(b.map(AddOrSub, {x, y}));
  if (AddOrSub == Sub) alpha = alpha.is_number() ? -alpha.number : b.map(Neg, {alpha});
  b.finish(b.map(MulAdd, {y, alpha, x}));
}

template <Op MulOrDiv>
void add_product(Builder& b) {
  const Array scaled = b.map(Mul, {b.input("tensor1"), b.input("value")});
  const Array x = b.input("self");
  const Array last = b.input("tensor2");
  b.finish(MulOrDiv == Mul ? b.map(MulAdd, {scaled, last, x})
                           : b.map(Add, {x, b.map(Div, {scaled, last})}));
}

// The type in which eager compares the two. A tensor with dimensions outranks one with none, and
// that a number. The lesser has a say only if it is of a higher kind: bool, integer, real.
c10::ScalarType common_type(const Array& x, const Array& y) {
  const auto rank = [](const Array& a) { return a.is_number() ? 0 : a.rank() == 0 ? 1 : 2; };
  const auto type = [](const Array& a) {
    return !a.is_number() ? a.dtype
           : a.is_integer ? at::kLong
                          : c10::get_default_dtype_as_scalartype();
  };
  const auto kind = [&](const Array& a) {
    return type(a) == at::kBool ? 0 : c10::isFloatingType(type(a)) ? 2 : 1;
  };
  const Array& major = rank(x) >= rank(y) ? x : y;
  const Array& minor = rank(x) >= rank(y) ? y : x;
  const bool has_a_say = rank(minor) == rank(major) || kind(minor) > kind(major);
  return has_a_say ? c10::promoteTypes(type(x), type(y)) : type(major);
}

template <Op Operation, bool Reversed = false>
void comparison(Builder& b) {
  const Array x = b.input(Reversed ? "other" : "self");
  const Array y = b.input(Reversed ? "self" : "other");
  if (!b.require(format_of(x.dtype) && format_of(y.dtype))) return;
  const c10::ScalarType type = common_type(x, y);
  if (!b.require(format_of(type).has_value())) return;
  // Narrow integers compare as wide ones do, once both sides are known to fit them.
  b.compute_in(type == at::kBool ? at::kInt : type);
  b.require(b.fits_domain(x) && b.fits_domain(y));
  if (c10::elementSize(type) < kFloatBytes) b.compute_in(at::kInt);
  b.finish(b.map(Operation, {x, y}));
}

// Against more, ATen may sort.
void is_among_few(Builder& b) {
  constexpr std::int64_t kMostTests = 8;
  const Array x = b.input(0);
  const Array tests = b.input(1);
  if (!b.require(!x.is_number() && !tests.is_number() && !x.is_variable && !tests.is_variable &&
                 x.dtype == tests.dtype && format_of(x.dtype) && x.item_size() >= kFloatBytes &&
                 tests.rank() <= 1 && tests.elements() <= kMostTests))
    return;
  b.compute_in(x.dtype);
  Array found;
  for (std::int64_t at = 0; at < tests.elements(); ++at) {
    const Array equal =
        b.map(Equal, {x, tests.rank() == 0 ? tests : tests.narrow(0, at, 1).squeeze(0)});
    found = at == 0 ? equal : b.map(Or, {found, equal});
  }
  b.finish(b.number("invert", 0) != 0 ? b.map(Equal, {found, 0.0}) : found);
}

template <Op Operation>
void logical(Builder& b) {
  const Array x = b.input("self");
  const Array y = b.input("other");
  // What has no dimensions takes the other's type first, and may become zero in that.
  const auto is_narrowed = [](const Array& one, const Array& other) {
    return one.rank() == 0 && (other.rank() > 0 || one.is_number()) && other.dtype != at::kBool &&
           (one.is_number() || one.item_size() > other.item_size());
  };
  b.require(!is_narrowed(x, y) && !is_narrowed(y, x));
  b.finish(b.map(Operation, {b.truth(x), b.truth(y)}));
}

Array logical_not(Builder& b, const Array& x) { return b.map(Equal, {x, 0.0}); }

// A bitwise operator is a logical one on truth values.
template <Op OnTruths, Op OnBits>
void bitwise(Builder& b) {
  b.result().dtype == at::kBool ? logical<OnTruths>(b) : binary<OnBits>(b);
}

Array bitwise_not(Builder& b, const Array& x) {
  if (x.dtype == at::kBool) return logical_not(b, x);
  return b.map(BitXor, {x, x.dtype == at::kByte ? 255.0 : -1.0});
}

Array is_nan(Builder& b, const Array& x) { return b.map(NotEqual, {x, x}); }
Array is_inf(Builder& b, const Array& x) { return b.map(Equal, {b.map(Abs, {x}), HUGE_VAL}); }
Array is_finite(Builder& b, const Array& x) { return b.map(Less, {b.map(Abs, {x}), HUGE_VAL}); }

// Both choices take the result's type first, as they do in ATen.
void choose(Builder& b, const Array& condition, const Array& yes, const Array& no) {
  const bool logic = b.result().dtype == at::kBool;
  Array chosen = b.map(Where, {condition, logic ? b.truth(yes) : yes, logic ? b.truth(no) : no});
  chosen.is_truth = logic;
  b.finish(chosen);
}

void where(Builder& b) {
  const Array condition = b.input("condition");
  b.require(condition.dtype == at::kBool);
  choose(b, condition, b.input("self"), b.input("other"));
}

void masked_fill(Builder& b) {
  const Array value = b.input("value");
  // ATen raises if a tensor's value does not fit the result's type.
  b.require(value.is_number() || value.dtype == b.result().dtype);
  choose(b, b.input("mask"), value, b.input("self"));
}

Array bounded(Builder& b, const Array& x, const Array& bound, Op fast, Op dynamic) {
  return b.map(bound.is_number() && !std::isnan(bound.number) ? fast : dynamic, {x, bound});
}

Array between(Builder& b, const Array& x, const Array& low, const Array& high) {
  return bounded(b, bounded(b, x, low, AtLeast, Max), high, AtMost, Min);
}

Array clamp(Builder& b, const Array& x) {
  const Array lifted = b.has("min") ? bounded(b, x, b.input("min"), AtLeast, Max) : x;
  return b.has("max") ? bounded(b, lifted, b.input("max"), AtMost, Min) : lifted;
}

Array reciprocal(Builder& b, const Array& x) { return b.map(Div, {1.0, x}); }
Array rsqrt(Builder& b, const Array& x) { return reciprocal(b, b.map(Sqrt, {x})); }

Array round(Builder& b, const Array& x) {
  b.require(!b.has("decimals"));
  return b.map(Round, {x});
}

Array fraction(Builder& b, const Array& x) { return b.map(Sub, {x, b.map(Trunc, {x})}); }

Array nan_to_num(Builder& b, const Array& x) {
  if (!b.require(b.is_real() && x.dtype == b.domain())) return x;
  const double largest = x.dtype == at::kFloat ? std::numeric_limits<float>::max()
                                               : std::numeric_limits<double>::max();
  Array y = b.map(Where, {is_nan(b, x), b.number("nan", 0), x});
  y = b.map(Where, {b.map(Equal, {x, HUGE_VAL}), b.number("posinf", largest), y});
  return b.map(Where, {b.map(Equal, {x, -HUGE_VAL}), b.number("neginf", -largest), y});
}

Array to_radians(Builder& b, const Array& x) { return b.map(Mul, {x, std::numbers::pi / 180}); }
Array to_degrees(Builder& b, const Array& x) { return b.map(Mul, {x, 180 / std::numbers::pi}); }

Array normal_area(Builder& b, const Array& x) {
  return b.map(Mul,
               {b.map(Add, {b.map(Erf, {b.map(Mul, {x, std::numbers::sqrt2 / 2})}), 1.0}), 0.5});
}

Array times_log(Builder& b, const Array& x) {
  const Array y = b.input("other");
  const Array vanishes = b.map(And, {b.map(Equal, {x, 0.0}), b.map(Equal, {y, y})});
  return b.map(Where, {vanishes, 0.0, b.map(Mul, {x, b.map(Log, {y})})});
}

Array log_add_exp(Builder& b, const Array& x) {
  const Array y = b.input("other");
  const Array rest = b.map(Log1p, {b.map(Exp, {b.map(Neg, {b.map(Abs, {b.map(Sub, {x, y})})})})});
  const Array is_one_infinity = b.map(And, {is_inf(b, x), b.map(Equal, {x, y})});
  return b.map(Where, {is_one_infinity, x, b.map(Add, {b.map(Max, {x, y}), rest})});
}

// It passes over a NaN.
template <Op MaxOrMin>
Array extreme_number(Builder& b, const Array& x) {
  const Array y = b.input("other");
  return b.map(Where, {is_nan(b, x), y, b.map(MaxOrMin == Max ? AtLeast : AtMost, {x, y})});
}

Array sign(Builder& b, const Array& x) {
  return b.map(Sub, {b.map(Less, {0.0, x}), b.map(Less, {x, 0.0})});
}

Array relu(Builder& b, const Array& x) { return b.map(AtLeast, {x, 0.0}); }
Array relu6(Builder& b, const Array& x) { return between(b, x, 0.0, 6.0); }

Array hardtanh(Builder& b, const Array& x) {
  return between(b, x, b.input("min_val"), b.input("max_val"));
}

Array hardsigmoid(Builder& b, const Array& x) {
  return b.map(Div, {relu6(b, b.map(Add, {x, 3.0})), 6.0});
}

Array hardswish(Builder& b, const Array& x) {
  return b.map(Div, {b.map(Mul, {x, relu6(b, b.map(Add, {x, 3.0}))}), 6.0});
}

Array leaky_relu(Builder& b, const Array& x) {
  const Array negative = b.map(Mul, {x, b.input("negative_slope")});
  return b.map(Where, {b.map(Less, {0.0, x}), x, negative});
}

Array threshold(Builder& b, const Array& x) {
  return b.map(Where, {b.map(LessEqual, {x, b.input("threshold")}), b.input("value"), x});
}

Array times(Builder& b, const Array& x, double factor) {
  return factor == 1 ? x : b.map(Mul, {x, factor});
}

Array exponential_unit(Builder& b, const Array& x, double alpha, double scale, double input_scale) {
  const Array negative = times(b, b.map(Expm1, {times(b, x, input_scale)}), alpha * scale);
  return b.map(Where, {b.map(Less, {x, 0.0}), negative, times(b, x, scale)});
}

Array elu(Builder& b, const Array& x) {
  return exponential_unit(b, x, b.number("alpha", 1), b.number("scale", 1),
                          b.number("input_scale", 1));
}

Array selu(Builder& b, const Array& x) {
  return exponential_unit(b, x, 1.6732632423543772, 1.0507009873554805, 1);
}

Array celu(Builder& b, const Array& x) {
  const double alpha = b.number("alpha", 1);
  return exponential_unit(b, x, alpha, 1, 1 / alpha);
}

Array prelu(Builder& b, const Array& x) {
  const Array weight = b.input("weight");
  const Array slope = weight.elements() == 1 ? weight.reshaped({}) : along_channels(weight, x);
  return b.map(Where, {b.map(Less, {0.0, x}), x, b.map(Mul, {x, slope})});
}

Array glu(Builder& b, const Array& x) {
  const std::int64_t dim = x.wrap(b.constant("dim").toInt());
  const std::int64_t half = x.sizes[dim] / 2;
  return b.map(Mul, {x.narrow(dim, 0, half), b.map(Sigmoid, {x.narrow(dim, half, half)})});
}

Array softplus(Builder& b, const Array& x) {
  const double beta = b.number("beta", 1);
  const Array scaled = times(b, x, beta);
  const Array curve = b.map(Log1p, {b.map(Exp, {scaled})});
  const Array is_linear = b.map(Less, {b.input("threshold"), scaled});
  return b.map(Where, {is_linear, x, beta == 1 ? curve : b.map(Div, {curve, beta})});
}

Array mish(Builder& b, const Array& x) {
  return b.map(Mul, {x, b.map(Tanh, {b.map(Log1p, {b.map(Exp, {x})})})});
}

Array gelu(Builder& b, const Array& x) {
  if (b.constant("approximate").toStringRef() != "tanh") return b.map(Gelu, {x});
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Array cube = b.map(Mul, {b.map(Square, {x}), x});
  const Array curve = b.map(Tanh, {b.map(Mul, {b.map(MulAdd, {cube, 0.044715, x}), kSlope})});
  return b.map(Mul, {b.map(Mul, {x, 0.5}), b.map(Add, {curve, 1.0})});
}

Array lerp(Builder& b, const Array& start) {
  const Array end = b.input("end");
  const Array given = b.input("weight");
  const Array distance = b.map(Sub, {end, start});
  if (!given.is_number()) {
    b.require(given.dtype == b.domain());
    const Array is_near = b.map(Less, {b.map(Abs, {given}), 0.5});
    const Array share = b.map(Where, {is_near, given, b.map(Sub, {given, 1.0})});
    return b.map(MulAdd, {distance, share, b.map(Where, {is_near, start, end})});
  }
  const double weight = b.domain() == at::kFloat ? static_cast<float>(given.number) : given.number;
  return std::abs(weight) < 0.5 ? b.map(MulAdd, {distance, weight, start})
                                : b.map(MulAdd, {distance, weight - 1, end});
}

constexpr Rule kPointwiseRules[] = {
    {"abs", unary<Abs>},
    {"neg", unary<Neg>},
    {"square", unary<Square>},
    {"sqrt", unary<Sqrt>},
    {"exp", unary<Exp>},
    {"expm1", unary<Expm1>},
    {"log", unary<Log>},
    {"log1p", unary<Log1p>},
    {"tanh", unary<Tanh>},
    {"sigmoid", unary<Sigmoid>},
    {"silu", unary<Silu>},
    {"erf", unary<Erf>},
    {"sin", unary<Sin>},
    {"cos", unary<Cos>},
    {"floor", unary<Floor>},
    {"ceil", unary<Ceil>},
    {"trunc", unary<Trunc>},
    {"round", formula<round>},
    {"sign", formula<sign>},
    {"sgn", formula<sign>},
    {"reciprocal", formula<reciprocal>},
    {"rsqrt", formula<rsqrt>},
    {"tan", unary<Tan>},
    {"asin", unary<Asin>},
    {"acos", unary<Acos>},
    {"atan", unary<Atan>},
    {"sinh", unary<Sinh>},
    {"cosh", unary<Cosh>},
    {"exp2", unary<Exp2>},
    {"log2", unary<Log2>},
    {"log10", unary<Log10>},
    {"deg2rad", formula<to_radians>},
    {"rad2deg", formula<to_degrees>},
    {"frac", formula<fraction>},
    {"nan_to_num", formula<nan_to_num>},
    {"special_erf", unary<Erf>},
    {"special_expit", unary<Sigmoid>},
    {"special_ndtr", formula<normal_area>},

    {"add", scaled_sum<Add>},
    {"sub", scaled_sum<Sub>},
    {"rsub", scaled_sum<Sub, true>},
    {"mul", binary<Mul>},
    {"multiply", binary<Mul>},
    {"atan2", binary<Atan2>},
    {"hypot", binary<Hypot>},
    {"copysign", binary<CopySign>},
    {"xlogy", formula<times_log>},
    {"logaddexp", formula<log_add_exp>},
    {"fmax", formula<extreme_number<Max>>},
    {"fmin", formula<extreme_number<Min>>},
    {"maximum", binary<Max>},
    {"minimum", binary<Min>},
    {"addcmul", add_product<Mul>},
    {"addcdiv", add_product<Div>},
    {"lerp", formula<lerp>},

    {"lt", comparison<Less>},
    {"le", comparison<LessEqual>},
    {"gt", comparison<Less, true>},
    {"ge", comparison<LessEqual, true>},
    {"eq", comparison<Equal>},
    {"isin", is_among_few},
    {"ne", comparison<NotEqual>},
    {"less", comparison<Less>},
    {"less_equal", comparison<LessEqual>},
    {"greater", comparison<Less, true>},
    {"greater_equal", comparison<LessEqual, true>},
    {"not_equal", comparison<NotEqual>},
    {"isnan", formula<is_nan>},
    {"isinf", formula<is_inf>},
    {"isfinite", formula<is_finite>},

    {"logical_and", logical<And>},
    {"bitwise_and", bitwise<And, BitAnd>},
    {"__and__", bitwise<And, BitAnd>},
    {"__iand__", bitwise<And, BitAnd>},
    {"logical_or", logical<Or>},
    {"bitwise_or", bitwise<Or, BitOr>},
    {"__or__", bitwise<Or, BitOr>},
    {"__ior__", bitwise<Or, BitOr>},
    {"logical_xor", logical<NotEqual>},
    {"bitwise_xor", bitwise<NotEqual, BitXor>},
    {"__xor__", bitwise<NotEqual, BitXor>},
    {"__ixor__", bitwise<NotEqual, BitXor>},
    {"logical_not", formula<logical_not>},
    {"bitwise_not", formula<bitwise_not>},

    {"where", where},
    {"masked_fill", masked_fill},
    {"clamp", formula<clamp>},
    {"clip", formula<clamp>},
    {"clamp_min", formula<clamp>},
    {"clamp_max", formula<clamp>},

    {"relu", formula<relu>},
    {"relu6", formula<relu6>},
    {"hardtanh", formula<hardtanh>},
    {"hardsigmoid", formula<hardsigmoid>},
    {"hardswish", formula<hardswish>},
    {"leaky_relu", formula<leaky_relu>},
    {"threshold", formula<threshold>},
    {"elu", formula<elu>},
    {"selu", formula<selu>},
    {"celu", formula<celu>},
    {"prelu", formula<prelu>},
    {"glu", formula<glu>},
    {"log_sigmoid", formula<log_sigmoid>},
    {"softplus", formula<softplus>},
    {"mish", formula<mish>},
    {"gelu", formula<gelu>},
};

}  // namespace

Array along_channels(Array array, const Array& x) {
  for (std::int64_t dim = 2; dim < x.rank(); ++dim) array = array.unsqueeze(-1);
  return array;
}

Array log_sigmoid(Builder& b, const Array& x) {
  const Array tail = b.map(Log1p, {b.map(Exp, {b.map(Neg, {b.map(Abs, {x})})})});
  return b.map(Sub, {b.map(AtMost, {x, 0.0}), tail});
}

std::span<const Rule> pointwise_rules() { return kPointwiseRules; }

}  // namespace slipstream::compile
