#include "ir/compute.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "ops/infer/layout.h"

namespace slipstream::ir {

c10::IValue to_ivalue(Number number) {
  if (number.is_float()) return number.real();
  return number.kind == Number::Kind::Int ? c10::IValue(number.bits) : number.bits != 0;
}

std::optional<Number> to_number(const c10::IValue& value) {
  if (value.isInt()) return Number::of(value.toInt());
  if (value.isDouble()) return Number::of(value.toDouble());
  if (value.isBool()) return Number::of(value.toBool());
  return std::nullopt;
}

c10::Scalar number_in(const at::Tensor& wrapped) {
  switch (wrapped.scalar_type()) {
    case at::kDouble: return *wrapped.const_data_ptr<double>();
    case at::kLong: return *wrapped.const_data_ptr<std::int64_t>();
    default: return wrapped.item();
  }
}

at::Tensor wrap(Number number, c10::ScalarType dtype) {
  at::Tensor tensor = at::detail::empty_cpu({}, dtype);
  if (dtype == at::kLong) {
    *tensor.mutable_data_ptr<std::int64_t>() = number.bits;
  } else if (dtype == at::kDouble) {
    *tensor.mutable_data_ptr<double>() = number.real();
  } else {
    *tensor.mutable_data_ptr<float>() =
        number.is_float() ? static_cast<float>(number.real()) : static_cast<float>(number.bits);
  }
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

std::optional<Number> compute(Compute op, const c10::IValue& a, const c10::IValue& b) {
  switch (op) {
    case Compute::Size: return Number::of(a.toTensor().size(b.toInt()));
    case Compute::Stride: return Number::of(a.toTensor().stride(b.toInt()));
    case Compute::Numel: return Number::of(a.toTensor().numel());
    case Compute::IsContiguous: return Number::of(a.toTensor().is_contiguous(b.toMemoryFormat()));
    case Compute::Same: return Number::of(a.toTensor().is_same(b.toTensor()));
    default: break;
  }
  const std::optional<Number> first = to_number(a);
  const std::optional<Number> second = to_number(b);
  return first && second ? evaluate(op, *first, *second) : std::nullopt;
}

Number measure(Compute op, const TensorType& type, const c10::IValue& which) {
  if (op == Compute::Numel) return Number::of(type.numel());
  if (op == Compute::IsContiguous)
    return Number::of(
        ops::infer::is_contiguous({type.sizes, type.strides}, which.toMemoryFormat()));
  const std::int64_t dim = c10::maybe_wrap_dim(which.toInt(), std::ssize(type.sizes), false);
  return Number::of(op == Compute::Size ? type.sizes[dim] : type.strides[dim]);
}

bool is_dynamic(const Graph& graph) {
  return std::ranges::any_of(graph.values, [](const Value& value) { return value.type.dynamic; });
}

}  // namespace slipstream::ir
