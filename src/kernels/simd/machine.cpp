#include "kernels/machine.h"

#include "kernels/simd/functions.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

SLIPSTREAM_INLINE IntVec bits(Vec value) { return reinterpret_cast<IntVec>(value); }
SLIPSTREAM_INLINE Vec from_bits(IntVec value) { return reinterpret_cast<Vec>(value); }
SLIPSTREAM_INLINE Vec truth(IntVec mask) { return from_bits(mask & bits(broadcast(1))); }

// An operation that has no line here gives void, which does not compile.
template <Op Operation>
SLIPSTREAM_INLINE auto compute(Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) {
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
  if constexpr (Operation == AddProduct) return c + a * b;
  if constexpr (Operation == SubProduct) return c - a * b;
}

// The accumulator at one position. A ragged one has a single vector, with only `lanes` in use. One
// that goes down has a vector in each of several rows, and its slots have steps in place of masks.
template <int Vectors, bool Ragged, bool Down>
struct Accumulator {
  const Slot* slots;
  int position;
  int lanes;
  Vec held[Vectors];

  struct Cursor {
    float* data;
    std::ptrdiff_t step;
    bool whole;  // whether a whole vector may be touched
  };

  [[nodiscard]] SLIPSTREAM_INLINE Cursor open(int index) const {
    const Slot& slot = slots[index];
    return {slot.data + (position & slot.position_mask),
            Down ? slot.step_mask : kLanes & slot.step_mask, !Ragged || slot.position_mask == 0};
  }

  SLIPSTREAM_INLINE Vec next(Cursor& cursor) const {
    const Vec value = cursor.whole ? load(cursor.data) : load_first(cursor.data, lanes);
    cursor.data += cursor.step;
    return value;
  }

  template <Op Operation, int Arity, int Position>
  SLIPSTREAM_INLINE void combine(Cursor first, Cursor second) {
    SLIPSTREAM_UNROLL
    for (Vec& value : held) {
      const Vec x = Arity > 1 ? next(first) : Vec{};
      const Vec y = Arity > 2 ? next(second) : Vec{};
      if constexpr (Position == 0) value = compute<Operation>(value, x, y);
      if constexpr (Position == 1) value = compute<Operation>(x, value, y);
      if constexpr (Position == 2) value = compute<Operation>(x, y, value);
    }
  }

  template <Op Operation, int Arity, int Position>
  SLIPSTREAM_INLINE void step(Instruction instruction) {
    if constexpr (Position >= Arity) {
      __builtin_unreachable();
    } else if constexpr (Arity == 2 && Vectors == kAccumulatorVectors && !Down) {
      // With the step known, a number is loaded once and an array needs no address arithmetic.
      const Cursor other = open(instruction.first);
      if (other.step == 0) return combine<Operation, Arity, Position>({other.data, 0, true}, {});
      combine<Operation, Arity, Position>({other.data, kLanes, true}, {});
    } else {
      combine<Operation, Arity, Position>(open(instruction.first), open(instruction.second));
    }
  }

  SLIPSTREAM_INLINE void fetch(int slot) {
    Cursor from = open(slot);
    SLIPSTREAM_UNROLL
    for (Vec& value : held) value = next(from);
  }

  SLIPSTREAM_INLINE void put(int slot) const {
    const Cursor to = open(slot);
    if (!to.whole) return store_first(to.data, held[0], lanes);
    SLIPSTREAM_UNROLL
    for (std::ptrdiff_t v = 0; v < Vectors; ++v)
      store(to.data + v * (Down ? to.step : kLanes), held[v]);
  }

  SLIPSTREAM_INLINE void prefetch(int slot) const {
    constexpr int kLine = 16;
    const float* ahead = slots[slot].data + position + kPrefetchFloats;
    if constexpr (Down) {
      if (position % kLine != 0) return;
      SLIPSTREAM_UNROLL
      for (std::ptrdiff_t v = 0; v < Vectors; ++v)
        __builtin_prefetch(ahead + v * slots[slot].step_mask, 0, 3);
    } else {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Vectors * kLanes; i += kLine) __builtin_prefetch(ahead + i, 0, 3);
    }
  }

  SLIPSTREAM_INLINE void call(Op function) {
    constexpr int kCount = max(Vectors, kSideBySide);
    Vec values[kCount];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < kCount; ++v) values[v] = held[v % Vectors];
    apply_function(function, values, kCount);
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) held[v] = values[v];
  }
};

// Takes as many steps as fit before `count`, and returns the position after them.
//
// Each handler ends in its own jump to the next. Processors predict those far better than the one
// jump of a switch, which makes a chain of cheap operations twice as fast.
template <int Vectors, bool Ragged = false, bool Down = false>
int advance(const Instruction* start, const Slot* slots, int position, int count) {
#define SLIPSTREAM_LABELS(name, arity, ...) &&name##0, &&name##1, &&name##2,
#define SLIPSTREAM_SAME_LABEL(label) &&label, &&label, &&label,
#define SLIPSTREAM_CALL_LABEL(...) SLIPSTREAM_SAME_LABEL(call)
#define SLIPSTREAM_HANDLER(label, ...) \
  label:                               \
  __VA_ARGS__;                         \
  goto* kHandlers[(++code)->opcode];
#define SLIPSTREAM_HANDLERS(name, arity, ...)                                       \
  SLIPSTREAM_HANDLER(name##0, accumulator.template step<Op::name, arity, 0>(*code)) \
  SLIPSTREAM_HANDLER(name##1, accumulator.template step<Op::name, arity, 1>(*code)) \
  SLIPSTREAM_HANDLER(name##2, accumulator.template step<Op::name, arity, 2>(*code))

  // clang-format off
  static const void* const kHandlers[] = {
      SLIPSTREAM_SAME_LABEL(fetch) SLIPSTREAM_SAME_LABEL(put) &&end, &&prefetch, &&end,
      SLIPSTREAM_BASIC_OPS(SLIPSTREAM_LABELS) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_CALL_LABEL)};
  static_assert(opcode(Op::Load) == 0 && opcode(Op::Store) == 3 && kEndOfCode == 6 && kPrefetch == 7);

  Accumulator<Vectors, Ragged, Down> accumulator{slots, position, min(kLanes, count - position), {}};
  const Instruction* code = start;
  goto* kHandlers[code->opcode];
  SLIPSTREAM_HANDLER(fetch, accumulator.fetch(code->first))
  SLIPSTREAM_HANDLER(put, accumulator.put(code->first))
  SLIPSTREAM_HANDLER(prefetch, accumulator.prefetch(code->first))
  SLIPSTREAM_HANDLER(call, accumulator.call(op_of(code->opcode)))
  SLIPSTREAM_BASIC_OPS(SLIPSTREAM_HANDLERS)
  // clang-format on
end:
  constexpr int kWidth = Down ? kLanes : Vectors * kLanes;
  accumulator.position += kWidth;
  if (Ragged || count - accumulator.position < kWidth) return accumulator.position;
  code = start;
  goto* kHandlers[code->opcode];
}

}  // namespace

void interpret(const Instruction* code, const Slot* slots, int count) {
  int done = 0;
  if (count >= kAccumulatorVectors * kLanes) {
    done = advance<kAccumulatorVectors>(code, slots, done, count);
  }
  if (count - done >= 4 * kLanes) done = advance<4>(code, slots, done, count);
  if (count - done >= 2 * kLanes) done = advance<2>(code, slots, done, count);
  while (done < count) done = advance<1, true>(code, slots, done, count);
}

void interpret_rows(const Instruction* code, Slot* slots, const RowStep* steps, int streams,
                    std::int64_t rows, int count) {
  for (std::int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < streams; ++i) {
      auto* data = reinterpret_cast<float*>(steps[i].data + row * steps[i].stride);
      if (slots[i].step_mask != 0) {
        slots[i].data = data;
      } else {
        store(slots[i].data, repeat(*data));
      }
    }
    interpret(code, slots, count);
  }
}

void interpret_down(const Instruction* code, Slot* slots, int slot_count, const RowStep* steps,
                    int streams, std::int64_t rows, int count) {
  for (int i = 0; i < slot_count; ++i) {
    const bool repeats = slots[i].step_mask == 0;
    if (i >= streams) {
      slots[i].step_mask &= kLanes;
    } else if (repeats) {
      store(slots[i].data, repeat(*reinterpret_cast<const float*>(steps[i].data)));
    } else {
      slots[i].step_mask = static_cast<std::int32_t>(steps[i].stride / std::int64_t{sizeof(float)});
    }
  }
  for (std::int64_t row = 0; row < rows; row += kAccumulatorVectors) {
    for (int i = 0; i < streams; ++i) {
      if (slots[i].position_mask != 0)
        slots[i].data = reinterpret_cast<float*>(steps[i].data + row * steps[i].stride);
    }
    advance<kAccumulatorVectors, false, true>(code, slots, 0, count);
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
