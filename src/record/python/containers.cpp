// The contents of lists, tuples, dicts and sets, whether the call made them or found them.
#include <algorithm>
#include <new>

#include "cpython/objects.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;
using guards::Source;
using guards::Test;
using trace::Action;

namespace {

Ref checked(PyObject* object) {
  if (object == nullptr) throw std::bad_alloc();
  return Ref::steal(object);
}

PyObject* method(PyTypeObject* type, PyObject* name) {
  return cpython::type_lookup(type, nullptr, name);
}

}  // namespace

// Whether a guard can look the key up in a real dict: it is the same on each replay, and hashing
// and comparing it run no Python code.
bool Heap::is_plain_key(Value* key) {
  if (key->type == &PyTuple_Type) {
    const Nested nested(*this);
    return !refused() &&
           std::ranges::all_of(items(key), [&](Value* item) { return is_plain_key(item); });
  }
  if (key->is_class()) return key->type->tp_hash == PyType_Type.tp_hash;
  if (key->real != nullptr && is_nan(key->real)) return false;
  if (key->origin == Origin::Constant) return true;
  if (is_literal_type(key->type)) return key->form != Form::Identity;
  return is_scalar_subclass(key) &&
         lookup(key->type, SLIPSTREAM_NAME("__hash__"))->type == &PyWrapperDescr_Type &&
         lookup(key->type, SLIPSTREAM_NAME("__eq__"))->type == &PyWrapperDescr_Type;
}

Sequence& Heap::sequence(Value* value) {
  if (value->sequence) return *value->sequence;
  Sequence& sequence = *(value->sequence = std::make_unique<Sequence>());
  if (value->real == nullptr) return sequence;
  sequence.original = Py_SIZE(value->real);
  sequence.items.resize(sequence.original);
  if (is_literal_type(value->type)) pin(value);
  sequence.measured = value->origin == Origin::Constant || is_literal_type(value->type);
  return sequence;
}

Py_ssize_t Heap::size(Value* container) {
  const auto guard_length = [&](Py_ssize_t length) {
    if (container->variable) site_for(Purpose::PinLength);
    emit({.test = Test::Length,
          .from = container->slot,
          .count = static_cast<int>(length),
          .pins = container->variable});
  };
  if (container->is_tuple() || container->is_list()) {
    Sequence& own = sequence(container);
    if (!std::exchange(own.measured, true)) guard_length(own.original);
    return std::ssize(own.items);
  }
  Table& own = table(container);
  if (!own.writes.empty()) complete(container);
  if (own.complete || std::exchange(own.measured, true)) return own.size;
  PyObject* real = container->real;
  own.size = PyDict_Check(real) ? PyDict_GET_SIZE(real) : PySet_GET_SIZE(real);
  if (container->origin == Origin::Outside) guard_length(own.size);
  return own.size;
}

Value* Heap::item(Value* sequence, Py_ssize_t index) {
  size(sequence);
  Value*& item = sequence->sequence->items[index];
  if (item != nullptr) return item;
  // So far the call has at most appended, so the real item is still the one from before the call.
  if (sequence->origin == Origin::Constant || is_literal_type(sequence->type)) {
    return item = constant(PyTuple_GET_ITEM(sequence->real, index));
  }
  return item = load(
             {.source = Source::Item, .from = sequence->slot, .number = static_cast<int>(index)});
}

const Values& Heap::items(Value* sequence) {
  static const Values no_items;
  for (Py_ssize_t index = 0; index < size(sequence); ++index) {
    if (sequence->sequence->items[index] != nullptr) continue;
    if (!spend()) return no_items;
    item(sequence, index);
  }
  return sequence->sequence->items;
}

void Heap::append(Value* list, Value* item) {
  touch(list);
  sequence(list).items.push_back(item);
  if (!list->is_shared()) return;
  list->written = true;
  store({.action = Action::Append, .operands = {list, item}});
}

void Heap::replace_items(Value* list, Values items) {
  touch(list);
  size(list);
  if (list->is_shared()) {
    for (Value* old : this->items(list)) check_droppable(old);
    list->written = true;
    epoch().removes |= items.size() < list->sequence->items.size();
    Value* set_item = constant(method(&PyList_Type, SLIPSTREAM_NAME("__setitem__")));
    store({.operands = {set_item, list, make_slice({none()}), make_tuple(items)}});
  }
  list->sequence->items = std::move(items);
}

Table& Heap::table(Value* value) {
  if (!value->table) {
    value->table = std::make_unique<Table>();
    value->table->positions = checked(PyDict_New());
    value->table->complete = value->table->measured = value->origin == Origin::Made;
    if (value->table->complete && value->is_set()) value->table->twin = checked(PySet_New(nullptr));
  }
  return *value->table;
}

PyObject* Heap::identity_marker(Value* value, std::unordered_map<Value*, Ref>& markers) {
  value->distinct = true;
  Ref& marker = markers[value];
  if (!marker) marker = checked(PyObject_CallNoArgs(as_object(&PyBaseObject_Type)));
  return marker.get();
}

// An object that is equal to another key's stand-in exactly when the keys are equal.
Ref Heap::stand_in(Value* key) {
  if (key->type == &PyTuple_Type) {
    const Nested nested(*this);
    const Values parts = refused() ? Values() : items(key);
    Ref tuple = checked(PyTuple_New(std::ssize(parts)));
    for (Py_ssize_t i = 0; i < std::ssize(parts); ++i) {
      PyTuple_SET_ITEM(tuple.get(), i, stand_in(parts[i]).release());
    }
    return tuple;
  }
  if (is_plain_key(key)) return Ref::borrow(pin(key));
  if (key->form == Form::Identity) return Ref::borrow(identity_marker(key->parts[0], id_markers_));
  PyObject* by_identity = method(&PyBaseObject_Type, SLIPSTREAM_NAME("__eq__"));
  if (!key->is_tensor() && !lookup(key->type, SLIPSTREAM_NAME("__eq__"))->is(by_identity)) {
    unsupported("a key that has its own __eq__", key);
  }
  return Ref::borrow(identity_marker(key, key_markers_));
}

Table::Entry* Heap::entry(Table& table, PyObject* stand_in) {
  PyObject* position = PyDict_GetItemWithError(table.positions.get(), stand_in);
  if (position != nullptr) return &table.entries[PyLong_AsSsize_t(position)];
  if (PyErr_Occurred() != nullptr) refuse(Reason::UnsupportedObject, "a key that cannot be hashed");
  return nullptr;
}

bool Heap::put(Table& table, Value* key, Value* value) {
  const Ref name = stand_in(key);
  Table::Entry* known = entry(table, name.get());
  if (refused()) return false;
  const bool was_present = known != nullptr && known->value != nullptr;
  if (table.complete) table.size += (value != nullptr ? 1 : 0) - (was_present ? 1 : 0);
  if (was_present) {
    known->value = value;
    return value == nullptr;
  }
  if (table.complete && value == nullptr) return false;
  const Ref position = checked(PyLong_FromSize_t(table.entries.size()));
  if (PyDict_SetItem(table.positions.get(), name.get(), position.get()) < 0) throw std::bad_alloc();
  table.entries.push_back({key, value});
  return value != nullptr;
}

Value* Heap::find(Value* table, Value* key) {
  Table& own = this->table(table);
  if (table->origin != Origin::Made && key->form == Form::Identity) {
    return unsupported("looking up an id() in an older container", table);
  }
  if (!own.complete && !is_plain_key(key)) complete(table);
  const Ref name = stand_in(key);
  if (const Table::Entry* known = entry(own, name.get())) return known->value;
  if (own.complete || refused()) return nullptr;
  Value* value = nullptr;
  if (table->is_dict()) {
    value = load({.source = Source::DictItem, .from = table->slot, .key = name.get()});
  } else {
    const int present = PySet_Contains(table->real, name.get());
    if (table->origin == Origin::Outside) {
      emit({.test = Test::Contains, .from = table->slot, .count = present, .key = name.get()});
    }
    value = present == 1 ? key : nullptr;
  }
  put(own, key, value);
  return value;
}

void Heap::assign(Value* table, Value* key, Value* value) {
  touch(table);
  Table& own = this->table(table);
  if (key->form == Form::Identity) {
    // Equal literals may or may not be one object on replay.
    Value* subject = key->parts[0];
    if (table->origin != Origin::Made || (subject->real != nullptr && is_literal(subject))) {
      unsupported("storing under an id()", subject);
    }
  }
  if (!own.complete && !is_plain_key(key)) complete(table);
  if (!table->is_dict()) write_to_twin(table, key, value != nullptr);
  Value* replaced = nullptr;
  if (table->is_shared()) {
    const Ref name = stand_in(key);
    if (const Table::Entry* known = entry(own, name.get())) {
      replaced = known->value;
      check_droppable(known->value);
      const auto is_number = [](const Value* each) {
        return each != nullptr && (each->type == &PyLong_Type || each->type == &PyFloat_Type);
      };
      if (is_number(value) && is_number(known->value) && known->value->origin == Origin::Outside) {
        recording_.rewritten.push_back(known->value->route);
      }
    } else if (!own.complete && table->is_dict() && !refused()) {
      check_droppable({.source = Source::DictItem, .from = table->slot, .key = name.get()});
    }
  }
  if (!own.complete) {
    if (own.writes.empty()) own.original = real_entries(table);
    own.writes.push_back({key, value});
  }
  if (put(own, key, value) && own.complete) ++table->key_changes;
  if (!table->is_shared()) return;
  table->written = true;
  epoch().removes |= value == nullptr;
  if (!table->is_dict()) {
    PyObject* name = value != nullptr ? SLIPSTREAM_NAME("add") : SLIPSTREAM_NAME("discard");
    return store({.operands = {constant(method(&PySet_Type, name)), table, key}});
  }
  PyTypeObject* base = table->is_ordered_dict() ? &PyODict_Type : &PyDict_Type;
  Store change{.operands = {table, key, value != nullptr ? value : none()}, .replaced = replaced};
  if (key->type == &PyUnicode_Type)
    change.item = value != nullptr ? Store::Item::Set : Store::Item::Removed;
  if (value != nullptr && base == &PyDict_Type) {
    change.action = Action::SetItem;
  } else {
    PyObject* name = value != nullptr ? SLIPSTREAM_NAME("__setitem__") : SLIPSTREAM_NAME("pop");
    change.operands.insert(change.operands.begin(), constant(method(base, name)));
  }
  store(std::move(change));
}

std::vector<Ref> Heap::real_entries(Value* value) {
  PyObject* real = value->real;
  std::vector<PyObject*> objects(PyDict_Check(real) ? 2 * PyDict_GET_SIZE(real)
                                                    : PySet_GET_SIZE(real));
  if (!cpython::list_entries(real, objects.data())) {
    unsupported("keys other than strings and integers", value);
    return {};
  }
  std::vector<Ref> entries;
  entries.reserve(objects.size());
  for (PyObject* object : objects) entries.push_back(Ref::borrow(object));
  return entries;
}

void Heap::complete(Value* value) {
  Table& own = table(value);
  if (own.complete) return;
  const Table partial =
      std::exchange(own, {.positions = checked(PyDict_New()), .layout = own.layout});
  const std::vector<Ref> before = partial.writes.empty() ? real_entries(value) : partial.original;
  const std::size_t width = value->is_dict() ? 2 : 1;
  if (refused()) return;
  const guards::Slot first = epoch().guards.slots;
  const bool guarded = value->origin == Origin::Outside;
  if (guarded) {
    for (const Ref& object : before) {
      const guards::Slot slot = new_slot(object.get());
      if (unsteady_.contains(value->slot)) unsteady_.insert(slot);
    }
    emit({.test = Test::Entries,
          .from = value->slot,
          .into = first,
          .count = static_cast<int>(before.size() / width)});
  }
  const auto at = [&](std::size_t index) {
    if (!guarded) return constant(before[index].get());
    return loaded({.from = first + static_cast<guards::Slot>(index)}, before[index].get());
  };
  for (std::size_t index = 0; index < before.size() && spend(); index += width) {
    Value* key = at(index);
    put(own, key, width == 2 ? at(index + 1) : key);
  }
  for (const auto& [key, item] : partial.writes) value->key_changes += put(own, key, item) ? 1 : 0;
}

const std::vector<Table::Entry>& Heap::all_entries(Value* table) {
  complete(table);
  return table->table->entries;
}

std::vector<Table::Entry> Heap::entries(Value* table) {
  std::vector<Table::Entry> present = all_entries(table);
  std::erase_if(present, [](const Table::Entry& entry) { return entry.value == nullptr; });
  return present;
}

bool Heap::is_current(Value* iterator) {
  Value* walked = iterator->parts[0]->viewed();
  if (!table(walked).writes.empty()) complete(walked);
  return walked->key_changes == iterator->key_changes;
}

}  // namespace slipstream::record
