// What some guard steps find at one moment. Unlike the guards' own answer, two readings tell
// whether anything has changed in between even after the call's own stores, which may make the
// guards fail.
#pragma once

#include <Python.h>

#include <cstdint>
#include <span>
#include <vector>

#include "cpython/ref.h"
#include "guards/step.h"

namespace slipstream::guards {

// Whether the step looks into the object in `from`, and not only at its type or its identity.
bool reads_contents(const Step& step);

struct Reading {
  // Gives the object that the step looks at, or null. The slots that it reads must be filled.
  PyObject* add(const Step& step, PyObject* const* slots);
  // Follows a whole program, as far as its objects have the types that it expects. `slots` are
  // null, apart from those that the program is given.
  void add(const Program& program, const Call& call, std::span<PyObject*> slots);

  std::vector<std::uintptr_t> words;
  // What the addresses among the words stand for. Alive, no other object can take its address.
  std::vector<cpython::Ref> objects;

 private:
  void add_object(PyObject* object);
};

}  // namespace slipstream::guards
