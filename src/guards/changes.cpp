#include "guards/changes.h"

#include "ir/hash.h"

namespace slipstream::guards {
namespace {

using ir::mix;

bool is_number(PyObject* object) { return PyLong_CheckExact(object) || PyFloat_CheckExact(object); }

bool is_size(PyObject* object) { return Py_IS_TYPE(object, bridge::torch_types().size); }

std::uint64_t hash_of(PyObject* key) {
  const bool is_plain = key != nullptr && (PyUnicode_CheckExact(key) || PyLong_CheckExact(key));
  return is_plain ? PyObject_Hash(key) : 0;
}

}  // namespace

void Routes::start(Slot slot, Route route) {
  if (std::cmp_greater_equal(slot, routes_.size())) routes_.resize(slot + 1);
  routes_[slot] = route;
}

void Routes::follow(const Step& step) {
  if (step.test == Test::Signature) {
    const Py_ssize_t keywords = step.key != nullptr ? PyTuple_GET_SIZE(step.key) : 0;
    for (Slot slot = 0; slot <= step.count + keywords; ++slot) {
      start(slot, mix(1 + step.number, slot <= step.count ? slot
                                                          : hash_of(PyTuple_GET_ITEM(
                                                                step.key, slot - step.count - 1))));
    }
  } else if (step.test == Test::Entries) {
    for (Slot part = 0; part < 2 * step.count; ++part) {
      start(step.into + part, mix((*this)[step.from], ~part));
    }
  } else if (step.test == Test::HasType && step.source != Source::Slot) {
    const Route from =
        step.from != kNoSlot ? (*this)[step.from] : reinterpret_cast<Route>(step.type);
    start(step.into, mix(mix(from, step.number + 1), hash_of(step.key)));
  }
}

void Changes::expect(const Call& call) {
  sizes = true;
  Routes routes;
  routes.follow({.test = Test::Signature,
                 .count = static_cast<int>(call.positional),
                 .key = call.keyword_names});
  for (Slot slot = 1; call.frame == nullptr && slot <= call.size(); ++slot) {
    if (is_number(call.args[slot - 1])) numbers.insert(routes[slot]);
  }
}

Route Routes::to_frame_slot(std::size_t slot) { return mix(2, slot + 1); }

const Step* Changes::learn(const Program& program, const Call& call, PyObject** slots,
                           Routes routes) {
  const Step* first = nullptr;
  std::unordered_set<Slot> resized;
  for (const Step& step : program.steps) {
    routes.follow(step);
    if (step.source == Source::Item && resized.contains(step.from) &&
        step.number >= Py_SIZE(slots[step.from]))
      break;
    if (run({&step, 1}, call, slots)) continue;
    if (first == nullptr) first = &step;
    PyObject* found =
        step.source == Source::Slot && step.from != kNoSlot ? slots[step.from] : nullptr;
    if (found == nullptr) break;
    if (step.test == Test::Tensor && bridge::differs_only_in_sizes(found, *step.detail->tensor)) {
      sizes = true;
      continue;
    }
    const bool is_length =
        step.test == Test::Length && (PyList_CheckExact(found) || PyTuple_CheckExact(found));
    if (!is_length && !(step.test == Test::Equals && (is_number(found) || is_size(found)))) break;
    if (is_length) resized.insert(step.from);
    if (!step.pins) numbers.insert(routes[step.from]);
  }
  return first;
}

}  // namespace slipstream::guards
