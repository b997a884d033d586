// The functions that come from SLEEF, and the division of integers.
#include "kernels/simd/functions.h"

#if SLIPSTREAM_LANES == 16
#define SLIPSTREAM_FLOATS "f16"
#define SLIPSTREAM_DOUBLES "d8"
#elif SLIPSTREAM_LANES == 8
#define SLIPSTREAM_FLOATS "f8"
#define SLIPSTREAM_DOUBLES "d4"
#else
#define SLIPSTREAM_FLOATS "f4"
#define SLIPSTREAM_DOUBLES "d2"
#endif
#define SLIPSTREAM_ARGUMENTS1(a, b) a
#define SLIPSTREAM_ARGUMENTS2(a, b) a, b

namespace slipstream::kernels::SLIPSTREAM_ISA {

// The symbols are weak, since a build of PyTorch may hide them. The C library then stands in.
#define SLIPSTREAM_DECLARE(V, name, arity, symbol) \
  [[gnu::weak, gnu::visibility("default")]] V name(SLIPSTREAM_ARGUMENTS##arity(V, V)) asm(symbol);
#define SLIPSTREAM_DECLARE_BOTH(op, arity, name, accuracy)                                \
  SLIPSTREAM_DECLARE(Vec, sleef_##name, arity, "Sleef_" #name SLIPSTREAM_FLOATS accuracy) \
  SLIPSTREAM_DECLARE(WideVec, sleef_##name, arity, "Sleef_" #name SLIPSTREAM_DOUBLES accuracy)
SLIPSTREAM_LIBRARY_FUNCTIONS(SLIPSTREAM_DECLARE_BOTH)

namespace {

template <class V>
void divide(Op division, V* values, const V* divisors, int count) {
  using T = LaneOf<V>;
  for (int v = 0; v < count; ++v) {
    // The least integer over -1 would trap, as a divisor of 0 would.
    const auto is_safe = (divisors[v] != 0) & (divisors[v] != -1);
    const V divisor = is_safe ? divisors[v] : splat<T>(1);
    V quotient;
    if constexpr (sizeof(T) == sizeof(std::int32_t)) {
      using Wide = Vector<double, kLanesOf<T>>;
      quotient = __builtin_convertvector(
          __builtin_convertvector(values[v], Wide) / __builtin_convertvector(divisor, Wide), V);
    } else {
      quotient = values[v] / divisor;
    }
    const auto odd = ring(values[v]) * ring(divisors[v]);
    values[v] = division == Op::Rest ? values[v] - quotient * divisor
                : is_safe            ? quotient
                                     : reinterpret_cast<V>(odd);
  }
}

}  // namespace

template <class V>
void apply_library(Op function, V* values, const V* seconds, int count) {
  using T = LaneOf<V>;
  if constexpr (std::is_integral_v<T>) {
    divide(function, values, seconds, count);
  } else {
    switch (function) {
#define SLIPSTREAM_CASE(op, arity, name, accuracy)                                                 \
  case Op::op:                                                                                     \
    for (int v = 0; v < count; ++v) {                                                              \
      V (*const kernel)(SLIPSTREAM_ARGUMENTS##arity(V, V)) = sleef_##name;                         \
      if (kernel != nullptr) {                                                                     \
        values[v] = kernel(SLIPSTREAM_ARGUMENTS##arity(values[v], seconds[v]));                    \
        continue;                                                                                  \
      }                                                                                            \
      for (int i = 0; i < kLanesOf<T>; ++i)                                                        \
        values[v][i] = __builtin_##name(SLIPSTREAM_ARGUMENTS##arity(values[v][i], seconds[v][i])); \
    }                                                                                              \
    return;
      SLIPSTREAM_LIBRARY_FUNCTIONS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
      default: __builtin_unreachable();
    }
  }
}

#define SLIPSTREAM_INSTANTIATE(T) template void apply_library(Op, Vector<T>*, const Vector<T>*, int)
SLIPSTREAM_INSTANTIATE(float);
SLIPSTREAM_INSTANTIATE(double);
SLIPSTREAM_INSTANTIATE(std::int32_t);
SLIPSTREAM_INSTANTIATE(std::int64_t);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
