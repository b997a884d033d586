// The sizes and strides that PyTorch gives to new tensors. The stride of a dimension of size 1, and
// those of an empty tensor, are part of the answer: later operators choose their layouts by them.
#pragma once

#include <c10/core/MemoryFormat.h>
#include <c10/util/DimVector.h>

#include <cstdint>
#include <optional>
#include <span>

#include "ops/infer/dtypes.h"

namespace slipstream::ops::infer {

using Dims = c10::DimVector;
using Ints = c10::IntArrayRef;
using Format = c10::MemoryFormat;

Dims dims_of(Ints values);

// A tensor that a composite operator makes on the way.
struct Temporary {
  Dims sizes;
  Dims strides;
  Dtype dtype = Dtype::Undefined;

  static Temporary of(const Strided& x) { return {dims_of(x.sizes), dims_of(x.strides), x.dtype}; }
  operator Strided() const { return {sizes, strides, dtype}; }
};

// A loop is quicker than the call of `memcpy` or `memcmp` that these would otherwise be.
inline void set_dims(Dims& dims, Ints values) {
  dims.resize_for_overwrite(values.size());
  for (std::size_t dim = 0; dim < values.size(); ++dim) {
    dims[dim] = values[dim];
    asm("");  // keeps the compiler from making that call after all
  }
}

inline bool same_dims(Ints a, Ints b) {
  if (a.size() != b.size()) return false;
  for (std::size_t dim = 0; dim < a.size(); ++dim) {
    if (a[dim] != b[dim]) return false;
  }
  return true;
}

inline bool same_but_for(std::int64_t exception, Ints a, Ints b) {
  if (a.size() != b.size()) return false;
  for (std::int64_t dim = 0; dim < std::ssize(a); ++dim) {
    if (dim != exception && a[dim] != b[dim]) return false;
  }
  return true;
}

inline std::int64_t product_of(Ints sizes) { return Strided{sizes}.numel(); }

// Whether a tensor of that rank can have the format.
bool has_rank_for(Format format, std::size_t rank);
void set_strides(Dims& strides, Ints sizes, Format format = Format::Contiguous);
Temporary laid_out(Dtype dtype, Ints sizes, Format format = Format::Contiguous);

bool is_contiguous(const Strided& x, Format format = Format::Contiguous);
// Whether its elements fill a stretch of memory, in some order, once each.
bool is_dense(const Strided& x);
// Whether a stride of zero makes elements share memory.
bool is_expanded(const Strided& x);
// From the first element to just past the last, in elements.
std::int64_t extent_of(const Strided& x);
// As `Tensor::suggest_memory_format`.
Format suggested_format(const Strided& x);

// The strides of `empty_like(x)`.
void set_preserved_strides(Dims& strides, const Strided& x);
Temporary copied(const Strided& x, Dtype dtype);
// As `x.to(dtype)` and `x.contiguous(format)`, which may be `x` itself.
Temporary converted(const Strided& x, Dtype dtype);
Temporary made_contiguous(const Strided& x, Format format = Format::Contiguous);

Temporary unsqueezed(const Strided& x, std::int64_t dim);
// As `x.view(sizes)`, if its strides allow that, and as `x.reshape(sizes)`. No size is -1.
std::optional<Dims> view_strides(const Strided& x, const Dims& sizes);
Temporary reshaped(const Strided& x, const Dims& sizes);

struct Span {
  std::int64_t start;
  std::int64_t length;
};
// What `[start:end:step]` takes of a dimension. The step is positive.
Span sliced(std::int64_t size, std::int64_t start, std::int64_t end, std::int64_t step);

// Widens `sizes` so that `other` broadcasts to them too. False if the two do not fit.
bool broadcast_with(Dims& sizes, Ints other);
bool broadcasts_to(Ints sizes, Ints target);
// The strides of `x.expand(sizes)`, where `x` broadcasts to them.
void set_expanded_strides(Dims& strides, const Strided& x, Ints sizes);

// The strides that TensorIterator gives a result, where `sizes` are those of the broadcast inputs.
void set_iterated_strides(Dims& strides, Ints sizes, std::span<const Strided> inputs);
// That result, for inputs which are known to broadcast.
Temporary iterated(Dtype dtype, std::initializer_list<Strided> inputs);

}  // namespace slipstream::ops::infer
