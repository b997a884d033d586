// Reductions, searches and running sums along the middle dimension of a dense array.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "kernels/parallel.h"
#include "kernels/per_isa.h"
#include "kernels/routine.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

constexpr int64_t kElementsForAThread = 1 << 16;
// Neighbouring lines that are worked on together, so that whole cache lines are used.
constexpr int64_t kSideBySide = 64;

// Sums of integers wrap around, and those of floats are kept in double, as ATen's running sums are.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;

// Calls `visit(first element, first line, lines)` for bundles of neighbouring lines.
template <class Visit>
void for_each_bundle(const Lines& lines, int64_t widest, const Visit& visit) {
  const int64_t bundles = (lines.inner + widest - 1) / widest;
  const int64_t grain = 1 + kElementsForAThread / (lines.length * std::min(lines.inner, widest));
  parallel_for(lines.outer * bundles, grain, [&](int64_t begin, int64_t end) {
    int64_t outer = begin / bundles;
    int64_t inner = begin % bundles * widest;
    for (; begin < end; ++begin) {
      visit(outer * lines.length * lines.inner + inner, outer * lines.inner + inner,
            std::min(widest, lines.inner - inner));
      if ((inner += widest) < lines.inner) continue;
      inner = 0;
      ++outer;
    }
  });
}

template <class Visit>
bool with_elements(Format format, const std::byte* data, const Visit& visit) {
  if (format == Format::Float) visit(reinterpret_cast<const float*>(data));
  if (format == Format::Double) visit(reinterpret_cast<const double*>(data));
  if (format == Format::Int64) visit(reinterpret_cast<const int64_t*>(data));
  return true;
}

// The sum of `term` of each element. In halves, which keeps rounding errors small.
template <class T, class Term>
Total<T> sum(const T* line, int64_t length, int64_t stride, const Term& term) {
  constexpr int64_t kShort = 32;
  if (length > kShort) {
    const int64_t half = length / 2;
    return sum(line, half, stride, term) + sum(line + half * stride, length - half, stride, term);
  }
  Total<T> totals[4] = {};
  int64_t i = 0;
  for (; i + 4 <= length; i += 4) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) totals[j] += term(static_cast<Total<T>>(line[(i + j) * stride]));
  }
  for (; i < length; ++i) totals[0] += term(static_cast<Total<T>>(line[i * stride]));
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

// From the first element, so that the mean of equal numbers is exact.
template <class T>
double mean(const T* line, int64_t length, int64_t stride) {
  const double origin = std::isfinite(line[0]) ? line[0] : 0;
  return origin + sum(line, length, stride, [=](double x) { return x - origin; }) /
                      static_cast<double>(length);
}

template <class T>
int64_t locate(const T* line, int64_t length, int64_t stride, bool greatest) {
  int64_t found = 0;
  T best = line[0];
  for (int64_t i = 1; i < length && !std::isnan(best); ++i) {
    const T x = line[i * stride];
    if (greatest ? x <= best : x >= best) continue;
    best = x;
    found = i;
  }
  return found;
}

template <Reduction Kind, class T>
T fold(const T* line, int64_t length, int64_t stride) {
  constexpr ReductionInfo kRow = info(Kind);
  if constexpr (kRow.picks()) {
    return line[stride * locate(line, length, stride, kRow.combine == ReductionInfo::Greatest)];
  } else if constexpr (kRow.term == ReductionInfo::Distance) {
    return static_cast<T>(mean(line, length, stride));
  } else {
    const auto term = [](auto x) { return info(Kind).term == ReductionInfo::Square ? x * x : x; };
    return static_cast<T>(sum(line, length, stride, term));
  }
}

}  // namespace

bool run(Isa isa, const Fold& shape, std::byte* const* operands) {
  const Lines& lines = shape.lines;
  const Reduction reduction = shape.reduction;
  return with_elements(lines.format, operands[0], [&]<class T>(const T* data) {
    T* out = reinterpret_cast<T*>(operands[1]);
    if constexpr (std::is_same_v<T, float>) {
      for_each_bundle(lines, kWidestColumns, [&](int64_t first, int64_t line, int64_t count) {
        const Rows rows{data + first, lines.length, count, lines.inner};
        SLIPSTREAM_FOR_ISA(isa, reduce_columns)(reduction, rows, out + line);
      });
    } else {
      with_reduction(reduction, [&]<Reduction Kind> {
        for_each_bundle(lines, 1, [&](int64_t first, int64_t line, int64_t /*count*/) {
          out[line] = fold<Kind>(data + first, lines.length, lines.inner);
        });
      });
    }
  });
}

bool run(Isa /*isa*/, const Locate& shape, std::byte* const* operands) {
  const Lines& lines = shape.lines;
  auto* out = reinterpret_cast<int64_t*>(operands[1]);
  return with_elements(lines.format, operands[0], [&](const auto* data) {
    for_each_bundle(lines, 1, [&](int64_t first, int64_t line, int64_t /*count*/) {
      out[line] = locate(data + first, lines.length, lines.inner, shape.greatest);
    });
  });
}

bool run(Isa /*isa*/, const Scan& shape, std::byte* const* operands) {
  const Lines& lines = shape.lines;
  return with_elements(lines.format, operands[0], [&]<class T>(const T* data) {
    T* out = reinterpret_cast<T*>(operands[1]);
    for_each_bundle(lines, kSideBySide, [&](int64_t first, int64_t /*line*/, int64_t count) {
      const int64_t end = first + lines.length * lines.inner;
      if (count == 1) {
        Total<T> total = 0;
        for (; first < end; first += lines.inner) out[first] = static_cast<T>(total += data[first]);
        return;
      }
      Total<T> totals[kSideBySide];
      std::fill_n(totals, count, 0);
      for (; first < end; first += lines.inner) {
        for (int64_t i = 0; i < count; ++i) {
          out[first + i] = static_cast<T>(totals[i] += data[first + i]);
        }
      }
    });
  });
}

bool run(Isa /*isa*/, const Spread& shape, std::byte* const* operands) {
  const Lines& lines = shape.lines;
  return with_elements(lines.format, operands[0], [&]<class T>(const T* data) {
    if constexpr (std::is_floating_point_v<T>) {
      for_each_bundle(lines, 1, [&](int64_t first, int64_t line, int64_t /*count*/) {
        const double centre = mean(data + first, lines.length, lines.inner);
        const auto square = [=](double x) { return (x - centre) * (x - centre); };
        const double variance =
            sum(data + first, lines.length, lines.inner, square) / shape.divisor;
        reinterpret_cast<T*>(operands[1])[line] =
            static_cast<T>(shape.root ? std::sqrt(variance) : variance);
      });
    }
  });
}

}  // namespace slipstream::kernels
