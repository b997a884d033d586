// Only the interpreter can make a frame that it will later pop. So each function is called with
// placeholder arguments, and the frame evaluation hook (PEP 523) overwrites the new frame before
// its first instruction. The hook is installed from that call until the frame arrives.
#include "cpython/resume.h"

#include <optional>
#include <utility>

#include "cpython/internals.h"
#include "cpython/observer.h"

namespace slipstream::cpython {

struct FrameRequest {
  std::span<WaitingFrame> frames;
  const std::function<PyObject*()>& innermost;
  _PyFrameEvalFunction outer_hook;
  std::optional<PausedCollector> no_finalisers;
};

namespace {

// No Python code runs and the GIL is held between the call and the hook, so one is enough.
FrameRequest* pending = nullptr;

void withdraw(PyThreadState* thread) {
  _PyInterpreterState_SetEvalFrameFunc(thread->interp, pending->outer_hook);
  pending->no_finalisers.reset();
  pending = nullptr;
}

PyObject* take_over(PyThreadState* thread, _PyInterpreterFrame* frame, int /*thrown*/) {
  const FrameRequest& request = *pending;
  withdraw(thread);
  WaitingFrame& waiting = request.frames.front();
  const int locals = waiting.code->co_nlocalsplus;
  slipstream_frame_clear_locals(frame);
  int filled = 0;
  for (Ref& slot : waiting.slots) slipstream_frame_put(frame, filled++, slot.release());
  slipstream_frame_set_depth(frame, filled - locals);
  slipstream_frame_wait_at(frame, waiting.unit);

  slipstream_frame_link(thread, frame);
  Ref result = Ref::steal(resume(request.frames.subspan(1), request.innermost));
  if (result && waiting.substitute && result.get() != Py_None) {
    PyErr_Format(PyExc_TypeError, "__init__() should return None, not '%s'",
                 Py_TYPE(result.get())->tp_name);
    result = {};
  }
  const bool failed = !result;
  if (!failed && waiting.wants_result) {
    slipstream_frame_put(frame, filled,
                         (waiting.substitute ? waiting.substitute : result).release());
    slipstream_frame_set_depth(frame, filled + 1 - locals);
  }
  result = {};
  slipstream_frame_unlink(thread, frame);
  if (!failed) slipstream_frame_continue_at(frame, waiting.next_unit);
  return _PyEval_EvalFrameDefault(thread, frame, failed ? 1 : 0);
}

// A function that enters `code` with the globals of `function`.
Ref function_running(PyObject* function, PyCodeObject* code) {
  if (PyFunction_GET_CODE(function) == as_object(code)) return Ref::borrow(function);
  return Ref::steal(PyFunction_New(as_object(code), PyFunction_GET_GLOBALS(function)));
}

}  // namespace

PyObject* resume(std::span<WaitingFrame> frames, const std::function<PyObject*()>& innermost) {
  if (frames.empty()) return innermost();
  PyCodeObject* code = frames.front().code;
  const Ref function = function_running(frames.front().function.get(), code);
  const int parameters = code->co_argcount + code->co_kwonlyargcount;
  const Ref keywords =
      Ref::steal(PyTuple_GetSlice(code->co_localsplusnames, code->co_argcount, parameters));
  if (!function || !keywords) return nullptr;
  const std::vector<PyObject*> placeholders(parameters, Py_None);

  PyThreadState* thread = PyThreadState_Get();
  // A tool has not seen these frames start, and one that keeps a stack must not see them return.
  std::optional<Unobserved> hidden;
  if (tool_is_watching(thread)) hidden.emplace();
  FrameRequest request{frames, innermost, _PyInterpreterState_GetEvalFrameFunc(thread->interp)};
  request.no_finalisers.emplace();
  pending = &request;
  _PyInterpreterState_SetEvalFrameFunc(thread->interp, take_over);
  PyObject* result = PyObject_Vectorcall(function.get(), placeholders.data(), code->co_argcount,
                                         code->co_kwonlyargcount != 0 ? keywords.get() : nullptr);
  if (pending == &request) withdraw(thread);  // the call failed before it had a frame
  return result;
}

SuspendedFrameHook::SuspendedFrameHook()
    : hook_(_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get())),
      request_(std::exchange(pending, nullptr)) {
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), _PyEval_EvalFrameDefault);
}

SuspendedFrameHook::~SuspendedFrameHook() {
  pending = request_;
  if (hook_ != _PyEval_EvalFrameDefault) {
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), hook_);
  }
}

}  // namespace slipstream::cpython
