// Tells whether two recordings of one callable went the same way up to a barrier.
#pragma once

#include "trace/recording.h"

namespace slipstream::ir {
struct Graph;
}

namespace slipstream::replay {

// Sets the digest of each barrier, and of the whole. Where a call passes the guards of two
// recordings, and they have one digest at a barrier, they have computed and checked the same by
// then, and number their tensors and numbers alike.
void write_digests(const ir::Graph& graph, trace::Recording& recording);

}  // namespace slipstream::replay
