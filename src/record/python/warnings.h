// A warning as a buffered store.
#pragma once

#include "record/python/recorder.h"

namespace slipstream::record {

// Stands for `warnings.warn(message, category)` at the current instruction, under a guard that no
// filter makes it an error. Gives the store's first operand, or null with the recording refused.
Value* buffer_warning(Recorder& r, Value* message, Value* category);

}  // namespace slipstream::record
