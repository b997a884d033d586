// Any convolution, with vectors along the channels of the result. Each call packs the weights into
// strips of such channels, and the input is broadcast from a patch, so no window is gathered. That
// suits many pixels, and a result with its channels last. A cell is a strip in a box.
#include "kernels/convolution.h"
#include "kernels/scratch.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/patch_products.h"
#include "kernels/simd/quads.h"
#include "kernels/simd/transpose.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

constexpr int64_t kStrip = kPanelColumns;
// A patch stays in the second-level cache, unless its box would then have very few pixels.
constexpr int64_t kPatchFloats = 32 * 1024;
constexpr int64_t kFewestPixels = 48;
constexpr int64_t kMostPixels = 240;
// A batch is the strips that are packed together and pass over each box in turn. It may span
// groups.
constexpr int64_t kBatchFloats = 256 * 1024;
constexpr int64_t kMostStrips = 64;

int64_t steps_of(const ConvolutionShape& shape) {
  return shape.depth.step * shape.height.step * shape.width.step;
}

int64_t pixels_in_a_box(const ConvolutionShape& shape) {
  const int64_t floats = shape.inputs * shape.depth.window * min<int64_t>(shape.height.window, 2);
  const int64_t pixels = min(max(kPatchFloats / floats, kFewestPixels), kMostPixels);
  if (shape.transposed) return pixels * min<int64_t>(steps_of(shape), 8) / 2;
  // A large window reads little for its arithmetic, and needs large teams to leave its padding out.
  return taps_of(shape) >= 25 && shape.inputs >= 16 ? 4 * pixels : pixels;
}

struct Grid {
  explicit Grid(const ConvolutionShape& shape)
      : depth(shape.inputs * taps_of(shape)),
        boxes(shape, pixels_in_a_box(shape)),
        group_strips(divide_up(shape.outputs, kStrip)),
        strips(shape.groups * group_strips),
        batch(boxes.count() == 1
                  ? 1
                  : even_piece(strips,
                               min(max<int64_t>(kBatchFloats / kStrip / depth, 1), kMostStrips),
                               1)),
        batches(divide_up(strips, batch)) {}

  int64_t depth;
  Boxes boxes;
  int64_t group_strips;
  int64_t strips;
  int64_t batch;
  int64_t batches;
};

Patch patch_of(const ConvolutionShape& shape, const Box& box, int64_t group) {
  return {shape, box, {group * shape.inputs, shape.inputs, shape.inputs}, Trim::WhereItPays};
}

// to[output][tap][input], for all outputs of a group.
void pack_for_dots(const ConvolutionShape& shape, const float* weight, float* to) {
  const int64_t taps = taps_of(shape);
  const bool is_last = shape.weight_channels_last;
  const int64_t inner = shape.transposed ? shape.outputs : shape.inputs;
  const int64_t inner_stride = is_last ? 1 : taps;
  const int64_t input_stride = shape.transposed ? inner * taps : inner_stride;
  const int64_t output_stride = shape.transposed ? inner_stride : inner * taps;
  for (int64_t output = 0; output < shape.outputs; ++output) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const float* from = weight + output * output_stride + tap * (is_last ? inner : 1);
      for (int64_t input = 0; input < shape.inputs; ++input) *to++ = from[input * input_stride];
    }
  }
}

// to[tap][input][output], for `count` outputs from `first` on, rounded up to whole vectors.
void pack(const ConvolutionShape& shape, const float* weight, int64_t first, int64_t count,
          float* to) {
  if (takes_dots(shape)) return pack_for_dots(shape, weight, to);
  const int64_t taps = taps_of(shape);
  const int64_t inputs = shape.inputs;
  const int64_t width = round_up(count, kLanes);
  if (shape.transposed && (shape.weight_channels_last || taps == 1)) {
    // The rows of either side lie far apart, so both are walked a few at a time.
    constexpr int64_t kTogether = 8;
    const int64_t input_stride = taps * shape.outputs;
    for (int64_t next = 0; next < inputs; next += kTogether) {
      const int64_t lead = next + 2 * kTogether <= inputs ? kTogether * input_stride : 0;
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t input = next; input < min(next + kTogether, inputs); ++input) {
          const float* from = weight + input * input_stride + tap * shape.outputs + first;
          __builtin_prefetch(from + lead, 0, 2);
          for (int64_t c = 0; c < count; c += kLanes) {
            store(to + (tap * inputs + input) * width + c,
                  load_up_to(from + c, static_cast<int>(min<int64_t>(count - c, kLanes))));
          }
        }
      }
    }
    return;
  }
  const int64_t output_stride = shape.transposed ? taps : inputs * taps;
  const int64_t input_stride = shape.transposed ? shape.outputs * taps : taps;
  weight += first * output_stride;
  if (shape.weight_channels_last || taps == 1) {
    return transpose_in(weight, {output_stride, 1}, count, inputs * taps, to);
  }
  for (int64_t c = 0; c < count; c += kLanes) {
    const LaneRows rows(weight + c * output_stride, output_stride, min<int64_t>(count - c, kLanes));
    for (int64_t input = 0; input < inputs; ++input) {
      float* into = to + input * width + c;
      // Four taps are read together, even if there are fewer. Only at the end is that too many.
      const bool is_safe = taps >= 4 || input + 1 < inputs;
      for (int64_t next = 0; next < taps; next += 4) {
        const int64_t tap = max<int64_t>(min(next, taps - 4), 0);
        Vec four[4] = {};
        if (is_safe) rows.read_four(input * input_stride + tap, four);
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i == taps) break;
          float* vector = into + (tap + i) * inputs * width;
          store(vector, four[i]);
          for (int lane = 0; !is_safe && lane < kLanes; ++lane) {
            vector[lane] = rows.starts[lane][input * input_stride + i];
          }
        }
      }
    }
  }
}

// The floats of a frozen weight that each strip of a group has.
int64_t strip_floats(const ConvolutionShape& shape) {
  return shape.inputs * taps_of(shape) * min(kStrip, round_up(shape.outputs, kLanes));
}

void pack_strips(const Packing::Sizes& sizes, const float* weight, float* to) {
  const ConvolutionShape shape = shape_of_weight(sizes);
  for (int64_t group = 0; group < shape.groups; ++group) {
    for (int64_t first = 0; first < shape.outputs; first += kStrip, to += strip_floats(shape))
      pack(shape, weight, first, min(kStrip, shape.outputs - first), to);
    weight += shape.outputs * shape.inputs * taps_of(shape);
  }
}

// From sums[pixel][channel] to a result with a plane for each channel.
template <int64_t Width = kStrip>
[[gnu::noinline]] void write_planes(const ConvolutionOperands& operands,
                                    const PatchProduct& product, int64_t count) {
  if constexpr (Width > kLanes) {
    if (product.channels <= Width - kLanes)
      return write_planes<Width - kLanes>(operands, product, count);
  }
  const ConvolutionShape& shape = product.shape;
  const int64_t plane = pixels_of(shape);
  for (int64_t done = 0, run = 0; done < count; done += run) {
    const int64_t image = (product.first_pixel + done) / plane;
    const int64_t pixel = (product.first_pixel + done) % plane;
    run = min(count - done, plane - pixel);
    const int lanes = static_cast<int>(min<int64_t>(run, kLanes));
    for (int64_t c = 0; c < product.channels; c += 4) {
      const int64_t channel = product.first_channel + c;
      const int64_t channels = min<int64_t>(product.channels - c, 4);
      const int64_t index = (image * shape.groups * shape.outputs + channel) * plane + pixel;
      Finish finishes[4];
      for (int64_t i = 0; i < channels; ++i) finishes[i] = Finish(shape, operands, channel + i);
      const auto write = [&](int64_t at, int64_t count, int lanes) __attribute__((always_inline)) {
        const float* from = product.sums + (done + at) * Width + c;
        Vec four[4];
        read_across([&](int lane) { return from + lane * Width; }, four);
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < count) finishes[i].write(index + i * plane + at, four[i], lanes);
        }
      };
      int64_t at = 0;
      for (; channels == 4 && at + kLanes <= run; at += kLanes) write(at, 4, kLanes);
      // The last vector overlaps the one before it.
      for (; at < run; at += kLanes) write(min(at, run - lanes), channels, lanes);
    }
  }
}

bool convolve(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t begin,
              int64_t end) {
  const Grid grid(shape);
  const Box largest = grid.boxes[0];
  const int64_t sum_floats = (largest.pixels + kLanes) * kStrip;
  const int64_t weight_floats = grid.batch * grid.depth * kStrip;
  const Patch largest_patch = patch_of(shape, largest, 0);
  const int64_t patch_floats = largest_patch.floats();
  Passes passes(shape, largest.pixels, largest_patch.most_teams());
  float* sums = scratch_floats(sum_floats + weight_floats + patch_floats + passes.floats());
  float* weights = sums + sum_floats;
  float* patch_room = weights + weight_floats;

  // Cells are numbered by batch, box and strip. What the last one prepared often serves the next.
  int64_t packed[kMostStrips];
  for (int64_t slot = 0; slot < grid.batch; ++slot) packed[slot] = -1;
  int64_t last_box = -1;
  int64_t last_group = -1;
  Box box{};
  const float* patch = nullptr;
  for (; begin < end; ++begin) {
    const int64_t slot = begin % grid.batch;
    const int64_t box_index = begin / grid.batch % grid.boxes.count();
    const int64_t strip = begin / grid.batch / grid.boxes.count() * grid.batch + slot;
    if (strip >= grid.strips) continue;
    const int64_t group = strip / grid.group_strips;
    if (box_index != last_box || group != last_group) {
      box = grid.boxes[box_index];
      const Patch source = patch_of(shape, box, group);
      patch = source.read(operands.input, patch_room);
      if (box_index != last_box) passes.list(source, patch_room + patch_floats);
      last_box = box_index;
      last_group = group;
    }
    const int64_t first = strip % grid.group_strips * kStrip;
    const int64_t channels = min(kStrip, shape.outputs - first);
    float* own = weights + slot * grid.depth * kStrip;
    if (operands.packed == nullptr && packed[slot] != strip) {
      pack(shape, operands.weight + group * shape.outputs * grid.depth, first, channels, own);
      packed[slot] = strip;
    }
    const int64_t channel = group * shape.outputs + first;
    Prefetcher ahead;
    const float* filters =
        operands.packed != nullptr ? operands.packed + strip * strip_floats(shape) : own;
    PatchProduct product{shape, patch, filters, sums, box.first_pixel, channel, channels, ahead};
    if (shape.channels_last) {
      for (int64_t c = 0; c < channels; c += kLanes) {
        product.finishes[c / kLanes] = Finish(shape, operands, channel + c,
                                              static_cast<int>(min<int64_t>(channels - c, kLanes)));
      }
    } else if (box.count[0] == 1 && grid.boxes.count() > 1) {
      const int64_t plane = box.first[0] * (shape.groups * shape.outputs - 1) + channel;
      ahead.aim(operands.out + plane * pixels_of(shape) + box.first_pixel, channels, box.pixels,
                pixels_of(shape), Prefetcher::kInterval * divide_up(box.pixels, 6));
    }
    passes.multiply(product);
    if (!shape.channels_last) write_planes(operands, product, box.pixels);
  }
  return true;
}

}  // namespace

ConvolutionMethod packed_method(const ConvolutionShape& shape) {
  const Grid grid(shape);
  const Box box = grid.boxes[0];
  const Patch patch = patch_of(shape, box, 0);
  const auto pixels = static_cast<double>(shape.images * pixels_of(shape));
  const auto depth = static_cast<double>(grid.depth);
  // The first box has more than its share of the padding, and one in the middle less.
  const Box middle = grid.boxes[grid.boxes.count() / shape.images / 2];
  const double taps = (patch.work() + 2 * patch_of(shape, middle, 0).work()) /
                      static_cast<double>(box.pixels + 2 * middle.pixels);
  const int64_t whole = divide_up(shape.outputs, kLanes);
  // A tile that is one vector wide waits for its loads.
  const double vectors = takes_dots(shape)
                             ? static_cast<double>(shape.outputs + 2) / kLanes
                             : static_cast<double>(whole) + (whole % kPanelVectors == 1 ? 0.2 : 0);
  const bool is_transposable = shape.width.stride == 1 && shape.width.step <= shape.width.window;
  const double copying = shape.channel_stride == 1 ? 3.0 / kLanes
                         : is_transposable         ? 8.0 / min<int64_t>(shape.inputs, kLanes)
                                                   : 3.0;
  const int64_t copies =
      grid.boxes.count() == 1 ? 1 : grid.boxes.count() * divide_up(grid.group_strips, grid.batch);
  const double terms = taps * static_cast<double>(shape.inputs);
  const double cost =
      vectors * (pixels * (terms + (shape.channels_last ? 8 : 12)) +
                 (shape.weight_is_frozen ? 4 : 16) * depth) +
      (takes_dots(shape) ? 30 : 4) * pixels +
      (patch.is_copied() ? copying * static_cast<double>(copies * patch.floats()) : 0);
  const Packing packing{pack_strips, sizes_of_weight(shape), grid.strips * strip_floats(shape)};
  return {"packed", convolve, grid.batches * grid.boxes.count() * grid.batch, cost,
          shape.weight_is_frozen ? packing : Packing()};
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
