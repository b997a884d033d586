// The derivatives of reductions and scans.
#include <c10/util/accumulate.h>

#include "compile/backward/derivatives.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

// The sizes of the operand, with 1 for each dimension that is reduced.
Ints kept_sizes(PassWriter& w) {
  const Ints sizes = w.sizes_of("self");
  Ints kept(sizes.size(), 1);
  if (!w.has("dim") || !w.require(!sizes.empty())) return kept;
  const c10::IValue& given = w.constant("dim");
  const Ints dims = given.isInt() ? Ints{given.toInt()} : given.toIntVector();
  if (!dims.empty()) kept = sizes;
  for (const std::int64_t dim : dims) kept[(dim + std::ssize(sizes)) % std::ssize(sizes)] = 1;
  return kept;
}

std::int64_t terms_of(PassWriter& w) {
  return w.type("self").numel() / c10::multiply_integers(kept_sizes(w));
}

// The result or its gradient, in a shape that broadcasts with the operand.
ValueId upright(PassWriter& w, ValueId x) { return w.reshaped(x, kept_sizes(w)); }

ValueId reduced_alike(PassWriter& w, std::string_view name, ValueId x) {
  return w.call(name, {x, w.has("dim") ? w["dim"] : w.value({}), w.value(true)});
}

template <bool IsMean>
ValueId by_total(PassWriter& w, ValueId g) {
  const ValueId spread =
      w.call("expand", {w.sizes(g).empty() ? g : upright(w, g), w.value(w.sizes_of("self"))});
  return IsMean ? w.over(spread, w.value(terms_of(w))) : spread;
}

template <bool IsLog>
ValueId by_softmax(PassWriter& w, ValueId g) {
  w.require(w.type("self").dtype == w.type_of(g).dtype);
  return w.call(IsLog ? "_log_softmax_backward_data" : "_softmax_backward_data",
                {g, w.saved_result(), w["dim"], w.value(w.type("self").dtype)});
}

ValueId by_logsumexp(PassWriter& w, ValueId g) {
  const ValueId below = w.call("sub.Tensor", {w["self"], upright(w, w.saved_result())});
  return w.times(upright(w, g), w.call("exp", {below}));
}

// Equal extremes share the gradient.
ValueId by_extremes(PassWriter& w, ValueId g) {
  const ValueId is_it = w.call("eq.Tensor", {w["self"], upright(w, w.saved_result())});
  return w.times(w.over(upright(w, g), reduced_alike(w, "sum.dim_IntList", is_it)), is_it);
}

ValueId by_indexed_extreme(PassWriter& w, ValueId g) {
  const ValueId zeros =
      w.call("zeros", {w.value(w.sizes_of("self")), w.value(w.type("self").dtype)});
  return w.call("scatter.src", {zeros, w["dim"], upright(w, w.saved_result(1)), upright(w, g)});
}

ValueId by_variance(PassWriter& w, ValueId g) {
  const double correction = w.has("unbiased")     ? number_of(w, "unbiased")
                            : w.has("correction") ? number_of(w, "correction")
                                                  : 1;
  const double freedom = static_cast<double>(terms_of(w)) - correction;
  if (!w.require(freedom > 0)) return g;
  const ValueId centred =
      w.call("sub.Tensor", {w["self"], reduced_alike(w, "mean.dim", w["self"])});
  return w.times(scaled(w, upright(w, g), 2 / freedom), centred);
}

// Where the divisor is zero, so is the quotient.
ValueId over_nonzero(PassWriter& w, ValueId x, ValueId divisor) {
  return w.call("where.ScalarSelf",
                {w.call("eq.Scalar", {divisor, w.value(0)}), w.value(0), w.over(x, divisor)});
}

ValueId by_deviation(PassWriter& w, ValueId g) {
  return by_variance(w, over_nonzero(w, g, scaled(w, w.saved_result(), 2)));
}

ValueId by_length(PassWriter& w, ValueId g) {
  w.require(number_of(w, "ord") == 2 && w.type("self").dtype == w.type_of(g).dtype);
  return w.times(upright(w, g), over_nonzero(w, w["self"], upright(w, w.saved_result())));
}

ValueId by_running_sum(PassWriter& w, ValueId g) {
  const ValueId dims = w.value(Ints{dim_of(w, "dim", w.rank("self"))});
  g = w.call("to.dtype", {g, w.value(w.type("self").dtype)});
  return w.call("flip", {w.call("cumsum", {w.call("flip", {g, dims}), w["dim"]}), dims});
}

const DerivativeRow kReductionDerivatives[] = {
    {{"sum", "sum.dim_IntList"}, of_unary<by_total<false>>},
    {{"mean", "mean.dim"}, of_unary<by_total<true>>},
    {{"softmax.int", "_safe_softmax"}, of_unary<by_softmax<false>>},
    {{"log_softmax.int"}, of_unary<by_softmax<true>>},
    {{"logsumexp"}, of_unary<by_logsumexp>},
    {{"amax", "amin"}, of_unary<by_extremes>},
    {{"max.dim", "min.dim"}, of_unary<by_indexed_extreme>},
    {{"var.dim", "var.correction"}, of_unary<by_variance>},
    {{"std.dim", "std.correction"}, of_unary<by_deviation>},
    {{"linalg_vector_norm"}, of_unary<by_length>},
    {{"cumsum"}, of_unary<by_running_sum>},
};

}  // namespace

std::span<const DerivativeRow> reduction_derivatives() { return kReductionDerivatives; }

}  // namespace slipstream::compile
