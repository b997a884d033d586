// Depthwise convolutions and pools with vectors along the channels. A cell is a slab of channels in
// a box of pixels.
#include "kernels/scratch.h"
#include "kernels/simd/channelwise.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/patches.h"
#include "kernels/simd/transpose.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// A tile has at least so many vectors, which hides the latency of each step.
constexpr int kChains = 8;
// Of the results of a cell. Its patch is a few times as large, and in the second-level cache.
constexpr int64_t kCellFloats = 32 * 1024;
constexpr int64_t kFewestPixels = 32;

// Whether arithmetic is the limit and not memory. A larger box is then better, since its teams are.
bool is_busy(const ConvolutionShape& shape) {
  return shape.combine == Combine::Weighted &&
         taps_of(shape) > 9 * shape.width.step * shape.height.step * shape.depth.step;
}

struct Grid {
  explicit Grid(const ConvolutionShape& shape)
      : channels(shape.groups * shape.outputs),
        slab(even_piece(channels, is_busy(shape) ? 128 : 256, 2 * kLanes)),
        slabs(divide_up(channels, slab)),
        boxes(shape,
              max(kFewestPixels, (is_busy(shape) || shape.combine != Combine::Weighted ? 4 : 1) *
                                     kCellFloats / round_up(slab, kLanes) / shape.width.step /
                                     shape.height.step)) {}

  int64_t channels;
  int64_t slab;
  int64_t slabs;
  Boxes boxes;
};

struct Cell {
  const ConvolutionShape& shape;
  const ConvolutionOperands& operands;
  const float* patch;
  const float* weights;  // [tap][channel], for all channels
  const Spot* taps;
  const Spot* last_tap;
  int64_t first_pixel;
  int64_t first_channel;
};

// The channels from `begin` to `end` of the slab, in `count` pixels. Where a tile has more rows
// than there are pixels, it repeats the last.
template <Combine How, int Vectors>
[[gnu::noinline]] void combine_channels(const Cell& cell, const Spot* pixels, int64_t count,
                                        int64_t begin, int64_t end) {
  constexpr int kRows = How == Combine::Weighted && Vectors == 2 ? 6 : kChains / Vectors;
  const int64_t channels = cell.shape.groups * cell.shape.outputs;
  const int64_t weight_row = round_up(channels, kLanes);
  for (int64_t first = 0; first < count; first += kRows) {
    const float* from[kRows];
    int64_t to[kRows];
    SLIPSTREAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Spot& pixel = pixels[min(first + r, count - 1)];
      from[r] = cell.patch + pixel.offset;
      to[r] = (cell.first_pixel + pixel.index) * channels;
    }
    for (int64_t c = begin; c < end; c += Vectors * kLanes) {
      Vec totals[kRows][Vectors];
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kRows * Vectors; ++i)
        totals[i / Vectors][i % Vectors] = broadcast(kNeutral<How>);
      for (const Spot* tap = cell.taps; tap != cell.last_tap; ++tap) {
        const int64_t weight_at = tap->index * weight_row + cell.first_channel + c;
        int64_t at = tap->offset + c;
        asm("" : "+r"(at));  // one index for all rows
        SLIPSTREAM_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec weight =
              How == Combine::Weighted ? load(cell.weights + weight_at + v * kLanes) : Vec{};
          SLIPSTREAM_UNROLL
          for (int r = 0; r < kRows; ++r) {
            totals[r][v] = take<How>(totals[r][v], load(from[r] + at + v * kLanes), weight);
          }
        }
      }
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int lanes = Vectors > 1 ? kLanes : static_cast<int>(min<int64_t>(end - c, kLanes));
        const int64_t channel = cell.first_channel + c + v * kLanes;
        const Finish finish(cell.shape, cell.operands, channel, lanes);
        SLIPSTREAM_UNROLL
        for (int r = 0; r < kRows; ++r) {
          finish.write(to[r] + channel, conclude<How>(totals[r][v], cell.shape), lanes);
        }
      }
    }
  }
}

template <Combine How>
void combine_team(const Cell& cell, const Spot* pixels, int64_t count, int64_t channels) {
  int64_t done = 0;
  // Pixels gain from being together only by sharing weights.
  if ((How != Combine::Weighted || count < 4) && channels >= kChains * kLanes) {
    done = channels / (kChains * kLanes) * (kChains * kLanes);
    combine_channels<How, kChains>(cell, pixels, count, 0, done);
  }
  const int64_t paired = channels / (2 * kLanes) * (2 * kLanes);
  if (done < paired) combine_channels<How, 2>(cell, pixels, count, done, paired);
  // The last vector overlaps the one before it.
  for (int64_t c = paired; c < channels; c += kLanes) {
    const int64_t end = min(c + kLanes, channels);
    combine_channels<How, 1>(cell, pixels, count, max<int64_t>(end - kLanes, 0), end);
  }
}

template <Combine How>
bool along_channels(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                    int64_t begin, int64_t end) {
  const Grid grid(shape);
  const Box largest = grid.boxes[0];
  const int64_t taps = taps_of(shape);
  const int64_t weight_floats =
      How == Combine::Weighted ? taps * round_up(grid.channels, kLanes) : 0;
  const int64_t patch_floats =
      Patch(shape, largest, {0, grid.slab, round_up(grid.slab, kLanes)}, Trim::Always).floats();
  const int64_t spot_floats = (taps + largest.pixels) * sizeof(Spot) / sizeof(float);
  float* weights = scratch_floats(weight_floats + patch_floats + spot_floats);
  float* room = weights + weight_floats;
  Spot* pixels = reinterpret_cast<Spot*>(room + patch_floats);
  Spot* tap_spots = pixels + largest.pixels;
  if constexpr (How == Combine::Weighted) {
    transpose_in(operands.weight, {taps, 1}, grid.channels, taps, weights);
  }
  for (; begin < end; ++begin) {
    const Box box = grid.boxes[begin / grid.slabs];
    const int64_t first = begin % grid.slabs * grid.slab;
    const int64_t count = min(grid.slab, grid.channels - first);
    const Patch patch(shape, box, {first, count, max<int64_t>(count, kLanes), shape.outputs},
                      Trim::Always);
    const float* data = patch.read(operands.input, room);
    Team team = patch.first_team();
    do {
      const Cell cell{shape,           operands,  data,
                      weights,         tap_spots, patch.list_taps(team, tap_spots),
                      box.first_pixel, first};
      combine_team<How>(cell, pixels, patch.list_pixels(team, pixels) - pixels, count);
    } while (patch.advance(team));
  }
  return true;
}

}  // namespace

ConvolutionMethod channelwise_last_method(const ConvolutionShape& shape) {
  const Grid grid(shape);
  const auto run = shape.combine == Combine::Weighted ? along_channels<Combine::Weighted>
                   : shape.combine == Combine::Sum    ? along_channels<Combine::Sum>
                                                      : along_channels<Combine::Max>;
  return {"channelwise", run, grid.boxes.count() * grid.slabs};
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
