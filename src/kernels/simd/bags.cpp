// Sums, means and maxima of bags of rows. A strip of each bag's total stays in registers.
#include "kernels/lookup.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

template <class T>
struct Bag {
  const Bags& shape;
  const std::byte* table;
  const int64_t* indices;
  const T* weights;
  int64_t begin;
  int64_t end;
  T* out;

  // The rows of a large table are not in cache, so ask for the one that comes a little later.
  SLIPSTREAM_INLINE void prefetch(int64_t position, int64_t column, int bytes) const {
    constexpr int64_t kAhead = 16;
    constexpr int kLine = 64;
    // Unsigned, since that index has not been checked.
    const std::uint64_t row = indices[min(position + kAhead, shape.indices - 1)];
    const auto address =
        reinterpret_cast<std::uintptr_t>(table) + row * shape.row_stride + column * sizeof(T);
    SLIPSTREAM_UNROLL
    for (int i = 0; i < bytes; i += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, 3);
  }

  // A ragged strip is one vector, which reaches past the end of the row.
  template <int Vectors, bool Ragged = false>
  bool fill(int64_t column) const {
    const auto lanes = static_cast<int>(shape.width - column);
    const bool is_max = shape.mode == Bags::Mode::Max;
    Vector<T> totals[Vectors] = {};
    int64_t count = 0;
    for (int64_t position = begin; position < end; ++position) {
      const int64_t index = indices[position];
      if (index < 0 || index >= shape.rows) return false;
      prefetch(position, column, Vectors * kVectorBytes);
      if (index == shape.skipped) continue;
      const T* row = reinterpret_cast<const T*>(table + index * shape.row_stride) + column;
      const auto part = [&](int v) {
        return Ragged ? read_first<T>(row, lanes) : read<T>(row + v * kLanesOf<T>);
      };
      if (is_max) {
        SLIPSTREAM_UNROLL
        for (int v = 0; v < Vectors; ++v)
          totals[v] = count == 0 ? part(v) : max(part(v), totals[v]);
      } else {
        const Vector<T> weight = splat<T>(weights != nullptr ? weights[position] : 1);
        SLIPSTREAM_UNROLL
        for (int v = 0; v < Vectors; ++v) totals[v] = fma(weight, part(v), totals[v]);
      }
      ++count;
    }
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (shape.mode == Bags::Mode::Mean && count > 1) totals[v] /= static_cast<T>(count);
      Ragged ? write_first(out + column, totals[v], lanes)
             : write(out + column + v * kLanesOf<T>, totals[v]);
    }
    return true;
  }

  template <int Vectors = 8>
  [[nodiscard]] bool fill_from(int64_t column) const {
    if constexpr (Vectors == 0) {
      return column == shape.width || fill<1, true>(column);
    } else {
      for (; column + Vectors * kLanesOf<T> <= shape.width; column += Vectors * kLanesOf<T>) {
        if (!fill<Vectors>(column)) return false;
      }
      return fill_from<Vectors / 2>(column);
    }
  }
};

template <class T>
bool fill_bags_of(const Bags& shape, std::byte* const* operands, int64_t begin, int64_t end) {
  const auto* offsets = reinterpret_cast<const int64_t*>(operands[2]);
  if (offsets[0] != 0 || (shape.has_last_offset && offsets[shape.bags] != shape.indices))
    return false;
  for (int64_t bag = begin; bag < end; ++bag) {
    const Bag<T> each{shape,
                      operands[0],
                      reinterpret_cast<const int64_t*>(operands[1]),
                      reinterpret_cast<const T*>(operands[3]),
                      offsets[bag],
                      bag + 1 < shape.bags ? offsets[bag + 1] : shape.indices,
                      reinterpret_cast<T*>(operands[4]) + bag * shape.width};
    if (each.begin < 0 || each.end < each.begin || each.end > shape.indices || !each.fill_from(0))
      return false;
  }
  return true;
}

}  // namespace

bool fill_bags(const Bags& shape, std::byte* const* operands, int64_t begin, int64_t end) {
  return (shape.format == Format::Float ? fill_bags_of<float>
                                        : fill_bags_of<double>)(shape, operands, begin, end);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
