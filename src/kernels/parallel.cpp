#include "kernels/parallel.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#if defined(_OPENMP)
#include <omp.h>
#endif

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#warning "Without OpenMP, at::parallel_for is serial, and so is every kernel."
#endif

namespace slipstream::kernels {

#if defined(_OPENMP)
namespace {

// The child of a fork has none of OpenMP's threads, and would wait for them for ever. Eager may
// never notice, since a fused loop is worth sharing out where none of its operators is. So the
// thread that forks first dismisses its team, and each process starts another when it needs one.
void before_fork() { omp_pause_resource_all(omp_pause_soft); }

[[maybe_unused]] const int watching_forks = pthread_atfork(before_fork, nullptr, nullptr);

}  // namespace
#endif

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction body, const void* context) {
  at::parallel_for(0, count, grain,
                   [=](std::int64_t begin, std::int64_t end) { body(context, begin, end); });
}

}  // namespace slipstream::kernels
