// How a weight that does not change is laid out once, for the kernel that reads it.
#pragma once

#include <array>
#include <cstdint>

namespace slipstream::kernels {

// Two that have the same function and the same sizes make the same copy.
struct Packing {
  using Sizes = std::array<std::int64_t, 8>;

  // Null if the kernel wants no copy. `to` is aligned to a cache line.
  void (*pack)(const Sizes& sizes, const float* weight, float* to) = nullptr;
  Sizes sizes = {};
  std::int64_t floats = 0;  // in the copy
};

}  // namespace slipstream::kernels
