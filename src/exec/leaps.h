// Finds the runs of stages that can take effect as one. Within such a leap, writes to older tensors
// are kernels like any others, and a backward pass is the operators that it was seen to run.
#pragma once

#include "exec/trace.h"

namespace slipstream::exec {

// The trace's stages must be lowered, and its Tensor operands be registers.
void find_leaps(Trace& trace, const TensorWork& work);

}  // namespace slipstream::exec
