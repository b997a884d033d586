// Attribute lookup on instances, classes, modules, methods and `super` objects.
#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/python/protocols.h"

namespace slipstream::record {
namespace {

// The C function behind a slot wrapper.
template <class Function>
bool wraps(PyObject* slot, Function function) {
  return cpython::as<PyWrapperDescrObject>(slot)->d_wrapped == reinterpret_cast<void*>(function);
}

Coroutine instance_attribute(Recorder& r, Value* object, PyObject* name) {
  Value* found = r.lookup(object->type, name);
  if (found == nullptr || !is_data_descriptor(r, found)) {
    if (Value* own = r.own_attribute(object, name)) return own;
  }
  return found != nullptr ? bind(r, found, object, object->type) : r.raise(PyExc_AttributeError);
}

Coroutine class_attribute(Recorder& r, Value* type, PyObject* name) {
  Value* from_metaclass = r.lookup(type->type, name);
  if (from_metaclass == nullptr || !is_data_descriptor(r, from_metaclass)) {
    if (Value* found = r.lookup(type->as_class(), name)) {
      return bind(r, found, nullptr, type->as_class());
    }
  }
  if (from_metaclass == nullptr) return r.raise(PyExc_AttributeError);
  return bind(r, from_metaclass, type, type->type);
}

Coroutine module_attribute(Recorder& r, Value* module, PyObject* name) {
  Value* value = co_await attempt(instance_attribute(r, module, name));
  if (value != nullptr || !r.caught(PyExc_AttributeError)) co_return value;
  Value* fallback = r.own_attribute(module, SLIPSTREAM_NAME("__getattr__"));
  if (fallback == nullptr) co_return r.raise(PyExc_AttributeError);
  co_return co_await tail(call(r, fallback, args(r.constant(name))));
}

Coroutine method_attribute(Recorder& r, Value* method, PyObject* name) {
  if (Value* found = r.lookup(method->type, name)) return bind(r, found, method, method->type);
  return get_attribute(r, r.field(method, offsetof(PyMethodObject, im_func)), name);
}

Coroutine wrapper_attribute(Recorder& r, Value* wrapper, Value* target, PyObject* name) {
  Value* value = co_await attempt(instance_attribute(r, wrapper, name));
  if (value != nullptr || !r.caught(PyExc_AttributeError)) co_return value;
  co_return co_await tail(get_attribute(r, target, name));
}

// Whether it is an attribute that a compiled function keeps for itself.
bool is_label(Recorder& r, Value* object, PyObject* name) {
  const Value* target = wrapped_by(r, object);
  return target != nullptr && target->type == &PyFunction_Type &&
         !cpython::text(name).starts_with("__");
}

Coroutine super_attribute(Recorder& r, Value* proxy, PyObject* name) {
  if (proxy->origin != Origin::Made) return r.unsupported("reading an attribute", proxy);
  PyTypeObject* after = proxy->parts[0]->as_class();
  Value* object = proxy->parts[1];
  const bool on_class = object->is_class() && r.is_subtype(object->as_class(), after);
  PyTypeObject* type = on_class ? object->as_class() : object->type;
  Value* found = name != SLIPSTREAM_NAME("__class__") ? r.lookup(type, name, after) : nullptr;
  if (found == nullptr) return instance_attribute(r, proxy, name);
  return bind(r, found, on_class ? nullptr : object, type);
}

// `int | None` and `list[int]` take their other attributes from a class.
bool is_own_to_type_expression(const Value* object, PyObject* name) {
  if (cpython::is_union_type(object->type)) return name != SLIPSTREAM_NAME("__module__");
  return object->type == &Py_GenericAliasType &&
         (name == SLIPSTREAM_NAME("__origin__") || name == SLIPSTREAM_NAME("__args__") ||
          name == SLIPSTREAM_NAME("__class__"));
}

Value* set_on_class(Recorder& r, Value* type, PyObject* name, Value* value) {
  const bool is_plain = type->is_class() && type->origin == Origin::Constant && value != nullptr &&
                        !PyType_HasFeature(type->as_class(), Py_TPFLAGS_IMMUTABLETYPE) &&
                        !cpython::text(name).starts_with("__") &&
                        r.lookup(type->type, name) == nullptr;
  if (!is_plain) return r.unsupported("storing an attribute", type);
  r.set_class_attribute(type->as_class(), name, value);
  return r.refused() ? nullptr : r.none();
}

Coroutine with_fallback(Recorder& r, Coroutine first, Value* fallback, Value* object,
                        PyObject* name) {
  Value* value = co_await attempt(std::move(first));
  if (value != nullptr || !r.caught(PyExc_AttributeError)) co_return value;
  co_return co_await tail(call_special(r, fallback, object, args(r.constant(name))));
}

}  // namespace

Coroutine builtin_get_attribute(Recorder& r, PyObject* slot, Value* object, PyObject* name) {
  if (!PyType_IsSubtype(object->type, PyDescr_TYPE(slot))) return r.raise(PyExc_TypeError);
  if (wraps(slot, PyObject_GenericGetAttr)) return instance_attribute(r, object, name);
  if (wraps(slot, PyType_Type.tp_getattro)) return class_attribute(r, object, name);
  if (wraps(slot, PyModule_Type.tp_getattro)) return module_attribute(r, object, name);
  if (wraps(slot, PyMethod_Type.tp_getattro)) return method_attribute(r, object, name);
  if (wraps(slot, PySuper_Type.tp_getattro)) return super_attribute(r, object, name);
  if (is_own_to_type_expression(object, name)) return instance_attribute(r, object, name);
  if (Value* target = wrapped_by(r, object)) return wrapper_attribute(r, object, target, name);
  return r.unsupported("reading an attribute", object);
}

Coroutine get_attribute(Recorder& r, Value* object, PyObject* name) {
  const Heap::Nested nested(r);
  if (r.refused()) return nullptr;
  Value* getter = r.lookup(object->type, SLIPSTREAM_NAME("__getattribute__"));
  Value* fallback = r.lookup(object->type, SLIPSTREAM_NAME("__getattr__"));
  Coroutine first = getter->type == &PyWrapperDescr_Type
                        ? builtin_get_attribute(r, getter->real, object, name)
                        : call_special(r, getter, object, args(r.constant(name)));
  if (fallback == nullptr) return first;
  return with_fallback(r, std::move(first), fallback, object, name);
}

Coroutine find_attribute(Recorder& r, Value* object, PyObject* name) {
  Value* value = co_await attempt(get_attribute(r, object, name));
  co_return value == nullptr&& r.caught(PyExc_AttributeError) ? r.nothing() : value;
}

Coroutine builtin_set_attribute(Recorder& r, PyObject* slot, Value* object, PyObject* name,
                                Value* value) {
  if (wraps(slot, PyType_Type.tp_setattro)) return set_on_class(r, object, name, value);
  if (!wraps(slot, PyObject_GenericSetAttr) && !is_label(r, object, name))
    return r.unsupported("storing an attribute", object);
  Value* found = r.lookup(object->type, name);
  if (found != nullptr && is_data_descriptor(r, found)) return set_through(r, found, object, value);
  if (!cpython::has_instance_dict(object->type)) return r.raise(PyExc_AttributeError);
  if (object->is_tensor() && value != nullptr) return r.set_tensor_attribute(object, name, value);
  Value* dict = r.instance_dict(object);
  if (value == nullptr && r.find(dict, name) == nullptr) return r.raise(PyExc_AttributeError);
  r.assign(dict, r.constant(name), value);
  return r.none();
}

Coroutine set_attribute(Recorder& r, Value* object, PyObject* name, Value* value) {
  Value* key = r.constant(name);
  if (value == nullptr) return call_special(r, object, SLIPSTREAM_NAME("__delattr__"), args(key));
  return call_special(r, object, SLIPSTREAM_NAME("__setattr__"), args(key, value));
}

Value* make_super(Recorder& r, Value* type, Value* object) {
  const bool fits = type->is_class() &&
                    (r.is_subtype(object->type, type->as_class()) ||
                     (object->is_class() && r.is_subtype(object->as_class(), type->as_class())));
  if (!fits) return r.unsupported("super() of another class", object);
  return r.make(&PySuper_Type, Form::Fixed, cpython::as_object(&PySuper_Type), {type, object});
}

}  // namespace slipstream::record
