// Lanes that fall in the padding are read like any other and then cleared, unless that would reach
// outside the input's memory.
#include "kernels/simd/windows.h"

#include "kernels/simd/quads.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

SLIPSTREAM_INLINE int start_of(const WindowAxis& axis, int64_t index) {
  return static_cast<int>(index * axis.step - axis.padding);
}

SLIPSTREAM_INLINE IntVec inside(const WindowAxis& axis, IntVec starts, int64_t tap) {
  const IntVec positions = starts + static_cast<int>(tap * axis.dilation);
  return (positions >= 0) & (positions < static_cast<int>(axis.input));
}

SLIPSTREAM_INLINE Vec keep(Vec value, IntVec mask) {
  return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(value) & mask);
}

template <int Spacing>
SLIPSTREAM_INLINE Vec load_spaced(const float* from) {
#define SLIPSTREAM_EVEN(i) 2 * (i), 2 * (i) + 2, 2 * (i) + 4, 2 * (i) + 6
  return Spacing == 1 ? load(from)
                      : SLIPSTREAM_SHUFFLE(load(from), load(from + kLanes), SLIPSTREAM_EVEN);
#undef SLIPSTREAM_EVEN
}

SLIPSTREAM_INLINE int64_t reach(const WindowAxis& axis) { return (axis.input - 1) * axis.stride; }

}  // namespace

double gather_cost(const ConvolutionShape& shape) {
  const WindowAxis& width = shape.width;
  const int64_t step = width.step * width.stride;
  const double by_taps = 26.0 / static_cast<double>(min<int64_t>(width.window, 4)) + 2;
  const double uneven = width.dilation * width.stride == 1 ? by_taps
                        : shape.channel_stride == 1
                            ? 40.0 / static_cast<double>(min<int64_t>(shape.inputs, 4))
                            : 3 * kLanes;
  if (step > 2) return uneven;
  // A vector that holds the ends of two rows is evenly spaced only if the input's rows are as long.
  const bool rows_join = shape.height.step * shape.height.stride == width.output * step;
  const double split = rows_join || width.output % kLanes == 0
                           ? 0
                           : min(1.0, kLanes / static_cast<double>(width.output));
  return split * uneven + (1 - split) * (step == 2 ? 10 : 5);
}

// One row of taps, in some channels.
struct Windows::Row {
  int64_t at;
  IntVec inside;
  int64_t channels;
  WindowPanel to;
};

Windows::Windows(const ConvolutionShape& shape, const float* input, int64_t first_pixel)
    : shape_(shape),
      input_(input),
      span_((shape.images - 1) * shape.image_stride +
            (shape.groups * shape.inputs - 1) * shape.channel_stride + reach(shape.depth) +
            reach(shape.height) + reach(shape.width) + 1),
      image_(first_pixel / pixels_of(shape)),
      z_(first_pixel / (shape.width.output * shape.height.output) % shape.depth.output),
      y_(first_pixel / shape.width.output % shape.height.output),
      x_(first_pixel % shape.width.output) {}

inline void Windows::step_over(int64_t columns) {
  if ((x_ += columns) < shape_.width.output) return;
  x_ = 0;
  if (++y_ < shape_.height.output) return;
  y_ = 0;
  if (++z_ < shape_.depth.output) return;
  z_ = 0;
  ++image_;
}

inline int64_t Windows::next_offset() const {
  return image_ * shape_.image_stride + start_of(shape_.depth, z_) * shape_.depth.stride +
         start_of(shape_.height, y_) * shape_.height.stride +
         start_of(shape_.width, x_) * shape_.width.stride;
}

void Windows::advance(int count) {
  const WindowAxis& width = shape_.width;
  const int64_t step = width.step * width.stride;
  spacing_ = step == 1 || step == 2 ? static_cast<int>(step) : 0;
  lowest_ = highest_ = next_offset();
  for (int lane = 0; lane < count;) {
    const int run = static_cast<int>(min<int64_t>(count - lane, width.output - x_));
    const int64_t offset = next_offset();
    const IntVec along = lane_indices() - lane;
    const IntVec fresh = along >= 0;
    front_ = fresh ? IntVec{} + start_of(shape_.depth, z_) : front_;
    top_ = fresh ? IntVec{} + start_of(shape_.height, y_) : top_;
    const IntVec columns = min(max(along, IntVec{}), IntVec{} + (run - 1));
    left_ = fresh ? columns * static_cast<int>(width.step) + start_of(width, x_) : left_;
    for (int i = 0; i < run; ++i) offsets_[lane + i] = offset + i * step;
    if (offset != offsets_[0] + lane * step) spacing_ = 0;
    lowest_ = min(lowest_, offset);
    highest_ = max(highest_, offset + (run - 1) * step);
    lane += run;
    step_over(run);
  }
  for (int lane = count; lane < kLanes; ++lane) offsets_[lane] = offsets_[count - 1];
  if (spacing_ != 0) highest_ = lowest_ + spacing_ * kLanes - 1;
}

void Windows::aim_ahead(Prefetcher& ahead, int64_t count, int64_t first, int64_t channels,
                        int64_t steps) const {
  const WindowAxis& height = shape_.height;
  const WindowAxis& width = shape_.width;
  if (image_ == shape_.images || width.stride != 1 || channels <= 0) return;
  const int64_t skipped = max<int64_t>((height.window - 1) * height.dilation + 1 - height.step, 0);
  const int64_t start =
      max<int64_t>(next_offset() + first * shape_.channel_stride + skipped * height.stride, 0);
  const int64_t length = count * width.step * height.step;
  if (start + (channels - 1) * shape_.channel_stride + length > span_) return;
  ahead.aim(input_ + start, channels, length, shape_.channel_stride, steps);
}

inline bool Windows::may_read(int64_t at, int64_t floats) const {
  return at + lowest_ >= 0 && at + highest_ + floats <= span_;
}

Vec Windows::read_lanes(int64_t at, IntVec inside) const {
  Vec value{};
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (inside[lane] != 0) value[lane] = input_[at + offsets_[lane]];
  }
  return value;
}

// Where the lanes are evenly spaced. Up to `Taps` taps are taken from a channel before the next,
// since the rows of many channels may all fall in one set of the cache.
template <int Spacing, int Taps>
SLIPSTREAM_INLINE void Windows::gather_evenly(const Row& row) const {
  const WindowAxis& width = shape_.width;
  const int64_t stride = shape_.channel_stride;
  const int64_t step = row.to.channel_step;
  const int64_t tap_stride = width.dilation * width.stride;
  const int64_t tap_step = row.to.tap_step;
  for (int64_t tap = 0; tap < width.window; tap += Taps) {
    const int64_t count = width.window - tap;
    IntVec masks[Taps];
    SLIPSTREAM_UNROLL
    for (int i = 0; i < Taps; ++i) masks[i] = row.inside & inside(width, left_, tap + i);
    const float* from = input_ + (row.at + lowest_ + tap * tap_stride);
    float* to = row.to.data + tap * tap_step;
    for (int64_t c = row.channels; c > 0; --c, from += stride, to += step) {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Taps; ++i) {
        if (i == count) break;
        store(to + i * tap_step, keep(load_spaced<Spacing>(from + i * tap_stride), masks[i]));
      }
    }
  }
}

// From anywhere, reading only the lanes that are inside.
void Windows::gather_lanes(const Row& row) const {
  const WindowAxis& width = shape_.width;
  for (int64_t tap = 0; tap < width.window; ++tap) {
    const IntVec mask = row.inside & inside(width, left_, tap);
    int64_t at = row.at + tap * width.dilation * width.stride;
    float* to = row.to.data + tap * row.to.tap_step;
    for (int64_t c = row.channels; c > 0;
         --c, at += shape_.channel_stride, to += row.to.channel_step) {
      store(to, read_lanes(at, mask));
    }
  }
}

// Four taps at a time, where they are adjacent.
SLIPSTREAM_INLINE void Windows::gather_taps(const Row& row) const {
  const int64_t tap_step = row.to.tap_step;
  const int64_t stride = shape_.channel_stride;
  const int64_t step = row.to.channel_step;
  for (int64_t tap = 0; tap < shape_.width.window; tap += 4) {
    const int64_t count = shape_.width.window - tap;
    IntVec masks[4];
    SLIPSTREAM_UNROLL
    for (int i = 0; i < 4; ++i) masks[i] = row.inside & inside(shape_.width, left_, tap + i);
    const float* from = input_ + (row.at + tap + lowest_);
    int64_t offsets[kLanes];
    SLIPSTREAM_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = offsets_[lane] - lowest_;
    float* to = row.to.data + tap * tap_step;
    for (int64_t c = row.channels; c > 0; --c, from += stride, to += step) {
      asm("" : "+r"(from));  // or the compiler keeps an address for each lane
      Vec four[4];
      read_across([&](int lane) { return from + offsets[lane]; }, four);
      SLIPSTREAM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count) store(to + i * tap_step, keep(four[i], masks[i]));
      }
    }
  }
}

// Four channels at a time, where they are adjacent.
inline void Windows::gather_channels(const Row& row) const {
  const WindowAxis& width = shape_.width;
  for (int64_t tap = 0; tap < width.window; ++tap) {
    const IntVec mask = row.inside & inside(width, left_, tap);
    const int64_t step = row.to.channel_step;
    for (int64_t c = 0; c < row.channels; c += 4) {
      const int64_t count = row.channels - c;
      const int64_t at = row.at + tap * width.dilation * width.stride + c;
      float* to = row.to.data + tap * row.to.tap_step + c * step;
      if (!may_read(at, 4)) {
        for (int i = 0; i < min<int64_t>(count, 4); ++i) {
          store(to + i * step, read_lanes(at + i, mask));
        }
        continue;
      }
      Vec four[4];
      read_across([&](int lane) { return input_ + (at + offsets_[lane]); }, four);
      SLIPSTREAM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count) store(to + i * step, keep(four[i], mask));
      }
    }
  }
}

void Windows::gather(int64_t first, int64_t channels, WindowPanel to) const {
  const WindowAxis& depth = shape_.depth;
  const WindowAxis& height = shape_.height;
  const WindowAxis& width = shape_.width;
  const int64_t stride = shape_.channel_stride;
  const int64_t tap_stride = width.dilation * width.stride;
  // What a row of taps reads in one channel, with room to read four at a time.
  const int64_t floats = (width.window - 1) * tap_stride + (spacing_ != 0 ? 1 : 4);
  for (int64_t z = 0; z < depth.window; ++z) {
    const IntVec in_depth = inside(depth, front_, z);
    for (int64_t y = 0; y < height.window; ++y, to.data += width.window * to.tap_step) {
      Row row{
          first * stride + z * depth.dilation * depth.stride + y * height.dilation * height.stride,
          in_depth & inside(height, top_, y), channels, to};
      if (spacing_ == 0 && tap_stride != 1) {
        stride == 1 ? gather_channels(row) : gather_lanes(row);
        continue;
      }
      // The first and the last channels may be too near the ends of the input.
      const auto gather_with_care = [&](int64_t channel) {
        gather_lanes({row.at + channel * stride,
                      row.inside,
                      1,
                      {row.to.data + channel * to.channel_step, to.channel_step, to.tap_step}});
      };
      for (; row.channels > 0 && !may_read(row.at, floats); --row.channels) {
        gather_with_care(0);
        row.at += stride;
        row.to.data += to.channel_step;
      }
      while (row.channels > 0 && !may_read(row.at + (row.channels - 1) * stride, floats)) {
        gather_with_care(--row.channels);
      }
      if (row.channels == 0) continue;
      if (spacing_ == 0) gather_taps(row);
      if (spacing_ == 1) width.window == 1 ? gather_evenly<1, 1>(row) : gather_evenly<1, 4>(row);
      if (spacing_ == 2) gather_evenly<2, 4>(row);
    }
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
