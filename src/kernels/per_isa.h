// How a file that is built once reaches what the files in simd/ define per instruction set:
//
//   SLIPSTREAM_DECLARE_PER_ISA(void scale(float* data, int count));
//   SLIPSTREAM_FOR_ISA(isa, scale)(data, count);
//
// Both belong in namespace slipstream::kernels.
#pragma once

#include "kernels/isa.h"

#define SLIPSTREAM_DECLARE_PER_ISA(...) \
  namespace baseline {                  \
  __VA_ARGS__;                          \
  }                                     \
  namespace avx2 {                      \
  __VA_ARGS__;                          \
  }                                     \
  namespace avx512 {                    \
  __VA_ARGS__;                          \
  }                                     \
  static_assert(true)

#if defined(__x86_64__)
#define SLIPSTREAM_FOR_ISA(isa, name) \
  ((isa) == Isa::Avx512 ? avx512::name : (isa) == Isa::Avx2 ? avx2::name : baseline::name)
#else
#define SLIPSTREAM_FOR_ISA(isa, name) (static_cast<void>(isa), baseline::name)
#endif
