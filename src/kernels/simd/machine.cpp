#include "kernels/machine.h"

#include "kernels/simd/functions.h"
#include "kernels/simd/lanes.h"
#include "kernels/simd/narrow.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

// An operation that has no line here gives void, which does not compile.
template <Op Operation, class V>
SLIPSTREAM_INLINE auto compute(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  using enum Op;
  using T = LaneOf<V>;
  constexpr bool kReal = std::is_floating_point_v<T>;
  [[maybe_unused]] const MaskOf<V> one = bits(splat<T>(1));
  [[maybe_unused]] const MaskOf<V> sign = bits(splat(static_cast<T>(-0.0)));
  if constexpr (Operation == Neg) return -ring(a);
  if constexpr (Operation == Abs && kReal) return bits(a) & ~sign;
  if constexpr (Operation == Abs && !kReal) return a < 0 ? -ring(a) : ring(a);
  if constexpr (Operation == Square) return ring(a) * ring(a);
  if constexpr (Operation == Sqrt) return square_root(a);
  if constexpr (Operation == Add) return ring(a) + ring(b);
  if constexpr (Operation == Sub) return ring(a) - ring(b);
  if constexpr (Operation == Mul) return ring(a) * ring(b);
  if constexpr (Operation == Div) return a / b;
  // A mask of all ones is a NaN.
  if constexpr (Operation == Max) return bits(max(a, b)) | is_nan(a);
  if constexpr (Operation == Min) return bits(min(a, b)) | is_nan(a);
  if constexpr (Operation == AtLeast) return max(b, a);
  if constexpr (Operation == AtMost) return min(b, a);
  if constexpr (Operation == CopySign) return (bits(a) & ~sign) | (bits(b) & sign);
  if constexpr (Operation == RoundToBrain) return round_to_brain(reinterpret_cast<Vec>(a));
  if constexpr (Operation == RoundToHalf) return round_to_half(reinterpret_cast<Vec>(a));
  if constexpr (Operation == BitAnd || Operation == And) return bits(a) & bits(b);
  if constexpr (Operation == BitOr || Operation == Or) return bits(a) | bits(b);
  if constexpr (Operation == BitXor) return a ^ b;
  if constexpr (Operation == ShiftLeft) return ring(a) << ring(b);
  if constexpr (Operation == ShiftRight) return a >> b;
  if constexpr (Operation == Less) return (a < b) & one;
  if constexpr (Operation == LessEqual) return (a <= b) & one;
  if constexpr (Operation == Equal) return (a == b) & one;
  if constexpr (Operation == NotEqual) return (a != b) & one;
  if constexpr (Operation == Where) return a == 0 ? c : b;
  if constexpr (Operation == MulAdd && kReal) return fma(a, b, c);
  if constexpr (Operation == MulAdd && !kReal) return ring(a) * ring(b) + ring(c);
  if constexpr (Operation == AddProduct) return c + a * b;
  if constexpr (Operation == SubProduct) return c - a * b;
}

// The accumulator at one position. A ragged one has a single vector, with only `lanes` in use. One
// that goes down has a vector in each of several rows, and its slots have steps in place of masks.
template <class T, int Vectors, bool Ragged, bool Down>
struct Accumulator {
  using V = Vector<T>;

  const Slot* slots;
  int position;
  int lanes;
  V held[Vectors];

  struct Cursor {
    std::byte* data;
    std::ptrdiff_t step;
    bool whole;  // whether a whole vector may be touched
  };

  [[nodiscard]] SLIPSTREAM_INLINE Cursor open(int index) const {
    const Slot& slot = slots[index];
    return {slot.data + (position & slot.position_mask),
            Down ? slot.step_mask : kVectorBytes & slot.step_mask,
            !Ragged || slot.position_mask == 0};
  }

  SLIPSTREAM_INLINE V next(Cursor& cursor) const {
    const V value = cursor.whole ? read<T>(cursor.data) : read_first<T>(cursor.data, lanes);
    cursor.data += cursor.step;
    return value;
  }

  template <Op Operation, int Arity, int Position>
  SLIPSTREAM_INLINE void combine(Cursor first, Cursor second) {
    SLIPSTREAM_UNROLL
    for (V& value : held) {
      const V x = Arity > 1 ? next(first) : V{};
      const V y = Arity > 2 ? next(second) : V{};
      value = reinterpret_cast<V>(compute<Operation>(Position == 0 ? value : x,
                                                     Position == 0   ? x
                                                     : Position == 1 ? value
                                                                     : y,
                                                     Position == 2 ? value : y));
    }
  }

  template <Op Operation, int Position>
  SLIPSTREAM_INLINE void step(Instruction instruction) {
    constexpr int kArity = info(Operation).arity;
    constexpr Format kKind = std::is_integral_v<T> ? Format::Int32 : Format::Float;
    if constexpr (Position >= kArity || !info(Operation).works_in(kKind)) {
      __builtin_unreachable();
    } else if constexpr (kArity == 2 && Vectors == kAccumulatorVectors && !Down &&
                         kKind == Format::Float) {
      // With the step known, a number is loaded once and an array needs no address arithmetic.
      const Cursor other = open(instruction.first);
      if (other.step == 0) return combine<Operation, kArity, Position>({other.data, 0, true}, {});
      combine<Operation, kArity, Position>({other.data, kVectorBytes, true}, {});
    } else {
      combine<Operation, kArity, Position>(open(instruction.first), open(instruction.second));
    }
  }

  SLIPSTREAM_INLINE void fetch(int slot) {
    Cursor from = open(slot);
    SLIPSTREAM_UNROLL
    for (V& value : held) value = next(from);
  }

  SLIPSTREAM_INLINE void put(int slot) const {
    const Cursor to = open(slot);
    if (!to.whole) return write_first(to.data, held[0], lanes);
    SLIPSTREAM_UNROLL
    for (std::ptrdiff_t v = 0; v < Vectors; ++v)
      write(to.data + v * (Down ? to.step : kVectorBytes), held[v]);
  }

  SLIPSTREAM_INLINE void prefetch(int slot) const {
    constexpr int kLine = 64;
    const std::byte* ahead = slots[slot].data + position + kPrefetchBytes;
    if constexpr (Down) {
      if (position % kLine != 0) return;
      SLIPSTREAM_UNROLL
      for (std::ptrdiff_t v = 0; v < Vectors; ++v)
        __builtin_prefetch(ahead + v * slots[slot].step_mask, 0, 3);
    } else {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Vectors * kVectorBytes; i += kLine) __builtin_prefetch(ahead + i, 0, 3);
    }
  }

  SLIPSTREAM_INLINE void call(Op function) {
    constexpr int kCount = max(Vectors, kSideBySide);
    V values[kCount];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < kCount; ++v) values[v] = held[v % Vectors];
    if constexpr (std::is_floating_point_v<T>) apply_function(function, values, kCount);
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) held[v] = values[v];
  }

  SLIPSTREAM_INLINE void call_library(Instruction instruction) {
    const Op function = op_of(instruction.opcode);
    const int place = instruction.opcode - opcode(function);
    V arguments[2][Vectors];
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) arguments[place][v] = held[v];
    if (info(function).arity == 2) {
      Cursor from = open(instruction.first);
      for (V& value : arguments[1 - place]) value = next(from);
    }
    apply_library(function, arguments[0], arguments[1], Vectors);
    SLIPSTREAM_UNROLL
    for (int v = 0; v < Vectors; ++v) held[v] = arguments[0][v];
  }
};

// Takes as many steps as fit before `length`, and returns the position after them.
//
// Each handler ends in its own jump to the next. Processors predict those far better than the one
// jump of a switch, which makes a chain of cheap operations twice as fast.
template <class T, int Vectors, bool Ragged = false, bool Down = false>
int advance(const Instruction* start, const Slot* slots, int position, int length) {
#define SLIPSTREAM_LABELS(name, ...) &&name##0, &&name##1, &&name##2,
#define SLIPSTREAM_SAME_LABEL(label) &&label, &&label, &&label,
#define SLIPSTREAM_CALL_LABEL(...) SLIPSTREAM_SAME_LABEL(call)
#define SLIPSTREAM_LIBRARY_LABEL(...) SLIPSTREAM_SAME_LABEL(library)
#define SLIPSTREAM_HANDLER(label, ...) \
  label:                               \
  __VA_ARGS__;                         \
  goto* kHandlers[(++code)->opcode];
#define SLIPSTREAM_HANDLERS(name, ...)                                       \
  SLIPSTREAM_HANDLER(name##0, accumulator.template step<Op::name, 0>(*code)) \
  SLIPSTREAM_HANDLER(name##1, accumulator.template step<Op::name, 1>(*code)) \
  SLIPSTREAM_HANDLER(name##2, accumulator.template step<Op::name, 2>(*code))

  // clang-format off
  static const void* const kHandlers[] = {
      SLIPSTREAM_SAME_LABEL(fetch) SLIPSTREAM_SAME_LABEL(put) &&end, &&prefetch, &&end,
      SLIPSTREAM_BASIC_OPS(SLIPSTREAM_LABELS) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_CALL_LABEL)
      SLIPSTREAM_LIBRARY_FUNCTIONS(SLIPSTREAM_LIBRARY_LABEL)
      SLIPSTREAM_DIVISIONS(SLIPSTREAM_LIBRARY_LABEL)};
  static_assert(opcode(Op::Load) == 0 && opcode(Op::Store) == 3 && kEndOfCode == 6 && kPrefetch == 7);

  const int lanes = min(kVectorBytes, length - position) / static_cast<int>(sizeof(T));
  Accumulator<T, Vectors, Ragged, Down> accumulator{slots, position, lanes, {}};
  const Instruction* code = start;
  goto* kHandlers[code->opcode];
  SLIPSTREAM_HANDLER(fetch, accumulator.fetch(code->first))
  SLIPSTREAM_HANDLER(put, accumulator.put(code->first))
  SLIPSTREAM_HANDLER(prefetch, accumulator.prefetch(code->first))
  SLIPSTREAM_HANDLER(call, accumulator.call(op_of(code->opcode)))
  SLIPSTREAM_HANDLER(library, accumulator.call_library(*code))
  SLIPSTREAM_BASIC_OPS(SLIPSTREAM_HANDLERS)
  // clang-format on
end:
  constexpr int kWidth = Down ? kVectorBytes : Vectors * kVectorBytes;
  accumulator.position += kWidth;
  if (Ragged || length - accumulator.position < kWidth) return accumulator.position;
  code = start;
  goto* kHandlers[code->opcode];
}

// Goes on from `done` with this many vectors. Where that leaves most of a step, the step is taken
// back from the end, which costs less than several narrower ones.
template <class T, int Vectors>
SLIPSTREAM_INLINE int cover(const Pass& pass, int done) {
  constexpr int kWidth = Vectors * kVectorBytes;
  const int length = pass.length;
  if (length - done >= kWidth) done = advance<T, Vectors>(pass.code, pass.slots, done, length);
  if (!pass.may_repeat || length < kWidth || 2 * (length - done) <= kWidth) return done;
  return advance<T, Vectors>(pass.code, pass.slots, length - kWidth, length);
}

template <class T>
void interpret(const Pass& pass) {
  int done = cover<T, kAccumulatorVectors>(pass, 0);
  if (done == pass.length) return;
  if constexpr (std::is_floating_point_v<T>) done = cover<T, 4>(pass, done);
  done = cover<T, 2>(pass, done);
  while (done < pass.length) done = advance<T, 1, true>(pass.code, pass.slots, done, pass.length);
}

template <class T>
SLIPSTREAM_INLINE void fill_slot(const Slot& slot, const std::byte* number) {
  BitsOf<T> value;
  __builtin_memcpy(&value, number, sizeof value);
  write(slot.data, splat(value));
}

template <class T>
void interpret_rows(const Pass& pass, const RowStep* steps, int streams, std::int64_t rows) {
  for (std::int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < streams; ++i) {
      if (steps[i].data == nullptr) continue;
      std::byte* data = steps[i].at(row);
      if (pass.slots[i].step_mask != 0) {
        pass.slots[i].data = data;
      } else {
        fill_slot<T>(pass.slots[i], data);
      }
    }
    interpret<T>(pass);
  }
}

template <class T>
void interpret_down(const Pass& pass, int slot_count, const RowStep* steps, int streams,
                    std::int64_t rows) {
  Slot* slots = pass.slots;
  for (int i = 0; i < slot_count; ++i) {
    if (i >= streams || steps[i].data == nullptr) {
      slots[i].step_mask &= kVectorBytes;
    } else {
      slots[i].step_mask = static_cast<std::int32_t>(steps[i].stride);
    }
  }
  for (std::int64_t row = 0; row < rows; row += kAccumulatorVectors) {
    for (int i = 0; i < streams; ++i) {
      if (steps[i].data != nullptr) slots[i].data = steps[i].data + row * steps[i].stride;
    }
    advance<T, kAccumulatorVectors, false, true>(pass.code, slots, 0, pass.length);
  }
}

template <class T>
constexpr Machine make_machine() {
  Machine machine{interpret<T>, interpret_rows<T>, nullptr, kVectorBytes};
  if constexpr (std::is_floating_point_v<T>) machine.interpret_down = interpret_down<T>;
  return machine;
}

template <class T>
constexpr Machine kMachine = make_machine<T>();

}  // namespace

const Machine& machine_for(Format domain) {
  return *with_lane(domain, []<class T> { return &kMachine<T>; });
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
