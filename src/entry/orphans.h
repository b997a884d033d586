// Finds the classes and functions that only traces keep alive, as after a notebook's cell has
// defined them anew. No call can meet those again.
#pragma once

#include <Python.h>

#include <unordered_set>

namespace slipstream::entry {

using Objects = std::unordered_set<PyObject*>;

// Whether it is the class or the code of something that a program may define anew.
inline bool is_definition(PyObject* object) {
  return PyCode_Check(object) ||
         (PyType_Check(object) &&
          !PyType_HasFeature(reinterpret_cast<PyTypeObject*>(object), Py_TPFLAGS_IMMUTABLETYPE));
}

// Those of the definitions that are orphans. It runs no Python code.
Objects find_orphans(const Objects& definitions);

}  // namespace slipstream::entry
