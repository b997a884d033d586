// A vector seen as groups of four floats, within which every instruction set shuffles cheaply.
#pragma once

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

using Quad = float __attribute__((vector_size(16)));

SLIPSTREAM_INLINE Quad load_quad(const float* from) {
  Quad quad;
  __builtin_memcpy(&quad, from, sizeof quad);
  return quad;
}

// The vector {quad(0), quad(1), ...}.
template <class Source>
SLIPSTREAM_INLINE Vec join_quads(Source quad) {
#if defined(__AVX512F__)
  Vec joined = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  joined = _mm512_insertf32x4(joined, quad(2), 2);
  return _mm512_insertf32x4(joined, quad(3), 3);
#elif SLIPSTREAM_LANES == 8
  return _mm256_set_m128(quad(1), quad(0));
#else
  Vec joined;
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) joined[lane] = quad(lane / 4)[lane % 4];
  return joined;
#endif
}

// In each group, picks four of the eight floats that `a` and then `b` have there.
template <int... Picks>
SLIPSTREAM_INLINE Vec shuffle_quads(Vec a, Vec b) {
#define SLIPSTREAM_GROUP(first) ((first) + Picks % 4 + Picks / 4 * kLanes)...
  return SLIPSTREAM_SHUFFLE(a, b, SLIPSTREAM_GROUP);
#undef SLIPSTREAM_GROUP
}

// Transposes the 4x4 matrix that the four vectors hold in each group.
SLIPSTREAM_INLINE void transpose_quads(Vec (&rows)[4]) {
  const Vec upper_left = shuffle_quads<0, 4, 1, 5>(rows[0], rows[1]);
  const Vec upper_right = shuffle_quads<2, 6, 3, 7>(rows[0], rows[1]);
  const Vec lower_left = shuffle_quads<0, 4, 1, 5>(rows[2], rows[3]);
  const Vec lower_right = shuffle_quads<2, 6, 3, 7>(rows[2], rows[3]);
  rows[0] = shuffle_quads<0, 1, 4, 5>(upper_left, lower_left);
  rows[1] = shuffle_quads<2, 3, 6, 7>(upper_left, lower_left);
  rows[2] = shuffle_quads<0, 1, 4, 5>(upper_right, lower_right);
  rows[3] = shuffle_quads<2, 3, 6, 7>(upper_right, lower_right);
}

// Four adjacent floats from `start_of(lane)` for each lane, as four vectors.
template <class Start>
SLIPSTREAM_INLINE void read_across(Start start_of, Vec (&columns)[4]) {
  SLIPSTREAM_UNROLL
  for (int i = 0; i < 4; ++i) {
    columns[i] = join_quads([&](int quad) { return load_quad(start_of(4 * quad + i)); });
  }
  transpose_quads(columns);
}

// Where each lane's row starts. Lanes beyond `count` repeat the last row.
struct LaneRows {
  SLIPSTREAM_INLINE LaneRows(const float* first, std::int64_t stride, std::int64_t count) {
    SLIPSTREAM_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      starts[lane] = first + min<std::int64_t>(lane, count - 1) * stride;
    }
  }

  // Four adjacent columns, each as a vector.
  SLIPSTREAM_INLINE void read_four(std::int64_t column, Vec (&columns)[4]) const {
    read_across([&](int lane) { return starts[lane] + column; }, columns);
  }

  const float* starts[kLanes];
};

// {sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)}, for little more than the cost of one.
SLIPSTREAM_INLINE Quad sum_lanes_of_four(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = shuffle_quads<0, 4, 1, 5>(a, b) + shuffle_quads<2, 6, 3, 7>(a, b);
  const Vec cd = shuffle_quads<0, 4, 1, 5>(c, d) + shuffle_quads<2, 6, 3, 7>(c, d);
  Vec sums = shuffle_quads<0, 1, 4, 5>(ab, cd) + shuffle_quads<2, 3, 6, 7>(ab, cd);
  if constexpr (kLanes > 8) sums += swap_lanes<kLanes / 2>(sums);
  if constexpr (kLanes > 4) sums += swap_lanes<4 % kLanes>(sums);
  return Quad{sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
