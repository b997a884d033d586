#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// How a tile reads its operands.
enum class Walk : std::uint8_t {
  Strided,
  Ragged,   // Only the first lanes of one vector.
  Dense,    // Each step follows the last in both operands, which saves all work on addresses.
  Unaided,  // Dense, and leaves prefetching to its caller.
  Turned,   // Dense vectors, and the scalars of one step are adjacent.
  Copying,  // Also writes the vectors out, one step after another.
};

// One tile, whose corner is at `row` and `column`. A ragged one has `lanes` columns.
template <int Rows, int Vectors, Walk How>
SLIPSTREAM_INLINE void compute_tile(const Tile& tile, int64_t row, int64_t column, int lanes,
                                    Prefetcher& ahead, float* copy = nullptr,
                                    const Finish* finishes = nullptr) {
  constexpr bool kRagged = How == Walk::Ragged;
  constexpr bool kDense = How == Walk::Dense || How == Walk::Unaided;
  constexpr bool kTurned = How == Walk::Turned;
  const auto read = [lanes](const float* from) {
    return kRagged ? load_first(from, lanes) : load(from);
  };
  Vec sums[Rows][Vectors];
  const float* scalars[Rows];
  SLIPSTREAM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    scalars[r] = tile.scalars + (row + r) * (kTurned ? 1 : tile.scalar_row);
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{};
  }

  const float* vectors = tile.vectors + column;
  const int64_t scalar_step = kDense ? 1 : tile.scalar_step;
  const int64_t vector_step = kDense || kTurned ? Vectors * kLanes : tile.vector_step;
  int64_t offset = 0;
  const auto step = [&](int ahead_by) __attribute__((always_inline)) {
    Vec factors[Vectors];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v)
      factors[v] = read(vectors + ahead_by * vector_step + v * kLanes);
    if constexpr (How == Walk::Copying) {
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v, copy += kLanes) store(copy, factors[v]);
    }
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec scalar =
          broadcast(kTurned ? scalars[0][r] : scalars[r][offset + ahead_by * scalar_step]);
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], scalar, factors[v]);
    }
    if constexpr (kTurned) {
      scalars[0] += scalar_step;
      asm("" : "+r"(scalars[0]));
    }
  };
  const auto move = [&](int steps) __attribute__((always_inline)) {
    vectors += steps * vector_step;
    // Left to itself, the compiler keeps more addresses than there are registers.
    asm("" : "+r"(vectors));
    if constexpr (kDense) {
      // On Intel's processors, a multiply-add from an indexed address is an operation more.
      SLIPSTREAM_UNROLL
      for (const float*& next : scalars) {
        next += steps;
        asm("" : "+r"(next));
      }
    } else if constexpr (!kTurned) {
      offset += steps * scalar_step;
      asm("" : "+r"(offset));
    }
  };
  int64_t left = tile.depth;
  for (; left >= Prefetcher::kInterval; left -= Prefetcher::kInterval) {
    if constexpr (How != Walk::Unaided) ahead.advance();
    if constexpr (kDense || kTurned) {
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
  if (finishes != nullptr) {
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r, out += out_row) {
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) finishes[row + r].write_at(out + v * kLanes, sums[r][v]);
    }
    return;
  }
  SLIPSTREAM_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_row) {
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      kRagged ? store_first(out, sums[r][v], lanes) : store(out + v * kLanes, sums[r][v]);
    }
  }
}

template <int Rows, int Vectors, Walk How>
[[gnu::noinline]] void multiply_tile(const Tile& tile, int64_t row, int64_t column, int lanes,
                                     Prefetcher& ahead) {
  compute_tile<Rows, Vectors, How>(tile, row, column, lanes, ahead);
}

// Takes `count` dense tiles down a whole panel, from `row` on.
template <int Rows, int Vectors, Walk How = Walk::Dense>
[[gnu::noinline]] void multiply_down(const Tile& tile, int64_t row, int64_t count,
                                     Prefetcher& ahead) {
  for (; count > 0; --count, row += Rows) {
    compute_tile<Rows, Vectors, How>(tile, row, 0, kLanes, ahead);
  }
}

// One band of rows across `count` whole panels.
template <int Rows>
[[gnu::noinline]] void multiply_panels(const Tile& whole, int64_t row, int64_t count, int64_t piece,
                                       Prefetcher& ahead, const Finish* finishes) {
  Tile tile = whole;
  for (int64_t column = 0; column < count * kPanelColumns; column += kPanelColumns) {
    tile.out = whole.out + column;
    tile.addend = whole.addend == nullptr ? nullptr : whole.addend + column;
    tile.addend_row = whole.addend_row;
    for (int64_t step = 0; step < whole.depth; step += piece) {
      tile.scalars = whole.scalars + step;
      tile.depth = min(piece, whole.depth - step);
      ahead.advance();
      compute_tile<Rows, kPanelVectors, Walk::Unaided>(
          tile, row, 0, kLanes, ahead, nullptr, step + piece < whole.depth ? nullptr : finishes);
      tile.vectors += tile.depth * kPanelColumns;
      tile.addend = tile.out;
      tile.addend_row = tile.out_row;
    }
  }
}

// One row of tiles from `column` on: the widest that fit, then narrower ones.
template <int Rows, int Vectors = tile_columns(Rows) / kLanes>
void multiply_band(const Tile& tile, int64_t row, int64_t column, int64_t columns,
                   Prefetcher& ahead) {
  if constexpr (Vectors == 0) {
    multiply_tile<Rows, 1, Walk::Ragged>(tile, row, column, static_cast<int>(columns - column),
                                         ahead);
  } else {
    if constexpr (Rows <= tile_rows(Vectors * kLanes)) {
      for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
        multiply_tile<Rows, Vectors, Walk::Strided>(tile, row, column, kLanes, ahead);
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

// The last two bands share what is left, since a very short one cannot hide its latency.
SLIPSTREAM_INLINE int64_t next_band(int64_t left, int64_t tallest) {
  return left <= tallest ? left : min((left + 1) / 2, tallest);
}

// The rows from `row` up to `rows`.
void multiply_bands(const Tile& tile, int64_t row, int64_t rows, int64_t columns,
                    Prefetcher& ahead) {
  const int tallest = tile_rows(columns);
  while (row < rows) {
    const int64_t band = next_band(rows - row, tallest);
    kBands[band - 1](tile, row, 0, columns, ahead);
    row += band;
  }
}

// Dense operands, and a whole panel.
template <Walk How>
void multiply_wide(const Tile& tile, int64_t rows, Prefetcher& ahead) {
  if (rows < 4 || rows == 7) return multiply_bands(tile, 0, rows, kPanelColumns, ahead);
  // Tiles of six rows, then at most two of four and one of five.
  const int64_t odd = rows % 2;
  const int64_t even = rows - 5 * odd;
  const int64_t short_tiles = (6 - even % 6) % 6 / 2;
  const int64_t tall_tiles = (even - 4 * short_tiles) / 6;
  multiply_down<6, kPanelVectors, How>(tile, 0, tall_tiles, ahead);
  if (short_tiles != 0)
    multiply_down<4, kPanelVectors, How>(tile, 6 * tall_tiles, short_tiles, ahead);
  if (odd != 0) multiply_band<5>(tile, even, 0, kPanelColumns, ahead);
}

// Dense operands, and fewer vectors than a panel has.
template <int Vectors = kPanelVectors - 1>
void multiply_narrow(const Tile& tile, int64_t rows, int64_t columns, Prefetcher& ahead) {
  if constexpr (Vectors > 1) {
    if (columns < Vectors * kLanes) return multiply_narrow<Vectors - 1>(tile, rows, columns, ahead);
  }
  constexpr int kRows = tile_rows(Vectors * kLanes);
  // What is left over makes no band of less than half that height.
  const int64_t count = (rows % kRows == 0 ? rows : rows - kRows / 2) / kRows;
  if (count > 0) multiply_down<kRows, Vectors>(tile, 0, count, ahead);
  multiply_bands(tile, count * kRows, rows, columns, ahead);
}

// The part of `tile` from this row and column on.
Tile corner(Tile tile, int64_t row, int64_t column) {
  tile.scalars += row * tile.scalar_row;
  tile.vectors += column;
  if (tile.addend != nullptr) tile.addend += row * tile.addend_row + column;
  tile.out += row * tile.out_row + column;
  return tile;
}

constexpr int64_t kRaggedRows = 48;

// A last panel that is not whole. Its padding is multiplied too, since dense tiles are the fastest.
void multiply_ragged(const Tile& tile, int64_t rows, int64_t columns, int64_t piece,
                     const Finish* finishes) {
  Vec room[kRaggedRows * kPanelVectors];
  auto* sums = reinterpret_cast<float*>(room);
  const int64_t width = round_up(columns, kLanes);
  Prefetcher idle;
  for (int64_t step = 0; step < tile.depth; step += piece) {
    multiply_tiles({tile.scalars + step, tile.scalar_row, 1, tile.vectors + step * width, width,
                    min(piece, tile.depth - step), step > 0 ? sums : nullptr, width, sums, width},
                   rows, width, idle);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const int lanes = static_cast<int>(min<int64_t>(columns - c, kLanes));
      Vec total = load(sums + row * width + c);
      if (tile.addend != nullptr)
        total += load_up_to(tile.addend + row * tile.addend_row + c, lanes);
      float* out = tile.out + row * tile.out_row + c;
      finishes != nullptr ? finishes[row].write_at(out, total, lanes)
                          : store_up_to(out, total, lanes);
    }
  }
}

}  // namespace

void Prefetcher::aim_at(const void* start, int64_t item, int64_t runs, int64_t length,
                        int64_t stride, int64_t steps) {
  if (length == stride || runs == 1) {
    half_bytes_ = length * runs / 2 * item;
    length = divide_up(length * runs, 2);
    runs = min<int64_t>(runs, 1);
  } else {
    half_bytes_ = runs / 2 * stride * item;
    runs = divide_up(runs, 2);
  }
  const auto skew = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(start) % kCacheLineBytes);
  next_ = static_cast<const char*>(start) - skew;
  run_bytes_ = length * item + skew;
  run_end_ = next_ + run_bytes_;
  stride_bytes_ = stride * item;
  runs_ = runs;
  burst_ = static_cast<int>(divide_up(runs * length * kInterval * item, steps * kCacheLineBytes));
}

void multiply_tiles(const Tile& tile, int64_t rows, int64_t columns, Prefetcher& ahead) {
  const bool is_dense = tile.vector_step == columns && tile.scalar_step == 1;
  if (is_dense && columns == kPanelColumns) {
    multiply_wide<Walk::Dense>(tile, rows, ahead);
  } else if (tile.vector_step == columns && columns == kPanelColumns && tile.scalar_row == 1) {
    multiply_wide<Walk::Turned>(tile, rows, ahead);
  } else if (is_dense && columns > 0 && columns < kPanelColumns && columns % kLanes == 0) {
    multiply_narrow(tile, rows, columns, ahead);
  } else {
    multiply_bands(tile, 0, rows, columns, ahead);
  }
}

void multiply_across(const Tile& tile, int64_t rows, int64_t columns, int64_t piece,
                     Prefetcher& ahead, const Finish* finishes) {
  constexpr decltype(&multiply_panels<1>) kHeights[] = {multiply_panels<1>, multiply_panels<2>,
                                                        multiply_panels<3>, multiply_panels<4>,
                                                        multiply_panels<5>, multiply_panels<6>};
  const int64_t whole = columns / kPanelColumns * kPanelColumns;
  for (int64_t row = 0, band = 0; row < rows && whole > 0; row += band) {
    band = next_band(rows - row, tile_rows(kPanelColumns));
    kHeights[band - 1](tile, row, whole / kPanelColumns, piece, ahead, finishes);
  }
  if (whole == columns) return;
  for (int64_t row = 0; row < rows; row += kRaggedRows) {
    Tile rest = corner(tile, row, whole);
    rest.vectors = tile.vectors + whole * tile.depth;
    multiply_ragged(rest, min(kRaggedRows, rows - row), columns - whole, piece,
                    finishes != nullptr ? finishes + row : nullptr);
  }
}

void multiply_tiles_through(float* panel, const Tile& tile, int64_t rows, int64_t columns,
                            Prefetcher& ahead) {
  constexpr int kRows = tile_rows(kPanelColumns);
  int64_t column = 0;
  for (; column + kPanelColumns <= columns; column += kPanelColumns) {
    compute_tile<kRows, kPanelVectors, Walk::Copying>(tile, 0, column, kLanes, ahead, panel);
    Tile rest = corner(tile, kRows, column);
    rest.vectors = panel;
    rest.vector_step = kPanelColumns;
    multiply_tiles(rest, rows - kRows, kPanelColumns, ahead);
  }
  if (column < columns) multiply_tiles(corner(tile, 0, column), rows, columns - column, ahead);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
