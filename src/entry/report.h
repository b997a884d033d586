// What a cache holds, as plain Python data. python/slipstream/_core.pyi gives the forms. Each
// function gives null with an error set if it fails.
#pragma once

#include <Python.h>

#include "cpython/ref.h"
#include "entry/cache.h"

namespace slipstream::entry {

cpython::Ref trace_data(const Entry& entry);
cpython::Ref fallback_data(const Journal::Line& line);
cpython::Ref counts_data(const Counts& counts);
cpython::Ref cache_data(const Cache& cache);
cpython::Ref reasons_data();

// Tells the listener, if there is one. These run Python code, and keep a pending error.
void announce_trace(PyObject* target, const Entry& entry);
void announce_fallback(PyObject* target, const Journal::Line& line);

}  // namespace slipstream::entry
