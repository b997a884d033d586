// Depthwise convolutions and pools with vectors along a row. A cell is a band of rows in one plane
// of one channel.
#include "kernels/simd/channelwise.h"

#include "kernels/scratch.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/quads.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// Vectors that are worked on side by side, to hide the latency of each step.
constexpr int kChains = 4;
// The same for square windows of a known size: as many as fit in registers beside a column of taps.
constexpr int kRowsTogether = 7;

SLIPSTREAM_INLINE int64_t extent(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.step + (axis.window - 1) * axis.dilation + 1;
}

// The input of a band is staged with its padding, and stays in the first-level cache.
struct Bands {
  static constexpr int64_t kFloats = 4096;

  explicit Bands(const ConvolutionShape& shape)
      : pitch(round_up(shape.width.padding, kLanes) +
              round_up(extent(shape.width, max<int64_t>(shape.width.output, kLanes)) + 3, kLanes)),
        rows(even_piece(
            shape.height.output,
            round_up(1 + kFloats / pitch / shape.height.step / shape.depth.window, kRowsTogether),
            kRowsTogether)),
        count(divide_up(shape.height.output, rows)) {}

  int64_t pitch;
  int64_t rows;
  int64_t count;
};

// Copies `rows` rows from `top` on. The padding beside them is there already.
SLIPSTREAM_INLINE void stage_rows(const ConvolutionShape& shape, const float* plane, int64_t top,
                                  int64_t rows, Vec neutral, float* to, int64_t pitch) {
  const WindowAxis& width = shape.width;
  const int64_t count = min(width.input, extent(width, width.output) - width.padding);
  const int64_t stride = width.stride;
  const int64_t row_stride = shape.height.stride;
  const int64_t height = shape.height.input;
  for (int64_t y = top; y < top + rows && count > 0; ++y, to += pitch) {
    if (y < 0 || y >= height) {
      for (int64_t x = 0; x < count; x += kLanes) store(to + x, neutral);
      continue;
    }
    const float* from = plane + y * row_stride;
    if (stride != 1) {
      for (int64_t x = 0; x < count; ++x) to[x] = from[x * stride];
    } else if (count < kLanes) {
      const int lanes = static_cast<int>(count);
      store(to, lane_indices() < lanes ? load_first(from, lanes) : neutral);
    } else {
      for (int64_t x = 0; x + kLanes < count; x += kLanes) store(to + x, load(from + x));
      store(to + count - kLanes, load(from + count - kLanes));
    }
  }
}

// Every `Step`-th float, or for a `Step` of zero every `step`-th. For a `Step` of two the lanes are
// in the order that is cheapest to reach, and `in_order` puts that right.
template <int Step>
SLIPSTREAM_INLINE Vec load_every(const float* from, [[maybe_unused]] int64_t step) {
  if constexpr (Step == 1) return load(from);
  if constexpr (Step == 2) return shuffle_quads<0, 2, 4, 6>(load(from), load(from + kLanes));
  Vec value;
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = from[lane * step];
  return value;
}

template <int Step>
SLIPSTREAM_INLINE Vec in_order(Vec value) {
#define SLIPSTREAM_PAIR(i) \
  (i) * 2 % kLanes + (i) * 2 / kLanes * 2, (i) * 2 % kLanes + (i) * 2 / kLanes * 2 + 1
#define SLIPSTREAM_GROUP(i) SLIPSTREAM_PAIR(i), SLIPSTREAM_PAIR((i) + 2)
  return Step == 2 ? SLIPSTREAM_SHUFFLE(value, value, SLIPSTREAM_GROUP) : value;
#undef SLIPSTREAM_GROUP
#undef SLIPSTREAM_PAIR
}

// Some staged rows, and where their results go. Each tap in depth has a plane of them.
struct Band {
  const float* staged;
  int64_t pitch;
  int64_t planes;
  int64_t plane_floats;
  const float* weights;
  int64_t rows;
  int64_t index;  // of the first result
  int64_t end;    // of the results that this thread has yet to write
};

// Each vector that is read serves all the rows whose windows hold it.
template <int Step, int Window>
SLIPSTREAM_INLINE void take_square(const float* corner, int64_t pitch, const float* square,
                                   Vec (&totals)[kRowsTogether]) {
#pragma GCC unroll 1
  for (int x = 0; x < Window; ++x) {
    Vec weights[Window];
    SLIPSTREAM_UNROLL
    for (int y = 0; y < Window; ++y) weights[y] = broadcast(square[y * Window + x]);
    const float* from = corner + x;
    SLIPSTREAM_UNROLL
    for (int y = 0; y < (kRowsTogether - 1) * Step + Window; ++y) {
      Vec value = load_every<Step>(from, Step);
      from += pitch;
      // One address and one load, where the compiler would keep many of each.
      asm("" : "+r"(from), SLIPSTREAM_VECTOR_REGISTER(value));
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kRowsTogether; ++i) {
        const int tap = y - i * Step;
        if (tap >= 0 && tap < Window) totals[i] = fma(value, weights[tap], totals[i]);
      }
    }
  }
}

// For a square window of weights, with the same step both ways.
template <int Step, int Window>
SLIPSTREAM_INLINE void slide_square(int64_t width, const Band& band, const Finish& finish) {
  const int64_t pitch = band.pitch;
  const int64_t last = max<int64_t>(width - kLanes, 0);
  for (int64_t row = 0; row < band.rows; row += kRowsTogether) {
    const int64_t rows = min<int64_t>(band.rows - row, kRowsTogether);
    for (int64_t next = 0; next < width; next += kLanes) {
      const int64_t column = min(next, last);
      Vec totals[kRowsTogether];
      SLIPSTREAM_UNROLL
      for (Vec& total : totals) total = Vec{};
      for (int64_t z = 0; z < band.planes; ++z) {
        take_square<Step, Window>(
            band.staged + z * band.plane_floats + (row * pitch + column) * Step, pitch,
            band.weights + z * Window * Window, totals);
      }
      const int64_t index = band.index + row * width + column;
      if (rows == kRowsTogether && index + (rows - 1) * width + kLanes <= band.end) {
        SLIPSTREAM_UNROLL
        for (int i = 0; i < kRowsTogether; ++i)
          finish.write(index + i * width, in_order<Step>(totals[i]));
        continue;
      }
      Vec some[kRowsTogether];
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kRowsTogether; ++i) some[i] = totals[i];
      for (int64_t i = 0, at = index; i < rows; ++i, at += width) {
        finish.write(at, in_order<Step>(some[i]),
                     static_cast<int>(min<int64_t>(band.end - at, kLanes)));
      }
    }
  }
}

// One row of taps, which starts `at` floats after each of `from`.
template <Combine How, int Step>
SLIPSTREAM_INLINE void take_row(const WindowAxis& width, const float* const (&from)[kChains],
                                int64_t at, const float* weights, Vec (&totals)[kChains]) {
  const auto weight = [=](int64_t x) {
    return How == Combine::Weighted ? broadcast(weights[x]) : Vec{};
  };
  const int64_t step = width.step;
  if (Step == 0 && width.dilation == 1) {
    // The lanes lie far apart, but the taps of each are adjacent.
    for (int64_t x = 0; x < width.window; x += 4) {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kChains; ++i) {
        Vec four[4];
        read_across([&](int lane) { return from[i] + at + x + lane * step; }, four);
        SLIPSTREAM_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (x + j < width.window) totals[i] = take<How>(totals[i], four[j], weight(x + j));
        }
      }
    }
    return;
  }
  for (int64_t x = 0; x < width.window; ++x, at += width.dilation) {
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kChains; ++i) {
      totals[i] = take<How>(totals[i], load_every<Step>(from[i] + at, step), weight(x));
    }
  }
}

// For any window.
template <Combine How, int Step>
SLIPSTREAM_INLINE void slide(const ConvolutionShape& shape, const Band& band,
                             const Finish& finish) {
  const auto [staged, pitch, planes, plane_floats, weights, rows, index, end] = band;
  const int64_t width = shape.width.output;
  const int64_t step = Step != 0 ? Step : shape.width.step;
  const int64_t down = shape.height.window;
  const int64_t across = shape.width.window;
  const int64_t tap_row = pitch * shape.height.dilation;
  const int64_t row_step = shape.height.step * pitch;
  const int64_t last = max<int64_t>(width - kLanes, 0);
  // The chains take neighbouring rows if there are several, and otherwise neighbouring vectors.
  // Those that have none left repeat the last.
  const bool by_rows = rows > 1;
  for (int64_t row = 0; row < rows; row += kChains) {
    for (int64_t next = 0; next < width; next += by_rows ? kLanes : kChains * kLanes) {
      const float* from[kChains];
      int64_t to[kChains];
      Vec totals[kChains];
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kChains; ++i) {
        const int64_t y = min(row + i, rows - 1);
        const int64_t column = min(by_rows ? next : next + i * kLanes, last);
        from[i] = staged + y * row_step + column * step;
        to[i] = index + y * width + column;
        totals[i] = broadcast(kNeutral<How>);
      }
      for (int64_t z = 0; z < planes; ++z) {
        for (int64_t y = 0; y < down; ++y) {
          const float* taps =
              How == Combine::Weighted ? weights + (z * down + y) * across : nullptr;
          take_row<How, Step>(shape.width, from, z * plane_floats + y * tap_row, taps, totals);
        }
      }
      SLIPSTREAM_UNROLL
      for (int i = 0; i < kChains; ++i) {
        finish.write(to[i], conclude<How>(in_order<Step>(totals[i]), shape),
                     static_cast<int>(min<int64_t>(end - to[i], kLanes)));
      }
    }
  }
}

// The taps of one window that lie inside the input.
struct Taps {
  SLIPSTREAM_INLINE Taps(const WindowAxis& axis, int64_t index)
      : start(index * axis.step - axis.padding), end(axis.window) {
    while (first < end && start + first * axis.dilation < 0) ++first;
    while (first < end && start + (end - 1) * axis.dilation >= axis.input) --end;
  }

  int64_t start;
  int64_t first = 0;
  int64_t end;
};

// The last vector of a row overlaps the one before it. That of a short row runs on into the next,
// which is written later. A `Window` other than zero is the known size of a square one.
template <Combine How, int Step, int Window = 0>
bool along_rows(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t begin,
                int64_t end) {
  const Bands bands(shape);
  const WindowAxis& height = shape.height;
  const WindowAxis& depth = shape.depth;
  const int64_t plane_floats =
      extent(height, Window != 0 ? round_up(bands.rows, kRowsTogether) : bands.rows) * bands.pitch;
  const int64_t floats = depth.window * plane_floats;
  float* staged = scratch_floats(floats);
  const Vec neutral = broadcast(kNeutral<How>);
  for (int64_t at = 0; at < floats; at += kLanes) store(staged + at, neutral);
  staged += round_up(shape.width.padding, kLanes);

  const int64_t channels = shape.groups * shape.outputs;
  const int64_t limit =
      (end / bands.count * height.output + end % bands.count * bands.rows) * shape.width.output;
  int64_t band = begin % bands.count;
  int64_t z = begin / bands.count % depth.output;
  int64_t channel = begin / bands.count / depth.output % channels;
  int64_t image = begin / bands.count / depth.output / channels;
  for (; begin < end; ++begin) {
    const int64_t first = band * bands.rows;
    const int64_t rows = min(bands.rows, height.output - first);
    const int64_t source = shape.outputs == 1 ? channel : channel / shape.outputs;
    const float* volume =
        operands.input + image * shape.image_stride + source * shape.channel_stride;
    const Taps taps(depth, z);
    for (int64_t tap = taps.first; tap < taps.end; ++tap) {
      stage_rows(shape, volume + (taps.start + tap * depth.dilation) * depth.stride,
                 first * height.step - height.padding, extent(height, rows), neutral,
                 staged + (tap - taps.first) * plane_floats, bands.pitch);
    }
    const int64_t tap = (channel * depth.window + taps.first) * height.window * shape.width.window;
    const int64_t plane = (image * channels + channel) * depth.output + z;
    const Band rows_at{staged - shape.width.padding,
                       bands.pitch,
                       taps.end - taps.first,
                       plane_floats,
                       How == Combine::Weighted ? operands.weight + tap : nullptr,
                       rows,
                       (plane * height.output + first) * shape.width.output,
                       limit};
    const Finish finish(shape, operands, channel);
    if constexpr (Window != 0) {
      slide_square<Step, Window>(shape.width.output, rows_at, finish);
    } else {
      slide<How, Step>(shape, rows_at, finish);
    }
    if (++band < bands.count) continue;
    band = 0;
    if (++z < depth.output) continue;
    z = 0;
    if (++channel < channels) continue;
    channel = 0;
    ++image;
  }
  return true;
}

template <Combine How>
ConvolutionMethod method_for(const ConvolutionShape& shape) {
  const int64_t step = shape.width.step;
  auto run = step == 1 ? along_rows<How, 1> : step == 2 ? along_rows<How, 2> : along_rows<How, 0>;
  if constexpr (How == Combine::Weighted) {
    const WindowAxis& down = shape.height;
    const int64_t window = down.window == shape.width.window && down.step == step &&
                                   down.dilation == 1 && shape.width.dilation == 1 &&
                                   2 * down.output > kRowsTogether
                               ? down.window
                               : 0;
    if (window == 3 && step <= 2) run = step == 1 ? along_rows<How, 1, 3> : along_rows<How, 2, 3>;
    if (window == 5 && step <= 2) run = step == 1 ? along_rows<How, 1, 5> : along_rows<How, 2, 5>;
    if (window == 7 && step == 1) run = along_rows<How, 1, 7>;
  }
  const int64_t planes = shape.images * shape.groups * shape.outputs * shape.depth.output;
  return {"channelwise", run, planes * Bands(shape).count};
}

}  // namespace

ConvolutionMethod channelwise_method(const ConvolutionShape& shape) {
  if (shape.channels_last) return channelwise_last_method(shape);
  switch (shape.combine) {
    case Combine::Sum: return method_for<Combine::Sum>(shape);
    case Combine::Max: return method_for<Combine::Max>(shape);
    case Combine::Weighted: break;
  }
  return method_for<Combine::Weighted>(shape);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
