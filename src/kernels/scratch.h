// Working memory for the matrix kernels.
#pragma once

#include <cstdint>

namespace slipstream::kernels {

// At least `count` floats, aligned to a cache line, that belong to this thread until its next call.
float* scratch_floats(std::int64_t count);

}  // namespace slipstream::kernels
