// The settings of PyTorch that change what an operator does, as this thread sees them.
// docs/settings.md accounts for each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace slipstream::bridge {

// One attribute or setting, as Python would show it.
struct Fact {
  const char* attribute;
  std::string value;
};

struct ThreadState {
  std::uint64_t included_keys = 0;
  std::uint64_t excluded_keys = 0;          // autocast is on wherever its key is not excluded
  std::uint64_t other_autocast_dtypes = 0;  // those of the other devices, packed
  std::uint32_t switches = 0;  // numbers one state of all that `at::Context` holds for the process
  std::uint32_t floating_point = 0;   // the processor's rounding, and whether it flushes denormals
  std::uint16_t default_backend = 0;  // torch.set_default_tensor_type
  std::int8_t default_dtype = 0;
  std::int8_t cpu_autocast_dtype = 0;
  bool grad_enabled = false;
  bool inference_mode = false;
  bool replays_views = false;
  bool enforces_grad_layout = false;
  bool warns_always = false;
  bool deterministic = false;
  bool autocast = false;
  bool has_default_device = false;  // its mode is the only one
  // Another mode, a transform, a tracer or a hook would see each operator, and may run Python for
  // it.
  bool hooked = false;
  bool only_saves_are_hooked = false;

  // These two need the GIL.
  static ThreadState current();
  // The settings that programs seldom change. Any two lists have the same attributes.
  [[nodiscard]] std::vector<Fact> rare_facts() const;

  // As a trace's programs see it.
  [[nodiscard]] ThreadState without_cpu_autocast() const;

  bool operator==(const ThreadState&) const = default;
};

}  // namespace slipstream::bridge
