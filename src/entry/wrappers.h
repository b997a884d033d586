// The callables that `slipstream.compile` and `slipstream.disable` return.
#pragma once

#include <Python.h>

#include <memory>

#include "entry/cache.h"

namespace slipstream::entry {

extern PyTypeObject compiled_type;
extern PyTypeObject disabled_type;
// Their subclasses for a target that becomes a method when it is kept on a class.
extern PyTypeObject compiled_function_type;
extern PyTypeObject disabled_function_type;

// Readies the types, and describes them to the recorder. False with an error set.
bool load_wrappers(record::Wrappers& wrappers);

// The cache of an instance of `compiled_type`.
std::shared_ptr<Cache> cache_of(PyObject* compiled);

// What it runs, borrowed.
PyObject* target_of(PyObject* compiled);

// Gives every compiled callable an empty cache.
void reset_caches();
// Visits what the caches of all compiled callables hold.
void traverse_caches(visitproc visit, void* arg);

}  // namespace slipstream::entry
