// Coin tosses from PyTorch's Mersenne twister, many at a time.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/per_isa.h"

namespace slipstream::kernels {

inline constexpr int kTwisterWords = 624;

struct Twister {
  std::span<std::uint32_t, kTwisterWords> words;
  int used = 0;
};

SLIPSTREAM_DECLARE_PER_ISA(void toss_truths(Twister& twister, std::uint64_t bound,
                                            std::span<bool> out));
SLIPSTREAM_DECLARE_PER_ISA(void toss_floats(Twister& twister, std::uint64_t bound,
                                            std::span<float> out));

// Each toss takes two outputs, the high half first, and is true if their low 53 bits are below
// `bound`.
inline void toss(Isa isa, Twister& twister, std::uint64_t bound, std::span<bool> out) {
  SLIPSTREAM_FOR_ISA(isa, toss_truths)(twister, bound, out);
}
inline void toss(Isa isa, Twister& twister, std::uint64_t bound, std::span<float> out) {
  SLIPSTREAM_FOR_ISA(isa, toss_floats)(twister, bound, out);
}

}  // namespace slipstream::kernels
