// Finds the model of a C callable.
#include <string>
#include <unordered_map>

#include "cpython/objects.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::as;
using cpython::Ref;

namespace {

std::unordered_map<PyObject*, Row> rows;
Wrappers wrappers;
PyTypeObject* lru_cache_type = nullptr;
PyTypeObject* partial_type = nullptr;
PyObject* math_module = nullptr;

Coroutine call_compiled(Recorder& r, Args a) {
  Value* target = r.field(a[0], wrappers.target_offset);
  return call(r, target, std::move(a).rest());
}

Coroutine call_disabled(Recorder& r, Args a) {
  PyObject* target = r.field(a[0], wrappers.target_offset)->real;
  return r.refuse(Reason::Disabled, PyFunction_Check(target) ? qualified_name(target) : "");
}

Coroutine new_exception(Recorder& r, Args a) {
  if (!a[0]->is_class()) return r.raise(PyExc_TypeError);
  return r.make(a[0]->as_class());
}

// A new exception's arguments are left out of the model, which therefore cannot rebuild it.
Coroutine init_exception(Recorder& r, Args a) {
  return a[0]->is_shared() ? r.unsupported("initialising it again", a[0]) : r.none();
}

// Such as `dict.keys(ordered)`, which goes by the dict's own order and leaves the other as it is.
bool bypasses_order(PyObject* method, const Value* receiver) {
  return PyDescr_TYPE(method) == &PyDict_Type && receiver->is_ordered_dict() &&
         cpython::type_lookup(&PyODict_Type, nullptr, PyDescr_NAME(method)) != method &&
         PyDescr_NAME(method) != SLIPSTREAM_NAME("__getattribute__");
}

bool is_exception_class(PyObject* object) { return object && PyExceptionClass_Check(object); }

Coroutine access_attribute(Recorder& r, Args a) {
  PyObject* slot = PyDescr_NAME(a.callee);
  PyObject* name = a.size() > 1 ? r.name(a[1]) : nullptr;
  if (name == nullptr) return r.unsupported("naming an attribute", a.positional.back());
  if (slot == SLIPSTREAM_NAME("__getattribute__")) {
    return builtin_get_attribute(r, a.callee, a[0], name);
  }
  return builtin_set_attribute(r, a.callee, a[0], name, a.find(2));
}

Model method_model(PyObject* descriptor) {
  PyObject* name = PyDescr_NAME(descriptor);
  PyTypeObject* owner = PyDescr_TYPE(descriptor);
  if (Py_IS_TYPE(descriptor, &PyWrapperDescr_Type)) {
    if (name == SLIPSTREAM_NAME("__getattribute__") || name == SLIPSTREAM_NAME("__setattr__") ||
        name == SLIPSTREAM_NAME("__delattr__")) {
      return access_attribute;
    }
    if (name == SLIPSTREAM_NAME("__init__") && is_exception_class(cpython::as_object(owner))) {
      return init_exception;
    }
  }
  return Heap::is_literal_type(owner) || owner == &PySlice_Type ? fold_method : nullptr;
}

Model function_model(PyObject* function) {
  PyObject* self = as<PyCFunctionObject>(function)->m_self;
  if (self == math_module) return fold;
  const bool is_new = std::string_view(as<PyCFunctionObject>(function)->m_ml->ml_name) == "__new__";
  if (is_new && PyType_Check(self) && is_named_result(as<PyTypeObject>(self)))
    return new_named_result;
  return is_new && is_exception_class(self) ? new_exception : nullptr;
}

// A C method that was bound before the call, such as `keyword.iskeyword`.
Coroutine call_bound(Recorder& r, Value* callee, Args a) {
  auto* function = as<PyCFunctionObject>(callee->real);
  const Ref name = Ref::steal(PyUnicode_InternFromString(function->m_ml->ml_name));
  PyObject* found = cpython::type_lookup(Py_TYPE(function->m_self), nullptr, name.get());
  if (found == nullptr || !Py_IS_TYPE(found, &PyMethodDescr_Type) ||
      as<PyMethodDescrObject>(found)->d_method != function->m_ml ||
      (!rows.contains(found) && method_model(found) == nullptr)) {
    return r.refuse(Reason::NoModel, qualified_name(callee->real));
  }
  r.pin(callee);
  Value* self = r.field(callee, offsetof(PyCFunctionObject, m_self));
  return call_model(r, r.constant(found), std::move(a).after(self));
}

}  // namespace

std::string qualified_name(PyObject* callable) {
  const Ref name = Ref::steal(PyObject_GetAttrString(callable, "__qualname__"));
  const std::string text = cpython::text(name.get());
  return text.starts_with("pybind11_") ? text.substr(text.rfind('.') + 1) : text;
}

std::string name_of(PyObject* callable) {
  if (PyType_Check(callable)) return as<PyTypeObject>(callable)->tp_name;
  if (PyCFunction_Check(callable)) return as<PyCFunctionObject>(callable)->m_ml->ml_name;
  const std::array kinds{&PyWrapperDescr_Type, &PyMethodDescr_Type, &PyClassMethodDescr_Type,
                         &PyGetSetDescr_Type, &PyMemberDescr_Type};
  return std::ranges::count(kinds, Py_TYPE(callable)) != 0 ? cpython::text(PyDescr_NAME(callable))
                                                           : "";
}

PyObject* resolve(std::string_view path) {
  const std::string module(path.substr(0, path.find(':')));
  // Our own module is still being imported when the rows are loaded.
  Ref object = module == PyModule_GetName(wrappers.module)
                   ? Ref::borrow(wrappers.module)
                   : Ref::steal(PyImport_ImportModule(module.c_str()));
  for (std::size_t end = module.size(); object && end != std::string_view::npos;) {
    const std::size_t start = end + 1;
    end = path.find('.', start);
    const std::string name(path.substr(start, end - start));
    object = PyType_Check(object.get())
                 ? Ref::borrow(PyDict_GetItemString(
                       cpython::type_dict(as<PyTypeObject>(object.get())), name.c_str()))
                 : Ref::steal(PyObject_GetAttrString(object.get(), name.c_str()));
  }
  PyErr_Clear();
  if (object && Py_IS_TYPE(object.get(), &PyStaticMethod_Type))
    object = Ref::steal(PyObject_GetAttrString(object.get(), "__func__"));
  const bool is_wrapped = object && PyInstanceMethod_Check(object.get());  // by pybind11
  return is_wrapped ? PyInstanceMethod_GET_FUNCTION(object.get()) : object.get();
}

bool load_models(const Wrappers& own) {
  wrappers = own;
  math_module = PyImport_ImportModule("math");
  lru_cache_type = as<PyTypeObject>(resolve("functools:_lru_cache_wrapper"));
  partial_type = as<PyTypeObject>(resolve("functools:partial"));
  const auto add = [](PyObject* callable, const Row& row) {
    // A name may stand for Python code instead: a patch, or PyTorch's stub for a missing device.
    if (callable == nullptr || !Heap::is_static(callable)) return;
    if (PyType_Check(callable) &&
        !PyType_HasFeature(as<PyTypeObject>(callable), Py_TPFLAGS_IMMUTABLETYPE)) {
      return;
    }
    rows.emplace(Py_NewRef(callable), row);
  };
  for (const std::span<const Row> table :
       {builtin_rows(), object_rows(), iterator_rows(), sequence_rows(), dict_rows(), set_rows(),
        state_rows(), task_rows(), autograd_rows(), gradient_rows(), transform_rows(),
        autocast_rows(), subclass_rows(), deque_rows(), frame_rows()}) {
    for (const Row& row : table) add(resolve(row.path), row);
  }
  PyObject* call_name = SLIPSTREAM_NAME("__call__");
  add(cpython::type_lookup(own.compiled, nullptr, call_name), {"", call_compiled, 1, kAny, true});
  add(cpython::type_lookup(own.disabled, nullptr, call_name), {"", call_disabled, 1, kAny, true});
  return math_module != nullptr;
}

Value* wrapped_by(Recorder& r, Value* object) {
  const bool is_wrapper = PyType_IsSubtype(object->type, wrappers.compiled) != 0 ||
                          PyType_IsSubtype(object->type, wrappers.disabled) != 0;
  return is_wrapper ? r.field(object, wrappers.target_offset) : nullptr;
}

bool has_model(PyObject* callable) { return rows.contains(callable); }

bool binds_like_function(PyTypeObject* type) {
  return (PyType_HasFeature(type, Py_TPFLAGS_METHOD_DESCRIPTOR) && type != &PyMethodDescr_Type &&
          type != &PyWrapperDescr_Type) ||
         type == lru_cache_type || (cpython::kPartialsBind && type == partial_type);
}

Coroutine call_model(Recorder& r, Value* callee, Args a) {
  if (callee->origin != Origin::Constant) return call_bound(r, callee, std::move(a));
  PyObject* callable = a.callee = callee->real;
  const bool is_method =
      callee->type == &PyMethodDescr_Type || callee->type == &PyWrapperDescr_Type;
  if (is_method && (a.size() == 0 || !PyType_IsSubtype(a[0]->type, PyDescr_TYPE(callable)))) {
    return r.raise(PyExc_TypeError);
  }
  if (is_method && a[0]->is_view() && PyDescr_NAME(callable) == SLIPSTREAM_NAME("__len__"))
    return length(r, a[0]);
  if (is_method && bypasses_order(callable, a[0])) return r.unsupported("a method of dict", a[0]);
  if (const auto found = rows.find(callable); found != rows.end()) {
    const Row& row = found->second;
    if (a.size() >= row.least && a.size() <= row.most && (row.keywords || a.keywords.empty())) {
      return row.model(r, std::move(a));
    }
    return r.refuse(Reason::NoModel, qualified_name(callable) + ", with these arguments");
  }
  Model model = is_method ? method_model(callable) : nullptr;
  if (PyCFunction_Check(callable)) model = function_model(callable);
  if (model != nullptr) return model(r, std::move(a));
  if (model = tensor_model(callable); model != nullptr)
    return call_tensor_model(r, model, std::move(a));
  return r.refuse(Reason::NoModel, qualified_name(callable));
}

Coroutine returns_none(Recorder& r, Args /*a*/) { return r.none(); }

}  // namespace slipstream::record
