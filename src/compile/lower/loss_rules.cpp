// Loss functions, as formulas for each element and then a reduction.
#include <ATen/core/Reduction.h>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;

// Both arguments have the result's type, or ATen has its own rules.
template <Array (*Formula)(Builder&, const Array&, const Array&)>
void loss(Builder& b) {
  const Array x = b.input("self");
  const Array target = b.input("target");
  if (!b.require(x.dtype == b.result().dtype && target.dtype == x.dtype)) return;
  Array each = Formula(b, x, target);
  if (b.has("weight")) each = b.map(Mul, {each, b.input("weight")});
  const double reduction = b.number("reduction", at::Reduction::Mean);
  if (reduction == static_cast<int>(at::Reduction::None)) return b.finish(each);
  const bool is_mean = reduction == static_cast<int>(at::Reduction::Mean);
  b.require(is_mean || reduction == static_cast<int>(at::Reduction::Sum));
  const Array total = b.reduce(kernels::Reduction::Sum, each, Dims().set()).reshaped({});
  b.finish(is_mean ? b.map(Div, {total, static_cast<double>(each.elements())}) : total);
}

Array distance(Builder& b, const Array& x, const Array& target) {
  return b.map(Abs, {b.map(Sub, {x, target})});
}

Array squared_distance(Builder& b, const Array& x, const Array& target) {
  return b.map(Square, {b.map(Sub, {x, target})});
}

// A parabola up to a bend, and a line beyond it.
template <bool IsHuber>
Array bent_distance(Builder& b, const Array& x, const Array& target) {
  const double bend = b.number(IsHuber ? "delta" : "beta", 1);
  const Array far = distance(b, x, target);
  const Array parabola = b.map(Mul, {b.map(Mul, {far, 0.5}), far});
  const Array line = b.map(Sub, {far, 0.5 * bend});
  return b.map(Where, {b.map(Less, {far, bend}), IsHuber ? parabola : b.map(Div, {parabola, bend}),
                       IsHuber ? b.map(Mul, {line, bend}) : line});
}

Array entropy_of_probabilities(Builder& b, const Array& x, const Array& target) {
  b.require(target.has_sizes(x.sizes));  // ATen squeezes both, and does not broadcast
  const auto is_outside = [&](const Array& p) {
    return b.map(NotEqual, {p, b.map(AtMost, {b.map(AtLeast, {p, 0.0}), 1.0})});
  };
  b.forbid(b.map(Or, {is_outside(x), is_outside(target)}));
  const Array no = b.map(AtLeast, {b.map(Log1p, {b.map(Neg, {x})}), -100.0});
  const Array yes = b.map(AtLeast, {b.map(Log, {x}), -100.0});
  return b.map(Sub, {b.map(Mul, {b.map(Sub, {target, 1.0}), no}), b.map(Mul, {target, yes})});
}

Array entropy_of_logits(Builder& b, const Array& x, const Array& target) {
  Array yes = log_sigmoid(b, x);
  if (b.has("pos_weight")) {
    const Array weight = b.input("pos_weight");
    b.require(weight.dtype != at::kByte);  // it would wrap around
    const Array extra = b.map(Mul, {b.map(Sub, {weight, 1.0}), target});
    yes = b.map(Mul, {yes, b.map(Add, {extra, 1.0})});
  }
  return b.map(Sub, {b.map(Mul, {b.map(Sub, {1.0, target}), x}), yes});
}

constexpr Rule kLossRules[] = {
    {"l1_loss", loss<distance>},
    {"mse_loss", loss<squared_distance>},
    {"smooth_l1_loss", loss<bent_distance<false>>},
    {"huber_loss", loss<bent_distance<true>>},
    {"binary_cross_entropy", loss<entropy_of_probabilities>},
    {"binary_cross_entropy_with_logits", loss<entropy_of_logits>},
};

}  // namespace

std::span<const Rule> loss_rules() { return kLossRules; }

}  // namespace slipstream::compile
