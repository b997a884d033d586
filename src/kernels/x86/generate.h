// From code for the accumulator machine to machine code for AVX2.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/code.h"

namespace slipstream::kernels::x86 {

// What generated code takes for granted about the streams, with a bit for each.
struct Streams {
  std::uint32_t repeated = 0;   // it has one number in each row
  std::uint32_t displaced = 0;  // its step has displacements
};

// The argument of generated code, which so depends on no size, address or constant.
struct Rows {
  std::int64_t count;   // at least 1
  std::int64_t length;  // of each, in bytes
  const Code::Constant* constants;
  std::byte* temporaries;
  RowStep steps[kMaxStreams];

  // The code's own.
  std::int64_t row;
  std::byte* starts[kMaxStreams];
};

// It gives the interpreter's results, and touches no array beyond the length.
using Function = void (*)(Rows& rows);

// False if the code calls a function, or has another operation with no recipe.
bool can_generate(const Code& code);

std::vector<std::uint8_t> generate(const Code& code, Streams streams);

}  // namespace slipstream::kernels::x86
