#include "guards/reading.h"

#include <algorithm>

#include "cpython/objects.h"

namespace slipstream::guards {
namespace {

bool is_past_end(const Step& step, PyObject* const* slots) {
  return step.source == Source::Item && step.number >= Py_SIZE(slots[step.from]);
}

}  // namespace

bool reads_contents(const Step& step) {
  if (step.source != Source::Slot) return step.source != Source::InstanceDict;
  return step.test == Test::Length || step.test == Test::Entries || step.test == Test::Contains;
}

void Reading::add_object(PyObject* object) {
  words.push_back(reinterpret_cast<std::uintptr_t>(object));
  if (object != nullptr) objects.push_back(cpython::Ref::borrow(object));
}

PyObject* Reading::add(const Step& step, PyObject* const* slots) {
  if (step.test >= Test::Signature) return nullptr;
  PyObject* object = is_past_end(step, slots) ? nullptr : fetch(step, slots);
  add_object(object);
  if (object == nullptr) return nullptr;
  words.push_back(reinterpret_cast<std::uintptr_t>(Py_TYPE(object)));
  if (step.test == Test::Length) {
    words.push_back(length(object));
  } else if (step.test == Test::Entries) {
    std::vector<PyObject*> entries(2 * length(object));
    cpython::list_entries(object, entries.data());
    for (PyObject* entry : entries) add_object(entry);
  } else if (step.test == Test::Tensor || step.test == Test::Contains ||
             step.test == Test::Returns) {
    words.push_back(run({&step, 1}, {}, const_cast<PyObject**>(slots)) ? 1 : 0);
  }
  return object;
}

void Reading::add(const Program& program, const Call& call, std::span<PyObject*> slots) {
  for (const Step& step : program.steps) {
    if (step.test == Test::Signature) {
      slots[0] = call.target;
      std::copy_n(call.args, call.size(), slots.begin() + 1);
    }
    if (step.from != kNoSlot && slots[step.from] == nullptr) continue;
    PyObject* object = add(step, slots.data());
    if (object == nullptr) continue;
    if (step.test == Test::HasType) {
      slots[step.into] = cpython::as_object(Py_TYPE(object)) == step.expected ? object : nullptr;
    } else if (step.test == Test::Entries && length(object) == step.count) {
      cpython::list_entries(object, slots.data() + step.into);
    } else if (step.test == Test::Tensor) {
      words.push_back(bridge::version_of(bridge::unwrap(object)));
    }
  }
}

}  // namespace slipstream::guards
