#include "kernels/reduce.h"

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

constexpr std::int64_t kChains = 4;  // independent accumulators, to hide latency
constexpr std::int64_t kStep = kChains * kLanes;

// Each float accumulator takes at most 8 terms before it is added to a double.
constexpr std::int64_t kRun = 8 * kStep;

template <Reduction Kind>
constexpr bool kAdds = info(Kind).combine == ReductionInfo::Add;
template <Reduction Kind>
constexpr bool kGreatest = info(Kind).combine == ReductionInfo::Greatest;
template <Reduction Kind>
constexpr bool kSquares = info(Kind).term == ReductionInfo::Square;
template <Reduction Kind>
constexpr bool kMean = info(Kind).term == ReductionInfo::Distance;

// What a mean takes distances from. Those from a larger number might overflow, or be NaN.
template <class T>
SLIPSTREAM_INLINE T origin_for(T first) {
  return max(first, -first) < 0x1p100F ? first : T{};
}

template <Reduction Kind>
float sum(const float* row, std::int64_t width) {
  const float origin = kMean<Kind> ? origin_for(row[0]) : 0;
  const auto term = [=](auto x) { return kMean<Kind> ? x - origin : x; };
  const auto add = [](Vec total, Vec x) { return kSquares<Kind> ? fma(x, x, total) : total + x; };
  const auto finish = [=](double total) {
    return static_cast<float>(kMean<Kind> ? origin + total / static_cast<double>(width) : total);
  };
  double total = 0;
  if (width < kLanes) {
    for (std::int64_t i = 0; i < width; ++i)
      total += kSquares<Kind> ? row[i] * row[i] : term(row[i]);
    return finish(total);
  }
  for (std::int64_t i = 0; i < width;) {
    const std::int64_t end = min(width, i + kRun);
    Vec chains[kChains] = {};
    for (; i + kStep <= end; i += kStep) {
      SLIPSTREAM_UNROLL
      for (std::int64_t c = 0; c < kChains; ++c) {
        chains[c] = add(chains[c], term(load(row + i + c * kLanes)));
      }
    }
    for (; i + kLanes <= end; i += kLanes) chains[0] = add(chains[0], term(load(row + i)));
    if (const auto rest = static_cast<int>(end - i); rest > 0) {
      const Vec last = term(load_first(row + i, rest));
      chains[1] = add(chains[1], !kMean<Kind> ? last : lane_indices() < rest ? last : Vec{});
    }
    i = end;
    total += sum_lanes((chains[0] + chains[1]) + (chains[2] + chains[3]));
  }
  return finish(total);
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

template <Reduction Kind>
SLIPSTREAM_INLINE Vec combine(Vec total, Vec x) {
  if constexpr (kAdds<Kind>) return total + x;
  // The second argument's NaN is kept, and a mask of all ones is one too.
  const Vec best = kGreatest<Kind> ? max(x, total) : min(x, total);
  return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(best) | (x != x));
}

// In halves, which keeps rounding errors small.
template <Reduction Kind>
void fold_columns(const float* data, std::int64_t count, const Rows& rows, Vec* totals) {
  constexpr std::int64_t kFewRows = 8;
  const std::int64_t vectors = divide_up(rows.width, kLanes);
  if (count > kFewRows) {
    Vec others[kWidestColumns / kLanes];
    const std::int64_t half = round_up(count / 2, kFewRows);
    fold_columns<Kind>(data, half, rows, totals);
    fold_columns<Kind>(data + half * rows.stride, count - half, rows, others);
    for (std::int64_t v = 0; v < vectors; ++v) totals[v] = combine<Kind>(totals[v], others[v]);
    return;
  }
  for (std::int64_t v = 0; v < vectors; ++v, data += kLanes) {
    const int lanes = static_cast<int>(min<std::int64_t>(rows.width - v * kLanes, kLanes));
    const Vec origin = kMean<Kind> ? origin_for(load_up_to(rows.data + v * kLanes, lanes)) : Vec{};
    const auto read = [&](std::int64_t row) {
      const Vec x = load_up_to(data + row * rows.stride, lanes);
      return kSquares<Kind> ? x * x : kMean<Kind> ? x - origin : x;
    };
    Vec total = kAdds<Kind> ? read(0) + 0.0F : read(0);
    for (std::int64_t row = 1; row < count; ++row) total = combine<Kind>(total, read(row));
    totals[v] = total;
  }
}

}  // namespace

void reduce_columns(Reduction reduction, const Rows& rows, float* out) {
  with_reduction(reduction, [&]<Reduction Kind> {
    Vec totals[kWidestColumns / kLanes];
    fold_columns<Kind>(rows.data, rows.count, rows, totals);
    __builtin_memcpy(out, totals, rows.width * sizeof(float));
    for (std::int64_t column = 0; kMean<Kind> && column < rows.width; ++column) {
      out[column] = origin_for(rows.data[column]) + out[column] / static_cast<float>(rows.count);
    }
  });
}

void reduce_rows(Reduction reduction, const Rows& rows, float* out) {
  with_reduction(reduction, [&]<Reduction Kind> {
    if constexpr (kAdds<Kind>) {
      each_row<sum<Kind>>(rows, out);
    } else {
      each_row<extreme<kGreatest<Kind>>>(rows, out);
    }
  });
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
