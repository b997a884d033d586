// The operators of a backward pass. Those of the normalisations are in norm_rules.cpp.
#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/core/Reduction.h>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;
using kernels::Reduction;

// ---- Activations ----

// `Formula` takes the gradient of the result, and the operator's other tensor.
template <Array (*Formula)(Builder&, const Array&, const Array&)>
void gradient(Builder& b) {
  const Array given = b.input(0);
  const Array other = b.input(1);
  b.require(given.dtype == b.domain() && other.dtype == b.domain());
  b.finish(Formula(b, given, other));
}

Array of_tanh(Builder& b, const Array& given, const Array& y) {
  return b.map(Mul, {given, b.map(MulAdd, {b.map(Neg, {y}), y, 1.0})});
}

Array of_sigmoid(Builder& b, const Array& given, const Array& y) {
  return b.map(Mul, {b.map(Mul, {given, b.map(Sub, {1.0, y})}), y});
}

Array of_threshold(Builder& b, const Array& given, const Array& x) {
  return b.map(Where, {b.map(LessEqual, {x, b.input("threshold")}), 0.0, given});
}

Array of_leaky_relu(Builder& b, const Array& given, const Array& x) {
  const double slope = b.number("negative_slope", 0);
  b.require(slope >= 0 || b.number("self_is_result", 1) == 0);  // or ATen raises
  return b.map(Where, {b.map(Less, {0.0, x}), given, b.map(Mul, {given, slope})});
}

Array of_silu(Builder& b, const Array& given, const Array& x) {
  const Array gate = b.map(Sigmoid, {x});
  return b.map(Mul, {b.map(Mul, {given, gate}), b.map(MulAdd, {x, b.map(Sub, {1.0, gate}), 1.0})});
}

Array of_gelu(Builder& b, const Array& given, const Array& x) {
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Array square = b.map(Square, {x});
  if (b.constant("approximate").toStringRef() != "tanh") {
    const Array area =
        b.map(MulAdd, {b.map(Erf, {b.map(Mul, {x, std::numbers::sqrt2 / 2})}), 0.5, 0.5});
    const Array density = b.map(Mul, {b.map(Exp, {b.map(Mul, {square, -0.5})}), kSlope / 2});
    return b.map(Mul, {given, b.map(MulAdd, {x, density, area})});
  }
  const Array curve =
      b.map(Tanh, {b.map(Mul, {b.map(MulAdd, {b.map(Mul, {square, x}), 0.044715, x}), kSlope})});
  const Array inner = b.map(Mul, {b.map(MulAdd, {square, 3 * 0.044715, 1.0}), kSlope});
  const Array outer = of_tanh(b, b.map(Mul, {x, 0.5}), curve);
  return b.map(Mul, {given, b.map(MulAdd, {outer, inner, b.map(MulAdd, {curve, 0.5, 0.5})})});
}

Array of_hardtanh(Builder& b, const Array& given, const Array& x) {
  const Array is_outside = b.map(
      Or, {b.map(LessEqual, {x, b.input("min_val")}), b.map(LessEqual, {b.input("max_val"), x})});
  return b.map(Where, {is_outside, 0.0, given});
}

Array of_hardswish(Builder& b, const Array& given, const Array& x) {
  const Array bent = b.map(Mul, {given, b.map(Add, {b.map(Div, {x, 3.0}), 0.5})});
  return b.map(Where, {b.map(LessEqual, {x, -3.0}), 0.0,
                       b.map(Where, {b.map(Less, {x, 3.0}), bent, given})});
}

Array of_hardsigmoid(Builder& b, const Array& given, const Array& x) {
  const Array is_inside = b.map(And, {b.map(Less, {-3.0, x}), b.map(Less, {x, 3.0})});
  return b.map(Where, {is_inside, b.map(Mul, {given, 1.0 / 6}), 0.0});
}

Dims softmax_dim(Builder& b, const Array& y) {
  return b.require(y.rank() > 0) ? Dims().set(y.wrap(b.constant("dim").toInt())) : Dims();
}

Array of_softmax(Builder& b, const Array& given, const Array& y) {
  const Array total = b.reduce(Reduction::Sum, b.map(Mul, {given, y}), softmax_dim(b, y));
  return b.map(Mul, {b.map(Sub, {given, total}), y});
}

Array of_log_softmax(Builder& b, const Array& given, const Array& y) {
  const Array total = b.reduce(Reduction::Sum, given, softmax_dim(b, y));
  return b.map(Sub, {given, b.map(Mul, {b.map(Exp, {y}), total})});
}

Array of_mse_loss(Builder& b, const Array& given, const Array& x) {
  const Array target = b.input("target");
  b.require(target.dtype == x.dtype);
  const bool is_mean = b.number("reduction", 0) == static_cast<int>(at::Reduction::Mean);
  const double scale = 2.0 / static_cast<double>(is_mean ? x.elements() : 1);
  return b.map(Mul, {b.map(Mul, {b.map(Sub, {x, target}), scale}), given});
}

// ---- Pools ----

// Only where the windows tile the input, so that each pixel has its share of one gradient.
template <bool IsAdaptive>
void of_average_pool(Builder& b) {
  const Array given = b.input(0);
  const Array& out = b.result();
  if (!b.require(out.rank() >= 3 && given.rank() == out.rank() && given.dtype == out.dtype)) return;
  const std::int64_t rows = given.sizes.end()[-2];
  const std::int64_t columns = given.sizes.back();
  const c10::DimVector window = {out.sizes.end()[-2] / rows, out.sizes.back() / columns};
  b.require(window[0] * rows == out.sizes.end()[-2] && window[1] * columns == out.sizes.back());
  const auto is = [&](std::string_view name, c10::IntArrayRef wanted) {
    const c10::DimVector each = b.constant(name).toDimVector();
    return each.empty() || (each.front() == wanted[0] && each.back() == wanted[1]);
  };
  if (!b.require(IsAdaptive ||
                 (is("kernel_size", window) && is("stride", window) && is("padding", {0, 0}))))
    return;
  const Array share =
      b.map(Div, {given, b.number("divisor_override", static_cast<double>(window[0] * window[1]))});
  b.copy(share.unsqueeze(-1).unsqueeze(-3), out.split(-1, columns).split(-3, rows));
}

// ---- Views ----

void of_select(Builder& b) {
  const Array& out = b.result();
  const std::int64_t dim = out.wrap(b.constant("dim").toInt());
  const std::int64_t index = b.constant("index").toInt();
  b.copy(0.0, out);
  b.copy(b.input(0), out.narrow(dim, index < 0 ? index + out.sizes[dim] : index, 1).squeeze(dim));
}

void of_slice(Builder& b) {
  const Array& out = b.result();
  const std::int64_t dim = out.wrap(b.constant("dim").toInt());
  const std::int64_t size = out.sizes[dim];
  const auto position = [&](std::string_view name) {
    const std::int64_t given = b.constant(name).toInt();
    return std::clamp<std::int64_t>(given < 0 ? given + size : given, 0, size);
  };
  const std::int64_t first = position("start");
  const Array slice = out.narrow(dim, first, position("end") - first)
                          .every(dim, 0, std::min(b.constant("step").toInt(), size));
  if (slice.elements() != out.elements()) b.copy(0.0, out);
  b.copy(b.input(0), slice);
}

constexpr Rule kGradientRules[] = {
    {"tanh_backward", gradient<of_tanh>},
    {"sigmoid_backward", gradient<of_sigmoid>},
    {"threshold_backward", gradient<of_threshold>},
    {"leaky_relu_backward", gradient<of_leaky_relu>},
    {"hardtanh_backward", gradient<of_hardtanh>},
    {"hardswish_backward", gradient<of_hardswish>},
    {"hardsigmoid_backward", gradient<of_hardsigmoid>},
    {"silu_backward", gradient<of_silu>},
    {"gelu_backward", gradient<of_gelu>},
    {"_softmax_backward_data", gradient<of_softmax>},
    {"_log_softmax_backward_data", gradient<of_log_softmax>},
    {"mse_loss_backward", gradient<of_mse_loss>},
    {"avg_pool2d_backward", of_average_pool<false>},
    {"_adaptive_avg_pool2d_backward", of_average_pool<true>},
    {"select_backward", of_select},
    {"slice_backward", of_slice},
};

}  // namespace

std::span<const Rule> gradient_rules() { return kGradientRules; }

}  // namespace slipstream::compile
