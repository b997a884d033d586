// Immutable objects that are guarded by their value, since equal ones are interchangeable.
#pragma once

#include <Python.h>

namespace slipstream::guards {

// Exactly int, float, complex, str, bytes, range, torch.Size or torch.device.
bool is_value_type(PyTypeObject* type);

// Float, or a C subclass that holds nothing more, as NumPy's float64 does.
bool is_plain_float(PyTypeObject* type);

// Whether they are one object, or indistinguishable values or tuples of them: 1 is not 1.0, 0.0 is
// not -0.0, and a NaN is the NaN with its bits. Runs no Python code.
bool same_literal(PyObject* a, PyObject* b);

}  // namespace slipstream::guards
