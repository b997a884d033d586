// Between vectors of floats and the formats that hold a float in fewer bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/format.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// Conversions take eight lanes at a time, also where a vector has sixteen.
inline constexpr int kConverted = kLanes < 8 ? kLanes : 8;
using Converted = Vector<float, kConverted>;

// From Brain, Half or int8_t.
template <class E>
SLIPSTREAM_INLINE Converted widen_some(const E* from) {
#if defined(__AVX2__)
  const auto* bits = reinterpret_cast<const __m128i*>(from);
  if constexpr (std::is_same_v<E, Half>) {
    return _mm256_cvtph_ps(_mm_loadu_si128(bits));
  } else if constexpr (std::is_same_v<E, Brain>) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(bits)), 16));
  } else {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bits)));
  }
#else
  return tabulate<float>([&](int lane) { return from[lane]; });
#endif
}

// A whole vector, from any of those or from float.
template <class E>
SLIPSTREAM_INLINE Vec widen(const E* from) {
  if constexpr (std::is_same_v<E, float>) {
    return load(from);
  } else {
    Vec wide;
    SLIPSTREAM_UNROLL
    for (int lane = 0; lane < kLanes; lane += kConverted)
      write(reinterpret_cast<float*>(&wide) + lane, widen_some(from + lane));
    return wide;
  }
}

// Only the first `count` lanes. The others read as zero.
template <class E>
SLIPSTREAM_INLINE Vec widen_first(const E* from, int count) {
  if constexpr (std::is_same_v<E, float>) {
    return load_first(from, count);
  } else {
    E padded[kLanes] = {};
    __builtin_memcpy(padded, from, count * sizeof(E));
    return widen(padded);
  }
}

// To the nearest Half.
SLIPSTREAM_INLINE void narrow(Vec value, Half* to) {
#if defined(__AVX2__)
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; lane += kConverted)
    write(to + lane,
          _mm256_cvtps_ph((read<float, kConverted>(reinterpret_cast<float*>(&value) + lane)), 0));
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<Half>(value[lane]);
#endif
}

SLIPSTREAM_INLINE Vec round_to_half(Vec value) {
  Half halves[kLanes];
  narrow(value, halves);
  return widen(halves);
}

// To the nearest, and between two to the even one.
SLIPSTREAM_INLINE Vec round_to_brain(Vec value) {
  const auto word = ring(bits(value));
  return reinterpret_cast<Vec>(((word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000) |
                               ring(is_nan(value)));
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
