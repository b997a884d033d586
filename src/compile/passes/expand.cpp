// PyTorch's own fused operators, written out as the operators that they stand for.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "compile/attention_parts.h"
#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

struct Attended {
  ValueId result;
  ValueId weights = kNone;
};

// A mask hides each position at which it is not zero, and a row that it hides wholly gives NaN.
Attended attend(Expansion& e, std::array<ValueId, 3> inputs, std::int64_t heads, bool weighs) {
  const Ints sizes = e.sizes(inputs[0]);
  const std::int64_t width = sizes[2];
  std::array<ValueId, 3> parts = {};
  for (std::int64_t index = 0; index < 3; ++index) {
    const auto third = [&](std::string_view name) {
      return e.call("narrow", {e[name], e.value(0), e.value(index * width), e.value(width)});
    };
    const ValueId flat = e.call("linear", {inputs[index], third("qkv_weight"), third("qkv_bias")});
    const ValueId split = e.call("view", {flat, e.value(Ints{sizes[0], sizes[1], heads, -1})});
    parts[index] = e.call("transpose.int", {split, e.value(1), e.value(2)});
  }
  const auto [query, key, value] = parts;
  Attended attended;
  if (weighs || e.has("mask")) {
    const double scale = std::sqrt(static_cast<double>(heads) / static_cast<double>(width));
    ValueId scores =
        e.call("matmul", {e.call("mul.Scalar", {query, e.value(scale)}), e.call("mT", {key})});
    if (e.has("mask")) {
      ValueId hidden = e.call("ne.Scalar", {e["mask"], e.value(0)});
      if (e.constant("mask_type").toInt() == 1)
        hidden = e.call("reshape", {hidden, e.value(Ints{sizes[0], 1, 1, sizes[1]})});
      scores = e.call("masked_fill.Scalar",
                      {scores, hidden, e.value(-std::numeric_limits<double>::infinity())});
    }
    attended.weights = e.call("softmax.int", {scores, e.value(-1)});
    attended.result = e.call("matmul", {attended.weights, value});
  } else {
    attended.result = e.call("scaled_dot_product_attention", {query, key, value});
  }
  const ValueId by_position = e.call("transpose.int", {attended.result, e.value(1), e.value(2)});
  const ValueId joined = e.call("reshape", {by_position, e.value(sizes)});
  attended.result = e.call("linear", {joined, e["proj_weight"], e["proj_bias"]});
  return attended;
}

void multi_head_attention(Expansion& e) {
  const bool weighs = e.constant("need_weights").toBool();
  auto [result, weights] =
      attend(e, {e["query"], e["key"], e["value"]}, e.constant("num_head").toInt(), weighs);
  if (weighs && e.constant("average_attn_weights").toBool())
    weights = e.call("mean.dim", {weights, e.value(Ints{1})});
  e.give(0, result);
  if (weighs) e.give(1, weights);
}

void encoder_layer(Expansion& e) {
  const bool norm_first = e.constant("norm_first").toBool();
  const auto residual = [&](ValueId x, const std::string& which, const auto& block) {
    const auto norm = [&](ValueId y) {
      return e.call("layer_norm", {y, e.value(Ints{e.sizes(x).back()}), e["norm_weight_" + which],
                                   e["norm_bias_" + which], e["eps"]});
    };
    const ValueId sum = e.call("add.Tensor", {block(norm_first ? norm(x) : x), x});
    return norm_first ? sum : norm(sum);
  };
  const ValueId attended = residual(e["src"], "1", [&](ValueId x) {
    return attend(e, {x, x, x}, e.constant("num_heads").toInt(), false).result;
  });
  e.give(0, residual(attended, "2", [&](ValueId x) {
           const ValueId wide = e.call("linear", {x, e["ffn_weight_1"], e["ffn_bias_1"]});
           const ValueId active = e.call(e.constant("use_gelu").toBool() ? "gelu" : "relu", {wide});
           return e.call("linear", {active, e["ffn_weight_2"], e["ffn_bias_2"]});
         }));
}

// PyTorch's kernel gives each gradient with the heads of a position side by side.
void gradients_of_flash_attention(Expansion& e) {
  const auto turned = [&](ValueId x) {
    return e.call("transpose.int", {x, e.value(1), e.value(2)});
  };
  std::size_t position = 0;
  for (const ValueId each : attention_gradients(e, AttentionCall::of(e), e["grad_out"]))
    e.give(position++,
           turned(e.call("clone", {turned(each), e.value(c10::MemoryFormat::Contiguous)})));
}

using Expand = void (*)(Expansion&);

// Null unless it is such an operator, on operands that its type function accepts.
Expand expansion_of(const ir::Graph& graph, const ir::Node& node) {
  static const std::pair<const ops::Row*, Expand> kFused[] = {
      {ops::row_named("_native_multi_head_attention"), multi_head_attention},
      {ops::row_named("_transformer_encoder_layer_fwd"), encoder_layer},
      {ops::row_named("_scaled_dot_product_flash_attention_for_cpu_backward"),
       gradients_of_flash_attention}};
  const ops::Row* row = node.op && node.derivable && !node.varies ? &node.op->row() : nullptr;
  const auto* found = std::ranges::find(kFused, row, &std::pair<const ops::Row*, Expand>::first);
  if (found == std::end(kFused)) return nullptr;
  bool is_fixed = node.effect == ir::Effect::Pure && graph[node.outputs[0]].type.is_plain() &&
                  graph[node.outputs[0]].type.dtype == at::kFloat;
  node.for_each_read(graph,
                     [&](ValueId id) { is_fixed &= graph[id].kind != ir::ValueKind::Scalar; });
  return is_fixed ? found->second : nullptr;
}

}  // namespace

void expand_fused(ir::Graph& graph) {
  const auto expands = [&](const ir::Node& node) { return expansion_of(graph, node) != nullptr; };
  if (std::ranges::none_of(graph.nodes, expands)) return;
  std::int32_t next_storage = unused_storage(graph);
  for (ir::Node& node : std::exchange(graph.nodes, {})) {
    if (const Expand expand = expansion_of(graph, node)) {
      Expansion expansion(graph, node, next_storage, false);
      expand(expansion);
      std::move(expansion).finish();
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
}

}  // namespace slipstream::compile
