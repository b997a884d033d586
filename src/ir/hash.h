// Hashing a sequence of words.
#pragma once

#include <cstdint>

namespace slipstream::ir {

inline std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019;
  return hash ^ (hash >> 29);
}

}  // namespace slipstream::ir
