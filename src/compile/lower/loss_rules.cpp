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

Array divergence(Builder& b, const Array& x, const Array& target) {
  if (b.number("log_target", 0) != 0)
    return b.map(Mul, {b.map(Exp, {target}), b.map(Sub, {target, x})});
  const Array own =
      b.map(Where, {b.map(Equal, {target, 0.0}), 0.0, b.map(Mul, {target, b.map(Log, {target})})});
  return b.map(Sub, {own, b.map(Mul, {target, x})});
}

// ---- Of classes ----

// Each sample's class and weight, with the sizes of the scores but for a 1 along the classes.
struct Classes {
  std::int64_t dim;
  Array is_ignored;
  Array index;
  Array weight;

  [[nodiscard]] Array weighted(Builder& b, const Array& x) const {
    return b.map(Where, {is_ignored, 0.0, weight.is_number() ? x : b.map(Mul, {x, weight})});
  }
};

Classes classes_of(Builder& b, const Array& scores) {
  Classes classes{.dim = scores.rank() > 1 ? 1 : 0, .weight = 1.0};
  const Array target = b.input("target").unsqueeze(classes.dim);
  if (!b.require(b.is_real() && scores.dtype == b.domain() && target.dtype == at::kLong &&
                 target.rank() == scores.rank() && b.number("label_smoothing", 0) == 0)) {
    return classes;
  }
  b.compute_in(at::kLong);
  classes.is_ignored = b.map(Equal, {target, b.input("ignore_index")});
  classes.index = b.map(Where, {classes.is_ignored, 0.0, target});
  b.compute_in(scores.dtype);
  if (b.has("weight")) {
    const Array weights = along_channels(b.input("weight"), scores).expand(scores.sizes);
    classes.weight = gathered(b, weights, classes.dim, classes.index);
  }
  return classes;
}

bool reduces_by(Builder& b, at::Reduction::Reduction how) {
  return b.number("reduction", at::Reduction::Mean) == static_cast<int>(how);
}

// Only the right class needs its logarithm, so the others' are never stored.
template <bool Normalises>
void class_loss(Builder& b) {
  using kernels::Reduction;
  const Array scores = b.input("self");
  const Classes classes = classes_of(b, scores);
  if (!b.accepted()) return;
  Array right = gathered(b, scores, classes.dim, classes.index);
  if (Normalises) {
    const Dims dims = Dims().set(classes.dim);
    const Array peak = b.reduce(Reduction::Max, scores, dims);
    const Array total = b.reduce(Reduction::Sum, b.map(Exp, {b.map(Sub, {scores, peak})}), dims);
    right = b.map(Sub, {b.map(Sub, {right, peak}), b.map(Log, {total})});
  }
  const Array each = classes.weighted(b, b.map(Neg, {right}));
  if (reduces_by(b, at::Reduction::None)) {
    b.finish(each.squeeze(classes.dim));
    if (b.result_count() > 1 && scores.rank() > 1) b.copy(0.0, b.result(1));
    return;
  }
  const Array weights = b.map(Where, {classes.is_ignored, 0.0, classes.weight});
  const Array count = b.reduce(Reduction::Sum, weights, Dims().set()).reshaped({});
  const Array total = b.reduce(Reduction::Sum, each, Dims().set()).reshaped({});
  b.finish(reduces_by(b, at::Reduction::Mean) ? b.map(Div, {total, count}) : total);
  if (b.result_count() > 1) b.copy(count, b.result(1));
}

void of_class_loss(Builder& b) {
  const Classes classes = classes_of(b, b.input("self"));
  if (!b.accepted()) return;
  Array given = b.input("grad_output");
  if (given.rank() > 0) given = given.unsqueeze(-1);
  if (reduces_by(b, at::Reduction::Mean)) given = b.map(Div, {given, b.input("total_weight")});
  const Array values = classes.weighted(b, b.map(Neg, {given}));
  b.finish(0.0);
  assign_at(b, b.result(), classes.dim, classes.index, values);
}

constexpr Rule kLossRules[] = {
    {"l1_loss", loss<distance>},
    {"mse_loss", loss<squared_distance>},
    {"smooth_l1_loss", loss<bent_distance<false>>},
    {"huber_loss", loss<bent_distance<true>>},
    {"binary_cross_entropy", loss<entropy_of_probabilities>},
    {"binary_cross_entropy_with_logits", loss<entropy_of_logits>},
    {"kl_div", loss<divergence>},
    {"cross_entropy_loss", class_loss<true>},
    {"nll_loss", class_loss<false>},
    {"nll_loss_nd", class_loss<false>},
    {"nll_loss_forward", class_loss<false>},
    {"nll_loss_backward", of_class_loss},
};

}  // namespace

std::span<const Rule> loss_rules() { return kLossRules; }

}  // namespace slipstream::compile
