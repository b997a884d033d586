#include "kernels/wide_loop.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <type_traits>

namespace slipstream::kernels {
namespace {

using std::int64_t;

constexpr int kChunk = 32;

std::uint64_t ring(int64_t x) { return static_cast<std::uint64_t>(x); }
double ring(double x) { return x; }

std::uint64_t rounded_once(std::uint64_t a, std::uint64_t b, std::uint64_t c) { return a * b + c; }
double rounded_once(double a, double b, double c) { return std::fma(a, b, c); }

template <class T>
void compute(Op op, const T* first, const T* second, const T* third, T* out, int count) {
#define SLIPSTREAM_BASIC_CASE(name, arity, integers, meaning)                 \
  case Op::name:                                                              \
    if constexpr (integers || !std::is_integral_v<T>) {                       \
      for (int i = 0; i < count; ++i) {                                       \
        [[maybe_unused]] const T a = first[i], b = arity > 1 ? second[i] : 0, \
                                 c = arity > 2 ? third[i] : 0;                \
        out[i] = static_cast<T>(meaning);                                     \
      }                                                                       \
    }                                                                         \
    return;
#define SLIPSTREAM_FUNCTION_CASE(name, kernel, meaning) \
  SLIPSTREAM_BASIC_CASE(name, 1, false, meaning)
  switch (op) {
    SLIPSTREAM_BASIC_OPS(SLIPSTREAM_BASIC_CASE)
    SLIPSTREAM_FUNCTIONS(SLIPSTREAM_FUNCTION_CASE)
    default: __builtin_unreachable();
  }
#undef SLIPSTREAM_BASIC_CASE
#undef SLIPSTREAM_FUNCTION_CASE
}

template <class T>
void interpret(const Instruction* code, T (*slots)[kChunk], int count) {
  T held[kChunk];
  for (; code->opcode != kEndOfCode; ++code) {
    const Op op = op_of(code->opcode);
    T* first = slots[code->first];
    if (op == Op::Load) {
      std::copy_n(first, count, held);
    } else if (op == Op::Store) {
      std::copy_n(held, count, first);
    } else {
      const T* second = slots[code->second];
      const int position = code->opcode - opcode(op);
      const T* middle = position == 0 ? first : position == 1 ? held : second;
      compute<T>(op, position == 0 ? held : first, middle, position == 2 ? held : second, held,
                 count);
    }
  }
}

// Part of a row of the nest, and where it lies in the slots.
struct Run {
  std::array<int64_t, kMaxRank> index;
  int first;
  int count;
};

template <class T>
void move_run(const Stream& stream, std::byte* data, std::size_t rank, const Run& run, T* slot,
              bool stored) {
  for (std::size_t dim = 0; dim < rank; ++dim) data += run.index[dim] * stream.strides[dim];
  const int64_t stride = stream.strides[0];
  slot += run.first;
  const auto move = [&]<class Element>(Element) {
    const auto at = [&](int i) -> Element& {
      return *reinterpret_cast<Element*>(data + i * stride);
    };
    if (stored) {
      for (int i = 0; i < run.count; ++i) at(i) = static_cast<Element>(slot[i]);
    } else {
      for (int i = 0; i < run.count; ++i) slot[i] = static_cast<T>(at(i));
    }
  };
  switch (stream.format) {
    case Format::Float: return move(float{});
    case Format::Bool:
      move(std::uint8_t{});
      for (int i = 0; !stored && i < run.count; ++i) slot[i] = slot[i] != 0 ? 1 : 0;
      return;
    case Format::UInt8: return move(std::uint8_t{});
    case Format::Int32: return move(std::int32_t{});
    case Format::Int64: return move(int64_t{});
    case Format::Double: return move(double{});
  }
}

template <class T>
void run_as(const Code& code, const LoopNest& nest, std::byte* const* data, int64_t begin,
            int64_t end) {
  const std::size_t streams = nest.streams.size();
  const std::size_t rank = nest.sizes.size();
  T slots[2 * kMaxTerms][kChunk];
  for (std::size_t i = 0; i < code.numbers.size(); ++i) {
    std::fill_n(slots[streams + i], std::min<int64_t>(end - begin, kChunk),
                static_cast<T>(code.numbers[i]));
  }
  std::array<int64_t, kMaxRank> index = {};
  for (int64_t dim = 0, rest = begin; rest != 0; rest /= nest.sizes[dim++]) {
    index[dim] = rest % nest.sizes[dim];
  }
  for (; begin < end; begin += kChunk) {
    const auto count = static_cast<int>(std::min<int64_t>(end - begin, kChunk));
    Run runs[kChunk];
    Run* last = runs;
    for (int done = 0; done < count; done += last++->count) {
      const int64_t length = std::min<int64_t>(count - done, nest.sizes[0] - index[0]);
      *last = {index, done, static_cast<int>(length)};
      index[0] += length;
      for (std::size_t dim = 0; dim + 1 < rank && index[dim] == nest.sizes[dim]; ++index[++dim]) {
        index[dim] = 0;
      }
    }
    const auto move_all = [&](bool stored) {
      for (std::size_t i = 0; i < streams; ++i) {
        if (((code.stored >> i & 1) != 0) != stored) continue;
        for (const Run* run = runs; run != last; ++run) {
          move_run(nest.streams[i], data[i], rank, *run, slots[i], stored);
        }
      }
    };
    move_all(false);
    interpret(code.instructions.data(), slots, count);
    move_all(true);
  }
}

}  // namespace

void run_wide_loop(const Code& code, const LoopNest& nest, std::byte* const* data, int64_t begin,
                   int64_t end) {
  (code.domain == Format::Double ? run_as<double> : run_as<int64_t>)(code, nest, data, begin, end);
}

}  // namespace slipstream::kernels
