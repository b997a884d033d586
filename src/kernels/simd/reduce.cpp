#include "kernels/reduce.h"

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

constexpr std::int64_t kChains = 4;  // independent accumulators, to hide latency
constexpr std::int64_t kStep = kChains * kLanes;

// Each float accumulator takes at most 8 terms before it is added to a double.
constexpr std::int64_t kRun = 8 * kStep;

template <bool Squares>
float sum(const float* row, std::int64_t width) {
  const auto add = [](Vec total, Vec x) { return Squares ? fma(x, x, total) : total + x; };
  double total = 0;
  if (width < kLanes) {
    for (std::int64_t i = 0; i < width; ++i) total += Squares ? row[i] * row[i] : row[i];
    return static_cast<float>(total);
  }
  for (std::int64_t i = 0; i < width;) {
    const std::int64_t end = min(width, i + kRun);
    Vec chains[kChains] = {};
    for (; i + kStep <= end; i += kStep) {
      SLIPSTREAM_UNROLL
      for (std::int64_t c = 0; c < kChains; ++c) {
        chains[c] = add(chains[c], load(row + i + c * kLanes));
      }
    }
    for (; i + kLanes <= end; i += kLanes) chains[0] = add(chains[0], load(row + i));
    if (i < end) chains[1] = add(chains[1], load_first(row + i, static_cast<int>(end - i)));
    i = end;
    total += sum_lanes((chains[0] + chains[1]) + (chains[2] + chains[3]));
  }
  return static_cast<float>(total);
}

template <bool Greatest>
float extreme(const float* row, std::int64_t width) {
  // Keeps a NaN in `best`, and passes over one in `x`.
  const auto pick = [](auto best, auto x) { return Greatest ? max(x, best) : min(x, best); };
  if (width < kLanes) {
    float best = row[0];
    for (std::int64_t i = 1; i < width; ++i)
      best = __builtin_isnan(row[i]) ? row[i] : pick(best, row[i]);
    return best;
  }
  const Vec last = load(row + width - kLanes);
  Vec chains[kChains] = {last, last, last, last};
  IntVec unordered = last != last;
  const auto take = [&](Vec& best, Vec x) {
    best = pick(best, x);
    unordered |= x != x;
  };
  std::int64_t i = 0;
  for (; i + kStep <= width; i += kStep) {
    SLIPSTREAM_UNROLL
    for (std::int64_t c = 0; c < kChains; ++c) take(chains[c], load(row + i + c * kLanes));
  }
  for (; i + kLanes <= width; i += kLanes) take(chains[0], load(row + i));
  if (max_lanes(unordered ? broadcast(1) : Vec{}) != 0) return __builtin_nanf("");
  return reduce_lanes(pick(pick(chains[0], chains[1]), pick(chains[2], chains[3])), pick);
}

template <float (*Reduce)(const float*, std::int64_t)>
[[gnu::flatten]] void each_row(const Rows& rows, float* out) {
  for (std::int64_t row = 0; row < rows.count; ++row) {
    out[row] = Reduce(rows.data + row * rows.stride, rows.width);
  }
}

}  // namespace

void reduce_rows(Reduction reduction, const Rows& rows, float* out) {
  switch (reduction) {
    case Reduction::Sum: return each_row<sum<false>>(rows, out);
    case Reduction::SumOfSquares: return each_row<sum<true>>(rows, out);
    case Reduction::Max: return each_row<extreme<true>>(rows, out);
    case Reduction::Min: return each_row<extreme<false>>(rows, out);
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
