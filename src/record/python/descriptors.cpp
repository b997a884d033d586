// What the built-in kinds of descriptor give and store.
#include <string_view>

#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/python/protocols.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

struct FunctionField {
  std::string_view name;
  std::size_t offset;
};

constexpr std::size_t kAnnotations = offsetof(PyFunctionObject, func_annotations);
constexpr std::size_t kDoc = offsetof(PyFunctionObject, func_doc);
constexpr std::size_t kModule = offsetof(PyFunctionObject, func_module);
constexpr FunctionField kFunctionFields[] = {
    {"__code__", offsetof(PyFunctionObject, func_code)},
    {"__name__", offsetof(PyFunctionObject, func_name)},
    {"__qualname__", offsetof(PyFunctionObject, func_qualname)},
    {"__module__", kModule},
    {"__doc__", kDoc},
    {"__defaults__", offsetof(PyFunctionObject, func_defaults)},
    {"__kwdefaults__", offsetof(PyFunctionObject, func_kwdefaults)},
    {"__annotations__", kAnnotations},
    {"__annotate__", cpython::kAnnotateOffset},
    {"__type_params__", cpython::kTypeParametersOffset},
};

std::optional<Py_ssize_t> function_field(PyObject* descriptor) {
  for (const FunctionField& field : kFunctionFields) {
    if (field.name == name_of(descriptor)) return field.offset;
  }
  return std::nullopt;
}

Value* unsupported_attribute(Recorder& r, PyObject* descriptor, Value* object) {
  return r.unsupported(("the attribute " + name_of(descriptor)).c_str(), object);
}

// For objects whose attributes cannot change.
Value* fold_descriptor(Recorder& r, PyObject* descriptor, Value* object) {
  const descrgetfunc get = Py_TYPE(descriptor)->tp_descr_get;
  return r.adopt(Ref::steal(get(descriptor, r.pin(object), as_object(object->type))));
}

// Until its annotations are first read, a function has a flat tuple of them, or a function that
// computes them, or neither.
Coroutine annotations(Recorder& r, Value* function) {
  constexpr Py_ssize_t kAsValues = 1;
  Value* stored = r.field(function, kAnnotations);
  if (stored != nullptr && stored->is_dict()) co_return stored;
  if (function->is_shared()) co_return r.refuse(Reason::FirstUse, "__annotations__");
  Value* annotate =
      cpython::kAnnotateOffset != 0 ? r.field(function, cpython::kAnnotateOffset) : nullptr;
  Value* dict = r.make_dict();
  if (annotate != nullptr) dict = co_await call(r, annotate, args(r.integer(kAsValues)));
  for (Py_ssize_t i = 0; stored != nullptr && i < r.size(stored); i += 2) {
    r.assign(dict, r.item(stored, i), r.item(stored, i + 1));
  }
  r.set_field(function, kAnnotations, dict);
  co_return dict;
}

Value* class_property(Recorder& r, Value* descriptor, Value* type) {
  const std::string name = name_of(descriptor->real);
  if (name == "__dict__") return make_proxy(r, r.load_global(cpython::type_dict(type->as_class())));
  if (name == "__mro__" || name == "__bases__") {
    r.guard_bases(type->as_class());
    return fold_descriptor(r, descriptor->real, type);
  }
  if (name != "__name__" && name != "__qualname__" && name != "__module__" && name != "__doc__") {
    return unsupported_attribute(r, descriptor->real, type);
  }
  return r.query(r.lookup(descriptor->type, SLIPSTREAM_NAME("__get__"))->real, {descriptor, type});
}

Coroutine read_getset(Recorder& r, Value* descriptor, Value* object) {
  PyObject* real = descriptor->real;
  PyTypeObject* owner = PyDescr_TYPE(real);
  if (owner == &PyBaseObject_Type) return r.constant(object->type);  // __class__
  if (object->is_class()) return class_property(r, descriptor, object);
  if (PyDescr_NAME(real) == SLIPSTREAM_NAME("__dict__")) return r.instance_dict(object);
  if (owner == bridge::torch_types().tensor_base) return tensor_attribute(r, real, object);
  if (owner == &PyFrame_Type && has_model(real)) return call_model(r, descriptor, args(object));
  if (object->origin == Origin::Constant || r.is_literal(object)) {
    return fold_descriptor(r, real, object);
  }
  if (const auto offset = owner == &PyFunction_Type ? function_field(real) : std::nullopt) {
    if (*offset == kAnnotations) return annotations(r, object);
    if (Value* value = r.field(object, *offset)) return value;
    return *offset == cpython::kTypeParametersOffset ? r.make_tuple({}) : r.none();
  }
  if (owner == &PyMethod_Type) {  // __doc__
    return get_attribute(r, r.field(object, offsetof(PyMethodObject, im_func)), PyDescr_NAME(real));
  }
  return unsupported_attribute(r, real, object);
}

Value* read_member(Recorder& r, PyObject* descriptor, Value* object) {
  const bool fixed = object->origin == Origin::Constant && !object->is_class();
  if (fixed || Heap::is_literal_type(object->type)) return fold_descriptor(r, descriptor, object);
  cpython::ObjectMember member;
  const bool modelled = object->origin != Origin::Made || !object->fields.empty() ||
                        (object->form == Form::Plain && !object->is_exception());
  if (!cpython::object_member(descriptor, member) || !modelled) {
    return unsupported_attribute(r, descriptor, object);
  }
  if (object->is_tuple()) {  // a struct sequence, such as the result of torch.max
    const auto index = static_cast<Py_ssize_t>((member.offset - offsetof(PyTupleObject, ob_item)) /
                                               sizeof(PyObject*));
    return index < r.size(object) ? r.item(object, index)
                                  : unsupported_attribute(r, descriptor, object);
  }
  if (Value* value = r.field(object, member.offset)) return value;
  return member.null_is_none ? r.none() : r.raise(PyExc_AttributeError);
}

Value* read_named_tuple_field(Recorder& r, PyObject* getter, Value* tuple) {
  const Ref recipe = Ref::steal(PyObject_CallMethod(getter, "__reduce__", nullptr));
  if (!recipe || !tuple->is_tuple()) return r.unsupported("a named tuple's field", tuple);
  const Py_ssize_t index = PyLong_AsSsize_t(PyTuple_GET_ITEM(PyTuple_GET_ITEM(recipe.get(), 1), 0));
  return index < r.size(tuple) ? r.item(tuple, index) : r.raise(PyExc_IndexError);
}

Value* bind_c_method(Recorder& r, Value* descriptor, Value* receiver, PyTypeObject* type) {
  const bool is_class_method = descriptor->type == &PyClassMethodDescr_Type;
  PyObject* maker =
      is_class_method ? nullptr : r.lookup(descriptor->type, SLIPSTREAM_NAME("__get__"))->real;
  return r.make(&PyCFunction_Type, Form::Bound, maker,
                {descriptor, is_class_method ? r.constant(type) : receiver});
}

// `kind` is the built-in class whose `__get__` applies.
Coroutine builtin_bind(Recorder& r, PyTypeObject* kind, Value* found, Value* object,
                       PyTypeObject* type) {
  static const Py_ssize_t static_function = member_offset(&PyStaticMethod_Type, "__func__");
  static const Py_ssize_t class_function = member_offset(&PyClassMethod_Type, "__func__");
  static const Py_ssize_t getter = member_offset(&PyProperty_Type, "fget");
  if (kind == &PyStaticMethod_Type) return r.field(found, static_function);
  if (kind == &PyClassMethod_Type) {
    Value* function = r.field(found, class_function);
    if (!binds_like_function(function->type) && function->origin != Origin::Constant) {
      return r.unsupported("a classmethod", function);
    }
    return r.make_method(function, r.constant(type));
  }
  if (kind == &PyInstanceMethod_Type) {
    Value* function = r.field(found, offsetof(PyInstanceMethodObject, func));
    return object != nullptr ? r.make_method(function, object) : function;
  }
  if (kind == &PyClassMethodDescr_Type) return bind_c_method(r, found, object, type);
  const bool is_tuple_getter = std::string_view(kind->tp_name).ends_with("._tuplegetter");
  const bool known = binds_like_function(kind) || is_tuple_getter || kind == &PyProperty_Type ||
                     found->origin == Origin::Constant;
  if (!known) return r.unsupported("reading an attribute through a descriptor", found);
  if (object == nullptr) return found;
  if (binds_like_function(kind)) return r.make_method(found, object);
  if (is_tuple_getter) return read_named_tuple_field(r, found->real, object);
  if (kind == &PyProperty_Type) {
    Value* function = r.field(found, getter);
    return function != nullptr ? call(r, function, args(object)) : r.raise(PyExc_AttributeError);
  }
  if (!r.is_subtype(object->type, PyDescr_TYPE(found->real))) return r.raise(PyExc_TypeError);
  if (kind == &PyGetSetDescr_Type) return read_getset(r, found, object);
  if (kind == &PyMemberDescr_Type) return read_member(r, found->real, object);
  return bind_c_method(r, found, object, type);
}

Coroutine builtin_set(Recorder& r, PyTypeObject* kind, Value* descriptor, Value* object,
                      Value* value) {
  static const Py_ssize_t setter = member_offset(&PyProperty_Type, "fset");
  if (kind == &PyProperty_Type && value != nullptr) {
    Value* function = r.field(descriptor, setter);
    if (function == nullptr) return r.raise(PyExc_AttributeError);
    return call(r, function, args(object, value));
  }
  if (kind == &PyGetSetDescr_Type && is_only_for_backward(descriptor->real, object))
    return r.none();
  if (kind == &PyGetSetDescr_Type && object->is_tensor()) {
    if (std::optional<Coroutine> task = set_tensor_attribute(r, descriptor->real, object, value))
      return *std::move(task);
  }
  std::optional<Py_ssize_t> offset;
  cpython::ObjectMember member;
  const bool own_function = object->form == Form::Function && !object->is_shared();
  if (kind == &PyMemberDescr_Type && cpython::object_member(descriptor->real, member)) {
    const bool plain = own_function || object->has_flag(Py_TPFLAGS_HEAPTYPE);
    if (member.writable && plain) offset = member.offset;
  } else if (kind == &PyGetSetDescr_Type && own_function && value != nullptr) {
    offset = function_field(descriptor->real);
    if (value->is_none() && offset != kDoc && offset != kModule) value = nullptr;
    // Each of these two replaces the other.
    if (cpython::kAnnotateOffset != 0 && offset == kAnnotations) {
      r.set_field(object, cpython::kAnnotateOffset, nullptr);
    } else if (offset == cpython::kAnnotateOffset && value != nullptr) {
      r.set_field(object, kAnnotations, nullptr);
    }
  }
  if (!offset) return r.unsupported("storing an attribute through a descriptor", object);
  if (value == nullptr && !own_function && r.field(object, *offset) == nullptr) {
    return r.raise(PyExc_AttributeError);
  }
  r.set_field(object, *offset, value);
  return r.none();
}

}  // namespace

Py_ssize_t member_offset(PyTypeObject* type, const char* name) {
  cpython::ObjectMember member;
  cpython::object_member(PyDict_GetItemString(cpython::type_dict(type), name), member);
  return member.offset;
}

bool is_data_descriptor(Recorder& r, Value* found) {
  return r.lookup(found->type, SLIPSTREAM_NAME("__set__")) != nullptr ||
         r.lookup(found->type, SLIPSTREAM_NAME("__delete__")) != nullptr;
}

Coroutine bind(Recorder& r, Value* found, Value* object, PyTypeObject* type) {
  Value* get = r.lookup(found->type, SLIPSTREAM_NAME("__get__"));
  if (get == nullptr) {
    const bool may_be_shadowed = object != nullptr && is_data_descriptor(r, found);
    return may_be_shadowed ? r.unsupported("a descriptor without __get__", found) : found;
  }
  if (get->type == &PyWrapperDescr_Type) {
    return builtin_bind(r, PyDescr_TYPE(get->real), found, object, type);
  }
  return call(r, get, args(found, object != nullptr ? object : r.none(), r.constant(type)));
}

Coroutine set_through(Recorder& r, Value* descriptor, Value* object, Value* value) {
  Value* set = r.lookup(descriptor->type, value != nullptr ? SLIPSTREAM_NAME("__set__")
                                                           : SLIPSTREAM_NAME("__delete__"));
  if (set == nullptr) return r.raise(PyExc_AttributeError);
  if (set->type == &PyWrapperDescr_Type) {
    return builtin_set(r, PyDescr_TYPE(set->real), descriptor, object, value);
  }
  return call_special(r, set, descriptor, value != nullptr ? args(object, value) : args(object));
}

}  // namespace slipstream::record
