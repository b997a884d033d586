// Memory for small results. An aligned allocation takes the C library as long as the rest of a tiny
// call, so each thread keeps a few blocks that tensors have given up.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>

namespace slipstream::runtime {

// As the default CPU allocator, but it tells no profiler.
c10::DataPtr allocate_quickly(std::size_t bytes);

}  // namespace slipstream::runtime
