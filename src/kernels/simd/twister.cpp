// Plain loops, which the compiler vectorises for each instruction set.
#include "kernels/twister.h"

#include <cstddef>

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::uint32_t;

constexpr int kLag = 397;

inline uint32_t twisted(uint32_t own, uint32_t next, uint32_t far) {
  const uint32_t joined = (own & 0x80000000U) | (next & 0x7fffffffU);
  return far ^ (joined >> 1) ^ (-(next & 1) & 0x9908b0dfU);
}

void renew(uint32_t* words) {
  constexpr int kLast = kTwisterWords - 1;
  constexpr int kBack = kTwisterWords - kLag;
  for (int i = 0; i < kBack; ++i) words[i] = twisted(words[i], words[i + 1], words[i + kLag]);
  for (int i = kBack; i < kLast; ++i) words[i] = twisted(words[i], words[i + 1], words[i - kBack]);
  words[kLast] = twisted(words[kLast], words[0], words[kLast - kBack]);
}

inline uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680U;
  word ^= (word << 15) & 0xefc60000U;
  return word ^ (word >> 18);
}

inline std::int32_t high_bits(uint32_t word) {
  return static_cast<std::int32_t>(tempered(word) & 0x1fffffU);
}

inline bool is_below(uint32_t high, uint32_t low, std::uint64_t bound) {
  return ((static_cast<std::uint64_t>(high_bits(high)) << 32) | tempered(low)) < bound;
}

// The high half decides all but one toss in two million.
template <class T>
void toss_pairs(const uint32_t* __restrict words, std::uint64_t bound, T* __restrict out,
                std::ptrdiff_t count) {
  const auto high_bound = static_cast<std::int32_t>(bound >> 32);
  int ties = 0;
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    const std::int32_t high = high_bits(words[2 * i]);
    out[i] = high < high_bound ? T{1} : T{0};
    ties |= high == high_bound ? 1 : 0;
  }
  for (std::ptrdiff_t i = 0; ties != 0 && i < count; ++i)
    out[i] = is_below(words[2 * i], words[(2 * i) + 1], bound);
}

template <class T>
void toss(Twister& twister, std::uint64_t bound, std::span<T> out) {
  uint32_t* words = twister.words.data();
  T* next = out.data();
  for (std::ptrdiff_t left = std::ssize(out); left > 0;) {
    if (twister.used >= kTwisterWords - 1) {
      const uint32_t last = words[kTwisterWords - 1];
      renew(words);
      twister.used = kTwisterWords - twister.used;
      if (twister.used == 1) {
        *next++ = is_below(last, words[0], bound);
        --left;
      }
    }
    const std::ptrdiff_t pairs = (kTwisterWords - twister.used) / 2;
    const std::ptrdiff_t count = left < pairs ? left : pairs;
    toss_pairs(words + twister.used, bound, next, count);
    twister.used += static_cast<int>(2 * count);
    next += count;
    left -= count;
  }
}

}  // namespace

void toss_truths(Twister& twister, std::uint64_t bound, std::span<bool> out) {
  toss(twister, bound, out);
}

void toss_floats(Twister& twister, std::uint64_t bound, std::span<float> out) {
  toss(twister, bound, out);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
