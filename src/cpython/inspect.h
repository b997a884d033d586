// A debugging aid. See docs/debugging.md.
#pragma once

#include <Python.h>

#include <initializer_list>

#include "cpython/ref.h"

// Opens the Python debugger on its arguments: pointers to Python objects, which may be null, or
// Refs. It takes the GIL if need be. What is typed at the prompt is neither recorded nor seen by a
// frame hook or a tool, and a pending exception stays pending.
#define INSPECT(...) ::slipstream::cpython::inspect(__FILE__, __LINE__, #__VA_ARGS__, {__VA_ARGS__})

namespace slipstream::cpython {

struct Inspected {
  template <class Struct>
  Inspected(Struct* pointer) : object(as_object(pointer)) {}  // NOLINT(google-explicit-constructor)
  Inspected(const Ref& owner) : object(owner.get()) {}        // NOLINT(google-explicit-constructor)

  PyObject* object;
};

void inspect(const char* file, int line, const char* spelling,
             std::initializer_list<Inspected> objects);

}  // namespace slipstream::cpython
