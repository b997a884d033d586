// The operators of a backward pass, and the forward ones that keep something for it.
#include <cmath>
#include <numbers>

#include <ATen/core/Reduction.h>

#include "passes/builder.h"

namespace slipstream::passes {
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
  const Array given = b.input(0);
  if (!b.accepted()) return;
  const std::int64_t dim = out.wrap(b.constant("dim").toInt());
  const std::int64_t start = b.constant("start").toInt();
  const std::int64_t first = start < 0 ? std::max<std::int64_t>(start + out.sizes[dim], 0) : start;
  if (given.elements() != out.elements()) b.copy(0.0, out);
  b.copy(given, out.every(dim, first, b.constant("step").toInt()).narrow(dim, 0, given.sizes[dim]));
}

// ---- Normalisations ----

struct Moments {
  Array mean;
  Array centred;
  Array squares;  // their sum
  Array inverse_deviation;
  double count = 1;
};

Moments moments_of(Builder& b, const Array& x, Dims dims) {
  Moments moments{.count = count_of(x, dims)};
  moments.mean = b.map(Div, {b.reduce(Reduction::Sum, x, dims), moments.count});
  moments.centred = b.map(Sub, {x, moments.mean});
  moments.squares = b.reduce(Reduction::SumOfSquares, moments.centred, dims);
  const Array variance = b.map(Div, {moments.squares, moments.count});
  moments.inverse_deviation =
      b.map(Div, {1.0, b.map(Sqrt, {b.map(Add, {variance, b.input("eps")})})});
  return moments;
}

// A weight or a bias, which must have the input's type.
Array parameter(Builder& b, std::string_view name, double otherwise) {
  if (!b.has(name)) return otherwise;
  Array array = b.input(name);
  b.require(array.dtype == b.domain());
  return array;
}

Array scaled(Builder& b, const Array& x, const Array& weight) {
  return weight.is_number() ? x : b.map(Mul, {x, weight});
}

Array affine(Builder& b, const Array& x, const Array& weight, const Array& bias) {
  return bias.is_number() ? scaled(b, x, weight) : b.map(MulAdd, {x, weight, bias});
}

Dims normalised_dims(Builder& b, const Array& x) {
  return last_dims(x, std::ssize(b.constant("normalized_shape").toListRef()));
}

// Without these dimensions, which have size 1.
Array without(Array array, Dims dims) {
  for (std::int64_t dim = array.rank(); dim-- > 0;) {
    if (dims[dim]) array = array.squeeze(dim);
  }
  return array;
}

void layer_norm(Builder& b) {
  const Array x = b.input("input");
  if (!b.require(x.dtype == b.domain())) return;
  const Moments moments = moments_of(b, x, normalised_dims(b, x));
  if (!b.accepted()) return;
  const Array unit = b.map(Mul, {moments.centred, moments.inverse_deviation});
  b.finish(affine(b, unit, parameter(b, "weight", 1), parameter(b, "bias", 0)));
  b.copy(moments.mean, b.result(1));
  b.copy(moments.inverse_deviation, b.result(2));
}

void of_layer_norm(Builder& b) {
  const Array given = b.input("grad_out");
  const Array x = b.input("input");
  const Array inverse_deviation = b.input("rstd");
  if (!b.require(x.dtype == b.domain() && inverse_deviation.rank() == x.rank())) return;
  const Dims dims = normalised_dims(b, x);
  const double count = count_of(x, dims);
  const Array unit = b.map(Mul, {b.map(Sub, {x, b.input("mean")}), inverse_deviation});
  if (b.gives(0)) {
    const Array inner = scaled(b, given, parameter(b, "weight", 1));
    const Array along =
        b.map(Div, {b.reduce(Reduction::Sum, b.map(Mul, {inner, unit}), dims), -count});
    const Array mean = b.map(Div, {b.reduce(Reduction::Sum, inner, dims), count});
    b.finish(
        b.map(Mul, {b.map(MulAdd, {unit, along, b.map(Sub, {inner, mean})}), inverse_deviation}));
  }
  if (b.gives(1))
    b.copy(without(b.reduce(Reduction::Sum, b.map(Mul, {given, unit}), ~dims), ~dims), b.result(1));
  if (b.gives(2)) b.copy(without(b.reduce(Reduction::Sum, given, ~dims), ~dims), b.result(2));
}

constexpr Dims kAllButChannels{~2ULL};

Array per_channel(Builder& b, std::string_view name, double otherwise, const Array& x) {
  const Array array = parameter(b, name, otherwise);
  return array.is_number() ? array : along_channels(array, x);
}

void of_batch_norm(Builder& b) {
  const Array given = b.input("grad_out");
  const Array x = b.input("input");
  if (!b.require(b.number("train", 0) != 0 && x.dtype == b.domain())) return;
  const double count = count_of(x, kAllButChannels);
  const Array inverse_deviation = per_channel(b, "save_invstd", 1, x);
  const Array mean = per_channel(b, "save_mean", 0, x);
  const auto unit = [&] { return b.map(Mul, {b.map(Sub, {x, mean}), inverse_deviation}); };
  const Array along = b.reduce(Reduction::Sum, b.map(Mul, {given, unit()}), kAllButChannels);
  const Array total = b.reduce(Reduction::Sum, given, kAllButChannels);
  if (!b.accepted()) return;
  if (b.gives(0)) {
    const Array scale = scaled(b, inverse_deviation, per_channel(b, "weight", 1, x));
    const Array slope = b.map(Div, {along, -count});
    const Array shift = b.map(Div, {total, count});
    b.finish(b.map(Mul, {b.map(MulAdd, {unit(), slope, b.map(Sub, {given, shift})}), scale}));
  }
  if (b.gives(2)) b.copy(without(total, kAllButChannels), b.result(2));
  if (b.gives(1)) b.copy(without(along, kAllButChannels), b.result(1));
}

constexpr Rule kRules[] = {
    {"tanh_backward", gradient<of_tanh>},
    {"sigmoid_backward", gradient<of_sigmoid>},
    {"threshold_backward", gradient<of_threshold>},
    {"leaky_relu_backward", gradient<of_leaky_relu>},
    {"silu_backward", gradient<of_silu>},
    {"gelu_backward", gradient<of_gelu>},
    {"_softmax_backward_data", gradient<of_softmax>},
    {"_log_softmax_backward_data", gradient<of_log_softmax>},
    {"mse_loss_backward", gradient<of_mse_loss>},
    {"select_backward", of_select},
    {"slice_backward", of_slice},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", of_layer_norm},
    {"native_batch_norm", batch_norm_in_training},
    {"native_batch_norm_backward", of_batch_norm},
};

}  // namespace

void batch_norm_in_training(Builder& b) {
  const Array x = b.input("input");
  if (!b.require(b.number("training", 0) != 0 && x.rank() >= 2 && x.dtype == b.domain())) return;
  const Moments moments = moments_of(b, x, kAllButChannels);
  if (!b.require(moments.count > 1)) return;
  const double momentum = b.number("momentum", 0);
  const auto update = [&](std::string_view name, const Array& seen) {
    if (!b.has(name)) return;
    const Array running = parameter(b, name, 0);
    b.require(running.access().is_adjacent(running.item_size()));
    const Array kept = b.map(Mul, {running, 1 - momentum});
    b.copy(b.map(MulAdd, {without(seen, kAllButChannels), momentum, kept}), running);
  };
  update("running_mean", moments.mean);
  update("running_var", b.map(Div, {moments.squares, moments.count - 1}));
  const Array scale = scaled(b, moments.inverse_deviation, per_channel(b, "weight", 1, x));
  b.finish(affine(b, b.map(Sub, {x, moments.mean}), scale, per_channel(b, "bias", 0, x)));
  if (b.result_count() == 1) return;
  b.copy(without(moments.mean, kAllButChannels), b.result(1));
  b.copy(without(moments.inverse_deviation, kAllButChannels), b.result(2));
}

std::span<const Rule> gradient_rules() { return kRules; }

}  // namespace slipstream::passes
