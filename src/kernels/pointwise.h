// The operations that fused loops are made of. A truth value is 0 or 1.
#pragma once

#include <cstdint>

// Name and number of arguments. These run in registers.
#define SLIPSTREAM_BASIC_OPS(X)                                                              \
  X(Neg, 1)                                                                                  \
  X(Abs, 1)                                                                                  \
  X(Square, 1)                                                                               \
  X(Add, 2)                                                                                  \
  X(Sub, 2)                                                                                  \
  X(Mul, 2)                                                                                  \
  X(Div, 2)                                                                                  \
  X(Max, 2) /* NaN if either argument is */                                                  \
  X(Min, 2)                                                                                  \
  X(AtLeast, 2) /* a faster Max, for a second argument that is not NaN */                    \
  X(AtMost, 2)                                                                               \
  X(Less, 2)                                                                                 \
  X(LessEqual, 2)                                                                            \
  X(Equal, 2)                                                                                \
  X(NotEqual, 2)                                                                             \
  X(And, 2) /* of truth values */                                                            \
  X(Or, 2)                                                                                   \
  X(Where, 3)                                                                                \
  X(MulAdd, 3)                                                                               \
  X(AddProduct, 3) /* c + a * b, rounded twice; only the assembler makes it, and the next */ \
  X(SubProduct, 3)

// These take one argument, and are long enough to be called rather than inlined.
#define SLIPSTREAM_FUNCTIONS(X) \
  X(Sqrt)                       \
  X(Exp)                        \
  X(Expm1)                      \
  X(Log)                        \
  X(Log1p)                      \
  X(Tanh)                       \
  X(Sigmoid)                    \
  X(Silu)                       \
  X(Erf)                        \
  X(Gelu)                       \
  X(Sin)                        \
  X(Cos)                        \
  X(Round)                      \
  X(Floor)                      \
  X(Ceil)                       \
  X(Trunc)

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
};

inline constexpr OpInfo kOps[] = {
    {"Load", 0, 1},
    {"Store", 1, 1},
    {"Constant", 0, 0},
#define SLIPSTREAM_BASIC_ROW(name, arity) {#name, arity, 1},
#define SLIPSTREAM_FUNCTION_ROW(name) {#name, 1, 16},
    SLIPSTREAM_BASIC_OPS(SLIPSTREAM_BASIC_ROW) SLIPSTREAM_FUNCTIONS(SLIPSTREAM_FUNCTION_ROW)
#undef SLIPSTREAM_BASIC_ROW
#undef SLIPSTREAM_FUNCTION_ROW
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

// How elements lie in memory. Loading converts to the loop's domain, and only that and Bool can
// be stored. Loading and storing a Float keeps its bits.
enum class Format : std::uint8_t { Float, Bool, UInt8, Int32, Int64, Double };

}  // namespace slipstream::kernels
