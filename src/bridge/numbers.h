// Between Python's numbers and a trace's.
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>

#include "ir/number.h"

namespace slipstream::bridge {

// Nothing unless it is exactly a bool, a float, or an int of 64 bits.
inline std::optional<ir::Number> to_number(PyObject* object) {
  if (PyBool_Check(object)) return ir::Number::of(object == Py_True);
  if (PyFloat_CheckExact(object)) return ir::Number::of(PyFloat_AS_DOUBLE(object));
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(ir::Number::of(value)) : std::nullopt;
}

// A new reference.
inline PyObject* to_object(ir::Number number) {
  if (number.is_float()) return PyFloat_FromDouble(number.real());
  if (number.kind == ir::Number::Kind::Bool) return PyBool_FromLong(number.bits);
  return PyLong_FromLongLong(number.bits);
}

}  // namespace slipstream::bridge
