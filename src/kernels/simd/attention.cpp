// Attention for one band of queries. Keys come a block at a time and the softmax is kept up to
// date as they do, so the scratch memory does not grow with the length of the sequence.
#include "kernels/attention.h"

#include "kernels/scratch.h"
#include "kernels/simd/dots.h"
#include "kernels/simd/tile.h"
#include "kernels/simd/transpose.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

namespace {

using std::int64_t;

constexpr int64_t kKeysPerBlock = 128;
constexpr int kMostQueries = 128;
// A block of values is asked for ahead of its use if it has more floats than this.
constexpr int64_t kFetchedAhead = 1024;
constexpr float kHidden = -__builtin_inff();
// An exponential is one long chain of dependent steps, so this many are worked on side by side.
constexpr int kTogether = 4;

static_assert(kKeysPerBlock / kLanes % kTogether == 0 && kMostQueries % kPanelColumns == 0);

// The exponentials of numbers that are not positive. What is too small to be normal becomes zero.
template <int Count>
SLIPSTREAM_INLINE void exponentiate(Vec (&x)[Count]) {
  // Adding this rounds to an integer, and leaves the exponent of its power of two in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kSeries[] = {0.00836627185F, 0.0416674353F, 0.166665465F, 0.49999997F, 1, 1};
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
  Vec power[Count];
  Vec series[Count];
  SLIPSTREAM_UNROLL
  for (int i = 0; i < Count; ++i) {
    const IntVec vanishes = x[i] < -87.0F;
    x[i] = vanishes ? Vec{} : x[i];
    const Vec rounded = fma(x[i], broadcast(1.44269502F), broadcast(kRounder));
    const Vec n = rounded - kRounder;
    power[i] = vanishes ? Vec{} : reinterpret_cast<Vec>(reinterpret_cast<Bits>(rounded) << 23);
    x[i] = fma(n, broadcast(-1.42860677e-6F), fma(n, broadcast(-0.693145751953125F), x[i]));
    series[i] = broadcast(0.00138706958F);
  }
  SLIPSTREAM_UNROLL
  for (const float coefficient : kSeries) {
    SLIPSTREAM_UNROLL
    for (int i = 0; i < Count; ++i) series[i] = fma(series[i], x[i], broadcast(coefficient));
  }
  SLIPSTREAM_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = series[i] * power[i];
}

// Turns `count` vectors of scores, `step` floats apart, into weights. Returns their sum.
Vec weigh(float* scores, int64_t count, int64_t step, Vec shift) {
  Vec total{};
  for (; count > 0; count -= kTogether, scores += kTogether * step) {
    Vec x[kTogether];
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kTogether; ++i) x[i] = load(scores + i * step) - shift;
    exponentiate(x);
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kTogether; ++i) store(scores + i * step, x[i]);
    total += (x[0] + x[1]) + (x[2] + x[3]);
  }
  return total;
}

// The softmax so far, with one lane for each query. A weight is exp(score - shift).
struct Softmax {
  // Takes in the largest scores of a block, and returns the shift for that block. It is zero for a
  // query that has seen no key, whose weights then come out as zero and not NaN.
  SLIPSTREAM_INLINE Vec raise_peak(Vec block_peak, bool is_first) {
    const Vec raised = is_first ? block_peak : max(peak, block_peak);
    const Vec shift = raised == kHidden ? Vec{} : raised;
    if (is_first) {
      total = Vec{};
    } else {
      Vec fall[] = {peak - shift};
      exponentiate(fall);
      total *= decay = fall[0];
    }
    peak = raised;
    return shift;
  }

  // The sums of a query that has seen no key are zero, and so is its total.
  SLIPSTREAM_INLINE Vec normaliser(const AttentionShape& shape) const {
    return 1.0F / (total == 0.0F ? broadcast(shape.nan_if_blind ? 0 : 1) : total);
  }

  Vec peak;
  Vec total;
  Vec decay;  // the factor by which the last block has shrunk the weights before it
};

// Some neighbouring queries of one head. `operands` start at the first of them, but for the mask.
struct Band {
  const AttentionShape& shape;
  AttentionOperands operands;
  int64_t first;
  int64_t queries;
  int64_t keys;  // Those that any of the queries may see.
};

void bools_to_addends(const std::uint8_t* __restrict from, int64_t stride, int64_t count,
                      float* __restrict to) {
  constexpr int kRun = 32;  // A fixed length, which the compiler vectorises.
  int64_t i = 0;
  for (; stride == 1 && i + kRun <= count; i += kRun) {
    for (int j = 0; j < kRun; ++j) to[i + j] = from[i + j] != 0 ? 0 : kHidden;
  }
  // A table, since a branch on a mask is hard to predict.
  static constexpr float kAddends[] = {kHidden, 0};
  for (; i < count; ++i) to[i] = kAddends[from[i * stride] != 0 ? 1 : 0];
}

struct MaskBlock {
  const float* data = nullptr;
  MatrixStrides strides;
};

// The `count` queries of a band from its `first` on.
Band part_of(const Band& band, int64_t first, int64_t count) {
  Band part{band.shape, band.operands, band.first + first, count, band.keys};
  part.operands.query += first * band.shape.query.row;
  part.operands.out += first * band.shape.out.row;
  if (band.shape.causal) part.keys = min(band.keys, part.first + count);
  return part;
}

// What the mask adds to the band's scores for `count` keys from `key` on. The keys of a query are
// adjacent. `space` holds kKeysPerBlock floats for each query, in case they need converting.
MaskBlock read_mask(const Band& band, int64_t key, int64_t count, float* space) {
  const HeadStrides& strides = band.shape.mask;
  if (band.shape.mask_kind == MaskKind::None) return {};
  const int64_t start = band.first * strides.row + key * strides.column;
  const auto* floats = static_cast<const float*>(band.operands.mask);
  const auto* bools = static_cast<const std::uint8_t*>(band.operands.mask);
  const bool is_float = band.shape.mask_kind == MaskKind::Float;
  if (is_float && strides.column == 1) return {floats + start, {strides.row, 1}};

  const bool shared = strides.row == 0;
  for (int64_t query = 0; query < (shared ? 1 : band.queries); ++query) {
    const int64_t from = start + query * strides.row;
    float* to = space + query * kKeysPerBlock;
    if (is_float) {
      for (int64_t i = 0; i < count; ++i) to[i] = floats[from + i * strides.column];
    } else {
      bools_to_addends(bools + from, strides.column, count, to);
    }
  }
  return {space, {shared ? 0 : kKeysPerBlock, 1}};
}

// ---- Many queries: one lane each ----
//
// Queries, scores and sums are transposed panels. Keys and values are read where they lie, and
// the softmax needs no work across lanes.

// Multiplies one vector of each of a panel's rows.
void scale_lanes(float* first, int64_t rows, int64_t width, Vec factor) {
  for (int64_t row = 0; row < rows; ++row, first += width) store(first, load(first) * factor);
}

// Replaces `count` vectors, `step` floats apart, with `score(i, vector)`. Returns the largest.
template <class Score>
SLIPSTREAM_INLINE Vec score_lanes(float* scores, int64_t count, int64_t step, Score score) {
  Vec peaks[kTogether];
  SLIPSTREAM_UNROLL
  for (Vec& peak : peaks) peak = broadcast(kHidden);
  const auto take = [&](int64_t i, Vec& peak) __attribute__((always_inline)) {
    const Vec value = score(i, load(scores + i * step));
    store(scores + i * step, value);
    peak = max(peak, value);
  };
  int64_t i = 0;
  for (; i + kTogether <= count; i += kTogether) {
    SLIPSTREAM_UNROLL
    for (int j = 0; j < kTogether; ++j) take(i + j, peaks[j]);
  }
  for (; i < count; ++i) take(i, peaks[0]);
  for (; i % kTogether != 0; ++i) store(scores + i * step, broadcast(kHidden));
  return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
}

// A panel of queries. Its scores are few enough to stay in the first-level cache.
struct QueryPanel {
  const Band& band;
  int64_t width;
  float* queries;
  float* sums;
  Softmax* softmax;  // one for each vector
};

// Turns the products for `count` keys from `key` on into weights, in place, and shrinks the sums
// to match. The mask needs twice as much `space` as there are scores.
void weigh_panel(const QueryPanel& panel, int64_t key, int64_t count, float* scores, float* space) {
  const Band& band = panel.band;
  const int64_t width = panel.width;
  const MaskBlock mask = read_mask(band, key, count, space + width * kKeysPerBlock);
  const bool is_shared = mask.strides.row == 0;
  if (!is_shared) transpose_in(mask.data, mask.strides, band.queries, count, space);
  const Vec scale = broadcast(band.shape.scale);
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    // Under a causal mask, lane i sees the keys of this block up to `diagonal` + i.
    const int64_t diagonal = band.shape.causal ? band.first + lane - key : count;
    const auto plain = [=](int64_t /*i*/, Vec product) { return product * scale; };
    const auto masked = [=](int64_t i, Vec product) {
      return product * scale +
             (is_shared ? broadcast(mask.data[i]) : load(space + i * width + lane));
    };
    const auto causal = [=](int64_t i, Vec product) {
      const Vec score = mask.data != nullptr ? masked(i, product) : plain(i, product);
      return lane_indices() < static_cast<int>(i - diagonal) ? broadcast(kHidden) : score;
    };
    const Vec peak = diagonal < count - 1   ? score_lanes(scores + lane, count, width, causal)
                     : mask.data != nullptr ? score_lanes(scores + lane, count, width, masked)
                                            : score_lanes(scores + lane, count, width, plain);
    Softmax& softmax = panel.softmax[lane / kLanes];
    const Vec shift = softmax.raise_peak(peak, key == 0);
    softmax.total += weigh(scores + lane, count, width, shift);
    if (key > 0) scale_lanes(panel.sums + lane, band.shape.value_width, width, softmax.decay);
  }
}

void write_panel(const QueryPanel& panel) {
  const Band& band = panel.band;
  const AttentionShape& shape = band.shape;
  float* out = band.operands.out;
  for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
    scale_lanes(panel.sums + lane, shape.value_width, panel.width,
                panel.softmax[lane / kLanes].normaliser(shape));
  }
  if (shape.out.column == 1) {
    transpose_out(panel.sums, band.queries, shape.value_width, {out, shape.out.row, nullptr, 0});
    return;
  }
  for (int64_t column = 0; column < shape.value_width; ++column) {
    for (int64_t query = 0; query < band.queries; ++query) {
      out[query * shape.out.row + column * shape.out.column] =
          panel.sums[column * panel.width + query];
    }
  }
}

void copy_rows(const float* from, int64_t from_row, int64_t rows, int64_t width, float* to,
               int64_t to_row) {
  for (; rows > 0; --rows, from += from_row, to += to_row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store(to + i, load_up_to(from + i, static_cast<int>(min<int64_t>(width - i, kLanes))));
    }
  }
}

// Each block of keys and values serves all panels of the band while it is in cache.
void attend_many(const Band& whole) {
  const AttentionShape& shape = whole.shape;
  const float* keys = whole.operands.key;
  const float* values = whole.operands.value;
  const int64_t widths = shape.key_width + shape.value_width;
  constexpr int64_t kScores = kPanelColumns * kKeysPerBlock;
  // Rows that are a multiple of several cache lines apart fall in few of the cache's sets. Many
  // queries gain from a copy whose rows are an odd number of lines apart.
  const bool copies_values = whole.queries >= kMostQueries / 2 && whole.keys >= kKeysPerBlock &&
                             shape.value.column == 1 && shape.value.row % 64 == 0;
  const int64_t copy_row = copies_values ? round_up(shape.value_width + 16, 32) - 16 : 0;
  float* copy = scratch_floats(kKeysPerBlock * copy_row + 3 * kScores +
                               round_up(whole.queries, kLanes) * widths);
  float* scores = copy + kKeysPerBlock * copy_row;
  Softmax softmax[kMostQueries / kLanes];
  Prefetcher ahead;

  for (int64_t key = 0; key == 0 || key < whole.keys; key += kKeysPerBlock) {
    const float* block = values + key * shape.value.row;
    bool is_copied = false;
    for (int64_t first = 0; first < whole.queries; first += kPanelColumns) {
      const Band band = part_of(whole, first, min<int64_t>(kPanelColumns, whole.queries - first));
      if (key > 0 && key >= band.keys) continue;
      const int64_t width = round_up(band.queries, kLanes);
      float* queries = scores + 3 * kScores + first * widths;
      const QueryPanel panel{band, width, queries, queries + width * shape.key_width,
                             softmax + first / kLanes};
      if (key == 0) {
        transpose_in(band.operands.query, {shape.query.row, shape.query.column}, band.queries,
                     shape.key_width, queries);
      }
      const int64_t count = min(kKeysPerBlock, band.keys - key);
      const int64_t next = key + kKeysPerBlock;
      if (first == 0 && shape.value.column == 1 && count * shape.value_width > kFetchedAhead) {
        ahead.aim(block, count, shape.value_width, shape.value.row,
                  (shape.key_width + 1) * tile_count(count, width));
      }
      multiply_tiles({keys + key * shape.key.row, shape.key.row, shape.key.column, queries, width,
                      shape.key_width, nullptr, 0, scores, width},
                     count, width, ahead);
      weigh_panel(panel, key, count, scores, scores + kScores);
      if (first + band.queries == whole.queries && shape.key.column == 1 && next < band.keys) {
        ahead.aim(keys + next * shape.key.row, min(kKeysPerBlock, band.keys - next),
                  shape.key_width, shape.key.row, count * tile_count(shape.value_width, width));
      }
      if (copies_values && !is_copied) {
        copy_rows(block, shape.value.row, min(kKeysPerBlock, whole.keys - key), shape.value_width,
                  copy, copy_row);
        is_copied = true;
      }
      multiply_tiles({copies_values ? copy : block, shape.value.column,
                      copies_values ? copy_row : shape.value.row, scores, width, count,
                      key > 0 ? panel.sums : nullptr, width, panel.sums, width},
                     shape.value_width, width, ahead);
      if (next >= band.keys) write_panel(panel);
    }
  }
}

// ---- Few queries: one row each, as when decoding ----

// Scales and masks one query's products, hides all from `visible` to `padded`, and returns the
// peak.
float score_row(float* scores, int64_t visible, int64_t padded, float scale, const float* mask) {
  Vec peak = broadcast(kHidden);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const int count = static_cast<int>(min<int64_t>(visible - i, kLanes));
    Vec score = broadcast(kHidden);
    if (count > 0) {
      Vec seen = load_up_to(scores + i, count) * scale;
      if (mask != nullptr) seen += load_up_to(mask + i, count);
      score = lane_indices() < count ? seen : score;
    }
    store(scores + i, score);
    peak = max(peak, score);
  }
  return max_lanes(peak);
}

// Turns the products for `count` keys from `key` on into weights, in place.
void weigh_rows(const Band& band, int64_t key, int64_t count, MaskBlock mask, float* scores,
                Softmax& softmax) {
  const int64_t padded = round_up(count, int64_t{kTogether} * kLanes);
  Vec peaks = broadcast(kHidden);
  for (int query = 0; query < band.queries; ++query) {
    const int64_t visible = band.shape.causal ? min(count, band.first + query + 1 - key) : count;
    peaks[query] = score_row(scores + query * kKeysPerBlock, visible, padded, band.shape.scale,
                             mask.data + query * mask.strides.row);
  }
  const Vec shifts = softmax.raise_peak(peaks, key == 0);
  for (int query = 0; query < band.queries; ++query) {
    softmax.total[query] += sum_lanes(
        weigh(scores + query * kKeysPerBlock, padded / kLanes, kLanes, broadcast(shifts[query])));
  }
}

// Multiplies each of the band's rows of output by its own lane of `factors`.
void scale_rows(const Band& band, Vec factors) {
  for (int query = 0; query < band.queries; ++query) {
    float* row = band.operands.out + query * band.shape.out.row;
    for (int64_t i = 0; i < band.shape.value_width; i += kLanes) {
      const int count = static_cast<int>(min<int64_t>(band.shape.value_width - i, kLanes));
      store_up_to(row + i, load_up_to(row + i, count) * factors[query], count);
    }
  }
}

void attend_few(const Band& band) {
  const AttentionShape& shape = band.shape;
  const AttentionOperands& at = band.operands;
  float* scores = scratch_floats(2 * band.queries * kKeysPerBlock);
  float* mask_space = scores + band.queries * kKeysPerBlock;
  Softmax softmax{};
  Prefetcher idle;

  for (int64_t key = 0; key == 0 || key < band.keys; key += kKeysPerBlock) {
    const int64_t count = min(kKeysPerBlock, band.keys - key);
    multiply_dots<float>({at.query, shape.query.row, at.key + key * shape.key.row, shape.key.row,
                          shape.key_width, nullptr, 0, scores, kKeysPerBlock},
                         band.queries, count);
    weigh_rows(band, key, count, read_mask(band, key, count, mask_space), scores, softmax);
    if (key > 0) scale_rows(band, softmax.decay);
    multiply_tiles({scores, kKeysPerBlock, 1, at.value + key * shape.value.row, shape.value.row,
                    count, key > 0 ? at.out : nullptr, shape.out.row, at.out, shape.out.row},
                   band.queries, shape.value_width, idle);
  }
  scale_rows(band, softmax.normaliser(shape));
}

}  // namespace

// A wide band reads the keys and values fewer times. Narrow ones are easier to share out.
int64_t queries_per_band(const AttentionShape& shape) {
  return shape.queries <= 512 ? kMostQueries / 2 : kMostQueries;
}

void attend(const AttentionShape& shape, const AttentionOperands& head, int64_t band) {
  const int64_t first = band * queries_per_band(shape);
  const int64_t queries = min(queries_per_band(shape), shape.queries - first);
  const Band part = part_of({shape, head, 0, shape.queries, shape.keys}, first, queries);
  const bool rows_are_dense = shape.query.column == 1 && shape.key.column == 1 &&
                              shape.value.column == 1 && shape.out.column == 1;
  // A row for each query costs more to set up, but leaves no lanes idle.
  const bool few = queries < 4 || (2 * queries <= kLanes && part.keys >= kTogether * kLanes);
  (rows_are_dense && few ? attend_few : attend_many)(part);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
