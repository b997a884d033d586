// Watches one thread execute, one instruction at a time, and tells whether anyone else watches.
#pragma once

#include <Python.h>

namespace slipstream::cpython {

// An instruction that is about to run. All of it is borrowed, until the listener returns.
struct Event {
  PyCodeObject* code = nullptr;
  int unit = 0;
  PyObject* const* locals = nullptr;
  PyObject* const* stack = nullptr;  // bottom first; the interpreter does not say how deep it is
  bool in_collector = false;         // it may belong to a finaliser that the cycle collector runs
};

class Observer {
 public:
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // The observer of this thread, if it has one.
  static Observer* current();

  // Python code that this runs is not reported. It must leave no error set.
  virtual void on_instruction(const Event& event) = 0;

 protected:
  Observer() = default;
  ~Observer() = default;

  // False if the interpreter has no room for another tool just now.
  bool start();
  // May be called from on_instruction, and more than once.
  void stop();

 private:
  friend struct TraceFunction;

  Py_tracefunc outer_trace_ = nullptr;  // before Python 3.12: the trace function that we displace
  void* entry_frame_ = nullptr;
};

// Whether a trace function, a profile function or a monitoring tool other than ours is active.
bool tool_is_watching(PyThreadState* thread);

// Whether some other tool may watch single code objects, and whether one watches this one.
bool tool_is_registered(PyThreadState* thread);
bool tool_is_watching(PyCodeObject* code);

// Whether the thread is inside a tool's callback, where nothing can be observed.
inline bool inside_tool(PyThreadState* thread) { return thread->tracing != 0; }

}  // namespace slipstream::cpython
