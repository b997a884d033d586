// Each basic operation as AVX2 instructions. They give the bits that simd/machine.cpp gives.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/pointwise.h"
#include "kernels/x86/encoder.h"

namespace slipstream::kernels::x86 {

// An instruction for lanes of four bytes, and the same for lanes of eight. Either may be absent.
struct Mnemonic {
  Opcode narrow;
  Opcode wide;

  [[nodiscard]] constexpr const Opcode& in(Format domain) const {
    return info(domain).size == 4 ? narrow : wide;
  }
};

constexpr Mnemonic real(std::uint8_t byte, int immediate = -1) {
  return {{Opcode::NoPrefix, Opcode::M0F, byte, false, immediate},
          {Opcode::P66, Opcode::M0F, byte, false, immediate}};
}
constexpr Opcode in_0f(std::uint8_t byte) { return {Opcode::P66, Opcode::M0F, byte}; }
constexpr Opcode in_38(std::uint8_t byte, bool w = false) {
  return {Opcode::P66, Opcode::M0F38, byte, w};
}

inline constexpr Mnemonic kMove = real(0x10);
inline constexpr Mnemonic kStore = real(0x11);
inline constexpr Mnemonic kStoreOne{{Opcode::PF3, Opcode::M0F, 0x11},
                                    {Opcode::PF2, Opcode::M0F, 0x11}};
inline constexpr Mnemonic kBroadcast{in_38(0x18), in_38(0x19)};

// What a line reads or writes. The arguments come first. `Result` is the register of one of
// them, so none is read once it is written. A recipe uses at most one of the four numbers.
// `UnderHalf` has the low 15 bits set.
enum class Place : std::uint8_t { A, B, C, Result, Spare, Zero, One, Sign, UnderHalf, None };

struct Line {
  Mnemonic mnemonic;
  Place to;
  Place left;
  Place right;
  Place mask = Place::None;  // of a blend, which takes `right` where this is set
};

struct Recipe {
  Op op;
  OpInfo::Takes takes;
  std::initializer_list<Line> lines;
};

// Null if AVX2 has no short way to do it.
const Recipe* recipe_for(Op op, Format domain);

}  // namespace slipstream::kernels::x86
