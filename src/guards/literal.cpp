#include "guards/literal.h"

#include <bit>
#include <cstdint>

#include "bridge/torch_objects.h"
#include "cpython/ref.h"

namespace slipstream::guards {
namespace {

bool same_bits(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}

// Ranges with the same items are equal, whatever their stop and step.
bool same_range(PyObject* a, PyObject* b) {
  const auto same_part = [&](PyObject* name) {
    return same_literal(cpython::Ref::steal(PyObject_GetAttr(a, name)).get(),
                        cpython::Ref::steal(PyObject_GetAttr(b, name)).get());
  };
  return same_part(SLIPSTREAM_NAME("start")) && same_part(SLIPSTREAM_NAME("stop")) &&
         same_part(SLIPSTREAM_NAME("step"));
}

}  // namespace

bool is_value_type(PyTypeObject* type) {
  return type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type ||
         type == &PyComplex_Type || type == &PyBytes_Type || type == &PyRange_Type ||
         type == bridge::torch_types().size || type == bridge::torch_types().device;
}

bool is_plain_float(PyTypeObject* type) {
  return type == &PyFloat_Type || (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
                                   type->tp_basicsize == PyFloat_Type.tp_basicsize &&
                                   PyType_IsSubtype(type, &PyFloat_Type) != 0);
}

bool same_literal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  PyTypeObject* type = Py_TYPE(a);
  if (is_plain_float(type)) return same_bits(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b));
  if (type == &PyComplex_Type) {
    return same_bits(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b)) &&
           same_bits(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b));
  }
  if (type == &PyRange_Type) return same_range(a, b);
  if (type == &PyTuple_Type || type == bridge::torch_types().size) {
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      if (!same_literal(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
    }
    return true;
  }
  return is_value_type(type) && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

}  // namespace slipstream::guards
