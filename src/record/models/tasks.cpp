// Fork and wait, ours and TorchScript's, and the profiler's ranges.
#include <algorithm>
#include <string_view>
#include <utility>

#include "record/models/models.h"
#include "record/python/warnings.h"

namespace slipstream::record {

using cpython::as;

namespace {

// A maker that gives its one part.
PyObject* identity() {
  static PyMethodDef definition{
      "identity", [](PyObject*, PyObject* part) { return Py_NewRef(part); }, METH_O, nullptr};
  static PyObject* const function = PyCFunction_New(&definition, nullptr);
  return function;
}

// Lets the C function that the current instruction called run Python code of its own, unmodelled.
Coroutine skip_to_result(Recorder& r, Tail tail) {
  if (!tail.direct) co_return r.refuse(Reason::NoModel, "called by a builtin");
  while (true) {
    const cpython::Event* event = co_await r.next_event();
    if (event->code == nullptr) break;
    if (r.frame() != nullptr && event->frame == r.frame()->real) break;
    if (Value* generator = r.closing_generator()) {
      co_await close_generator(r, generator);
    } else {
      r.consume();
    }
  }
  co_return r.real_result() != nullptr ? r.none() : nullptr;
}

// ---- slipstream.fork is Python code, so a call can resume inside a task.

Coroutine begin_task(Recorder& r, Args a) {
  r.outliner.begin_task(a[0], a[1], r.site(1));
  return r.task_settings.emplace_back(r.make(&PyCapsule_Type, Form::Fixed, a.callee,
                                             {r.none(), r.none(), r.boolean(r.grad_enabled)}));
}

Coroutine end_task(Recorder& r, Args a) {
  if (r.task_settings.empty() || r.task_settings.back() != a[0]) {
    return r.unsupported("ending a task", a[0]);
  }
  r.task_settings.pop_back();
  r.outliner.end_task();
  if (a[0]->is_shared()) return r.refuse(Reason::NoModel, "the end of a task");
  r.grad_enabled = a[0]->parts[2]->is_true();
  return r.none();
}

Coroutine join_task(Recorder& r, Args a) {
  r.outliner.wait(a[0]);
  return r.none();
}

// ---- torch.jit.fork lets errors and thread state through, just as a plain call does.

bool is_in_jit_wrapper(Recorder& r) {
  Value* module = r.frame() ? r.find(r.frame()->globals, SLIPSTREAM_NAME("__name__")) : nullptr;
  return module != nullptr && r.name(module) == SLIPSTREAM_NAME("torch.jit._async");
}

// TorchScript's future holds a converted copy of the result, and each wait converts that back.
Value* copy_of_result(Recorder& r, Value* value) {
  const Heap::Nested nested(r);
  if (r.refused() || value->is_tensor()) return value;
  const PyTypeObject* type = value->type;
  if (value->is_none() || type == &PyBool_Type || type == &PyLong_Type || type == &PyFloat_Type ||
      type == &PyUnicode_Type) {
    return r.constant(r.pin(value));
  }
  if (type == &PyTuple_Type) {
    Values items = r.items(value);
    for (Value*& item : items) item = copy_of_result(r, item);
    return r.make_tuple(std::move(items));
  }
  if (type == &PyList_Type && std::ranges::all_of(r.items(value), &Value::is_tensor)) {
    return r.make_list(r.items(value));
  }
  if (type != &PyDict_Type) return r.unsupported("as the result of torch.jit.fork", value);
  Value* dict = r.make_dict();
  for (const auto& [key, item] : r.entries(value)) {
    if (r.name(key) == nullptr || !item->is_tensor()) {
      return r.unsupported("as the result of torch.jit.fork", value);
    }
    r.assign(dict, key, item);
  }
  return dict;
}

Coroutine jit_fork(Recorder& r, Args a) {
  static auto* const type = as<PyTypeObject>(resolve("torch._C:Future"));
  const Tail tail = co_await OwnTail{};
  Value* future = r.make(type, Form::Future, a.callee);
  Value* callee = a[0];
  r.outliner.begin_task(future, callee, r.site(is_in_jit_wrapper(r) ? 1 : 0));
  Value* result = co_await attempt(call(r, callee, std::move(a).rest()));
  if (r.refused()) co_return nullptr;
  r.outliner.end_task();
  if (result == nullptr) co_return nullptr;
  future->parts = values(r.constant(identity()), copy_of_result(r, result));
  if (r.refused()) co_return nullptr;
  co_await skip_to_result(r, tail);
  co_return future;
}

Coroutine jit_wait(Recorder& r, Args a) {
  if (a[0]->form != Form::Future) return r.unsupported("waiting for an older future", a[0]);
  r.outliner.wait(a[0]);
  return copy_of_result(r, a[0]->parts[1]);
}

// Both wrappers warn that they are deprecated. As a real call, that would join every task.
Coroutine warn(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  if (!is_in_jit_wrapper(r) || a.size() != 2 || !a.keywords.empty()) {
    co_return r.refuse(Reason::NoModel, qualified_name(a.callee));
  }
  Value* giver = buffer_warning(r, a[0], a[1]);
  if (giver == nullptr) co_return nullptr;
  r.outliner.excuse(giver);
  co_return co_await skip_to_result(r, tail);
}

// ---- torch.profiler.record_function

// A replay makes the event itself. Where it needs a handle, it takes the one from this call, whose
// range has long ended.
Coroutine begin_range(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  a.positional.resize(2, r.none());
  if (r.name(a[0]) == nullptr || (!a[1]->is_none() && r.name(a[1]) == nullptr)) {
    co_return r.unsupported("naming a profiler range", a[0]);
  }
  co_await skip_to_result(r, tail);
  Value* real = r.constant(r.real_result());
  Value* handle = r.make(real->type, Form::Fixed, identity(), values(real));
  r.outliner.begin_range(handle, a.callee, std::move(a.positional));
  co_return handle;
}

Coroutine end_range(Recorder& r, Args a) {
  r.outliner.end_range(a[0]);
  return r.none();
}

constexpr Row kTaskRows[] = {
    {"_warnings:warn", warn, 0, kAny, true},
    {"slipstream._core:begin_task", begin_task, 2},
    {"slipstream._core:end_task", end_task},
    {"slipstream._core:join_task", join_task},
    {"torch._C:Future.wait", jit_wait},
    {"torch._C:fork", jit_fork, 1, kAny, true},
    {"torch._C:wait", jit_wait},
    {"torch:ops.profiler._record_function_enter_new._op", begin_range, 1, 2},
    {"torch:ops.profiler._record_function_exit._RecordFunction._op", end_range},
};

}  // namespace

std::span<const Row> task_rows() { return kTaskRows; }

}  // namespace slipstream::record
