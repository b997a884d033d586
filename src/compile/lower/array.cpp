#include "compile/lower/array.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace slipstream::compile {

using kernels::Format;

namespace {

Array misfit(Array array) {
  array.buffer = kMisfit;
  return array;
}

}  // namespace

std::optional<Format> format_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat: return Format::Float;
    case at::kBFloat16: return Format::BFloat16;
    case at::kHalf: return Format::Half;
    case at::kBool: return Format::Bool;
    case at::kByte: return Format::UInt8;
    case at::kChar: return Format::Int8;
    case at::kShort: return Format::Int16;
    case at::kInt: return Format::Int32;
    case at::kLong: return Format::Int64;
    case at::kDouble: return Format::Double;
    default: return std::nullopt;
  }
}

std::int64_t Array::elements() const { return c10::multiply_integers(sizes); }

Array Array::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
  if (!has_dim(dim) || start < 0 || length < 0 || start + length > sizes[wrap(dim)]) {
    return misfit(*this);
  }
  Array view = *this;
  view.offset += start * strides[wrap(dim)];
  view.sizes[wrap(dim)] = length;
  return view;
}

Array Array::every(std::int64_t dim, std::int64_t start, std::int64_t step) const {
  if (!has_dim(dim) || step < 1) return misfit(*this);
  Array view = narrow(dim, start, (sizes[wrap(dim)] - start + step - 1) / step);
  view.strides[wrap(dim)] *= step;
  return view;
}

Array Array::flipped(std::int64_t dim) const {
  if (!has_dim(dim)) return misfit(*this);
  Array view = *this;
  view.offset += (sizes[wrap(dim)] - 1) * strides[wrap(dim)];
  view.strides[wrap(dim)] *= -1;
  return view;
}

Array Array::unsqueeze(std::int64_t dim) const {
  Array view = *this;
  const std::int64_t position = dim < 0 ? dim + rank() + 1 : dim;
  if (position < 0 || position > rank()) return misfit(*this);
  view.sizes.insert(view.sizes.begin() + position, 1);
  view.strides.insert(view.strides.begin() + position, 0);
  return view;
}

Array Array::squeeze(std::int64_t dim) const {
  if (!has_dim(dim)) return misfit(*this);
  Array view = *this;
  view.sizes.erase(view.sizes.begin() + wrap(dim));
  view.strides.erase(view.strides.begin() + wrap(dim));
  return view;
}

Array Array::split(std::int64_t dim, std::int64_t parts) const {
  if (!has_dim(dim) || parts < 1 || sizes[wrap(dim)] % parts != 0) return misfit(unsqueeze(0));
  dim = wrap(dim);
  Array view = unsqueeze(dim);
  view.sizes[dim] = parts;
  view.sizes[dim + 1] /= parts;
  view.strides[dim] = view.sizes[dim + 1] * strides[dim];
  return view;
}

Array Array::permuted(c10::IntArrayRef dims) const {
  const auto is_ours = [&](std::int64_t dim) { return dim >= 0 && dim < rank(); };
  if (std::ssize(dims) != rank() || !std::ranges::all_of(dims, is_ours)) return misfit(*this);
  Array view = *this;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    view.sizes[i] = sizes[dims[i]];
    view.strides[i] = strides[dims[i]];
  }
  return view;
}

Array Array::transposed() const {
  if (rank() < 2) return misfit(*this);
  Array view = *this;
  std::swap(view.sizes[rank() - 1], view.sizes[rank() - 2]);
  std::swap(view.strides[rank() - 1], view.strides[rank() - 2]);
  return view;
}

Array Array::expand(c10::IntArrayRef to) const {
  Array view = *this;
  view.sizes.assign(to.begin(), to.end());
  view.strides.assign(to.size(), 0);
  for (std::int64_t back = 1; back <= rank(); ++back) {
    const std::int64_t size = sizes[rank() - back];
    if (size == 1) continue;
    if (back > view.rank() || view.sizes[view.rank() - back] != size) return misfit(view);
    view.strides[view.rank() - back] = strides[rank() - back];
  }
  return view;
}

Array Array::reshaped(c10::IntArrayRef to) const {
  Array view = *this;
  view.sizes.assign(to.begin(), to.end());
  view.strides.resize(to.size());
  std::int64_t stride = item_size();
  for (std::size_t dim = to.size(); dim-- > 0;) {
    view.strides[dim] = std::exchange(stride, stride * to[dim]);
  }
  return view.elements() == elements() ? view : misfit(view);
}

Order Array::order() const {
  Order order;
  for (std::int64_t dim = rank(); dim-- > 0;) {
    const auto is_outer = [&](std::int64_t other) {
      return std::abs(strides[other]) > std::abs(strides[dim]);
    };
    order.insert(std::ranges::find_if(order, is_outer), dim);
  }
  return order;
}

Access Array::access() const {
  Access access{buffer, format_of(dtype).value_or(Format::UInt8), offset};
  for (std::int64_t dim = rank(); dim-- > 0;) access.add_outer({sizes[dim], strides[dim]});
  return access;
}

Access Array::access(const Order& order) const {
  Access access{buffer, format_of(dtype).value_or(Format::UInt8), offset};
  for (const std::int64_t dim : order) access.add_outer({sizes[dim], strides[dim]});
  return access;
}

}  // namespace slipstream::compile
