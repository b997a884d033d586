// Autocast for the CPU. Its casts are nodes, so a program runs with it off.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "ops/operator.h"

namespace slipstream::runtime {

// `to.dtype`, through the casts of weights that PyTorch keeps until the outermost autocast block
// ends. A block that is older than the call shares those with the code around it.
ops::Operator cached_cast_operator();

// Gives the thread that state for a scope.
class AutocastScope {
 public:
  explicit AutocastScope(ops::Autocast autocast);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  bool was_on_;
  bool cached_;
  c10::ScalarType dtype_;
};

// Switches it off for a scope.
struct WithoutAutocast : c10::impl::ExcludeDispatchKeyGuard {
  WithoutAutocast() : ExcludeDispatchKeyGuard(c10::DispatchKey::AutocastCPU) {}
};

// As the thread has it.
ops::Autocast current_autocast();

}  // namespace slipstream::runtime
