// The exception that is pending on this thread.
#pragma once

#include <Python.h>

#include "cpython/ref.h"

namespace slipstream::cpython {

// Sets a pending exception aside for a scope.
class SavedError {
 public:
  SavedError() { PyErr_Fetch(&type_, &value_, &traceback_); }
  SavedError(const SavedError&) = delete;
  SavedError& operator=(const SavedError&) = delete;
  ~SavedError() { PyErr_Restore(type_, value_, traceback_); }

 private:
  PyObject* type_ = nullptr;
  PyObject* value_ = nullptr;
  PyObject* traceback_ = nullptr;
};

// Takes it, as an instance that has its traceback. Null if there is none.
inline Ref take_error() {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(error, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref::steal(error);
}

// Makes what `take_error` gave pending again.
inline void restore_error(Ref error) {
  PyObject* type = Py_NewRef(Py_TYPE(error.get()));
  PyObject* traceback = PyException_GetTraceback(error.get());
  PyErr_Restore(type, error.release(), traceback);
}

}  // namespace slipstream::cpython
