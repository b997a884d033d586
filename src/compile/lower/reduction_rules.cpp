// Reductions, and softmax and the other operators that are made of them.
#include <cmath>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Op;
using kernels::Reduction;

void finish_reduced(Builder& b, const Array& reduced, Dims dims, std::size_t index = 0) {
  if (b.accepted()) b.copy(without_reduced(b, reduced, dims, index), b.result(index));
}

template <Array (*Formula)(Builder&, const Array&, Dims)>
void over_named_dims(Builder& b) {
  const Array x = b.input("self");
  const Dims dims = named_dims(b, x);
  finish_reduced(b, Formula(b, x, dims), dims);
}

template <Reduction Kind>
Array position_of(Builder& b, const Array& x, Dims dims) {
  if (!b.require(format_of(x.dtype).has_value())) return x;
  b.compute_in(x.dtype == at::kBool ? at::kInt : x.dtype);
  return b.reduce({.reduction = Kind, .result = ReduceWork::Result::Position}, x, dims);
}

template <bool Root>
Array spread(Builder& b, const Array& x, Dims dims) {
  using enum ReduceWork::Result;
  const double divisor = count_of(x, dims) - b.number("correction", b.number("unbiased", 1));
  // ATen warns if there are too few elements.
  if (!b.require(x.dtype == b.domain() && divisor > 0)) return x;
  return b.reduce(
      {.reduction = Reduction::Mean, .result = Root ? Deviation : Variance, .divisor = divisor}, x,
      dims);
}

template <bool Root>
void spread_and_mean(Builder& b) {
  const Array x = b.input("self");
  const Dims dims = named_dims(b, x);
  finish_reduced(b, spread<Root>(b, x, dims), dims);
  if (b.result_count() > 1) finish_reduced(b, b.reduce(Reduction::Mean, x, dims), dims, 1);
}

Array norm_of(Builder& b, const Array& x, Dims dims, double order) {
  b.require(x.dtype == b.domain());
  if (order == 2 && count_of(x, dims) > 1) {
    return b.map(Op::Sqrt, {b.reduce(Reduction::SumOfSquares, x, dims)});
  }
  const Array size = b.map(Op::Abs, {x});
  if (std::isinf(order)) return b.reduce(order > 0 ? Reduction::Max : Reduction::Min, size, dims);
  if (order == 1 || order == 2) return b.reduce(Reduction::Sum, size, dims);
  b.require(order > 1 && count_of(x, dims) > 1);
  return b.map(Op::Pow, {b.reduce(Reduction::Sum, raised(b, size, order), dims), 1 / order});
}

Array norm(Builder& b, const Array& x, Dims dims) {
  return norm_of(b, x, dims, b.number("ord", b.number("p", 2)));
}

// Of vectors, and the norm that takes a matrix for one.
void linalg_norm(Builder& b) {
  const Array x = b.input("self");
  b.require(!b.has("ord") || named_dims(b, x).count() == 1);
  over_named_dims<norm>(b);
}

void pairwise_distance(Builder& b) {
  const Array x = b.input("x1");
  const Array y = b.input("x2");
  const Array offset = b.map(Op::Add, {b.map(Op::Sub, {x, y}), b.input("eps")});
  if (!b.require(x.dtype == y.dtype && offset.rank() > 0)) return;
  finish_reduced(b, norm(b, offset, last_dims(offset, 1)), last_dims(offset, 1));
}

Array count_nonzero(Builder& b, const Array& x, Dims dims) {
  if (!b.require(format_of(x.dtype).has_value())) return x;
  b.compute_in(x.dtype == at::kBool ? at::kLong : x.dtype);
  Array truths = b.truth(x);
  if (truths.dtype != at::kBool) truths = b.arranged(truths, truths.order(), at::kBool);
  b.compute_in(at::kLong);
  return b.reduce(Reduction::Sum, truths, dims);
}

void cosine_similarity(Builder& b) {
  const Array x = b.input("x1");
  const Array y = b.input("x2");
  if (!b.require(x.rank() == y.rank())) return;
  const Dims dims = named_dims(b, x);
  b.require(count_of(x, dims) == count_of(y, dims));
  const auto unit = [&](const Array& v) {
    return b.map(Op::Div, {v, b.map(Op::AtLeast, {norm_of(b, v, dims, 2), b.input("eps")})});
  };
  finish_reduced(b, b.reduce(Reduction::Sum, b.map(Op::Mul, {unit(x), unit(y)}), dims), dims);
}

void weight_norm(Builder& b) {
  const Array direction = b.input("v");
  const std::int64_t kept = b.constant("dim").toInt();
  if (!b.require(kept >= 0 && kept < direction.rank())) return;
  const Array length = norm_of(b, direction, last_dims(direction, direction.rank()).reset(kept), 2);
  Array wanted = b.input("g");
  // Along the first or last dimension ATen reads the lengths as a flat list, and otherwise it
  // broadcasts them.
  if (kept == 0 || kept == direction.rank() - 1) {
    b.require(wanted.dtype == direction.dtype);
    if (!wanted.has_sizes(length.sizes)) wanted = b.row_major(wanted).reshaped(length.sizes);
  }
  b.finish(b.map(Op::Mul, {direction, b.map(Op::Div, {wanted, length})}));
}

template <Reduction Kind>
Array running(Builder& b, const Array& x, Dims dims) {
  const Order order = b.result().order();
  if (!b.require(b.result().dtype == b.domain() && b.result().item_size() >= kFloatBytes)) return x;
  const Array source = b.arranged(x, order, b.domain());
  const Array out = b.temporary(x.sizes, order, b.domain());
  b.add(kernels::Routine(kernels::Scan{*lines_along(source, order, dims), info(Kind).combine}),
        x.elements(), {source.access(order), out.access(order)});
  return out;
}

template <Reduction Kind>
Array plain(Builder& b, const Array& x, Dims dims) {
  return b.reduce(Kind, x, dims);
}

template <Reduction Kind>
Array total(Builder& b, const Array& x, Dims dims) {
  b.require(b.result().dtype == b.domain());
  return b.reduce(Kind, x, dims);
}

Array mean(Builder& b, const Array& x, Dims dims) {
  return b.map(Op::Div, {b.reduce(Reduction::Sum, x, dims), count_of(x, dims)});
}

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
  const Array x = b.input("self");
  if (b.has("other")) return b.finish(b.map(Pointwise, {x, b.input("other")}));
  over_named_dims<plain<Kind>>(b);
  if (b.result_count() == 1) return;
  const Dims dims = named_dims(b, x);
  finish_reduced(b, position_of<Kind>(b, x, dims), dims, 1);
}

void both_extremes(Builder& b) {
  const Array x = b.input("self");
  const Dims dims = named_dims(b, x);
  finish_reduced(b, b.reduce(Reduction::Min, x, dims), dims, 0);
  finish_reduced(b, b.reduce(Reduction::Max, x, dims), dims, 1);
}

Array sum_of_numbers(Builder& b, const Array& x, Dims dims) {
  return total<Reduction::Sum>(b, b.map(Op::Where, {b.map(Op::Equal, {x, x}), x, 0.0}), dims);
}

Array below_peak(Builder& b, const Array& x, Dims dims) {
  return b.map(Op::Sub, {x, b.reduce(Reduction::Max, x, dims)});
}

Array softmax(Builder& b, const Array& x, Dims dims) {
  const Array weights = b.map(Op::Exp, {below_peak(b, x, dims)});
  return b.map(Op::Mul, {weights, b.map(Op::Div, {1.0, b.reduce(Reduction::Sum, weights, dims)})});
}

// A row that is wholly hidden gives zeros.
Array safe_softmax(Builder& b, const Array& x, Dims dims) {
  const Array peak = b.reduce(Reduction::Max, x, dims);
  const Array is_hidden = b.map(Op::Equal, {peak, -HUGE_VAL});
  const Array shift = b.map(Op::Where, {is_hidden, 0.0, peak});
  const Array weights = b.map(Op::Exp, {b.map(Op::Sub, {x, shift})});
  const Array share = b.map(Op::Div, {1.0, b.reduce(Reduction::Sum, weights, dims)});
  return b.map(Op::Mul, {weights, b.map(Op::Where, {is_hidden, 0.0, share})});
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

constexpr Rule kReductionRules[] = {
    {"sum", over_named_dims<total<Reduction::Sum>>},
    {"prod", over_named_dims<total<Reduction::Product>>},
    {"mean", over_named_dims<mean>},
    {"amax", over_named_dims<plain<Reduction::Max>>},
    {"amin", over_named_dims<plain<Reduction::Min>>},
    {"max", extreme<Reduction::Max, Op::Max>},
    {"min", extreme<Reduction::Min, Op::Min>},
    {"aminmax", both_extremes},
    {"nansum", over_named_dims<sum_of_numbers>},
    {"argmax", over_named_dims<position_of<Reduction::Max>>},
    {"argmin", over_named_dims<position_of<Reduction::Min>>},
    {"cumsum", over_named_dims<running<Reduction::Sum>>},
    {"cumprod", over_named_dims<running<Reduction::Product>>},
    {"cummax", over_named_dims<running<Reduction::Max>>},
    {"cummin", over_named_dims<running<Reduction::Min>>},
    {"count_nonzero", over_named_dims<count_nonzero>},
    {"linalg_norm", linalg_norm},
    {"pairwise_distance", pairwise_distance},
    {"var", spread_and_mean<false>},
    {"std", spread_and_mean<true>},
    {"var_mean", spread_and_mean<false>},
    {"std_mean", spread_and_mean<true>},
    {"norm", over_named_dims<norm>},
    {"linalg_vector_norm", over_named_dims<norm>},
    {"cosine_similarity", cosine_similarity},
    {"_weight_norm", weight_norm},
    {"any", over_named_dims<of_truths<Reduction::Max>>},
    {"all", over_named_dims<of_truths<Reduction::Min>>},
    {"softmax", over_named_dims<softmax>},
    {"_softmax", over_named_dims<softmax>},
    {"_safe_softmax", over_named_dims<safe_softmax>},
    {"log_softmax", over_named_dims<log_softmax>},
    {"_log_softmax", over_named_dims<log_softmax>},
    {"logsumexp", over_named_dims<logsumexp>},
};

}  // namespace

Dims named_dims(Builder& b, const Array& x) {
  const c10::IValue& dim = b.constant("dim");
  if (dim.isNone() || x.rank() == 0) return last_dims(x, x.rank());
  Dims dims;
  if (dim.isInt()) return dims.set(x.wrap(dim.toInt()));
  if (!b.require(dim.isIntList())) return dims;
  for (const c10::IValue& item : dim.toListRef()) dims.set(x.wrap(item.toInt()));
  return dims.any() ? dims : last_dims(x, x.rank());
}

Array without_reduced(Builder& b, Array reduced, Dims dims, std::size_t result) {
  for (std::int64_t dim = reduced.rank(); dim-- > 0 && reduced.rank() > b.result(result).rank();) {
    if (dims[dim]) reduced = reduced.squeeze(dim);
  }
  return reduced;
}

Dims last_dims(const Array& x, std::int64_t count) {
  Dims dims;
  for (std::int64_t dim = x.rank() - count; dim < x.rank(); ++dim) dims.set(dim);
  return dims;
}

double count_of(const Array& x, Dims dims) {
  double count = 1;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dims[dim]) count *= static_cast<double>(x.sizes[dim]);
  }
  return count;
}

std::span<const Rule> reduction_rules() { return kReductionRules; }

}  // namespace slipstream::compile
