// Rewrites operators that have no derivative of their own as those that do.
#include <algorithm>
#include <unordered_set>

#include "compile/attention_parts.h"
#include "compile/backward/pass_writer.h"
#include "compile/pipeline.h"
#include "ops/relatives.h"

namespace slipstream::compile {
namespace {

// ---- Composites, whose gradients need what their parts give on the way ----

void with_statistics(Expansion& e) {
  e.give(0, e.call("native_layer_norm",
                   {e["input"], e["normalized_shape"], e["weight"], e["bias"], e["eps"]}));
}

void with_statistics_of_batch(Expansion& e) {
  if (!e.require(e.constant("training").toBool())) return;
  e.give(0,
         e.call("native_batch_norm", {e["input"], e["weight"], e["bias"], e["running_mean"],
                                      e["running_var"], e["training"], e["momentum"], e["eps"]}));
  e.keep_writes();
}

void with_indices(Expansion& e) {
  e.give(0, e.call("max_pool2d_with_indices", {e["self"], e["kernel_size"], e["stride"],
                                               e["padding"], e["dilation"], e["ceil_mode"]}));
}

// Eager saves such a copy, and so lets the mask of truths be written to.
void with_additive_mask(Expansion& e) {
  if (!e.require(e.has("attn_mask") && e.type_of(e["attn_mask"]).dtype == at::kBool)) return;
  const ir::ValueId mask = additive_mask(e, e["attn_mask"], e.type_of(e["query"]).dtype);
  e.give(0, e.call("scaled_dot_product_attention",
                   {e["query"], e["key"], e["value"], mask, e["dropout_p"], e["is_causal"],
                    e["scale"], e["enable_gqa"]}));
}

void with_total_weight(Expansion& e, ir::ValueId logarithms) {
  e.require(e.sizes(e["self"]).size() == 2 && e.sizes(e["target"]).size() == 1);
  e.give(0, e.call("nll_loss_forward",
                   {logarithms, e["target"], e["weight"], e["reduction"], e["ignore_index"]}));
}

void with_logarithms(Expansion& e) {
  const c10::IValue& smoothing = e.constant("label_smoothing");
  e.require(smoothing.isDouble() && smoothing.toDouble() == 0);
  with_total_weight(e, e.call("log_softmax.int", {e["self"], e.value(1)}));
}

// A region has one root, so each part needs an operator of its own.
template <bool Squeezes>
void one_by_one(Expansion& e) {
  const std::int64_t rank = std::ssize(e.sizes(e["self"]));
  if (!e.require(rank > 0)) return;
  const std::int64_t dim = (e.constant("dim").toInt() + rank) % rank;
  std::int64_t start = 0;
  for (const ir::ValueId part : e.results()) {
    const std::int64_t end = start + (Squeezes ? 1 : e.sizes(part)[dim]);
    e.give_as(part, Squeezes ? e.call("select.int", {e["self"], e.value(dim), e.value(start)})
                             : e.call("slice.Tensor",
                                      {e["self"], e.value(dim), e.value(start), e.value(end)}));
    start = end;
  }
}

// The second operand gives only its sizes, and must get no edge.
void with_sizes(Expansion& e, std::string_view view) {
  e.give(0, e.call(view, {e["self"], e.value(e.sizes(e["other"]))}));
}

using Expander = void (*)(Expansion& expansion);

Expander expander_of(const ir::Node& node) {
  const auto named = ops::Operator::named;
  const Expander of_logarithms = [](Expansion& e) { with_total_weight(e, e["self"]); };
  static const std::pair<ops::Operator, Expander> composites[] = {
      {named("layer_norm"), with_statistics},
      {named("batch_norm"), with_statistics_of_batch},
      {named("max_pool2d"), with_indices},
      {named("scaled_dot_product_attention"), with_additive_mask},
      {named("cross_entropy_loss"), with_logarithms},
      {named("nll_loss_nd"), of_logarithms},
      {named("expand_as"), [](Expansion& e) { with_sizes(e, "expand"); }},
      {named("view_as"), [](Expansion& e) { with_sizes(e, "view"); }},
      {named("split.Tensor"), one_by_one<false>},
      {named("split_with_sizes"), one_by_one<false>},
      {named("chunk"), one_by_one<false>},
      {named("unbind.int"), one_by_one<true>}};
  for (const auto& [op, expander] : composites) {
    if (node.op == op) return expander;
  }
  return nullptr;
}

void expand_composites(ir::Graph& graph, std::int32_t& next_storage) {
  // Autograd has stricter rules for one of several views, which its holder could find out.
  std::unordered_set<std::int32_t> seen_outside;
  for (const ir::ValueId id : graph.outputs) seen_outside.insert(graph[id].storage);
  for (ir::Node& node : std::exchange(graph.nodes, {})) {
    const Expander expander = expander_of(node);
    bool expands = expander != nullptr && !node.varies && ir::is_differentiated(graph, node) &&
                   (node.effect == ir::Effect::Pure || node.is(ops::Statistics));
    node.for_each_read(graph, [&](ir::ValueId id) {
      expands &= graph[id].kind != ir::ValueKind::Scalar &&
                 !(node.is(ops::View) && seen_outside.contains(graph[id].storage));
    });
    if (!expands) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    Expansion expansion(graph, node, next_storage, true);
    expander(expansion);
    std::move(expansion).finish();
  }
}

// ---- Writes ----

// Their gradients do not need their results, so autograd lets those be overwritten.
bool leaves_result_free(const ir::Graph& graph, const ir::Node& maker) {
  static const auto rows = [] {
    std::unordered_set<const ops::Row*> found;
    for (const std::string_view name :
         {"add", "sub", "mul", "div", "clone", "linear", "matmul", "conv1d", "conv2d", "conv3d",
          "batch_norm", "scatter_add", "group_norm", "conv_transpose1d", "conv_transpose2d",
          "conv_transpose3d"})
      found.insert(ops::row_named(name));
    return found;
  }();
  return !ir::is_differentiated(graph, maker) || rows.contains(&maker.op.value().row());
}

std::optional<ops::Operator> differentiable_form_of(const ir::Node& writer) {
  // The others save their results instead of their operands, or raise where these do not.
  static const auto forms = [] {
    std::unordered_map<c10::OperatorHandle, std::optional<ops::Operator>> found;
    for (const std::string_view name :
         {"add_.Tensor", "sub_.Tensor", "mul_.Tensor", "div_.Tensor", "relu_", "tanh_", "sigmoid_",
          "silu_", "leaky_relu_", "hardswish_", "hardsigmoid_", "relu6_", "hardtanh_",
          "masked_fill_.Scalar", "scatter_add_", "index_add_"}) {
      const ops::Operator op = ops::Operator::named(name);
      found.emplace(op.handle(), ops::out_of_place(op));
    }
    return found;
  }();
  const auto found = writer.op ? forms.find(writer.op->handle()) : forms.end();
  return found != forms.end() && !writer.op->autocast().is_on() ? found->second : std::nullopt;
}

// Eager cannot find the gradient of `leaky_relu_` from its result then, and raises.
bool may_change_signs(const ir::Graph& graph, const ir::Node& writer) {
  if (!writer.op.value().schema().argumentIndexWithName("negative_slope")) return false;
  const c10::IValue& slope = graph[ir::argument(writer, "negative_slope")].constant;
  return !slope.isScalar() || slope.toScalar().toDouble() < 0;
}

// As in `out += skip`, where nothing else has seen `out`. The write then gives a new tensor.
void avoid_writes(ir::Graph& graph, std::int32_t& next_storage) {
  std::vector<int> reads(graph.values.size());
  std::vector<const ir::Node*> makers(graph.values.size());
  for (const ir::ValueId id : graph.outputs) ++reads[id];
  for (const ir::Node& node : graph.nodes) {
    node.for_each_read(graph, [&](ir::ValueId id) { ++reads[id]; });
    if (node.op && node.outputs.size() == 1) makers[node.outputs[0]] = &node;
  }
  ir::Typing typing;
  for (ir::Node& node : graph.nodes) {
    const std::optional<ops::Operator> op = differentiable_form_of(node);
    if (!op || node.varies || !node.derivable || !ir::is_differentiated(graph, node) ||
        may_change_signs(graph, node))
      continue;
    const ir::ValueId old = node.inputs[0];
    const ir::Node* maker = makers[old];
    if (maker == nullptr || reads[old] != 1 || ir::gives_view(graph, *maker) ||
        maker->is(ops::InPlace) || graph[old].lineage != ops::Lineage::Owner ||
        !leaves_result_free(graph, *maker))
      continue;
    ir::Node pure = node;
    pure.op = op;
    pure.writes.clear();
    pure.was_in_place = true;
    pure.effect = ir::Effect::Pure;
    ops::Modes modes = ops::Modes::current();
    modes.grad_enabled = true;
    if (typing.derive(graph, pure, modes) != ops::Verdict::Known ||
        typing.results()[0].type != graph[node.outputs[0]].type)
      continue;
    graph.values[old].storage = next_storage++;
    node = std::move(pure);
  }
}

}  // namespace

bool may_overwrite_saved(const ir::Graph& graph) {
  static const ops::Row* const sums[] = {ops::row_named("add"), ops::row_named("sub")};
  std::unordered_set<std::int32_t> saved;
  const auto is_saved = [&](ir::ValueId id) { return saved.contains(graph[id].storage); };
  const auto save = [&](ir::ValueId id) { saved.insert(graph[id].storage); };
  for (const ir::Node& node : graph.nodes) {
    if (std::ranges::any_of(node.writes, is_saved)) return true;
    if (!node.op || !ir::is_differentiated(graph, node) ||
        (node.writes.empty() && ir::gives_view(graph, node)) ||
        std::ranges::count(sums, &node.op->row()) != 0)
      continue;
    node.for_each_read(graph, save);
    if (!leaves_result_free(graph, node)) ir::for_each_result(graph, node, save);
  }
  return false;
}

void prepare_for_derivatives(ir::Graph& graph) {
  std::int32_t next_storage = unused_storage(graph);
  avoid_writes(graph, next_storage);
  expand_composites(graph, next_storage);
}

bool has_derivative(const ir::Node& node) {
  return derivative_of(node) != nullptr || expander_of(node) != nullptr ||
         differentiable_form_of(node);
}

}  // namespace slipstream::compile
