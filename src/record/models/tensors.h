// What the models of PyTorch's tensor functions and methods share.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "record/models/models.h"

namespace slipstream::record {

inline bool listed(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

// ---- tensor_arguments.cpp

bool is_number(const Value* value);

// Guards all that a binding could read from its arguments, except the numbers that vary.
void admit(Recorder& r, const Args& a);

// Calls `visit` on each tensor and number in an admitted argument.
template <class Visit>
void for_each_leaf(Recorder& r, Value* value, const Visit& visit) {
  if (value->type == &PySlice_Type) {
    for (const Py_ssize_t offset : kSliceFields) for_each_leaf(r, r.field(value, offset), visit);
  } else if (value->is_list() || value->is_tuple()) {
    for (Value* item : r.items(value)) for_each_leaf(r, item, visit);
  } else {
    visit(value);
  }
}

template <class Visit>
void for_each_leaf(Recorder& r, const Args& a, const Visit& visit) {
  for (Value* value : a.positional) for_each_leaf(r, value, visit);
  for (const Args::Keyword& keyword : a.keywords) for_each_leaf(r, keyword.value, visit);
}

template <class Arguments>
void pin_numbers(Recorder& r, const Arguments& a) {
  for_each_leaf(r, a, [&](Value* leaf) {
    if (leaf->variable) r.pin(leaf);
  });
}

void pin_layouts(Recorder& r, const Args& a);

// An admitted argument, as the tape needs it.
Given given(Recorder& r, Value* value);

struct RealArgs {
  cpython::Ref positional;
  cpython::Ref keywords;
};

// For the recorder's own use. It admits them first.
RealArgs real_arguments(Recorder& r, const Args& a);

// ---- tensor_metadata.cpp

// Whether the binding's answer follows from the tensor's guarded type.
bool is_metadata(std::string_view name);
Coroutine metadata(Recorder& r, Args a);

// ---- subclasses.cpp

// The pending event begins Python code that the binding has called for a `__torch_dispatch__`, or
// for a custom operator that is a composite.
Coroutine follow_dispatch(Recorder& r, const Args& a);

// ---- tensor_calls.cpp

// The Value for what a binding really returned.
Value* from_real(Recorder& r, PyObject* real, const Work& work);
// A function or method that does nothing but call the dispatcher.
Coroutine binding(Recorder& r, Args a);
// The same, with no look at its name or at what it is given.
Coroutine run_binding(Recorder& r, Args a);
Coroutine call_around_dispatcher(Recorder& r, Args a);

}  // namespace slipstream::record
