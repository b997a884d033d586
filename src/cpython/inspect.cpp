#include "cpython/inspect.h"

#include "cpython/errors.h"
#include "cpython/observer.h"
#include "cpython/resume.h"

namespace slipstream::cpython {
namespace {

bool open_prompt(const char* file, int line, const char* spelling,
                 std::initializer_list<Inspected> objects) {
  const Ref module = Ref::steal(PyImport_ImportModule("slipstream._inspect"));
  const Ref values = Ref::steal(module ? PyList_New(0) : nullptr);
  if (!values) return false;
  for (const Inspected& each : objects) {
    if (PyList_Append(values.get(), each.object != nullptr ? each.object : Py_None) < 0)
      return false;
  }
  return static_cast<bool>(Ref::steal(
      PyObject_CallMethod(module.get(), "inspect", "sisO", file, line, spelling, values.get())));
}

}  // namespace

void inspect(const char* file, int line, const char* spelling,
             std::initializer_list<Inspected> objects) {
  const PyGILState_STATE lock = PyGILState_Ensure();
  {
    const SavedError pending;
    const SuspendedFrameHook no_hook;
    const Unobserved aside;
    if (!open_prompt(file, line, spelling, objects)) PyErr_WriteUnraisable(nullptr);
  }
  PyGILState_Release(lock);
}

}  // namespace slipstream::cpython
