// Iterators. Those that the call makes are modelled by their parts and their position, from which
// a script can rebuild them half consumed.
#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/protocols.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

bool has_items(const Value* value) { return value->is_list() || value->is_tuple(); }

// For a list, a tuple, or a literal such as a range or a str.
Py_ssize_t sequence_size(Recorder& r, Value* sequence) {
  if (has_items(sequence)) return r.size(sequence);
  const Py_ssize_t size = PySequence_Size(r.pin(sequence));
  if (size < 0) r.unsupported("iterating", sequence);
  return size;
}

Value* sequence_item(Recorder& r, Value* sequence, Py_ssize_t index) {
  if (index < 0 || index >= sequence_size(r, sequence)) return r.nothing();
  if (has_items(sequence)) return r.item(sequence, index);
  return r.adopt(Ref::steal(PySequence_GetItem(sequence->real, index)));
}

Value* as_viewed(Recorder& r, Form form, const Table::Entry& entry) {
  if (form == Form::Items) return r.make_tuple({entry.key, entry.value});
  return form == Form::ValuesView ? entry.value : entry.key;
}

Value* viewed_table(Value* container) {
  return container->is_view() ? container->parts[0] : container;
}

Value* next_entry(Recorder& r, Value* iterator) {
  Value* container = iterator->parts[0];
  const std::vector<Table::Entry>& entries = r.all_entries(viewed_table(container));
  while (iterator->cursor < std::ssize(entries)) {
    const Table::Entry entry = entries[iterator->cursor++];
    if (entry.value == nullptr) continue;
    ++iterator->position;
    return as_viewed(r, container->form, entry);
  }
  return r.nothing();
}

Value* next_in_sequence(Recorder& r, Value* iterator) {
  const bool forward = iterator->form == Form::Forward;
  Value* item = sequence_item(r, iterator->parts[0], iterator->cursor);
  if (item == r.nothing()) {
    iterator->cursor = -1;  // it stays exhausted, even if the list grows
    return item;
  }
  iterator->cursor += forward ? 1 : -1;
  ++iterator->position;
  return item;
}

// The order of a set depends on its history. Adding the members to a real set in the same order
// nearly always gives it, and a difference shows when the values are compared with the real ones.
Value* members_in_order(Recorder& r, Value* set) {
  Values members;
  for (const Table::Entry& entry : r.entries(set)) members.push_back(entry.key);
  Value* tuple = r.make_tuple(members);
  if (members.size() < 2 || (set->origin != Origin::Made && !set->written)) return tuple;
  const Ref literals = r.concrete(tuple);
  if (!literals) return r.unsupported("iterating over objects in no fixed order", set);
  const Ref real = Ref::steal(PySet_New(literals.get()));
  return r.adopt(Ref::steal(real ? PySequence_Tuple(real.get()) : nullptr));
}

Task next_enumerated(Recorder& r, Value* iterator) {
  Value* item = co_await next_item(r, iterator->parts[0]);
  if (item == r.nothing()) co_return item;
  Value* count = iterator->parts[1];
  iterator->parts[1] = r.integer(r.index(count).value_or(0) + 1);
  co_return r.make_tuple(values(count, item));
}

// The next item of each of `parts` from `first` on, as a tuple.
Task next_of_each(Recorder& r, Value* iterator, std::size_t first) {
  Values items;
  for (std::size_t index = first; index < iterator->parts.size(); ++index) {
    Value* item = co_await next_item(r, iterator->parts[index]);
    if (item != r.nothing()) {
      items.push_back(item);
      continue;
    }
    // A strict zip checks that the others have ended too.
    while (iterator->cursor != 0 && ++index < iterator->parts.size()) {
      Value* extra = co_await next_item(r, iterator->parts[index]);
      if (extra != r.nothing()) co_return r.raise(PyExc_ValueError);
    }
    co_return iterator->cursor != 0 && !items.empty() ? r.raise(PyExc_ValueError) : item;
  }
  co_return items.empty() ? r.nothing() : r.make_tuple(std::move(items));
}

Task next_mapped(Recorder& r, Value* iterator) {
  Value* items = co_await next_of_each(r, iterator, 1);
  if (items == r.nothing()) co_return items;
  Args arguments;
  arguments.positional = r.items(items);
  co_return co_await call(r, iterator->parts[0], std::move(arguments));
}

Task next_filtered(Recorder& r, Value* iterator) {
  while (true) {
    Value* item = co_await next_item(r, iterator->parts[1]);
    if (item == r.nothing()) co_return item;
    Value* verdict = item;
    if (!iterator->parts[0]->is_none()) verdict = co_await call(r, iterator->parts[0], args(item));
    verdict = co_await truth(r, verdict);
    if (verdict->is_true()) co_return item;
  }
}

// Its parts are an iterator over iterables, and the iterator in use.
Task next_chained(Recorder& r, Value* iterator) {
  while (true) {
    if (iterator->parts.size() == 1) {
      Value* iterable = co_await next_item(r, iterator->parts[0]);
      if (iterable == r.nothing()) co_return iterable;
      Value* inner = co_await get_iterator(r, iterable);
      iterator->parts.push_back(inner);
    }
    Value* item = co_await next_item(r, iterator->parts[1]);
    if (item != r.nothing()) co_return item;
    iterator->parts.pop_back();
  }
}

// Its parts are the iterator, the next index to give, the stop and the step.
Task next_sliced(Recorder& r, Value* iterator) {
  const Py_ssize_t stop = r.index(iterator->parts[2]).value_or(PY_SSIZE_T_MAX);
  const Py_ssize_t wanted = r.index(iterator->parts[1]).value_or(0);
  Value* item = r.nothing();
  while (iterator->cursor <= wanted) {
    if (iterator->cursor == wanted && wanted >= stop) co_return r.nothing();
    item = co_await next_item(r, iterator->parts[0]);
    if (item == r.nothing()) co_return item;
    ++iterator->cursor;
  }
  iterator->parts[1] = r.integer(std::min(stop, wanted + r.index(iterator->parts[3]).value_or(1)));
  co_return item;
}

Task next_by_method(Recorder& r, Value* iterator) {
  Value* item = co_await attempt(call_special(r, iterator, SLIPSTREAM_NAME("__next__"), args()));
  co_return item == nullptr&& r.caught(PyExc_StopIteration) ? r.nothing() : item;
}

}  // namespace

Value* make_view(Recorder& r, Value* dict, Form form) {
  struct Kind {
    PyObject* method;
    PyTypeObject* plain;
    PyTypeObject* ordered;
  };
  const Kind kind = form == Form::Keys
                        ? Kind{SLIPSTREAM_NAME("keys"), &PyDictKeys_Type, &PyODictKeys_Type}
                    : form == Form::Items
                        ? Kind{SLIPSTREAM_NAME("items"), &PyDictItems_Type, &PyODictItems_Type}
                        : Kind{SLIPSTREAM_NAME("values"), &PyDictValues_Type, &PyODictValues_Type};
  const bool ordered = dict->is_ordered_dict();
  PyObject* maker = r.lookup(ordered ? &PyODict_Type : &PyDict_Type, kind.method)->real;
  return r.make(ordered ? kind.ordered : kind.plain, form, maker, {dict});
}

Value* builtin_iterator(Recorder& r, Value* container) {
  if (container->is_dict()) container = make_view(r, container, Form::Keys);
  if (container->is_set()) container = members_in_order(r, container);
  if (container == nullptr) return nullptr;
  PyTypeObject* base = container->is_list()    ? &PyList_Type
                       : container->is_tuple() ? &PyTuple_Type
                                               : container->type;
  PyObject* maker = r.lookup(base, SLIPSTREAM_NAME("__iter__"))->real;
  if (container->is_view()) return r.make(&PyDictIterKey_Type, Form::Entries, maker, {container});
  return r.make(container->is_list() ? &PyListIter_Type : &PyTupleIter_Type, Form::Forward, maker,
                {container});
}

Value* reverse_iterator(Recorder& r, Value* container) {
  if (container->is_dict() || container->is_view()) {
    Values items;
    for (const Table::Entry& entry : r.entries(viewed_table(container))) {
      items.push_back(as_viewed(r, container->form, entry));
    }
    container = r.make_tuple(std::move(items));
  }
  Value* iterator =
      r.make(&PyReversed_Type, Form::Backward, as_object(&PyReversed_Type), {container});
  iterator->cursor = sequence_size(r, container) - 1;
  return iterator;
}

Task get_iterator(Recorder& r, Value* iterable) {
  if (iterable->is_iterator()) return iterable;
  if (iterable->is_view()) return builtin_iterator(r, iterable);
  if (r.lookup(iterable->type, SLIPSTREAM_NAME("__iter__")) == nullptr &&
      r.lookup(iterable->type, SLIPSTREAM_NAME("__getitem__")) != nullptr) {
    return r.unsupported("iterating by index", iterable);
  }
  return call_special(r, iterable, SLIPSTREAM_NAME("__iter__"), args());
}

Task next_item(Recorder& r, Value* iterator) {
  if (!r.spend()) return nullptr;
  r.touch(iterator);
  switch (iterator->form) {
    case Form::Forward:
    case Form::Backward: return next_in_sequence(r, iterator);
    case Form::Entries: return next_entry(r, iterator);
    case Form::Enumerate: return next_enumerated(r, iterator);
    case Form::Zip: return next_of_each(r, iterator, 0);
    case Form::Map: return next_mapped(r, iterator);
    case Form::Filter: return next_filtered(r, iterator);
    case Form::Chain: return next_chained(r, iterator);
    case Form::Slice: return next_sliced(r, iterator);
    case Form::Generator: return resume_generator(r, iterator, r.none());
    default: return next_by_method(r, iterator);
  }
}

Task next_directly(Recorder& r, Value* iterator, Value* total) {
  Task next = next_item(r, iterator);
  return iterator->form == Form::Generator ? tail(std::move(next), total) : std::move(next);
}

Task extend_list(Recorder& r, Value* list, Value* iterable, bool asks_length) {
  if (iterable->type == &PyList_Type || iterable->type == &PyTuple_Type || iterable == list) {
    for (Value* item : Values(r.items(iterable))) r.append(list, item);
    co_return r.none();
  }
  Value* iterator = co_await get_iterator(r, iterable);
  if (asks_length) co_await ask_length(r, iterable);
  while (true) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) co_return r.none();
    r.append(list, item);
  }
}

Task ask_length(Recorder& r, Value* iterable) {
  Value* method = r.lookup(iterable->type, SLIPSTREAM_NAME("__len__"));
  return method != nullptr && method->origin != Origin::Constant ? length(r, iterable) : r.none();
}

Task collect_for_tuple(Recorder& r, Value* iterable) {
  return collect(r, iterable, cpython::kTuplesAskLength);
}

Task collect(Recorder& r, Value* iterable, bool asks_length) {
  Value* list = r.make_list(Values());
  co_await extend_list(r, list, iterable, asks_length);
  co_return list;
}

}  // namespace slipstream::record
