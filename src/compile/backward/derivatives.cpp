// The derivatives of operators. Each saves no more than the operator's own node does in eager.
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>

#include "compile/attention_parts.h"
#include "compile/backward/pass_writer.h"

namespace slipstream::compile {
namespace {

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

// ---- Arithmetic ----

template <int Sign, bool Reversed = false>
void of_sum_of_two(PassWriter& w) {
  const std::string_view scaled_one = Reversed ? "self" : "other";
  w.give(Reversed ? "other" : "self", w.gradient());
  if (w.wants(scaled_one))
    w.give(scaled_one, scaled(w, w.gradient(), Sign * number_of(w, "alpha")));
}

void of_mul(PassWriter& w) {
  if (w.wants("self")) w.give("self", w.times(w.gradient(), w["other"]));
  if (w.wants("other")) w.give("other", w.times(w.gradient(), w["self"]));
}

void of_div(PassWriter& w) {
  if (!w.require(!w.has("rounding_mode"))) return;
  const ValueId divisor = w["other"];
  if (w.wants("self")) w.give("self", w.over(w.gradient(), divisor));
  if (!w.wants("other")) return;
  const ValueId slope = w.over(w.over(w["self"], divisor), divisor);
  w.give("other", w.times(w.call("neg", {w.gradient()}), slope));
}

ValueId power_of(PassWriter& w, ValueId x, double exponent) {
  return exponent == 1 ? x : w.call("pow.Tensor_Scalar", {x, w.value(exponent)});
}

// The gradient of the one operand, from that of the result.
template <ValueId (*Formula)(PassWriter&, ValueId)>
void of_unary(PassWriter& w) {
  w.give("self", Formula(w, w.gradient()));
}

ValueId by_power(PassWriter& w, ValueId g) {
  const double exponent = w.has("exponent") ? number_of(w, "exponent") : 2;
  if (!w.require(exponent != 0)) return g;
  return w.times(g, scaled(w, power_of(w, w["self"], exponent - 1), exponent));
}

ValueId unchanged(PassWriter& /*w*/, ValueId g) { return g; }
ValueId by_neg(PassWriter& w, ValueId g) { return w.call("neg", {g}); }
ValueId by_abs(PassWriter& w, ValueId g) { return w.times(g, w.call("sgn", {w["self"]})); }
ValueId by_sqrt(PassWriter& w, ValueId g) { return w.over(g, scaled(w, w.saved_result(), 2)); }
ValueId by_exp(PassWriter& w, ValueId g) { return w.times(g, w.saved_result()); }
ValueId by_log(PassWriter& w, ValueId g) { return w.over(g, w["self"]); }
ValueId by_sin(PassWriter& w, ValueId g) { return w.times(g, w.call("cos", {w["self"]})); }
ValueId by_cos(PassWriter& w, ValueId g) {
  return w.times(g, by_neg(w, w.call("sin", {w["self"]})));
}
ValueId by_tanh(PassWriter& w, ValueId g) { return w.call("tanh_backward", {g, w.saved_result()}); }

// `silu_backward` has no derivative of its own.
ValueId by_silu(PassWriter& w, ValueId g) {
  const ValueId gate = w.call("sigmoid", {w["self"]});
  const ValueId bend = w.times(w["self"], w.call("rsub.Scalar", {gate, w.value(1)}));
  return w.times(w.times(g, gate), w.call("add.Scalar", {bend, w.value(1)}));
}

ValueId by_log1p(PassWriter& w, ValueId g) {
  return w.over(g, w.call("add.Scalar", {w["self"], w.value(1)}));
}

ValueId by_rsqrt(PassWriter& w, ValueId g) {
  return w.times(scaled(w, g, -0.5), power_of(w, w.saved_result(), 3));
}

ValueId by_reciprocal(PassWriter& w, ValueId g) {
  return w.times(by_neg(w, g), power_of(w, w.saved_result(), 2));
}

ValueId by_sigmoid(PassWriter& w, ValueId g) {
  return w.call("sigmoid_backward", {g, w.saved_result()});
}

ValueId by_relu(PassWriter& w, ValueId g) {
  return w.call("threshold_backward", {g, w.saved_result(), w.value(0)});
}

ValueId by_leaky_relu(PassWriter& w, ValueId g) {
  return w.call("leaky_relu_backward", {g, w["self"], w["negative_slope"], w.value(false)});
}

ValueId by_gelu(PassWriter& w, ValueId g) {
  return w.call("gelu_backward", {g, w["self"], w["approximate"]});
}

ValueId by_softplus(PassWriter& w, ValueId g) {
  return w.call("softplus_backward", {g, w["self"], w["beta"], w["threshold"]});
}

ValueId by_hardtanh(PassWriter& w, ValueId g) {
  return w.call("hardtanh_backward", {g, w["self"], w["min_val"], w["max_val"]});
}

ValueId by_masked_fill(PassWriter& w, ValueId g) {
  return w.call("masked_fill.Scalar", {g, w["mask"], w.value(0)});
}

void of_where(PassWriter& w) {
  const ValueId condition = w["condition"];
  if (w.wants("self"))
    w.give("self", w.call("where.ScalarOther", {condition, w.gradient(), w.value(0)}));
  if (w.wants("other"))
    w.give("other", w.call("where.ScalarSelf", {condition, w.value(0), w.gradient()}));
}

// ---- Reductions ----

template <bool IsMean>
ValueId by_total(PassWriter& w, ValueId g) {
  const Ints sizes = w.sizes_of("self");
  Ints kept(sizes.size(), 1);
  if (w.has("dim") && w.require(w.constant("dim").isIntList() && !sizes.empty())) {
    const Ints dims = w.constant("dim").toIntVector();
    if (!dims.empty()) kept = sizes;
    for (const std::int64_t dim : dims) kept[(dim + std::ssize(sizes)) % std::ssize(sizes)] = 1;
  }
  if (!w.sizes(g).empty()) g = w.reshaped(g, kept);
  const ValueId spread = w.call("expand", {g, w.value(sizes)});
  const std::int64_t count = c10::multiply_integers(sizes) / c10::multiply_integers(kept);
  return IsMean ? w.over(spread, w.value(count)) : spread;
}

template <bool IsLog>
ValueId by_softmax(PassWriter& w, ValueId g) {
  w.require(w.type("self").dtype == w.type_of(g).dtype);
  return w.call(IsLog ? "_log_softmax_backward_data" : "_softmax_backward_data",
                {g, w.saved_result(), w["dim"], w.value(w.type("self").dtype)});
}

// ---- Views and copies ----

ValueId by_reshape(PassWriter& w, ValueId g) { return w.reshaped(g, w.sizes_of("self")); }
ValueId by_t(PassWriter& w, ValueId g) { return w.call("t", {g}); }
ValueId by_matrix_transpose(PassWriter& w, ValueId g) { return w.call("mT", {g}); }

ValueId by_transpose(PassWriter& w, ValueId g) {
  return w.call("transpose.int", {g, w["dim0"], w["dim1"]});
}

ValueId by_permute(PassWriter& w, ValueId g) {
  const Ints dims = w.constant("dims").toIntVector();
  const std::int64_t rank = std::ssize(dims);
  Ints back(rank);
  for (std::int64_t at = 0; at < rank; ++at) back[(dims[at] + rank) % rank] = at;
  return w.call("permute", {g, w.value(back)});
}

void of_select(PassWriter& w) {
  const std::int64_t dim = dim_of(w, "dim", w.rank("self"));
  const std::int64_t size = w.sizes_of("self")[dim];
  w.give_part(dim, (w.constant("index").toInt() + size) % size,
              w.call("unsqueeze", {w.gradient(), w.value(dim)}));
}

void of_slice(PassWriter& w) {
  const auto bound = [&](std::string_view name, std::int64_t otherwise) {
    return w.has(name) ? w.constant(name).toInt() : otherwise;
  };
  const std::int64_t dim = dim_of(w, "dim", w.rank("self"));
  const Ints sizes = w.sizes_of("self");
  const std::int64_t start = bound("start", 0);
  if (bound("step", 1) == 1)
    return w.give_part(dim, start < 0 ? std::max<std::int64_t>(start + sizes[dim], 0) : start,
                       w.gradient());
  w.give("self", w.call("slice_backward", {w.gradient(), w.value(sizes), w["dim"], w.value(start),
                                           w.value(bound("end", INT64_MAX)), w["step"]}));
}

template <bool IsStack>
void of_join(PassWriter& w) {
  const std::int64_t rank = std::ssize(w.sizes(w.gradient()));
  const std::int64_t dim = dim_of(w, "dim", rank);
  std::int64_t start = 0;
  for (const ValueId item : w.forward()[w.node().inputs[0]].items) {
    const ir::TensorType& type = w.forward()[item].type;
    if (!w.require(std::ssize(type.sizes) == (IsStack ? rank - 1 : rank))) return;
    const std::int64_t length = IsStack ? 1 : type.sizes[dim];
    if (type.requires_grad) {
      w.give(item, IsStack ? w.call("select.int", {w.gradient(), w.value(dim), w.value(start)})
                           : w.call("narrow",
                                    {w.gradient(), w.value(dim), w.value(start), w.value(length)}));
    }
    start += length;
  }
}

// ---- Indexing ----

void of_embedding(PassWriter& w) {
  if (!w.require(!w.constant("sparse").toBool())) return;
  w.give("weight", w.call("embedding_dense_backward",
                          {w.gradient(), w["indices"], w.value(w.sizes_of("weight")[0]),
                           w["padding_idx"], w["scale_grad_by_freq"]}));
}

ValueId by_index_select(PassWriter& w, ValueId g) {
  return w.call("index_select_backward", {g, w.value(w.sizes_of("self")), w["dim"], w["index"]});
}

ValueId by_gather(PassWriter& w, ValueId g) {
  w.require(!w.constant("sparse_grad").toBool());
  return w.call("gather_backward", {g, w["self"], w["dim"], w["index"], w.value(false)});
}

void of_scatter_add(PassWriter& w) {
  w.give("self", w.gradient());
  if (w.wants("src") && w.require(w.sizes_of("src") == w.sizes_of("index")))
    w.give("src", w.call("gather", {w.gradient(), w["dim"], w["index"]}));
}

void of_index_add(PassWriter& w) {
  w.give("self", w.gradient());
  if (!w.wants("source") || !w.require(w.rank("source") > 0 && w.rank("index") == 1)) return;
  w.give("source", scaled(w, w.call("index_select", {w.gradient(), w["dim"], w["index"]}),
                          number_of(w, "alpha")));
}

ValueId by_subscript(PassWriter& w, ValueId g) {
  const ValueId zeros =
      w.call("zeros", {w.value(w.sizes_of("self")), w.value(w.type("self").dtype)});
  return w.call("index_put", {zeros, w["indices"], g, w.value(true)});
}

// ---- Products ----

// Eager saves a copy of such a batch, and so lets the batch be written to.
bool is_saved_as_it_is(PassWriter& w, std::string_view name) {
  const ir::TensorType& type = w.type(name);
  return w.rank(name) <= 2 || w.is_private(name) ||
         c10::IntArrayRef(type.strides).equals(c10::contiguous_strides(type.sizes));
}

ValueId as_rows(PassWriter& w, ValueId x) {
  const Ints sizes = w.sizes(x);
  return w.reshaped(x, {c10::multiply_integers(sizes) / sizes.back(), sizes.back()});
}

void of_linear(PassWriter& w) {
  if (!w.require(w.rank("weight") == 2 && is_saved_as_it_is(w, "input"))) return;
  const ValueId g = w.gradient();
  if (w.wants("input")) w.give("input", w.call("matmul", {g, w["weight"]}));
  if (w.wants("weight"))
    w.give("weight", w.call("mm", {w.call("t", {as_rows(w, g)}), as_rows(w, w["input"])}));
  w.give("bias", g);
}

// The gradient of a matrix that is stored by columns is too.
ValueId product_for(PassWriter& w, std::string_view name, ValueId a, ValueId b) {
  const ir::TensorType& type = w.type(name);
  const bool is_turned = type.sizes.size() == 2 && w.sizes(a).size() == 2 &&
                         w.sizes(b).size() == 2 && type.strides[0] == 1 &&
                         type.strides[1] == type.sizes[0];
  if (!is_turned) return w.call("matmul", {a, b});
  return w.call("t", {w.call("mm", {w.call("t", {b}), w.call("t", {a})})});
}

void give_to_factors(PassWriter& w, std::string_view left, std::string_view right) {
  if (!w.require(w.rank(left) >= 2 && w.rank(right) >= 2 && is_saved_as_it_is(w, left) &&
                 is_saved_as_it_is(w, right)))
    return;
  const ValueId g = w.gradient();
  if (w.wants(left)) w.give(left, product_for(w, left, g, w.call("mT", {w[right]})));
  if (!w.wants(right)) return;
  const bool folds = w.rank(right) == 2;
  const ValueId turned = w.call("mT", {folds ? as_rows(w, w[left]) : w[left]});
  w.give(right, product_for(w, right, turned, folds ? as_rows(w, g) : g));
}

void of_matmul(PassWriter& w) { give_to_factors(w, "self", w.has("other") ? "other" : "mat2"); }

void of_addmm(PassWriter& w) {
  w.require(number_of(w, "alpha") == 1 && number_of(w, "beta") == 1);
  w.give("self", w.gradient());
  give_to_factors(w, "mat1", "mat2");
}

// Only where eager would run its flash kernel, which saves these same tensors.
void of_attention(PassWriter& w) {
  for (const std::string_view name : {"query", "key", "value"})
    w.require(w.rank(name) == 4 && w.type(name).strides.back() == 1);
  w.require(ops::Modes::current().flash_attention && number_of(w, "dropout_p") == 0 &&
            w.type("query").dtype == at::kFloat);
  if (w.has("attn_mask"))
    w.require(!w.type("attn_mask").requires_grad && w.rank("attn_mask") % 2 == 0 &&
              w.type("attn_mask").dtype == at::kFloat);
  if (w.failed()) return;
  w.saved_result();
  const auto [query, key, value] = attention_gradients(w, AttentionCall::of(w), w.gradient());
  w.give("query", query);
  w.give("key", key);
  w.give("value", value);
}

// ---- Layers ----

// For an operator that gives the gradients of an input, a weight and a bias.
ValueId mask_of_layer(PassWriter& w) {
  return w.value(c10::List<bool>({w.wants("input"), w.wants("weight"), w.wants("bias")}));
}

void give_to_layer(PassWriter& w) {
  const ValueId gradients[] = {w.result(0), w.result(1), w.result(2)};
  w.give("input", gradients[0]);
  w.give("weight", gradients[1]);
  w.give("bias", gradients[2]);
}

void of_convolution(PassWriter& w) {
  const std::int64_t axes = w.rank("weight") - 2;
  if (!w.require(w.rank("input") == axes + 2 && w.constant("padding").isIntList())) return;
  const auto for_each_axis = [&](std::string_view name) {
    const Ints given = w.constant(name).toIntVector();
    return w.value(given.size() == 1 ? Ints(axes, given[0]) : given);
  };
  w.call(
      "convolution_backward",
      {w.gradient(), w["input"], w["weight"], w.value(w.has("bias") ? w.sizes_of("bias") : Ints{0}),
       for_each_axis("stride"), for_each_axis("padding"), for_each_axis("dilation"), w.value(false),
       w.value(Ints(axes, 0)), w["groups"], mask_of_layer(w)});
  give_to_layer(w);
}

void of_native_layer_norm(PassWriter& w) {
  w.call("native_layer_norm_backward",
         {w.gradient(), w["input"], w["normalized_shape"], w.saved_result(1), w.saved_result(2),
          w["weight"], w["bias"], mask_of_layer(w)});
  give_to_layer(w);
}

void of_batch_norm_in_training(PassWriter& w) {
  if (!w.require(w.constant("training").toBool())) return;
  const ValueId none = w.value({});
  w.call("native_batch_norm_backward",
         {w.gradient(), w["input"], w["weight"], none, none, w.saved_result(1), w.saved_result(2),
          w.value(true), w["eps"], mask_of_layer(w)});
  give_to_layer(w);
}

void of_batch_norm_in_eval(PassWriter& w) {
  if (!w.require(!w.constant("training").toBool() && w.has("running_mean") && w.has("running_var")))
    return;
  Ints sizes(w.rank("input"), 1);
  sizes[1] = w.sizes_of("input")[1];
  Ints others(sizes.size());
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + 1);
  const auto along_channels = [&](ValueId x) { return w.reshaped(x, sizes); };
  const auto total = [&](ValueId x) { return w.call("sum.dim_IntList", {x, w.value(others)}); };
  const ValueId g = w.gradient();
  const ValueId centred = w.call("sub.Tensor", {w["input"], along_channels(w["running_mean"])});
  const ValueId inverse = w.call("rsqrt", {w.call("add.Scalar", {w["running_var"], w["eps"]})});
  w.give("input",
         w.times(g, along_channels(w.has("weight") ? w.times(inverse, w["weight"]) : inverse)));
  w.give("weight", w.times(total(w.times(g, centred)), inverse));
  w.give("bias", total(g));
}

ValueId by_max_pool(PassWriter& w, ValueId g) {
  return w.call("max_pool2d_with_indices_backward",
                {g, w["self"], w["kernel_size"], w["stride"], w["padding"], w["dilation"],
                 w["ceil_mode"], w.saved_result(1)});
}

ValueId by_average_pool(PassWriter& w, ValueId g) {
  return w.call("avg_pool2d_backward",
                {g, w["self"], w["kernel_size"], w["stride"], w["padding"], w["ceil_mode"],
                 w["count_include_pad"], w["divisor_override"]});
}

// To one pixel it is a mean, which saves nothing.
ValueId by_adaptive_pool(PassWriter& w, ValueId g) {
  const Ints sizes = w.sizes_of("self");
  if (w.sizes(g).back() * w.sizes(g).end()[-2] > 1)
    return w.call("_adaptive_avg_pool2d_backward", {g, w["self"]});
  return w.over(w.call("expand", {g, w.value(sizes)}), w.value(sizes.back() * sizes.end()[-2]));
}

ValueId by_class_loss(PassWriter& w, ValueId g) {
  return w.call("nll_loss_backward", {g, w["self"], w["target"], w["weight"], w["reduction"],
                                      w["ignore_index"], w.saved_result(1)});
}

void of_squared_error(PassWriter& w) {
  if (!w.require(w.sizes_of("self") == w.sizes_of("target"))) return;
  for (const auto& [one, other] : {std::pair("self", "target"), std::pair("target", "self")}) {
    if (w.wants(one))
      w.give(one, w.call("mse_loss_backward", {w.gradient(), w[one], w[other], w["reduction"]}));
  }
}

struct DerivativeRow {
  std::initializer_list<std::string_view> operators;
  DerivativeRule rule;
};

const DerivativeRow kDerivatives[] = {
    {{"add.Tensor", "add.Scalar"}, of_sum_of_two<1>},
    {{"sub.Tensor", "sub.Scalar"}, of_sum_of_two<-1>},
    {{"rsub.Tensor", "rsub.Scalar"}, of_sum_of_two<-1, true>},
    {{"mul.Tensor", "mul.Scalar"}, of_mul},
    {{"div.Tensor", "div.Scalar"}, of_div},
    {{"pow.Tensor_Scalar", "square"}, of_unary<by_power>},
    {{"neg"}, of_unary<by_neg>},
    {{"abs"}, of_unary<by_abs>},
    {{"sqrt"}, of_unary<by_sqrt>},
    {{"rsqrt"}, of_unary<by_rsqrt>},
    {{"reciprocal"}, of_unary<by_reciprocal>},
    {{"exp"}, of_unary<by_exp>},
    {{"log"}, of_unary<by_log>},
    {{"log1p"}, of_unary<by_log1p>},
    {{"sin"}, of_unary<by_sin>},
    {{"cos"}, of_unary<by_cos>},
    {{"tanh"}, of_unary<by_tanh>},
    {{"sigmoid"}, of_unary<by_sigmoid>},
    {{"relu"}, of_unary<by_relu>},
    {{"leaky_relu"}, of_unary<by_leaky_relu>},
    {{"gelu"}, of_unary<by_gelu>},
    {{"silu"}, of_unary<by_silu>},
    {{"softplus"}, of_unary<by_softplus>},
    {{"hardtanh"}, of_unary<by_hardtanh>},
    {{"masked_fill.Scalar"}, of_unary<by_masked_fill>},
    {{"where.self"}, of_where},
    {{"sum", "sum.dim_IntList"}, of_unary<by_total<false>>},
    {{"mean", "mean.dim"}, of_unary<by_total<true>>},
    {{"softmax.int", "_safe_softmax"}, of_unary<by_softmax<false>>},
    {{"log_softmax.int"}, of_unary<by_softmax<true>>},
    {{"clone", "contiguous", "expand", "alias", "to.dtype", "_to_copy"}, of_unary<unchanged>},
    {{"view", "reshape", "flatten.using_ints", "unflatten.int", "unsqueeze", "squeeze",
      "squeeze.dim"},
     of_unary<by_reshape>},
    {{"t"}, of_unary<by_t>},
    {{"mT"}, of_unary<by_matrix_transpose>},
    {{"transpose.int"}, of_unary<by_transpose>},
    {{"permute"}, of_unary<by_permute>},
    {{"select.int"}, of_select},
    {{"slice.Tensor"}, of_slice},
    {{"cat"}, of_join<false>},
    {{"stack"}, of_join<true>},
    {{"embedding"}, of_embedding},
    {{"index_select"}, of_unary<by_index_select>},
    {{"gather"}, of_unary<by_gather>},
    {{"scatter_add"}, of_scatter_add},
    {{"index_add"}, of_index_add},
    {{"index.Tensor"}, of_unary<by_subscript>},
    {{"scaled_dot_product_attention"}, of_attention},
    {{"linear"}, of_linear},
    {{"matmul", "mm", "bmm"}, of_matmul},
    {{"addmm"}, of_addmm},
    {{"conv1d", "conv2d", "conv3d"}, of_convolution},
    {{"native_layer_norm"}, of_native_layer_norm},
    {{"batch_norm"}, of_batch_norm_in_eval},
    {{"native_batch_norm"}, of_batch_norm_in_training},
    {{"avg_pool2d"}, of_unary<by_average_pool>},
    {{"adaptive_avg_pool2d"}, of_unary<by_adaptive_pool>},
    {{"max_pool2d_with_indices"}, of_unary<by_max_pool>},
    {{"nll_loss_forward"}, of_unary<by_class_loss>},
    {{"mse_loss"}, of_squared_error},
};

}  // namespace

DerivativeRule derivative_of(const ir::Node& node) {
  static const auto rules = [] {
    std::unordered_map<c10::OperatorHandle, DerivativeRule> found;
    for (const DerivativeRow& row : kDerivatives) {
      for (const std::string_view name : row.operators)
        found.emplace(ops::Operator::named(name).handle(), row.rule);
    }
    return found;
  }();
  if (!node.op || !is_pure_but_for_statistics(node) || node.op->autocast().is_on()) return nullptr;
  const auto found = rules.find(node.op->handle());
  return found != rules.end() ? found->second : nullptr;
}

}  // namespace slipstream::compile
