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
inline constexpr int kMaxStreams = 20;
inline constexpr int kMaxTerms = 96;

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
  std::array<std::int64_t, kMaxRank> strides = {};  // in bytes, innermost first
};

// The part of a loop that depends on sizes.
struct LoopNest {
  std::vector<std::int64_t> sizes;  // innermost first; at least one, and none is zero
  std::vector<Stream> streams;
};

// A formula as code for the machine. Its slots are the streams, the constants, then temporaries.
struct Code {
  std::vector<Instruction> instructions;
  Format domain = Format::Float;  // what it computes in: Float, Double or Int64
  std::vector<double> numbers;
  std::vector<float> constants;  // the same, each one kMaxLanes times
  int temporaries = 0;
  std::uint32_t stored = 0;  // a bit for each stream that is written
  int cost = 0;              // for one element, in the units of OpInfo::cost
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
  };
  struct Workspace;

  void prepare(Workspace& workspace, float* scratch) const;
  void run_block(Workspace& workspace, std::byte* const* data, std::int64_t rows,
                 std::int64_t columns) const;
  void run_rows(Workspace& workspace, std::byte* const* data, std::int64_t rows) const;

  Isa isa_;
  Code code_;
  LoopNest nest_;
  std::array<Route, kMaxStreams> routes_ = {};
  std::int64_t block_rows_ = 1;
  std::int64_t block_columns_ = 0;
  std::int64_t scratch_floats_ = 0;
  bool stages_stores_ = false;
  bool has_plain_rows_ = true;
  bool goes_down_ = false;
};

}  // namespace slipstream::kernels
