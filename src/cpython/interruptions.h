// Recognises the Python code that the interpreter runs of its own accord, in the middle of a call.
#pragma once

#include <chrono>
#include <memory>

#include "cpython/observer.h"

namespace slipstream::cpython {

// Whether the event is the first of a signal handler.
bool starts_signal_handler(const Event& event);

// Whether the event is the first of a `__del__`, of a weak reference's callback, or of the hook
// that reports their exceptions. A program that calls one of these itself looks the same.
bool starts_finaliser(const Event& event);

// Whether it is the first of the Python code that the interpreter runs, from Python 3.13, to word
// the error for an attribute that a module lacks.
bool words_an_error(const Event& event);

// Whether the cycle collector is running, on any thread.
bool is_collecting();

// Some C functions run signal handlers. If the pending error came from one, this takes it, and has
// the interpreter raise it in the program at its next opportunity.
bool postpone_signal_error();

// Takes the pending error, and has the interpreter raise it in whatever code it is running once the
// delay has passed, or else soon after this scope. For the main thread.
class DelayedError {
 public:
  explicit DelayedError(std::chrono::milliseconds delay);
  DelayedError(const DelayedError&) = delete;
  DelayedError& operator=(const DelayedError&) = delete;
  ~DelayedError();

  // Whether one is yet to be raised.
  static bool is_waiting() { return waiting != 0; }

 private:
  struct State;
  static int attempt(void* shared);

  static inline int waiting = 0;  // the GIL guards it
  std::shared_ptr<State> state_;
};

}  // namespace slipstream::cpython
