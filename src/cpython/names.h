// What a profile calls a Python callable. This runs no Python code.
#pragma once

#include <Python.h>

#include <string>
#include <string_view>

#include "cpython/ref.h"

namespace slipstream::cpython {

inline std::string event_name(const PyTypeObject* type) {
  const std::string_view name = type->tp_name;
  return std::string(name.substr(name.rfind('.') + 1));
}

// A function's own name, or the class of any other callable, such as a module.
inline std::string event_name(PyObject* callable) {
  if (PyMethod_Check(callable)) callable = PyMethod_GET_FUNCTION(callable);
  if (PyFunction_Check(callable)) return text(as<PyFunctionObject>(callable)->func_name);
  if (PyCFunction_Check(callable)) return as<PyCFunctionObject>(callable)->m_ml->ml_name;
  if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) return text(PyDescr_NAME(callable));
  return event_name(PyType_Check(callable) ? as<PyTypeObject>(callable) : Py_TYPE(callable));
}

}  // namespace slipstream::cpython
