// What `slipstream.save` needs of a compiled callable's traces, as Python data.
#pragma once

#include <Python.h>

#include "entry/cache.h"

namespace slipstream::entry {

// The traces of the cache, or of its callee with that code, that begin at the junction with that
// code and unit, or else at the start. `_pieces.py` reads the items.
cpython::Ref traces_to_save(const Cache& cache, PyObject* callee, PyObject* code, int unit);

// Runs the guards of one epoch of such a trace, as far as they look at real objects.
PyObject* walk_guards(PyObject* module, PyObject* args);

}  // namespace slipstream::entry
