#include "ops/infer/layout.h"

#include <ATen/TensorUtils.h>

#include <algorithm>
#include <utility>

namespace slipstream::ops::infer {
namespace {

// The dimension that comes at a given place in a format, counted from the innermost.
std::size_t dim_at(std::size_t place, std::size_t rank, Format format) {
  if (format == Format::Contiguous) return rank - 1 - place;
  if (place == 0) return 1;
  return place == rank - 1 ? 0 : rank - place;
}

// Positive if the inputs want `inner` to lie outside `outer`, negative if they want it to stay, and
// zero if none cares. An earlier input has its way, and none cares where it is broadcast.
int preference(Ints sizes, std::span<const Strided> inputs, std::int64_t inner,
               std::int64_t outer) {
  for (const Strided& input : inputs) {
    const auto stride_at = [&](std::int64_t dim) -> std::int64_t {
      const std::int64_t own = dim - (std::ssize(sizes) - input.rank());
      return own < 0 || input.sizes[own] != sizes[dim] ? 0 : input.strides[own];
    };
    const std::int64_t a = stride_at(inner);
    const std::int64_t b = stride_at(outer);
    if (a == 0 || b == 0) continue;
    if (a != b) return a > b ? 1 : -1;
    if (sizes[inner] > sizes[outer]) return 1;
  }
  return 0;
}

// Fills `order` with the dimensions, innermost first, and tells whether any has moved. Preferences
// are not transitive, so no other way of sorting gives PyTorch's order.
bool order_by_stride(Dims& order, Ints sizes, std::span<const Strided> inputs) {
  const std::int64_t rank = std::ssize(sizes);
  order.resize_for_overwrite(rank);
  bool moved = false;
  for (std::int64_t next = 0; next < rank; ++next) {
    order[next] = rank - 1 - next;
    std::int64_t place = next;
    for (std::int64_t earlier = next - 1; earlier >= 0; --earlier) {
      const int wish = preference(sizes, inputs, order[earlier], order[place]);
      if (wish < 0) break;
      if (wish == 0) continue;
      std::swap(order[earlier], order[place]);
      place = earlier;
      moved = true;
    }
  }
  return moved;
}

// Inputs of one shape and one dense layout pass that layout on.
bool set_shared_strides(Dims& strides, Ints sizes, std::span<const Strided> inputs) {
  const auto all = [&](auto holds) { return std::ranges::all_of(inputs, holds); };
  if (!all([&](const Strided& x) { return same_dims(x.sizes, sizes); })) return false;
  for (const Format format : {Format::Contiguous, Format::ChannelsLast}) {
    if (!all([&](const Strided& x) { return is_contiguous(x, format); })) continue;
    set_strides(strides, sizes, format);
    return true;
  }
  if (!all([&](const Strided& x) { return same_dims(x.strides, inputs[0].strides); })) return false;
  if (!is_dense(inputs[0])) return false;
  set_dims(strides, inputs[0].strides);
  return true;
}

}  // namespace

Dims dims_of(Ints values) {
  Dims dims;
  set_dims(dims, values);
  return dims;
}

bool has_rank_for(Format format, std::size_t rank) {
  return format == Format::Contiguous || (format == Format::ChannelsLast && rank == 4) ||
         (format == Format::ChannelsLast3d && rank == 5);
}

void set_strides(Dims& strides, Ints sizes, Format format) {
  const std::size_t rank = sizes.size();
  strides.resize_for_overwrite(rank);
  const std::int64_t least = format == Format::Contiguous ? 1 : 0;
  std::uint64_t stride = 1;  // sizes that overflow it are refused later
  for (std::size_t place = 0; place < rank; ++place) {
    const std::size_t dim = dim_at(place, rank, format);
    strides[dim] = static_cast<std::int64_t>(stride);
    stride *= std::max(sizes[dim], least);
  }
}

Temporary laid_out(Dtype dtype, Ints sizes, Format format) {
  Temporary result;
  result.dtype = dtype;
  set_dims(result.sizes, sizes);
  set_strides(result.strides, sizes, format);
  return result;
}

bool is_contiguous(const Strided& x, Format format) {
  const std::size_t rank = x.sizes.size();
  if (!has_rank_for(format, rank)) return false;
  std::int64_t expected = 1;
  for (std::size_t place = 0; place < rank; ++place) {
    const std::size_t dim = dim_at(place, rank, format);
    if (x.sizes[dim] != 1 && x.strides[dim] != expected)
      return format == Format::Contiguous && x.numel() == 0;
    expected *= x.sizes[dim];
  }
  return true;
}

bool is_dense(const Strided& x) {
  if (is_contiguous(x)) return true;
  const std::int64_t numel = x.numel();
  for (std::int64_t filled = 1; filled < numel;) {
    std::int64_t dim = 0;
    while (dim < x.rank() && (x.sizes[dim] == 1 || x.strides[dim] != filled)) ++dim;
    if (dim == x.rank()) return false;
    filled *= x.sizes[dim];
  }
  return true;
}

bool is_expanded(const Strided& x) {
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (x.strides[dim] == 0 && x.sizes[dim] > 1) return x.numel() != 0;
  }
  return false;
}

std::int64_t extent_of(const Strided& x) {
  std::int64_t extent = 1;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (x.sizes[dim] == 0) return 0;
    extent += (x.sizes[dim] - 1) * x.strides[dim];
  }
  return extent;
}

Format suggested_format(const Strided& x) {
  if (x.rank() == 4 && c10::is_channels_last_strides_2d(x.sizes, x.strides))
    return Format::ChannelsLast;
  if (x.rank() == 5 && c10::is_channels_last_strides_3d(x.sizes, x.strides))
    return Format::ChannelsLast3d;
  return Format::Contiguous;
}

void set_preserved_strides(Dims& strides, const Strided& x) {
  if (is_dense(x)) return set_dims(strides, x.strides);
  Dims order;
  order_by_stride(order, x.sizes, {&x, 1});
  strides.resize_for_overwrite(order.size());
  std::int64_t stride = 1;
  for (const std::int64_t dim : order) strides[dim] = std::exchange(stride, stride * x.sizes[dim]);
}

Temporary copied(const Strided& x, Dtype dtype) {
  Temporary result{.sizes = dims_of(x.sizes), .dtype = dtype};
  set_preserved_strides(result.strides, x);
  return result;
}

Temporary converted(const Strided& x, Dtype dtype) {
  return dtype == x.dtype ? Temporary::of(x) : copied(x, dtype);
}

Temporary made_contiguous(const Strided& x, Format format) {
  return is_contiguous(x, format) ? Temporary::of(x) : laid_out(x.dtype, x.sizes, format);
}

Temporary unsqueezed(const Strided& x, std::int64_t dim) {
  Temporary result = Temporary::of(x);
  result.sizes.insert(result.sizes.begin() + dim, 1);
  result.strides.insert(result.strides.begin() + dim,
                        dim == x.rank() ? 1 : x.sizes[dim] * x.strides[dim]);
  return result;
}

std::optional<Dims> view_strides(const Strided& x, const Dims& sizes) {
  return at::detail::computeStride(x.sizes, x.strides, sizes);
}

Temporary reshaped(const Strided& x, const Dims& sizes) {
  std::optional<Dims> strides = view_strides(x, sizes);
  return strides ? Temporary{sizes, std::move(*strides), x.dtype} : laid_out(x.dtype, sizes);
}

Span sliced(std::int64_t size, std::int64_t start, std::int64_t end, std::int64_t step) {
  start = std::clamp<std::int64_t>(start < 0 ? start + size : start, 0, size);
  end = std::clamp(end < 0 ? end + size : end, start, size);
  return {start, step == 1 || end == start ? end - start : (end - start - 1) / step + 1};
}

bool broadcast_with(Dims& sizes, Ints other) {
  if (sizes.empty()) {
    set_dims(sizes, other);
    return true;
  }
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  std::int64_t* size = sizes.end() - other.size();
  for (const std::int64_t theirs : other) {
    if (*size == 1) *size = theirs;
    if (*size++ != theirs && theirs != 1) return false;
  }
  return true;
}

bool broadcasts_to(Ints sizes, Ints target) {
  if (sizes.size() > target.size()) return false;
  const std::int64_t* wanted = target.end() - sizes.size();
  return std::ranges::all_of(sizes,
                             [&](std::int64_t size) { return size == *wanted++ || size == 1; });
}

void set_expanded_strides(Dims& strides, const Strided& x, Ints sizes) {
  const std::int64_t rank = std::ssize(sizes);
  strides.resize_for_overwrite(rank);
  for (std::int64_t dim = rank - 1, own = x.rank() - 1; dim >= 0; --dim, --own) {
    if (own >= 0) {
      strides[dim] = x.sizes[own] == sizes[dim] ? x.strides[own] : 0;
    } else {
      strides[dim] = sizes[dim] == 1 && x.rank() > 0 ? sizes[dim + 1] * strides[dim + 1] : 0;
    }
  }
}

void set_iterated_strides(Dims& strides, Ints sizes, std::span<const Strided> inputs) {
  if (set_shared_strides(strides, sizes, inputs)) return;
  Dims order;
  if (!order_by_stride(order, sizes, inputs)) return set_strides(strides, sizes);
  strides.resize_for_overwrite(order.size());
  std::int64_t stride = 1;
  for (const std::int64_t dim : order) strides[dim] = std::exchange(stride, stride * sizes[dim]);
}

Temporary iterated(Dtype dtype, std::initializer_list<Strided> inputs) {
  Temporary result;
  result.dtype = dtype;
  for (const Strided& input : inputs) broadcast_with(result.sizes, input.sizes);
  set_iterated_strides(result.strides, result.sizes, inputs);
  return result;
}

}  // namespace slipstream::ops::infer
