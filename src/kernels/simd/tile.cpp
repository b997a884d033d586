#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// One tile, whose corner is at `row` and `column`. A ragged one has `lanes` columns.
template <int Rows, int Vectors, bool Ragged, bool Copying>
[[gnu::noinline]] void multiply_tile(const Tile& tile, int64_t row, int64_t column, int lanes,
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
  const int64_t scalar_step = tile.scalar_step;
  const int64_t vector_step = tile.vector_step;
  float* copy = Copying ? tile.copy + column : nullptr;
  const int64_t copy_step = tile.copy_step;
  int64_t offset = 0;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec factors[Vectors];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) factors[v] = read(vectors + v * kLanes);
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec scalar = broadcast(scalars[r][offset]);
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(scalar, factors[v], sums[r][v]);
    }
    if constexpr (Copying) {
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) store(copy + v * kLanes, factors[v]);
      copy += copy_step;
    }
    vectors += vector_step;
    offset += scalar_step;
    // Left to itself, the compiler keeps more addresses than there are registers.
    asm("" : "+r"(offset), "+r"(vectors));
  };
  int64_t left = tile.depth;
  for (; left >= Prefetcher::kInterval; left -= Prefetcher::kInterval) {
    ahead.advance();
#pragma GCC unroll 2
    for (int i = 0; i < Prefetcher::kInterval; ++i) step();
  }
  for (; left > 0; --left) step();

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

// One row of tiles from `column` on: the widest that fit, then narrower ones.
template <int Rows, bool Copying = false, int Vectors = tile_columns(Rows) / kLanes>
void multiply_band(const Tile& tile, int64_t row, int64_t column, int64_t columns,
                   Prefetcher& ahead) {
  if constexpr (Vectors == 0) {
    multiply_tile<Rows, 1, true, Copying>(tile, row, column, static_cast<int>(columns - column),
                                          ahead);
  } else {
    if constexpr (Rows <= tile_rows(Vectors * kLanes)) {
      for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
        multiply_tile<Rows, Vectors, false, Copying>(tile, row, column, kLanes, ahead);
      }
      if (column == columns) return;
    }
    constexpr int kNarrower = Vectors > kPanelVectors ? Vectors / 2 : Vectors - 1;
    multiply_band<Rows, Copying, kNarrower>(tile, row, column, columns, ahead);
  }
}

constexpr void (*kBands[])(const Tile&, int64_t, int64_t, int64_t, Prefetcher&) = {
    multiply_band<1>, multiply_band<2>, multiply_band<3>, multiply_band<4>,
    multiply_band<5>, multiply_band<6>, multiply_band<7>, multiply_band<8>,
};

void multiply_bands(const Tile& tile, int64_t row, int64_t rows, int64_t columns,
                    Prefetcher& ahead) {
  const int tallest = tile_rows(columns);
  while (row < rows) {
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

void multiply_tiles(const Tile& first, int64_t rows, int64_t columns, Prefetcher& ahead) {
  if (first.copy == nullptr) {
    multiply_bands(first, 0, rows, columns, ahead);
    return;
  }
  multiply_band<kCopyingRows, true>(first, 0, 0, columns, ahead);
  Tile rest = first;
  rest.vectors = first.copy;
  rest.vector_step = first.copy_step;
  multiply_bands(rest, kCopyingRows, rows, columns, ahead);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
