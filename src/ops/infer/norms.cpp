// Normalising layers, and their gradients.
#include <algorithm>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

using Positions = std::initializer_list<std::size_t>;

// The parameters that are given share a dtype: the input's, or float32 for an input of 16 bits.
// That is the dtype of the statistics too.
Dtype parameter_dtype(Call& call, const Operand& input, Positions parameters, Ints sizes) {
  call.expect(input.dtype, kFloats);
  if (input.numel() == 0) call.unknown();
  std::optional<Dtype> dtype;
  for (const std::size_t position : parameters) {
    const Operand& parameter = call[position];
    if (parameter.is_none()) continue;
    if (!dtype) dtype = parameter.dtype;
    if (parameter.dtype != dtype || (dtype != input.dtype && dtype != widened(input.dtype)) ||
        !same_dims(parameter.sizes, sizes))
      call.unknown();
  }
  return dtype.value_or(input.dtype);
}

// The input's sizes, with 1 for each dimension that is normalised.
Dims statistic_sizes(Call& call, const Operand& input, Ints normalised) {
  Dims sizes = dims_of(input.sizes);
  if (normalised.empty() || normalised.size() > sizes.size() ||
      !same_dims(input.sizes.slice(sizes.size() - normalised.size()), normalised)) {
    call.raises();
  } else {
    std::fill(sizes.end() - normalised.size(), sizes.end(), 1);
  }
  return sizes;
}

void give_statistics(Call& call, Dtype dtype, Ints sizes) {
  call.cut_history();
  call.fresh(dtype, sizes);
  call.fresh(dtype, sizes);
}

void give_layer_norm(Call& call, bool with_statistics) {
  const Operand& input = call[0];
  const Dims normalised = call.integers(1);
  const Dims sizes = statistic_sizes(call, input, normalised);
  const Dtype dtype = parameter_dtype(call, input, {2, 3}, normalised);
  call.fresh(input.dtype, input.sizes);
  if (with_statistics) give_statistics(call, dtype, sizes);
}

// The gradients of the input, the weight and the bias, as far as the last operand asks for them.
void give_norm_gradients(Call& call, const Operand& input, Format format, Dtype dtype, Ints sizes) {
  const Dims wanted = call.integers(call.size() - 1);
  if (wanted.size() != 3 || call.is_differentiated() || call[0].dtype != input.dtype ||
      !same_dims(call[0].sizes, input.sizes))
    return call.unknown();
  for (std::size_t index = 0; index < 3; ++index) {
    if (wanted[index] == 0) {
      call.undefined();
    } else if (index == 0) {
      call.fresh(input.dtype, input.sizes, format);
    } else {
      call.fresh(dtype, sizes);
    }
  }
}

// The format in which a tensor is contiguous, if there is one.
std::optional<Format> exact_format(const Strided& x) {
  for (const Format format : {Format::Contiguous, Format::ChannelsLast3d, Format::ChannelsLast}) {
    if (is_contiguous(x, format)) return format;
  }
  return std::nullopt;
}

// The operands of `batch_norm` and of `instance_norm` begin alike.
Dtype check_running_norm(Call& call) {
  const Operand& input = call[0];
  if (input.rank() < 2 || call.has(3) != call.has(4) || (!call.flag(5) && !call.has(3)) ||
      call[3].requires_grad || call[4].requires_grad || !(call.real(7) > 0)) {
    call.unknown();
    return input.dtype;
  }
  for (const std::size_t position : {1, 2, 3, 4}) {
    if (!is_contiguous(call[position])) call.unknown();
  }
  return parameter_dtype(call, input, {1, 2, 3, 4}, {input.sizes[1]});
}

void give_batch_norm(Call& call, bool with_statistics) {
  const Operand& input = call[0];
  const Dtype dtype = check_running_norm(call);
  if (call.failed()) return;
  call.fresh(input.dtype, input.sizes, exact_format(input).value_or(suggested_format(input)));
  if (with_statistics) give_statistics(call, dtype, {call.flag(5) ? input.sizes[1] : 0});
}

// Whether the numbers at `first` and after it are the input's batch, channels, pixels and groups.
bool describes_groups(Call& call, const Operand& input, std::size_t first) {
  const std::int64_t groups = call.integer(first + 3);
  return input.rank() >= 2 && call.integer(first) == input.sizes[0] &&
         call.integer(first + 1) == input.sizes[1] &&
         call.integer(first + 2) == product_of(input.sizes.slice(2)) && groups > 0 &&
         input.sizes[1] % groups == 0 && is_contiguous(input, suggested_format(input));
}

}  // namespace

void layer_norm(Call& call) { give_layer_norm(call, false); }
void native_layer_norm(Call& call) { give_layer_norm(call, true); }

void layer_norm_backward(Call& call) {
  const Operand& input = call[1];
  const Dims normalised = call.integers(2);
  const Dims sizes = statistic_sizes(call, input, normalised);
  const Dtype dtype = parameter_dtype(call, input, {5, 6}, normalised);
  const Dims wanted = call.integers(7);
  if (parameter_dtype(call, input, {3, 4}, sizes) != dtype || wanted.size() != 3 ||
      (wanted[1] != 0 && !call.has(5)) || (wanted[2] != 0 && !call.has(6)))
    return call.unknown();
  give_norm_gradients(call, input, Format::Contiguous, dtype, normalised);
}

// It multiplies the input, in float32 at least, by a statistic and then by the weight.
void rms_norm(Call& call) {
  const Operand& input = call[0];
  const Dims normalised = call.integers(1);
  const Dims sizes = statistic_sizes(call, input, normalised);
  if (parameter_dtype(call, input, {2}, normalised) != input.dtype) call.unknown();
  if (call.failed()) return;
  const Dtype dtype = widened(input.dtype);
  Temporary result = iterated(dtype, {converted(input, dtype), laid_out(dtype, sizes)});
  if (call.has(2)) result = iterated(dtype, {result, converted(call[2], dtype)});
  if (suggested_format(input) == Format::Contiguous) result = made_contiguous(result);
  call.fresh(converted(result, input.dtype));
}

void batch_norm(Call& call) { give_batch_norm(call, false); }
void native_batch_norm(Call& call) { give_batch_norm(call, true); }

void batch_norm_backward(Call& call) {
  const Operand& input = call[1];
  const bool trains = call.flag(7);
  if (input.rank() < 2 || !call.has(trains ? 5 : 3) || !call.has(trains ? 6 : 4))
    return call.unknown();
  const Ints channels = input.sizes.slice(1, 1);
  const Dtype dtype = trains ? parameter_dtype(call, input, {2, 3, 4, 5, 6}, channels)
                             : parameter_dtype(call, input, {2, 3, 4}, channels);
  for (const std::size_t position : {5, 6}) {
    if (call.has(position) && (call[position].dtype != dtype || call[position].rank() != 1))
      return call.unknown();
  }
  Format format = suggested_format(input);
  if (exact_format(call[0]) && suggested_format(call[0]) == format)
    format = exact_format(input).value_or(format);
  give_norm_gradients(call, input, format, dtype, channels);
}

void instance_norm(Call& call) {
  if (check_running_norm(call) != call[0].dtype) return call.unknown();
  // It writes the running statistics with `copy_`, even those that it has not changed.
  if (call[3].is_inference || call[4].is_inference) return call.unknown();
  call.fresh(call[0].dtype, call[0].sizes);
}

void group_norm(Call& call) {
  const Operand& input = call[0];
  const std::int64_t groups = call.integer(1);
  if (input.rank() < 2 || groups <= 0) return call.unknown();
  parameter_dtype(call, input, {2, 3}, {input.sizes[1]});
  if (input.sizes[1] % groups != 0) return call.raises();
  call.fresh(input.dtype, input.sizes,
             suggested_format(made_contiguous(input, suggested_format(input))));
}

void native_group_norm(Call& call) {
  const Operand& input = call[0];
  if (!describes_groups(call, input, 3)) return call.unknown();
  const Dtype dtype = parameter_dtype(call, input, {1, 2}, {input.sizes[1]});
  call.fresh(input.dtype, input.sizes, suggested_format(input));
  call.fresh(dtype, {input.sizes[0], call.integer(6)});
  call.fresh(dtype, {input.sizes[0], call.integer(6)});
}

void group_norm_backward(Call& call) {
  const Operand& input = call[1];
  if (!describes_groups(call, input, 5) || !call.has(4) ||
      !is_contiguous(call[0], suggested_format(input)))
    return call.unknown();
  // Some releases give the gradient the input's strides, and others those of its format.
  Dims strides;
  set_strides(strides, input.sizes, suggested_format(input));
  if (!same_dims(strides, input.strides)) return call.unknown();
  const Dtype dtype = parameter_dtype(call, input, {4}, {input.sizes[1]});
  if (parameter_dtype(call, input, {2, 3}, {input.sizes[0], call.integer(8)}) != dtype)
    return call.unknown();
  give_norm_gradients(call, input, suggested_format(input), dtype, {input.sizes[1]});
}

// Only the first and the last dimension have a kernel of their own.
void weight_norm(Call& call) {
  const Operand& direction = call[0];
  const Operand& length = call[1];
  const std::int64_t dim = call.integer(2);
  call.expect(direction.dtype, kWideFloats | set_of(c10::kBFloat16));
  if (direction.rank() == 0 || direction.numel() == 0 || length.dtype != direction.dtype ||
      (dim != 0 && dim != direction.rank() - 1) || length.rank() != direction.rank() ||
      length.sizes[dim] != direction.sizes[dim] || length.numel() != direction.sizes[dim])
    return call.unknown();
  call.fresh(direction.dtype, direction.sizes);
}

}  // namespace slipstream::ops::infer
