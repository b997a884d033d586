#include "cpython/interruptions.h"

#include <frameobject.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "cpython/errors.h"
#include "cpython/internals.h"
#include "cpython/ref.h"

namespace slipstream::cpython {
namespace {

// With `*args` spread out. Some are null, if the function has since deleted them.
std::vector<PyObject*> positional_arguments(FrameId frame) {
  const PyCodeObject* code = slipstream_frame_code(frame);
  const auto argument = [&](int slot) {
    PyObject* object = slipstream_frame_get(frame, slot);
    return object != nullptr && PyCell_Check(object) ? PyCell_GET(object) : object;
  };
  std::vector<PyObject*> arguments(code->co_argcount);
  for (int slot = 0; slot < code->co_argcount; ++slot) arguments[slot] = argument(slot);
  const bool has_rest = (code->co_flags & CO_VARARGS) != 0;
  PyObject* rest = has_rest ? argument(code->co_argcount + code->co_kwonlyargcount) : nullptr;
  if (rest != nullptr && PyTuple_Check(rest)) {
    PyObject** items = PySequence_Fast_ITEMS(rest);
    arguments.insert(arguments.end(), items, items + PyTuple_GET_SIZE(rest));
  }
  return arguments;
}

// However a handler is wrapped or bound, its last arguments are a signal's number and a frame.
bool handles_signal(FrameId frame) {
  const std::vector<PyObject*> arguments = positional_arguments(frame);
  return std::ranges::adjacent_find(arguments, [](PyObject* first, PyObject* second) {
           return first && second && PyLong_CheckExact(first) && PyFrame_Check(second);
         }) != arguments.end();
}

bool is_finalised_by(PyObject* object, PyCodeObject* code) {
  if (PyWeakref_Check(object)) return as<PyWeakReference>(object)->wr_object == Py_None;
  if (std::string_view(Py_TYPE(object)->tp_name) == "UnraisableHookArgs") return true;
  PyObject* method = _PyType_Lookup(Py_TYPE(object), SLIPSTREAM_NAME("__del__"));
  return method && PyFunction_Check(method) && PyFunction_GET_CODE(method) == as_object(code);
}

int raise_postponed(void* postponed) {
  restore_error(Ref::steal(static_cast<PyObject*>(postponed)));
  return -1;
}

}  // namespace

bool starts_signal_handler(const Event& event) {
  return event.starts_frame() && handles_signal(event.frame);
}

bool starts_finaliser(const Event& event) {
  return event.starts_frame() &&
         std::ranges::any_of(positional_arguments(event.frame), [&](PyObject* argument) {
           return argument != nullptr && is_finalised_by(argument, event.code);
         });
}

bool words_an_error(const Event& event) {
  return PY_VERSION_HEX >= 0x030D0000 && event.starts_frame() &&
         PyUnicode_CompareWithASCIIString(event.code->co_qualname, "ModuleSpec.has_location") == 0;
}

bool is_collecting() { return slipstream_collecting(PyThreadState_Get()) != 0; }

bool postpone_signal_error() {
  Ref error = take_error();
  if (!error) return false;
  const Ref traceback = Ref::steal(PyException_GetTraceback(error.get()));
  // The default handler of SIGINT is a C function, and leaves no traceback.
  const bool from_handler =
      traceback
          ? handles_signal(slipstream_frame_of(as<PyTracebackObject>(traceback.get())->tb_frame))
          : PyExceptionInstance_Class(error.get()) == PyExc_KeyboardInterrupt;
  if (from_handler && Py_AddPendingCall(raise_postponed, error.get()) == 0) {
    static_cast<void>(error.release());
    return true;
  }
  restore_error(std::move(error));
  return false;
}

struct DelayedError::State {
  std::optional<SavedError> error{std::in_place};
  std::chrono::steady_clock::time_point due;
};

DelayedError::DelayedError(std::chrono::milliseconds delay) : state_(std::make_shared<State>()) {
  state_->due = std::chrono::steady_clock::now() + delay;
  ++waiting;
  attempt(new std::shared_ptr(state_));
}

DelayedError::~DelayedError() { state_->due = {}; }

// Until it is due, each pending call leaves another.
int DelayedError::attempt(void* shared) {
  auto* state = static_cast<std::shared_ptr<State>*>(shared);
  if (std::chrono::steady_clock::now() < (*state)->due && Py_AddPendingCall(attempt, shared) == 0)
    return 0;
  (*state)->error.reset();
  delete state;
  --waiting;
  return -1;
}

}  // namespace slipstream::cpython
