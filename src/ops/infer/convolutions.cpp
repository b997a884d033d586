// Convolutions. Which library runs one depends on the processor, the sizes and the threads, so a
// layout is known only where they all give the same.
#include <algorithm>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// Each list has one number for all spatial dimensions, or one for each.
struct Convolution {
  Dims stride;
  Dims padding;
  Dims dilation;
  Dims output_padding{0};
  std::int64_t groups = 1;
  bool transposed = false;
  bool keeps_size = false;  // the padding is "same"
};

std::int64_t number_for(const Dims& numbers, std::int64_t dim) {
  return numbers[numbers.size() == 1 ? 0 : dim];
}

bool is_well_formed(const Convolution& how, const Strided& input, const Strided& weight) {
  const auto are_from = [&](const Dims& numbers, std::int64_t least) {
    return (numbers.size() == 1 || std::ssize(numbers) == weight.rank() - 2) &&
           std::ranges::all_of(numbers, [&](std::int64_t number) { return number >= least; });
  };
  return weight.rank() >= 3 && weight.rank() <= 5 && is_in(input.dtype, kFloats) &&
         weight.dtype == input.dtype && input.numel() != 0 && weight.numel() != 0 &&
         how.groups > 0 && how.groups <= INT32_MAX && are_from(how.stride, 1) &&
         are_from(how.padding, 0) && are_from(how.dilation, 1) && are_from(how.output_padding, 0);
}

Dims convolved_sizes(Call& call, const Convolution& how, const Strided& input,
                     const Strided& weight) {
  if (!is_well_formed(how, input, weight)) call.unknown();
  if (call.failed()) return {};
  if (input.rank() != weight.rank() || weight.sizes[0] % how.groups != 0 ||
      input.sizes[1] != (how.transposed ? weight.sizes[0] : weight.sizes[1] * how.groups)) {
    call.raises();
    return {};
  }
  Dims sizes = dims_of(input.sizes);
  sizes[1] = how.transposed ? weight.sizes[1] * how.groups : weight.sizes[0];
  for (std::int64_t dim = 0; dim < input.rank() - 2; ++dim) {
    const std::int64_t stride = number_for(how.stride, dim);
    const std::int64_t extra = number_for(how.output_padding, dim);
    const std::int64_t padding = 2 * number_for(how.padding, dim);
    const std::int64_t reach = number_for(how.dilation, dim) * (weight.sizes[dim + 2] - 1) + 1;
    std::int64_t& size = sizes[dim + 2];
    if (how.keeps_size) {
      if (stride != 1) call.raises();
    } else if (how.transposed) {
      size = (size - 1) * stride - padding + reach + extra;
      if (size <= 0 || extra >= std::max(stride, number_for(how.dilation, dim))) call.unknown();
    } else {
      if (extra != 0) call.unknown();
      if (size + padding < reach) call.raises();
      size = (size + padding - reach) / stride + 1;
    }
  }
  return sizes;
}

Format convolution_format(Call& call, const Convolution& how, const Strided& input,
                          const Strided& weight) {
  if (weight.rank() == 3) {
    // It runs in two dimensions, on a contiguous input.
    if (suggested_format(unsqueezed(weight, 2)) != Format::Contiguous ||
        suggested_format(unsqueezed(made_contiguous(input), 2)) != Format::Contiguous)
      call.unknown();
    return Format::Contiguous;
  }
  if (suggested_format(input) == Format::Contiguous &&
      suggested_format(weight) == Format::Contiguous)
    return Format::Contiguous;
  // NNPACK, which stands in for oneDNN, ignores the format. So do the kernels for three
  // dimensions. Without oneDNN, groups are convolved apart and joined by `cat`.
  const bool has_onednn = call.modes().onednn && input.dtype == c10::kFloat;
  if (weight.rank() == 5 || (input.dtype == c10::kFloat && !has_onednn) ||
      (how.groups > 1 && (!has_onednn || weight.sizes[2] * weight.sizes[3] == 1)))
    call.unknown();
  return Format::ChannelsLast;
}

// If the two formats order the elements alike, the libraries disagree on the strides.
void give_formatted(Call& call, Dtype dtype, Ints sizes, Format format) {
  if (call.failed()) return;
  if (format != Format::Contiguous && (sizes[1] == 1 || product_of(sizes.slice(2)) == 1))
    return call.unknown();
  call.fresh(dtype, sizes, format);
}

void give_convolved(Call& call, const Convolution& how, const Strided& input, bool is_batched) {
  const Operand& bias = call[2];
  const Dims sizes = convolved_sizes(call, how, input, call[1]);
  if (call.failed()) return;
  if (!bias.is_none() && bias.dtype != input.dtype) return call.unknown();
  if (!bias.is_none() && !same_dims(bias.sizes, {sizes[1]})) return call.raises();
  const Format format = convolution_format(call, how, input, call[1]);
  if (format != Format::Contiguous && (!is_batched || how.keeps_size)) return call.unknown();
  give_formatted(call, input.dtype, Ints(sizes).slice(is_batched ? 0 : 1), format);
}

// These take an input without a batch too.
void give_layer(Call& call, const Convolution& how, std::int64_t spatial) {
  const Operand& input = call[0];
  if (call[1].rank() != spatial + 2) return call.unknown();
  if (input.rank() == spatial + 1) return give_convolved(call, how, unsqueezed(input, 0), false);
  give_convolved(call, how, input, true);
}

void give_plain_layer(Call& call, std::int64_t spatial) {
  Convolution how{.stride = call.integers(3),
                  .padding = call.is_list(4) ? call.integers(4) : Dims{0},
                  .dilation = call.integers(5),
                  .groups = call.integer(6)};
  if (!call.is_list(4)) {
    how.keeps_size = call.text(4) == "same";
    if (!how.keeps_size && call.text(4) != "valid") return call.raises();
  }
  give_layer(call, how, spatial);
}

void give_transposed_layer(Call& call, std::int64_t spatial) {
  give_layer(call,
             {call.integers(3), call.integers(4), call.integers(7), call.integers(5),
              call.integer(6), true},
             spatial);
}

Convolution convolution_at(Call& call, std::size_t first) {
  return {call.integers(first),     call.integers(first + 1), call.integers(first + 2),
          call.integers(first + 4), call.integer(first + 5),  call.flag(first + 3)};
}

}  // namespace

void conv1d(Call& call) { give_plain_layer(call, 1); }
void conv2d(Call& call) { give_plain_layer(call, 2); }
void conv3d(Call& call) { give_plain_layer(call, 3); }
void conv_transpose1d(Call& call) { give_transposed_layer(call, 1); }
void conv_transpose2d(Call& call) { give_transposed_layer(call, 2); }
void conv_transpose3d(Call& call) { give_transposed_layer(call, 3); }
void convolution(Call& call) { give_convolved(call, convolution_at(call, 3), call[0], true); }

void convolution_backward(Call& call) {
  const Operand& input = call[1];
  const Operand& weight = call[2];
  const Convolution how = convolution_at(call, 4);
  const Dims wanted = call.integers(10);
  if (wanted.size() != 3 || call[0].dtype != input.dtype || call.is_differentiated())
    return call.unknown();
  const Dims sizes = convolved_sizes(call, how, input, weight);
  if (call.failed() || !same_dims(call[0].sizes, sizes)) return call.unknown();
  // oneDNN gives the gradients of the weight and the bias together, or neither.
  if (wanted[1] == 0 && wanted[2] != 0) return call.unknown();
  const Format format = convolution_format(call, how, input, weight);
  // Outside oneDNN, this may raise that the weight's gradient is not contiguous.
  if (weight.sizes[0] == 1 && !is_contiguous(weight)) return call.unknown();
  for (const std::size_t index : {0, 1}) {
    if (wanted[index] == 0) {
      call.undefined();
    } else {
      give_formatted(call, input.dtype, call[index + 1].sizes, format);
    }
  }
  if (wanted[2] == 0) return call.undefined();
  call.fresh(input.dtype, {sizes[1]});
}

}  // namespace slipstream::ops::infer
