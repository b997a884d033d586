// The ways to multiply matrices, and the choice among them. Each streams B, usually a weight
// that is not in cache, once for a band of rows, and prefetches what it will read next.
#include "kernels/matmul.h"

#include "kernels/scratch.h"
#include "kernels/simd/dots.h"
#include "kernels/simd/narrow.h"
#include "kernels/simd/panels.h"
#include "kernels/simd/tile.h"
#include "kernels/simd/transpose.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// A block that an epilogue gets has about this many elements, if C has them.
constexpr int64_t kBlockElements = 16384;

void finish(const MatmulEpilogue& epilogue, const MatmulBlock& part, int64_t column,
            int64_t columns) {
  if (epilogue.run == nullptr) return;
  epilogue.run(epilogue.context, {part.batch, part.row, part.rows, part.column + column, columns});
}

// With the type of B's elements.
template <class E = float>
struct Corner {
  const float* a;
  const E* b;
  const float* bias;
  float* c;
};

// The operands from the corner of `part` on.
template <class E = float>
Corner<E> corner(const MatmulShape& shape, const MatmulOperands& operands,
                 const MatmulBlock& part) {
  return {operands.a + part.row * shape.a.row,
          static_cast<const E*>(operands.b) + part.column * shape.b.column,
          operands.bias == nullptr ? nullptr : operands.bias + part.column,
          operands.c + part.row * shape.c_row_stride + part.column};
}

// Where the terms from `k` on go, for the columns from `column` on: the first terms are added to
// the bias, and later ones to what C holds.
template <class E>
Destination destination(const MatmulShape& shape, const Corner<E>& at, int64_t k, int64_t column) {
  float* out = at.c + column;
  if (k > 0) return {out, shape.c_row_stride, out, shape.c_row_stride};
  return {out, shape.c_row_stride, at.bias == nullptr ? nullptr : at.bias + column, 0};
}

// ---- No vectors: for a few dozen multiply-adds ----

void multiply_tiny(const MatmulShape& shape, const MatmulOperands& operands,
                   const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Corner<> at = corner(shape, operands, part);
  for (int64_t row = 0; row < shape.m; ++row) {
    for (int64_t column = 0; column < shape.n; ++column) {
      const float* a = at.a + row * shape.a.row;
      const float* b = at.b + column * shape.b.column;
      float sum = 0;
      for (int64_t k = 0; k < shape.k; ++k) sum += a[k * shape.a.column] * b[k * shape.b.row];
      at.c[row * shape.c_row_stride + column] = at.bias != nullptr ? sum + at.bias[column] : sum;
    }
  }
  finish(epilogue, part, 0, part.columns);
}

// ---- Vectors along k: for few rows or few columns ----

template <class E = float>
void multiply_along_k(const MatmulShape& shape, const MatmulOperands& operands,
                      const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  constexpr int64_t kWidth = 4096;
  const Corner<E> at = corner<E>(shape, operands, part);
  for (int64_t column = 0; column < part.columns; column += kWidth) {
    const int64_t columns = min(kWidth, part.columns - column);
    const Destination to = destination(shape, at, 0, column);
    multiply_dots<E>({at.a, shape.a.row, at.b + column * shape.b.column, shape.b.column, shape.k,
                      to.addend, to.addend_row, to.out, to.out_row},
                     part.rows, columns);
    finish(epilogue, part, column, columns);
  }
}

// ---- Vectors along n: for a B stored as [k, n] ----

// For a B that is in cache, with few enough terms to sum in one go.
void multiply_small(const MatmulShape& shape, const MatmulOperands& operands,
                    const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Corner<> at = corner(shape, operands, part);
  Prefetcher idle;
  multiply_tiles({at.a, shape.a.row, shape.a.column, at.b, shape.b.row, shape.k, at.bias, 0, at.c,
                  shape.c_row_stride},
                 part.rows, part.columns, idle);
  finish(epilogue, part, 0, part.columns);
}

// The same for a B that is stored in any other way. Each panel of it is transposed first.
void multiply_small_copy(const MatmulShape& shape, const MatmulOperands& operands,
                         const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Corner<> at = corner(shape, operands, part);
  float* panel = scratch_floats(shape.k * kPanelColumns);
  Prefetcher idle;
  for (int64_t column = 0; column < part.columns; column += kPanelColumns) {
    const int64_t columns = min<int64_t>(kPanelColumns, part.columns - column);
    transpose_in(at.b + column * shape.b.column, {shape.b.column, shape.b.row}, columns, shape.k,
                 panel);
    const Destination to = destination(shape, at, 0, column);
    multiply_tiles({at.a, shape.a.row, shape.a.column, panel, round_up(columns, kLanes), shape.k,
                    to.addend, 0, to.out, to.out_row},
                   part.rows, columns, idle);
  }
  finish(epilogue, part, 0, part.columns);
}

// A larger B is read in rectangles, downwards first.
struct Slab {
  int64_t depth;
  int64_t width;
  bool prefetched;
  bool copied;
};

Slab slab_for(int64_t rows, int64_t columns) {
  if (rows <= 2 && columns <= 128) return {kSummedDepth, 128, false, false};
  // Memory is the limit here, and the processor's own prefetcher does best on a few long rows.
  if (rows <= 2) return {8, 4096, false, false};
  // Up to a point, longer rows save more time in memory than shorter sums cost.
  if (rows <= 24) return {32, 2048, true, rows > tile_rows(kPanelColumns)};
  if (rows <= 64) return {64, 1024, true, true};
  return {kSummedDepth, 256, true, true};
}

// Each addition of a slab to a running sum rounds. So a long sum is split into about as many
// spans as a span has slabs. Returns the terms in a span.
int64_t span_for(int64_t terms, int64_t slab_depth) {
  int64_t slabs = 32;
  while (slabs * slabs * slab_depth < terms) slabs *= 2;
  return slabs * slab_depth;
}

// Writes `sums`, whose rows are `sums_row` apart, plus the addend.
void add_out(const float* sums, int64_t sums_row, int64_t rows, int64_t columns, Destination to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int count = static_cast<int>(min<int64_t>(columns - column, kLanes));
      store_up_to(to.out + row * to.out_row + column,
                  load_up_to(to.addend + row * to.addend_row + column, count) +
                      load_up_to(sums + row * sums_row + column, count),
                  count);
    }
  }
}

// Multiplies one slab through a copy of B, and of A unless its terms are adjacent.
void multiply_copies(Tile tile, int64_t rows, int64_t columns, float* copies, Prefetcher& ahead) {
  if (tile.scalar_step > 1) {
    float* dense = copies + tile.depth * kPanelColumns;
    transpose_in(tile.scalars, {tile.scalar_step, tile.scalar_row}, tile.depth, rows, dense);
    tile.scalars = dense;
    tile.scalar_row = round_up(tile.depth, kLanes);
    tile.scalar_step = 1;
  }
  multiply_tiles_through(copies, tile, rows, columns, ahead);
}

void multiply_along_n(const MatmulShape& shape, const MatmulOperands& operands,
                      const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Slab slab = slab_for(part.rows, shape.n);
  const int64_t width = even_piece(part.columns, slab.width, kPanelColumns);
  const int64_t span = span_for(shape.k, slab.depth);
  const int64_t span_row = span < shape.k ? round_up(width, kLanes) : 0;
  const int64_t copied_floats = slab.copied ? slab.depth * (kPanelColumns + part.rows) : 0;
  float* copies = scratch_floats(copied_floats + part.rows * span_row);
  float* span_sums = copies + copied_floats;
  const Corner<> at = corner(shape, operands, part);
  Prefetcher ahead;

  for (int64_t column = 0; column < part.columns; column += width) {
    const int64_t columns = min(width, part.columns - column);
    for (int64_t first = 0; first < shape.k; first += span) {
      // The first span is summed in C, and the others apart from it.
      Destination to = first == 0 ? destination(shape, at, 0, column)
                                  : Destination{span_sums, span_row, nullptr, 0};
      for (int64_t k = first; k < min(first + span, shape.k); k += slab.depth) {
        const int64_t depth = min(slab.depth, shape.k - k);
        const int64_t next_k = k + depth < shape.k ? k + depth : 0;
        const int64_t next_column = next_k > 0 ? column : column + columns;
        if (slab.prefetched && next_column < part.columns) {
          ahead.aim(at.b + next_k * shape.b.row + next_column, min(slab.depth, shape.k - next_k),
                    min(width, part.columns - next_column), shape.b.row,
                    depth * tile_count(part.rows, columns));
        }
        const float* a = at.a + k * shape.a.column;
        const float* b = at.b + k * shape.b.row + column;
        const Tile tile{a,     shape.a.row, shape.a.column, b,      shape.b.row,
                        depth, to.addend,   to.addend_row,  to.out, to.out_row};
        if (slab.copied) {
          multiply_copies(tile, part.rows, columns, copies, ahead);
        } else {
          multiply_tiles(tile, part.rows, columns, ahead);
        }
        to.addend = to.out;
        to.addend_row = to.out_row;
      }
      if (first > 0) {
        add_out(span_sums, span_row, part.rows, columns, destination(shape, at, first, column));
      }
    }
    finish(epilogue, part, column, columns);
  }
}

// ---- Vectors along n, through a packed copy of B: for many rows ----
//
// A block of B stays in the second-level cache while all rows pass over it, and C is written in
// order, straight from the tiles.

struct Block {
  int64_t depth;
  int64_t width;
  bool prefetched;
};

struct Rectangle {
  int64_t k;
  int64_t depth;
  int64_t column;
  int64_t columns;

  // The terms that are summed in one go, and the steps that a prefetcher gets.
  [[nodiscard]] int64_t piece() const { return even_piece(depth, 2 * kSummedDepth, 16); }
  [[nodiscard]] int64_t steps(int64_t rows) const {
    return Prefetcher::kInterval * divide_up(depth, piece()) * tile_count(rows, columns);
  }
};

Block block_for(const MatmulShape& shape, int64_t rows) {
  // A deep A would leave the cache between narrow blocks, so it meets whole rows of B.
  if (shape.b.column == 1 && shape.k > 1536) return {kSummedDepth, 768, false};
  // With so many rows the wait for B is short, and the next block would only crowd the cache.
  if (rows >= 384) return {1024, 64, false};
  // With few, the first block must come soon, and long runs of B come from memory fastest.
  if (rows < 128 && shape.b.row == 1) return {1536, max(32, kPanelColumns), true};
  return {768, 64, true};
}

// The `depth` terms from `k` on, for the `columns` from `column` on, which `panels` hold.
template <class E>
void multiply_block(const MatmulShape& shape, const Corner<E>& at, const MatmulBlock& part,
                    const float* panels, Rectangle block, Prefetcher& ahead,
                    const MatmulEpilogue& epilogue) {
  constexpr int64_t kBand = 120;  // rows that go to the epilogue together
  const auto [k, depth, column, columns] = block;
  const Destination to = destination(shape, at, k, column);
  for (int64_t row = 0, rows = 0; row < part.rows; row += rows) {
    rows = part.rows - row < kBand + kBand / 2 ? part.rows - row : kBand;
    const Tile tile{at.a + row * shape.a.row + k,
                    shape.a.row,
                    1,
                    panels,
                    kPanelColumns,
                    depth,
                    to.addend == nullptr ? nullptr : to.addend + row * to.addend_row,
                    to.addend_row,
                    to.out + row * to.out_row,
                    to.out_row};
    multiply_across(tile, rows, columns, block.piece(), ahead);
    if (k + depth < shape.k) continue;
    finish(epilogue, {part.batch, part.row + row, rows, part.column}, column, columns);
  }
}

template <class E = float>
void multiply_packed(const MatmulShape& shape, const MatmulOperands& operands,
                     const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Block block = block_for(shape, part.rows);
  const int64_t slab = even_piece(shape.k, block.depth, 16);
  const int64_t width = even_piece(part.columns, block.width, kPanelColumns);
  float* panels = scratch_floats(slab * round_up(width, kLanes));
  const Corner<E> at = corner<E>(shape, operands, part);
  Prefetcher ahead;
  for (int64_t column = 0; column < part.columns; column += width) {
    const int64_t columns = min(width, part.columns - column);
    for (int64_t k = 0; k < shape.k; k += slab) {
      const Rectangle now{k, min(slab, shape.k - k), column, columns};
      pack_panels(at.b + k * shape.b.row + column * shape.b.column, shape.b, now.depth, columns,
                  panels);
      const int64_t next_k = k + slab < shape.k ? k + slab : 0;
      const int64_t next_column = next_k > 0 ? column : column + columns;
      if (block.prefetched && next_column < part.columns) {
        const E* next = at.b + next_k * shape.b.row + next_column * shape.b.column;
        const int64_t down = min(slab, shape.k - next_k);
        const int64_t across = min(width, part.columns - next_column);
        shape.b.column == 1 ? ahead.aim(next, down, across, shape.b.row, now.steps(part.rows))
                            : ahead.aim(next, across, down, shape.b.column, now.steps(part.rows));
      }
      multiply_block(shape, at, part, panels, now, ahead, epilogue);
    }
  }
}

// ---- The same, for a B whose blocks have all been packed, in the order in which they are read
// ----

constexpr int64_t kFrozenWidth = 64;
constexpr int64_t kFewFrozenRows = 36;

int64_t frozen_slab(int64_t terms) { return even_piece(terms, 768, 16); }

void pack_blocks(const Packing::Sizes& sizes, const float* b, float* to) {
  const int64_t terms = sizes[0];
  const int64_t n = sizes[1];
  const MatrixStrides strides{sizes[2], sizes[3]};
  const int64_t slab = frozen_slab(terms);
  for (int64_t column = 0; column < n; column += kFrozenWidth) {
    const int64_t columns = min(kFrozenWidth, n - column);
    for (int64_t k = 0; k < terms; k += slab) {
      const int64_t depth = min(slab, terms - k);
      pack_panels(b + k * strides.row + column * strides.column, strides, depth, columns, to);
      to += depth * round_up(columns, kLanes);
    }
  }
}

// With few rows memory is near its limit, so it is asked for evenly, from within the tiles.
void multiply_panel_by_panel(const MatmulShape& shape, const Corner<>& at, int64_t rows,
                             const float* panel, Rectangle block, Prefetcher& ahead) {
  const int64_t piece = block.piece();
  for (int64_t column = 0; column < block.columns; column += kPanelColumns) {
    const int64_t columns = min<int64_t>(kPanelColumns, block.columns - column);
    const int64_t width = round_up(columns, kLanes);
    for (int64_t k = 0; k < block.depth; k += piece) {
      const Destination to = destination(shape, at, block.k + k, block.column + column);
      multiply_tiles({at.a + block.k + k, shape.a.row, 1, panel + k * width, width,
                      min(piece, block.depth - k), to.addend, to.addend_row, to.out, to.out_row},
                     rows, columns, ahead);
    }
    panel += block.depth * width;
  }
}

void multiply_frozen(const MatmulShape& shape, const MatmulOperands& operands,
                     const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const int64_t slab = frozen_slab(shape.k);
  const bool is_low = shape.m <= kFewFrozenRows;
  const Corner<> at = corner(shape, operands, part);
  const float* panels = static_cast<const float*>(operands.b) + part.column * shape.k;
  const float* end = panels + round_up(part.columns, kLanes) * shape.k;
  Prefetcher ahead;
  for (int64_t column = 0; column < part.columns; column += kFrozenWidth) {
    for (int64_t k = 0; k < shape.k; k += slab) {
      const Rectangle now{k, min(slab, shape.k - k), column,
                          min(kFrozenWidth, part.columns - column)};
      const float* next = panels + now.depth * round_up(now.columns, kLanes);
      const int64_t length = min<int64_t>(slab * kFrozenWidth, end - next);
      const int64_t steps = is_low ? now.depth * divide_up(part.rows, tile_rows(kPanelColumns)) *
                                         divide_up(now.columns, kPanelColumns)
                                   : now.steps(part.rows);
      if (length > 0) ahead.aim(next, 1, length, length, steps);
      if (is_low) {
        multiply_panel_by_panel(shape, at, part.rows, panels, now, ahead);
      } else {
        multiply_block(shape, at, part, panels, now, ahead, epilogue);
      }
      panels = next;
    }
  }
  if (is_low) finish(epilogue, part, 0, part.columns);
}

// ---- Vectors along m: for a B stored as [n, k], or in any other way ----
//
// This computes the transpose of C. A is transposed into panels, which is cheap because it is the
// smaller operand, and the elements of B are broadcast from where they lie.

// Columns of C that are transposed back together. Tiles of every height and all vectors divide it.
constexpr int64_t kGroupColumns = 48;
// These keep the panels within the second-level cache.
constexpr int64_t kAlongMRows = 128;
constexpr int64_t kFewRowsDepth = 2048;
constexpr int64_t kManyRowsDepth = 768;

// What a row that is left over costs as dot products, in lanes.
constexpr double kCostOfRest = 1.75;

// The last rows, if they would leave most of a vector's lanes idle. They are dot products instead,
// with each strip of B while that is in cache.
int64_t rows_left_over(const MatmulShape& shape, int64_t rows) {
  const int64_t rest = rows % kLanes;
  const bool has_long_dots = shape.a.column == 1 && shape.b.row == 1 && shape.k >= 8 * kLanes;
  return has_long_dots && rows > kLanes && kCostOfRest * static_cast<double>(rest) < kLanes ? rest
                                                                                            : 0;
}

// Copies `count` columns of a B in fewer bits, each with `depth` adjacent terms, to dense floats.
template <class E>
void widen_strip(const E* b, int64_t stride, int64_t count, int64_t depth, float* to) {
  const int64_t whole = depth / kLanes * kLanes;
  for (int64_t column = 0; column < count; ++column, b += stride, to += round_up(depth, kLanes)) {
#pragma GCC unroll 4
    for (int64_t k = 0; k < whole; k += kLanes) store(to + k, widen(b + k));
    if (whole < depth) store(to + whole, widen_first(b + whole, static_cast<int>(depth - whole)));
  }
}

template <class E = float>
void multiply_along_m(const MatmulShape& shape, const MatmulOperands& operands,
                      const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const int64_t by_lanes = part.rows - rows_left_over(shape, part.rows);
  const int64_t rows = round_up(by_lanes, kLanes);
  const bool prefetch = shape.b.row == 1 && shape.k * shape.n > kSmallMatrix;
  // One panel gains nothing from a strip of several tiles, and a narrow one starts sooner.
  const int64_t strip = prefetch && rows <= kPanelColumns ? tile_rows(rows) : kStripColumns;
  const int64_t slab_depth = even_piece(shape.k, rows <= 32 ? kFewRowsDepth : kManyRowsDepth, 16);
  const int64_t widened_floats =
      std::is_same_v<E, float> ? 0 : strip * round_up(slab_depth, kLanes);
  float* sums = scratch_floats((kGroupColumns + slab_depth) * rows + widened_floats);
  float* transposed = sums + kGroupColumns * rows;
  const Corner<E> at = corner<E>(shape, operands, part);
  Prefetcher ahead;

  for (int64_t k = 0; k < shape.k; k += slab_depth) {
    const Panels panels{transposed, rows, min(slab_depth, shape.k - k)};
    for (int64_t row = 0; row < by_lanes; row += kPanelColumns) {
      transpose_in(at.a + row * shape.a.row + k * shape.a.column, shape.a,
                   min<int64_t>(kPanelColumns, by_lanes - row), panels.depth,
                   transposed + row * panels.depth);
    }
    const E* b = at.b + k * shape.b.row;
    int64_t finished = 0;
    for (int64_t group = 0; group < part.columns; group += kGroupColumns) {
      const int64_t end = min(group + kGroupColumns, part.columns);
      for (int64_t column = group; column < end; column += strip) {
        const int64_t next = min(column + strip, end);
        if (prefetch) {
          ahead.aim(b + next * shape.b.column, min(strip, part.columns - next), panels.depth,
                    shape.b.column, panels.depth * tile_count(strip, rows));
        }
        const E* own = b + column * shape.b.column;
        float* to = sums + (column - group) * rows;
        if constexpr (std::is_same_v<E, float>) {
          multiply_strip(panels, own, shape.b, next - column, to, ahead);
        } else {
          float* widened = transposed + slab_depth * rows;
          widen_strip(own, shape.b.column, next - column, panels.depth, widened);
          multiply_strip(panels, widened, {1, round_up(panels.depth, kLanes)}, next - column, to,
                         ahead);
        }
      }
      if (by_lanes < part.rows) {
        const Destination to = destination(shape, at, k, group);
        multiply_dots<E>({at.a + by_lanes * shape.a.row + k, shape.a.row,
                          b + group * shape.b.column, shape.b.column, panels.depth,
                          to.addend == nullptr ? nullptr : to.addend + by_lanes * to.addend_row,
                          to.addend_row, to.out + by_lanes * to.out_row, to.out_row},
                         part.rows - by_lanes, end - group);
      }
      transpose_out(sums, by_lanes, end - group, destination(shape, at, k, group));
      const bool enough = end == part.columns || (end - finished) * rows >= kBlockElements;
      if (enough && k + panels.depth == shape.k) {
        finish(epilogue, part, finished, end - finished);
        finished = end;
      }
    }
  }
}

// ---- A matrix times a vector, as the vector times the transposed matrix ----

void multiply_column(const MatmulShape& shape, const MatmulOperands& operands,
                     const MatmulBlock& part, const MatmulEpilogue& epilogue) {
  const Corner<> at = corner(shape, operands, part);
  const MatmulShape transposed{
      1, shape.m, shape.k, {0, shape.b.row}, {shape.a.column, shape.a.row}};
  const auto multiply = shape.a.row == 1 ? multiply_along_n : multiply_along_k<>;
  multiply(transposed, {at.b, at.a, nullptr, at.c}, {.rows = 1, .columns = part.rows}, {});
  if (at.bias != nullptr) {
    for (int64_t row = 0; row < part.rows; ++row) at.c[row] += *at.bias;
  }
  finish(epilogue, part, 0, 1);
}

template <class E = float>
MatmulMethod along_k_for(const MatmulShape& shape) {
  return {multiply_along_k<E>, even_piece(shape.m, 64, 4), 16};
}

template <class E = float>
MatmulMethod packed_for(const MatmulShape& shape) {
  return {multiply_packed<E>, even_piece(shape.m, shape.n < 256 ? 576 : 1152, 6),
          max(32, kPanelColumns)};
}

template <class E = float>
MatmulMethod along_m_for(const MatmulShape& shape) {
  return {multiply_along_m<E>, even_piece(shape.m, kAlongMRows, kLanes), kGroupColumns};
}

// The vectors that the rows of A come to, if they lie along the lanes.
double row_vectors(const MatmulShape& shape) {
  const int64_t rest = rows_left_over(shape, shape.m);
  return static_cast<double>(divide_up(shape.m - rest, kLanes)) +
         kCostOfRest * static_cast<double>(rest) / kLanes;
}

// Dot products widen B again for each few rows. The others widen it once, and packing turns it too.
template <class E>
MatmulMethod narrow_method(const MatmulShape& shape) {
  constexpr int64_t kMostRowsOfDots = kLanes / 2;
  if (shape.b.row != 1) return packed_for<E>(shape);
  if (shape.m <= kMostRowsOfDots || shape.n < kLanes) return along_k_for<E>(shape);
  const double packed = (0.95 * static_cast<double>(shape.m) + 5) / kLanes;
  const double turning = 6 / static_cast<double>(shape.k) + 6 / static_cast<double>(shape.n);
  return row_vectors(shape) * (1 + turning) < packed ? along_m_for<E>(shape) : packed_for<E>(shape);
}

// Fewer rows take no longer than reading B does, wherever it lies.
bool gains_by_freezing(const MatmulShape& shape) {
  return shape.b_is_frozen && shape.m >= 5 && shape.n >= 2 * kPanelColumns && shape.a.column == 1 &&
         shape.outer.b_stride == 0 && shape.inner.b_stride == 0 &&
         (shape.b.column != 1 || shape.k * shape.n > kSmallMatrix);
}

}  // namespace

MatmulMethod choose_matmul_method(const MatmulShape& shape) {
  if (shape.b_format == Format::BFloat16) return narrow_method<Brain>(shape);
  if (shape.b_format == Format::Half) return narrow_method<Half>(shape);
  if (shape.b_format == Format::Int8) return narrow_method<std::int8_t>(shape);
  const bool small = shape.k <= kSummedDepth && shape.k * shape.n <= kSmallMatrix;
  const MatmulMethod along_n{small ? multiply_small : multiply_along_n, even_piece(shape.m, 256, 2),
                             64};
  if (shape.k == 0) return along_n;
  if (gains_by_freezing(shape)) {
    return {multiply_frozen,
            packed_for(shape).cell_rows,
            kFrozenWidth,
            {pack_blocks,
             {shape.k, shape.n, shape.b.row, shape.b.column},
             shape.k * round_up(shape.n, kLanes)}};
  }
  const bool both_along_k = shape.a.column == 1 && shape.b.row == 1;
  if (shape.n == 1 && shape.c_row_stride == 1 && (both_along_k || shape.a.row == 1)) {
    return {multiply_column, even_piece(shape.m, both_along_k ? 256 : 1024, 16), 1};
  }

  // Rough costs, in vector multiply-adds. Idle lanes and shuffles are what tell the methods apart.
  const auto m = static_cast<double>(shape.m);
  const auto n = static_cast<double>(shape.n);
  const auto k = static_cast<double>(shape.k);
  const auto vectors = [](int64_t size) { return static_cast<double>(divide_up(size, kLanes)); };
  MatmulMethod best = along_m_for(shape);
  double least = row_vectors(shape) * (n * k * (shape.b.row == 1 ? 1 : 2) + 6 * (n + k)) + 100;
  const auto consider = [&](const MatmulMethod& method, double cost) {
    if (cost >= least) return;
    best = method;
    least = cost;
  };
  if (shape.b.column == 1 || shape.n == 1) consider(along_n, m * vectors(shape.n) * k);
  if (small && shape.b.row == 1) {
    consider({multiply_small_copy, along_n.cell_rows, along_n.cell_columns},
             vectors(shape.n) * k * (m + 6) + 50);
  }
  if (shape.n >= kPanelColumns && shape.m >= 12 && (shape.b.row == 1 || shape.b.column == 1) &&
      shape.a.column == 1) {
    // As so many more rows. A B stored as [k, n] is cheaper to read in place.
    const double packing = shape.b.column != 1 || small ? 4.5 : 9;
    consider(packed_for(shape), vectors(shape.n) * k * (0.95 * m + packing) + 100);
  }
  if (shape.b.column != 1 && m * n * (k + 2) <= 64) return {multiply_tiny, shape.m, shape.n};
  if (both_along_k) {
    consider(along_k_for(shape),
             m * static_cast<double>(round_up(shape.n, 4)) * (1.4 * vectors(shape.k) + 4));
  }
  return best;
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
