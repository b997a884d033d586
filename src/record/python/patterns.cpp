// The instructions of a `match` statement.
#include "record/models/models.h"
#include "record/python/protocols.h"

namespace slipstream::record {

Coroutine match_class(Recorder& r, Values operands, int positional) {
  Value* subject = operands[0];
  Value* type = operands[1];
  if (!type->is_class()) co_return r.unsupported("matching it as a class", type);
  Value* fits = co_await is_instance(r, subject, type);
  if (!fits->is_true()) co_return r.none();
  Values found;
  Values names;
  if (positional != 0) {
    Value* declared = co_await find_attribute(r, type, SLIPSTREAM_NAME("__match_args__"));
    if (declared == r.nothing() && positional == 1 &&
        PyType_HasFeature(type->as_class(), _Py_TPFLAGS_MATCH_SELF)) {
      found.push_back(subject);  // as in `int(count)`
    } else if (declared->type == &PyTuple_Type && r.size(declared) >= positional) {
      for (int index = 0; index < positional; ++index) names.push_back(r.item(declared, index));
    } else {
      co_return r.raise(PyExc_TypeError);
    }
  }
  for (Value* name : r.items(operands[2])) names.push_back(name);
  for (Value* name : names) {
    if (r.name(name) == nullptr) co_return r.raise(PyExc_TypeError);
    Value* attribute = co_await find_attribute(r, subject, r.name(name));
    if (attribute == r.nothing()) co_return r.none();
    found.push_back(attribute);
  }
  co_return r.make_tuple(std::move(found));
}

// Registering a class with `Sequence` or `Mapping` sets its flag.
Value* has_pattern_flag(Recorder& r, Value* subject, unsigned long flag) {
  static PyObject* const registrations = resolve("_abc:get_cache_token");
  if (!subject->has_flag(Py_TPFLAGS_IMMUTABLETYPE)) r.query(registrations, {});
  return r.boolean(subject->has_flag(flag));
}

Coroutine match_keys(Recorder& r, Value* subject, Value* keys) {
  Values found;
  if (r.size(keys) == 0) co_return r.make_tuple(found);
  Value* get = co_await get_attribute(r, subject, SLIPSTREAM_NAME("get"));
  Value* missing = r.make(&PyBaseObject_Type, Form::Plain, cpython::as_object(&PyBaseObject_Type));
  const Values wanted = r.items(keys);
  for (Value* key : wanted) {
    if (!r.is_literal(key)) co_return r.unsupported("as the key of a pattern", key);
    Value* item = co_await call(r, get, args(key, missing));
    if (item == missing) co_return r.none();
    found.push_back(item);
  }
  co_return r.make_tuple(std::move(found));
}

}  // namespace slipstream::record
