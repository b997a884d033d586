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

double function_of(Op function, double x) {
  switch (function) {
    case Op::Sqrt: return std::sqrt(x);
    case Op::Exp: return std::exp(x);
    case Op::Expm1: return std::expm1(x);
    case Op::Log: return std::log(x);
    case Op::Log1p: return std::log1p(x);
    case Op::Tanh: return std::tanh(x);
    case Op::Sigmoid: return 1 / (1 + std::exp(-x));
    case Op::Silu: return x / (1 + std::exp(-x));
    case Op::Erf: return std::erf(x);
    case Op::Gelu: return x * 0.5 * (1 + std::erf(x * (std::numbers::sqrt2 / 2)));
    case Op::Sin: return std::sin(x);
    case Op::Cos: return std::cos(x);
    case Op::Round: return std::nearbyint(x);
    case Op::Floor: return std::floor(x);
    case Op::Ceil: return std::ceil(x);
    case Op::Trunc: return std::trunc(x);
    default: __builtin_unreachable();
  }
}

template <class T>
void compute(Op op, const T* a, const T* b, const T* c, T* out, int count) {
  // Integers wrap around.
  using Ring = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  const auto ring = [](T x) { return static_cast<Ring>(x); };
  const auto each = [&](auto value) {
    for (int i = 0; i < count; ++i) out[i] = static_cast<T>(value(i));
  };
  switch (op) {
    case Op::Neg: return each([&](int i) { return -ring(a[i]); });
    case Op::Abs: return each([&](int i) { return std::signbit(a[i]) ? -ring(a[i]) : ring(a[i]); });
    case Op::Square: return each([&](int i) { return ring(a[i]) * ring(a[i]); });
    case Op::Add: return each([&](int i) { return ring(a[i]) + ring(b[i]); });
    case Op::Sub: return each([&](int i) { return ring(a[i]) - ring(b[i]); });
    case Op::Mul: return each([&](int i) { return ring(a[i]) * ring(b[i]); });
    case Op::Max: return each([&](int i) { return a[i] > b[i] || std::isnan(a[i]) ? a[i] : b[i]; });
    case Op::Min: return each([&](int i) { return a[i] < b[i] || std::isnan(a[i]) ? a[i] : b[i]; });
    case Op::AtLeast: return each([&](int i) { return b[i] > a[i] ? b[i] : a[i]; });
    case Op::AtMost: return each([&](int i) { return b[i] < a[i] ? b[i] : a[i]; });
    case Op::Less: return each([&](int i) { return a[i] < b[i]; });
    case Op::LessEqual: return each([&](int i) { return a[i] <= b[i]; });
    case Op::Equal: return each([&](int i) { return a[i] == b[i]; });
    case Op::NotEqual: return each([&](int i) { return a[i] != b[i]; });
    case Op::And: return each([&](int i) { return a[i] * b[i]; });
    case Op::Or: return each([&](int i) { return std::max(a[i], b[i]); });
    case Op::Where: return each([&](int i) { return a[i] != 0 ? b[i] : c[i]; });
    default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    each([&](int i) { return ring(a[i]) * ring(b[i]) + ring(c[i]); });
  } else if (op == Op::MulAdd) {
    each([&](int i) { return std::fma(a[i], b[i], c[i]); });
  } else if (op == Op::Div) {
    each([&](int i) { return a[i] / b[i]; });
  } else {
    each([&](int i) { return function_of(op, a[i]); });
  }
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
