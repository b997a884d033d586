// Finds the runs of segments that can take effect as one. Within such a transaction, writes to
// older tensors are kernels like any others, and a backward pass is the operators that it was seen
// to run.
#pragma once

#include "replay/trace.h"

namespace slipstream::replay {

// The trace's segments must be lowered, and its Tensor operands be registers.
void find_transactions(Trace& trace, const ir::TensorWork& work, bool fuses_histories);

}  // namespace slipstream::replay
