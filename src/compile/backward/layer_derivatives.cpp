// The derivatives of products, layers and losses.
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <string>

#include "compile/attention_parts.h"
#include "compile/backward/derivatives.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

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

void give_to_factors(PassWriter& w, ValueId g, std::string_view left, std::string_view right) {
  if (!w.require(w.rank(left) >= 2 && w.rank(right) >= 2 && is_saved_as_it_is(w, left) &&
                 is_saved_as_it_is(w, right)))
    return;
  if (w.wants(left)) w.give(left, product_for(w, left, g, w.call("mT", {w[right]})));
  if (!w.wants(right)) return;
  const bool folds = w.rank(right) == 2;
  const ValueId turned = w.call("mT", {folds ? as_rows(w, w[left]) : w[left]});
  w.give(right, product_for(w, right, turned, folds ? as_rows(w, g) : g));
}

void of_matmul(PassWriter& w) {
  give_to_factors(w, w.gradient(), "self", w.has("other") ? "other" : "mat2");
}

void of_addmm(PassWriter& w) {
  if (w.wants("self")) w.give("self", scaled(w, w.gradient(), number_of(w, "beta")));
  const ValueId g = scaled(w, w.gradient(), number_of(w, "alpha"));
  w.has("mat1") ? give_to_factors(w, g, "mat1", "mat2") : give_to_factors(w, g, "batch1", "batch2");
}

// The labels of an operand, in the order in which eager's batched product has them. Its gradient
// lies so in memory. It is empty if nothing is summed.
std::string order_in_product(const std::string& own, const std::string& other,
                             const std::string& result, bool is_first) {
  const auto among = [](const std::string& labels, const std::string& in,
                        const std::string& not_in) {
    std::string found;
    std::ranges::copy_if(labels, std::back_inserter(found), [&](char label) {
      return in.find(label) != std::string::npos && not_in.find(label) == std::string::npos;
    });
    return found;
  };
  const std::string kept = among(result, own, other);
  const std::string others = among(result, other, own);
  std::string summed = among(own, other, result);
  if (summed.empty()) return "";
  std::ranges::sort(summed);
  // The factors change places if that leaves the result's dimensions in order.
  if (!kept.empty() && !others.empty()) {
    is_first = is_first ? result.find(kept[0]) < result.find(others.back())
                        : result.find(kept.back()) < result.find(others[0]);
  }
  return among(result, own, kept) + (is_first ? kept + summed : summed + kept);
}

// Of two operands. Eager may save copies of them, so nothing else may be able to write to them.
void of_einsum(PassWriter& w) {
  std::string equation = w.constant("equation").toStringRef();
  std::erase(equation, ' ');
  const std::vector<ValueId>& operands = w.forward()[w.node().inputs[1]].items;
  const std::size_t comma = equation.find(',');
  const std::size_t arrow = equation.find("->");
  if (!w.require(operands.size() == 2 && arrow != std::string::npos &&
                 equation.find('.') == std::string::npos))
    return;
  const std::string labels[] = {equation.substr(0, comma),
                                equation.substr(comma + 1, arrow - comma - 1)};
  const std::string result = equation.substr(arrow + 2);
  for (const int one : {0, 1}) {
    const int other = 1 - one;
    // No diagonal is taken, and nothing is summed within one operand.
    const bool is_product = std::ranges::all_of(labels[one], [&](char label) {
      return std::ranges::count(labels[one], label) == 1 &&
             std::ranges::count(labels[other] + result, label) != 0;
    });
    // With a size of 1, eager takes other steps, which give the gradient other strides.
    w.require(std::ranges::count(w.forward()[operands[one]].type.sizes, 1) == 0);
    const std::string order = order_in_product(labels[one], labels[other], result, one == 0);
    if (!w.require(is_product && !order.empty()) || !w.wants(operands[one]) ||
        !w.require(w.is_private(operands[other])))
      continue;
    Ints back;
    for (const char label : labels[one])
      back.push_back(static_cast<std::int64_t>(order.find(label)));
    const ValueId pair = w.list_of({w.gradient(), w.save(operands[other])}, c10::TensorType::get());
    const ValueId product =
        w.call("einsum", {w.value(c10::str(result, ",", labels[other], "->", order)), pair});
    w.give(operands[one], w.call("permute", {w.call("contiguous", {product}), w.value(back)}));
  }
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

ValueId for_each_axis(PassWriter& w, std::string_view name) {
  const Ints given = w.constant(name).toIntVector();
  return w.value(given.size() == 1 ? Ints(w.rank("weight") - 2, given[0]) : given);
}

void call_convolution_backward(PassWriter& w, ValueId g, ValueId input, bool is_transposed,
                               const c10::List<bool>& mask) {
  w.call(
      "convolution_backward",
      {g, input, w["weight"], w.value(Ints{w.sizes(g)[1]}), for_each_axis(w, "stride"),
       for_each_axis(w, "padding"), for_each_axis(w, "dilation"), w.value(is_transposed),
       is_transposed ? for_each_axis(w, "output_padding") : w.value(Ints(w.rank("weight") - 2, 0)),
       w["groups"], w.value(mask)});
}

// The bias has no gradient without the weight's.
void of_convolution(PassWriter& w) {
  if (!w.require(w.rank("input") == w.rank("weight") && w.constant("padding").isIntList())) return;
  call_convolution_backward(
      w, w.gradient(), w["input"], w.has("output_padding"),
      c10::List<bool>({w.wants("input"), w.wants("weight") || w.wants("bias"), w.wants("bias")}));
  give_to_layer(w);
}

// It is the gradient of an ordinary convolution, whose input and result change places.
void of_transposed_convolution(PassWriter& w) {
  if (!w.require(w.rank("input") == w.rank("weight"))) return;
  const ValueId g = w.gradient();
  if (w.may_create_graph) return of_convolution(w);
  if (w.wants("input")) {
    w.give("input",
           w.call("conv" + std::to_string(w.rank("weight") - 2) + "d",
                  {g, w["weight"], w.value({}), for_each_axis(w, "stride"),
                   for_each_axis(w, "padding"), for_each_axis(w, "dilation"), w["groups"]}));
  }
  if (w.wants("weight")) {
    call_convolution_backward(w, w["input"], g, false, c10::List<bool>({false, true, false}));
    w.give("weight", w.result(1));
  }
  if (w.wants("bias")) w.give("bias", channel_totals(w, g));
}

struct Normalised {
  ValueId unit;      // the input, normalised
  ValueId gradient;  // of the input
};

// Normalises `x` again along its last dimensions. `g` is the gradient of the result of that.
Normalised normalise(PassWriter& w, ValueId x, ValueId g, std::int64_t dims, double eps,
                     bool centres) {
  w.require(w.type_of(x).dtype == at::kFloat || w.type_of(x).dtype == at::kDouble);
  Ints last(dims);
  std::iota(last.begin(), last.end(), -dims);
  const auto mean = [&](ValueId y) {
    return w.call("mean.dim", {y, w.value(last), w.value(true)});
  };
  const auto centred = [&](ValueId y) { return centres ? w.call("sub.Tensor", {y, mean(y)}) : y; };
  x = centred(x);
  const ValueId inverse =
      w.call("rsqrt", {w.call("add.Scalar", {mean(w.times(x, x)), w.value(eps)})});
  const ValueId unit = w.times(x, inverse);
  const ValueId along = w.times(unit, mean(w.times(g, unit)));
  return {unit, w.times(w.call("sub.Tensor", {centred(g), along}), inverse)};
}

// Eager saves the input only for its own gradient.
void of_rms_norm(PassWriter& w) {
  w.require(w.type("input").requires_grad);
  const double least = w.type("input").dtype == at::kFloat ? std::numeric_limits<float>::epsilon()
                                                           : std::numeric_limits<double>::epsilon();
  const ValueId g = w.gradient();
  const Normalised found = normalise(w, w["input"], w.has("weight") ? w.times(g, w["weight"]) : g,
                                     std::ssize(w.constant("normalized_shape").toIntVector()),
                                     w.has("eps") ? number_of(w, "eps") : least, false);
  w.give("input", found.gradient);
  if (w.wants("weight")) w.give("weight", w.times(g, found.unit));
}

// Eager saves a copy of an input that is not contiguous, and of an instance norm's weight.
void of_group_norm(PassWriter& w) {
  const Ints sizes = w.sizes_of("input");
  const bool has_groups = w.has("num_groups");
  if (!w.require(
          c10::IntArrayRef(w.type("input").strides).equals(c10::contiguous_strides(sizes)) &&
          (has_groups || (!w.has("weight") && !w.has("running_mean") && !w.has("running_var")))))
    return;
  const Ints groups{sizes[0], has_groups ? w.constant("num_groups").toInt() : sizes[1], -1};
  const ValueId g = w.gradient();
  const ValueId weighed =
      w.has("weight") ? w.times(g, along_channels(w, w["weight"], std::ssize(sizes))) : g;
  const Normalised found = normalise(w, w.reshaped(w["input"], groups), w.reshaped(weighed, groups),
                                     1, number_of(w, "eps"), true);
  w.give("input", w.reshaped(found.gradient, sizes));
  if (w.wants("weight"))
    w.give("weight", channel_totals(w, w.times(g, w.reshaped(found.unit, sizes))));
  if (w.wants("bias")) w.give("bias", channel_totals(w, g));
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
  if (w.may_create_graph) {
    const ValueId none = w.value({});
    w.call("native_batch_norm_backward",
           {w.gradient(), w["input"], w["weight"], w["running_mean"], w["running_var"], none, none,
            w.value(false), w["eps"], mask_of_layer(w)});
    return give_to_layer(w);
  }
  const std::int64_t rank = w.rank("input");
  const ValueId g = w.gradient();
  const ValueId centred =
      w.call("sub.Tensor", {w["input"], along_channels(w, w["running_mean"], rank)});
  const ValueId inverse = w.call("rsqrt", {w.call("add.Scalar", {w["running_var"], w["eps"]})});
  w.give("input",
         w.times(g, along_channels(w, w.has("weight") ? w.times(inverse, w["weight"]) : inverse,
                                   rank)));
  w.give("weight", w.times(channel_totals(w, w.times(g, centred)), inverse));
  w.give("bias", channel_totals(w, g));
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

const DerivativeRow kLayerDerivatives[] = {
    {{"scaled_dot_product_attention"}, of_attention},
    {{"linear"}, of_linear},
    {{"matmul", "mm", "bmm"}, of_matmul},
    {{"addmm", "baddbmm"}, of_addmm},
    {{"conv1d", "conv2d", "conv3d"}, of_convolution},
    {{"native_layer_norm"}, of_native_layer_norm},
    {{"batch_norm"}, of_batch_norm_in_eval},
    {{"native_batch_norm"}, of_batch_norm_in_training},
    {{"avg_pool2d"}, of_unary<by_average_pool>},
    {{"adaptive_avg_pool2d"}, of_unary<by_adaptive_pool>},
    {{"max_pool2d_with_indices"}, of_unary<by_max_pool>},
    {{"nll_loss_forward"}, of_unary<by_class_loss>},
    {{"mse_loss"}, of_squared_error},
    {{"einsum"}, of_einsum},
    {{"conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"},
     of_transposed_convolution},
    {{"rms_norm"}, of_rms_norm},
    {{"group_norm", "instance_norm"}, of_group_norm},
};

}  // namespace

std::span<const DerivativeRow> layer_derivatives() { return kLayerDerivatives; }

}  // namespace slipstream::compile
