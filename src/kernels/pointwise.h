// The operations that fused loops are made of. A truth value is 0 or 1.
#pragma once

#include <cstdint>

// A new operation is a row here and a kernel for vectors of floats. The build fails without that.

// These run in registers, and have their kernels in simd/machine.cpp. A row has the name, the
// number of arguments, whether it takes integers, and what it gives for the numbers `a`, `b` and
// `c`. Arithmetic on `ring(a)` wraps around.
#define SLIPSTREAM_BASIC_OPS(X)                                                      \
  X(Neg, 1, true, -ring(a))                                                          \
  X(Abs, 1, true, std::signbit(a) ? -ring(a) : ring(a))                              \
  X(Square, 1, true, ring(a) * ring(a))                                              \
  X(Add, 2, true, ring(a) + ring(b))                                                 \
  X(Sub, 2, true, ring(a) - ring(b))                                                 \
  X(Mul, 2, true, ring(a) * ring(b))                                                 \
  X(Div, 2, false, a / b)                                                            \
  X(Max, 2, true, a > b || std::isnan(a) ? a : b)                                    \
  X(Min, 2, true, a < b || std::isnan(a) ? a : b)                                    \
  X(AtLeast, 2, true, b > a ? b : a) /* a faster Max, for a `b` that is not NaN */   \
  X(AtMost, 2, true, b < a ? b : a)                                                  \
  X(Less, 2, true, a < b)                                                            \
  X(LessEqual, 2, true, a <= b)                                                      \
  X(Equal, 2, true, a == b)                                                          \
  X(NotEqual, 2, true, a != b)                                                       \
  X(And, 2, true, a != 0 && b != 0) /* of truth values */                            \
  X(Or, 2, true, a != 0 || b != 0)                                                   \
  X(Where, 3, true, a != 0 ? b : c)                                                  \
  X(MulAdd, 3, true, rounded_once(ring(a), ring(b), ring(c)))                        \
  X(AddProduct, 3, false, c + a * b) /* only the assembler makes it, and the next */ \
  X(SubProduct, 3, false, c - a * b)

// These take one argument, and are long enough to be called rather than inlined. A row has the
// name, the kernel in simd/functions.cpp, and what it gives for the number `a`.
#define SLIPSTREAM_FUNCTIONS(X)                                          \
  X(Sqrt, sqrt, std::sqrt(a))                                            \
  X(Exp, exp, std::exp(a))                                               \
  X(Expm1, expm1, std::expm1(a))                                         \
  X(Log, log, std::log(a))                                               \
  X(Log1p, log1p, std::log1p(a))                                         \
  X(Tanh, tanh, std::tanh(a))                                            \
  X(Sigmoid, sigmoid, 1 / (1 + std::exp(-a)))                            \
  X(Silu, silu, a / (1 + std::exp(-a)))                                  \
  X(Erf, erf, std::erf(a))                                               \
  X(Gelu, gelu, a * 0.5 * (1 + std::erf(a * (std::numbers::sqrt2 / 2)))) \
  X(Sin, sin, std::sin(a))                                               \
  X(Cos, cos, std::cos(a))                                               \
  X(Round, round, std::nearbyint(a))                                     \
  X(Floor, floor, std::floor(a))                                         \
  X(Ceil, ceil, std::ceil(a))                                            \
  X(Trunc, trunc, std::trunc(a))

namespace slipstream::kernels {

enum class Op : std::uint8_t {
  Load,
  Store,
  Constant,
#define SLIPSTREAM_ENUMERATOR(name, ...) name,
  SLIPSTREAM_BASIC_OPS(SLIPSTREAM_ENUMERATOR) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_ENUMERATOR)
#undef SLIPSTREAM_ENUMERATOR
};

struct OpInfo {
  const char* name;
  int arity;
  int cost;  // roughly, in additions
  bool takes_integers = true;
};

inline constexpr OpInfo kOps[] = {
    {"Load", 0, 1},
    {"Store", 1, 1},
    {"Constant", 0, 0},
#define SLIPSTREAM_BASIC_ROW(name, arity, integers, meaning) {#name, arity, 1, integers},
#define SLIPSTREAM_FUNCTION_ROW(name, kernel, meaning) {#name, 1, 16, false},
    SLIPSTREAM_BASIC_OPS(SLIPSTREAM_BASIC_ROW) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_FUNCTION_ROW)
#undef SLIPSTREAM_BASIC_ROW
#undef SLIPSTREAM_FUNCTION_ROW
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

// How elements lie in memory. Loading converts to the loop's domain, and only that and Bool can
// be stored. Loading and storing a Float keeps its bits.
enum class Format : std::uint8_t { Float, Bool, UInt8, Int32, Int64, Double };

}  // namespace slipstream::kernels
