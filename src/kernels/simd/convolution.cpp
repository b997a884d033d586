// Any convolution, as a product. The windows of a block of pixels are gathered into panels, and the
// weights are broadcast from where they lie. A cell is a strip of channels in a block.
#include "kernels/convolution.h"

#include "kernels/scratch.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/panels.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// The panels of a block stay in the second-level cache, unless it would then be very narrow.
constexpr int64_t kPanelFloats = 48 * 1024;
constexpr int64_t kNarrowestBlock = 64;
// With very few terms it is wider still, since writing the result is then what takes the time.
constexpr int64_t kWidestBlock = 256;
// Whole vectors of channels, as a result with its channels last wants, and whole tiles.
constexpr int64_t kStrip = kLanes == 16 ? 48 : kStripColumns;

struct Grid {
  explicit Grid(const ConvolutionShape& shape)
      : depth(shape.inputs * taps_of(shape)),
        pixels(shape.images * pixels_of(shape)),
        block(even_piece(pixels,
                         min(max(round_up(kPanelFloats / depth, kPanelColumns), kNarrowestBlock),
                             (depth <= 16 ? 3 : 1) * kWidestBlock),
                         kPanelColumns)),
        blocks(divide_up(pixels, block)),
        strips(divide_up(shape.outputs, kStrip)) {}

  int64_t depth;
  int64_t pixels;
  int64_t block;
  int64_t blocks;
  int64_t strips;
};

void gather_block(const ConvolutionShape& shape, Windows& windows, int64_t group, int64_t count,
                  const Panels& panels) {
  for (int64_t pixel = 0; pixel < count; pixel += kLanes) {
    windows.advance(static_cast<int>(min<int64_t>(count - pixel, kLanes)));
    const int64_t width = panels.width_at(pixel);
    windows.gather(group * shape.inputs, shape.inputs,
                   shape.weight_channels_last
                       ? WindowPanel{panels.lanes_at(pixel), width, shape.inputs * width}
                       : WindowPanel{panels.lanes_at(pixel), taps_of(shape) * width, width});
  }
}

// A block may hold parts of several images.
void write_block(const ConvolutionShape& shape, const ConvolutionOperands& operands, Sums sums,
                 int64_t first, int64_t count) {
  const int64_t pixels = shape.channels_last ? first + count : pixels_of(shape);
  for (int64_t image = first / pixels, pixel = first % pixels; count > 0; ++image, pixel = 0) {
    const int64_t run = min(count, pixels - pixel);
    write_pixels(shape, operands, sums, image, pixel, run);
    sums.data += run;
    count -= run;
  }
}

// Whether each channel of an image is one row, in which each element is a pixel's whole window.
bool is_matrix(const ConvolutionShape& shape) {
  const WindowAxis& width = shape.width;
  return taps_of(shape) == 1 && width.output == pixels_of(shape) && width.output == width.input &&
         width.step == 1 && width.stride == 1 && width.padding == 0 && shape.height.padding == 0 &&
         shape.depth.padding == 0;
}

// Straight from the tiles to the planes of one image, in which `index` is the first element.
void multiply_into_planes(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                          const Panels& panels, int64_t count, int64_t channel, int64_t channels,
                          int64_t index, Prefetcher& ahead) {
  Finish finishes[kStrip];
  for (int64_t c = 0; c < channels; ++c) finishes[c] = Finish(shape, operands, channel + c);
  multiply_across({operands.weight + channel * panels.depth, panels.depth, 1, panels.data,
                   kPanelColumns, panels.depth, nullptr, 0, operands.out + index, pixels_of(shape)},
                  channels, count, even_piece(panels.depth, kLongestSum, 16), ahead, finishes);
}

bool convolve(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t begin,
              int64_t end) {
  const Grid grid(shape);
  const int64_t widest = round_up(grid.block, kLanes);
  float* sums = scratch_floats((kStrip + grid.depth) * widest);
  const int64_t pixels = pixels_of(shape);
  const bool reads_most = shape.inputs * shape.height.step * shape.width.step > shape.outputs;
  Prefetcher ahead;
  while (begin < end) {
    const int64_t group = begin / grid.strips / grid.blocks;
    const int64_t first = begin / grid.strips % grid.blocks * grid.block;
    const int64_t count = min(grid.block, grid.pixels - first);
    const Panels panels{sums + kStrip * widest, round_up(count, kLanes), grid.depth};
    const int64_t image = first / pixels;
    const int64_t pixel = first % pixels;
    const bool in_one_image = pixel + count <= pixels;
    const bool is_copied = in_one_image && is_matrix(shape);
    const bool is_straight = in_one_image && !shape.channels_last;
    Windows windows(shape, operands.input, is_copied ? first + count : first);
    if (is_copied) {
      pack_panels(operands.input + image * shape.image_stride +
                      group * shape.inputs * shape.channel_stride + pixel,
                  {shape.channel_stride, 1}, grid.depth, count, panels.data);
    } else {
      gather_block(shape, windows, group, count, panels);
    }
    for (int64_t strip = begin % grid.strips; strip < grid.strips && begin < end;
         ++strip, ++begin) {
      const int64_t channel = group * shape.outputs + strip * kStrip;
      const int64_t left = shape.outputs - strip * kStrip;
      const int64_t channels = min(kStrip, left);
      const float* weights = operands.weight + channel * grid.depth;
      const int64_t index = (image * shape.groups * shape.outputs + channel) * pixels + pixel;
      const int64_t steps =
          (is_straight ? Prefetcher::kInterval * divide_up(grid.depth, kLongestSum) : grid.depth) *
          tile_count(channels, panels.rows);
      // Of the weights, the input and the result, the most costly is fetched ahead of its use.
      if (shape.outputs * grid.depth > kSmallMatrix) {
        ahead.aim(weights + channels * grid.depth, min(kStrip, left - channels), grid.depth,
                  grid.depth, steps);
      } else if (reads_most) {
        const int64_t share = divide_up(shape.inputs, grid.strips);
        windows.aim_ahead(ahead, count, group * shape.inputs + strip * share,
                          min(share, shape.inputs - strip * share), steps);
      } else if (!shape.channels_last && grid.blocks > 1) {
        ahead.aim(operands.out + index, channels, min(count, pixels - pixel), pixels, steps);
      }
      if (is_straight) {
        multiply_into_planes(shape, operands, panels, count, channel, channels, index, ahead);
        continue;
      }
      multiply_strip(panels, weights, {1, grid.depth}, channels, sums, ahead);
      write_block(shape, operands, {sums, panels.rows, channel, channels}, first, count);
    }
  }
  return true;
}

}  // namespace

ConvolutionMethod direct_method(const ConvolutionShape& shape) {
  const Grid grid(shape);
  // The panels of very large windows do not stay in the second-level cache.
  const double gathering = (is_matrix(shape) ? 3 : gather_cost(shape)) +
                           (grid.depth * grid.block > 2 * kPanelFloats ? 4 : 0);
  const double per_vector =
      static_cast<double>(grid.depth) * (static_cast<double>(shape.outputs) + gathering) +
      static_cast<double>(shape.outputs) * (shape.channels_last ? 16 : 7) +
      (is_matrix(shape) ? 30
                        : 160 + 40 * static_cast<double>(shape.depth.window * shape.height.window));
  return {"direct", convolve, shape.groups * grid.blocks * grid.strips,
          static_cast<double>(divide_up(grid.pixels, kLanes)) * per_vector};
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
