#include "compile/lower/short_floats.h"

#include <ATen/cpu/Utils.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

struct Treatment {
  ShortFloats way;
  std::initializer_list<std::string_view> rows;
};

// An operator that rounds on its way, as most composites do, must not be here.
// clang-format off
const Treatment kTreatments[] = {
    {ShortFloats::Moved,
     {"zero", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones",
      "full", "full_like", "new_full", "fill", "dropout", "feature_dropout",
      "clone", "contiguous", "to", "_to_copy", "type_as", "copy", "reshape", "reshape_as", "flatten",
      "ravel", "repeat", "tile", "repeat_interleave", "cat", "concat", "concatenate", "stack",
      "flip", "roll", "triu", "tril", "embedding", "index_select", "index", "gather", "index_copy"}},
    {ShortFloats::RoundedNumbers,
     {"add", "sub", "rsub", "pow", "maximum", "minimum", "where", "masked_fill",
      "clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "lt", "le", "gt", "ge", "eq", "ne"}},
    {ShortFloats::ExactNumbers,
     {"mul", "div", "abs", "neg", "square", "sqrt", "rsqrt", "reciprocal", "sign",
      "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite",
      "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tanh", "sigmoid",
      "relu", "relu6", "leaky_relu", "silu", "gelu", "hardsigmoid", "hardswish",
      "sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin",
      "softmax", "_softmax", "log_softmax", "_log_softmax", "rms_norm",
      "linear", "matmul", "mm", "bmm", "mv", "addmm", "_weight_int8pack_mm",
      "scaled_dot_product_attention", "conv1d", "conv2d", "conv3d", "convolution",
      "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d"}},
    {ShortFloats::FloatParameters, {"layer_norm", "batch_norm", "group_norm"}},
};
// clang-format on

ShortFloats short_floats_in(const ops::Row& row) {
  static const auto ways = [] {
    std::unordered_map<const ops::Row*, ShortFloats> found;
    for (const Treatment& treatment : kTreatments) {
      for (const std::string_view name : treatment.rows) {
        TORCH_INTERNAL_ASSERT(ops::row_named(name), "the table of operators has no row ", name);
        found.emplace(ops::row_named(name), treatment.way);
      }
    }
    return found;
  }();
  const auto found = ways.find(&row);
  return found == ways.end() ? ShortFloats::Refused : found->second;
}

}  // namespace

bool has_native_products(c10::ScalarType dtype) {
  static const auto features = at::cpu::get_cpu_capabilities();
  const auto has = [](const char* name) {
    return features.contains(name) && features.at(name).toBool();
  };
  static const bool of_brain = has("avx512_bf16") || has("amx_bf16") || has("bf16");
  static const bool of_half = has("avx512_fp16") || has("amx_fp16") || has("fp16_arith");
  static const bool of_bytes = has("avx512_vnni") || has("amx_int8") || has("i8mm");
  if (dtype == c10::kChar) return of_bytes;
  return dtype == c10::kHalf ? of_half : of_brain;
}

void Builder::apply(void (*rule)(Builder& builder)) {
  std::optional<c10::ScalarType> found;
  bool is_mixed = false;
  const auto look_at = [&](c10::ScalarType dtype) {
    if (is_short_float(dtype)) is_mixed |= std::exchange(found, dtype).value_or(dtype) != dtype;
  };
  for (const Array& each : results_) look_at(each.dtype);
  node_.for_each_read(schedule_.graph, [&](ir::ValueId id) {
    if (is_tensor(schedule_.graph[id])) look_at(schedule_.graph[id].type.dtype);
  });
  if (!found) return rule(*this);

  short_floats_ = short_floats_in(node_.op->row());
  if (short_floats_ == ShortFloats::Moved) return rule(*this);
  // Eager keeps a number exact only as the second operand.
  if (!require(short_floats_ != ShortFloats::Refused && !is_mixed && number("alpha", 1) == 1 &&
               (short_floats_ == ShortFloats::RoundedNumbers ||
                (!input(0).is_number() && !input(0).is_variable)) &&
               !has("rounding_mode") && (node_.writes.empty() || node_.is(ops::InPlace))))
    return;
  widened_from_ = found;
  const c10::SmallVector<Array, 1> narrow = results_;
  for (Array& each : results_) {
    if (is_short_float(each.dtype)) each = temporary(each.sizes, each.order(), at::kFloat);
  }
  rule(*this);
  for (std::size_t i = 0; i < narrow.size(); ++i) {
    const auto writes_it = [&](const Kernel& kernel) {
      return kernel.operands.back().buffer == results_[i].buffer;
    };
    if (is_short_float(narrow[i].dtype) &&
        std::ranges::any_of(std::span(schedule_.kernels).subspan(first_kernel_), writes_it))
      copy(results_[i], narrow[i]);
  }
}

// A copy that fusion drops again, unless a kernel needs the floats in memory.
Array Builder::widened(const Array& given) {
  const bool rounds = short_floats_ == ShortFloats::RoundedNumbers;
  if (given.is_number()) return rounds ? Array(rounded_to(*widened_from_, given.number)) : given;
  if (given.is_variable) return rounds ? map(rounding_to(*widened_from_), {given}) : given;
  if (given.dtype != widened_from_) {
    // Any other tensor would be rounded first, unless it has a say in the result's type.
    require(given.item_size() == 1 || short_floats_ == ShortFloats::FloatParameters ||
            (given.rank() > 0 && given.dtype == schedule_.graph[node_.outputs[0]].type.dtype));
    return given;
  }
  Array distinct = given;
  for (std::int64_t dim = 0; dim < given.rank(); ++dim) {
    if (given.strides[dim] == 0) distinct.sizes[dim] = 1;
  }
  return arranged(distinct, distinct.order(), at::kFloat).expand(given.sizes);
}

}  // namespace slipstream::compile
