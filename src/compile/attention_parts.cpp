#include "compile/attention_parts.h"

#include <limits>

namespace slipstream::compile {

ir::ValueId additive_mask(GraphWriter& w, ir::ValueId mask, c10::ScalarType dtype) {
  if (w.type_of(mask).dtype != at::kBool) return mask;
  const double hidden = -std::numeric_limits<double>::infinity();
  const ir::ValueId all_hidden = w.call("scalar_tensor", {w.value(hidden), w.value(dtype)});
  return w.call("where.ScalarSelf", {mask, w.value(0.0), all_hidden});
}

ir::ValueId attention_weights(GraphWriter& w, const AttentionCall& call, ir::ValueId scores) {
  ir::ValueId mask = call.mask;
  if (call.is_causal) {
    w.require(!w.is_tensor(mask));
    const Ints sizes = w.sizes(scores);
    const Ints square(sizes.end() - 2, sizes.end());
    mask = w.call("tril", {w.call("ones", {w.value(square), w.value(at::kBool)})});
  }
  if (w.is_tensor(mask))
    scores = w.call("add.Tensor", {scores, additive_mask(w, mask, w.type_of(scores).dtype)});
  return w.call("_safe_softmax", {scores, w.value(-1)});
}

std::array<ir::ValueId, 3> attention_gradients(GraphWriter& w, const AttentionCall& call,
                                               ir::ValueId gradient) {
  constexpr std::int64_t kMostWeightsOfAHead = std::int64_t{1} << 16;
  constexpr std::int64_t kMostWeights = std::int64_t{1} << 21;
  const Ints queries = w.sizes(call.query);
  const Ints keys = w.sizes(call.key);
  if (!w.require(queries.size() == 4 && keys.size() == 4 && keys == w.sizes(call.value) &&
                 queries[0] == keys[0] && queries[1] == keys[1] &&
                 queries[2] * keys[2] <= kMostWeightsOfAHead &&
                 queries[0] * queries[1] * queries[2] * keys[2] <= kMostWeights))
    return {gradient, gradient, gradient};
  const auto product = [&](ir::ValueId a, ir::ValueId b) { return w.call("matmul", {a, b}); };
  const auto turned = [&](ir::ValueId x) { return w.call("mT", {x}); };
  const auto scaled = [&](ir::ValueId x) { return w.call("mul.Scalar", {x, w.value(call.scale)}); };
  const ir::ValueId weights =
      attention_weights(w, call, scaled(product(call.query, turned(call.key))));
  const ir::ValueId of_scores =
      scaled(w.call("_softmax_backward_data", {product(gradient, turned(call.value)), weights,
                                               w.value(-1), w.value(w.type_of(weights).dtype)}));
  return {product(of_scores, call.key), product(turned(of_scores), call.query),
          product(turned(weights), gradient)};
}

}  // namespace slipstream::compile
