// Rebuilds a chain of interpreter frames in mid-call, and lets CPython finish them.
#pragma once

#include <Python.h>

#include <functional>
#include <span>
#include <vector>

#include "cpython/ref.h"

namespace slipstream::cpython {

struct FrameRequest;

// A frame whose instruction has taken its operands, and waits for a result.
struct WaitingFrame {
  Ref function;
  PyCodeObject* code = nullptr;  // what the function ran; it may have been given other code since
  std::vector<Ref> slots;        // the locals, then the stack; some are null
  int unit = 0;
  int next_unit = 0;
  bool wants_result = true;  // false for a store, which pushes nothing
  Ref substitute;            // if set, is pushed instead: the instance whose __init__ ran
};

// `frames` are outermost first, and are consumed. `innermost` runs with all of them on the thread's
// stack, and gives the last one's result or its error. Returns what the first frame returns.
PyObject* resume(std::span<WaitingFrame> frames, const std::function<PyObject*()>& innermost);

// Takes the frame evaluation hook out for a scope, whether it is the one that `resume` uses or
// another's.
class SuspendedFrameHook {
 public:
  SuspendedFrameHook();
  SuspendedFrameHook(const SuspendedFrameHook&) = delete;
  SuspendedFrameHook& operator=(const SuspendedFrameHook&) = delete;
  ~SuspendedFrameHook();

 private:
  _PyFrameEvalFunction hook_;
  FrameRequest* request_;
};

}  // namespace slipstream::cpython
