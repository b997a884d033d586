// Calling any Value.
#include "record/models/models.h"
#include "record/python/protocols.h"

namespace slipstream::record {
namespace {

// Whether binding it and calling the result is the same as passing `self` first.
bool takes_self_first(const Value* found) {
  return found->type == &PyFunction_Type || found->type == &PyMethodDescr_Type ||
         found->type == &PyWrapperDescr_Type;
}

Coroutine bind_and_call(Recorder& r, Value* found, Value* self, Args arguments) {
  Value* bound = co_await bind(r, found, self, self->type);
  co_return co_await tail(call(r, bound, std::move(arguments)));
}

}  // namespace

Coroutine call(Recorder& r, Value* callee, Args arguments) {
  const Heap::Nested nested(r);
  if (r.refused()) return nullptr;
  if (callee->type == &PyFunction_Type) return call_function(r, callee, std::move(arguments));
  if (callee->type == &PyMethod_Type) {
    Value* self = r.field(callee, offsetof(PyMethodObject, im_self));
    return call(r, r.field(callee, offsetof(PyMethodObject, im_func)),
                std::move(arguments).after(self));
  }
  if (callee->form == Form::Bound) {
    return call(r, callee->parts[0], std::move(arguments).after(callee->parts[1]));
  }
  const bool is_c_function = PyType_IsSubtype(callee->type, &PyCFunction_Type) != 0 ||
                             takes_self_first(callee) || callee->type == &PyClassMethodDescr_Type;
  if (is_c_function || (callee->is_class() && has_model(callee->real))) {
    return call_model(r, callee, std::move(arguments));
  }
  return call_special(r, callee, SLIPSTREAM_NAME("__call__"), std::move(arguments));
}

Coroutine call_special(Recorder& r, Value* found, Value* self, Args arguments) {
  if (takes_self_first(found)) return call(r, found, std::move(arguments).after(self));
  return bind_and_call(r, found, self, std::move(arguments));
}

Coroutine call_special(Recorder& r, Value* self, PyObject* name, Args arguments) {
  Value* found = r.lookup(self->type, name);
  if (found == nullptr) return r.raise(PyExc_TypeError);
  return call_special(r, found, self, std::move(arguments));
}

Coroutine call_method(Recorder& r, Value* object, PyObject* name, Args arguments) {
  Value* method = co_await get_attribute(r, object, name);
  co_return co_await tail(call(r, method, std::move(arguments)));
}

Coroutine construct(Recorder& r, Value* type, Args arguments) {
  Value* allocator = r.lookup(type->as_class(), SLIPSTREAM_NAME("__new__"));
  allocator = co_await bind(r, allocator, nullptr, type->as_class());
  Args with_type = arguments;
  Value* object = co_await call(r, allocator, std::move(with_type).after(type));
  if (!r.is_subtype(object->type, type->as_class())) co_return object;
  co_await tail(call_special(r, object, SLIPSTREAM_NAME("__init__"), std::move(arguments)), object);
  co_return object;
}

}  // namespace slipstream::record
