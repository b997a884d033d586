// The methods of `object` and `type`, and abstract base classes.
#include "cpython/objects.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

Coroutine object_equals(Recorder& r, Args a) {
  return r.same(a[0], a[1]) ? r.boolean(true) : r.not_implemented();
}

Coroutine object_differs(Recorder& r, Args a) {
  Value* answer = co_await call_special(r, a[0], SLIPSTREAM_NAME("__eq__"), args(a[1]));
  if (answer == r.not_implemented()) co_return answer;
  answer = co_await truth(r, answer);
  co_return r.boolean(!answer->is_true());
}

Coroutine declines(Recorder& r, Args /*a*/) { return r.not_implemented(); }

Coroutine object_str(Recorder& r, Args a) { return to_text(r, a[0], 2); }

Coroutine object_format(Recorder& r, Args a) {
  return r.name(a[1]) == SLIPSTREAM_NAME("") ? to_text(r, a[0], 1) : r.raise(PyExc_TypeError);
}

bool inherits_from_object(Recorder& r, PyTypeObject* type, PyObject* name) {
  return r.lookup(type, name) == r.lookup(&PyBaseObject_Type, name);
}

Coroutine object_getstate(Recorder& r, Args a) {
  Value* own = r.load_global(cpython::type_dict(a[0]->type));
  Value* slots = r.find(own, SLIPSTREAM_NAME("__slotnames__"));
  if (slots == nullptr) return r.refuse(Reason::FirstUse, "copyreg's list of slots");
  if (!slots->is_list() || r.size(slots) != 0) return r.unsupported("copying slots", a[0]);
  if (!cpython::has_instance_dict(a[0]->type)) return r.none();
  Value* dict = r.instance_dict(a[0]);
  return r.size(dict) != 0 ? dict : r.none();
}

// As `copy` uses it, for instances of ordinary classes.
Coroutine object_reduce(Recorder& r, Args a) {
  Value* self = a[0];
  Value* reduce = co_await get_attribute(r, self, SLIPSTREAM_NAME("__reduce__"));
  if (!inherits_from_object(r, self->type, SLIPSTREAM_NAME("__reduce__"))) {
    co_return co_await call(r, reduce, args());
  }
  if (r.index(a[1]).value_or(0) < 2 || self->is_list() || self->is_dict() ||
      r.lookup(self->type, SLIPSTREAM_NAME("__getnewargs_ex__")) != nullptr ||
      r.lookup(self->type, SLIPSTREAM_NAME("__getnewargs__")) != nullptr) {
    co_return r.unsupported("copying", self);
  }
  Value* copyreg = co_await Coroutine(loaded_module(r, SLIPSTREAM_NAME("copyreg")));
  Value* maker = co_await get_attribute(r, copyreg, SLIPSTREAM_NAME("__newobj__"));
  Value* state = co_await call_method(r, self, SLIPSTREAM_NAME("__getstate__"), args());
  Value* operands = r.make_tuple(values(r.constant(self->type)));
  co_return r.make_tuple(values(maker, operands, state, r.none(), r.none()));
}

Coroutine type_call(Recorder& r, Args a) {
  Value* type = a[0];
  if (has_model(type->real)) return call_model(r, type, std::move(a).rest());
  return construct(r, type, std::move(a).rest());
}

Coroutine type_instance_check(Recorder& r, Args a) {
  if (r.is_subtype(a[1]->type, a[0]->as_class())) co_return r.boolean(true);
  Value* claimed = co_await find_attribute(r, a[1], SLIPSTREAM_NAME("__class__"));
  co_return r.boolean(claimed->is_class() && r.is_subtype(claimed->as_class(), a[0]->as_class()));
}

Coroutine type_subclass_check(Recorder& r, Args a) {
  if (!a[1]->is_class()) return r.raise(PyExc_TypeError);
  return r.boolean(r.is_subtype(a[1]->as_class(), a[0]->as_class()));
}

Coroutine type_repr(Recorder& r, Args a) { return r.query(a.callee, a.positional); }

// Such as a TypeVar, or `typing.List[int]`.
bool is_from_typing(const Value* value) {
  PyObject* module = PyDict_GetItem(cpython::type_dict(value->type), SLIPSTREAM_NAME("__module__"));
  const bool is_typings =
      module != nullptr && PyUnicode_Check(module) && cpython::text(module) == "typing";
  return value->origin == Origin::Outside &&
         (is_typings || PyType_IsSubtype(value->type, &Py_GenericAliasType));
}

// Null, with the recording refused, unless it is the same on each replay.
Ref type_operand(Recorder& r, Value* value) {
  if (value->origin == Origin::Constant || is_from_typing(value)) return Ref::borrow(r.pin(value));
  const Heap::Nested nested(r);
  if (value->type != &PyTuple_Type) r.unsupported("a type expression", value);
  Ref tuple = r.refused() ? Ref() : Ref::steal(PyTuple_New(r.size(value)));
  for (Py_ssize_t i = 0; tuple && i < PyTuple_GET_SIZE(tuple.get()); ++i)
    PyTuple_SET_ITEM(tuple.get(), i, type_operand(r, r.item(value, i)).release());
  return r.refused() ? Ref() : tuple;
}

// `int | None`, and `list[int]`.
Coroutine combine_types(Recorder& r, Args a) {
  const Ref operands = type_operand(r, r.make_tuple(a.positional));
  if (!operands) return nullptr;
  const Ref result = Ref::steal(PyObject_Call(a.callee, operands.get(), nullptr));
  // `Callable[[int], bool]` has a class of its own.
  const bool is_alias = result && PyObject_TypeCheck(result.get(), &Py_GenericAliasType);
  return is_alias ? r.constant(result.get()) : r.adopt(result);
}

// An abstract class remembers its verdicts until some class is registered with any such class.
Value* remembered_verdict(Recorder& r, Value* abstract, PyTypeObject* type) {
  static PyObject* const dump = resolve("_abc:_get_dump");
  static PyObject* const token = resolve("_abc:get_cache_token");
  Value* version = r.query(token, {});
  r.guard_bases(type);
  const Ref state = Ref::steal(PyObject_CallOneArg(dump, abstract->real));
  const Ref key = Ref::steal(state ? PyWeakref_NewRef(as_object(type), nullptr) : nullptr);
  if (version == nullptr || !key) return r.unsupported("an abstract class", abstract);
  if (PySet_Contains(PyTuple_GET_ITEM(state.get(), 1), key.get()) == 1) return r.boolean(true);
  if (PyObject_RichCompareBool(PyTuple_GET_ITEM(state.get(), 3), version->real, Py_EQ) == 1 &&
      PySet_Contains(PyTuple_GET_ITEM(state.get(), 2), key.get()) == 1) {
    return r.boolean(false);
  }
  return r.refuse(Reason::FirstUse,
                  std::string("the subclasses of ") + abstract->as_class()->tp_name);
}

Coroutine abstract_instance_check(Recorder& r, Args a) {
  Value* claimed = co_await get_attribute(r, a[1], SLIPSTREAM_NAME("__class__"));
  if (!a[0]->is_class() || !claimed->is(as_object(a[1]->type))) {
    co_return r.unsupported("a false __class__", a[1]);
  }
  co_return remembered_verdict(r, a[0], a[1]->type);
}

Coroutine abstract_subclass_check(Recorder& r, Args a) {
  if (!a[0]->is_class() || !a[1]->is_class()) return r.raise(PyExc_TypeError);
  return remembered_verdict(r, a[0], a[1]->as_class());
}

Coroutine namespace_init(Recorder& r, Args a) {
  for (const auto& [name, value] : a.keywords) {
    r.assign(r.instance_dict(a[0]), r.constant(name), value);
  }
  return r.none();
}

// Its other parts are left out, so it cannot be rebuilt, and only its getter can be used.
Coroutine new_property(Recorder& r, Args a) {
  Value* property = co_await new_instance(r, std::move(a));
  property->maker = nullptr;
  co_return property;
}

Coroutine property_init(Recorder& r, Args a) {
  r.set_field(a[0], member_offset(&PyProperty_Type, "fget"), a[1]);
  return r.none();
}

Coroutine new_reference(Recorder& r, Args a) {
  if (!a[0]->is(as_object(&_PyWeakref_RefType)) || !PyType_SUPPORTS_WEAKREFS(a[1]->type))
    return r.refuse(Reason::NoModel, qualified_name(a.callee));
  return r.make(&_PyWeakref_RefType, Form::Fixed, a[0]->real, {a[1]});
}

Coroutine referent(Recorder& r, Args a) {
  if (a[0]->origin == Origin::Made) {
    Value* own = a[0]->parts[0];
    return own->origin == Origin::Constant || r.is_held_from(r.roots(), own)
               ? own
               : r.unsupported("following it", a[0]);
  }
  Value* object = r.field(a[0], offsetof(PyWeakReference, wr_object));
  if (object == nullptr || !r.has_stored() || object->origin == Origin::Constant) return object;
  if (r.is_held_from(r.roots(), object)) return object;
  return r.unsupported("following it after a store that may have cleared it", a[0]);
}

Coroutine make_method(Recorder& r, Args a) { return r.make_method(a[0], a[1]); }

Coroutine function_get(Recorder& r, Args a) {
  return a[1]->is_none() ? a[0] : r.make_method(a[0], a[1]);
}

Coroutine call_first(Recorder& r, Args a) {
  Value* callee = a[0];
  return call(r, callee, std::move(a).rest());
}

Coroutine call_static_method(Recorder& r, Args a) {
  a.positional[0] = r.field(a[0], member_offset(&PyStaticMethod_Type, "__func__"));
  return call_first(r, std::move(a));
}

constexpr Row kObjectRows[] = {
    {"_abc:_abc_instancecheck", abstract_instance_check, 2},
    {"_abc:_abc_subclasscheck", abstract_subclass_check, 2},
    {"builtins:dict.__class_getitem__", combine_types, 2},
    {"builtins:frozenset.__class_getitem__", combine_types, 2},
    {"builtins:list.__class_getitem__", combine_types, 2},
    {"builtins:object.__eq__", object_equals, 2},
    {"builtins:object.__format__", object_format, 2},
    {"builtins:object.__ge__", declines, 2},
    {"builtins:object.__getstate__", object_getstate},
    {"builtins:object.__gt__", declines, 2},
    {"builtins:object.__init__", returns_none, 1, kAny, true},
    {"builtins:object.__le__", declines, 2},
    {"builtins:object.__lt__", declines, 2},
    {"builtins:object.__ne__", object_differs, 2},
    {"builtins:object.__new__", new_instance, 1, kAny, true},
    {"builtins:object.__reduce_ex__", object_reduce, 2},
    {"builtins:object.__str__", object_str},
    {"builtins:property.__init__", property_init, 2},
    {"builtins:property.__new__", new_property, 2},
    {"builtins:set.__class_getitem__", combine_types, 2},
    {"builtins:staticmethod.__call__", call_static_method, 1, kAny, true},
    {"builtins:tuple.__class_getitem__", combine_types, 2},
    {"builtins:type.__call__", type_call, 1, kAny, true},
    {"builtins:type.__instancecheck__", type_instance_check, 2},
    {"builtins:type.__or__", combine_types, 2},
    {"builtins:type.__repr__", type_repr},
    {"builtins:type.__ror__", combine_types, 2},
    {"builtins:type.__subclasscheck__", type_subclass_check, 2},
    {"slipstream._core:CompiledFunction.__get__", function_get, 2, 3},
    {"slipstream._core:DisabledFunction.__get__", function_get, 2, 3},
    {"types:FunctionType.__call__", call_first, 1, kAny, true},
    {"types:FunctionType.__get__", function_get, 2, 3},
    {"types:GenericAlias", combine_types, 2},
    {"types:GenericAlias.__new__", combine_types, 3},
    {"types:GenericAlias.__or__", combine_types, 2},
    {"types:GenericAlias.__ror__", combine_types, 2},
    {"types:MethodType", make_method, 2},
    {"types:MethodType.__call__", call_first, 1, kAny, true},
    {"types:SimpleNamespace.__init__", namespace_init, 1, 1, true},
    {"types:SimpleNamespace.__new__", new_instance, 1, 1, true},
    {"types:UnionType.__class_getitem__", combine_types, 2},
    {"types:UnionType.__or__", combine_types, 2},
    {"types:UnionType.__ror__", combine_types, 2},
    {"weakref:ref.__call__", referent},
    {"weakref:ref.__init__", returns_none, 2},
    {"weakref:ref.__new__", new_reference, 2},
};

}  // namespace

Coroutine new_instance(Recorder& r, Args a) {
  if (!a[0]->is_class()) return r.raise(PyExc_TypeError);
  Value* object = r.make(a[0]->as_class(), Form::Plain, a.callee, {a[0]});
  if (r.lookup(object->type, SLIPSTREAM_NAME("__del__")) == nullptr) return object;
  return r.unsupported("making an object that has __del__", object);
}

std::span<const Row> object_rows() { return kObjectRows; }

}  // namespace slipstream::record
