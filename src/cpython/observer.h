// Watches one thread execute, one instruction at a time, and tells whether anyone else watches.
#pragma once

#include <Python.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cpython/internals.h"
#include "cpython/ref.h"

namespace slipstream::cpython {

// Tells a frame from all others that are alive. A new frame may take the place of a finished one.
using FrameId = _PyInterpreterFrame*;

// An instruction that is about to run. All of it is borrowed, until the listener returns.
struct Event {
  PyCodeObject* code = nullptr;
  int unit = 0;
  FrameId frame = nullptr;

  [[nodiscard]] PyObject* local(int index) const { return slipstream_frame_get(frame, index); }
  // Bottom first. The interpreter does not say how deep the stack is.
  [[nodiscard]] PyObject* stack(std::size_t index) const {
    return local(code->co_nlocalsplus + static_cast<int>(index));
  }
  // Whether it is the first instruction of a function that is reported.
  [[nodiscard]] bool starts_frame() const { return unit == code->_co_firsttraceable + 1; }
};

class Observer {
 public:
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // The observer of this thread, if it has one.
  static Observer* current();
  // Whether it is told of the Python code that this thread is in. It needs no GIL.
  static bool sees_current_frame();

  // For a frame that was rebuilt in mid-call, and so is never seen to start.
  static void watch_current_frame();

  // Ends all observing. For the child of a fork, which may never return from the observed call.
  static void after_fork();

  // Python code that this runs is not reported. It must leave no error set.
  virtual void on_instruction(const Event& event) = 0;
  // In the child, if this observer's thread has forked. It must call `stop`.
  virtual void on_fork() = 0;

 protected:
  Observer() = default;
  ~Observer() = default;

  // False if the interpreter has no room for another tool just now.
  bool start();
  // May be called from on_instruction, and more than once.
  void stop();
  // From on_instruction: reports no more of the event's frame, nor anything that it calls.
  // With `counts_as_seen`, `sees_current_frame` still holds while that very frame runs.
  void look_away(const Event& event, bool counts_as_seen = false);
  // From on_instruction: stops, and makes the event's frame end at once, with an error that none of
  // its handlers sees. No Python code may run until whoever began it calls `end_unwinding`, so the
  // caller must hold all that the frame does.
  void unwind(const Event& event);
  void end_unwinding();

 private:
  friend struct Events;

  [[nodiscard]] bool is_looking_away() const;
  [[nodiscard]] bool counts_current_frame() const;

  PyThreadState* thread_ = nullptr;
  FrameId ignored_frame_ = nullptr;
  Ref ignored_code_;
  bool ignored_counts_ = false;
  Py_tracefunc outer_trace_ = nullptr;  // before Python 3.12: the trace function that we displace
  PyFrameObject* entry_frame_ = nullptr;
  PyCodeObject* unwound_code_ = nullptr;
  Ref handlers_;  // its table of them
  std::optional<PausedCollector> no_finalisers_;
};

// Whether a trace function, a profile function or a monitoring tool other than ours is active.
bool tool_is_watching(PyThreadState* thread);

// Whether some other tool may watch single code objects, and whether one watches this one.
bool tool_is_registered(PyThreadState* thread);
bool tool_is_watching(PyCodeObject* code);

// Names the callbacks of the other tools that watch the whole thread, or one of these code objects.
std::string tool_callbacks(PyThreadState* thread, std::span<PyCodeObject* const> codes);

// Whether the thread is inside a tool's callback, where nothing can be observed.
inline bool inside_tool(PyThreadState* thread) { return thread->tracing != 0; }

// Hides the Python code of a scope from the observer and from every tool, as if it were a callback.
class Unobserved {
 public:
  Unobserved() : thread_(PyThreadState_Get()) { PyThreadState_EnterTracing(thread_); }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() { PyThreadState_LeaveTracing(thread_); }

 private:
  PyThreadState* thread_;
};

}  // namespace slipstream::cpython
