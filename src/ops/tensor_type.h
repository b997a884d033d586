// What is known of a tensor without its data.
#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/DimVector.h>

#include <cstdint>

namespace at {
class Tensor;
}

namespace slipstream::ops {

// All that a trace assumes of a strided tensor. Its storage offset and its data may vary.
struct TensorType {
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::Device device = c10::kCPU;
  c10::DispatchKeySet keys;  // also tells inference, conjugate and negative tensors apart
  bool requires_grad = false;
  c10::DimVector sizes;
  c10::DimVector strides;
  bool dynamic = false;  // any sizes and strides of this rank will do; these are only an example

  static TensorType of(const at::Tensor& tensor);
  [[nodiscard]] bool matches(const at::Tensor& tensor) const;
  // Whether a tensor of that type, with just its sizes, would match.
  [[nodiscard]] bool admits(const TensorType& other) const;
  // As `matches`, whatever it says of `requires_grad`.
  [[nodiscard]] bool fits(const c10::TensorImpl& impl) const {
    // The keys come first: they rule out the layouts that have no sizes or strides to read.
    if (impl.key_set() != keys || impl.dtype() != dtype || impl.device() != device) return false;
    const c10::IntArrayRef actual_sizes = impl.sizes();
    if (actual_sizes.size() != sizes.size()) return false;
    const c10::IntArrayRef actual_strides = impl.strides();
    for (std::size_t dim = 0; !dynamic && dim < sizes.size(); ++dim) {
      if (actual_sizes[dim] != sizes[dim] || actual_strides[dim] != strides[dim]) return false;
    }
    return true;
  }

  [[nodiscard]] std::int64_t numel() const;
  // From the first element to the end of the last.
  [[nodiscard]] std::int64_t span_in_bytes() const;
  // Whether it is ordinary CPU memory of known sizes, whose bytes mean what its dtype says.
  [[nodiscard]] bool is_plain() const;

  bool operator==(const TensorType&) const = default;
};

}  // namespace slipstream::ops
