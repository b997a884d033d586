#include "cpython/interceptor.h"

#include <utility>
#include <vector>

#include "cpython/errors.h"
#include "cpython/internals.h"
#include "cpython/observer.h"
#include "cpython/ref.h"

namespace slipstream::cpython {
namespace {

// Under the hook each call takes room on the C stack, which deep recursion would use up.
constexpr int kMaxDepth = 100;

thread_local Interceptor* current = nullptr;
thread_local PyObject* exempt_function = nullptr;
thread_local int depth = 0;

bool is_plain_function(const PyCodeObject* code) {
  constexpr int kSuspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
  return (code->co_flags & (CO_OPTIMIZED | kSuspends)) == CO_OPTIMIZED;
}

// Makes the call again, from the arguments that the interpreter has bound.
PyObject* call_anew(Interceptor& interceptor, _PyInterpreterFrame* frame) {
  const PyCodeObject* code = slipstream_frame_code(frame);
  const int named = code->co_argcount + code->co_kwonlyargcount;
  std::vector<PyObject*> args;
  std::vector<PyObject*> names;
  args.reserve(named);
  for (int slot = 0; slot < code->co_argcount; ++slot)
    args.push_back(slipstream_frame_get(frame, slot));
  int next = named;
  if ((code->co_flags & CO_VARARGS) != 0) {
    PyObject* rest = slipstream_frame_get(frame, next++);
    args.insert(args.end(), &PyTuple_GET_ITEM(rest, 0),
                &PyTuple_GET_ITEM(rest, PyTuple_GET_SIZE(rest)));
  }
  const Py_ssize_t positional = std::ssize(args);
  for (int slot = code->co_argcount; slot < named; ++slot) {
    names.push_back(PyTuple_GET_ITEM(code->co_localsplusnames, slot));
    args.push_back(slipstream_frame_get(frame, slot));
  }
  if ((code->co_flags & CO_VARKEYWORDS) != 0) {
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0;
         PyDict_Next(slipstream_frame_get(frame, next), &at, &name, &value) != 0;) {
      names.push_back(name);
      args.push_back(value);
    }
  }
  // Not a Ref: at shutdown, a daemon thread is unwound without the GIL.
  PyObject* keywords = names.empty() ? nullptr : PyTuple_New(std::ssize(names));
  if (keywords == nullptr && !names.empty()) return nullptr;
  for (std::size_t i = 0; i < names.size(); ++i) PyTuple_SET_ITEM(keywords, i, Py_NewRef(names[i]));
  PyObject* result =
      interceptor.call(slipstream_frame_function(frame), args.data(), positional, keywords);
  Py_XDECREF(keywords);
  return result;
}

// From Python 3.12 the hook must pop its frame, which only the interpreter can do. A frame that has
// not begun has no handler, and leaves no trace in a traceback.
void discard([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  const Unobserved hidden;
  const SavedError outcome;
  PyErr_SetNone(PyExc_GeneratorExit);
  _PyEval_EvalFrameDefault(thread, frame, 1);
#endif
}

}  // namespace

struct FrameHook {
  // Another's hook, such as torch.compile's, is left in place.
  static void install(PyInterpreterState* interpreter, bool wanted) {
    const _PyFrameEvalFunction present = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    if (present != (wanted ? _PyEval_EvalFrameDefault : evaluate)) return;
    _PyInterpreterState_SetEvalFrameFunc(interpreter, wanted ? evaluate : _PyEval_EvalFrameDefault);
  }

  static Interceptor* choose(PyInterpreterState* interpreter, Interceptor* interceptor) {
    Interceptor::threads += (interceptor != nullptr ? 1 : 0) - (current != nullptr ? 1 : 0);
    install(interpreter, Interceptor::threads != 0);
    exempt_function = nullptr;
    return std::exchange(current, interceptor);
  }

  static bool is_offered(PyThreadState* thread, _PyInterpreterFrame* frame) {
    if (current == nullptr || inside_tool(thread) || tool_is_watching(thread) ||
        slipstream_collecting(thread) != 0 || !is_plain_function(slipstream_frame_code(frame)) ||
        slipstream_frame_unit(frame) > 0 ||
        _PyInterpreterState_GetEvalFrameFunc(thread->interp) != evaluate) {
      return false;
    }
    PyObject* function = slipstream_frame_function(frame);
    return std::exchange(exempt_function, nullptr) != function &&
           current->wants(as<PyFunctionObject>(function));
  }

  static PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int thrown) {
    if (++depth > kMaxDepth || Interceptor::threads == 0) install(thread->interp, false);
    PyObject* result = nullptr;
    if (thrown == 0 && is_offered(thread, frame)) {
      Interceptor& interceptor = *current;
      const Interceptor::Scope nobody(nullptr);
      result = call_anew(interceptor, frame);
      discard(thread, frame);
    } else {
      result = _PyEval_EvalFrameDefault(thread, frame, thrown);
    }
    if (depth-- == kMaxDepth + 1) install(thread->interp, Interceptor::threads != 0);
    return result;
  }
};

Interceptor::Scope::Scope(Interceptor* interceptor, PyObject* exempt)
    : interpreter_(PyInterpreterState_Get()), outer_(FrameHook::choose(interpreter_, interceptor)) {
  exempt_function = exempt;
}

Interceptor::Scope::~Scope() { FrameHook::choose(interpreter_, outer_); }

bool Interceptor::is_in_use_here() { return current != nullptr; }

void Interceptor::after_fork() {
  threads = current != nullptr ? 1 : 0;
  stand_down();
}

void Interceptor::stand_down() { FrameHook::choose(PyInterpreterState_Get(), nullptr); }

}  // namespace slipstream::cpython
