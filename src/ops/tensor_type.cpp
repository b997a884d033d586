#include "ops/tensor_type.h"

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

namespace slipstream::ops {

TensorType TensorType::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .device = tensor.device(),
          .keys = tensor.key_set(),
          .requires_grad = tensor.requires_grad(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides())};
}

bool TensorType::matches(const at::Tensor& tensor) const {
  return fits(*tensor.unsafeGetTensorImpl()) && tensor.requires_grad() == requires_grad;
}

bool TensorType::admits(const TensorType& other) const {
  return dtype == other.dtype && device == other.device && keys == other.keys &&
         requires_grad == other.requires_grad && sizes.size() == other.sizes.size() &&
         (dynamic || (sizes == other.sizes && strides == other.strides));
}

std::int64_t TensorType::numel() const { return c10::multiply_integers(sizes); }

std::int64_t TensorType::span_in_bytes() const {
  std::int64_t span = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    span += (sizes[dim] - 1) * strides[dim];
  }
  return span * static_cast<std::int64_t>(c10::elementSize(dtype));
}

bool TensorType::is_plain() const {
  constexpr c10::DispatchKeySet kOrdinary{c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                          c10::DispatchKey::ADInplaceOrView,
                                          c10::DispatchKey::AutocastCPU};
  return !dynamic && device.is_cpu() && keys.has(c10::DispatchKey::CPU) &&
         kOrdinary.isSupersetOf(keys);
}

}  // namespace slipstream::ops
