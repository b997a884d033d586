// Only the interpreter can make a frame that it will later pop. So each function is called with
// placeholder arguments, and the frame evaluation hook (PEP 523) overwrites the new frame before
// its first instruction. The hook is installed from that call until the frame arrives.
#include "cpython/resume.h"

#include <optional>
#include <string_view>
#include <utility>

#include "cpython/errors.h"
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

// Gives the number of slots.
int overwrite(_PyInterpreterFrame* frame, std::span<Ref> slots) {
  slipstream_frame_clear_locals(frame);
  int filled = 0;
  for (Ref& slot : slots) slipstream_frame_put(frame, filled++, slot.release());
  slipstream_frame_set_depth(frame, filled - slipstream_frame_code(frame)->co_nlocalsplus);
  return filled;
}

bool take_stop() {
  if (PyErr_ExceptionMatches(PyExc_StopIteration) == 0) return false;
  PyErr_Clear();
  return true;
}

// The built-in one, whatever now has its name.
Ref builtin_sum() {
  const Ref module = Ref::steal(PyImport_ImportModule("builtins"));
  if (!module) return {};
  PyMethodDef* function = PyModule_GetDef(module.get())->m_methods;
  while (std::string_view(function->ml_name) != "sum") ++function;
  return Ref::steal(PyCFunction_New(function, module.get()));
}

// The real `sum` adds the rest, since it may compensate for rounding.
Ref finish_sum(const Ref& total, Ref item, PyObject* generator) {
  if (!item) return take_stop() ? total : Ref();
  const Ref itertools = Ref::steal(PyImport_ImportModule("itertools"));
  const Ref rest = Ref::steal(
      itertools ? PyObject_CallMethod(itertools.get(), "chain", "(N)O", item.release(), generator)
                : nullptr);
  const Ref sum = rest ? builtin_sum() : Ref();
  return Ref::steal(sum ? PyObject_CallFunctionObjArgs(sum.get(), rest.get(), total.get(), nullptr)
                        : nullptr);
}

// Runs the frames after the first, and gives the result of the first one's instruction.
Ref await(std::span<WaitingFrame> frames, const std::function<PyObject*()>& innermost) {
  Ref result = Ref::steal(resume(frames.subspan(1), innermost));
  Ref substitute = std::move(frames[0].substitute);
  if (frames.size() > 1) {
    const Ref generator = std::move(frames[1].generator);
    if (frames[0].role == Role::Sums)
      return finish_sum(substitute, std::move(result), generator.get());
  }
  if (!result || !substitute) return result;
  if (result.get() == Py_None) return substitute;
  PyErr_Format(PyExc_TypeError, "__init__() should return None, not '%s'",
               Py_TYPE(result.get())->tp_name);
  return {};
}

// Gives what the first frame, a generator's, yields next.
PyObject* resume_generator(std::span<WaitingFrame> frames,
                           const std::function<PyObject*()>& innermost) {
  PyObject* generator = frames[0].generator.get();
  PyThreadState* thread = PyThreadState_Get();
  _PyInterpreterFrame* frame = slipstream_generator_frame(generator);
  slipstream_frame_wait_at(frame, frames[0].unit);
  slipstream_frame_link(thread, frame);
  Ref result = await(frames, innermost);
  const bool repeats = !result && frames[0].role == Role::Loops && take_stop();
  slipstream_frame_unlink(thread, frame);
  if (result || repeats) {
    slipstream_frame_continue_at(frame, repeats ? frames[0].first_unit : frames[0].next_unit);
    if (repeats) result = Ref::steal(slipstream_frame_pop(frame));
    return PyObject_CallMethodOneArg(generator, SLIPSTREAM_NAME("send"), result.get());
  }
  const Ref error = take_error();
  return PyObject_CallMethodOneArg(generator, SLIPSTREAM_NAME("throw"), error.get());
}

PyObject* take_over(PyThreadState* thread, _PyInterpreterFrame* frame, int /*thrown*/) {
  const FrameRequest& request = *pending;
  withdraw(thread);
  WaitingFrame& waiting = request.frames.front();
  const int locals = waiting.code->co_nlocalsplus;
  const int filled = overwrite(frame, waiting.slots);
  slipstream_frame_wait_at(frame, waiting.unit);

  slipstream_frame_link(thread, frame);
  Ref result = await(request.frames, request.innermost);
  // The loop's head runs again, and finds the generator ended.
  const bool repeats = !result && waiting.role == Role::Loops && take_stop();
  const bool failed = !result && !repeats;
  if (result && waiting.wants_result) {
    slipstream_frame_put(frame, filled, result.release());
    slipstream_frame_set_depth(frame, filled + 1 - locals);
  }
  result = {};
  slipstream_frame_unlink(thread, frame);
  if (!failed)
    slipstream_frame_continue_at(frame, repeats ? waiting.first_unit : waiting.next_unit);
  if (!waiting.handles_errors) slipstream_frame_wait_at(frame, waiting.code->_co_firsttraceable);
  return _PyEval_EvalFrameDefault(thread, frame, failed ? 1 : 0);
}

// A function that enters `code` with the globals of `function`.
Ref function_running(PyObject* function, PyCodeObject* code) {
  if (PyFunction_GET_CODE(function) == as_object(code)) return Ref::borrow(function);
  const Ref cell = Ref::steal(PyCell_New(nullptr));
  const Ref one = Ref::steal(cell ? PyTuple_Pack(1, cell.get()) : nullptr);
  const Ref closure = Ref::steal(one ? PySequence_Repeat(one.get(), code->co_nfreevars) : nullptr);
  Ref other = Ref::steal(closure ? PyFunction_New(as_object(code), PyFunction_GET_GLOBALS(function))
                                 : nullptr);
  return other && PyFunction_SetClosure(other.get(), closure.get()) == 0 ? other : Ref();
}

// A call of a function that gives each of its parameters a placeholder.
class BlankCall {
 public:
  BlankCall(PyObject* function, PyCodeObject* code)
      : code_(code),
        function_(function_running(function, code)),
        placeholders_(code->co_argcount + code->co_kwonlyargcount, Py_None),
        keywords_(Ref::steal(PyTuple_GetSlice(code->co_localsplusnames, code->co_argcount,
                                              std::ssize(placeholders_)))) {}

  [[nodiscard]] bool is_ready() const { return function_ && keywords_; }
  [[nodiscard]] PyObject* run() const {
    return PyObject_Vectorcall(function_.get(), placeholders_.data(), code_->co_argcount,
                               code_->co_kwonlyargcount != 0 ? keywords_.get() : nullptr);
  }

 private:
  PyCodeObject* code_;
  Ref function_;
  std::vector<PyObject*> placeholders_;
  Ref keywords_;
};

PyObject* variable_in(PyObject* slot) {
  return slot != nullptr && PyCell_Check(slot) ? PyCell_GET(slot) : slot;
}

// The frames are the thread's innermost, and `before` has the variables of each in turn.
std::vector<Edit> find_edits(std::span<const WaitingFrame> frames, std::span<const Ref> before) {
  std::vector<Edit> edits;
  _PyInterpreterFrame* frame = slipstream_current_frame(PyThreadState_Get());
  for (std::size_t index = frames.size(); index-- > 0; frame = slipstream_frame_caller(frame)) {
    const std::span<const Ref> own = before.last(frames[index].code->co_nlocalsplus);
    before = before.first(before.size() - own.size());
    for (std::size_t slot = 0; slot < own.size(); ++slot) {
      PyObject* now = variable_in(slipstream_frame_get(frame, static_cast<int>(slot)));
      if (now != own[slot].get()) edits.push_back({index, slot, Ref::borrow(now)});
    }
  }
  return edits;
}

}  // namespace

void Edit::apply(std::span<WaitingFrame> frames) const {
  Ref& target = frames[frame].slots[slot];
  if (target && PyCell_Check(target.get())) {
    PyCell_Set(target.get(), value.get());
  } else {
    target = value;
  }
}

PyObject* resume(std::span<WaitingFrame> frames, const std::function<PyObject*()>& innermost) {
  if (frames.empty()) return innermost();
  if (frames.front().generator) return resume_generator(frames, innermost);
  const BlankCall call(frames.front().function.get(), frames.front().code);
  if (!call.is_ready()) return nullptr;

  PyThreadState* thread = PyThreadState_Get();
  std::optional<Unobserved> hidden;
  if (frames.front().is_hidden && tool_is_watching(thread)) hidden.emplace();
  FrameRequest request{frames, innermost, _PyInterpreterState_GetEvalFrameFunc(thread->interp)};
  request.no_finalisers.emplace();
  pending = &request;
  _PyInterpreterState_SetEvalFrameFunc(thread->interp, take_over);
  PyObject* result = call.run();
  if (pending == &request) withdraw(thread);  // the call failed before it had a frame
  return result;
}

// An exception pops the frames, each of which seems to be at its start, where it has no handler.
PyObject* call_within(std::span<WaitingFrame> frames, const std::function<PyObject*()>& body,
                      std::vector<Edit>& edits) {
  std::vector<Ref> before;
  for (WaitingFrame& frame : frames) {
    frame.handles_errors = false;
    for (const Ref& slot : std::span(frame.slots).first(frame.code->co_nlocalsplus))
      before.push_back(Ref::borrow(variable_in(slot.get())));
  }
  PyObject* result = nullptr;
  std::optional<Unobserved> hidden;  // from a tool that the body starts
  std::optional<SavedError> outcome;
  resume(frames, [&]() -> PyObject* {
    result = body();
    edits = find_edits(frames, before);
    hidden.emplace();
    outcome.emplace();
    PyErr_SetNone(PyExc_GeneratorExit);
    return nullptr;
  });
  return result;
}

Ref make_generator(PyObject* function, PyCodeObject* code, std::optional<std::span<Ref>> slots,
                   int next_unit) {
  const Unobserved hidden;
  const BlankCall call(function, code);
  Ref generator = Ref::steal(call.is_ready() ? call.run() : nullptr);
  if (!generator) return {};
  if (!slots)
    return Ref::steal(PyObject_CallMethodNoArgs(generator.get(), SLIPSTREAM_NAME("close")))
               ? generator
               : Ref();
  _PyInterpreterFrame* frame = slipstream_generator_frame(generator.get());
  overwrite(frame, *slots);
  if (next_unit != 0) {
    slipstream_frame_continue_at(frame, next_unit);
    slipstream_generator_suspend(generator.get(), next_unit);
  }
  return generator;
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
