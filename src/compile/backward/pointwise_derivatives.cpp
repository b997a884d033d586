// The derivatives of arithmetic, activations and choices.
#include <torch/headeronly/version.h>

#include <numbers>

#include "compile/backward/derivatives.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

template <int Sign, bool Reversed = false>
void of_sum_of_two(PassWriter& w) {
  const std::string_view scaled_one = Reversed ? "self" : "other";
  w.give(Reversed ? "other" : "self", w.gradient());
  if (w.wants(scaled_one))
    w.give(scaled_one, scaled(w, w.gradient(), Sign * number_of(w, "alpha")));
}

void of_mul(PassWriter& w) {
  if (w.wants("self")) w.give("self", w.times(w.gradient(), w["other"]));
  if (w.wants("other")) w.give("other", w.times(w.gradient(), w["self"]));
}

void of_div(PassWriter& w) {
  if (!w.require(!w.has("rounding_mode"))) return;
  const ValueId divisor = w["other"];
  if (w.wants("self")) w.give("self", w.over(w.gradient(), divisor));
  if (!w.wants("other")) return;
  const ValueId slope = w.over(w.over(w["self"], divisor), divisor);
  w.give("other", w.times(w.call("neg", {w.gradient()}), slope));
}

ValueId power_of(PassWriter& w, ValueId x, double exponent) {
  return exponent == 1 ? x : w.call("pow.Tensor_Scalar", {x, w.value(exponent)});
}

ValueId by_power(PassWriter& w, ValueId g) {
  const double exponent = w.has("exponent") ? number_of(w, "exponent") : 2;
  if (!w.require(exponent != 0)) return g;
  return w.times(g, scaled(w, power_of(w, w["self"], exponent - 1), exponent));
}

ValueId by_neg(PassWriter& w, ValueId g) { return w.call("neg", {g}); }
ValueId by_abs(PassWriter& w, ValueId g) { return w.times(g, w.call("sgn", {w["self"]})); }
ValueId by_sqrt(PassWriter& w, ValueId g) { return w.over(g, scaled(w, w.saved_result(), 2)); }
ValueId by_exp(PassWriter& w, ValueId g) { return w.times(g, w.saved_result()); }
ValueId by_log(PassWriter& w, ValueId g) { return w.over(g, w["self"]); }
ValueId by_sin(PassWriter& w, ValueId g) { return w.times(g, w.call("cos", {w["self"]})); }
ValueId by_cos(PassWriter& w, ValueId g) {
  return w.times(g, by_neg(w, w.call("sin", {w["self"]})));
}
ValueId by_tanh(PassWriter& w, ValueId g) { return w.call("tanh_backward", {g, w.saved_result()}); }

// `silu_backward` has no derivative of its own.
ValueId by_silu(PassWriter& w, ValueId g) {
  const ValueId gate = w.call("sigmoid", {w["self"]});
  const ValueId bend = w.times(w["self"], w.call("rsub.Scalar", {gate, w.value(1)}));
  return w.times(w.times(g, gate), w.call("add.Scalar", {bend, w.value(1)}));
}

ValueId by_log1p(PassWriter& w, ValueId g) {
  return w.over(g, w.call("add.Scalar", {w["self"], w.value(1)}));
}

ValueId by_rsqrt(PassWriter& w, ValueId g) {
  return w.times(scaled(w, g, -0.5), power_of(w, w.saved_result(), 3));
}

ValueId by_reciprocal(PassWriter& w, ValueId g) {
  return w.times(by_neg(w, g), power_of(w, w.saved_result(), 2));
}

ValueId by_sigmoid(PassWriter& w, ValueId g) {
  return w.call("sigmoid_backward", {g, w.saved_result()});
}

ValueId by_relu(PassWriter& w, ValueId g) {
  return w.call("threshold_backward", {g, w.saved_result(), w.value(0)});
}

ValueId by_leaky_relu(PassWriter& w, ValueId g) {
  const bool is_result = w.node().was_in_place;
  return w.call("leaky_relu_backward", {g, is_result ? w.saved_result() : w["self"],
                                        w["negative_slope"], w.value(is_result)});
}

ValueId by_gelu(PassWriter& w, ValueId g) {
  return w.call("gelu_backward", {g, w["self"], w["approximate"]});
}

ValueId by_softplus(PassWriter& w, ValueId g) {
  return w.call("softplus_backward", {g, w["self"], w["beta"], w["threshold"]});
}

ValueId by_hardtanh(PassWriter& w, ValueId g) {
  return w.call("hardtanh_backward", {g, w["self"], w["min_val"], w["max_val"]});
}

ValueId by_masked_fill(PassWriter& w, ValueId g) {
  return w.call("masked_fill.Scalar", {g, w["mask"], w.value(0)});
}

void of_where(PassWriter& w) {
  const ValueId condition = w["condition"];
  if (w.wants("self"))
    w.give("self", w.call("where.ScalarOther", {condition, w.gradient(), w.value(0)}));
  if (w.wants("other"))
    w.give("other", w.call("where.ScalarSelf", {condition, w.value(0), w.gradient()}));
}

ValueId by_erf(PassWriter& w, ValueId g) {
  const ValueId bell = w.call("exp", {by_neg(w, power_of(w, w["self"], 2))});
  return w.times(scaled(w, bell, 2 * std::numbers::inv_sqrtpi), g);
}

ValueId by_relu6(PassWriter& w, ValueId g) {
  return w.call("hardtanh_backward", {g, w["self"], w.value(0), w.value(6)});
}

ValueId by_hardswish(PassWriter& w, ValueId g) {
  return w.call("hardswish_backward", {g, w["self"]});
}
ValueId by_hardsigmoid(PassWriter& w, ValueId g) {
  return w.call("hardsigmoid_backward", {g, w["self"]});
}

ValueId by_elu(PassWriter& w, ValueId g) {
  return w.call("elu_backward",
                {g, w["alpha"], w["scale"], w["input_scale"], w.value(false), w["self"]});
}

ValueId by_clamp(PassWriter& w, ValueId g) {
  // From PyTorch 2.14, a value that lies on a bound has no gradient.
  constexpr bool kIsStrict = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;
  for (const auto& [bound, test] : {std::pair("min", kIsStrict ? "gt.Scalar" : "ge.Scalar"),
                                    std::pair("max", kIsStrict ? "lt.Scalar" : "le.Scalar")}) {
    if (w.has(bound))
      g = w.call("where.ScalarOther", {w.call(test, {w["self"], w[bound]}), g, w.value(0)});
  }
  return g;
}

// Equal operands get half each.
template <bool IsMaximum>
void of_extreme_of_two(PassWriter& w) {
  const ValueId g = w.gradient();
  const ValueId shared = w.call(
      "where.self", {w.call("eq.Tensor", {w["self"], w["other"]}), w.over(g, w.value(2)), g});
  for (const auto& [name, test] : {std::pair("self", IsMaximum ? "lt.Tensor" : "gt.Tensor"),
                                   std::pair("other", IsMaximum ? "gt.Tensor" : "lt.Tensor")}) {
    if (w.wants(name))
      w.give(name, w.call("where.ScalarSelf",
                          {w.call(test, {w["self"], w["other"]}), w.value(0), shared}));
  }
}

const DerivativeRow kPointwiseDerivatives[] = {
    {{"add.Tensor", "add.Scalar"}, of_sum_of_two<1>},
    {{"sub.Tensor", "sub.Scalar"}, of_sum_of_two<-1>},
    {{"rsub.Tensor", "rsub.Scalar"}, of_sum_of_two<-1, true>},
    {{"mul.Tensor", "mul.Scalar"}, of_mul},
    {{"div.Tensor", "div.Scalar"}, of_div},
    {{"pow.Tensor_Scalar", "square"}, of_unary<by_power>},
    {{"neg"}, of_unary<by_neg>},
    {{"abs"}, of_unary<by_abs>},
    {{"sqrt"}, of_unary<by_sqrt>},
    {{"rsqrt"}, of_unary<by_rsqrt>},
    {{"reciprocal"}, of_unary<by_reciprocal>},
    {{"exp"}, of_unary<by_exp>},
    {{"log"}, of_unary<by_log>},
    {{"log1p"}, of_unary<by_log1p>},
    {{"sin"}, of_unary<by_sin>},
    {{"cos"}, of_unary<by_cos>},
    {{"tanh"}, of_unary<by_tanh>},
    {{"sigmoid"}, of_unary<by_sigmoid>},
    {{"relu"}, of_unary<by_relu>},
    {{"leaky_relu"}, of_unary<by_leaky_relu>},
    {{"gelu"}, of_unary<by_gelu>},
    {{"silu"}, of_unary<by_silu>},
    {{"softplus"}, of_unary<by_softplus>},
    {{"hardtanh"}, of_unary<by_hardtanh>},
    {{"masked_fill.Scalar"}, of_unary<by_masked_fill>},
    {{"where.self"}, of_where},
    {{"erf"}, of_unary<by_erf>},
    {{"relu6"}, of_unary<by_relu6>},
    {{"hardswish"}, of_unary<by_hardswish>},
    {{"hardsigmoid"}, of_unary<by_hardsigmoid>},
    {{"elu"}, of_unary<by_elu>},
    {{"clamp", "clamp_min", "clamp_max", "clip"}, of_unary<by_clamp>},
    {{"maximum", "max.other"}, of_extreme_of_two<true>},
    {{"minimum", "min.other"}, of_extreme_of_two<false>},
};

}  // namespace

std::span<const DerivativeRow> pointwise_derivatives() { return kPointwiseDerivatives; }

}  // namespace slipstream::compile
