// Fused pointwise loops: a formula applied to every element of some strided arrays.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/code.h"
#include "kernels/isa.h"
#include "kernels/x86/generated.h"

namespace slipstream::kernels {

inline constexpr int kMaxRank = 8;

// An array that a loop either loads from or stores to, in one term.
struct Stream {
  Format format = Format::Float;
  bool is_cached = false;  // however large it is, as what passes through a band is
  std::array<std::int64_t, kMaxRank> strides = {};  // in bytes, innermost first
  // A stream with an int64 for each row, by which many bytes that row of this one is displaced.
  // That is how a loop gathers and scatters. All that it loads and stores must then lie in rows.
  int displaced_by = -1;
};

// Whether the machine can take each row where it lies: as adjacent numbers, or as one repeated.
bool lies_in_rows(const Stream& stream, Format domain);

// A box of the nest in which a stream is read from somewhere else. That is how a loop reads the
// result of a `roll`, a `pad` or a `cat` that was never made.
struct Region {
  static constexpr int kConstant = -1;

  int stream = 0;
  std::array<std::int64_t, kMaxRank> begin = {};
  std::array<std::int64_t, kMaxRank> end = {};
  // The element at `begin` lies `offset` bytes from the first of this stream, and has the same
  // format.
  int source = kConstant;
  std::int64_t offset = 0;
  std::array<std::int64_t, kMaxRank> strides = {};
  std::array<std::byte, sizeof(double)> constant = {};
};

// The part of a loop that depends on sizes.
struct LoopNest {
  std::vector<std::int64_t> sizes;  // innermost first; at least one, and none is zero
  std::vector<Stream> streams;
  std::vector<Region> regions;  // those of a stream cover the nest, and do not overlap
};

class Loop {
 public:
  Loop(Isa isa, Code code, LoopNest nest);

  // Computes the elements from `begin` to `end`, counted with the innermost dimension running
  // fastest, on this thread. `data` has the address of each stream's first element. No element's
  // result depends on the range.
  void operator()(std::byte* const* data, std::int64_t begin, std::int64_t end) const;

  [[nodiscard]] const Code& code() const { return code_; }
  [[nodiscard]] const LoopNest& nest() const { return nest_; }
  [[nodiscard]] bool is_generated() const { return static_cast<bool>(generated_); }

 private:
  // How the machine reaches a stream within one block.
  enum class Route : std::uint8_t {
    Direct,   // where it lies
    Uniform,  // as one repeated number
    Staged,   // through a copy
    Mapped,   // where it lies if one region covers the block, and otherwise through a copy
    Unused,
  };
  // How a patch of several rows is cut into blocks.
  enum class Walk : std::uint8_t {
    Flat,     // several short rows to a block, as one long one
    Down,     // the machine takes a vector from each of several rows
    Plain,    // the machine goes from row to row itself
    Cells,    // the same, in each rectangle that lies in one region of every stream
    Rows,     // one row after another
    Columns,  // a block of columns through all rows, and then the next
    Copy,     // nothing is computed, so each row is moved whole
  };
  struct Block {
    std::int64_t row;  // both count from the start of the patch
    std::int64_t column;
    std::int64_t rows;
    std::int64_t columns;
  };
  struct Workspace;

  [[nodiscard]] Walk choose_walk(bool generates);
  [[nodiscard]] bool cut_into_cells();
  void choose_routes();
  void choose_blocks();
  void prepare(Workspace& workspace, std::byte* scratch) const;
  void stage_regions(Workspace& workspace, const Block& block) const;
  void stage(Workspace& workspace, const Block& block) const;
  void run_generated(Workspace& workspace, std::int64_t rows, std::int64_t length) const;
  void run_block(Workspace& workspace, const Block& block) const;
  void run_rows(Workspace& workspace, const Block& block) const;
  void run_cells(Workspace& workspace, std::int64_t rows, std::int64_t columns) const;
  void run_patch(Workspace& workspace, std::int64_t rows, std::int64_t columns) const;

  Isa isa_;
  Walk walk_ = Walk::Rows;
  bool stages_stores_ = false;
  bool shares_copies_ = false;  // among all rows
  const Machine* machine_;
  x86::Generated generated_;  // takes the place of the machine, if there is any
  Code code_;
  LoopNest nest_;
  std::array<std::vector<std::int64_t>, 2> cell_ends_;  // of columns and of rows, in rising order
  std::array<Route, kMaxStreams> routes_ = {};
  std::int64_t item_;  // the bytes in a number of the domain
  std::int64_t lanes_;
  std::int64_t block_rows_ = 1;
  std::int64_t block_columns_ = 0;
  std::int64_t staged_bytes_ = 0;  // for each copy
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace slipstream::kernels
