// The interpreter under a fused loop, built for each domain. It has one accumulator, several
// vectors wide, which stays in registers from one instruction to the next; all other arguments come
// from slots in memory. Positions and lengths count bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/per_isa.h"
#include "kernels/pointwise.h"

namespace slipstream::kernels {

inline constexpr int kMaxVectorBytes = 64;
inline constexpr int kAccumulatorVectors = 8;

// The accumulator holds one of an operation's arguments. The opcode says which.
[[gnu::always_inline]] constexpr std::uint8_t opcode(Op op, int position = 0) {
  return 3 * static_cast<int>(op) + position;
}
[[gnu::always_inline]] constexpr Op op_of(std::uint8_t opcode) {
  return static_cast<Op>(opcode / 3);
}
static_assert(3 * sizeof kOps / sizeof(OpInfo) <= 256);
inline constexpr std::uint8_t kEndOfCode = opcode(Op::Constant);
// Asks for the part of a slot's array that the accumulator will reach kPrefetchBytes later.
inline constexpr std::uint8_t kPrefetch = opcode(Op::Constant, 1);
inline constexpr int kPrefetchBytes = 4096;

struct Instruction {
  std::uint8_t opcode = kEndOfCode;
  std::uint8_t first = 0;  // the slots of the other arguments, in order
  std::uint8_t second = 0;
};

// While the accumulator is at position i, its vector v pairs with the vector at
// `data + (i & position_mask) + v * (vector size & step_mask)`.
struct Slot {
  std::byte* data;
  std::int32_t position_mask;  // all ones for an array of every element; otherwise zero
  std::int32_t step_mask;      // zero for one number that fills a vector; otherwise all ones
};

// Where a stream starts, and how many bytes lie between its rows.
struct RowStep {
  std::byte* data;
  std::int64_t stride;
  // If this is set, `stride` goes through it instead, and it has the distance to each row.
  const std::byte* displacements = nullptr;

  [[nodiscard, gnu::always_inline]] std::byte* at(std::int64_t row) const {
    if (displacements == nullptr) return data + row * stride;
    return data + *reinterpret_cast<const std::int64_t*>(displacements + row * stride);
  }
};

// What to run, and on how much.
struct Pass {
  const Instruction* code;
  Slot* slots;
  int length;
  bool may_repeat;  // whether it is harmless to compute an element twice
};

struct Machine {
  // Touches no array beyond the pass's length.
  void (*interpret)(const Pass& pass);
  // The same on each of several rows. It points the first `streams` slots at the row, or if they
  // hold one repeated number fills them with the row's first. A step with no data is left out.
  void (*interpret_rows)(const Pass& pass, const RowStep* steps, int streams, std::int64_t rows);
  // The same for short rows of whole vectors, which it takes kAccumulatorVectors at a time. `rows`
  // is a multiple of that, and a repeated number is the same in each. It leaves the slots unfit for
  // use. Null in a domain of integers.
  void (*interpret_down)(const Pass& pass, int slot_count, const RowStep* steps, int streams,
                         std::int64_t rows);
  int vector_bytes;
};

SLIPSTREAM_DECLARE_PER_ISA(const Machine& machine_for(Format domain));

// A rectangle of elements in memory.
struct Patch {
  std::byte* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

// Converts between a patch and a block of the domain's numbers, whose rows start `pitch` numbers
// apart. If that leaves no gaps, kMaxVectorBytes after the block must be free for use.
using Stage = void (*)(const Patch& patch, std::byte* block, std::int64_t pitch);

SLIPSTREAM_DECLARE_PER_ISA(Stage stage_in(Format format, Format domain));
// Only to Bool, and to the formats that have this domain.
SLIPSTREAM_DECLARE_PER_ISA(Stage stage_out(Format format, Format domain));

}  // namespace slipstream::kernels
