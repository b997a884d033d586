// PyTorch's inter-op thread pool, made safe across `fork` and `exit`.
#pragma once

#include <cstddef>
#include <functional>

namespace slipstream::runtime::pool {

// The process does not exit while one of these lives, so a holder stops once `is_closing`.
class Lease {
 public:
  Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();
};

bool is_closing();

std::size_t size();

// Needs a Lease. The work may start late or never, so it must be work that the caller can do too.
void offer(std::function<void()> work);

}  // namespace slipstream::runtime::pool
