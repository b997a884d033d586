#include "entry/tasks.h"

#include <memory>
#include <new>

#include "runtime/fork/thread_locals.h"

namespace slipstream::entry {
namespace {

using runtime::SavedLocals;

constexpr const char* kCapsuleName = "slipstream.thread_locals";

SavedLocals* locals_in(PyObject* capsule) {
  return static_cast<SavedLocals*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

// A call that resumes inside a task gives a third argument: the grad mode from before the task.
PyObject* begin_task(PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) {
  try {
    auto locals = std::make_unique<SavedLocals>(
        count == 3 ? runtime::save_locals(args[2] == Py_True) : runtime::save_locals());
    PyObject* capsule =
        PyCapsule_New(locals.get(), kCapsuleName, [](PyObject* self) { delete locals_in(self); });
    if (capsule != nullptr) locals.release();  // NOLINT(bugprone-unused-return-value)
    return capsule;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* end_task(PyObject* /*module*/, PyObject* capsule) {
  const SavedLocals* locals = locals_in(capsule);
  if (locals == nullptr) return nullptr;
  runtime::restore(**locals);
  Py_RETURN_NONE;
}

PyObject* join_task(PyObject* /*module*/, PyObject* /*future*/) { Py_RETURN_NONE; }

}  // namespace

PyMethodDef task_functions[] = {
    {"begin_task", _PyCFunction_CAST(begin_task), METH_FASTCALL, nullptr},
    {"end_task", end_task, METH_O, nullptr},
    {"join_task", join_task, METH_O, nullptr},
    {}};

}  // namespace slipstream::entry
