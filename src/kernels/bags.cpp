// Shares the bags of an embedding among threads.
#include <atomic>

#include "kernels/parallel.h"
#include "kernels/routine.h"

namespace slipstream::kernels {

bool run(Isa isa, const Bags& shape, std::byte* const* operands) {
  constexpr std::int64_t kElementsForAThread = 1 << 16;
  const std::int64_t per_bag = shape.width * (1 + shape.indices / shape.bags);
  std::atomic<bool> in_range = true;
  parallel_for(shape.bags, 1 + kElementsForAThread / per_bag,
               [&](std::int64_t begin, std::int64_t end) {
                 if (!SLIPSTREAM_FOR_ISA(isa, fill_bags)(shape, operands, begin, end))
                   in_range.store(false, std::memory_order_relaxed);
               });
  return in_range.load(std::memory_order_relaxed);
}

}  // namespace slipstream::kernels
