// Reductions, and the normalisations and pools that are made of them.
#include <cmath>
#include <limits>

#include "passes/builder.h"

namespace slipstream::passes {
namespace {

using kernels::Op;
using kernels::Reduction;

Dims last_dims(const Array& x, std::int64_t count) {
  Dims dims;
  for (std::int64_t dim = x.rank() - count; dim < x.rank(); ++dim) dims.set(dim);
  return dims;
}

// Those that the argument `dim` names, or all if there is none.
Dims named_dims(Builder& b, const Array& x) {
  const c10::IValue& dim = b.constant("dim");
  if (dim.isNone() || x.rank() == 0) return last_dims(x, x.rank());
  Dims dims;
  if (dim.isInt()) return dims.set(x.wrap(dim.toInt()));
  if (!b.require(dim.isIntList())) return dims;
  for (const c10::IValue& item : dim.toListRef()) dims.set(x.wrap(item.toInt()));
  return dims.any() ? dims : last_dims(x, x.rank());
}

double count_of(const Array& x, Dims dims) {
  double count = 1;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dims[dim]) count *= static_cast<double>(x.sizes[dim]);
  }
  return count;
}

Array mean_of(Builder& b, Reduction sum, const Array& x, Dims dims) {
  return b.map(Op::Div, {b.reduce(sum, x, dims), count_of(x, dims)});
}

template <Array (*Formula)(Builder&, const Array&, Dims)>
void over_named_dims(Builder& b) {
  const Array x = b.input("self");
  const Dims dims = named_dims(b, x);
  Array reduced = Formula(b, x, dims);
  if (!b.accepted()) return;
  for (std::int64_t dim = x.rank(); dim-- > 0 && reduced.rank() > b.result().rank();) {
    if (dims[dim]) reduced = reduced.squeeze(dim);
  }
  b.finish(reduced);
}

template <Reduction Kind>
Array plain(Builder& b, const Array& x, Dims dims) {
  return b.reduce(Kind, x, dims);
}

Array sum(Builder& b, const Array& x, Dims dims) {
  b.require(b.result().dtype == at::kFloat);
  return b.reduce(Reduction::Sum, x, dims);
}

Array mean(Builder& b, const Array& x, Dims dims) { return mean_of(b, Reduction::Sum, x, dims); }

template <Reduction Kind>
Array of_truths(Builder& b, const Array& x, Dims dims) {
  // Unlike the other reductions, these take an empty list to mean no dimension.
  const c10::IValue& dim = b.constant("dim");
  b.require(!dim.isList() || !dim.toListRef().empty());
  return b.reduce(Kind, b.truth(x), dims);
}

// `max` and `min` have a pointwise overload too.
template <Reduction Kind, Op Pointwise>
void extreme(Builder& b) {
  if (!b.has("other")) return over_named_dims<plain<Kind>>(b);
  b.finish(b.map(Pointwise, {b.input("self"), b.input("other")}));
}

Array below_peak(Builder& b, const Array& x, Dims dims) {
  return b.map(Op::Sub, {x, b.reduce(Reduction::Max, x, dims)});
}

Array softmax(Builder& b, const Array& x, Dims dims) {
  const Array weights = b.map(Op::Exp, {below_peak(b, x, dims)});
  return b.map(Op::Mul, {weights, b.map(Op::Div, {1.0, b.reduce(Reduction::Sum, weights, dims)})});
}

Array log_sum_exp(Builder& b, const Array& x, Dims dims) {
  return b.map(Op::Log, {b.reduce(Reduction::Sum, b.map(Op::Exp, {x}), dims)});
}

Array log_softmax(Builder& b, const Array& x, Dims dims) {
  const Array shifted = below_peak(b, x, dims);
  return b.map(Op::Sub, {shifted, log_sum_exp(b, shifted, dims)});
}

Array logsumexp(Builder& b, const Array& x, Dims dims) {
  const Array peak = b.reduce(Reduction::Max, x, dims);
  const Array is_infinite = b.map(Op::Equal, {b.map(Op::Abs, {peak}), HUGE_VAL});
  const Array shift = b.map(Op::Where, {is_infinite, 0.0, peak});
  return b.map(Op::Add, {log_sum_exp(b, b.map(Op::Sub, {x, shift}), dims), shift});
}

// x / sqrt(mean(x^2) + eps) * weight + bias
void finish_normalised(Builder& b, const Array& x, Dims dims) {
  const double eps = b.number("eps", std::numeric_limits<float>::epsilon());
  const Array power = b.map(Op::Add, {mean_of(b, Reduction::SumOfSquares, x, dims), eps});
  const Array y = b.map(Op::Mul, {x, b.map(Op::Div, {1.0, b.map(Op::Sqrt, {power})})});
  if (!b.has("bias")) return b.finish(b.has("weight") ? b.map(Op::Mul, {y, b.input("weight")}) : y);
  b.finish(b.map(Op::MulAdd, {y, b.has("weight") ? b.input("weight") : 1.0, b.input("bias")}));
}

template <bool Centred>
void normalise(Builder& b) {
  const Array x = b.input("input");
  // ATen warns of a weight of another type.
  if (!b.require(!b.has("weight") || b.input("weight").dtype == x.dtype)) return;
  const Dims dims = last_dims(x, std::ssize(b.constant("normalized_shape").toListRef()));
  finish_normalised(b, Centred ? b.map(Op::Sub, {x, mean(b, x, dims)}) : x, dims);
}

void adaptive_average_pool(Builder& b) {
  const Array x = b.input("self");
  b.require(b.result().sizes[x.rank() - 1] == 1 && b.result().sizes[x.rank() - 2] == 1);
  b.finish(mean(b, x, last_dims(x, 2)));
}

// Down the columns and then along the rows, each as a maximum of shifted views.
void max_pool(Builder& b) {
  constexpr std::int64_t kWidestWindow = 8;
  // An argument has one number for both directions, or one for each.
  const auto along = [&](std::string_view name, std::int64_t dim) {
    const c10::DimVector values = b.constant(name).toDimVector();
    return values.empty() ? 0 : dim == -2 ? values.front() : values.back();
  };
  Array x = b.input("self");
  if (!b.require(x.dtype == at::kFloat && b.number("ceil_mode", 0) == 0)) return;
  const std::int64_t above = along("padding", -2);
  const std::int64_t beside = along("padding", -1);
  if (above != 0 || beside != 0) {
    c10::DimVector sizes = x.sizes;
    sizes[x.wrap(-2)] += 2 * above;
    sizes[x.wrap(-1)] += 2 * beside;
    const Array padded = b.temporary_like(x, sizes);
    b.pad(x, padded, {beside, beside, above, above}, -HUGE_VAL);
    x = padded;
  }
  for (const std::int64_t dim : {-2, -1}) {
    const std::int64_t window = along("kernel_size", dim);
    const std::int64_t stride = along("stride", dim) == 0 ? window : along("stride", dim);
    if (!b.require(window <= kWidestWindow)) return;
    const auto shifted = [&](std::int64_t by) {
      Array view = x.narrow(dim, by * along("dilation", dim), b.result().sizes[x.wrap(dim)]);
      view.strides[x.wrap(dim)] *= stride;
      return view;
    };
    Array peak = shifted(0);
    for (std::int64_t by = 1; by < window; ++by) peak = b.map(Op::Max, {peak, shifted(by)});
    x = peak;
  }
  b.finish(x);
}

constexpr Rule kRules[] = {
    {"sum", over_named_dims<sum>},
    {"mean", over_named_dims<mean>},
    {"amax", over_named_dims<plain<Reduction::Max>>},
    {"amin", over_named_dims<plain<Reduction::Min>>},
    {"max", extreme<Reduction::Max, Op::Max>},
    {"min", extreme<Reduction::Min, Op::Min>},
    {"any", over_named_dims<of_truths<Reduction::Max>>},
    {"all", over_named_dims<of_truths<Reduction::Min>>},
    {"softmax", over_named_dims<softmax>},
    {"_softmax", over_named_dims<softmax>},
    {"log_softmax", over_named_dims<log_softmax>},
    {"_log_softmax", over_named_dims<log_softmax>},
    {"logsumexp", over_named_dims<logsumexp>},
    {"layer_norm", normalise<true>},
    {"rms_norm", normalise<false>},
    {"adaptive_avg_pool2d", adaptive_average_pool},
    {"max_pool2d", max_pool},
};

}  // namespace

std::span<const Rule> reduction_rules() { return kRules; }

}  // namespace slipstream::passes
