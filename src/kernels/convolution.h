// Convolutions and pools in fp32, on pointers and strides. Strides count elements.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/isa.h"
#include "kernels/packing.h"

namespace slipstream::kernels {

// How a window slides along one spatial dimension. Sizes and positions fit 31 bits.
struct WindowAxis {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t window = 1;
  std::int64_t step = 1;
  std::int64_t dilation = 1;
  std::int64_t padding = 0;  // before the input; that after it follows from `output`
  std::int64_t stride = 0;   // of the input
};

// What becomes of the elements in a window. Padding counts as zero, and Max passes over it.
enum class Combine : std::uint8_t { Weighted, Sum, Max };

// No size is zero, and the input may have any strides. The weight is dense, as [output channel,
// input channel, window], and so is the result, as [image, channel, pixel].
struct ConvolutionShape {
  std::int64_t images = 1;
  std::int64_t groups = 1;
  std::int64_t inputs = 1;  // channels in one group, as is the next
  std::int64_t outputs = 1;
  std::int64_t image_stride = 0;
  std::int64_t channel_stride = 0;
  WindowAxis depth;
  WindowAxis height;
  WindowAxis width;
  // These put the channel after the window, and after the pixel.
  bool weight_channels_last = false;
  bool channels_last = false;
  // Each pixel of the input adds a window to the result. Steps, dilations and paddings are those in
  // the result, and the weight is [input channel, output channel, window].
  bool transposed = false;
  bool weight_is_frozen = false;                        // the caller can keep a packed copy of it
  Combine combine = Combine::Weighted;                  // The others need `is_channelwise`.
  float divisor = 1;                                    // of a Sum
  float low = -std::numeric_limits<float>::infinity();  // neither is NaN
  float high = std::numeric_limits<float>::infinity();
};

// out = clamp((window + bias) * scale + shift + residual, low, high), rounded as a loop would.
// `out` overlaps none of the others.
struct ConvolutionOperands {
  const float* input = nullptr;
  const float* weight = nullptr;
  // These may be null. The first three have one element for each channel.
  const float* bias = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* residual = nullptr;  // laid out as `out`
  float* out = nullptr;
  const float* packed = nullptr;  // the copy that the convolution's packing makes, if it has one
};

// Whether each channel of the result comes from one of the input.
bool is_channelwise(const ConvolutionShape& shape);

// One way to convolve, in cells that threads share out. `run` returns false if it cannot vouch for
// what it wrote.
struct ConvolutionMethod {
  const char* name = "";
  bool (*run)(const ConvolutionShape& shape, const ConvolutionOperands& operands,
              std::int64_t begin, std::int64_t end) = nullptr;
  std::int64_t cells = 0;  // none if the method does not suit the shape
  double cost = 0;         // roughly, in vector multiply-adds
  Packing packing;
};

// All that a packing needs to know of a convolution, and the way back.
Packing::Sizes sizes_of_weight(const ConvolutionShape& shape);
ConvolutionShape shape_of_weight(const Packing::Sizes& sizes);

// A convolution whose method is chosen once. As with Matmul, the result depends on neither
// addresses nor the number of threads, and nothing read is kept after a call.
class Convolution {
 public:
  Convolution(Isa isa, const ConvolutionShape& shape);

  void operator()(const ConvolutionOperands& operands) const;

  [[nodiscard]] const ConvolutionShape& shape() const { return shape_; }
  [[nodiscard]] const Packing& packing() const { return method_.packing; }
  [[nodiscard]] const char* method() const { return method_.name; }
  [[nodiscard]] std::int64_t multiply_adds() const { return multiply_adds_; }

 private:
  [[nodiscard]] bool run(const ConvolutionMethod& method,
                         const ConvolutionOperands& operands) const;

  ConvolutionShape shape_;
  ConvolutionMethod method_;
  ConvolutionMethod reserve_;  // for when `method_` gives up
  std::int64_t multiply_adds_;
};

}  // namespace slipstream::kernels
