// Iterators. Those that the call makes are modelled by their parts and their position, from which
// a script can rebuild them half consumed.
#include <opcode.h>

#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/python/protocols.h"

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

// A real call makes the heap read a table again, and the gaps are then gone.
void find_place(Recorder& r, Value* iterator) {
  iterator->epoch = r.epochs();
  iterator->cursor = 0;
  Value* table = iterator->parts[0]->viewed();
  if (table->is_dict()) {
    const std::vector<Table::Entry>& entries = r.all_entries(table);
    for (Py_ssize_t left = iterator->position;
         left > 0 && iterator->cursor < std::ssize(entries);) {
      const Py_ssize_t at = iterator->cursor++;
      const bool is_forward = iterator->form == Form::Entries;
      if (entries[is_forward ? at : std::ssize(entries) - 1 - at].value != nullptr) --left;
    }
  } else if (std::optional<Values> members = r.members(table)) {
    iterator->sequence = std::make_unique<Sequence>(Sequence{*std::move(members)});
    iterator->cursor = iterator->position;
  } else {
    r.unsupported("iterating over objects in no fixed order", table);
  }
}

Value* table_iterator(Recorder& r, Value* container, Form form, PyObject* maker) {
  PyTypeObject* type = container->is_view() ? &PyDictIterKey_Type : &PySetIter_Type;
  Value* iterator = r.make(type, form, maker, {container});
  find_place(r, iterator);
  iterator->key_changes = container->viewed()->key_changes;
  return r.refused() ? nullptr : iterator;
}

// Of an iterator that has its items at hand.
Value* next_listed(Recorder& r, Value* iterator) {
  const Values& items = iterator->sequence->items;
  if (iterator->cursor < 0 || iterator->cursor >= std::ssize(items)) {
    iterator->cursor = -1;
    return r.nothing();
  }
  ++iterator->position;
  return items[iterator->cursor++];
}

Value* next_entry(Recorder& r, Value* iterator) {
  if (iterator->cursor < 0) return r.nothing();
  Value* container = iterator->parts[0];
  // What CPython gives then, if it does not raise, depends on when the table grows.
  if (!r.is_current(iterator)) {
    return r.unsupported("adding or removing keys in a loop over them", container->viewed());
  }
  if (iterator->epoch != r.epochs()) find_place(r, iterator);
  if (r.refused()) return nullptr;
  if (iterator->sequence) return next_listed(r, iterator);
  const std::vector<Table::Entry>& entries = r.all_entries(container->viewed());
  while (iterator->cursor < std::ssize(entries)) {
    const Py_ssize_t at = iterator->cursor++;
    const Table::Entry entry =
        entries[iterator->form == Form::Entries ? at : std::ssize(entries) - 1 - at];
    if (entry.value == nullptr) continue;
    ++iterator->position;
    return as_viewed(r, container->form, entry);
  }
  iterator->cursor = -1;
  return r.nothing();
}

Value* next_in_sequence(Recorder& r, Value* iterator) {
  if (iterator->sequence) return next_listed(r, iterator);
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

Coroutine next_enumerated(Recorder& r, Value* iterator) {
  Value* item = co_await next_item(r, iterator->parts[0]);
  if (item == r.nothing()) co_return item;
  Value* count = iterator->parts[1];
  iterator->parts[1] = r.integer(r.index(count).value_or(0) + 1);
  co_return r.make_tuple(values(count, item));
}

// The next item of each of `parts` from `first` on, as a tuple.
Coroutine next_of_each(Recorder& r, Value* iterator, std::size_t first) {
  Values items;
  for (std::size_t index = first; index < iterator->parts.size(); ++index) {
    Value* item = co_await next_item(r, iterator->parts[index]);
    if (item != r.nothing()) {
      items.push_back(item);
      continue;
    }
    if (iterator->cursor == 0) co_return item;
    // A strict zip wants the first to end first, and then all the others.
    if (!items.empty()) co_return r.raise(PyExc_ValueError);
    while (++index < iterator->parts.size()) {
      Value* extra = co_await next_item(r, iterator->parts[index]);
      if (extra != r.nothing()) co_return r.raise(PyExc_ValueError);
    }
    co_return item;
  }
  co_return items.empty() ? r.nothing() : r.make_tuple(std::move(items));
}

// Its parts are the filler and the iterators. An empty tuple stands for each that has ended.
Coroutine next_of_any(Recorder& r, Value* iterator) {
  Values items;
  bool has_any = false;
  for (std::size_t index = 1; index < iterator->parts.size(); ++index) {
    Value* item = r.nothing();
    if (!iterator->parts[index]->is_tuple()) item = co_await next_item(r, iterator->parts[index]);
    if (item == r.nothing()) iterator->parts[index] = r.make_tuple({});
    has_any |= item != r.nothing();
    items.push_back(item != r.nothing() ? item : iterator->parts[0]);
  }
  co_return has_any ? r.make_tuple(std::move(items)) : r.nothing();
}

Coroutine next_mapped(Recorder& r, Value* iterator) {
  Value* items = co_await next_of_each(r, iterator, 1);
  if (items == r.nothing()) co_return items;
  Args arguments;
  arguments.positional = r.items(items);
  co_return co_await call(r, iterator->parts[0], std::move(arguments));
}

Coroutine next_filtered(Recorder& r, Value* iterator) {
  while (true) {
    Value* item = co_await next_item(r, iterator->parts[1]);
    if (item == r.nothing()) co_return item;
    Value* verdict = item;
    if (!iterator->parts[0]->is_none()) verdict = co_await call(r, iterator->parts[0], args(item));
    verdict = co_await truth(r, verdict);
    if (verdict->is_true()) co_return item;
  }
}

// Its parts are an iterator over iterables, and the iterator in use. It drops the first for good
// once that has ended or failed.
Coroutine next_chained(Recorder& r, Value* iterator) {
  while (!iterator->parts.empty()) {
    if (iterator->parts.size() == 1) {
      Value* source = iterator->parts[0];
      iterator->parts.clear();
      Value* iterable = co_await next_item(r, source);
      if (iterable == r.nothing()) break;
      Value* inner = co_await get_iterator(r, iterable);
      iterator->parts = values(source, inner);
    }
    Value* item = co_await next_item(r, iterator->parts[1]);
    if (item != r.nothing()) co_return item;
    iterator->parts.resize(std::min<std::size_t>(iterator->parts.size(), 1));
  }
  co_return r.nothing();
}

// Its parts are the iterator, the function or None, and once it has one, the total.
Coroutine next_accumulated(Recorder& r, Value* iterator) {
  Value* item = co_await next_item(r, iterator->parts[0]);
  if (item == r.nothing()) co_return item;
  if (iterator->parts.size() == 3) {
    Value* total = iterator->parts[2];
    Coroutine step = iterator->parts[1]->is_none() ? binary(r, NB_ADD, total, item)
                                                   : call(r, iterator->parts[1], args(total, item));
    item = co_await step;
  }
  iterator->parts.resize(3);
  co_return iterator->parts[2] = item;
}

// Its parts are the iterator, the next index to give, the stop and the step.
Coroutine next_sliced(Recorder& r, Value* iterator) {
  if (iterator->cursor < 0) co_return r.nothing();
  const Py_ssize_t stop = r.index(iterator->parts[2]).value_or(PY_SSIZE_T_MAX);
  const Py_ssize_t wanted = r.index(iterator->parts[1]).value_or(0);
  const Py_ssize_t step = r.index(iterator->parts[3]).value_or(1);
  Value* item = r.nothing();
  // It stays exhausted, unless it gives an item.
  for (Py_ssize_t at = std::exchange(iterator->cursor, -1); at <= wanted; ++at) {
    if (at == wanted && wanted >= stop) co_return r.nothing();
    item = co_await next_item(r, iterator->parts[0]);
    if (item == r.nothing()) co_return item;
  }
  iterator->cursor = wanted + 1;
  iterator->parts[1] = r.integer(wanted + std::min(step, stop - wanted));
  co_return item;
}

Coroutine next_by_method(Recorder& r, Value* iterator) {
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
  PyTypeObject* base = container->type;
  for (PyTypeObject* builtin : {&PyList_Type, &PyTuple_Type, &PySet_Type, &PyFrozenSet_Type}) {
    if (PyType_IsSubtype(container->type, builtin) != 0) base = builtin;
  }
  PyObject* maker = r.lookup(base, SLIPSTREAM_NAME("__iter__"))->real;
  if (container->is_view() || container->is_set()) {
    return table_iterator(r, container, Form::Entries, maker);
  }
  return r.make(container->is_list() ? &PyListIter_Type : &PyTupleIter_Type, Form::Forward, maker,
                {container});
}

Value* reverse_iterator(Recorder& r, Value* container) {
  if (container->is_dict()) container = make_view(r, container, Form::Keys);
  const auto method_of = [&](PyTypeObject* type) {
    return r.lookup(type, SLIPSTREAM_NAME("__reversed__"))->real;
  };
  if (container->is_view()) {
    return table_iterator(r, container, Form::ReversedEntries, method_of(container->type));
  }
  if (container->type == &PyRange_Type && r.varies(container)) {
    PyObject* subscript = r.lookup(&PyRange_Type, SLIPSTREAM_NAME("__getitem__"))->real;
    Value* backwards = r.make_slice({r.none(), r.none(), r.integer(-1)});
    const Ref now = Ref::steal(PyObject_GetItem(container->real, r.concrete(backwards).get()));
    Value* range = r.derive(now, subscript, {container, backwards});
    return range != nullptr ? builtin_iterator(r, range) : nullptr;
  }
  Value* iterator =
      container->is_list()
          ? r.make(&PyListRevIter_Type, Form::Backward, method_of(&PyList_Type), {container})
          : r.make(&PyReversed_Type, Form::Backward, as_object(&PyReversed_Type), {container});
  iterator->cursor = sequence_size(r, container) - 1;
  return iterator;
}

Coroutine get_iterator(Recorder& r, Value* iterable) {
  if (iterable->is_iterator()) return iterable;
  if (iterable->has_flag(Py_TPFLAGS_IMMUTABLETYPE) && iterable->type->tp_iter == PyObject_SelfIter)
    return iterable;
  if (iterable->is_view()) return builtin_iterator(r, iterable);
  if (r.lookup(iterable->type, SLIPSTREAM_NAME("__iter__")) == nullptr &&
      r.lookup(iterable->type, SLIPSTREAM_NAME("__getitem__")) != nullptr) {
    return r.unsupported("iterating by index", iterable);
  }
  return call_special(r, iterable, SLIPSTREAM_NAME("__iter__"), args());
}

Coroutine next_item(Recorder& r, Value* iterator) {
  if (!r.spend()) return nullptr;
  r.touch(iterator);
  switch (iterator->form) {
    case Form::Forward:
    case Form::Backward: return next_in_sequence(r, iterator);
    case Form::Entries:
    case Form::ReversedEntries: return next_entry(r, iterator);
    case Form::Enumerate: return next_enumerated(r, iterator);
    case Form::Zip: return next_of_each(r, iterator, 0);
    case Form::Map: return next_mapped(r, iterator);
    case Form::Filter: return next_filtered(r, iterator);
    case Form::ZipLongest: return next_of_any(r, iterator);
    case Form::Chain: return next_chained(r, iterator);
    case Form::Accumulate: return next_accumulated(r, iterator);
    case Form::Slice: return next_sliced(r, iterator);
    case Form::Generator: return resume_generator(r, iterator, r.none());
    default: return next_by_method(r, iterator);
  }
}

Coroutine next_directly(Recorder& r, Value* iterator, Value* total) {
  Coroutine next = next_item(r, iterator);
  return iterator->form == Form::Generator ? tail(std::move(next), total) : std::move(next);
}

Coroutine extend_list(Recorder& r, Value* list, Value* iterable, bool asks_length) {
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

Coroutine ask_length(Recorder& r, Value* iterable) {
  Value* method = r.lookup(iterable->type, SLIPSTREAM_NAME("__len__"));
  return method != nullptr && method->origin != Origin::Constant ? length(r, iterable) : r.none();
}

Coroutine collect_for_tuple(Recorder& r, Value* iterable) {
  return collect(r, iterable, cpython::kTuplesAskLength);
}

Coroutine collect(Recorder& r, Value* iterable, bool asks_length) {
  Value* list = r.make_list(Values());
  co_await extend_list(r, list, iterable, asks_length);
  co_return list;
}

}  // namespace slipstream::record
