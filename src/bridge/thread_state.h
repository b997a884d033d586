// The settings of PyTorch that change what an operator does, as this thread sees them.
#pragma once

#include <cstdint>

namespace slipstream::bridge {

struct ThreadState {
  std::uint64_t included_keys = 0;
  std::uint64_t excluded_keys = 0;  // autocast is on wherever its key is not excluded
  std::int8_t default_dtype = 0;
  std::int8_t cpu_autocast_dtype = 0;
  std::int8_t cuda_autocast_dtype = 0;
  bool grad_enabled = false;
  bool inference_mode = false;
  bool autocast = false;
  // A mode, a transform, a tracer or a hook would see each operator, and may run Python for it.
  bool hooked = false;

  static ThreadState current();
  bool operator==(const ThreadState&) const = default;
};

}  // namespace slipstream::bridge
