// What `slipstream.save` needs of a compiled callable's traces, as Python data.
#pragma once

#include <Python.h>

#include "entry/cache.h"

namespace slipstream::entry {

// `_export.py` reads the items. Traces whose guards on `target` no longer hold are left out.
cpython::Ref traces_to_save(const Cache& cache, PyObject* target);

}  // namespace slipstream::entry
