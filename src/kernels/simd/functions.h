// The elementary functions of fused loops.
#pragma once

#include "kernels/pointwise.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// A function is one long chain of dependent steps, so it works on this many vectors side by side.
inline constexpr int kSideBySide = 4;

// Replaces each of `count` vectors with its image. `count` is a multiple of kSideBySide.
void apply_function(Op function, Vec* values, int count);

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
