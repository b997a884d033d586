#include "cpython/observer.h"

#include <frameobject.h>

#include "cpython/internals.h"
#include "cpython/ref.h"

namespace slipstream::cpython {
namespace {

thread_local Observer* active = nullptr;

// The monitoring tool that we hold, as a bit set. The GIL guards it.
unsigned own_tools = 0;

void report(PyThreadState* thread, int unit) {
  _PyInterpreterFrame* frame = slipstream_current_frame(thread);
  PyCodeObject* code = slipstream_frame_code(frame);
  PyObject** slots = slipstream_frame_slots(frame);
  active->on_instruction({.code = code,
                          .unit = unit,
                          .locals = slots,
                          .stack = slots + code->co_nlocalsplus,
                          .in_collector = slipstream_collecting(thread) != 0});
}

}  // namespace

Observer* Observer::current() { return active; }

#if PY_VERSION_HEX >= 0x030C0000

namespace {

int observing_threads = 0;
int tool_id = 0;
// Registering a callback runs audit hooks, which are Python code and may let another thread in.
bool changing_tool = false;

PyObject* on_monitored_instruction(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  // Global events also fire on threads that are not recording.
  if (active != nullptr && count == 2) {
    report(PyThreadState_Get(), static_cast<int>(PyLong_AsLong(args[1]) / 2));
  }
  Py_RETURN_NONE;
}

template <class... Args>
bool monitoring(const char* function, const char* format, Args... args) {
  PyObject* module = PySys_GetObject("monitoring");
  if (module && Ref::steal(PyObject_CallMethod(module, function, format, args...))) return true;
  PyErr_Clear();
  return false;
}

constexpr int kLineEvents = 1 << 5;
constexpr int kInstructionEvents = 1 << 6;

void release_tool() {
  monitoring("set_events", "ii", tool_id, 0);
  monitoring("register_callback", "iiO", tool_id, kInstructionEvents, Py_None);
  monitoring("free_tool_id", "i", tool_id);
  own_tools = 0;
}

bool claim_tool() {
  static PyMethodDef definition{"on_instruction", _PyCFunction_CAST(on_monitored_instruction),
                                METH_FASTCALL, nullptr};
  static PyObject* const callback = PyCFunction_New(&definition, nullptr);
  const unsigned taken = slipstream_registered_tools(PyThreadState_Get());
  for (const int id : {4, 3, 5}) {  // the others are meant for debuggers, coverage and profilers
    if ((taken >> id & 1U) != 0 || !monitoring("use_tool_id", "is", id, "slipstream")) continue;
    tool_id = id;
    own_tools = 1U << id;
    // Without LINE, another tool that disables a line's event drops our instruction event there.
    if (monitoring("register_callback", "iiO", id, kInstructionEvents, callback) &&
        monitoring("set_events", "ii", id, kInstructionEvents | kLineEvents)) {
      return true;
    }
    release_tool();
  }
  return false;
}

bool traced_by_another(PyThreadState* thread) { return thread->c_tracefunc != nullptr; }

}  // namespace

bool Observer::start() {
  if (changing_tool) return false;
  if (observing_threads == 0) {
    changing_tool = true;
    const bool claimed = claim_tool();
    changing_tool = false;
    if (!claimed) return false;
  }
  ++observing_threads;
  active = this;
  return true;
}

void Observer::stop() {
  if (active != this) return;
  active = nullptr;
  const SavedError pending;
  if (--observing_threads != 0) return;
  changing_tool = true;
  release_tool();
  changing_tool = false;
}

#else

namespace {

void trace_opcodes(PyFrameObject* frame, bool on) {
  PyObject* flag = on ? Py_True : Py_False;
  if (PyObject_SetAttr(as_object(frame), SLIPSTREAM_NAME("f_trace_opcodes"), flag) < 0) {
    PyErr_Clear();
  }
}

}  // namespace

struct TraceFunction {
  static int call(PyObject* tracer, PyFrameObject* frame, int what, PyObject* argument) {
    if (active == nullptr) return 0;
    if (what == PyTrace_OPCODE) {
      PyThreadState* thread = PyThreadState_Get();
      report(thread, slipstream_frame_unit(slipstream_current_frame(thread)));
      return 0;
    }
    // A generator's frame outlives the recording, so the flag is cleared whenever a frame leaves.
    if (what == PyTrace_CALL || what == PyTrace_RETURN) trace_opcodes(frame, what == PyTrace_CALL);
    const Py_tracefunc outer = active->outer_trace_;
    return outer != nullptr ? outer(tracer, frame, what, argument) : 0;
  }
};

namespace {

bool traced_by_another(PyThreadState* thread) {
  return thread->c_tracefunc != nullptr && thread->c_tracefunc != TraceFunction::call;
}

}  // namespace

bool Observer::start() {
  outer_trace_ = PyThreadState_Get()->c_tracefunc;
  entry_frame_ = PyEval_GetFrame();
  slipstream_set_trace(PyThreadState_Get(), TraceFunction::call);
  active = this;
  return true;
}

void Observer::stop() {
  if (active != this) return;
  active = nullptr;
  const SavedError pending;
  Ref frame = Ref::borrow(as_object(PyEval_GetFrame()));
  while (frame && frame.get() != entry_frame_) {
    trace_opcodes(as<PyFrameObject>(frame.get()), false);
    frame = Ref::steal(as_object(PyFrame_GetBack(as<PyFrameObject>(frame.get()))));
  }
  PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc == TraceFunction::call) slipstream_set_trace(thread, outer_trace_);
}

#endif

bool tool_is_watching(PyThreadState* thread) {
  return traced_by_another(thread) || thread->c_profilefunc != nullptr ||
         (slipstream_global_tools(thread) & ~own_tools) != 0;
}

bool tool_is_registered(PyThreadState* thread) {
  return (slipstream_registered_tools(thread) & ~own_tools) != 0;
}

bool tool_is_watching(PyCodeObject* code) { return slipstream_local_tools(code) != 0; }

}  // namespace slipstream::cpython
