#include "guards/step.h"

#include <algorithm>

#include "cpython/objects.h"
#include "cpython/ref.h"
#include "cpython/sets.h"
#include "guards/literal.h"

namespace slipstream::guards {
namespace {

using cpython::Ref;

PyObject* dict_item(PyObject* dict, PyObject* key) {
  PyObject* item = PyDict_GetItemWithError(dict, key);
  if (item == nullptr) PyErr_Clear();
  return item;
}

PyObject* item_from_end(PyObject* list, Py_ssize_t index) {
  index += PyList_GET_SIZE(list);
  return index >= 0 ? PyList_GET_ITEM(list, index) : nullptr;
}

PyObject* type_attribute(const Step& step) {
  if (step.version == 0 || step.version != cpython::type_version(step.type)) {
    step.found = cpython::type_lookup(step.type, step.after, step.key);
    step.version = cpython::type_version(step.type);
  }
  return step.found;
}

PyObject* context_value(PyObject* variable, bool with_default) {
  PyObject* unset = with_default ? nullptr : variable;  // no variable is its own value
  PyObject* value = nullptr;
  if (PyContextVar_Get(variable, unset, &value) < 0) PyErr_Clear();
  Py_XDECREF(value);  // the context or the variable still holds it
  return value == unset ? nullptr : value;
}

bool returns(PyObject* function, const Step& step) {
  const cpython::PausedCollector no_finalisers;
  const Ref result = Ref::steal(PyObject_Call(function, step.key, nullptr));
  if (!result) PyErr_Clear();
  return result && same_literal(result.get(), step.expected);
}

bool signature(const Step& step, const Call& call, PyObject** slots) {
  const bool no_keywords = call.size() == call.positional;
  if (call.positional != step.count || call.state != step.detail->state ||
      !(no_keywords ? step.key == nullptr : same_literal(call.keyword_names, step.key))) {
    return false;
  }
  slots[0] = call.target;
  for (Py_ssize_t i = 0; i < call.size(); ++i) slots[i + 1] = call.args[i];
  return true;
}

bool distinct(const std::vector<Slot>& which, PyObject* const* slots) {
  static std::vector<PyObject*> objects;  // the GIL guards it
  objects.clear();
  for (const Slot slot : which) objects.push_back(slots[slot]);
  std::ranges::sort(objects);
  return std::ranges::adjacent_find(objects) == objects.end();
}

[[gnu::always_inline]] inline PyObject* fetch_inline(const Step& step, PyObject* const* slots) {
  switch (step.source) {
    case Source::Slot: return slots[step.from];
    case Source::Constant: return step.key;
    case Source::Field: return cpython::field_at(slots[step.from], step.number);
    case Source::Item:
      if (step.number < 0) return item_from_end(slots[step.from], step.number);
      return PyList_Check(slots[step.from]) ? PyList_GET_ITEM(slots[step.from], step.number)
                                            : PyTuple_GET_ITEM(slots[step.from], step.number);
    case Source::DictItem: return dict_item(slots[step.from], step.key);
    case Source::InstanceDict: return cpython::instance_dict(slots[step.from]);
    case Source::OwnAttribute: {
      PyObject* dict = cpython::existing_instance_dict(slots[step.from]);
      return dict != nullptr ? dict_item(dict, step.key) : nullptr;
    }
    case Source::TypeAttribute: return type_attribute(step);
    case Source::Gradient: return bridge::gradient_of(slots[step.from]);
    case Source::PlainLeaf: return bridge::is_plain_leaf(slots[step.from]) ? Py_None : nullptr;
    case Source::History: return bridge::has_history(slots[step.from]) ? Py_None : nullptr;
    case Source::FunctionMode: return bridge::only_function_mode();
    case Source::ContextValue: return context_value(slots[step.from], step.number != 0);
  }
  return nullptr;
}

[[gnu::always_inline]] inline bool passes(const Step& step, const Call& call, PyObject** slots) {
  if (step.test >= Test::Signature) {
    if (step.test == Test::Signature) return signature(step, call, slots);
    return step.test == Test::Distinct ? distinct(step.detail->slots, slots)
                                       : step.detail->registrations.hold();
  }
  PyObject* object = fetch_inline(step, slots);
  if (object == nullptr) return step.test == Test::Absent || step.test == Test::Inert;
  switch (step.test) {
    case Test::Inert: return Py_TYPE(object)->tp_finalize == nullptr;
    case Test::HasType:
      slots[step.into] = object;
      return cpython::as_object(Py_TYPE(object)) == step.expected;
    case Test::Is: return object == step.expected;
    case Test::Equals: return object == step.expected || same_literal(object, step.expected);
    case Test::SameAs: return object == slots[step.count];
    case Test::NotSameAs: return object != slots[step.count];
    case Test::Tensor: return bridge::tensor_matches(object, *step.detail->tensor);
    case Test::Length: return length(object) == step.count;
    case Test::Entries:
      return length(object) == step.count && cpython::list_entries(object, slots + step.into);
    case Test::Layout: return cpython::has_layout(object, step.expected);
    case Test::Contains: {
      const int found = PySet_Contains(object, step.key);
      if (found < 0) PyErr_Clear();
      return found == step.count;
    }
    case Test::Returns: return returns(object, step);
    default: return false;
  }
}

bool same_detail(const Detail* a, const Detail* b) {
  if (a == nullptr || b == nullptr) return a == b;
  return a->state == b->state && a->slots == b->slots && a->registrations == b->registrations &&
         (a->tensor == nullptr || bridge::same_type(*a->tensor, *b->tensor));
}

}  // namespace

bool Step::operator==(const Step& other) const {
  // Equal literals will do, except where a step gives out or tests an object's identity.
  const bool by_identity = source == Source::Constant || test == Test::Is;
  return source == other.source && test == other.test && from == other.from && into == other.into &&
         number == other.number && count == other.count && type == other.type &&
         after == other.after && same_literal(key, other.key) &&
         same_literal(expected, other.expected) && same_detail(detail.get(), other.detail.get()) &&
         (!by_identity || (key == other.key && expected == other.expected));
}

Py_ssize_t length(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  if (PyTuple_Check(container) || PyList_Check(container)) return Py_SIZE(container);
  return cpython::as<PySetObject>(container)->used;
}

PyObject* fetch(const Step& step, PyObject* const* slots) { return fetch_inline(step, slots); }

bool run(std::span<const Step> steps, const Call& call, PyObject** slots) {
  for (const Step& step : steps) {  // NOLINT(readability-use-anyofallof): it must be inlined
    if (!passes(step, call, slots)) return false;
  }
  return true;
}

bool Program::passes(const Call& call) const {
  std::vector<PyObject*> scratch(slots);
  return run(steps, call, scratch.data());
}

bool Program::lost_an_operator() const {
  return std::ranges::any_of(steps, [](const Step& step) {
    return step.test == Test::Registered && step.detail->registrations.lost_an_operator();
  });
}

}  // namespace slipstream::guards
