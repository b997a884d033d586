// Copies between strided elements of any format and the adjacent numbers that the machine works on.
#include "kernels/machine.h"
#include "kernels/simd/lanes.h"
#include "kernels/simd/narrow.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// Compilers turn a loop of this fixed length into vector conversions.
constexpr int kBatch = 32;

// A real number that no integer holds gives what the processor's conversion does, as in eager.
template <class To, class From>
[[gnu::no_sanitize("float-cast-overflow")]] SLIPSTREAM_INLINE To cast(From value) {
  if constexpr (std::is_same_v<From, Truth>) {
    return static_cast<To>(min<std::uint8_t>(static_cast<std::uint8_t>(value), 1));
  } else if constexpr (std::is_same_v<To, Truth>) {
    return static_cast<Truth>(value != 0);
  } else {
    return static_cast<To>(value);
  }
}

template <class From, class To>
SLIPSTREAM_INLINE void convert(const From* __restrict from, To* __restrict to, int64_t count) {
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    for (int j = 0; j < kBatch; ++j) to[i + j] = cast<To>(from[i + j]);
  }
  for (; i < count; ++i) to[i] = cast<To>(from[i]);
}

// Compilers make no vectors of these two.
SLIPSTREAM_INLINE void convert(const Half* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, widen(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

SLIPSTREAM_INLINE void convert(const float* from, Half* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) narrow(load(from + i), to + i);
  for (; i < count; ++i) to[i] = static_cast<Half>(from[i]);
}

// The last vector overlaps the one before it, so that nothing beyond `count` is touched.
template <class T>
SLIPSTREAM_INLINE void convert(const T* from, T* to, int64_t count) {
  constexpr int kCount = kLanesOf<T>;
  if (count < kCount) {
    const auto lanes = static_cast<int>(count);
    return write_first(to, read_first<T>(from, lanes), lanes);
  }
#pragma GCC unroll 2
  for (int64_t i = 0; i + kCount < count; i += kCount) write(to + i, read<T>(from + i));
  write(to + count - kCount, read<T>(from + count - kCount));
}

// One vector of every `Step`-th number. Each of `Step` loads starts where its share falls in lanes
// of its own, so blends join them and one permutation sorts them.
template <class T, int Step>
struct Spaced {
  static constexpr int kCount = kLanesOf<T>;

  static constexpr int start_of(int part) { return part * (kCount - (Step % 2 == 0 ? 1 : 0)); }
  static constexpr int part_of(int element) { return element * Step / kCount; }
  static constexpr int lane_of(int element) { return element * Step - start_of(part_of(element)); }

  template <int Part>
  static constexpr int blend(int lane) {
    for (int element = 0; element < kCount; ++element) {
      if (part_of(element) == Part && lane_of(element) == lane) return kCount + lane;
    }
    return lane;
  }

  template <int Part = Step - 1>
  SLIPSTREAM_INLINE static Vector<T> joined(const T* from) {
    const Vector<T> part = read<T>(from + start_of(Part));
    if constexpr (Part == 0) {
      return part;
    } else {
      return shuffled<blend<Part>>(joined<Part - 1>(from), part);
    }
  }

  // Returns how many it has copied. The loads reach up to the number after those.
  static int64_t copy(const T* from, T* to, int64_t count) {
    int64_t i = 0;
    if constexpr (Step <= kCount) {
      for (; i + kCount + Step % 2 <= count; i += kCount) {
        const Vector<T> all = joined(from + i * Step);
        write(to + i, shuffled<lane_of>(all, all));
      }
    }
    return i;
  }
};

template <class T>
int64_t copy_spaced(const T* from, int64_t step, T* to, int64_t count) {
  using Bits = BitsOf<T>;
  const auto copy = step == 2   ? Spaced<Bits, 2>::copy
                    : step == 3 ? Spaced<Bits, 3>::copy
                                : Spaced<Bits, 4>::copy;
  return copy(reinterpret_cast<const Bits*>(from), reinterpret_cast<Bits*>(to), count);
}

template <class T>
SLIPSTREAM_INLINE int64_t copy_backwards(const T* from, T* to, int64_t count) {
  constexpr int kCount = kLanesOf<T>;
  constexpr auto kOpposite = [](int lane) { return kCount - 1 - lane; };
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount) {
    const Vector<T> part = read<T>(from - i - (kCount - 1));
    write(to + i, shuffled<kOpposite>(part, part));
  }
  return i;
}

template <class From, class To>
void gather(const Patch& patch, std::byte* block, int64_t pitch) {
  const int64_t rows = patch.rows;
  const int64_t columns = patch.columns;
  const int64_t step = patch.column_stride / int64_t{sizeof(From)};
  const auto row_at = [data = patch.data, row_stride = patch.row_stride](int64_t row) {
    return reinterpret_cast<const From*>(data + row * row_stride);
  };
  auto* to = reinterpret_cast<To*>(block);
  if (step == 0 && pitch == columns) {
    const auto fill = [=](int64_t vectors) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows; ++row) {
        const Vector<To> value = splat(cast<To>(*row_at(row)));
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; ++v) write(to + row * pitch + v * kLanesOf<To>, value);
      }
    };
    // With a known count, a short row is a few stores and no loop.
    const int64_t vectors = divide_up(columns, kLanesOf<To>);
    if constexpr (std::is_same_v<From, To>) {
      if (vectors == 1) return fill(1);
      if (vectors == 2) return fill(2);
      if (vectors == 3) return fill(3);
      if (vectors == 4) return fill(4);
    }
    fill(vectors);
  } else if (step == 1 && columns > 3) {
    for (int64_t row = 0; row < rows; ++row, to += pitch) convert(row_at(row), to, columns);
  } else if (columns < kLanes && rows > columns) {
    for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row)
        to[row * pitch + column] = cast<To>(row_at(row)[column * step]);
    }
  } else {
    for (int64_t row = 0; row < rows; ++row, to += pitch) {
      const From* from = row_at(row);
      int64_t column = 0;
      if constexpr (std::is_same_v<From, To>) {
        if (step >= 2 && step <= 4) column = copy_spaced(from, step, to, columns);
        if (step == -1) column = copy_backwards(from, to, columns);
      }
#pragma GCC unroll 4
      for (; column < columns; ++column) to[column] = cast<To>(from[column * step]);
    }
  }
}

// Numbers that are too narrow for `Spaced` are picked first, and then converted as vectors.
template <class From, class To>
void gather_narrow(const Patch& patch, std::byte* block, int64_t pitch) {
  const int64_t step = patch.column_stride / int64_t{sizeof(From)};
  if (step < 2 || step > 4 || patch.columns <= kBatch) return gather<From, To>(patch, block, pitch);
  constexpr int64_t kPart = 256;
  std::int32_t widened[4 * kPart];
  std::int32_t picked[kPart];
  for (int64_t row = 0; row < patch.rows; ++row) {
    const auto* from = reinterpret_cast<const From*>(patch.data + row * patch.row_stride);
    To* to = reinterpret_cast<To*>(block) + row * pitch;
    for (int64_t column = 0; column < patch.columns; column += kPart) {
      // One element more lets the last vector and the last batch be whole.
      const int64_t count = min(kPart, patch.columns - column);
      const bool has_more = column + count < patch.columns;
      convert(from + column * step, widened, has_more ? count * step : (count - 1) * step + 1);
      int64_t i = copy_spaced(widened, step, picked, count + (has_more && step == 3 ? 1 : 0));
      for (; i < count; ++i) picked[i] = widened[i * step];
      convert(picked, to + column, count);
    }
  }
}

template <class From, class To>
void scatter(const Patch& patch, std::byte* block, int64_t pitch) {
  const auto& [data, rows, columns, row_stride, column_stride] = patch;
  const int64_t step = column_stride / int64_t{sizeof(To)};
  const auto* from = reinterpret_cast<const From*>(block);
  for (int64_t row = 0; row < rows; ++row, from += pitch) {
    auto* to = reinterpret_cast<To*>(data + row * row_stride);
    if (step == 1) {
      convert(from, to, columns);
      continue;
    }
#pragma GCC unroll 4
    for (int64_t column = 0, end = columns; column < end; ++column)
      to[column * step] = cast<To>(from[column]);
  }
}

}  // namespace

Stage stage_in(Format format, Format domain) {
  return with_lane(domain, [=]<class To> {
    return with_element(format, []<class From>() -> Stage {
      if constexpr (std::is_same_v<From, std::uint8_t>) return gather_narrow<From, To>;
      return gather<From, To>;
    });
  });
}

Stage stage_out(Format format, Format domain) {
  return with_lane(domain, [=]<class From> {
    return with_element(format, []<class To>() -> Stage {
      constexpr bool kNarrows = sizeof(From) == 4 && sizeof(To) < sizeof(From) &&
                                std::is_integral_v<From> == std::is_integral_v<To>;
      if constexpr (std::is_same_v<From, To> || std::is_same_v<To, Truth> || kNarrows) {
        return scatter<From, To>;
      }
      return nullptr;
    });
  });
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
