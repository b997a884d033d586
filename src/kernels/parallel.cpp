#include "kernels/parallel.h"

#include <ATen/Parallel.h>

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#warning "Without OpenMP, at::parallel_for is serial, and so is every kernel."
#endif

namespace slipstream::kernels {

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction body, const void* context) {
  at::parallel_for(0, count, grain,
                   [=](std::int64_t begin, std::int64_t end) { body(context, begin, end); });
}

}  // namespace slipstream::kernels
