// The interpreter under a fused loop. It has one accumulator, several vectors wide, which stays in
// registers from one instruction to the next; all other arguments come from slots in memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/per_isa.h"
#include "kernels/pointwise.h"

namespace slipstream::kernels {

inline constexpr int kMaxLanes = 16;
inline constexpr int kAccumulatorVectors = 8;

// The accumulator holds one of an operation's arguments. The opcode says which.
[[gnu::always_inline]] constexpr std::uint8_t opcode(Op op, int position = 0) {
  return 3 * static_cast<int>(op) + position;
}
[[gnu::always_inline]] constexpr Op op_of(std::uint8_t opcode) {
  return static_cast<Op>(opcode / 3);
}
inline constexpr std::uint8_t kEndOfCode = opcode(Op::Constant);
// Asks for the part of a slot's array that the accumulator will reach kPrefetchFloats later.
inline constexpr std::uint8_t kPrefetch = opcode(Op::Constant, 1);
inline constexpr int kPrefetchFloats = 1024;

struct Instruction {
  std::uint8_t opcode = kEndOfCode;
  std::uint8_t first = 0;  // the slots of the other arguments, in order
  std::uint8_t second = 0;
};

// While the accumulator is at element i, its vector v pairs with the vector at
// `data + (i & position_mask) + v * (lanes & step_mask)`.
struct Slot {
  float* data;
  std::int32_t position_mask;  // all ones for an array of every element; otherwise zero
  std::int32_t step_mask;      // zero for one number repeated kMaxLanes times; otherwise all ones
};

// A rectangle of elements in memory. Strides count bytes.
struct Patch {
  std::byte* data;
  Format format;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

// Runs `code` on `count` elements, and touches no array beyond them.
SLIPSTREAM_DECLARE_PER_ISA(void interpret(const Instruction* code, const Slot* slots, int count));

// Where a stream of floats starts, and how many bytes lie between its rows.
struct RowStep {
  std::byte* data;
  std::int64_t stride;
};

// The same on each of several rows. It points the first `streams` slots at the row, or if they hold
// one repeated number fills them with the row's first.
SLIPSTREAM_DECLARE_PER_ISA(void interpret_rows(const Instruction* code, Slot* slots,
                                               const RowStep* steps, int streams, std::int64_t rows,
                                               int count));

// The same for short rows of whole vectors, which it takes kAccumulatorVectors at a time. `rows` is
// a multiple of that, and a repeated number is the same in each. It leaves the slots unfit for use.
SLIPSTREAM_DECLARE_PER_ISA(void interpret_down(const Instruction* code, Slot* slots, int slot_count,
                                               const RowStep* steps, int streams, std::int64_t rows,
                                               int count));

// These copy between a patch and adjacent floats, after which kMaxLanes more must be free for use.
SLIPSTREAM_DECLARE_PER_ISA(void gather(const Patch& from, float* to));
SLIPSTREAM_DECLARE_PER_ISA(void scatter(const float* from, const Patch& to));

}  // namespace slipstream::kernels
