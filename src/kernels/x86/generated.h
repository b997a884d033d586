// Machine code for a loop, in executable memory.
#pragma once

#include <memory>

#include "kernels/x86/generate.h"

namespace slipstream::kernels::x86 {

// Loops with the same instructions share their code, whatever their sizes, and it is freed with the
// last of them.
class Generated {
 public:
  Generated() = default;
  // It is empty if the system refuses executable memory.
  Generated(const Code& code, Streams streams);

  explicit operator bool() const { return pages_ != nullptr; }

  void operator()(Rows& rows) const { reinterpret_cast<Function>(pages_.get())(rows); }

 private:
  std::shared_ptr<void> pages_;
};

}  // namespace slipstream::kernels::x86
