#include "kernels/convolution.h"

#include <atomic>

#include "kernels/parallel.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

SLIPSTREAM_DECLARE_PER_ISA(ConvolutionMethod direct_method(const ConvolutionShape& shape));
SLIPSTREAM_DECLARE_PER_ISA(ConvolutionMethod channelwise_method(const ConvolutionShape& shape));
SLIPSTREAM_DECLARE_PER_ISA(ConvolutionMethod packed_method(const ConvolutionShape& shape));
SLIPSTREAM_DECLARE_PER_ISA(ConvolutionMethod winograd_method(const ConvolutionShape& shape));

namespace {

// Fewer multiply-adds than this do not pay for waking a thread.
constexpr std::int64_t kWorkPerThread = 1 << 19;
// With one channel to a window, a multiply-add takes about this many times as long.
constexpr std::int64_t kChannelwiseCost = 4;
// So that positions along a row fit 31 bits.
constexpr std::int64_t kLongestRow = 1 << 28;

bool is_pointwise(const WindowAxis& axis) {
  return axis.window == 1 && axis.step == 1 && axis.padding == 0 && axis.output == axis.input;
}

// Kernels do best on long rows.
ConvolutionShape with_merged_rows(ConvolutionShape shape) {
  WindowAxis& width = shape.width;
  for (WindowAxis* outer : {&shape.height, &shape.depth}) {
    const bool follows = outer->input == 1 || outer->stride == width.input * width.stride;
    if (!is_pointwise(width) || !is_pointwise(*outer) || !follows ||
        width.input * outer->input > kLongestRow) {
      break;
    }
    width.input = width.output = width.input * outer->input;
    *outer = {};
  }
  return shape;
}

}  // namespace

bool is_channelwise(const ConvolutionShape& shape) {
  return shape.inputs == 1 && !shape.transposed;
}

Packing::Sizes sizes_of_weight(const ConvolutionShape& shape) {
  return {shape.groups,
          shape.inputs,
          shape.outputs,
          shape.depth.window,
          shape.height.window,
          shape.width.window,
          shape.weight_channels_last ? 1 : 0,
          shape.transposed ? 1 : 0};
}

ConvolutionShape shape_of_weight(const Packing::Sizes& sizes) {
  return {.groups = sizes[0],
          .inputs = sizes[1],
          .outputs = sizes[2],
          .depth = {.window = sizes[3]},
          .height = {.window = sizes[4]},
          .width = {.window = sizes[5]},
          .weight_channels_last = sizes[6] != 0,
          .transposed = sizes[7] != 0};
}

Convolution::Convolution(Isa isa, const ConvolutionShape& shape)
    : shape_(with_merged_rows(shape)),
      multiply_adds_(shape.images * shape.groups * shape.inputs * shape.outputs) {
  for (const WindowAxis& axis : {shape.depth, shape.height, shape.width}) {
    multiply_adds_ *= (shape.transposed ? axis.input : axis.output) * axis.window;
  }
  if (shape.transposed) {
    method_ = SLIPSTREAM_FOR_ISA(isa, packed_method)(shape_);
    return;
  }
  // A product shares each element that it gathers among the outputs of a group.
  if (is_channelwise(shape_) && shape_.outputs <= 4) {
    method_ = SLIPSTREAM_FOR_ISA(isa, channelwise_method)(shape_);
    return;
  }
  const auto cheaper = [](const ConvolutionMethod& usual, const ConvolutionMethod& other) {
    return other.cells != 0 && other.cost < usual.cost ? other : usual;
  };
  reserve_ = cheaper(SLIPSTREAM_FOR_ISA(isa, direct_method)(shape_),
                     SLIPSTREAM_FOR_ISA(isa, packed_method)(shape_));
  method_ = cheaper(reserve_, SLIPSTREAM_FOR_ISA(isa, winograd_method)(shape_));
}

void Convolution::operator()(const ConvolutionOperands& operands) const {
  if (run(method_, operands)) return;
  ConvolutionOperands plain = operands;
  plain.packed = nullptr;
  static_cast<void>(run(reserve_, plain));
}

bool Convolution::run(const ConvolutionMethod& method, const ConvolutionOperands& operands) const {
  const std::int64_t work = multiply_adds_ * (shape_.inputs == 1 ? kChannelwiseCost : 1);
  const std::int64_t grain = 1 + kWorkPerThread / (1 + work / method.cells);
  std::atomic<bool> sound = true;
  parallel_for(method.cells, grain, [&](std::int64_t begin, std::int64_t end) {
    if (!method.run(shape_, operands, begin, end)) sound.store(false, std::memory_order_relaxed);
  });
  return sound.load(std::memory_order_relaxed);
}

}  // namespace slipstream::kernels
