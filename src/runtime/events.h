// Events for `torch.profiler`, and for anything else that observes PyTorch's RecordFunctions.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "ir/outline.h"

namespace slipstream::runtime {

struct Label;

// Whether anything observes this thread's operators. A call asks once, and passes the answer on.
bool is_profiling();

// Lasts until it is destroyed or assigned to, which may happen on another thread.
class Event {
 public:
  Event() = default;
  explicit Event(std::string_view name);
  explicit Event(const ir::Span& span);
  explicit Event(const Label& kernel);

 private:
  struct Open;
  struct Close {
    void operator()(Open* open) const;
  };

  std::unique_ptr<Open, Close> open_;
};

// The events of one profiled call, one for each span of its outline. They outlast a barrier.
using Events = std::span<Event>;

}  // namespace slipstream::runtime
