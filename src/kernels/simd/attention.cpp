// Attention for one band of queries. Keys come a block at a time and the softmax is kept up to
// date as they do, so the scratch memory does not grow with the length of the sequence.
#include "kernels/attention.h"

#include "kernels/scratch.h"
#include "kernels/simd/dots.h"
#include "kernels/simd/functions.h"
#include "kernels/simd/tile.h"
#include "kernels/simd/transpose.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

namespace {

using std::int64_t;

constexpr int64_t kKeysPerBlock = 128;
constexpr int kMostQueries = 64;
constexpr int kBandVectors = kMostQueries / kLanes;
constexpr float kHidden = -__builtin_inff();

static_assert(kBandVectors % kSideBySide == 0 && kKeysPerBlock / kLanes % kSideBySide == 0);

// Replaces `count` floats, aligned to a vector, with their exponentials.
void exponentiate(float* values, int64_t count) {
  apply_function(Op::Exp, reinterpret_cast<Vec*>(values), static_cast<int>(count / kLanes));
}

// The softmax so far, with one lane for each query. A weight is exp(score - shift).
struct Softmax {
  explicit Softmax(int64_t queries) : vectors(static_cast<int>(divide_up(queries, kLanes))) {
    for (int v = 0; v < round_up(vectors, kSideBySide); ++v) {
      peak[v] = broadcast(kHidden);
      total[v] = decay[v] = Vec{};
    }
  }

  // Takes in the largest scores of a block, and returns the shift for that block. It is zero for a
  // query that has seen no key, whose weights then come out as zero and not NaN.
  SLIPSTREAM_INLINE Vec raise_peak(int v, Vec block_peak) {
    const Vec raised = max(peak[v], block_peak);
    const Vec shift = raised == kHidden ? Vec{} : raised;
    decay[v] = peak[v] - shift;
    peak[v] = raised;
    return shift;
  }

  // After `raise_peak`: turns `decay` into the factor by which earlier weights have shrunk.
  void decay_totals() {
    apply_function(Op::Exp, decay, static_cast<int>(round_up(vectors, kSideBySide)));
    for (int v = 0; v < vectors; ++v) total[v] *= decay[v];
  }

  SLIPSTREAM_INLINE Vec normaliser(int v) const {
    return 1.0F / (total[v] == 0.0F ? broadcast(1) : total[v]);
  }

  int vectors;
  Vec peak[kBandVectors];
  Vec total[kBandVectors];
  Vec decay[kBandVectors];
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

// Turns the products for `count` keys from `key` on into weights, in place.
void weigh_panel(const Band& band, int64_t key, int64_t count, const float* mask, float* scores,
                 Softmax& softmax) {
  const int64_t width = int64_t{softmax.vectors} * kLanes;
  const int64_t padded = round_up(count, kSideBySide);
  const Vec scale = broadcast(band.shape.scale);
  for (int v = 0; v < softmax.vectors; ++v) {
    const int64_t lane = int64_t{v} * kLanes;
    // Under a causal mask, lane i sees the keys of this block up to `diagonal` + i.
    const int64_t diagonal = band.shape.causal ? band.first + lane - key : count;
    Vec peak = broadcast(kHidden);
    for (int64_t i = 0; i < count; ++i) {
      Vec score = load(scores + i * width + lane) * scale;
      if (mask != nullptr) score += load(mask + i * width + lane);
      if (i > diagonal) {
        score = lane_indices() < static_cast<int>(i - diagonal) ? broadcast(kHidden) : score;
      }
      store(scores + i * width + lane, score);
      peak = max(peak, score);
    }
    const Vec shift = softmax.raise_peak(v, peak);
    for (int64_t i = 0; i < padded; ++i) {
      float* score = scores + i * width + lane;
      store(score, i < count ? load(score) - shift : broadcast(kHidden));
    }
  }
  exponentiate(scores, padded * width);
  if (key > 0) softmax.decay_totals();

  static_assert(kSideBySide % 4 == 0);
  for (int v = 0; v < softmax.vectors; ++v) {
    Vec total{};
    for (int64_t i = 0; i < padded; i += 4) {
      const float* weights = scores + i * width + int64_t{v} * kLanes;
      total += (load(weights) + load(weights + width)) +
               (load(weights + 2 * width) + load(weights + 3 * width));
    }
    softmax.total[v] += total;
  }
}

// Multiplies one vector of each of a panel's rows.
void scale_lanes(float* first, int64_t rows, int64_t width, Vec factor) {
  for (int64_t row = 0; row < rows; ++row, first += width) store(first, load(first) * factor);
}

void attend_many(const Band& band) {
  const AttentionShape& shape = band.shape;
  const AttentionOperands& at = band.operands;
  const int64_t width = round_up(band.queries, kLanes);
  float* queries =
      scratch_floats(width * (shape.key_width + shape.value_width + 3 * kKeysPerBlock));
  float* sums = queries + width * shape.key_width;
  float* scores = sums + width * shape.value_width;
  float* mask_panel = scores + width * kKeysPerBlock;
  float* mask_space = mask_panel + width * kKeysPerBlock;
  Softmax softmax(band.queries);
  Prefetcher ahead;

  transpose_in(at.query, {shape.query.row, shape.query.column}, band.queries, shape.key_width,
               queries);
  for (int64_t key = 0; key == 0 || key < band.keys; key += kKeysPerBlock) {
    const int64_t count = min(kKeysPerBlock, band.keys - key);
    if (shape.value.column == 1 && count > 0) {
      ahead.aim(at.value + key * shape.value.row, count, shape.value_width, shape.value.row,
                (shape.key_width + 1) * tile_count(count, width));
    }
    multiply_tiles({at.key + key * shape.key.row, shape.key.row, shape.key.column, queries, width,
                    shape.key_width, nullptr, 0, scores, width},
                   count, width, ahead);
    const MaskBlock mask = read_mask(band, key, count, mask_space);
    if (mask.data != nullptr)
      transpose_in(mask.data, mask.strides, band.queries, count, mask_panel);
    weigh_panel(band, key, count, mask.data != nullptr ? mask_panel : nullptr, scores, softmax);
    for (int v = 0; key > 0 && v < softmax.vectors; ++v) {
      scale_lanes(sums + v * kLanes, shape.value_width, width, softmax.decay[v]);
    }
    const int64_t next = key + count;
    if (shape.key.column == 1 && next < band.keys) {
      ahead.aim(at.key + next * shape.key.row, min(kKeysPerBlock, band.keys - next),
                shape.key_width, shape.key.row, count * tile_count(shape.value_width, width));
    }
    multiply_tiles({at.value + key * shape.value.row, shape.value.column, shape.value.row, scores,
                    width, count, key > 0 ? sums : nullptr, width, sums, width},
                   shape.value_width, width, ahead);
  }

  for (int v = 0; v < softmax.vectors; ++v) {
    scale_lanes(sums + v * kLanes, shape.value_width, width, softmax.normaliser(v));
  }
  if (shape.out.column == 1) {
    transpose_out(sums, band.queries, shape.value_width, {at.out, shape.out.row, nullptr, 0});
    return;
  }
  for (int64_t column = 0; column < shape.value_width; ++column) {
    for (int64_t query = 0; query < band.queries; ++query) {
      at.out[query * shape.out.row + column * shape.out.column] = sums[column * width + query];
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
  const int64_t padded = round_up(count, int64_t{kSideBySide} * kLanes);
  Vec peaks = broadcast(kHidden);
  for (int query = 0; query < band.queries; ++query) {
    const int64_t visible = band.shape.causal ? min(count, band.first + query + 1 - key) : count;
    peaks[query] = score_row(scores + query * kKeysPerBlock, visible, padded, band.shape.scale,
                             mask.data + query * mask.strides.row);
  }
  const Vec shifts = softmax.raise_peak(0, peaks);
  if (key > 0) softmax.decay_totals();
  for (int query = 0; query < band.queries; ++query) {
    float* row = scores + query * kKeysPerBlock;
    for (int64_t i = 0; i < padded; i += kLanes) store(row + i, load(row + i) - shifts[query]);
    exponentiate(row, padded);
    Vec total{};
    for (int64_t i = 0; i < padded; i += kLanes) total += load(row + i);
    softmax.total[0][query] += sum_lanes(total);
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
  Softmax softmax(band.queries);
  Prefetcher idle;

  for (int64_t key = 0; key == 0 || key < band.keys; key += kKeysPerBlock) {
    const int64_t count = min(kKeysPerBlock, band.keys - key);
    multiply_dots({at.query, shape.query.row, at.key + key * shape.key.row, shape.key.row,
                   shape.key_width, nullptr, 0, scores, kKeysPerBlock},
                  band.queries, count);
    weigh_rows(band, key, count, read_mask(band, key, count, mask_space), scores, softmax);
    if (key > 0) scale_rows(band, softmax.decay[0]);
    multiply_tiles({scores, kKeysPerBlock, 1, at.value + key * shape.value.row, shape.value.row,
                    count, key > 0 ? at.out : nullptr, shape.out.row, at.out, shape.out.row},
                   band.queries, shape.value_width, idle);
  }
  scale_rows(band, softmax.normaliser(0));
}

}  // namespace

// A wide band reads the keys and values fewer times. A narrow one skips more of a causal mask.
int64_t queries_per_band(const AttentionShape& shape) {
  return shape.causal && shape.queries <= 256 ? kMostQueries / 2 : kMostQueries;
}

void attend(const AttentionShape& shape, const AttentionOperands& head, int64_t band) {
  const int64_t first = band * queries_per_band(shape);
  const int64_t queries = min(queries_per_band(shape), shape.queries - first);
  const int64_t keys = shape.causal ? min(shape.keys, first + queries) : shape.keys;
  AttentionOperands operands = head;
  operands.query += first * shape.query.row;
  operands.out += first * shape.out.row;
  const bool rows_are_dense = shape.query.column == 1 && shape.key.column == 1 &&
                              shape.value.column == 1 && shape.out.column == 1;
  // A row for each query costs more to set up, but leaves no lanes idle.
  const bool few = queries < 4 || (2 * queries <= kLanes && keys >= kSideBySide * kLanes);
  (rows_are_dense && few ? attend_few : attend_many)({shape, operands, first, queries, keys});
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
