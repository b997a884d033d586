#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// One tile, whose corner is at `row` and `column`. A ragged one has `lanes` columns. In a dense
// one, each step follows the last in both operands, which saves all work on addresses.
template <int Rows, int Vectors, bool Ragged, bool Dense>
SLIPSTREAM_INLINE void compute_tile(const Tile& tile, int64_t row, int64_t column, int lanes,
                                    Prefetcher& ahead) {
  const auto read = [lanes](const float* from) {
    return Ragged ? load_first(from, lanes) : load(from);
  };
  Vec sums[Rows][Vectors];
  const float* scalars[Rows];
  SLIPSTREAM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    scalars[r] = tile.scalars + (row + r) * tile.scalar_row;
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{};
  }

  const float* vectors = tile.vectors + column;
  const int64_t scalar_step = Dense ? 1 : tile.scalar_step;
  const int64_t vector_step = Dense ? Vectors * kLanes : tile.vector_step;
  int64_t offset = 0;
  const auto step = [&](int ahead_by) __attribute__((always_inline)) {
    Vec factors[Vectors];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v)
      factors[v] = read(vectors + ahead_by * vector_step + v * kLanes);
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec scalar = broadcast(scalars[r][offset + ahead_by * scalar_step]);
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(scalar, factors[v], sums[r][v]);
    }
  };
  const auto move = [&](int steps) __attribute__((always_inline)) {
    vectors += steps * vector_step;
    offset += steps * scalar_step;
    // Left to itself, the compiler keeps more addresses than there are registers.
    asm("" : "+r"(offset), "+r"(vectors));
  };
  int64_t left = tile.depth;
  for (; left >= Prefetcher::kInterval; left -= Prefetcher::kInterval) {
    ahead.advance();
    if constexpr (Dense) {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Prefetcher::kInterval; ++i) step(i);
      move(Prefetcher::kInterval);
    } else {
#pragma GCC unroll 2
      for (int i = 0; i < Prefetcher::kInterval; ++i, move(1)) step(0);
    }
  }
  for (; left > 0; --left, move(1)) step(0);

  if (tile.addend != nullptr) {
    const float* addend = tile.addend + row * tile.addend_row + column;
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r, addend += tile.addend_row) {
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += read(addend + v * kLanes);
    }
  }
  const int64_t out_row = tile.out_row;
  float* out = tile.out + row * out_row + column;
  SLIPSTREAM_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_row) {
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Ragged ? store_first(out, sums[r][v], lanes) : store(out + v * kLanes, sums[r][v]);
    }
  }
}

template <int Rows, int Vectors, bool Ragged>
[[gnu::noinline]] void multiply_tile(const Tile& tile, int64_t row, int64_t column, int lanes,
                                     Prefetcher& ahead) {
  compute_tile<Rows, Vectors, Ragged, false>(tile, row, column, lanes, ahead);
}

// Takes `count` dense tiles down a whole panel, from `row` on.
template <int Rows>
[[gnu::noinline]] void multiply_down(const Tile& tile, int64_t row, int64_t count,
                                     Prefetcher& ahead) {
  for (; count > 0; --count, row += Rows) {
    compute_tile<Rows, kPanelVectors, false, true>(tile, row, 0, kLanes, ahead);
  }
}

// One row of tiles from `column` on: the widest that fit, then narrower ones.
template <int Rows, int Vectors = tile_columns(Rows) / kLanes>
void multiply_band(const Tile& tile, int64_t row, int64_t column, int64_t columns,
                   Prefetcher& ahead) {
  if constexpr (Vectors == 0) {
    multiply_tile<Rows, 1, true>(tile, row, column, static_cast<int>(columns - column), ahead);
  } else {
    if constexpr (Rows <= tile_rows(Vectors * kLanes)) {
      for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
        multiply_tile<Rows, Vectors, false>(tile, row, column, kLanes, ahead);
      }
      if (column == columns) return;
    }
    constexpr int kNarrower = Vectors > kPanelVectors ? Vectors / 2 : Vectors - 1;
    multiply_band<Rows, kNarrower>(tile, row, column, columns, ahead);
  }
}

constexpr void (*kBands[])(const Tile&, int64_t, int64_t, int64_t, Prefetcher&) = {
    multiply_band<1>, multiply_band<2>, multiply_band<3>, multiply_band<4>,
    multiply_band<5>, multiply_band<6>, multiply_band<7>, multiply_band<8>,
};

void multiply_bands(const Tile& tile, int64_t rows, int64_t columns, Prefetcher& ahead) {
  const int tallest = tile_rows(columns);
  for (int64_t row = 0; row < rows;) {
    // The last two bands share what is left, since a very short one cannot hide its latency.
    const int64_t left = rows - row;
    const int64_t band = left <= tallest ? left : min<int64_t>((left + 1) / 2, tallest);
    kBands[band - 1](tile, row, 0, columns, ahead);
    row += band;
  }
}

}  // namespace

void Prefetcher::aim(const float* start, int64_t runs, int64_t length, int64_t stride,
                     int64_t steps) {
  if (length == stride) {
    length *= runs;
    runs = min<int64_t>(runs, 1);
  }
  const auto skew = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(start) % kCacheLineBytes);
  next_ = reinterpret_cast<const char*>(start) - skew;
  run_bytes_ = length * int64_t{sizeof(float)} + skew;
  run_end_ = next_ + run_bytes_;
  stride_bytes_ = stride * int64_t{sizeof(float)};
  runs_ = runs;
  burst_ = static_cast<int>(divide_up(runs * length * kInterval, steps * kCacheLineBytes / 4));
}

void multiply_tiles(const Tile& tile, int64_t rows, int64_t columns, Prefetcher& ahead) {
  const bool is_dense =
      columns == kPanelColumns && tile.vector_step == kPanelColumns && tile.scalar_step == 1;
  if (!is_dense || rows < 4 || rows == 7) return multiply_bands(tile, rows, columns, ahead);
  // Tiles of six rows, then at most two of four and one of five.
  const int64_t odd = rows % 2;
  const int64_t even = rows - 5 * odd;
  const int64_t short_tiles = (6 - even % 6) % 6 / 2;
  const int64_t tall_tiles = (even - 4 * short_tiles) / 6;
  multiply_down<6>(tile, 0, tall_tiles, ahead);
  if (short_tiles != 0) multiply_down<4>(tile, 6 * tall_tiles, short_tiles, ahead);
  if (odd != 0) multiply_band<5>(tile, even, 0, columns, ahead);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
