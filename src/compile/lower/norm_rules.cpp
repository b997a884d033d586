// Normalisations and their gradients. A row that is nearly constant is divided by nearly nothing,
// which magnifies any rounding before it. So each rule takes an exact mean, and then ATen's
// formula.
#include <algorithm>
#include <cmath>
#include <limits>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using enum kernels::Op;
using kernels::Reduction;

constexpr Dims kAllButChannels{~2ULL};

struct Moments {
  Array mean;
  Array centred;
  Array squares;  // their sum
  Array variance;
};

Moments moments_of(Builder& b, const Array& x, Dims dims) {
  Moments moments{.mean = b.reduce(Reduction::Mean, x, dims)};
  moments.centred = b.map(Sub, {x, moments.mean});
  moments.squares = b.reduce(Reduction::SumOfSquares, moments.centred, dims);
  moments.variance = b.map(Div, {moments.squares, count_of(x, dims)});
  return moments;
}

Array inverse_root(Builder& b, const Array& variance, double eps) {
  return b.map(Div, {1.0, b.map(Sqrt, {b.map(Add, {variance, eps})})});
}

// Where ATen works this out in float64, the last bit shows in a constant row's result.
Array wide_inverse_root(Builder& b, const Array& variance, double eps, double of_nothing) {
  const Array is_constant = b.map(Equal, {b.map(Add, {variance, eps}), eps});
  return b.map(Where, {is_constant, of_nothing, inverse_root(b, variance, eps)});
}

// A weight or a bias. ATen warns of another type than the input's, or raises.
Array parameter(Builder& b, std::string_view name, double otherwise, c10::IntArrayRef sizes) {
  if (!b.has(name)) return otherwise;
  Array array = b.input(name);
  b.require(array.dtype == b.domain() && array.has_sizes(sizes));
  return array;
}

// One with a number for each channel, so that it broadcasts to `x`.
Array per_channel(Builder& b, std::string_view name, double otherwise, const Array& x) {
  const Array array = parameter(b, name, otherwise, x.sizes[1]);
  return array.is_number() ? array : along_channels(array, x);
}

Array scaled(Builder& b, const Array& x, const Array& weight) {
  return weight.is_number() ? x : b.map(Mul, {x, weight});
}

Array affine(Builder& b, const Array& x, const Array& weight, const Array& bias) {
  return bias.is_number() ? scaled(b, x, weight) : b.map(MulAdd, {x, weight, bias});
}

// The same as `affine` of the normalised `x`, in one step for each element.
Array scaled_and_shifted(Builder& b, const Array& x, const Array& mean,
                         const Array& inverse_deviation, const Array& weight, const Array& bias) {
  const Array scale = scaled(b, inverse_deviation, weight);
  return b.map(MulAdd, {x, scale, b.map(MulAdd, {b.map(Neg, {mean}), scale, bias})});
}

// Without these dimensions, which have size 1.
Array without(Array array, Dims dims) {
  for (std::int64_t dim = array.rank(); dim-- > 0;) {
    if (dims[dim]) array = array.squeeze(dim);
  }
  return array;
}

// ---- Along the last dimensions ----

c10::DimVector normalised_sizes(Builder& b) { return b.constant("normalized_shape").toDimVector(); }

void rms_norm(Builder& b) {
  const Array x = b.input("input");
  const c10::DimVector sizes = normalised_sizes(b);
  const Dims dims = last_dims(x, std::ssize(sizes));
  const double eps =
      b.number("eps", b.domain() == at::kFloat ? std::numeric_limits<float>::epsilon()
                                               : std::numeric_limits<double>::epsilon());
  b.require(b.has("eps") || !b.widened_from());
  const Array power = b.map(Div, {b.reduce(Reduction::SumOfSquares, x, dims), count_of(x, dims)});
  const Array unit = b.map(Mul, {x, inverse_root(b, power, eps)});
  b.finish(scaled(b, unit, parameter(b, "weight", 1, sizes)));
}

void layer_norm(Builder& b) {
  const Array x = b.input("input");
  if (!b.require(x.dtype == b.domain())) return;
  const c10::DimVector sizes = normalised_sizes(b);
  const Moments moments = moments_of(b, x, last_dims(x, std::ssize(sizes)));
  const Array inverse_deviation = inverse_root(b, moments.variance, b.number("eps", 0));
  const Array unit = b.map(Mul, {moments.centred, inverse_deviation});
  b.finish(affine(b, unit, parameter(b, "weight", 1, sizes), parameter(b, "bias", 0, sizes)));
  if (b.result_count() == 1) return;
  b.copy(moments.mean, b.result(1));
  b.copy(inverse_deviation, b.result(2));
}

void of_layer_norm(Builder& b) {
  const Array given = b.input("grad_out");
  const Array x = b.input("input");
  const Array inverse_deviation = b.input("rstd");
  const c10::DimVector sizes = normalised_sizes(b);
  const Dims dims = last_dims(x, std::ssize(sizes));
  c10::DimVector rows = x.sizes;
  std::fill_n(rows.rbegin(), dims.count(), 1);
  if (!b.require(x.dtype == b.domain() && given.has_sizes(x.sizes) &&
                 inverse_deviation.has_sizes(rows) && b.input("mean").has_sizes(rows))) {
    return;
  }
  const double count = count_of(x, dims);
  const Array unit = b.map(Mul, {b.map(Sub, {x, b.input("mean")}), inverse_deviation});
  if (b.gives(0)) {
    const Array inner = scaled(b, given, parameter(b, "weight", 1, sizes));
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

// ---- Along channels ----

// That of a batch norm, which leaves a constant channel at zero even if there is no `eps`.
Array inverse_deviation_of_batch(Builder& b, const Array& variance) {
  const double eps = b.number("eps", 0);
  return wide_inverse_root(b, variance, eps, eps == 0 ? 0 : 1 / std::sqrt(eps));
}

// An instance norm has a group for each channel, and ATen runs it as a batch norm.
template <bool IsInstanceNorm>
void group_norm(Builder& b) {
  const Array given = b.input("input");
  if (!b.require(!b.has("running_mean") && !b.has("running_var") && given.rank() >= 2 &&
                 given.dtype == b.domain())) {
    return;
  }
  // ATen takes a group's moments in one pass where we take three, which shows on a large input.
  const bool has_channels_last = given.rank() > 2 && given.strides[1] == given.item_size();
  const double most = has_channels_last ? 1 << 14 : 1 << 16;
  if (!b.require(IsInstanceNorm || count_of(given, ~Dims()) <= most)) return;
  const std::int64_t groups = IsInstanceNorm ? given.sizes[1] : b.constant("num_groups").toInt();
  const Array x = given.split(1, groups);
  const auto in_groups = [&](std::string_view name, double otherwise) {
    const Array array = per_channel(b, name, otherwise, given);
    return array.is_number() ? array : array.split(0, groups);
  };
  const Array weight = in_groups("weight", 1);
  const Array bias = in_groups("bias", 0);
  const Moments moments = moments_of(b, x, last_dims(x, x.rank() - 2));
  const double eps = b.number("eps", 0);
  const Array inverse_deviation =
      IsInstanceNorm ? inverse_deviation_of_batch(b, moments.variance)
                     : wide_inverse_root(b, moments.variance, eps, 1 / std::sqrt(eps));
  b.copy(!IsInstanceNorm && weight.is_number() && bias.is_number()
             ? b.map(Mul, {moments.centred, inverse_deviation})
             : scaled_and_shifted(b, x, moments.mean, inverse_deviation, weight, bias),
         b.result().split(1, groups));
}

// Whether ATen's batch norm takes its quick way, which scales first and then shifts.
bool has_dense_operands(Builder& b, const Array& x) {
  const auto is_dense = [](const Array& array) {
    return array.access().is_adjacent(array.item_size());
  };
  for (const std::string_view name : {"weight", "bias", "running_mean", "running_var"}) {
    if (b.has(name) && !is_dense(b.input(name))) return false;
  }
  return is_dense(x) || (x.rank() == 4 && is_dense(x.permuted({0, 2, 3, 1}))) ||
         (x.rank() == 5 && is_dense(x.permuted({0, 2, 3, 4, 1})));
}

void finish_batch_norm(Builder& b, const Array& x, const Array& mean,
                       const Array& inverse_deviation) {
  const Array weight = per_channel(b, "weight", 1, x);
  const Array bias = per_channel(b, "bias", 0, x);
  if (has_dense_operands(b, x)) {
    return b.finish(scaled_and_shifted(b, x, mean, inverse_deviation, weight, bias));
  }
  const Array scale = scaled(b, inverse_deviation, weight);
  b.finish(affine(b, b.map(Sub, {x, mean}), scale, bias));
}

void batch_norm_in_training(Builder& b, const Array& x) {
  const double count = count_of(x, kAllButChannels);
  const Moments moments = moments_of(b, x, kAllButChannels);
  if (!b.require(count > 1)) return;
  const Array inverse_deviation = inverse_deviation_of_batch(b, moments.variance);
  const double momentum = b.number("momentum", 0);
  const auto update = [&](std::string_view name, const Array& seen) {
    if (!b.has(name)) return;
    const Array running = parameter(b, name, 0, x.sizes[1]);
    b.require(running.access().is_adjacent(running.item_size()));
    const Array kept = b.map(Mul, {running, 1 - momentum});
    const Array added = b.map(Mul, {without(seen, kAllButChannels), momentum});
    b.copy(b.map(Add, {added, kept}), running);
  };
  update("running_mean", moments.mean);
  update("running_var", b.map(Div, {moments.squares, count - 1}));
  finish_batch_norm(b, x, moments.mean, inverse_deviation);
  if (b.result_count() == 1) return;
  b.copy(without(moments.mean, kAllButChannels), b.result(1));
  b.copy(without(inverse_deviation, kAllButChannels), b.result(2));
}

void batch_norm(Builder& b) {
  const Array x = b.input("input");
  if (!b.require(x.rank() >= 2 && x.dtype == b.domain())) return;
  if (b.number("training", 1) != 0) return batch_norm_in_training(b, x);
  if (!b.require(b.result_count() == 1 && b.has("running_mean") && b.has("running_var"))) return;
  finish_batch_norm(b, x, per_channel(b, "running_mean", 0, x),
                    inverse_root(b, per_channel(b, "running_var", 1, x), b.number("eps", 0)));
}

void of_batch_norm(Builder& b) {
  const Array given = b.input("grad_out");
  const Array x = b.input("input");
  if (!b.require(b.number("train", 0) != 0 && x.rank() >= 2 && x.dtype == b.domain() &&
                 given.has_sizes(x.sizes) && b.has("save_mean") && b.has("save_invstd"))) {
    return;
  }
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

constexpr Rule kNormRules[] = {
    {"rms_norm", rms_norm},
    {"layer_norm", layer_norm},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", of_layer_norm},
    {"group_norm", group_norm<false>},
    {"instance_norm", group_norm<true>},
    {"batch_norm", batch_norm},
    {"native_batch_norm", batch_norm},
    {"native_batch_norm_backward", of_batch_norm},
};

}  // namespace

std::span<const Rule> norm_rules() { return kNormRules; }

}  // namespace slipstream::compile
