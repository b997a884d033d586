// Convolutions with a 3x3 window by Winograd's F(2x2, 3x3), which takes 16 products for a square of
// four results and not 36. Its only factor is a half, so it is as accurate as the direct method.
// But it subtracts, which would turn an infinity into NaN: it gives up if a sum is not finite.
//
// A window's taps in depth count as further input channels, and both are called terms here.
// Each lane has a square. A cell is a strip of channels in a block of squares, and transforms the
// weights that it needs.
#include "kernels/convolution.h"
#include "kernels/scratch.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/panels.h"
#include "kernels/simd/quads.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

constexpr int kPoints = 16;
constexpr int64_t kWidestBlock = 64;
constexpr int64_t kDeepestWindow = 8;
constexpr int64_t kStrip = kStripColumns;
// Terms whose weights are transformed together.
constexpr int64_t kDepth = 64;
// Between the matrices of two points, so that they fall in different cache sets.
constexpr int64_t kSkew = 16;
constexpr int64_t kWeightPoint = kStrip * kDepth + kSkew;

// The shape whose windows are the 4x4 inputs of each square.
ConvolutionShape squares_of(ConvolutionShape shape) {
  const auto widen = [](WindowAxis& axis) {
    axis.output = divide_up(axis.output, 2);
    axis.window = 4;
    axis.step = 2;
  };
  widen(shape.height);
  widen(shape.width);
  return shape;
}

struct Grid {
  explicit Grid(const ConvolutionShape& squares)
      : count(squares.images * pixels_of(squares)),
        block(even_piece(count, kWidestBlock, kPanelColumns)),
        blocks(divide_up(count, block)),
        strips(divide_up(squares.outputs, kStrip)) {}

  int64_t count;
  int64_t block;
  int64_t blocks;
  int64_t strips;
};

SLIPSTREAM_INLINE void transform_inputs(Vec& a, Vec& b, Vec& c, Vec& d) {
  const Vec sum = b + c;
  a -= c;
  d = b - d;
  c -= b;
  b = sum;
}

// `panels` are those of the first point, and the others follow `point` floats apart.
void transform_block(const ConvolutionShape& squares, Windows& windows, int64_t group,
                     int64_t count, const Panels& panels, int64_t point) {
  constexpr int64_t kTerms = 2 * kDeepestWindow;
  Vec patches[kTerms][kPoints];
  const int64_t planes = squares.depth.window;
  const int64_t together = kTerms / planes;
  for (int64_t square = 0; square < count; square += kLanes) {
    windows.advance(static_cast<int>(min<int64_t>(count - square, kLanes)));
    // Terms are in the order of the weights.
    const int64_t width = panels.width_at(square);
    const int64_t channel_step = squares.weight_channels_last ? width : planes * width;
    const int64_t plane_step = squares.weight_channels_last ? squares.inputs * width : width;
    for (int64_t channel = 0; channel < squares.inputs; channel += together) {
      const int64_t channels = min(together, squares.inputs - channel);
      windows.gather(group * squares.inputs + channel, channels,
                     {reinterpret_cast<float*>(patches), planes * kPoints * kLanes, kLanes});
      for (int64_t z = 0; z < planes; ++z) {
        float* to = panels.lanes_at(square) + channel * channel_step + z * plane_step;
        for (int64_t c = 0; c < channels; ++c, to += channel_step) {
          Vec d[kPoints];
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kPoints; ++i) d[i] = patches[c * planes + z][i];
          SLIPSTREAM_UNROLL
          for (int i = 0; i < 4; ++i) transform_inputs(d[i], d[4 + i], d[8 + i], d[12 + i]);
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kPoints; i += 4) transform_inputs(d[i], d[i + 1], d[i + 2], d[i + 3]);
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kPoints; ++i) store(to + i * point, d[i]);
        }
      }
    }
  }
}

// The nine taps of `lanes` terms, from `channel` on, in one plane of the weights of one output.
SLIPSTREAM_INLINE void read_taps(const ConvolutionShape& shape, const float* weights,
                                 int64_t channel, int lanes, Vec (&taps)[9]) {
  if (shape.weight_channels_last) {
    SLIPSTREAM_UNROLL
    for (int i = 0; i < 9; ++i) taps[i] = load_up_to(weights + i * shape.inputs + channel, lanes);
    return;
  }
  const auto read = [&](auto start_of) __attribute__((always_inline)) {
    Vec four[4];
    read_across([&](int lane) { return start_of(lane) + 5; }, four);
    taps[8] = four[3];
    SLIPSTREAM_UNROLL
    for (int tap = 0; tap < 8; tap += 4) {
      read_across([&](int lane) { return start_of(lane) + tap; }, four);
      SLIPSTREAM_UNROLL
      for (int i = 0; i < 4; ++i) taps[tap + i] = four[i];
    }
  };
  const float* first = weights + 9 * channel;
  if (lanes == kLanes) return read([=](int lane) { return first + 9 * lane; });
  read([=](int lane) { return first + 9 * min(lane, lanes - 1); });
}

// to[point][output][term], for `depth` terms from `first` on.
void transform_weights(const ConvolutionShape& shape, const float* weights, int64_t outputs,
                       int64_t first, int64_t depth, float* to) {
  if (shape.weight_channels_last) {
    weights += first / shape.inputs * 9 * shape.inputs;
    first %= shape.inputs;
  }
  const int64_t filter = shape.inputs * taps_of(shape);
  for (int64_t output = 0; output < outputs; ++output, weights += filter, to += kDepth) {
    for (int64_t c = 0; c < depth; c += kLanes) {
      Vec g[9];
      read_taps(shape, weights, first + c, static_cast<int>(min<int64_t>(depth - c, kLanes)), g);
      const auto put_row = [&](int row, Vec left, Vec middle, Vec right)
                               __attribute__((always_inline)) {
                                 float* at = to + c + 4 * row * kWeightPoint;
                                 const Vec ends = (left + right) * 0.5F;
                                 store(at, left);
                                 store(at + kWeightPoint, fma(middle, broadcast(0.5F), ends));
                                 store(at + 2 * kWeightPoint, fma(middle, broadcast(-0.5F), ends));
                                 store(at + 3 * kWeightPoint, right);
                               };
      put_row(0, g[0], g[1], g[2]);
      put_row(3, g[6], g[7], g[8]);
      Vec plus[3];
      Vec minus[3];
      SLIPSTREAM_UNROLL
      for (int i = 0; i < 3; ++i) {
        const Vec ends = (g[i] + g[6 + i]) * 0.5F;
        plus[i] = fma(g[3 + i], broadcast(0.5F), ends);
        minus[i] = fma(g[3 + i], broadcast(-0.5F), ends);
      }
      put_row(1, plus[0], plus[1], plus[2]);
      put_row(2, minus[0], minus[1], minus[2]);
    }
  }
}

// Weights are transformed together only within a run of terms whose taps lie alike.
int64_t run_of(const ConvolutionShape& shape) {
  return shape.inputs * (shape.weight_channels_last ? 1 : shape.depth.window);
}

constexpr int64_t kWeightBlock = kPoints * kWeightPoint;

// Of a frozen weight, which has a block for each strip and each few terms.
int64_t strip_floats(const ConvolutionShape& shape) {
  const int64_t run = run_of(shape);
  return shape.inputs * shape.depth.window / run * divide_up(run, kDepth) * kWeightBlock;
}

void transform_all_weights(const Packing::Sizes& sizes, const float* weight, float* to) {
  const ConvolutionShape shape = shape_of_weight(sizes);
  const int64_t terms = shape.inputs * shape.depth.window;
  const int64_t run = run_of(shape);
  for (int64_t channel = 0, channels = 0; channel < shape.groups * shape.outputs;
       channel += channels) {
    channels = min(kStrip, shape.outputs - channel % shape.outputs);
    for (int64_t k = 0, depth = 0; k < terms; k += depth, to += kWeightBlock) {
      depth = min(kDepth, run - k % run);
      transform_weights(shape, weight + channel * 9 * terms, channels, k, depth, to);
    }
  }
}

// Stores a[0], b[0], a[1], b[1] and so on.
SLIPSTREAM_INLINE void store_interleaved(float* to, Vec a, Vec b) {
#define SLIPSTREAM_LOW(i) (i) / 2, (i) / 2 + kLanes, (i) / 2 + 1, (i) / 2 + 1 + kLanes
#define SLIPSTREAM_HIGH(i) SLIPSTREAM_LOW((i) + kLanes)
  store(to, SLIPSTREAM_SHUFFLE(a, b, SLIPSTREAM_LOW));
  store(to + kLanes, SLIPSTREAM_SHUFFLE(a, b, SLIPSTREAM_HIGH));
#undef SLIPSTREAM_LOW
#undef SLIPSTREAM_HIGH
}

// From `count` lanes of each point to the upper and the lower halves of their squares. Returns
// whether all are finite.
bool transform_sums(const float* sums, int64_t point, int64_t count, float* upper, float* lower) {
  Vec poison{};
  for (int64_t at = 0; at < count; at += kLanes) {
    Vec top[4];
    Vec bottom[4];
    SLIPSTREAM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto row = [&](int r) { return load(sums + (4 * r + i) * point + at); };
      top[i] = row(0) + (row(1) + row(2));
      bottom[i] = (row(1) - row(2)) - row(3);
    }
    const auto put = [&](float* to, const Vec(&m)[4]) __attribute__((always_inline)) {
      const Vec left = m[0] + (m[1] + m[2]);
      const Vec right = (m[1] - m[2]) - m[3];
      store_interleaved(to + 2 * at, left, right);
      return left + right;
    };
    poison = fma(put(upper, top) + put(lower, bottom), Vec{}, poison);
  }
  return sum_lanes(poison) == 0;
}

// Each row of squares is two rows of the result. `lower` is how far the lower halves follow.
void write_squares(const ConvolutionShape& shape, const ConvolutionOperands& operands, Sums sums,
                   int64_t lower, int64_t first, int64_t count) {
  const int64_t width = shape.width.output;
  const int64_t across = divide_up(width, 2);
  const int64_t down = divide_up(shape.height.output, 2);
  for (int64_t row = first / across, x = first % across; count > 0; ++row, x = 0) {
    const int64_t run = min(count, across - x);
    Sums half = sums;
    const int64_t top = row % down * 2;
    const int64_t plane = row / down;
    const int64_t above = plane % shape.depth.output * shape.height.output;
    for (int64_t y = top; y < min(top + 2, shape.height.output); ++y, half.data += lower) {
      write_pixels(shape, operands, half, plane / shape.depth.output, (above + y) * width + 2 * x,
                   min(2 * run, width - 2 * x));
    }
    sums.data += 2 * run;
    count -= run;
  }
}

bool convolve(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t begin,
              int64_t end) {
  const ConvolutionShape squares = squares_of(shape);
  const Grid grid(squares);
  const int64_t widest = round_up(grid.block, kLanes);
  const int64_t terms = shape.inputs * shape.depth.window;
  const int64_t run = run_of(shape);
  const int64_t input_point = round_up(terms * widest, 64) + kSkew;
  const int64_t sum_point = kStrip * widest + kSkew;
  float* weights = scratch_floats(kPoints * (kWeightPoint + sum_point + input_point));
  float* sums = weights + kPoints * kWeightPoint;
  float* inputs = sums + kPoints * sum_point;
  float* halves = weights;  // once the products are done
  static_assert(4 * kStrip * kWidestBlock < kPoints * kWeightPoint);
  const int64_t filter = 9 * terms;
  Prefetcher ahead;

  while (begin < end) {
    const int64_t group = begin / grid.strips / grid.blocks;
    const int64_t first = begin / grid.strips % grid.blocks * grid.block;
    const int64_t count = min(grid.block, grid.count - first);
    const int64_t rows = round_up(count, kLanes);
    Windows windows(squares, operands.input, first);
    transform_block(squares, windows, group, count, {inputs, rows, terms}, input_point);
    for (int64_t strip = begin % grid.strips; strip < grid.strips && begin < end;
         ++strip, ++begin) {
      const int64_t channel = group * shape.outputs + strip * kStrip;
      const int64_t left = shape.outputs - strip * kStrip;
      const int64_t channels = min(kStrip, left);
      const float* filters = operands.weight + channel * filter;
      const bool is_frozen = operands.packed != nullptr;
      const float* block =
          is_frozen ? operands.packed + (group * grid.strips + strip) * strip_floats(shape)
                    : weights;
      for (int64_t k = 0, depth = 0; k < terms; k += depth, block += is_frozen ? kWeightBlock : 0) {
        depth = min(kDepth, run - k % run);
        if (!is_frozen) transform_weights(shape, filters, channels, k, depth, weights);
        const int64_t next = k + depth < terms ? k + depth : 0;
        const int64_t steps = kPoints * depth * tile_count(channels, rows);
        if (next == 0 && channels == left) {
          windows.aim_ahead(ahead, count, group * shape.inputs, shape.inputs, steps);
        } else if (is_frozen) {
          ahead.aim(block + kWeightBlock, 1, kWeightBlock, kWeightBlock, steps);
        } else if (!shape.weight_channels_last) {
          ahead.aim(filters + (next > 0 ? 9 * next : channels * filter),
                    next > 0 ? channels : min(kStrip, left - channels),
                    9 * min(kDepth, terms - next), filter, steps);
        }
        for (int point = 0; point < kPoints; ++point) {
          multiply_terms({inputs + point * input_point, rows, terms}, k, depth,
                         block + point * kWeightPoint, {1, kDepth}, channels,
                         sums + point * sum_point, ahead);
        }
      }
      const int64_t lower = 2 * channels * rows;
      if (!transform_sums(sums, sum_point, channels * rows, halves, halves + lower)) return false;
      write_squares(shape, operands, {halves, 2 * rows, channel, channels}, lower, first, count);
    }
  }
  return true;
}

}  // namespace

ConvolutionMethod winograd_method(const ConvolutionShape& shape) {
  const auto suits = [](const WindowAxis& axis) {
    return axis.window == 3 && axis.step == 1 && axis.dilation == 1;
  };
  if (!suits(shape.height) || !suits(shape.width) || shape.depth.window > kDeepestWindow) return {};
  const ConvolutionShape squares = squares_of(shape);
  const Grid grid(squares);
  // The products, and then the three transforms.
  const int64_t terms = shape.inputs * shape.depth.window;
  const auto inputs = static_cast<double>(terms);
  const auto outputs = static_cast<double>(shape.outputs);
  const auto vectors = [](int64_t lanes) { return static_cast<double>(divide_up(lanes, kLanes)); };
  // Blocks that are mostly empty would only take up memory.
  const bool keeps =
      shape.weight_is_frozen && 2 * run_of(shape) >= kDepth && 2 * shape.outputs >= kStrip;
  // The transformed inputs of a block may not fit the second-level cache.
  const double transform = terms > 128 ? 220 : 80;
  const double cost =
      vectors(grid.count) *
          (kPoints * (inputs + 6) * outputs +
           (transform + kPoints * gather_cost(squares) * (shape.channel_stride == 1 ? 2.25 : 1.6)) *
               inputs +
           100 * outputs) +
      (keeps ? 30 : 80) * static_cast<double>(grid.blocks) * vectors(terms) * outputs;
  const Packing packing{transform_all_weights, sizes_of_weight(shape),
                        shape.groups * grid.strips * strip_floats(shape)};
  return {"winograd", convolve, shape.groups * grid.blocks * grid.strips, cost,
          keeps ? packing : Packing()};
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
