// PyTorch's intra-op thread pool, for files that include none of PyTorch's headers.
#pragma once

#include <cstdint>

namespace slipstream::kernels {

using RangeFunction = void (*)(const void* context, std::int64_t begin, std::int64_t end);

// The most threads that parallel_for would use now: torch.get_num_threads(), or 1 inside a body.
int thread_count();

// Covers [0, count) with at most one range a thread, and no more ranges than count / grain rounded
// up. Returns when all are done, and rethrows the first exception that a body threw.
void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction body, const void* context);

// The same for a lambda that takes (begin, end). Work within one grain never leaves the caller.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  if (count <= grain) {
    if (count > 0) body(std::int64_t{0}, count);
    return;
  }
  const RangeFunction call = [](const void* context, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  parallel_for(count, grain, call, &body);
}

}  // namespace slipstream::kernels
