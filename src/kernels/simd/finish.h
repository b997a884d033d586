// From the sums of a convolution to its result: bias, scale and shift, residual and bounds.
#pragma once

#include <cstdint>

#include "kernels/convolution.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

class Finish {
 public:
  Finish() = default;

  // For vectors of pixels in one channel.
  SLIPSTREAM_INLINE Finish(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                           std::int64_t channel)
      : Finish(shape, operands, [channel](const float* from) { return broadcast(from[channel]); }) {
  }

  // For vectors of `count` channels.
  SLIPSTREAM_INLINE Finish(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                           std::int64_t channel, int count)
      : Finish(shape, operands,
               [=](const float* from) { return load_up_to(from + channel, count); }) {}

  // Writes the `count` elements of the result from `index` on.
  SLIPSTREAM_INLINE void write(std::int64_t index, Vec sums, int count = kLanes) const {
    Vec value = fma(sums + bias_, scale_, shift_);
    if (residual_ != nullptr) value += load_up_to(residual_ + index, count);
    store_up_to(out_ + index, min(high_, max(low_, value)), count);
  }

  SLIPSTREAM_INLINE void write_at(const float* element, Vec sums, int count = kLanes) const {
    write(element - out_, sums, count);
  }

 private:
  // Adding -0 changes no number.
  template <class Read>
    requires requires(Read read) { read(nullptr); }
  SLIPSTREAM_INLINE Finish(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                           Read read)
      : bias_(operands.bias != nullptr ? read(operands.bias) : broadcast(-0.0F)),
        scale_(operands.scale != nullptr ? read(operands.scale) : broadcast(1)),
        shift_(operands.shift != nullptr ? read(operands.shift) : broadcast(-0.0F)),
        low_(broadcast(shape.low)),
        high_(broadcast(shape.high)),
        residual_(operands.residual),
        out_(operands.out) {}

  Vec bias_;
  Vec scale_;
  Vec shift_;
  Vec low_;
  Vec high_;
  const float* residual_;
  float* out_;
};

// Sums with a row for each channel, after whose end a vector more may be read.
struct Sums {
  const float* data;
  std::int64_t row;
  std::int64_t first_channel;
  std::int64_t channels;
};

// Writes `count` pixels of the result, from `pixel` of `image` on, in either layout.
void write_pixels(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                  const Sums& sums, std::int64_t image, std::int64_t pixel, std::int64_t count);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
