// The hash table of a set, which decides the order of its members. That depends on the set's whole
// history, so two equal sets may differ in it. Nothing here hashes or compares a member.
#pragma once

#include <Python.h>

#include "cpython/ref.h"

namespace slipstream::cpython {

// Whether `issubset` stops reading an iterator once it has met every member.
inline constexpr bool kSubsetStopsEarly = PY_VERSION_HEX >= 0x030C0000;

// Gives a set that has never had a member the table of `model`. False with an error set.
bool fill_like(PyObject* set, PyObject* model);
// A mutable set with the same table. It throws if memory runs out, as the next one does.
Ref exact_copy(PyObject* set);

// A `bytes` that says which slots are in use, free, or were left by a removed member.
Ref layout_of(PyObject* set);
bool has_layout(PyObject* set, PyObject* layout);
// Whether the two have equal hashes in the same slots.
bool same_table(PyObject* a, PyObject* b);

}  // namespace slipstream::cpython
