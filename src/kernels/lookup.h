// Kernels that reach the rows or elements of a table by int64 indices. Strides count bytes. Each
// returns false for an index that is out of range, and the operator is then to be left to ATen.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/format.h"
#include "kernels/loop.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

// Moves pieces between a table and a dense array, in which they follow each other.
struct Lookup {
  static constexpr int kMaxIndices = 3;

  // Locate gives each piece's distance in bytes from the table's start, as a piece of one int64.
  // The last two are scatters: they write to the table, one piece after another.
  enum class Move : std::uint8_t { Gather, Locate, Assign, Add };

  // The dimension of the table that an index picks from.
  struct Picked {
    std::int64_t size;
    std::int64_t stride;
  };
  // A dimension of the dense array.
  struct Dimension {
    std::int64_t size;
    std::int64_t table_stride;
    std::int64_t index_strides[kMaxIndices];
  };

  Move move = Move::Gather;
  Format domain = Format::Float;  // what it adds in
  bool wraps = false;             // whether a negative index counts from the end
  int indices = 0;
  int rank = 0;  // at least 1
  Picked picked[kMaxIndices] = {};
  Dimension dimensions[kMaxRank] = {};  // innermost first
  std::int64_t pieces = 1;
  std::int64_t bytes = 0;  // in a piece, which are adjacent in the table too

  [[nodiscard]] bool scatters() const { return move >= Move::Assign; }
};

struct LookupOperands {
  std::byte* table;
  std::byte* dense;
  const std::byte* indices[Lookup::kMaxIndices];
};

// Moves the pieces from `begin` to `end`, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(bool look_up(const Lookup& shape, const LookupOperands& operands,
                                        std::int64_t begin, std::int64_t end));

inline bool look_up(Isa isa, const Lookup& shape, const LookupOperands& operands,
                    std::int64_t begin, std::int64_t end) {
  return SLIPSTREAM_FOR_ISA(isa, look_up)(shape, operands, begin, end);
}

// A table of real rows, the indices, where each bag starts among those, a weight for each index or
// null, and a dense row for each bag. An empty bag gives zeros.
struct Bags {
  enum class Mode : std::uint8_t { Sum, Mean, Max };

  Mode mode = Mode::Sum;
  Format format = Format::Float;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t row_stride = 0;
  std::int64_t indices = 0;
  std::int64_t bags = 0;
  bool has_last_offset = false;  // the offsets also say where the last bag ends
  std::int64_t skipped = -1;     // a row that counts for nothing
};

// Fills the bags from `begin` to `end`, on this thread. It also fails for offsets that do not rise
// from the first index to the last.
SLIPSTREAM_DECLARE_PER_ISA(bool fill_bags(const Bags& shape, std::byte* const* operands,
                                          std::int64_t begin, std::int64_t end));

}  // namespace slipstream::kernels
