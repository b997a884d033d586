// Pointwise operators as formulas. Each follows ATen's own order of operations.
#include <cmath>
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
  b.require(!b.has("rounding_mode"));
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

// Rounding an integer to float cannot move it past a number that small.
bool is_exact_beside_integers(const Array& array) {
  if (!array.is_number()) return array.dtype == at::kBool;
  return std::abs(array.number) < 0x1p24 && static_cast<float>(array.number) == array.number;
}

template <Op Operation, bool Reversed = false>
void comparison(Builder& b) {
  const Array x = b.input(Reversed ? "other" : "self");
  const Array y = b.input(Reversed ? "self" : "other");
  const auto is_float = [](const Array& a) { return !a.is_number() && a.dtype == at::kFloat; };
  const auto is_long = [](const Array& a) {
    return a.is_number() ? a.is_integer : a.dtype == at::kLong;
  };
  // Beside bytes, a number wraps around.
  const bool suits_floats = is_float(x) || is_float(y) ||
                            ((is_exact_beside_integers(x) || is_exact_beside_integers(y)) &&
                             x.dtype != at::kByte && y.dtype != at::kByte);
  if (b.domain() == at::kFloat && !suits_floats && b.require(b.result().dtype == at::kBool)) {
    b.compute_in(at::kLong);
  }
  b.require(b.domain() != at::kLong || (is_long(x) && is_long(y)));
  // Integers meet a fraction in the default type.
  const auto is_fraction = [](const Array& a) { return a.is_number() && !a.is_integer; };
  b.require(b.domain() != at::kFloat || is_float(x) || is_float(y) ||
            !(is_fraction(x) || is_fraction(y)) ||
            c10::get_default_dtype_as_scalartype() == at::kFloat);
  b.finish(b.map(Operation, {x, y}));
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
template <void (*Logical)(Builder&)>
void bitwise(Builder& b) {
  b.require(b.result().dtype == at::kBool);
  Logical(b);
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
  const Array raised = b.has("min") ? bounded(b, x, b.input("min"), AtLeast, Max) : x;
  return b.has("max") ? bounded(b, raised, b.input("max"), AtMost, Min) : raised;
}

Array power(Builder& b, const Array& x) {
  const double exponent = b.number("exponent", 0);
  if (exponent == 1) return x;
  if (exponent == 2) return b.map(Square, {x});
  if (exponent == 3) return b.map(Mul, {b.map(Square, {x}), x});
  if (exponent == 4) return b.map(Square, {b.map(Square, {x})});
  if (exponent == 0.5) return b.map(Sqrt, {x});
  if (exponent == -0.5) return b.map(Div, {1.0, b.map(Sqrt, {x})});
  if (exponent == -1) return b.map(Div, {1.0, x});
  b.require(exponent == -2);
  return b.map(Div, {1.0, b.map(Square, {x})});
}

Array reciprocal(Builder& b, const Array& x) { return b.map(Div, {1.0, x}); }
Array rsqrt(Builder& b, const Array& x) { return reciprocal(b, b.map(Sqrt, {x})); }

Array round(Builder& b, const Array& x) {
  b.require(!b.has("decimals"));
  return b.map(Round, {x});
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
    {"pow", formula<power>},

    {"add", scaled_sum<Add>},
    {"sub", scaled_sum<Sub>},
    {"rsub", scaled_sum<Sub, true>},
    {"mul", binary<Mul>},
    {"div", binary<Div>},
    {"true_divide", binary<Div>},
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
    {"ne", comparison<NotEqual>},
    {"isnan", formula<is_nan>},
    {"isinf", formula<is_inf>},
    {"isfinite", formula<is_finite>},

    {"logical_and", logical<And>},
    {"bitwise_and", bitwise<logical<And>>},
    {"__and__", bitwise<logical<And>>},
    {"__iand__", bitwise<logical<And>>},
    {"logical_or", logical<Or>},
    {"bitwise_or", bitwise<logical<Or>>},
    {"__or__", bitwise<logical<Or>>},
    {"__ior__", bitwise<logical<Or>>},
    {"logical_xor", logical<NotEqual>},
    {"bitwise_xor", bitwise<logical<NotEqual>>},
    {"__xor__", bitwise<logical<NotEqual>>},
    {"__ixor__", bitwise<logical<NotEqual>>},
    {"logical_not", formula<logical_not>},
    {"bitwise_not", bitwise<formula<logical_not>>},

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
