// Working memory for kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace slipstream::kernels {

// At least `count` floats, aligned to a cache line, that belong to this thread until its next call.
float* scratch_floats(std::int64_t count);

// Asks the system to back the whole huge pages within a block as such. Kernels that stride through
// large arrays otherwise spend much of their time translating addresses.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace slipstream::kernels
