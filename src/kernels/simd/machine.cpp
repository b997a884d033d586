#include "kernels/machine.h"

#include "kernels/simd/functions.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

SLIPSTREAM_INLINE IntVec bits(Vec value) { return reinterpret_cast<IntVec>(value); }
SLIPSTREAM_INLINE Vec from_bits(IntVec value) { return reinterpret_cast<Vec>(value); }
SLIPSTREAM_INLINE Vec truth(IntVec mask) { return from_bits(mask & bits(broadcast(1))); }

template <Op Operation>
SLIPSTREAM_INLINE Vec compute(Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) {
  using enum Op;
  if constexpr (Operation == Neg) return -a;
  if constexpr (Operation == Abs) return from_bits(bits(a) & 0x7FFFFFFF);
  if constexpr (Operation == Square) return a * a;
  if constexpr (Operation == Add) return a + b;
  if constexpr (Operation == Sub) return a - b;
  if constexpr (Operation == Mul) return a * b;
  if constexpr (Operation == Div) return a / b;
  // A mask of all ones is a NaN.
  if constexpr (Operation == Max) return from_bits(bits(max(a, b)) | (a != a));
  if constexpr (Operation == Min) return from_bits(bits(min(a, b)) | (a != a));
  if constexpr (Operation == AtLeast) return max(b, a);
  if constexpr (Operation == AtMost) return min(b, a);
  if constexpr (Operation == Less) return truth(a < b);
  if constexpr (Operation == LessEqual) return truth(a <= b);
  if constexpr (Operation == Equal) return truth(a == b);
  if constexpr (Operation == NotEqual) return truth(a != b);
  if constexpr (Operation == And) return from_bits(bits(a) & bits(b));
  if constexpr (Operation == Or) return from_bits(bits(a) | bits(b));
  if constexpr (Operation == Where) return a != 0 ? b : c;
  if constexpr (Operation == MulAdd) return fma(a, b, c);
}

// Runs code on `Vectors` vectors at one position. A ragged machine has only `lanes` lanes left.
template <int Vectors, bool Ragged = false>
struct Machine {
  const Slot* slots;
  int position;
  int lanes = kLanes;

  struct Cursor {
    float* data;
    std::ptrdiff_t step;
    bool whole;  // whether a whole vector may be touched
  };

  [[nodiscard]] SLIPSTREAM_INLINE Cursor open(int index) const {
    const Slot& slot = slots[index];
    return {slot.data + (position & slot.position_mask), kLanes & slot.step_mask,
            !Ragged || slot.position_mask == 0};
  }

  SLIPSTREAM_INLINE Vec next(Cursor& cursor) const {
    const Vec value = cursor.whole ? load(cursor.data) : load_first(cursor.data, lanes);
    cursor.data += cursor.step;
    return value;
  }

  template <Op Operation, int Arity, int Position>
  SLIPSTREAM_INLINE void step(Vec (&held)[Vectors], Instruction instruction) const {
    if constexpr (Position >= Arity) {
      __builtin_unreachable();
    } else {
      Cursor first = open(instruction.first);
      Cursor second = open(instruction.second);
      SLIPSTREAM_UNROLL
      for (Vec& value : held) {
        const Vec x = Arity > 1 ? next(first) : Vec{};
        const Vec y = Arity > 2 ? next(second) : Vec{};
        if constexpr (Position == 0) value = compute<Operation>(value, x, y);
        if constexpr (Position == 1) value = compute<Operation>(x, value, y);
        if constexpr (Position == 2) value = compute<Operation>(x, y, value);
      }
    }
  }

  SLIPSTREAM_INLINE void fetch(Vec (&held)[Vectors], Cursor from) const {
    SLIPSTREAM_UNROLL
    for (Vec& value : held) value = next(from);
  }

  SLIPSTREAM_INLINE void put(const Vec (&held)[Vectors], Cursor to) const {
    if (!to.whole) return store_first(to.data, held[0], lanes);
    SLIPSTREAM_UNROLL
    for (std::ptrdiff_t v = 0; v < Vectors; ++v) store(to.data + v * kLanes, held[v]);
  }

  SLIPSTREAM_INLINE static void call(Vec (&held)[Vectors], Op function) {
    constexpr int kCount = max(Vectors, kSideBySide);
    Vec values[kCount];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < kCount; ++v) values[v] = held[v % Vectors];
    apply_function(function, values, kCount);
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) held[v] = values[v];
  }

  SLIPSTREAM_INLINE void run(const Instruction* code) const {
    Vec held[Vectors] = {};
    for (;; ++code) {
      switch (code->opcode) {
        case kEndOfCode: return;
        case opcode(Op::Load): fetch(held, open(code->first)); break;
        case opcode(Op::Store): put(held, open(code->first)); break;
#define SLIPSTREAM_CASES(name, arity)                                     \
  case opcode(Op::name, 0): step<Op::name, arity, 0>(held, *code); break; \
  case opcode(Op::name, 1): step<Op::name, arity, 1>(held, *code); break; \
  case opcode(Op::name, 2): step<Op::name, arity, 2>(held, *code); break;
          SLIPSTREAM_BASIC_OPS(SLIPSTREAM_CASES)
#undef SLIPSTREAM_CASES
        default: call(held, op_of(code->opcode));
      }
    }
  }
};

// Takes as many whole steps as fit before `count`, and returns the position after them.
template <int Vectors>
SLIPSTREAM_INLINE int advance(const Instruction* code, const Slot* slots, int position, int count) {
  for (; count - position >= Vectors * kLanes; position += Vectors * kLanes) {
    Machine<Vectors>{slots, position}.run(code);
  }
  return position;
}

}  // namespace

void interpret(const Instruction* code, const Slot* slots, int count) {
  int position = advance<kAccumulatorVectors>(code, slots, 0, count);
  position = advance<4>(code, slots, position, count);
  position = advance<2>(code, slots, position, count);
  for (; position < count; position += kLanes) {
    Machine<1, true>{slots, position, min(kLanes, count - position)}.run(code);
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
