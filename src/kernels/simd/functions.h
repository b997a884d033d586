// The operations of fused loops that are called.
#pragma once

#include "kernels/pointwise.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// A function is one long chain of dependent steps, so it works on this many vectors side by side.
inline constexpr int kSideBySide = 4;

// Replaces each of `count` vectors with its image. `count` is a multiple of kSideBySide.
void apply_function(Op function, Vec* values, int count);
void apply_function(Op function, WideVec* values, int count);

// The same for library functions and divisions, and any count. `seconds` are second arguments.
template <class V>
void apply_library(Op function, V* values, const V* seconds, int count);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
