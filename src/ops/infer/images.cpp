// Pools, resampling and padding: operators that change the last dimensions of a batch of images.
#include <algorithm>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// Whether it has channels and that many spatial dimensions, and perhaps a batch.
bool check_image(Call& call, const Strided& x, std::int64_t spatial) {
  call.expect(x.dtype, spatial == 3 ? kWideFloats : kFloats);
  if (x.numel() == 0) call.unknown();
  if (x.rank() != spatial + 1 && x.rank() != spatial + 2) call.raises();
  return !call.failed();
}

// Pools in two dimensions keep their input's format. One in one dimension is one of those on a
// view, or has a kernel of its own, and those in three differ among themselves.
Format pooled_format(Call& call, const Strided& x, std::int64_t spatial) {
  if (spatial == 2) return suggested_format(x);
  const Format format = spatial == 1 ? suggested_format(unsqueezed(x, x.rank() - 1))
                        : x.rank() == 4 && !is_contiguous(x) ? Format::ChannelsLast3d
                                                             : suggested_format(x);
  if (format != Format::Contiguous) call.unknown();
  return Format::Contiguous;
}

enum class Pool : std::uint8_t { Max, Average };

// The kernel's size is at `first`. Stride, padding, a maximum's dilation and `ceil_mode` follow.
Dims pooled_sizes(Call& call, const Strided& x, std::int64_t spatial, Pool pool,
                  std::size_t first) {
  const bool is_max = pool == Pool::Max;
  const Dims kernel = call.integers(first);
  const Dims stride = call.count(first + 1) == 0 ? kernel : call.integers(first + 1);
  const Dims padding = call.integers(first + 2);
  const Dims dilation = is_max ? call.integers(first + 3) : Dims{1};
  const bool rounds_up = call.flag(first + (is_max ? 4 : 3));
  for (const Dims* numbers : {&kernel, &stride, &padding, &dilation}) {
    if (numbers->size() != 1 && std::ssize(*numbers) != spatial) call.unknown();
  }
  if (!is_max && call.integer(first + 5, 1) == 0) call.unknown();
  if (!check_image(call, x, spatial)) return {};
  Dims sizes = dims_of(x.sizes);
  for (std::int64_t dim = 0; dim < spatial && !call.failed(); ++dim) {
    const auto at = [&](const Dims& numbers) { return numbers[numbers.size() == 1 ? 0 : dim]; };
    std::int64_t& size = sizes.end()[dim - spatial];
    const std::int64_t step = at(stride);
    if (at(kernel) <= 0 || step <= 0 || at(dilation) <= 0 || at(padding) < 0 ||
        at(padding) > at(kernel) / 2) {
      call.raises();
      break;
    }
    const std::int64_t room = size + 2 * at(padding) - at(dilation) * (at(kernel) - 1) - 1;
    if (room < 0 || (spatial == 3 && !is_max && size < at(kernel))) call.unknown();
    std::int64_t steps = (room + (rounds_up ? step - 1 : 0)) / step;
    // The last window must begin inside the image or its left padding.
    if (rounds_up && steps * step >= size + at(padding)) --steps;
    size = steps + 1;
  }
  return sizes;
}

void give_images(Call& call, Ints sizes, Format format, bool with_indices) {
  if (call.failed()) return;
  call.fresh(call[0].dtype, sizes, format);
  if (with_indices) call.fresh(c10::kLong, sizes, format);
}

void give_pooled(Call& call, std::int64_t spatial, Pool pool, bool with_indices = false) {
  const Dims sizes = pooled_sizes(call, call[0], spatial, pool, 1);
  if (!call.failed()) give_images(call, sizes, pooled_format(call, call[0], spatial), with_indices);
}

void give_pool_gradient(Call& call, Pool pool) {
  const Operand& input = call[1];
  const Dims sizes = pooled_sizes(call, input, 2, pool, 2);
  if (call[0].dtype != input.dtype || !same_dims(call[0].sizes, sizes) ||
      (pool == Pool::Max && (call[7].dtype != c10::kLong || !same_dims(call[7].sizes, sizes))))
    return call.unknown();
  call.fresh(input.dtype, input.sizes, suggested_format(input));
}

// The input's sizes, with the last ones replaced.
Dims with_spatial_sizes(Call& call, Ints spatial_sizes, std::int64_t spatial) {
  // A pool to one element is a mean, which takes other ranks too.
  if (std::ssize(spatial_sizes) != spatial || call[0].rank() <= spatial ||
      call[0].rank() > spatial + 2 ||
      std::ranges::any_of(spatial_sizes, [](std::int64_t size) { return size <= 0; }))
    call.unknown();
  if (!check_image(call, call[0], spatial)) return {};
  Dims sizes = dims_of(call[0].sizes);
  std::ranges::copy(spatial_sizes, sizes.end() - spatial);
  return sizes;
}

void give_adaptive(Call& call, std::int64_t spatial, bool with_indices) {
  const Dims sizes = with_spatial_sizes(call, call.integers(1), spatial);
  if (!call.failed()) give_images(call, sizes, pooled_format(call, call[0], spatial), with_indices);
}

// The sizes are given, or else a factor for each.
void give_resampled(Call& call, std::int64_t spatial) {
  const Operand& input = call[0];
  const std::size_t factors = call.size() - 1;
  if (input.rank() != spatial + 2) return call.raises();
  Dims wanted = call.integers(1);
  if (call.overload() == "vec") {
    if (call.has(1) == call.has(factors)) return call.raises();
    if (call.has(factors) && static_cast<std::int64_t>(call.count(factors)) != spatial)
      return call.raises();
    for (std::size_t dim = 0; dim < call.count(factors); ++dim) {
      const double size =
          call.real(call.item(factors, dim)) * static_cast<double>(input.sizes[dim + 2]);
      if (!(size >= 1 && size < 0x1p31)) return call.unknown();
      wanted.push_back(static_cast<std::int64_t>(size));
    }
  }
  give_images(call, with_spatial_sizes(call, wanted, spatial), suggested_format(input), false);
}

// The amounts come in pairs, for the last dimension first.
Dims padded_sizes(Call& call, const Dims& amounts) {
  Dims sizes = dims_of(call[0].sizes);
  if (amounts.size() % 2 != 0 || amounts.size() > 2 * sizes.size()) {
    call.raises();
    return sizes;
  }
  for (std::size_t pair = 0; pair < amounts.size() / 2; ++pair) {
    std::int64_t& size = sizes[sizes.size() - 1 - pair];
    const std::int64_t before = amounts[2 * pair];
    const std::int64_t after = amounts[2 * pair + 1];
    if (size + std::min<std::int64_t>(before, 0) + std::min<std::int64_t>(after, 0) <= 0)
      call.unknown();
    size += before + after;
  }
  return sizes;
}

void give_constant_pad(Call& call, std::size_t value) {
  const Operand& self = call[0];
  call.converts(value, self.dtype);
  const Dims amounts = call.integers(1);
  const Dims sizes = padded_sizes(call, amounts);
  if (call.failed()) return;
  if (std::ranges::all_of(amounts, [](std::int64_t amount) { return amount <= 0; }))
    return void(call.fresh_like({sizes, self.strides}, self.dtype));
  call.fresh(self.dtype, sizes, suggested_format(self));
}

}  // namespace

void max_pool1d(Call& call) { give_pooled(call, 1, Pool::Max); }
void max_pool2d(Call& call) { give_pooled(call, 2, Pool::Max); }
void max_pool3d(Call& call) { give_pooled(call, 3, Pool::Max); }
void max_pool2d_with_indices(Call& call) { give_pooled(call, 2, Pool::Max, true); }
void max_pool2d_backward(Call& call) { give_pool_gradient(call, Pool::Max); }
void avg_pool1d(Call& call) { give_pooled(call, 1, Pool::Average); }
void avg_pool2d(Call& call) { give_pooled(call, 2, Pool::Average); }
void avg_pool3d(Call& call) { give_pooled(call, 3, Pool::Average); }
void avg_pool2d_backward(Call& call) { give_pool_gradient(call, Pool::Average); }
void adaptive_max_pool1d(Call& call) { give_adaptive(call, 1, true); }
void adaptive_max_pool2d(Call& call) { give_adaptive(call, 2, true); }
void adaptive_max_pool3d(Call& call) { give_adaptive(call, 3, true); }
void adaptive_avg_pool2d(Call& call) { give_adaptive(call, 2, false); }
void adaptive_avg_pool3d(Call& call) { give_adaptive(call, 3, false); }

void adaptive_avg_pool1d(Call& call) {
  // A pool to one element is a mean, which is contiguous in either format.
  if (!same_dims(call.integers(1), {1})) return give_adaptive(call, 1, false);
  const Dims sizes = with_spatial_sizes(call, {1}, 1);
  if (call.failed()) return;
  TensorType& type = call.fresh(call[0].dtype, sizes).type;
  if (suggested_format(unsqueezed(call[0], call[0].rank() - 1)) == Format::ChannelsLast)
    type.strides.back() = sizes[1];
}

void adaptive_avg_pool2d_backward(Call& call) {
  const Operand& gradient = call[0];
  const Operand& input = call[1];
  if (!check_image(call, input, 2)) return;
  if (gradient.dtype != input.dtype || gradient.rank() != input.rank() || gradient.numel() == 0 ||
      !same_dims(gradient.sizes.slice(0, input.rank() - 2), input.sizes.slice(0, input.rank() - 2)))
    return call.unknown();
  call.fresh(input.dtype, input.sizes, suggested_format(input));
}

void upsample1d(Call& call) { give_resampled(call, 1); }
void upsample2d(Call& call) { give_resampled(call, 2); }
void upsample3d(Call& call) { give_resampled(call, 3); }

void constant_pad(Call& call) { give_constant_pad(call, 2); }

void pad(Call& call) {
  const Operand& self = call[0];
  const std::string_view mode = call.text(2);
  if (mode == "constant") return give_constant_pad(call, 3);
  if (mode != "reflect" && mode != "replicate" && mode != "circular") return call.raises();
  const Dims amounts = call.integers(1);
  const auto spatial = std::ssize(amounts) / 2;
  if (call.has(3) || spatial < 1 || spatial > 3) return call.unknown();
  if (!check_image(call, self, spatial)) return;
  const Dims sizes = padded_sizes(call, amounts);
  if (call.failed()) return;
  for (std::int64_t index = 0; index < std::ssize(amounts); ++index) {
    const std::int64_t size = self.sizes.end()[-1 - index / 2];
    if (amounts[index] < 0) return call.unknown();
    if (mode == "reflect" ? amounts[index] >= size : mode == "circular" && amounts[index] > size)
      return call.raises();
  }
  if (mode != "circular" && suggested_format(self) != Format::Contiguous) return call.unknown();
  call.fresh(self.dtype, sizes);
}

}  // namespace slipstream::ops::infer
