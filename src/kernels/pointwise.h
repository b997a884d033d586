// The operations that fused loops are made of. A truth value is 0 or 1, and integers wrap around.
#pragma once

#include <cstdint>

#include "kernels/format.h"

// A new operation is a row here and a kernel for vectors. The build fails without that.

// These run in registers, and have their kernels in simd/machine.cpp. A row has the name, the
// number of arguments, and the kinds of number that it takes.
#define SLIPSTREAM_BASIC_OPS(X)                                               \
  X(Neg, 1, All)                                                              \
  X(Abs, 1, All)                                                              \
  X(Square, 1, All)                                                           \
  X(Sqrt, 1, Reals)                                                           \
  X(Add, 2, All)                                                              \
  X(Sub, 2, All)                                                              \
  X(Mul, 2, All)                                                              \
  X(Div, 2, Reals)                                                            \
  X(Max, 2, All)                                                              \
  X(Min, 2, All)                                                              \
  X(AtLeast, 2, All) /* a faster Max, for a second that is not NaN */         \
  X(AtMost, 2, All)                                                           \
  X(CopySign, 2, Reals)                                                       \
  X(RoundToBrain, 1, Reals) /* only of floats */                              \
  X(RoundToHalf, 1, Reals)                                                    \
  X(BitAnd, 2, Integers)                                                      \
  X(BitOr, 2, Integers)                                                       \
  X(BitXor, 2, Integers)                                                      \
  X(ShiftLeft, 2, Integers) /* by less than the domain has bits */            \
  X(ShiftRight, 2, Integers)                                                  \
  X(Less, 2, All)                                                             \
  X(LessEqual, 2, All)                                                        \
  X(Equal, 2, All)                                                            \
  X(NotEqual, 2, All)                                                         \
  X(And, 2, All) /* of truth values */                                        \
  X(Or, 2, All)                                                               \
  X(Where, 3, All)                                                            \
  X(MulAdd, 3, All)       /* a * b + c, rounded once */                       \
  X(AddProduct, 3, Reals) /* c + a * b; the assembler makes these last two */ \
  X(SubProduct, 3, Reals)

// These take one real number, and are long enough to be called rather than inlined. A row has the
// name, and the kernel in simd/functions.cpp and simd/wide_functions.cpp.
#define SLIPSTREAM_FUNCTIONS(X) \
  X(Exp, exp)                   \
  X(Expm1, expm1)               \
  X(Log, log)                   \
  X(Log1p, log1p)               \
  X(Tanh, tanh)                 \
  X(Sigmoid, sigmoid)           \
  X(Silu, silu)                 \
  X(Erf, erf)                   \
  X(Gelu, gelu)                 \
  X(Sin, sin)                   \
  X(Cos, cos)                   \
  X(Round, round)               \
  X(Floor, floor)               \
  X(Ceil, ceil)                 \
  X(Trunc, trunc)

// These real functions come from the SLEEF that PyTorch has. A row has the name, the number of
// arguments, the name in C, and the suffix by which SLEEF states its accuracy.
#define SLIPSTREAM_LIBRARY_FUNCTIONS(X) \
  X(Tan, 1, tan, "_u10")                \
  X(Asin, 1, asin, "_u10")              \
  X(Acos, 1, acos, "_u10")              \
  X(Atan, 1, atan, "_u10")              \
  X(Exp2, 1, exp2, "_u10")              \
  X(Log2, 1, log2, "_u10")              \
  X(Log10, 1, log10, "_u10")            \
  X(Sinh, 1, sinh, "_u10")              \
  X(Cosh, 1, cosh, "_u10")              \
  X(Pow, 2, pow, "_u10")                \
  X(Atan2, 2, atan2, "_u10")            \
  X(Hypot, 2, hypot, "_u05")            \
  X(Fmod, 2, fmod, "")

// Division of integers, which rounds towards zero. Both give 0 for a divisor of 0.
#define SLIPSTREAM_DIVISIONS(X) \
  X(Quotient)                   \
  X(Rest)

namespace slipstream::kernels {

enum class Op : std::uint8_t {
  Load,
  Store,
  Constant,
#define SLIPSTREAM_ENUMERATOR(name, ...) name,
  SLIPSTREAM_BASIC_OPS(SLIPSTREAM_ENUMERATOR) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_ENUMERATOR)
      SLIPSTREAM_LIBRARY_FUNCTIONS(SLIPSTREAM_ENUMERATOR)
          SLIPSTREAM_DIVISIONS(SLIPSTREAM_ENUMERATOR)
#undef SLIPSTREAM_ENUMERATOR
};

struct OpInfo {
  enum Takes : std::uint8_t { All, Reals, Integers };

  const char* name;
  int arity;
  int cost;  // roughly, in additions
  Takes takes = All;

  [[nodiscard]] constexpr bool works_in(Format domain) const {
    return takes == All || (takes == Reals) == is_real(domain);
  }
};

// clang-format off
inline constexpr OpInfo kOps[] = {
    {"Load", 0, 1},
    {"Store", 1, 1},
    {"Constant", 0, 0},
#define SLIPSTREAM_BASIC_ROW(name, arity, takes) {#name, arity, 1, OpInfo::takes},
#define SLIPSTREAM_FUNCTION_ROW(name, kernel) {#name, 1, 16, OpInfo::Reals},
#define SLIPSTREAM_LIBRARY_ROW(name, arity, ...) {#name, arity, 64, OpInfo::Reals},
#define SLIPSTREAM_DIVISION_ROW(name) {#name, 2, 32, OpInfo::Integers},
    SLIPSTREAM_BASIC_OPS(SLIPSTREAM_BASIC_ROW)
    SLIPSTREAM_FUNCTIONS(SLIPSTREAM_FUNCTION_ROW)
    SLIPSTREAM_LIBRARY_FUNCTIONS(SLIPSTREAM_LIBRARY_ROW)
    SLIPSTREAM_DIVISIONS(SLIPSTREAM_DIVISION_ROW)
#undef SLIPSTREAM_BASIC_ROW
#undef SLIPSTREAM_FUNCTION_ROW
#undef SLIPSTREAM_LIBRARY_ROW
#undef SLIPSTREAM_DIVISION_ROW
};
// clang-format on

[[gnu::always_inline]] constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

}  // namespace slipstream::kernels
