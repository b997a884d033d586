// Fused pointwise loops: a formula applied to every element of some strided arrays.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/isa.h"
#include "kernels/machine.h"
#include "kernels/pointwise.h"

namespace slipstream::kernels {

inline constexpr int kMaxRank = 8;
inline constexpr int kMaxStreams = 32;
inline constexpr int kMaxTerms = 192;

// One step of a formula. Its arguments are earlier terms.
struct Term {
  Op op = Op::Constant;
  std::array<int, 3> arguments = {};
  int stream = 0;       // Load, Store
  double constant = 0;  // Constant
  // Load: a stream that is stored to the same elements. The load sees what was there before.
  int overwritten_by = -1;
};

// An array that a loop either loads from or stores to, in one term.
struct Stream {
  Format format = Format::Float;
  bool is_cached = false;  // however large it is, as what passes through a band is
  std::array<std::int64_t, kMaxRank> strides = {};  // in bytes, innermost first
};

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

// A formula as code for the machine. Its slots are the streams, the constants, then temporaries.
struct Code {
  using Constant = std::array<std::byte, kMaxVectorBytes>;  // one number, repeated

  std::vector<Instruction> instructions;
  Format domain = Format::Float;  // what it computes in
  std::vector<Constant> constants;
  int temporaries = 0;
  std::uint32_t loaded = 0;  // a bit for each stream that is read
  std::uint32_t stored = 0;
  bool in_place = false;  // whether it stores to what it loads
  int cost = 0;           // for one element, in the units of OpInfo::cost
};

// Terms that no Store needs are dropped.
Code assemble(std::span<const Term> terms, int streams, Format domain);

class Loop {
 public:
  Loop(Isa isa, Code code, LoopNest nest);

  // Computes the elements from `begin` to `end`, counted with the innermost dimension running
  // fastest, on this thread. `data` has the address of each stream's first element. No element's
  // result depends on the range.
  void operator()(std::byte* const* data, std::int64_t begin, std::int64_t end) const;

  [[nodiscard]] const Code& code() const { return code_; }
  [[nodiscard]] const LoopNest& nest() const { return nest_; }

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

  [[nodiscard]] Walk choose_for_short_rows() const;
  void choose_routes();
  void choose_blocks();
  void prepare(Workspace& workspace, std::byte* scratch) const;
  void stage_regions(Workspace& workspace, const Block& block) const;
  void stage(Workspace& workspace, const Block& block) const;
  void run_block(Workspace& workspace, const Block& block) const;
  void run_rows(Workspace& workspace, const Block& block) const;
  void run_patch(Workspace& workspace, std::int64_t rows, std::int64_t columns) const;

  Isa isa_;
  Walk walk_ = Walk::Rows;
  bool stages_stores_ = false;
  bool shares_copies_ = false;  // among all rows
  const Machine* machine_;
  Code code_;
  LoopNest nest_;
  std::array<Route, kMaxStreams> routes_ = {};
  std::int64_t item_;  // the bytes in a number of the domain
  std::int64_t lanes_;
  std::int64_t block_rows_ = 1;
  std::int64_t block_columns_ = 0;
  std::int64_t staged_bytes_ = 0;  // for each copy
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace slipstream::kernels
