// The table of formats: how a number lies in memory, and what it is computed in.
#pragma once

#include <cstdint>

// A row has the name, the type of an element, and the domain: the format whose vectors compute it.
// Loading and storing a number in its own domain keeps its bits.
#define SLIPSTREAM_FORMATS(X)   \
  X(Float, float, Float)        \
  X(Double, double, Double)     \
  X(Int32, std::int32_t, Int32) \
  X(Int64, std::int64_t, Int64) \
  X(BFloat16, Brain, Float)     \
  X(Half, Half, Float)          \
  X(Int16, std::int16_t, Int32) \
  X(Int8, std::int8_t, Int32)   \
  X(UInt8, std::uint8_t, Int32) \
  X(Bool, Truth, Int32)

namespace slipstream::kernels {

// A bool in memory. Any byte but 0 is true: an image's mask may hold 255. Every domain can store
// one, and holds it as 0 or 1.
enum class Truth : std::uint8_t {};

// The two floats of 16 bits. A loop rounds to them by an operation of its own, and then stores.
using Half = _Float16;

// The upper half of a float.
struct Brain {
  Brain() = default;
  [[gnu::always_inline]] explicit Brain(float exact)
      : bits(static_cast<std::uint16_t>(__builtin_bit_cast(std::uint32_t, exact) >> 16)) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  [[gnu::always_inline]] operator float() const {
    return __builtin_bit_cast(float, std::uint32_t{bits} << 16);
  }

  std::uint16_t bits;
};

enum class Format : std::uint8_t {
#define SLIPSTREAM_ENUMERATOR(name, ...) name,
  SLIPSTREAM_FORMATS(SLIPSTREAM_ENUMERATOR)
#undef SLIPSTREAM_ENUMERATOR
};

struct FormatInfo {
  const char* name;
  std::int64_t size;
  Format domain;
};

inline constexpr FormatInfo kFormats[] = {
#define SLIPSTREAM_ROW(name, type, domain) {#name, sizeof(type), Format::domain},
    SLIPSTREAM_FORMATS(SLIPSTREAM_ROW)
#undef SLIPSTREAM_ROW
};

[[gnu::always_inline]] constexpr const FormatInfo& info(Format format) {
  return kFormats[static_cast<int>(format)];
}

[[gnu::always_inline]] constexpr bool is_real(Format format) {
  return info(format).domain == Format::Float || info(format).domain == Format::Double;
}

// Calls `visit.operator()<Element>()`.
template <class Visit>
[[gnu::always_inline]] inline decltype(auto) with_element(Format format, const Visit& visit) {
  switch (format) {
#define SLIPSTREAM_CASE(name, type, domain) \
  case Format::name: return visit.template operator()<type>();
    SLIPSTREAM_FORMATS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
  }
  __builtin_unreachable();
}

// The same for a format that is a domain.
template <class Visit>
[[gnu::always_inline]] inline decltype(auto) with_lane(Format domain, const Visit& visit) {
  switch (domain) {
    case Format::Float: return visit.template operator()<float>();
    case Format::Double: return visit.template operator()<double>();
    case Format::Int32: return visit.template operator()<std::int32_t>();
    case Format::Int64: return visit.template operator()<std::int64_t>();
    default: __builtin_unreachable();
  }
}

}  // namespace slipstream::kernels
