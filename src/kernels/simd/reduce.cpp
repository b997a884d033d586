// Cuts a reduction into bundles of lines, and works out the results that are more than a fold.
#include "kernels/reduce.h"

#include "kernels/simd/folds.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// Finds where each line first has its extreme, which is a NaN if there is one.
template <class T>
void locate(const LineBundle<T>& lines, const T* extremes, int64_t* out) {
  constexpr int kCount = kLanesOf<T>;
  const auto is_it = [](auto x, auto extreme) { return (x == extreme) | is_nan(x); };
  if (lines.are_rows) {
    for (int64_t i = 0; i < lines.count; ++i) {
      const T* row = lines.data + i * lines.stride;
      int64_t at = 0;
      while (at + kCount < lines.length && !any_of(is_it(read<T>(row + at), splat(extremes[i]))))
        at += kCount;
      // From the back, with no branch to guess. Another thread may have changed the row.
      int64_t found = at;
      for (int64_t j = min(at + kCount, lines.length); j-- > at;)
        found = is_it(row[j], extremes[i]) ? j : found;
      out[i] = found;
    }
    return;
  }
  Vector<BitsOf<T>> found[kLargestBundle / kCount] = {};
  for (int64_t row = lines.length; row-- > 0;) {
    const T* data = lines.data + row * lines.stride;
    for (int64_t i = 0; i < lines.count; i += kCount) {
      const auto lanes = static_cast<int>(min<int64_t>(lines.count - i, kCount));
      const Vector<T> x = lanes == kCount ? read<T>(data + i) : read_first<T>(data + i, lanes);
      auto& best = found[i / kCount];
      best = is_it(x, read<T>(extremes + i)) ? splat(static_cast<BitsOf<T>>(row)) : best;
    }
  }
  for (int64_t i = 0; i < lines.count; ++i) out[i] = found[i / kCount][i % kCount];
}

constexpr int kWide = kLanesOf<double>;

template <class T>
SLIPSTREAM_INLINE WideVec read_wide(const T* from) {
#if SLIPSTREAM_LANES == 8
  if constexpr (sizeof(T) == sizeof(float)) return _mm256_cvtps_pd(read<T, kWide>(from));
#endif
  return __builtin_convertvector(read<T, kWide>(from), WideVec);
}

// The sums of distances from an origin, and of their squares.
template <class Number>
struct Moments {
  Number sum;
  Number squares;

  SLIPSTREAM_INLINE void add(Number distance) {
    sum += distance;
    if constexpr (std::is_same_v<Number, double>) {
      squares += distance * distance;
    } else {
      squares = fma(distance, distance, squares);
    }
  }
};

template <class T>
Moments<double> moments_of_line(const T* line, int64_t length, int64_t step, double origin) {
  constexpr int64_t kChains = 4;
  constexpr int64_t kRun = 64 * kChains * kWide;
  if (length > kRun) {
    const int64_t half = round_up(length / 2, kChains * kWide);
    const Moments<double> a = moments_of_line(line, half, step, origin);
    const Moments<double> b = moments_of_line(line + half * step, length - half, step, origin);
    return {a.sum + b.sum, a.squares + b.squares};
  }
  Moments<double> total = {};
  int64_t i = 0;
  if (step == 1 && length >= 2 * kWide) {
    Moments<WideVec> chains[kChains] = {};
    for (; i + kChains * kWide <= length; i += kChains * kWide) {
      SLIPSTREAM_UNROLL
      for (int64_t c = 0; c < kChains; ++c) chains[c].add(read_wide(line + i + c * kWide) - origin);
    }
    for (; i + kWide <= length; i += kWide) chains[0].add(read_wide(line + i) - origin);
    const WideVec sum = (chains[0].sum + chains[1].sum) + (chains[2].sum + chains[3].sum);
    const WideVec squares =
        (chains[0].squares + chains[1].squares) + (chains[2].squares + chains[3].squares);
    SLIPSTREAM_UNROLL
    for (int lane = 0; lane < kWide; ++lane)
      total = {total.sum + sum[lane], total.squares + squares[lane]};
  }
  for (; i < length; ++i) total.add(line[i * step] - origin);
  return total;
}

// `origins` has room for whole vectors.
template <class T>
void find_moments(const LineBundle<T>& lines, const double* origins, Moments<double>* out) {
  if (lines.are_rows) {
    for (int64_t i = 0; i < lines.count; ++i)
      out[i] = moments_of_line(lines.data + i * lines.stride, lines.length, 1, origins[i]);
    return;
  }
  constexpr int64_t kFewRows = 8;
  Moments<WideVec> totals[kLargestBundle / kWide];
  const int64_t vectors = divide_up(lines.count, kWide);
  for (int64_t v = 0; v < vectors; ++v) totals[v] = Moments<WideVec>();
  for (int64_t first = 0; first < lines.length; first += kFewRows) {
    const int64_t rows = min(kFewRows, lines.length - first);
    for (int64_t v = 0; v < vectors; ++v) {
      const T* from = lines.data + first * lines.stride + v * kWide;
      const WideVec origin = read<double>(origins + v * kWide);
      const int64_t lanes = lines.count - v * kWide;
      Moments<WideVec> part = {};
      if (lanes >= kWide && rows == kFewRows) {
        SLIPSTREAM_UNROLL
        for (int64_t row = 0; row < kFewRows; ++row)
          part.add(read_wide(from + row * lines.stride) - origin);
      } else {
        for (int64_t row = 0; row < rows; ++row, from += lines.stride)
          part.add(tabulate<double>([&](int lane) { return lane < lanes ? from[lane] : 0; }) -
                   origin);
      }
      totals[v] = {totals[v].sum + part.sum, totals[v].squares + part.squares};
    }
  }
  for (int64_t i = 0; i < lines.count; ++i)
    out[i] = {totals[i / kWide].sum[i % kWide], totals[i / kWide].squares[i % kWide]};
}

// Distances from the first element lose fewer digits than float64 has to spare over float32. Lines
// of float64 are gone through again, from their means.
template <class T>
void spread(const ReduceShape& shape, const LineBundle<T>& lines, T* out) {
  const auto length = static_cast<double>(lines.length);
  double origins[kLargestBundle + kWide];
  write(origins + lines.count, WideVec{});
  Moments<double> moments[kLargestBundle];
  for (int64_t i = 0; i < lines.count; ++i)
    origins[i] = origin_for<double>(double{lines.data[lines.are_rows ? i * lines.stride : i]});
  find_moments(lines, origins, moments);
  if constexpr (sizeof(T) == sizeof(double)) {
    for (int64_t i = 0; i < lines.count; ++i) origins[i] += moments[i].sum / length;
    find_moments(lines, origins, moments);
  }
  for (int64_t i = 0; i < lines.count; ++i) {
    const auto [sum, squares] = moments[i];
    const double about_mean =
        sizeof(T) == sizeof(double) ? squares : squares - sum * (sum / length);
    const double variance = max(0.0, about_mean) / shape.divisor;
    out[i] = static_cast<T>(
        shape.result == ReduceShape::Result::Deviation ? __builtin_sqrt(variance) : variance);
  }
}

template <class T>
void reduce_bundle(const ReduceShape& shape, const LineBundle<T>& lines, std::byte* to,
                   int64_t first) {
  if (shape.result == ReduceShape::Result::Value)
    return fold(shape.reduction, lines, reinterpret_cast<T*>(to) + first);
  if (shape.result == ReduceShape::Result::Position) {
    T extremes[kLargestBundle];
    for (int64_t i = lines.count; i < round_up(lines.count, kLanesOf<T>); ++i) extremes[i] = 0;
    fold(shape.reduction, lines, extremes);
    return locate(lines, extremes, reinterpret_cast<int64_t*>(to) + first);
  }
  if constexpr (std::is_floating_point_v<T>) spread(shape, lines, reinterpret_cast<T*>(to) + first);
}

}  // namespace

void reduce(const ReduceShape& shape, const std::byte* from, std::byte* to, int64_t begin,
            int64_t end) {
  const int64_t length = shape.lines.length;
  const int64_t inner = shape.lines.inner;
  with_lane(shape.lines.format, [&]<class T> {
    const auto* data = reinterpret_cast<const T*>(from);
    if (inner == 1) {
      // A search goes through its rows twice, so a bundle is to stay in cache.
      constexpr int64_t kBundleElements = 16384;
      const bool is_search = shape.result == ReduceShape::Result::Position;
      const int64_t most =
          is_search ? min(kLargestBundle, 1 + kBundleElements / length) : kLargestBundle;
      for (; begin < end; begin += most) {
        reduce_bundle<T>(
            shape,
            {data + begin * shape.stride, min(most, end - begin), length, shape.stride, true}, to,
            begin);
      }
      return;
    }
    for (int64_t outer = begin / inner, column = begin % inner; begin < end;) {
      const int64_t count = min(kLargestBundle, min(inner - column, end - begin));
      reduce_bundle<T>(shape, {data + outer * shape.stride + column, count, length, inner, false},
                       to, begin);
      begin += count;
      if ((column += count) < inner) continue;
      column = 0;
      ++outer;
    }
  });
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
