#include "ops/inference.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/infer/call.h"

namespace slipstream::ops {
namespace {

void note_keys(Operand& operand, c10::DispatchKeySet keys) {
  operand.kind = Operand::Kind::Tensor;
  operand.is_inference = keys == infer::kInferenceKeys;
  operand.is_ordinary = (operand.is_inference || keys == infer::kNormalKeys) &&
                        infer::is_in(operand.dtype, infer::kAnyDtype);
}

Operand wrapped_number(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case c10::kLong: return Operand::number(*tensor.const_data_ptr<std::int64_t>());
    case c10::kDouble: return Operand::number(*tensor.const_data_ptr<double>());
    case c10::kBool: return Operand::number(*tensor.const_data_ptr<bool>());
    default: return Operand::unknown_number(tensor.scalar_type());
  }
}

Operand constant_tensor(const at::Tensor& tensor) {
  Operand operand;
  if (!tensor.defined()) return operand;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  operand.dtype = tensor.scalar_type();
  note_keys(operand, impl.key_set());
  if (!operand.is_ordinary) return operand;
  if (impl.is_wrapped_number()) return wrapped_number(tensor);
  operand.sizes = impl.sizes();
  operand.strides = impl.strides();
  operand.offset = impl.storage_offset();
  operand.requires_grad = impl.requires_grad();
  operand.lineage = lineage_of(tensor);
  return operand;
}

}  // namespace

Lineage lineage_of(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr) return Lineage::Owner;
  const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  if (view == nullptr || !view->has_bw_view())
    return meta->requires_grad_ && !meta->grad_fn_ ? Lineage::Locked : Lineage::Owner;
  const at::Tensor& base = view->get_backward_view().base_;
  // `x.view(-1).requires_grad_()` is a leaf, but the views that are taken of it refer to `x`.
  if (meta->requires_grad_ || tensor.requires_grad() != base.requires_grad())
    return Lineage::Unknown;
  const bool is_usual = view->get_creation_meta() == torch::autograd::CreationMeta::DEFAULT;
  return is_usual && lineage_of(base) == Lineage::Owner ? Lineage::Writable : Lineage::Locked;
}

Operand Operand::tensor(const TensorType& type, std::int64_t offset, std::int32_t storage,
                        Lineage lineage) {
  Operand operand;
  operand.sizes = type.sizes;
  operand.strides = type.strides;
  operand.dtype = type.dtype;
  operand.requires_grad = type.requires_grad;
  operand.lineage = lineage;
  operand.storage = storage;
  operand.offset = offset;
  note_keys(operand, type.keys);
  return operand;
}

Operand Operand::constant(const c10::IValue& value) {
  if (value.isInt()) return number(value.toInt());
  if (value.isNone()) return {};
  if (value.isBool()) return number(value.toBool());
  if (value.isDouble()) return number(value.toDouble());
  if (value.isTensor()) return constant_tensor(value.toTensor());
  if (value.isComplexDouble()) return unknown_number(c10::kComplexDouble);
  Operand operand;
  operand.kind = Kind::Constant;
  operand.boxed = &value;
  // What is left of the scalars is symbolic, or too large for 63 bits.
  operand.is_ordinary = !value.isScalar() && !value.isUnsigned();
  return operand;
}

Modes Modes::current() {
  using enum c10::DispatchKey;
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  const at::Context& context = at::globalContext();
  const bool inference = c10::InferenceMode::is_enabled();
  const bool bare = local.excluded_.has(ADInplaceOrView);
  const bool grad_enabled = c10::GradMode::is_enabled() && !bare;
  return {.grad_enabled = grad_enabled,
          .inference = inference,
          .bare = bare,
          .intercepted = (grad_enabled && local.excluded_.has(AutogradFunctionality)) ||
                         !c10::default_included_set.isSupersetOf(local.included_ - local.excluded_),
          .onednn = context.userEnabledMkldnn() && at::hasMKLDNN(),
          .flash_attention = context.userEnabledFlashSDP(),
          .math_attention = context.userEnabledMathSDP(),
          .default_dtype = c10::get_default_dtype_as_scalartype()};
}

Verdict infer_types(const Operator& op, std::span<const Operand> operands, const Modes& modes,
                    Results& results) {
  results.clear();
  if (op.row().infer == nullptr || modes.intercepted) return Verdict::Unknown;
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  if (!arguments.empty() && arguments.back().is_out()) return Verdict::Unknown;
  return infer::Call(op, operands, modes, results).run(op.row().infer);
}

}  // namespace slipstream::ops
