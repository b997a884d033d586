// A copy of the settings that PyTorch keeps for each thread: grad and inference mode, autocast,
// dispatch keys, the profiler, the distributed autograd context and the floating-point mode.
#pragma once

#include <memory>

namespace slipstream::runtime {

struct ThreadLocals;
using SavedLocals = std::shared_ptr<const ThreadLocals>;

SavedLocals save_locals();
// As they are now, but for the grad mode.
SavedLocals save_locals(bool grad_enabled);

// Gives them to this thread, which need not be the one that saved them.
void restore(const ThreadLocals& locals);

// For a thread of the pool, whose own state outlives each frame that it runs.
void borrow(const ThreadLocals& locals);

}  // namespace slipstream::runtime
