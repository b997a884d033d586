// Moving between Values and the real objects that the recorder computes with.
#include <algorithm>
#include <cmath>
#include <string_view>

#include "bridge/numbers.h"
#include "cpython/interruptions.h"
#include "cpython/objects.h"
#include "guards/literal.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

bool is_named(PyTypeObject* type, std::initializer_list<std::string_view> names) {
  return PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) &&
         std::ranges::find(names, type->tp_name) != names.end();
}

// Immutable, and with methods that run no Python code.
bool is_static_literal_type(PyTypeObject* type) {
  const bridge::TorchTypes& torch = bridge::torch_types();
  return type == Py_TYPE(Py_None) || type == &PyBool_Type || type == &PyEllipsis_Type ||
         type == Py_TYPE(Py_NotImplemented) || type == &PyCode_Type || type == torch.dtype ||
         type == torch.layout || type == torch.memory_format || type == torch.finfo ||
         type == torch.iinfo || is_named(type, {"re.Pattern", "re.Match"});
}

// A C function whose `self` is no object of the program's.
bool is_free_function(PyObject* object) {
  if (!PyCFunction_Check(object)) return false;
  PyObject* self = cpython::as<PyCFunctionObject>(object)->m_self;
  return self == nullptr || PyModule_Check(self) || PyType_Check(self) ||
         PyCapsule_CheckExact(self) ||
         std::string_view(Py_TYPE(self)->tp_name).find("pybind11_") != std::string_view::npos;
}

// Such as `Tensor.shape.__get__`. Each evaluation makes another object, but all are equal.
bool is_getter(PyObject* object) {
  if (!is_named(Py_TYPE(object), {"method-wrapper"})) return false;
  const Ref self = Ref::steal(PyObject_GetAttr(object, SLIPSTREAM_NAME("__self__")));
  return self && Py_IS_TYPE(self.get(), &PyGetSetDescr_Type) &&
         PyDescr_TYPE(self.get()) == bridge::torch_types().tensor_base;
}

bool is_deeply_constant(PyObject* object) {
  if (Heap::is_literal_type(Py_TYPE(object)) || Heap::is_static(object)) return true;
  if (!PyTuple_CheckExact(object)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
    if (!is_deeply_constant(PyTuple_GET_ITEM(object, i))) return false;
  }
  return true;
}

}  // namespace

bool Heap::is_literal_type(PyTypeObject* type) {
  return guards::is_value_type(type) || is_static_literal_type(type);
}

bool Heap::is_static(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  return is_static_literal_type(type) || PyType_Check(object) || is_free_function(object) ||
         type == &PyMethodDescr_Type || type == &PyWrapperDescr_Type ||
         type == &PyClassMethodDescr_Type || type == &PyGetSetDescr_Type ||
         type == &PyMemberDescr_Type || type == bridge::torch_types().generator ||
         type == &Py_GenericAliasType || cpython::is_union_type(type) || is_getter(object) ||
         is_named(type, {"collections._tuplegetter", "_collections._tuplegetter"});
}

bool Heap::is_literal(Value* value) {
  if (is_literal_type(value->type)) return value->form != Form::Identity;
  const Nested nested(*this);
  if (refused()) return false;
  if (value->type == &PySlice_Type) {
    return std::ranges::all_of(kSliceFields,
                               [&](Py_ssize_t offset) { return is_literal(field(value, offset)); });
  }
  return value->type == &PyTuple_Type &&
         std::ranges::all_of(items(value), [&](Value* item) { return is_literal(item); });
}

bool Heap::is_nan(PyObject* object) {
  if (PyFloat_Check(object)) return std::isnan(PyFloat_AS_DOUBLE(object));
  return PyComplex_Check(object) &&
         (std::isnan(PyComplex_RealAsDouble(object)) || std::isnan(PyComplex_ImagAsDouble(object)));
}

bool Heap::is_scalar_subclass(const Value* value) {
  return value->origin == Origin::Outside &&
         (PyLong_Check(value->real) || PyUnicode_Check(value->real) || PyFloat_Check(value->real));
}

PyObject* Heap::pin(Value* value) {
  if (value->origin == Origin::Outside && !std::exchange(value->pinned, true)) {
    if (value->variable) site_for(Purpose::Pin);
    const bool by_value = guards::is_value_type(value->type) || guards::is_plain_float(value->type);
    emit({.test = by_value ? guards::Test::Equals : guards::Test::Is,
          .from = value->slot,
          .pins = value->variable,
          .expected = value->real});
  } else if (value->variable && !std::exchange(value->pinned, true)) {
    for (Value* part : value->parts) concrete(part);
    purpose_ = Purpose::Pin;
    if (const std::optional<ir::Number> now = bridge::to_number(value->real))
      tape_.check({*now, value->number});
    purpose_ = Purpose::Check;
  }
  if (value->real != nullptr) return value->real;
  unsupported("using the address of a new object", value);
  return Py_None;
}

Ref Heap::concrete(Value* value) {
  if (value->origin == Origin::Constant) {
    const bool inert = is_literal(value) || value->type == &PyFrozenSet_Type;
    return Ref::borrow(inert ? value->real : nullptr);
  }
  if (is_literal_type(value->type)) return Ref::borrow(is_literal(value) ? pin(value) : nullptr);
  const Nested nested(*this);
  Values parts;
  if (value->type == &PyTuple_Type || value->type == &PyList_Type) {
    parts = items(value);
  } else if (value->type == &PySlice_Type) {
    for (const Py_ssize_t offset : kSliceFields) parts.push_back(field(value, offset));
  } else if (value->type == &PyDict_Type) {
    for (const auto& [key, item] : entries(value)) parts.push_back(make_tuple({key, item}));
  } else {
    return {};
  }
  Ref copy = Ref::steal(PyTuple_New(std::ssize(parts)));
  for (Py_ssize_t i = 0; copy && i < std::ssize(parts); ++i) {
    Ref part = spend() ? concrete(parts[i]) : Ref();
    if (!part) return {};
    PyTuple_SET_ITEM(copy.get(), i, part.release());
  }
  if (!copy || value->type == &PyTuple_Type) return copy;
  PyObject* type = cpython::as_object(value->type);
  return Ref::steal(value->type == &PySlice_Type ? PyObject_Call(type, copy.get(), nullptr)
                                                 : PyObject_CallOneArg(type, copy.get()));
}

Value* Heap::adopt(const Ref& result) {
  PyObject* object = result.get();
  if (object == nullptr) {
    if (cpython::postpone_signal_error())
      return refuse(Reason::Interrupted, "a signal handler raised");
    const Ref type = Ref::borrow(PyErr_Occurred());
    PyErr_Clear();
    return type ? raise(type.get()) : refuse(Reason::Interrupted);
  }
  if (is_deeply_constant(object)) return constant(object);
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) {
    return refuse(Reason::UnsupportedObject, std::string("making a ") + Py_TYPE(object)->tp_name);
  }
  Values adopted;
  for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i) {
    Value* item = spend() ? adopt(Ref::borrow(PySequence_Fast_GET_ITEM(object, i))) : nullptr;
    if (item == nullptr) return nullptr;
    adopted.push_back(item);
  }
  return make_sequence(Py_TYPE(object), std::move(adopted));
}

PyObject* Heap::name(Value* value) {
  if (value->type != &PyUnicode_Type) return nullptr;
  PyObject* interned = Py_NewRef(pin(value));
  PyUnicode_InternInPlace(&interned);
  return constant(Ref::steal(interned).get())->real;
}

std::optional<Py_ssize_t> Heap::index(Value* value) {
  if (!value->has_flag(Py_TPFLAGS_LONG_SUBCLASS) || value->real == nullptr) return std::nullopt;
  const Py_ssize_t number = PyLong_AsSsize_t(pin(value));
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

}  // namespace slipstream::record
