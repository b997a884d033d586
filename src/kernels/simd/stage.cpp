// Copies between strided elements of any format and the adjacent floats that the machine works on.
#include "kernels/machine.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

// Compilers turn a loop of this fixed length into vector conversions.
constexpr int kBatch = 32;

// A bool in memory. Any byte but 0 is true: an image's mask may hold 255.
enum class Truth : std::uint8_t {};

template <class To, class From>
SLIPSTREAM_INLINE To cast(From value) {
  return sizeof(To) == 1 ? static_cast<To>(value != 0) : static_cast<To>(value);
}

template <class To>
SLIPSTREAM_INLINE To cast(Truth value) {
  return min<std::uint8_t>(static_cast<std::uint8_t>(value), 1);
}

template <class From, class To>
SLIPSTREAM_INLINE void convert(const From* __restrict from, To* __restrict to, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    for (int j = 0; j < kBatch; ++j) to[i + j] = cast<To>(from[i + j]);
  }
  for (; i < count; ++i) to[i] = cast<To>(from[i]);
}

// The last vector overlaps the one before it, so that nothing beyond `count` is touched.
SLIPSTREAM_INLINE void convert(const float* from, float* to, std::int64_t count) {
  if (count < kLanes) {
    return store_first(to, load_first(from, static_cast<int>(count)), static_cast<int>(count));
  }
  for (std::int64_t i = 0; i + kLanes < count; i += kLanes) store(to + i, load(from + i));
  store(to + count - kLanes, load(from + count - kLanes));
}

template <class T>
void gather_as(const Patch from, float* to) {
  for (std::int64_t row = 0; row < from.rows; ++row, to += from.columns) {
    const std::byte* source = from.data + row * from.row_stride;
    const auto at = [&](std::int64_t column) {
      return cast<float>(*reinterpret_cast<const T*>(source + column * from.column_stride));
    };
    if (from.column_stride == sizeof(T)) {
      convert(reinterpret_cast<const T*>(source), to, from.columns);
    } else if (from.column_stride == 0) {
      const Vec value = repeat(at(0));
      for (std::int64_t column = 0; column < from.columns; column += kLanes) {
        store(to + column, value);
      }
    } else {
#pragma GCC unroll 4
      for (std::int64_t column = 0; column < from.columns; ++column) to[column] = at(column);
    }
  }
}

template <class T>
void scatter_as(const float* from, const Patch to) {
  for (std::int64_t row = 0; row < to.rows; ++row, from += to.columns) {
    std::byte* target = to.data + row * to.row_stride;
    if (to.column_stride == sizeof(T)) {
      convert(from, reinterpret_cast<T*>(target), to.columns);
      continue;
    }
#pragma GCC unroll 4
    for (std::int64_t column = 0; column < to.columns; ++column) {
      *reinterpret_cast<T*>(target + column * to.column_stride) = cast<T>(from[column]);
    }
  }
}

}  // namespace

void gather(const Patch& from, float* to) {
  switch (from.format) {
    case Format::Float: return gather_as<float>(from, to);
    case Format::Bool: return gather_as<Truth>(from, to);
    case Format::UInt8: return gather_as<std::uint8_t>(from, to);
    case Format::Int32: return gather_as<std::int32_t>(from, to);
    case Format::Int64: return gather_as<std::int64_t>(from, to);
    case Format::Double: return gather_as<double>(from, to);
  }
}

void scatter(const float* from, const Patch& to) {
  if (to.format == Format::Bool) return scatter_as<std::uint8_t>(from, to);
  scatter_as<float>(from, to);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
