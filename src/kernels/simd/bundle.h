// Several vectors that go through each step of a function together, and what the functions of
// float32 and of float64 share.
#pragma once

#include "kernels/simd/functions.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

#define SLIPSTREAM_EACH(Result, ...)                                 \
  Result result;                                                     \
  SLIPSTREAM_UNROLL                                                  \
  for (int i = 0; i < kSideBySide; ++i) result.v[i] = (__VA_ARGS__); \
  return result

template <class T>
struct Bundle {
  using V = Vector<T>;
  using Bits = Bundle<BitsOf<T>>;

  V v[kSideBySide];

  Bundle() = default;
  SLIPSTREAM_INLINE Bundle(T value) {  // NOLINT(google-explicit-constructor)
    SLIPSTREAM_UNROLL
    for (V& vector : v) vector = splat(value);
  }

  // Integers wrap around, since the bits of a NaN may be any number.
#define SLIPSTREAM_OPERATOR(op)                                                   \
  SLIPSTREAM_INLINE friend Bundle operator op(const Bundle& a, const Bundle& b) { \
    SLIPSTREAM_EACH(Bundle, reinterpret_cast<V>(ring(a.v[i]) op ring(b.v[i])));   \
  }
  SLIPSTREAM_OPERATOR(+)
  SLIPSTREAM_OPERATOR(-)
  SLIPSTREAM_OPERATOR(*)
  SLIPSTREAM_OPERATOR(/)
  SLIPSTREAM_OPERATOR(&)
  SLIPSTREAM_OPERATOR(|)
  SLIPSTREAM_OPERATOR(^)
#undef SLIPSTREAM_OPERATOR

  SLIPSTREAM_INLINE friend Bits operator<(const Bundle& a, const Bundle& b) {
    SLIPSTREAM_EACH(Bits, a.v[i] < b.v[i]);
  }
  SLIPSTREAM_INLINE friend Bits operator==(const Bundle& a, const Bundle& b) {
    SLIPSTREAM_EACH(Bits, a.v[i] == b.v[i]);
  }
  SLIPSTREAM_INLINE Bundle operator-() const { SLIPSTREAM_EACH(Bundle, -v[i]); }
  SLIPSTREAM_INLINE Bundle operator<<(int by) const {
    SLIPSTREAM_EACH(Bundle, reinterpret_cast<V>(ring(v[i]) << by));
  }
  SLIPSTREAM_INLINE Bundle operator>>(int by) const { SLIPSTREAM_EACH(Bundle, v[i] >> by); }

  // Fills with zeros, where `>>` fills with the sign.
  SLIPSTREAM_INLINE friend Bundle shifted_down(const Bundle& a, int by) {
    SLIPSTREAM_EACH(Bundle, reinterpret_cast<V>(ring(a.v[i]) >> by));
  }
  SLIPSTREAM_INLINE friend Bundle mul_add(const Bundle& a, const Bundle& b, const Bundle& c) {
    SLIPSTREAM_EACH(Bundle, fma(a.v[i], b.v[i], c.v[i]));
  }
  // These two keep a NaN.
  SLIPSTREAM_INLINE friend Bundle at_most(const Bundle& a, T bound) {
    SLIPSTREAM_EACH(Bundle, min(splat(bound), a.v[i]));
  }
  SLIPSTREAM_INLINE friend Bundle at_least(const Bundle& a, T bound) {
    SLIPSTREAM_EACH(Bundle, max(splat(bound), a.v[i]));
  }
};

template <class T>
using RealOf = std::conditional_t<sizeof(T) == sizeof(float), float, double>;

template <class T>
SLIPSTREAM_INLINE Bundle<BitsOf<T>> bits(const Bundle<T>& a) {
  SLIPSTREAM_EACH(Bundle<BitsOf<T>>, bits(a.v[i]));
}

template <class T>
SLIPSTREAM_INLINE Bundle<RealOf<T>> from_bits(const Bundle<T>& a) {
  SLIPSTREAM_EACH(Bundle<RealOf<T>>, reinterpret_cast<Vector<RealOf<T>>>(a.v[i]));
}

template <class T>
SLIPSTREAM_INLINE Bundle<RealOf<T>> where(const Bundle<T>& mask, const Bundle<RealOf<T>>& a,
                                          const Bundle<RealOf<T>>& b) {
  SLIPSTREAM_EACH(Bundle<RealOf<T>>, mask.v[i] ? a.v[i] : b.v[i]);
}

template <class T>
SLIPSTREAM_INLINE Bundle<T> zero_where(const Bundle<BitsOf<T>>& mask, const Bundle<T>& x) {
  return from_bits((mask ^ -1) & bits(x));
}

template <class T>
inline constexpr BitsOf<T> kSignOf = __builtin_bit_cast(BitsOf<T>, static_cast<T>(-0.0));

template <class T>
SLIPSTREAM_INLINE Bundle<T> abs(const Bundle<T>& x) {
  return from_bits(bits(x) & ~kSignOf<T>);
}

// Makes `x` negative wherever `sign` is.
template <class T>
SLIPSTREAM_INLINE Bundle<T> with_sign(const Bundle<T>& x, const Bundle<T>& sign) {
  return from_bits(bits(x) | (bits(sign) & kSignOf<T>));
}

// The coefficients start with the constant one.
template <class T, class... Higher>
SLIPSTREAM_INLINE Bundle<T> polynomial(const Bundle<T>& x, T lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    return mul_add(polynomial(x, higher...), x, lowest);
  }
}

#if defined(__AVX2__)

template <int Direction, class V>
SLIPSTREAM_INLINE V rounded(V x) {
  constexpr int kMode = Direction | _MM_FROUND_NO_EXC;
#if defined(__AVX512F__)
  if constexpr (sizeof x[0] == sizeof(float)) return _mm512_maskz_roundscale_ps(0xFFFF, x, kMode);
  if constexpr (sizeof x[0] == sizeof(double)) return _mm512_maskz_roundscale_pd(0xFF, x, kMode);
#else
  if constexpr (sizeof x[0] == sizeof(float)) return _mm256_round_ps(x, kMode);
  if constexpr (sizeof x[0] == sizeof(double)) return _mm256_round_pd(x, kMode);
#endif
}

#define SLIPSTREAM_ROUNDING(name, direction)                \
  template <class T>                                        \
  SLIPSTREAM_INLINE Bundle<T> name(const Bundle<T>& x) {    \
    SLIPSTREAM_EACH(Bundle<T>, rounded<direction>(x.v[i])); \
  }
SLIPSTREAM_ROUNDING(round, _MM_FROUND_TO_NEAREST_INT)
SLIPSTREAM_ROUNDING(floor, _MM_FROUND_TO_NEG_INF)
SLIPSTREAM_ROUNDING(ceil, _MM_FROUND_TO_POS_INF)
SLIPSTREAM_ROUNDING(trunc, _MM_FROUND_TO_ZERO)
#undef SLIPSTREAM_ROUNDING

#else

// Halves go to the even neighbour. From kWhole on, every number is an integer.
template <class T>
SLIPSTREAM_INLINE Bundle<T> round(const Bundle<T>& x) {
  constexpr T kWhole = sizeof(T) == sizeof(float) ? 0x1p23 : 0x1p52;
  const Bundle<T> size = abs(x);
  return with_sign(where(size < kWhole, (size + kWhole) - kWhole, size), x);
}

template <class T>
SLIPSTREAM_INLINE Bundle<T> floor(const Bundle<T>& x) {
  const Bundle<T> nearest = round(x);
  return where(x < nearest, nearest - T{1}, nearest);
}

template <class T>
SLIPSTREAM_INLINE Bundle<T> ceil(const Bundle<T>& x) {
  return -floor(-x);
}

template <class T>
SLIPSTREAM_INLINE Bundle<T> trunc(const Bundle<T>& x) {
  return with_sign(floor(abs(x)), x);
}

#endif

// The sine of `quarter` quarter turns and a rest, from the rest's sine and cosine.
template <class T>
SLIPSTREAM_INLINE Bundle<T> turned(const Bundle<BitsOf<T>>& quarter, const Bundle<T>& sine,
                                   const Bundle<T>& cosine) {
  const Bundle<T> size = where(0 - (quarter & 1), cosine, sine);
  return from_bits(bits(size) ^ ((quarter << (8 * sizeof(T) - 2)) & kSignOf<T>));
}

template <class V, class Exact>
[[gnu::noinline]] V mended_lanes(V result, V x, MaskOf<V> far, Exact exact) {
  for (int lane = 0; lane < kLanesOf<LaneOf<V>>; ++lane) {
    if (far[lane] != 0) result[lane] = exact(x[lane]);
  }
  return result;
}

// Lets `exact` give the result wherever `x` is larger than `limit`.
template <class T, class Exact>
SLIPSTREAM_INLINE Bundle<T> mended(const Bundle<T>& near, const Bundle<T>& x, T limit,
                                   Exact exact) {
  const Bundle<BitsOf<T>> far = limit < abs(x);
  Vector<BitsOf<T>> any = {};
  SLIPSTREAM_UNROLL
  for (int i = 0; i < kSideBySide; ++i) any |= far.v[i];
  const bool is_near = __builtin_expect(!any_of(any), 1);
  SLIPSTREAM_EACH(Bundle<T>,
                  is_near ? near.v[i] : mended_lanes(near.v[i], x.v[i], far.v[i], exact));
}

template <class T, Bundle<T> (*Function)(const Bundle<T>&)>
[[gnu::noinline]] void apply(Vector<T>* values, int count) {
  for (Vector<T>* end = values + count; values != end; values += kSideBySide) {
    Bundle<T> x;
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kSideBySide; ++i) x.v[i] = values[i];
    const Bundle<T> image = Function(x);
    SLIPSTREAM_UNROLL
    for (int i = 0; i < kSideBySide; ++i) values[i] = image.v[i];
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
