// Runs Python's signal handlers in the middle of a long replay.
#pragma once

#include <Python.h>

#include <chrono>
#include <optional>

#include "cpython/interruptions.h"
#include "trace/recording.h"

namespace slipstream::replay {

class Handlers {
 public:
  // Not zero while one may be waiting.
  static const volatile int* flag() {
    return cpython::DelayedError::is_waiting() ? &kAlways : signal_flag;
  }

  // The replay has begun some long work. These two need no GIL.
  void note_start() {
    if (!since_) since_ = Clock::now();
  }
  // While the flag is set: whether to run them now. A short replay leaves them until its end.
  bool are_due();

  // False if one raised, with the error set, or if one changed anything that the epoch reads.
  bool run(const trace::Epoch& epoch, const guards::Call& call, PyObject* const* held);

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kAlways = 1;
  static inline const volatile int* const signal_flag = slipstream_signal_flag();

  std::optional<Clock::time_point> since_;
};

}  // namespace slipstream::replay
