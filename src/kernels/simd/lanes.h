// Vectors of any type of lane, as wide as those of vec.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

inline constexpr int kVectorBytes = sizeof(Vec);

template <class T>
inline constexpr int kLanesOf = kVectorBytes / sizeof(T);

template <class T, int Count>
struct VectorType {
  using Type [[gnu::vector_size(Count * sizeof(T))]] = T;
};
template <class T, int Count = kLanesOf<T>>
using Vector = typename VectorType<T, Count>::Type;
using WideVec = Vector<double>;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;
// The integer as wide as T. A comparison gives vectors of those.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class V>
using MaskOf = Vector<BitsOf<LaneOf<V>>>;

template <class V>
SLIPSTREAM_INLINE MaskOf<V> bits(V value) {
  return reinterpret_cast<MaskOf<V>>(value);
}

// For numbers and vectors, of integers too.
template <class V>
SLIPSTREAM_INLINE auto is_nan(V value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// Arithmetic on these wraps around if they are integers.
template <class V>
SLIPSTREAM_INLINE auto ring(V value) {
  if constexpr (std::is_integral_v<LaneOf<V>>) {
    return reinterpret_cast<Vector<std::make_unsigned_t<LaneOf<V>>>>(value);
  } else {
    return value;
  }
}

// Keeps every bit.
template <class T>
SLIPSTREAM_INLINE Vector<T> splat(T value) {
  return reinterpret_cast<Vector<T>>(Vector<BitsOf<T>>{} + __builtin_bit_cast(BitsOf<T>, value));
}

// A vector whose lane i is `lane(i)`.
template <class T, class Lane>
SLIPSTREAM_INLINE Vector<T> tabulate(Lane lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Vector<T>{static_cast<T>(lane(I))...};
  }(std::make_integer_sequence<int, kLanesOf<T>>());
}

template <class T>
SLIPSTREAM_INLINE Vector<BitsOf<T>> indices_for() {
  return tabulate<BitsOf<T>>([](int lane) { return lane; });
}

// Lane i of the result is lane `Source(i)` of `a` and then `b`.
template <auto Source, class V>
SLIPSTREAM_INLINE V shuffled(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Source(I)...);
#else
    return __builtin_shuffle(a, b, MaskOf<V>{Source(I)...});
#endif
  }(std::make_integer_sequence<int, kLanesOf<LaneOf<V>>>());
}

template <class T, int Count = kLanesOf<T>>
SLIPSTREAM_INLINE Vector<T, Count> read(const void* from) {
  Vector<T, Count> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
SLIPSTREAM_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Only the first `count` lanes. The others read as zero.
template <class T>
SLIPSTREAM_INLINE Vector<T> read_first(const void* from, int count) {
  if constexpr (kLanes == 4) {
    return tabulate<T>([&](int lane) {
      T value = 0;
      if (lane < count) __builtin_memcpy(&value, static_cast<const T*>(from) + lane, sizeof value);
      return value;
    });
  } else {
    const int floats = count * (kLanes / kLanesOf<T>);
    return reinterpret_cast<Vector<T>>(load_first(static_cast<const float*>(from), floats));
  }
}

template <class V>
SLIPSTREAM_INLINE void write_first(void* to, V value, int count) {
  store_first(static_cast<float*>(to), reinterpret_cast<Vec>(value),
              count * (kLanes / kLanesOf<LaneOf<V>>));
}

template <class Mask>
SLIPSTREAM_INLINE bool any_of(Mask mask) {
#if SLIPSTREAM_LANES == 8
  return _mm256_movemask_ps(reinterpret_cast<__m256>(mask)) != 0;
#else
  const auto words = reinterpret_cast<Vector<std::int64_t>>(mask);
  std::int64_t any = 0;
  SLIPSTREAM_UNROLL
  for (int i = 0; i < kLanesOf<std::int64_t>; ++i) any |= words[i];
  return any != 0;
#endif
}

SLIPSTREAM_INLINE WideVec fma(WideVec a, WideVec b, WideVec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif SLIPSTREAM_LANES == 8
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

template <class V>
SLIPSTREAM_INLINE V square_root(V x) {
  constexpr bool kWide = sizeof(LaneOf<V>) == sizeof(double);
#if defined(__AVX512F__)
  if constexpr (kWide) return _mm512_maskz_sqrt_pd(0xFF, x);
  if constexpr (!kWide) return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif SLIPSTREAM_LANES == 8
  if constexpr (kWide) return _mm256_sqrt_pd(x);
  if constexpr (!kWide) return _mm256_sqrt_ps(x);
#elif defined(__aarch64__)
  if constexpr (kWide) return vsqrtq_f64(x);
  if constexpr (!kWide) return vsqrtq_f32(x);
#else
  return tabulate<LaneOf<V>>(
      [&](int lane) { return kWide ? __builtin_sqrt(x[lane]) : __builtin_sqrtf(x[lane]); });
#endif
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
