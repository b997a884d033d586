// Depthwise convolutions and pools, in which each channel of the result reads one of the input.
#pragma once

#include "kernels/convolution.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

template <Combine How>
inline constexpr float kNeutral = How == Combine::Max ? -__builtin_inff() : 0.0F;

template <Combine How>
SLIPSTREAM_INLINE Vec take(Vec total, Vec value, [[maybe_unused]] Vec weight) {
  if constexpr (How == Combine::Weighted) return fma(value, weight, total);
  if constexpr (How == Combine::Sum) return total + value;
  // `max` keeps a NaN in its second argument, and a mask of all ones is one too.
  return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(max(value, total)) | (value != value));
}

template <Combine How>
SLIPSTREAM_INLINE Vec conclude(Vec total, const ConvolutionShape& shape) {
  return How == Combine::Sum ? total / shape.divisor : total;
}

// For a result with its channels last.
ConvolutionMethod channelwise_last_method(const ConvolutionShape& shape);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
