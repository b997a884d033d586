// The inner loop of matrix products: a small block of sums, held in registers.
#pragma once

#include <cstdint>

#include "kernels/simd/finish.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

inline constexpr int kCacheLineBytes = 64;

// Walks a rectangle of memory that will be needed next, and asks for it a few lines at a time, so
// that the wait for it overlaps the arithmetic. It walks both halves at once, since memory delivers
// two distant streams faster than one.
class Prefetcher {
 public:
  // A tile calls `advance` once in this many steps.
  static constexpr int kInterval = 8;

  // Covers `runs` runs of `length` elements, `stride` apart, within `steps` steps of tiles.
  template <class E>
  SLIPSTREAM_INLINE void aim(const E* start, std::int64_t runs, std::int64_t length,
                             std::int64_t stride, std::int64_t steps) {
    aim_at(start, sizeof(E), runs, length, stride, steps);
  }

  SLIPSTREAM_INLINE void advance() {
    if (runs_ == 0) return;
    const char* next = next_;
    for (int line = 0; line < burst_; ++line) {
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(next + half_bytes_, 0, 2);
      next += kCacheLineBytes;
      if (next < run_end_) continue;
      if (--runs_ == 0) return;
      run_end_ += stride_bytes_;
      next = run_end_ - run_bytes_;
    }
    next_ = next;
  }

 private:
  void aim_at(const void* start, std::int64_t item, std::int64_t runs, std::int64_t length,
              std::int64_t stride, std::int64_t steps);

  const char* next_ = nullptr;
  const char* run_end_ = nullptr;
  std::int64_t run_bytes_ = 0;
  std::int64_t stride_bytes_ = 0;
  std::int64_t half_bytes_ = 0;
  std::int64_t runs_ = 0;
  int burst_ = 0;
};

// out[r][c] = addend[r][c] + the sum over `depth` steps s of scalars[r][s] * vectors[s][c].
// Scalars are broadcast one at a time, so they may lie anywhere. Columns are adjacent.
struct Tile {
  const float* scalars;
  std::int64_t scalar_row;
  std::int64_t scalar_step;
  const float* vectors;
  std::int64_t vector_step;
  std::int64_t depth;
  const float* addend;  // May be null, or `out`.
  std::int64_t addend_row;
  float* out;
  std::int64_t out_row;
};

// The widest panel of `vectors` on which tiles are tall enough to reach the processor's peak.
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelColumns = kPanelVectors * kLanes;

// The most rows that fit in registers beside this many columns.
constexpr int tile_rows(std::int64_t columns) { return columns > kPanelColumns - kLanes ? 6 : 8; }

// The most columns that fit in registers beside this many rows.
constexpr int tile_columns(std::int64_t rows) {
  return rows == 1 ? 8 * kLanes : rows == 2 ? 4 * kLanes : kPanelColumns;
}

// About how many tiles `multiply_tiles` will use.
constexpr std::int64_t tile_count(std::int64_t rows, std::int64_t columns) {
  return divide_up(rows, tile_rows(columns)) * divide_up(columns, tile_columns(rows));
}

// Computes any number of rows and columns, as a grid of tiles. It touches no other element.
void multiply_tiles(const Tile& tile, std::int64_t rows, std::int64_t columns, Prefetcher& ahead);

// The same, for adjacent scalars and `vectors` that are dense panels, one after another. Each band
// of rows goes across all of them, so its scalars stay in the first-level cache. The last panel may
// have fewer whole vectors. It sums `piece` steps in one go, and `ahead` advances once for each.
// If there are `finishes`, one for each row, the sums go through them to `out`.
void multiply_across(const Tile& tile, std::int64_t rows, std::int64_t columns, std::int64_t piece,
                     Prefetcher& ahead, const Finish* finishes = nullptr);

// The same, for more rows than one tile has and `vectors` whose steps lie far apart. Those fall in
// few cache sets, and each on its own page. So the first tile to read a panel of them leaves a
// dense copy for the others in `panel`, which has room for `depth` times kPanelColumns floats.
void multiply_tiles_through(float* panel, const Tile& tile, std::int64_t rows, std::int64_t columns,
                            Prefetcher& ahead);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
