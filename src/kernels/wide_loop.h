// Loops that compute in float64 or int64. They run the machine's code on plain arrays, which suits
// small tensors only.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/loop.h"

namespace slipstream::kernels {

// As Loop::operator().
void run_wide_loop(const Code& code, const LoopNest& nest, std::byte* const* data,
                   std::int64_t begin, std::int64_t end);

}  // namespace slipstream::kernels
