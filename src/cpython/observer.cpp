#include "cpython/observer.h"

#include <frameobject.h>

#include "cpython/internals.h"
#include "cpython/ref.h"

namespace slipstream::cpython {
namespace {

thread_local Observer* active = nullptr;

// The monitoring tool that we hold, as a bit set. The GIL guards it.
unsigned own_tools = 0;

}  // namespace

// The interpreter's callbacks.
struct Events {
  static void report(int unit) {
    FrameId frame = slipstream_current_frame(active->thread_);
    const Event event{.code = slipstream_frame_code(frame), .unit = unit, .frame = frame};
    if (active->ignored_frame_ != nullptr) {
      const bool replaces_it = frame == active->ignored_frame_ && event.starts_frame();
      if (!replaces_it && active->is_looking_away()) return;
      active->ignored_frame_ = nullptr;
    }
    active->on_instruction(event);
  }

  // Only before Python 3.12.
  static int trace(PyObject* tracer, PyFrameObject* frame, int what, PyObject* argument);
  static void leave(PyFrameObject* frame);
};

Observer* Observer::current() { return active; }

bool Observer::is_looking_away() const {
  if (ignored_frame_ == nullptr) return false;
  FrameId frame = slipstream_current_frame(thread_);
  while (frame != nullptr && frame != ignored_frame_) frame = slipstream_frame_caller(frame);
  return frame != nullptr && as_object(slipstream_frame_code(frame)) == ignored_code_.get();
}

#if PY_VERSION_HEX >= 0x030C0000

namespace {

int observing_threads = 0;
int tool_id = 0;
// Registering a callback runs audit hooks, which are Python code and may let another thread in.
bool changing_tool = false;

PyObject* on_monitored_instruction(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  // Global events also fire on threads that are not recording.
  if (active != nullptr && count == 2) Events::report(static_cast<int>(PyLong_AsLong(args[1]) / 2));
  Py_RETURN_NONE;
}

// A line's event comes before that of its first instruction, even if that would be lost.
PyObject* on_monitored_line(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  if (count == 2 && PyCode_Check(args[0])) {
    slipstream_restore_instruction_tools(as<PyCodeObject>(args[0]));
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
  monitoring("register_callback", "iiO", tool_id, kLineEvents, Py_None);
  monitoring("free_tool_id", "i", tool_id);
  own_tools = 0;
}

bool claim_tool() {
  static PyMethodDef definitions[] = {
      {"on_instruction", _PyCFunction_CAST(on_monitored_instruction), METH_FASTCALL, nullptr},
      {"on_line", _PyCFunction_CAST(on_monitored_line), METH_FASTCALL, nullptr}};
  static PyObject* const on_instruction = PyCFunction_New(&definitions[0], nullptr);
  static PyObject* const on_line = PyCFunction_New(&definitions[1], nullptr);
  const unsigned taken = slipstream_registered_tools(PyThreadState_Get());
  for (const int id : {4, 3, 5}) {  // the others are meant for debuggers, coverage and profilers
    if ((taken >> id & 1U) != 0 || !monitoring("use_tool_id", "is", id, "slipstream")) continue;
    tool_id = id;
    own_tools = 1U << id;
    // Were we not subscribed to LINE, a tool that disables a line would drop our instruction too.
    if (monitoring("register_callback", "iiO", id, kInstructionEvents, on_instruction) &&
        monitoring("register_callback", "iiO", id, kLineEvents, on_line) &&
        monitoring("set_events", "ii", id, kInstructionEvents | kLineEvents)) {
      slipstream_restore_running_instruction_tools(PyThreadState_Get());
      return true;
    }
    release_tool();
  }
  return false;
}

bool traced_by_another(PyThreadState* thread) { return thread->c_tracefunc != nullptr; }

}  // namespace

bool Observer::sees_current_frame() {
  return active != nullptr && !inside_tool(active->thread_) && !active->is_looking_away();
}

bool Observer::start() {
  if (changing_tool) return false;
  thread_ = PyThreadState_Get();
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

void Observer::look_away(const Event& event) {
  ignored_frame_ = event.frame;
  ignored_code_ = Ref::borrow(as_object(event.code));
}

#else

namespace {

// A frame's flag has this value while no tool but the observer wants its opcodes.
constexpr char kOwnOpcodes = 2;

void trace_opcodes(PyFrameObject* frame, bool on) {
  char& flag = *slipstream_opcode_flag(frame);
  if (flag == 0 || flag == kOwnOpcodes) flag = on ? kOwnOpcodes : 0;
}

// For the current frame and its callers, down to `end`.
void trace_opcodes_above(PyFrameObject* end, bool on) {
  const SavedError pending;
  const PausedCollector no_finalisers;
  Ref frame = Ref::borrow(as_object(PyEval_GetFrame()));
  while (frame && frame.get() != as_object(end)) {
    trace_opcodes(as<PyFrameObject>(frame.get()), on);
    frame = Ref::steal(as_object(PyFrame_GetBack(as<PyFrameObject>(frame.get()))));
  }
}

bool traced_by_another(PyThreadState* thread) {
  return thread->c_tracefunc != nullptr && thread->c_tracefunc != Events::trace;
}

}  // namespace

int Events::trace(PyObject* tracer, PyFrameObject* frame, int what, PyObject* argument) {
  Observer* const observer = active;
  if (observer == nullptr) return 0;
  PyThreadState* thread = observer->thread_;
  const bool only_ours = what == PyTrace_OPCODE && *slipstream_opcode_flag(frame) == kOwnOpcodes;
  int status = 0;
  if (observer->outer_trace_ != nullptr && !only_ours) {
    status = observer->outer_trace_(tracer, frame, what, argument);
    if (thread->c_tracefunc != trace) {  // the tool has left, or has been replaced
      observer->outer_trace_ = thread->c_tracefunc;
      slipstream_set_trace(thread, trace);
    }
  }
  if (what == PyTrace_RETURN) {
    leave(frame);
  } else if (status == 0 && observer->ignored_frame_ == nullptr) {
    trace_opcodes(frame, true);
    if (what == PyTrace_OPCODE) report(slipstream_frame_unit(slipstream_frame_of(frame)));
  }
  return status;
}

void Events::leave(PyFrameObject* frame) {
  if (slipstream_frame_of(frame) == active->ignored_frame_) {
    active->ignored_frame_ = nullptr;
    trace_opcodes_above(active->entry_frame_, true);
  }
  trace_opcodes(frame, false);  // a generator's frame may outlive the recording
}

bool Observer::sees_current_frame() {
  return active != nullptr && active->thread_->c_tracefunc == Events::trace &&
         !inside_tool(active->thread_) && !active->is_looking_away();
}

bool Observer::start() {
  thread_ = PyThreadState_Get();
  outer_trace_ = thread_->c_tracefunc;
  entry_frame_ = PyEval_GetFrame();
  slipstream_set_trace(thread_, Events::trace);
  active = this;
  return true;
}

void Observer::stop() {
  if (active != this) return;
  active = nullptr;
  trace_opcodes_above(entry_frame_, false);
  if (thread_->c_tracefunc == Events::trace) slipstream_set_trace(thread_, outer_trace_);
}

void Observer::look_away(const Event& event) {
  ignored_frame_ = event.frame;
  ignored_code_ = Ref::borrow(as_object(event.code));
  // A debugger that this frame starts would be sent opcodes that it did not ask for.
  trace_opcodes_above(entry_frame_, false);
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
