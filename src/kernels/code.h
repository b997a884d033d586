// A formula, and the code for the machine that computes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/machine.h"
#include "kernels/pointwise.h"

namespace slipstream::kernels {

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

// Its slots are the streams, the constants, then temporaries.
struct Code {
  using Constant = std::array<std::byte, kMaxVectorBytes>;  // one number, repeated

  std::vector<Instruction> instructions;
  Format domain = Format::Float;  // what it computes in
  int streams = 0;
  std::vector<Constant> constants;
  int temporaries = 0;
  std::uint32_t loaded = 0;  // a bit for each stream that is read
  std::uint32_t stored = 0;
  bool in_place = false;  // whether it stores to what it loads
  int cost = 0;           // for one element, in the units of OpInfo::cost

  [[nodiscard]] int first_temporary() const { return streams + static_cast<int>(constants.size()); }
  [[nodiscard]] int slots() const { return first_temporary() + temporaries; }
};

// Terms that no Store needs are dropped.
Code assemble(std::span<const Term> terms, int streams, Format domain);

}  // namespace slipstream::kernels
