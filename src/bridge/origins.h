// Where Python code comes from. This runs no Python code.
#pragma once

#include <Python.h>

#include <string>

#include "cpython/ref.h"

namespace slipstream::bridge {

inline std::string module_of(PyObject* globals) {
  PyObject* name = PyDict_GetItem(globals, SLIPSTREAM_NAME("__name__"));
  return name != nullptr && PyUnicode_Check(name) ? cpython::text(name) : "";
}

inline bool is_part_of_pytorch(PyObject* globals) {
  const std::string module = module_of(globals);
  return module == "torch" || module.starts_with("torch.");
}

// Whether `torch.compiler.disable` gave it, or it wraps such a function.
inline bool is_hidden_from_dynamo(const PyFunctionObject* function) {
  return function->func_dict != nullptr &&
         PyDict_GetItem(function->func_dict, SLIPSTREAM_NAME("_torchdynamo_disable")) == Py_True;
}

}  // namespace slipstream::bridge
