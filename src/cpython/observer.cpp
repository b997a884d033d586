#include "cpython/observer.h"

#include <frameobject.h>

#include <algorithm>
#include <utility>

#include "cpython/errors.h"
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
  // False, with an error set, if the frame is to be unwound.
  static bool report(int unit) {
    FrameId frame = slipstream_current_frame(active->thread_);
    const Event event{.code = slipstream_frame_code(frame), .unit = unit, .frame = frame};
    if (active->ignored_frame_ != nullptr) {
      const bool replaces_it = frame == active->ignored_frame_ && event.starts_frame();
      if (!replaces_it && active->is_looking_away()) return true;
      active->ignored_frame_ = nullptr;
    }
    Observer* const observer = active;
    observer->on_instruction(event);
    if (observer->unwound_code_ == nullptr) return true;
    PyErr_SetNone(PyExc_GeneratorExit);
    return false;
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

bool Observer::counts_current_frame() const {
  return !is_looking_away() ||
         (ignored_counts_ && slipstream_current_frame(thread_) == ignored_frame_);
}

// The interpreter looks a handler up in the code's table only when it has an error.
void Observer::unwind(const Event& event) {
  stop();
  no_finalisers_.emplace();
  unwound_code_ = event.code;
  handlers_ = Ref::steal(
      std::exchange(event.code->co_exceptiontable, PyBytes_FromStringAndSize(nullptr, 0)));
}

void Observer::end_unwinding() {
  if (unwound_code_ == nullptr) return;
  Py_SETREF(unwound_code_->co_exceptiontable, handlers_.release());
  unwound_code_ = nullptr;
  no_finalisers_.reset();
  PyErr_Clear();
}

#if PY_VERSION_HEX >= 0x030C0000

namespace {

int observing_threads = 0;
int tool_id = 0;
// Registering a callback runs audit hooks, which are Python code and may let another thread in.
bool changing_tool = false;

// Those whose instructions we asked for. Never destroyed, since that needs the interpreter.
std::vector<Ref>& subscribed_codes() {
  static auto* const codes = new std::vector<Ref>;
  return *codes;
}

template <class... Args>
bool monitoring(const char* function, const char* format, Args... args) {
  PyObject* module = PySys_GetObject("monitoring");
  if (module && Ref::steal(PyObject_CallMethod(module, function, format, args...))) return true;
  PyErr_Clear();
  return false;
}

constexpr int kInstructionEvents = 1 << 6;
constexpr int kLineEvents = 1 << 5;
// PY_START, PY_RESUME and PY_THROW.
constexpr int kEntryEvents[] = {1 << 0, 1 << 1, 1 << (PY_VERSION_HEX >= 0x030E0000 ? 14 : 13)};

// Events also fire on threads that are not recording.
PyObject* on_monitored_instruction(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  if (active == nullptr || count != 2) Py_RETURN_NONE;
  return Events::report(static_cast<int>(PyLong_AsLong(args[1]) / 2)) ? Py_NewRef(Py_None)
                                                                      : nullptr;
}

// Instructions are asked for one code object at a time. Asking for those of all code would
// instrument each before we could note which events the other tools had disabled in it.
void subscribe(PyCodeObject* code) {
  if ((slipstream_local_tools(code) & own_tools) != 0) return;
  if (active == nullptr) {
    slipstream_tabulate_watched_tools(code);
  } else if (slipstream_tabulate_tools(code) != 0) {
    subscribed_codes().push_back(Ref::borrow(as_object(code)));
    // Were we not subscribed to LINE, a tool that disables a line would drop our instruction too.
    monitoring("set_local_events", "iOi", tool_id, code, kInstructionEvents | kLineEvents);
  }
}

PyObject* on_monitored_entry(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  if (count >= 2 && PyCode_Check(args[0])) subscribe(as<PyCodeObject>(args[0]));
  Py_RETURN_NONE;
}

bool register_callbacks(PyObject* on_instruction, PyObject* on_entry) {
  bool done = monitoring("register_callback", "iiO", tool_id, kInstructionEvents, on_instruction) &&
              monitoring("register_callback", "iiO", tool_id, kLineEvents, Py_None);
  for (const int event : kEntryEvents) {
    done &= monitoring("register_callback", "iiO", tool_id, event, on_entry);
  }
  return done;
}

bool ask_for_entries() {
  if (!monitoring("set_events", "ii", tool_id, kEntryEvents[0] | kEntryEvents[1] | kEntryEvents[2]))
    return false;
  slipstream_tabulate_running_tools(PyThreadState_Get());
  return true;
}

// It runs no audit hook.
void silence_tool() {
  monitoring("set_events", "ii", tool_id, 0);
  for (const Ref& code : std::exchange(subscribed_codes(), {})) {
    monitoring("set_local_events", "iOi", tool_id, code.get(), 0);
  }
}

void release_tool() {
  silence_tool();
  register_callbacks(Py_None, Py_None);
  monitoring("free_tool_id", "i", tool_id);
  own_tools = 0;
}

bool claim_tool() {
  static PyMethodDef definitions[] = {
      {"on_instruction", _PyCFunction_CAST(on_monitored_instruction), METH_FASTCALL, nullptr},
      {"on_entry", _PyCFunction_CAST(on_monitored_entry), METH_FASTCALL, nullptr}};
  static PyObject* const on_instruction = PyCFunction_New(&definitions[0], nullptr);
  static PyObject* const on_entry = PyCFunction_New(&definitions[1], nullptr);
  const unsigned taken = slipstream_registered_tools(PyThreadState_Get());
  for (const int id : {4, 3, 5}) {  // the others are meant for debuggers, coverage and profilers
    if ((taken >> id & 1U) != 0 || !monitoring("use_tool_id", "is", id, "slipstream")) continue;
    tool_id = id;
    own_tools = 1U << id;
    if (register_callbacks(on_instruction, on_entry) && ask_for_entries()) return true;
    release_tool();
  }
  return false;
}

bool traced_by_another(PyThreadState* thread) { return thread->c_tracefunc != nullptr; }

}  // namespace

bool Observer::sees_current_frame() {
  return active != nullptr && !inside_tool(active->thread_) && active->counts_current_frame();
}

void Observer::watch_current_frame() {
  if (active != nullptr)
    subscribe(slipstream_frame_code(slipstream_current_frame(active->thread_)));
}

bool Observer::start() {
  if (changing_tool) return false;
  thread_ = PyThreadState_Get();
  if (observing_threads == 0) {
    changing_tool = true;
    const bool claimed = own_tools != 0 ? ask_for_entries() : claim_tool();
    changing_tool = false;
    if (!claimed) return false;
  }
  ++observing_threads;
  active = this;
  return true;
}

void Observer::stop() {
  const bool was_active = active == this;
  if (was_active) {
    active = nullptr;
    --observing_threads;
  }
  if (observing_threads != 0 || own_tools == 0 || changing_tool) return;
  const SavedError pending;
  // Between two instructions of `count += 1`, an audit hook would let in a thread that eager does
  // not. So the id is kept until the next `stop`, at the end of the call.
  if (inside_tool(PyThreadState_Get())) return was_active ? silence_tool() : void();
  changing_tool = true;
  release_tool();
  changing_tool = false;
}

void Observer::after_fork() {
  if (active != nullptr) active->on_fork();
  observing_threads = 0;  // the others are gone
  if (own_tools != 0) release_tool();
  changing_tool = false;
}

void Observer::look_away(const Event& event, bool counts_as_seen) {
  ignored_counts_ = counts_as_seen;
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
    if (what == PyTrace_OPCODE && !report(slipstream_frame_unit(slipstream_frame_of(frame))))
      return -1;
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
         !inside_tool(active->thread_) && active->counts_current_frame();
}

void Observer::watch_current_frame() {
  if (active != nullptr) trace_opcodes_above(active->entry_frame_, true);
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

void Observer::after_fork() {
  if (active != nullptr) active->on_fork();
}

void Observer::look_away(const Event& event, bool counts_as_seen) {
  ignored_counts_ = counts_as_seen;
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

bool tool_is_watching(PyCodeObject* code) {
  return (slipstream_local_tools(code) & ~own_tools) != 0;
}

std::string tool_callbacks(PyThreadState* thread, std::span<PyCodeObject* const> codes) {
  std::vector<Ref> callbacks;
  const auto add = [&](PyObject* callback) {
    if (callback == nullptr || std::ranges::count(callbacks, callback, &Ref::get) != 0) return;
    callbacks.push_back(Ref::borrow(callback));
  };
  const auto add_monitors = [&](PyCodeObject* code) {
    int position = 0;
    while (PyObject* next = slipstream_next_callback(thread, code, own_tools, &position)) add(next);
  };
  add(thread->c_traceobj);
  add(thread->c_profileobj);
  add_monitors(nullptr);
  for (PyCodeObject* code : codes) {
    if (tool_is_watching(code)) add_monitors(code);
  }
  std::string names;
  for (const Ref& callback : callbacks) {
    PyObject* function = callback.get();
    if (PyMethod_Check(function)) function = PyMethod_GET_FUNCTION(function);
    if (!names.empty()) names += ", ";
    names += PyFunction_Check(function) ? text(as<PyFunctionObject>(function)->func_qualname)
                                        : Py_TYPE(function)->tp_name;
  }
  return names;
}

}  // namespace slipstream::cpython
