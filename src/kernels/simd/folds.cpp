// Sums, products and extremes of rows and of columns.
#include "kernels/simd/folds.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

template <Reduction Kind, class T>
struct Fold {
  using V = Vector<T>;
  using enum ReductionInfo::Combine;

  static constexpr int kCount = kLanesOf<T>;
  static constexpr ReductionInfo::Combine kCombine = info(Kind).combine;
  static constexpr bool kPicks = info(Kind).picks();
  static constexpr bool kSquares = info(Kind).term == ReductionInfo::Square;
  static constexpr bool kMean = info(Kind).term == ReductionInfo::Distance;
  static constexpr bool kReal = std::is_floating_point_v<T>;
  // The order of a product decides whether it overflows, so it is the plain one, as in ATen.
  static constexpr bool kInOrder = kReal && kCombine == Multiply;

  SLIPSTREAM_INLINE static V combine(V total, V x) {
    if constexpr (kCombine == Add) return reinterpret_cast<V>(ring(total) + ring(x));
    if constexpr (kCombine == Multiply) return reinterpret_cast<V>(ring(total) * ring(x));
    // The second argument's NaN is kept, and a mask of all ones is one too.
    return reinterpret_cast<V>(bits(pick(total, x)) | is_nan(x));
  }

  SLIPSTREAM_INLINE static V pick(V best, V x) {
    return kCombine == Greatest ? max(x, best) : min(x, best);
  }

  SLIPSTREAM_INLINE static V take(V total, V x, V origin) {
    if constexpr (kSquares) return fma(x, x, total);
    return combine(total, kMean ? x - origin : x);
  }

  // A number that changes no total, for a line that starts with `first`.
  SLIPSTREAM_INLINE static V neutral(V first) {
    if constexpr (kMean) return origin_for<T>(first);
    return kPicks ? first : splat<T>(kCombine == Multiply ? 1 : 0);
  }

  SLIPSTREAM_INLINE static V start(V first) { return kMean ? V{} : neutral(first); }

  // Lane i of the result comes from vector i. Each round halves the vectors, and the lanes that
  // each has left.
  template <int Distance = kCount / 2>
  SLIPSTREAM_INLINE static V across(V* vectors) {
    if constexpr (Distance == 0) {
      return vectors[0];
    } else {
      constexpr auto kLow = [](int i) { return (i & Distance) == 0 ? i : kCount + i - Distance; };
      constexpr auto kHigh = [](int i) { return (i & Distance) == 0 ? i + Distance : kCount + i; };
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Distance; ++i) {
        const V a = vectors[i];
        const V b = vectors[i + Distance];
        vectors[i] = combine(shuffled<kLow>(a, b), shuffled<kHigh>(a, b));
      }
      return across<Distance / 2>(vectors);
    }
  }

  template <int Distance = kCount / 2>
  SLIPSTREAM_INLINE static T within(V vector) {
    if constexpr (Distance == 0) {
      return vector[0];
    } else {
      constexpr auto kOther = [](int i) { return i ^ Distance; };
      return within<Distance / 2>(combine(vector, shuffled<kOther>(vector, vector)));
    }
  }

  // As many rows at a time as a vector has lanes, so that no lanes are combined one row at a time.
  [[gnu::noinline]] static void short_rows(const LineBundle<T>& lines, T* out) {
    const auto length = static_cast<int>(lines.length);
    const int whole = length / kCount * kCount;
    // The last vector of a row overlaps the one before it, if there is one.
    const auto is_new =
        whole == 0 ? indices_for<T>() < length : indices_for<T>() >= kCount - (length - whole);
    for (int64_t first = 0; first < lines.count; first += kCount) {
      const auto count = static_cast<int>(min<int64_t>(lines.count - first, kCount));
      V totals[kCount];
      const T* row = lines.data + first * lines.stride;
      for (int i = 0; i < count; ++i, row += lines.stride) {
        const V origin = neutral(splat(*row));
        V total = start(splat(*row));
        int at = 0;
        if (whole >= kChains * kCount) {
          V other = total;
          for (; at + kCount < whole; at += 2 * kCount) {
            total = take(total, read<T>(row + at), origin);
            other = take(other, read<T>(row + at + kCount), origin);
          }
          total = combine(total, other);
        }
        for (; at < whole; at += kCount) total = take(total, read<T>(row + at), origin);
        if (whole != length) {
          const V last = whole == 0 ? read_first<T>(row, length) : read<T>(row + length - kCount);
          total = take(total, is_new ? last : origin, origin);
        }
        totals[i] = total;
      }
      if (2 * count <= kCount) {
        for (int i = 0; i < count; ++i) out[first + i] = within(totals[i]);
        break;
      }
      for (int i = count; i < kCount; ++i) totals[i] = totals[0];
      const V results = across(totals);
      count == kCount ? write(out + first, results) : write_first(out + first, results, count);
    }
    if constexpr (kMean) {
      for (int64_t row = 0; row < lines.count; ++row)
        out[row] =
            origin_for<T>(lines.data[row * lines.stride]) + out[row] / static_cast<T>(length);
    }
  }

  static constexpr int64_t kChains = 4;  // independent totals, to hide latency

  // Of at least one vector.
  SLIPSTREAM_INLINE static V run(const T* row, int64_t length, V origin) {
    V chains[kChains];
    SLIPSTREAM_UNROLL
    for (V& chain : chains) chain = kMean ? V{} : origin;
    MaskOf<V> unordered = {};
    const auto add = [&](V& chain, V x) {
      chain = kPicks ? pick(chain, x) : take(chain, x, origin);
      if constexpr (kPicks) unordered |= is_nan(x);
    };
    int64_t i = 0;
    for (; i + kChains * kCount <= length; i += kChains * kCount) {
      SLIPSTREAM_UNROLL
      for (int64_t c = 0; c < kChains; ++c) add(chains[c], read<T>(row + i + c * kCount));
    }
    for (; i + kCount <= length; i += kCount) add(chains[0], read<T>(row + i));
    if (i < length) {
      const auto is_new = indices_for<T>() >= static_cast<BitsOf<T>>(kCount - (length - i));
      add(chains[1], is_new ? read<T>(row + length - kCount) : origin);
    }
    const V total = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    return reinterpret_cast<V>(bits(total) | unordered);
  }

  // A sum of reals goes in halves, down to runs in which each total takes about 8 terms.
  static V halves(const T* row, int64_t length, V origin) {
    constexpr int64_t kRun = 8 * kChains * kCount;
    if (!kReal || kCombine != Add || length < kRun + kCount) return run(row, length, origin);
    const int64_t half = round_up((length - kCount) / 2, kRun);
    return combine(halves(row, half, origin), halves(row + half, length - half, origin));
  }

  static void products(const LineBundle<T>& lines, T* out) {
    for (int64_t i = 0; i < lines.count; ++i) {
      T product = 1;
      for (int64_t j = 0; j < lines.length; ++j) product *= lines.data[i * lines.stride + j];
      out[i] = product;
    }
  }

  static void rows(const LineBundle<T>& lines, T* out) {
    constexpr int64_t kShortRow = 8 * kCount;
    if constexpr (kInOrder) return products(lines, out);
    if (lines.length <= kShortRow) return short_rows(lines, out);
    for (int64_t i = 0; i < lines.count; ++i) {
      const T* row = lines.data + i * lines.stride;
      const V origin = neutral(splat(*row));
      const T total = within(halves(row, lines.length, origin));
      out[i] = kMean ? origin[0] + total / static_cast<T>(lines.length) : total;
    }
  }

  // In halves too.
  static void some_rows(const T* data, int64_t count, const LineBundle<T>& lines, V* totals) {
    constexpr int64_t kFewRows = 8;
    const int64_t vectors = divide_up(lines.count, kCount);
    if (count > kFewRows && !kInOrder) {
      V others[kLargestBundle / kCount];
      const int64_t half = round_up(count / 2, kFewRows);
      some_rows(data, half, lines, totals);
      some_rows(data + half * lines.stride, count - half, lines, others);
      for (int64_t v = 0; v < vectors; ++v) totals[v] = combine(totals[v], others[v]);
      return;
    }
    const auto column = [&](int64_t v, int64_t rows, auto fetch) {
      const V first = kMean || kPicks ? fetch(lines.data + v * kCount) : V{};
      const V origin = neutral(first);
      V total = start(first);
#pragma GCC unroll 8
      for (int64_t row = 0; row < rows; ++row)
        total = take(total, fetch(data + v * kCount + row * lines.stride), origin);
      totals[v] = total;
    };
    const auto whole = [](const T* from) { return read<T>(from); };
    int64_t v = 0;
    if (count == kFewRows) {
      for (; v < lines.count / kCount; ++v) column(v, kFewRows, whole);
    }
    for (; v < lines.count / kCount; ++v) column(v, count, whole);
    if (v < vectors) {
      const auto lanes = static_cast<int>(lines.count - v * kCount);
      column(v, count, [=](const T* from) { return read_first<T>(from, lanes); });
    }
  }

  [[gnu::noinline]] static void columns(const LineBundle<T>& lines, T* out) {
    V totals[kLargestBundle / kCount];
    some_rows(lines.data, lines.length, lines, totals);
    __builtin_memcpy(out, totals, lines.count * sizeof(T));
    if constexpr (kMean) {
      for (int64_t i = 0; i < lines.count; ++i)
        out[i] = origin_for<T>(lines.data[i]) + out[i] / static_cast<T>(lines.length);
    }
  }
};

template <Reduction Kind, class T>
void fold_as(const LineBundle<T>& lines, T* out) {
  if constexpr (std::is_floating_point_v<T> || info(Kind).term == ReductionInfo::Element) {
    lines.are_rows ? Fold<Kind, T>::rows(lines, out) : Fold<Kind, T>::columns(lines, out);
  }
}

}  // namespace

template <class T>
void fold(Reduction reduction, const LineBundle<T>& lines, T* out) {
  switch (reduction) {
#define SLIPSTREAM_CASE(name, ...) \
  case Reduction::name: return fold_as<Reduction::name>(lines, out);
    SLIPSTREAM_REDUCTIONS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
  }
}

template void fold(Reduction, const LineBundle<float>&, float*);
template void fold(Reduction, const LineBundle<double>&, double*);
template void fold(Reduction, const LineBundle<std::int32_t>&, std::int32_t*);
template void fold(Reduction, const LineBundle<int64_t>&, int64_t*);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
