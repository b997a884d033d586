#include "compile/backward/derivatives.h"

#include <numeric>

namespace slipstream::compile {

using ir::ValueId;

double number_of(PassWriter& w, std::string_view name) {
  const c10::IValue& constant = w.constant(name);
  return w.require(constant.isScalar() && !constant.isComplexDouble())
             ? constant.toScalar().toDouble()
             : 0;
}

ValueId scaled(PassWriter& w, ValueId x, double factor) {
  if (factor == 1) return x;
  return factor == -1 ? w.call("neg", {x}) : w.times(x, w.value(factor));
}

std::int64_t dim_of(PassWriter& w, std::string_view name, std::int64_t rank) {
  const bool is_given = w.require(rank > 0 && w.constant(name).isInt());
  return is_given ? (w.constant(name).toInt() + rank) % rank : 0;
}

ValueId along_channels(PassWriter& w, ValueId x, std::int64_t rank) {
  Ints sizes(rank, 1);
  if (rank > 1) sizes[1] = w.type_of(x).numel();
  return w.reshaped(x, sizes);
}

ValueId channel_totals(PassWriter& w, ValueId x) {
  Ints others(w.sizes(x).size());
  if (!w.require(others.size() > 1)) return x;
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + 1);
  return w.call("sum.dim_IntList", {x, w.value(others)});
}

DerivativeRule derivative_of(const ir::Node& node) {
  static const auto rules = [] {
    std::unordered_map<c10::OperatorHandle, DerivativeRule> found;
    for (const auto table : {pointwise_derivatives(), reduction_derivatives(), copy_derivatives(),
                             layer_derivatives()}) {
      for (const DerivativeRow& row : table) {
        for (const std::string_view name : row.operators)
          found.emplace(ops::Operator::named(name).handle(), row.rule);
      }
    }
    return found;
  }();
  if (!node.op || !is_pure_but_for_statistics(node) || node.op->autocast().is_on()) return nullptr;
  const auto found = rules.find(node.op->handle());
  return found != rules.end() ? found->second : nullptr;
}

}  // namespace slipstream::compile
