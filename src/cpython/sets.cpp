#include "cpython/sets.h"

#include <algorithm>
#include <new>
#include <span>

namespace slipstream::cpython {
namespace {

enum State : char { kFree, kLeft, kUsed };

std::span<const setentry> slots_of(PyObject* set) {
  const auto* own = as<PySetObject>(set);
  return {own->table, static_cast<std::size_t>(own->mask) + 1};
}

// No object has the hash -1.
char state_of(const setentry& slot) {
  if (slot.key == nullptr) return kFree;
  return slot.hash == -1 ? kLeft : kUsed;
}

}  // namespace

bool fill_like(PyObject* set, PyObject* model) {
  auto* own = as<PySetObject>(set);
  const std::span<const setentry> slots = slots_of(model);
  setentry* table = slots.size() > PySet_MINSIZE ? PyMem_New(setentry, slots.size()) : own->table;
  if (table == nullptr) {
    PyErr_NoMemory();
    return false;
  }
  std::ranges::copy(slots, table);
  for (const setentry& slot : slots) {
    if (state_of(slot) == kUsed) Py_INCREF(slot.key);
  }
  own->table = table;
  own->mask = as<PySetObject>(model)->mask;
  own->fill = as<PySetObject>(model)->fill;
  own->used = as<PySetObject>(model)->used;
  own->hash = -1;
  return true;
}

Ref exact_copy(PyObject* set) {
  Ref copy = Ref::steal(PySet_New(nullptr));
  if (!copy || !fill_like(copy.get(), set)) throw std::bad_alloc();
  return copy;
}

Ref layout_of(PyObject* set) {
  const std::span<const setentry> slots = slots_of(set);
  Ref layout = Ref::steal(PyBytes_FromStringAndSize(nullptr, std::ssize(slots)));
  if (!layout) throw std::bad_alloc();
  std::ranges::transform(slots, PyBytes_AS_STRING(layout.get()), state_of);
  return layout;
}

bool has_layout(PyObject* set, PyObject* layout) {
  const std::span<const char> states(PyBytes_AS_STRING(layout), PyBytes_GET_SIZE(layout));
  return std::ranges::equal(slots_of(set), states, {}, state_of);
}

bool same_table(PyObject* a, PyObject* b) {
  return std::ranges::equal(slots_of(a), slots_of(b), [](const setentry& x, const setentry& y) {
    return state_of(x) == state_of(y) && (x.key == nullptr || x.hash == y.hash);
  });
}

}  // namespace slipstream::cpython
