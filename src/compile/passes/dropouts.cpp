// Dropout, alone or within attention, as a mask of truths and the operators that apply it. Only the
// mask is then a boxed call, and it takes a quarter of the memory of eager's.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <numeric>

#include "compile/attention_parts.h"
#include "compile/passes.h"
#include "compile/pipeline.h"

namespace slipstream::compile {
namespace {

// PyTorch lays the mask out like `x`, and draws in the order of memory.
ir::ValueId dropped(Expansion& e, ir::ValueId x, double rate) {
  const ir::TensorType type = e.type_of(x);
  const std::vector<std::int64_t> strides = at::infer_dense_strides(type.sizes, type.strides);
  Ints outermost_first(strides.size());
  std::iota(outermost_first.begin(), outermost_first.end(), 0);
  std::ranges::stable_sort(outermost_first, std::greater(), [&](auto dim) { return strides[dim]; });
  Ints sizes;
  Ints back(strides.size());
  for (const std::int64_t dim : outermost_first) {
    back[dim] = std::ssize(sizes);
    sizes.push_back(type.sizes[dim]);
  }
  const at::Tensor example = at::detail::empty_strided_cpu(sizes, Ints(sizes.size()), at::kBool);
  const ir::ValueId drawn = e.call("bernoulli.p", {e.value(example), e.value(1 - rate)});
  const ir::ValueId kept = e.call("mul.Tensor", {x, e.call("permute", {drawn, e.value(back)})});
  const double gain = type.dtype == at::kFloat ? 1 / static_cast<float>(1 - rate) : 1 / (1 - rate);
  return e.call("mul.Scalar", {kept, e.value(gain)});
}

// Each factor takes the root of the scale, as in eager, which therefore saves neither of them.
ir::ValueId attended_with_dropout(Expansion& e) {
  const auto call = AttentionCall::of(e);
  e.require(call.scale >= 0);
  const ir::ValueId root = e.value(std::sqrt(call.scale));
  const ir::ValueId scores =
      e.call("matmul", {e.call("mul.Scalar", {call.query, root}),
                        e.call("mul.Scalar", {e.call("mT", {call.key}), root})});
  const ir::ValueId weights = attention_weights(e, call, scores);
  return e.call("matmul", {dropped(e, weights, e.constant("dropout_p").toDouble()), call.value});
}

bool is_plain_dropout(const ir::Node& node) {
  static const ops::Operator dropout = ops::Operator::named("dropout");
  return node.op == dropout;
}

}  // namespace

bool drops_out(const ir::Graph& graph, const ir::Node& node) {
  static const ops::Operator attention = ops::Operator::named("scaled_dot_product_attention");
  if (node.effect != ir::Effect::Draws || !node.derivable ||
      !(is_plain_dropout(node) || node.op == attention))
    return false;
  const auto constant = [&](std::string_view name) -> const c10::IValue& {
    return graph[ir::argument(node, name)].constant;
  };
  bool is_fixed = true;
  node.for_each_read(graph,
                     [&](ir::ValueId id) { is_fixed &= graph[id].kind != ir::ValueKind::Scalar; });
  const ir::TensorType& result = graph[node.outputs[0]].type;
  if (!is_fixed || !result.device.is_cpu() ||
      (result.dtype != at::kFloat && result.dtype != at::kDouble))
    return false;
  if (is_plain_dropout(node)) return constant("p").toDouble() < 1;
  return constant("dropout_p").toDouble() < 1 && !constant("enable_gqa").toBool();
}

void expand_dropouts(ir::Graph& graph) {
  // Of an empty tensor, a dropout draws nothing and gives that very tensor.
  const auto expands = [&](const ir::Node& node) {
    return !node.varies && drops_out(graph, node) && graph[node.outputs[0]].type.numel() != 0;
  };
  if (std::ranges::none_of(graph.nodes, expands)) return;
  std::int32_t next_storage = unused_storage(graph);
  for (ir::Node& node : std::exchange(graph.nodes, {})) {
    if (!expands(node)) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    Expansion e(graph, node, next_storage, node.grad_enabled);
    e.give(0, is_plain_dropout(node) ? dropped(e, e["input"], e.constant("p").toDouble())
                                     : attended_with_dropout(e));
    std::move(e).finish();
  }
}

}  // namespace slipstream::compile
