// A vector of floats as wide as the instruction set being built, and its basic operations.
// Arithmetic, comparisons, `mask ? a : b` and `v[lane]` come with the compiler's vector types.
//
// The linker keeps one copy of each inline function, and may pick one built for a wider set than
// the processor runs. So code in simd/ lives in namespace SLIPSTREAM_ISA, and calls no inline
// function from outside it, not even std::min.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SLIPSTREAM_INLINE [[gnu::always_inline]] inline

// Put before a loop over an array of vectors, so that the array can live in registers.
#define SLIPSTREAM_UNROLL _Pragma("GCC unroll 32")

// An operand of an empty `asm`, which makes the compiler hold a vector in a register.
#if defined(__x86_64__)
#define SLIPSTREAM_VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#define SLIPSTREAM_VECTOR_REGISTER "+w"
#else
#define SLIPSTREAM_VECTOR_REGISTER "+g"
#endif

// Picks lanes of `a` and then `b` by constant indices. `group(i)` lists those of lanes i to i + 3.
#if SLIPSTREAM_LANES == 16
#define SLIPSTREAM_ALL_GROUPS(group) group(0), group(4), group(8), group(12)
#elif SLIPSTREAM_LANES == 8
#define SLIPSTREAM_ALL_GROUPS(group) group(0), group(4)
#else
#define SLIPSTREAM_ALL_GROUPS(group) group(0)
#endif
#if defined(__clang__)
#define SLIPSTREAM_SHUFFLE(a, b, group) __builtin_shufflevector(a, b, SLIPSTREAM_ALL_GROUPS(group))
#else
#define SLIPSTREAM_SHUFFLE(a, b, group) \
  __builtin_shuffle(a, b, IntVec{SLIPSTREAM_ALL_GROUPS(group)})
#endif

namespace slipstream::kernels::SLIPSTREAM_ISA {

inline constexpr int kLanes = SLIPSTREAM_LANES;
#if SLIPSTREAM_LANES == 16 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
// Also the result of comparing two Vecs: all ones where true.
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));

// For numbers and, lane by lane, for vectors. If either is NaN the result is `b`.
template <class T>
SLIPSTREAM_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
SLIPSTREAM_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

SLIPSTREAM_INLINE constexpr std::int64_t divide_up(std::int64_t size, std::int64_t unit) {
  return (size + unit - 1) / unit;
}
SLIPSTREAM_INLINE constexpr std::int64_t round_up(std::int64_t size, std::int64_t unit) {
  return divide_up(size, unit) * unit;
}

// The size of the fewest equal pieces of `total` that are multiples of `unit` and within `limit`.
SLIPSTREAM_INLINE constexpr std::int64_t even_piece(std::int64_t total, std::int64_t limit,
                                                    std::int64_t unit) {
  return total <= limit ? total : round_up(divide_up(total, divide_up(total, limit)), unit);
}

// Subtracting zero keeps the sign of -0, which adding it would not.
SLIPSTREAM_INLINE Vec broadcast(float value) { return value - Vec{}; }

// Unlike arithmetic, this keeps every bit, which copies of other types rely on.
SLIPSTREAM_INLINE Vec repeat(float value) {
  return reinterpret_cast<Vec>(IntVec{} + __builtin_bit_cast(std::int32_t, value));
}

// {0, 1, 2, ...}
SLIPSTREAM_INLINE IntVec lane_indices() {
  static constexpr std::int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec indices;
  __builtin_memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

// No load or store needs alignment.
using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4)));

SLIPSTREAM_INLINE Vec load(const float* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}

SLIPSTREAM_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// Reads only the first `count` lanes, from 0 to kLanes. The others are zero.
SLIPSTREAM_INLINE Vec load_first(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif SLIPSTREAM_LANES == 8
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(lane_indices() < count));
#else
  Vec value{};
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
#endif
}

// Writes only the first `count` lanes, from 0 to kLanes.
SLIPSTREAM_INLINE void store_first(float* to, Vec value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), value);
#else
  // In pieces, because AVX2's masked store is very slow on AMD.
  const auto* from = reinterpret_cast<const float*>(&value);
  SLIPSTREAM_UNROLL
  for (int piece = kLanes; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    __builtin_memcpy(to, from, piece * sizeof(float));
    to += piece;
    from += piece;
  }
#endif
}

// The same two, for a `count` that is usually kLanes.
SLIPSTREAM_INLINE Vec load_up_to(const float* from, int count) {
  return count == kLanes ? load(from) : load_first(from, count);
}
SLIPSTREAM_INLINE void store_up_to(float* to, Vec value, int count) {
  count == kLanes ? store(to, value) : store_first(to, value, count);
}

// a * b + c, rounded once except on SSE2, which has no such instruction.
SLIPSTREAM_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif SLIPSTREAM_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the register that `sum` has. With nearly all registers in use, the compiler's
// own choice among the forms of that instruction moves sums about, and spills one.
SLIPSTREAM_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if SLIPSTREAM_LANES == 8
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Lane i of the result is lane i ^ Distance of `value`.
template <int Distance>
SLIPSTREAM_INLINE Vec swap_lanes(Vec value) {
#define SLIPSTREAM_GROUP(i) \
  (i) ^ Distance, ((i) + 1) ^ Distance, ((i) + 2) ^ Distance, ((i) + 3) ^ Distance
  return SLIPSTREAM_SHUFFLE(value, value, SLIPSTREAM_GROUP);
#undef SLIPSTREAM_GROUP
}

// Combines all lanes as a balanced tree.
template <int Distance = kLanes / 2, class Combine>
SLIPSTREAM_INLINE float reduce_lanes(Vec value, Combine combine) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    return reduce_lanes<Distance / 2>(combine(value, swap_lanes<Distance>(value)), combine);
  }
}

SLIPSTREAM_INLINE float sum_lanes(Vec value) {
  return reduce_lanes(value, [](Vec a, Vec b) { return a + b; });
}

// A NaN may or may not be passed over.
SLIPSTREAM_INLINE float max_lanes(Vec value) {
  return reduce_lanes(value, [](Vec a, Vec b) { return max(a, b); });
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
