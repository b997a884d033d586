// Subclasses of Tensor, and other objects that take over PyTorch's functions. A binding calls their
// `__torch_function__`, or the dispatcher their `__torch_dispatch__`. Both are Python code that the
// recorder follows, down to operators on plain tensors.
#include <algorithm>

#include "bridge/origins.h"
#include "cpython/objects.h"
#include "record/models/tensors.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

// ---- Which arguments take over.

Coroutine are_overrides_enabled(Recorder& r, Args /*a*/) {
  static PyObject* const getter = resolve("torch._C:_is_torch_function_enabled");
  return r.shields != 0 ? r.boolean(false) : r.query(getter, {});
}

bool overrides(Recorder& r, const Value* value) {
  static PyObject* const getter = resolve("torch._C:_is_torch_function_enabled");
  static PyObject* const disabled = resolve("torch._C:_disabled_torch_function_impl");
  if (r.shields != 0 || value->is_tensor() || value->has_flag(Py_TPFLAGS_IMMUTABLETYPE))
    return false;
  const Value* method = r.lookup(value->type, SLIPSTREAM_NAME("__torch_function__"));
  const Value* is_enabled =
      method != nullptr && !method->is(disabled) ? r.query(getter, {}) : nullptr;
  return is_enabled != nullptr && is_enabled->is_true();
}

Coroutine any_overrides(Recorder& r, Args a) {
  if (a.size() != 0 && r.is_device_mode_on()) return r.boolean(true);
  return r.boolean(
      std::ranges::any_of(a.positional, [&](const Value* each) { return overrides(r, each); }));
}

Coroutine any_item_overrides(Recorder& r, Args a) {
  Value* items = co_await collect(r, a[0]);
  a.positional = r.items(items);
  co_return co_await any_overrides(r, std::move(a));
}

Coroutine new_shield(Recorder& r, Args a) { return r.make(cpython::as<PyTypeObject>(a.callee)); }

Coroutine raise_shield(Recorder& r, Args /*a*/) {
  ++r.shields;
  return r.none();
}

Coroutine lower_shield(Recorder& r, Args a) {
  if (a[0]->origin != Origin::Made || r.shields == 0) return r.unsupported("leaving it", a[0]);
  --r.shields;
  return r.none();
}

// ---- Following a handler.

PyObject* real_parameter(const cpython::Event& event, int index) {
  PyObject* object = event.local(index);
  return object != nullptr && PyCell_Check(object) ? PyCell_GET(object) : object;
}

// What C code has passed by position to the function whose first instruction is pending.
std::vector<PyObject*> real_parameters(const cpython::Event& event) {
  std::vector<PyObject*> given;
  const PyCodeObject* code = event.code;
  if (code == nullptr || !event.starts_frame()) return given;
  for (int index = 0; index < code->co_argcount; ++index)
    given.push_back(real_parameter(event, index));
  if ((code->co_flags & CO_VARARGS) == 0) return given;
  PyObject* rest = real_parameter(event, code->co_argcount + code->co_kwonlyargcount);
  given.insert(given.end(), PySequence_Fast_ITEMS(rest),
               PySequence_Fast_ITEMS(rest) + Py_SIZE(rest));
  return given;
}

// And by name.
std::vector<std::pair<PyObject*, PyObject*>> real_keywords(const cpython::Event& event) {
  std::vector<std::pair<PyObject*, PyObject*>> given;
  const PyCodeObject* code = event.code;
  if (code == nullptr || !event.starts_frame()) return given;
  const int end = code->co_argcount + code->co_kwonlyargcount;
  for (int index = code->co_argcount; index < end; ++index)
    given.emplace_back(PyTuple_GET_ITEM(code->co_localsplusnames, index),
                       real_parameter(event, index));
  if ((code->co_flags & CO_VARKEYWORDS) == 0) return given;
  PyObject* rest = real_parameter(event, (code->co_flags & CO_VARARGS) != 0 ? end + 1 : end);
  PyObject* name = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(rest, &position, &name, &item) != 0;)
    given.emplace_back(name, item);
  return given;
}

// Such as `Tensor.shape.__get__`, which is the function that a handler gets for an attribute.
Coroutine call_getter(Recorder& r, Args a) {
  const bool is_known = a[0]->origin == Origin::Constant && a[1]->is_any_tensor();
  const Ref descriptor =
      Ref::steal(is_known ? PyObject_GetAttrString(a[0]->real, "__self__") : nullptr);
  if (!descriptor || !Py_IS_TYPE(descriptor.get(), &PyGetSetDescr_Type) ||
      cpython::text(Ref::steal(PyObject_GetAttrString(a[0]->real, "__name__")).get()) != "__get__")
    return r.refuse(Reason::NoModel, "a bound slot");
  return tensor_attribute(r, descriptor.get(), a[1]);
}

// Only the binding knows which function it passes for itself.
Coroutine follow_function(Recorder& r, Args a, Value* overrider) {
  Value* handler = co_await get_attribute(r, overrider, SLIPSTREAM_NAME("__torch_function__"));
  const bool is_bound = handler->type == &PyMethod_Type;
  if (is_bound && !r.field(handler, offsetof(PyMethodObject, im_self))->is_class())
    co_return r.unsupported("a __torch_function__ that is no classmethod", overrider);
  ++r.open_functions;
  const cpython::Event* event = co_await r.next_event();
  std::vector<PyObject*> real = real_parameters(*event);
  if (is_bound && !real.empty()) real.erase(real.begin());
  if (real.size() < 3 || !PyTuple_Check(real[1]) || Py_SIZE(real[1]) != 1 ||
      !PyTuple_Check(real[2]) || Py_SIZE(real[2]) != std::ssize(a.positional))
    co_return r.diverged();
  Value* function = r.load_global(real[0]);
  Value* types = r.make_tuple(values(r.constant(overrider->type)));
  Args given = args(function, types, r.make_tuple(a.positional));
  if (real.size() > 3 && PyDict_Check(real[3])) {
    Value* keywords = given.positional.emplace_back(r.make_dict());
    for (const Args::Keyword& each : a.keywords)
      r.assign(keywords, r.constant(each.name), each.value);
  }
  Value* result = co_await call(r, handler, std::move(given));
  if (result == r.not_implemented()) co_return r.unsupported("declining a function", overrider);
  --r.open_functions;
  co_return result;
}

// An argument that the dispatcher has turned back into a Python object.
Value* from_dispatcher(Recorder& r, PyObject* real) {
  if (PyObject_TypeCheck(real, bridge::torch_types().tensor_base)) {
    Value* tensor = from_real(r, real, {});
    if (tensor != nullptr && !tensor->is_tensor()) {
      // This ties the function that is called to the class.
      Value* handler = r.lookup(tensor->type, SLIPSTREAM_NAME("__torch_dispatch__"));
      if (handler->type == &PyClassMethod_Type)
        r.field(handler, member_offset(&PyClassMethod_Type, "__func__"));
    }
    return tensor;
  }
  if (PyDict_CheckExact(real)) {
    Value* dict = r.make_dict();
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(real, &position, &key, &item) != 0;) {
      if (Value* value = from_dispatcher(r, item)) r.assign(dict, r.constant(key), value);
    }
    return dict;
  }
  if (!PyTuple_CheckExact(real) && !PyList_CheckExact(real)) return r.load_global(real);
  Values items;
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(real), Py_SIZE(real)))
    items.push_back(from_dispatcher(r, item));
  return r.refused() ? nullptr : r.make_sequence(Py_TYPE(real), std::move(items));
}

// ---- Making instances.

PyObject* give_class(PyObject* /*self*/, PyObject* const* given, Py_ssize_t /*count*/) {
  const Ref name = Ref::steal(PyUnicode_FromString("__class__"));
  const bool failed = !name || PyObject_GenericSetAttr(given[0], name.get(), given[1]) < 0;
  return failed ? nullptr : Py_NewRef(given[0]);
}

PyObject* call_with_keywords(PyObject* /*self*/, PyObject* const* given, Py_ssize_t /*count*/) {
  return PyObject_Call(given[0], given[1], given[2]);
}

Coroutine check_class(Recorder& r, Value* type, const Tail& tail) {
  const bool is_plain =
      tail.direct && type != nullptr && type->is_class() &&
      type->as_class()->tp_basicsize == bridge::torch_types().tensor->tp_basicsize &&
      r.lookup(type->as_class(), SLIPSTREAM_NAME("__del__")) == nullptr;
  return is_plain ? type : r.refuse(Reason::UnsupportedTensor, "making an instance of a subclass");
}

// The binding runs one operator, and gives its result that class.
Coroutine view_as_subclass(Recorder& r, Value* type, Value* tensor) {
  static PyMethodDef definition{"give_class", _PyCFunction_CAST(give_class), METH_FASTCALL,
                                nullptr};
  static PyObject* const maker = PyCFunction_New(&definition, nullptr);
  static PyObject* const disabled = resolve("torch._C:_disabled_torch_dispatch_impl");
  const Tail tail = co_await OwnTail{};
  co_await check_class(r, type, tail);
  if (!tensor->is_any_tensor() || r.tape().is_wrapper(r.tensor_id(tensor)) ||
      !r.lookup(type->as_class(), SLIPSTREAM_NAME("__torch_dispatch__"))->is(disabled))
    co_return r.unsupported("giving it another class", tensor);
  co_await r.next_event();
  PyObject* real = r.real_result();
  if (real == nullptr) co_return nullptr;
  const Work work = r.tape().take_all(r.site());
  const TensorId id = r.tape().find(real);
  if (id == kNoTensor || work.operators != 1) co_return r.diverged();
  Value* result = r.tensor_value(id);
  if (result != nullptr && !type->is(as_object(bridge::torch_types().tensor)))
    result = r.make_subclass(type->as_class(), id, maker, values(result, type));
  if (result != nullptr) r.absorb(work, tail, result);
  co_return result;
}

Coroutine make_subclass(Recorder& r, Args a) {
  const bool is_plain = a[0]->is_class() && !bridge::is_plain_tensor(a[0]->as_class()) &&
                        (a.size() == 2 || a[2]->is(Py_False));
  return is_plain ? view_as_subclass(r, a[0], a[1]) : r.refuse(Reason::NoModel, name_of(a.callee));
}

// It has no data, so a replay makes it only if it escapes.
Coroutine make_shell(Recorder& r, Args a) {
  static PyMethodDef definition{"call_with_keywords", _PyCFunction_CAST(call_with_keywords),
                                METH_FASTCALL, nullptr};
  static PyObject* const maker = PyCFunction_New(&definition, nullptr);
  const Tail tail = co_await OwnTail{};
  co_await check_class(r, a[0], tail);
  admit(r, a);
  Value* keywords = r.make_dict();
  for (const Args::Keyword& each : a.keywords) {
    pin_numbers(r, each.value);
    r.assign(keywords, r.constant(each.name), each.value);
  }
  if (r.refused()) co_return nullptr;
  // A list may change before the replay gets to read it.
  for (Value*& each : a.positional) each = each->is_list() ? r.make_tuple(r.items(each)) : each;
  co_await r.next_event();
  PyObject* real = r.real_result();
  const TensorId id = real != nullptr ? r.tape().add_shell(real) : kNoTensor;
  if (id == kNoTensor) co_return r.unsupported("making a shell of it", a[0]);
  co_return r.make_subclass(a[0]->as_class(), id, maker,
                            values(r.constant(a.callee), r.make_tuple(a.positional), keywords));
}

constexpr Row kSubclassRows[] = {
    {"torch._C:DisableTorchFunction", new_shield, 0},
    {"torch._C:DisableTorchFunction.__enter__", raise_shield},
    {"torch._C:DisableTorchFunction.__exit__", lower_shield, 4},
    {"torch._C:DisableTorchFunctionSubclass", new_shield, 0},
    {"torch._C:DisableTorchFunctionSubclass.__enter__", raise_shield},
    {"torch._C:DisableTorchFunctionSubclass.__exit__", lower_shield, 4},
    {"torch._C:TensorBase._make_subclass", make_subclass, 2, 3},
    {"torch._C:TensorBase._make_wrapper_subclass", make_shell, 2, kAny, true},
    {"torch._C:_has_torch_function", any_item_overrides},
    {"torch._C:_has_torch_function_unary", any_overrides},
    {"torch._C:_has_torch_function_variadic", any_overrides, 0, kAny},
    {"torch._C:_is_torch_function_enabled", are_overrides_enabled, 0},
    {"types:MethodWrapperType.__call__", call_getter, 2},
};

}  // namespace

Coroutine call_tensor_model(Recorder& r, Model model, Args a) {
  if (model == as_subclass) return model(r, std::move(a));  // the one that asks no argument
  Value* overrider = nullptr;
  bool is_mixed = false;
  bool has_subclass = false;
  const auto ask = [&](Value* value) {
    has_subclass |= !value->is_tensor() && value->is_any_tensor();
    if (!overrides(r, value)) return;
    is_mixed |= overrider != nullptr && overrider->type != value->type;
    if (overrider == nullptr) overrider = value;
  };
  const auto ask_all = [&](Value* value) {
    ask(value);
    if (value->is_list() || value->is_tuple()) std::ranges::for_each(r.items(value), ask);
  };
  std::ranges::for_each(a.positional, ask_all);
  for (const Args::Keyword& keyword : a.keywords) ask_all(keyword.value);
  if (is_mixed || ((has_subclass || overrider != nullptr) && !r.inlines_functions()))
    return r.refuse(Reason::UnsupportedTensor, name_of(a.callee) + ", with a subclass");
  return overrider != nullptr ? follow_function(r, std::move(a), overrider)
                              : model(r, std::move(a));
}

Coroutine as_subclass(Recorder& r, Args a) {
  return view_as_subclass(r, a.find(1, SLIPSTREAM_NAME("cls")), a[0]);
}

Coroutine follow_dispatch(Recorder& r, const Args& a) {
  const cpython::Event* event = co_await r.next_event();
  PyObject* function = slipstream_frame_function(event->frame);
  // PyTorch looks for the operator's Python object, once.
  if (bridge::module_of(cpython::as<PyFunctionObject>(function)->func_globals) == "torch._ops") {
    r.skip_frame();
    co_return r.none();
  }
  // A composite operator or a subscript has put sizes into the operators that it became.
  pin_numbers(r, a);
  if (r.tape().followed_operators() > 1 || r.tape().has_untaken() ||
      name_of(a.callee).ends_with("etitem__"))
    pin_layouts(r, a);
  r.absorb(r.tape().take_all(r.site()), {}, nullptr);
  Args given;
  for (PyObject* real : real_parameters(*event))
    given.positional.push_back(from_dispatcher(r, real));
  for (const auto& [name, real] : real_keywords(*event))
    given.keywords.push_back({r.keep(name), from_dispatcher(r, real)});
  if (r.refused()) co_return nullptr;
  co_return co_await call(r, r.load_global(function), std::move(given));
}

std::span<const Row> subclass_rows() { return kSubclassRows; }

}  // namespace slipstream::record
