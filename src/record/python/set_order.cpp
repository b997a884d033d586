// The order of a set's members. A set that the call makes has a twin: a real set that goes through
// the same operations. An outside set is its own twin, under a guard on its table.
#include <algorithm>
#include <new>

#include "cpython/objects.h"
#include "cpython/sets.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

PyObject* set_method(PyObject* name) { return cpython::type_lookup(&PySet_Type, nullptr, name); }

// A twin's members are hashed and compared in C, so only a lack of memory can stop this.
void apply(PyObject* name, const Ref& twin, PyObject* operand) {
  if (!Ref::steal(PyObject_CallFunctionObjArgs(set_method(name), twin.get(), operand, nullptr))) {
    throw std::bad_alloc();
  }
}

}  // namespace

bool Heap::has_plain_keys(Value* table) {
  return std::ranges::all_of(all_entries(table),
                             [&](const Table::Entry& entry) { return is_plain_key(entry.key); });
}

Ref Heap::twin_of(Value* set) {
  Table& own = table(set);
  if (set->origin == Origin::Made) return own.twin;
  // The interpreter has made the writes of earlier instructions, but not those of this one.
  if (!has_plain_keys(set) || own.size != PySet_GET_SIZE(set->real)) return {};
  if (set->origin == Origin::Outside && !std::exchange(own.layout_is_guarded, true)) {
    if (!own.layout) own.layout = cpython::layout_of(set->real);
    emit({.test = guards::Test::Layout, .from = set->slot, .expected = own.layout.get()});
  }
  return Ref::borrow(set->real);
}

void Heap::begin_set_write(Value* set) {
  touch(set);
  Table& own = table(set);
  if (set->origin == Origin::Outside && !own.layout) own.layout = cpython::layout_of(set->real);
}

void Heap::write_to_twin(Value* set, Value* member, bool present) {
  begin_set_write(set);
  Ref& twin = set->table->twin;
  if (!twin) return;
  if (is_plain_key(member)) {
    apply(present ? SLIPSTREAM_NAME("add") : SLIPSTREAM_NAME("discard"), twin,
          stand_in(member).get());
  } else if (present) {
    twin = {};
  }
}

std::optional<Values> Heap::members(Value* set) {
  Values members;
  for (const Table::Entry& entry : entries(set)) members.push_back(entry.key);
  if (members.size() < 2 || (set->origin != Origin::Made && !set->written)) return members;
  const Ref twin = twin_of(set);
  if (!twin || PySet_GET_SIZE(twin.get()) != std::ssize(members)) return std::nullopt;
  std::vector<PyObject*> ordered(members.size());
  cpython::list_entries(twin.get(), ordered.data());
  for (std::size_t i = 0; i < ordered.size(); ++i) {
    const Table::Entry* known = entry(*set->table, ordered[i]);
    if (known == nullptr || known->value == nullptr) return std::nullopt;
    members[i] = known->key;
  }
  return members;
}

// What `set.update` would treat as it treats `source`, and nothing else can change. Null if the
// order of `source` is not known.
Ref Heap::frozen_source(Value* source) {
  if (!source->is_dict()) {
    const Ref twin = twin_of(source);
    return twin ? cpython::exact_copy(twin.get()) : Ref();
  }
  if (!has_plain_keys(source)) return {};
  Ref dict = Ref::steal(PyDict_New());
  for (const Table::Entry& entry : entries(source)) {
    if (!dict || PyDict_SetItem(dict.get(), stand_in(entry.key).get(), Py_None) < 0) {
      throw std::bad_alloc();
    }
  }
  return dict;
}

// It makes room for all the new members at once, which adding them one by one does not.
void Heap::merge(Value* set, Value* source) {
  if (same(set, source) || size(source) == 0) return;
  const std::vector<Table::Entry> added = entries(source);
  const Ref frozen = frozen_source(source);
  if (refused()) return;
  begin_set_write(set);
  Ref& twin = set->table->twin;
  if (!frozen) twin = {};
  if (twin) apply(SLIPSTREAM_NAME("update"), twin, frozen.get());
  if (frozen && set->is_shared()) {
    store({.operands = {constant(set_method(SLIPSTREAM_NAME("update"))), set,
                        constant(frozen.get())}});
  }
  for (const Table::Entry& entry : added) assign(set, entry.key, entry.key);
}

void Heap::clear_set(Value* set) {
  const std::vector<Table::Entry> removed = entries(set);
  begin_set_write(set);
  for (const Table::Entry& entry : removed) assign(set, entry.key, nullptr);
  if (set->origin == Origin::Made) set->table->twin = Ref::steal(PySet_New(nullptr));
  if (!set->is_shared()) return;
  set->written = true;
  store({.operands = {constant(set_method(SLIPSTREAM_NAME("clear"))), set}});
}

void Heap::compact(Value* set) {
  const Ref& twin = table(set).twin;
  if (twin) apply(SLIPSTREAM_NAME("difference_update"), twin, SLIPSTREAM_NAME(""));
}

}  // namespace slipstream::record
