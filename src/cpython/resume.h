// Rebuilds a chain of interpreter frames in mid-call, and lets CPython finish them.
#pragma once

#include <Python.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cpython/ref.h"

namespace slipstream::cpython {

struct FrameRequest;

// What a frame's instruction does with the next frame.
enum class Role : std::uint8_t {
  Calls,  // it takes what that returns, or what it yields
  Loops,  // it is the head of a `for` loop over that generator
  Sums,   // it adds all that the generator yields to `substitute`
};

// A frame whose instruction has taken its operands, and waits for a result.
struct WaitingFrame {
  Ref function;
  PyCodeObject* code = nullptr;  // what the function ran; it may have been given other code since
  std::vector<Ref> slots;        // the locals, then the stack; some are null
  int first_unit = 0;            // of its instruction
  int unit = 0;
  int next_unit = 0;
  bool wants_result = true;  // false for a store, which pushes nothing
  Ref substitute;            // if set, is pushed instead: the instance whose __init__ ran
  Role role = Role::Calls;
  Ref generator;  // if the frame is a generator's. That has the slots, and seems to have yielded
  bool handles_errors = true;
  // A tool that was watching before the call has not seen the frame start, and one that keeps a
  // stack must not see it return.
  bool is_hidden = true;
};

// What some code has written to a variable of a waiting frame, through `f_locals`.
struct Edit {
  std::size_t frame = 0;
  std::size_t slot = 0;
  Ref value;  // for a cell, its content

  void apply(std::span<WaitingFrame> frames) const;
};

// `frames` are outermost first, and are consumed. `innermost` runs with all of them on the thread's
// stack, and gives the last one's result or its error. Returns what the first frame returns.
PyObject* resume(std::span<WaitingFrame> frames, const std::function<PyObject*()>& innermost);

// Runs `body` with the frames on the thread's stack, and drops them without running any of their
// code. Returns what `body` does.
PyObject* call_within(std::span<WaitingFrame> frames, const std::function<PyObject*()>& body,
                      std::vector<Edit>& edits);

// A generator of `code`, as `function` made it. With no `slots` it has ended. Otherwise it takes
// them, and seems to have yielded just before `next_unit`, or if that is zero, has not begun.
Ref make_generator(PyObject* function, PyCodeObject* code, std::optional<std::span<Ref>> slots,
                   int next_unit);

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
