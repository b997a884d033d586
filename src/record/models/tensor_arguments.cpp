// The Python arguments of a tensor call: guards on them, and their other forms.
#include "record/models/tensors.h"

namespace slipstream::record {
namespace {

using cpython::Ref;

void admit(Recorder& r, Value* value) {
  const Heap::Nested nested(r);
  if (!r.spend()) return;
  if (value->is_any_tensor()) {
    // A shell that the call made has the sizes that it was given.
    if (r.tape().is_wrapper(r.tensor_id(value)) && !value->parts.empty())
      pin_numbers(r, value->parts[1]);
  } else if (value->type == &PySlice_Type) {
    for (const Py_ssize_t offset : kSliceFields) admit(r, r.field(value, offset));
  } else if (value->is_list() || value->is_tuple()) {
    for (Value* item : r.items(value)) admit(r, item);
  } else if (is_number(value) && r.varies(value) && r.term(value)) {
    return;
  } else if (r.is_literal(value) || value->origin == Origin::Constant ||
             Heap::is_scalar_subclass(value)) {
    r.pin(value);
  } else {
    r.unsupported("an operator's argument", value);
  }
}

// Null, with the recording refused, if there is none.
Ref real_argument(Recorder& r, Value* value);

Ref real_tuple(Recorder& r, const Values& items) {
  Ref tuple = Ref::steal(PyTuple_New(std::ssize(items)));
  for (std::size_t i = 0; tuple && i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, real_argument(r, items[i]).release());
  }
  if (!tuple) r.refuse(Reason::Interrupted);
  return r.refused() ? Ref() : tuple;
}

Ref real_argument(Recorder& r, Value* value) {
  if (r.refused()) return {};
  if (value->is_list() || value->is_tuple()) return real_tuple(r, r.items(value));
  const bool is_result = value->origin == Origin::Made && value->tensor != kNoTensor;
  Ref real = is_result ? r.tape().object(value->tensor) : Ref::borrow(value->real);
  if (!real) r.unsupported("an operator's argument", value);
  return real;
}

}  // namespace

bool is_number(const Value* value) {
  return value->has_flag(Py_TPFLAGS_LONG_SUBCLASS) ||
         PyType_IsSubtype(value->type, &PyFloat_Type) || value->type == &PyComplex_Type;
}

void admit(Recorder& r, const Args& a) {
  for (Value* value : a.positional) admit(r, value);
  for (const Args::Keyword& keyword : a.keywords) admit(r, keyword.value);
}

void pin_layouts(Recorder& r, const Args& a) {
  for_each_leaf(r, a, [&](Value* leaf) {
    if (leaf->is_any_tensor()) r.tape().pin_layout(leaf->tensor);
  });
}

Given given(Recorder& r, Value* value) {
  using Kind = Given::Kind;
  if (value->is_any_tensor()) return {Kind::Tensor, value->tensor};
  if (const std::optional<Term> term = r.term(value)) return {.kind = Kind::Number, .term = *term};
  Values items;
  Given result{value->is_none()         ? Kind::None
               : value->is(Py_Ellipsis) ? Kind::Ellipsis
                                        : Kind::Other};
  if (value->type == &PySlice_Type) {
    result.kind = Kind::Slice;
    for (const Py_ssize_t offset : kSliceFields) items.push_back(r.field(value, offset));
  } else if (value->is_list() || value->is_tuple()) {
    result.kind = value->is_list() ? Kind::List : Kind::Tuple;
    items = r.items(value);
  }
  for (Value* item : items) result.items.push_back(given(r, item));
  return result;
}

RealArgs real_arguments(Recorder& r, const Args& a) {
  admit(r, a);
  RealArgs real{real_tuple(r, a.positional), Ref::steal(PyDict_New())};
  for (const auto& [name, value] : a.keywords) {
    const Ref object = real_argument(r, value);
    if (!object || !real.keywords || PyDict_SetItem(real.keywords.get(), name, object.get()) < 0) {
      r.refuse(Reason::Interrupted);
    }
  }
  return real;
}

}  // namespace slipstream::record
