// The methods of lists and tuples.
#include <algorithm>

#include "record/models/models.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

Value* like(Recorder& r, const Value* original, Values items) {
  return r.make_sequence(original->is_list() ? &PyList_Type : &PyTuple_Type, std::move(items));
}

bool same_kind(const Value* a, const Value* b) {
  return a->is_list() ? b->is_list() : b->is_tuple();
}

struct Span {
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 1;
  Py_ssize_t count = 0;
};

std::optional<Span> span_of(Recorder& r, Value* sequence, Value* slice) {
  const Ref real = r.concrete(slice);
  Span span;
  if (!real || PySlice_Unpack(real.get(), &span.start, &span.stop, &span.step) < 0) {
    r.unsupported("slicing with bounds that are not integers", sequence);
    return std::nullopt;
  }
  span.count = PySlice_AdjustIndices(r.size(sequence), &span.start, &span.stop, span.step);
  return span;
}

// Gives the index as a position from the start.
Coroutine position_of(Recorder& r, Value* sequence, Value* key) {
  key = co_await to_index(r, key);
  Py_ssize_t index = r.index(key).value_or(PY_SSIZE_T_MAX);
  if (index < 0) index += r.size(sequence);
  co_return index >= 0 && index < r.size(sequence) ? r.integer(index) : r.raise(PyExc_IndexError);
}

Py_ssize_t number(Value* position) { return PyLong_AsSsize_t(position->real); }

Coroutine item_at(Recorder& r, Value* sequence, Value* key) {
  Value* position = co_await position_of(r, sequence, key);
  co_return r.item(sequence, number(position));
}

Coroutine sequence_get(Recorder& r, Args a) {
  if (a[1]->type == &PyLong_Type && a[0]->variable) {
    if (Value* item = r.item_from_end(a[0], r.index(a[1]).value_or(0))) return item;
  }
  if (a[1]->type != &PySlice_Type) return item_at(r, a[0], a[1]);
  const std::optional<Span> span = span_of(r, a[0], a[1]);
  if (!span) return nullptr;
  if (a[0]->type == &PyTuple_Type && span->step == 1 && span->count == r.size(a[0])) return a[0];
  Values items;
  for (Py_ssize_t i = 0; i < span->count && r.spend(); ++i) {
    items.push_back(r.item(a[0], span->start + (i * span->step)));
  }
  return like(r, a[0], std::move(items));
}

// `__setitem__`, or with no value, `__delitem__`.
Coroutine list_set(Recorder& r, Args a) {
  Value* list = a[0];
  Values inserted;
  Span span;
  if (a[1]->type == &PySlice_Type) {
    span = span_of(r, list, a[1]).value_or(Span());
    if (span.step != 1) co_return r.unsupported("storing into a slice with a step", list);
    if (a.size() == 3) {
      const Py_ssize_t size = r.size(list);
      Value* items = co_await collect(r, a[2]);
      // Versions differ in whether the bounds come from the old length or the new one.
      if (r.size(list) != size) co_return r.unsupported("resizing it in a store to a slice", list);
      inserted = r.items(items);
    }
  } else {
    Value* position = co_await position_of(r, list, a[1]);
    span.start = number(position);
    span.count = 1;
    inserted.assign(a.positional.begin() + 2, a.positional.end());
  }
  Values items = r.items(list);
  if (r.refused()) co_return nullptr;
  const auto place =
      items.erase(items.begin() + span.start, items.begin() + span.start + span.count);
  items.insert(place, inserted.begin(), inserted.end());
  r.replace_items(list, std::move(items));
  co_return r.none();
}

// Gives the position of the first item that equals a[1], or nothing.
Coroutine search(Recorder& r, Args a) {
  for (Py_ssize_t index = 0; index < r.size(a[0]); ++index) {
    Value* answer = co_await equal(r, r.item(a[0], index), a[1]);
    if (answer->is_true()) co_return r.integer(index);
  }
  co_return r.nothing();
}

Coroutine sequence_contains(Recorder& r, Args a) {
  Value* position = co_await search(r, std::move(a));
  co_return r.boolean(position != r.nothing());
}

Coroutine sequence_index(Recorder& r, Args a) {
  Value* position = co_await search(r, std::move(a));
  co_return position != r.nothing() ? position : r.raise(PyExc_ValueError);
}

Coroutine sequence_count(Recorder& r, Args a) {
  Py_ssize_t count = 0;
  for (Py_ssize_t index = 0; index < r.size(a[0]); ++index) {
    Value* answer = co_await equal(r, r.item(a[0], index), a[1]);
    count += answer->is_true() ? 1 : 0;
  }
  co_return r.integer(count);
}

Coroutine sequence_equals(Recorder& r, Args a) {
  if (!same_kind(a[0], a[1])) co_return r.not_implemented();
  const bool same_size = r.size(a[0]) == r.size(a[1]);
  if (!same_size && a[0]->is_list()) co_return r.boolean(false);
  for (Py_ssize_t index = 0; index < std::min(r.size(a[0]), r.size(a[1])); ++index) {
    Value* answer = co_await equal(r, r.item(a[0], index), r.item(a[1], index));
    if (!answer->is_true()) co_return answer;
  }
  co_return r.boolean(same_size);
}

// The first items that differ decide, or else the lengths.
template <int op>
Coroutine sequence_order(Recorder& r, Args a) {
  if (!same_kind(a[0], a[1])) co_return r.not_implemented();
  const auto is_shared = [&](Py_ssize_t index) {
    return index < std::min(r.size(a[0]), r.size(a[1]));
  };
  for (Py_ssize_t index = 0; is_shared(index); ++index) {
    Value* answer = co_await equal(r, r.item(a[0], index), r.item(a[1], index));
    if (answer->is_true()) continue;
    if (!is_shared(index)) break;
    co_return co_await compare(r, op, r.item(a[0], index), r.item(a[1], index));
  }
  co_return co_await compare(r, op, r.integer(r.size(a[0])), r.integer(r.size(a[1])));
}

Coroutine sequence_add(Recorder& r, Args a) {
  if (!same_kind(a[0], a[1])) return r.not_implemented();
  if (a[1]->type == &PyTuple_Type && r.size(a[0]) == 0) return a[1];
  if (a[0]->type == &PyTuple_Type && r.size(a[1]) == 0) return a[0];
  Values items = r.items(a[0]);
  std::ranges::copy(r.items(a[1]), std::back_inserter(items));
  return like(r, a[0], std::move(items));
}

Coroutine sequence_repeat(Recorder& r, Args a) {
  const std::optional<Py_ssize_t> count = r.index(a[1]);
  if (!count) return r.unsupported("repeating a sequence", a[1]);
  if (a[0]->type == &PyTuple_Type && *count == 1) return a[0];
  Values items;
  for (Py_ssize_t round = 0; round < *count && r.spend(); ++round) {
    for (Value* item : r.items(a[0])) {
      if (r.spend()) items.push_back(item);
    }
  }
  return like(r, a[0], std::move(items));
}

Coroutine tuple_new(Recorder& r, Args a) {
  const bool exact = a[0]->is(cpython::as_object(&PyTuple_Type));
  Value* tuple = a.size() == 2 ? a[1] : r.make_tuple(Values());
  if (tuple->type != &PyTuple_Type) {
    Value* list = co_await collect_for_tuple(r, tuple);
    tuple = r.make_tuple(r.items(list));
  }
  if (exact) co_return tuple;
  Value* instance = co_await new_instance(r, std::move(a));
  instance->parts.push_back(tuple);
  instance->sequence = std::make_unique<Sequence>();
  instance->sequence->items = r.items(tuple);
  co_return instance;
}

Coroutine list_init(Recorder& r, Args a) {
  if (r.size(a[0]) != 0) r.replace_items(a[0], {});
  return a.size() == 2 ? extend_list(r, a[0], a[1]) : r.none();
}

Coroutine list_append(Recorder& r, Args a) {
  r.append(a[0], a[1]);
  return r.none();
}

Coroutine list_extend(Recorder& r, Args a) { return extend_list(r, a[0], a[1]); }

Coroutine list_add_in_place(Recorder& r, Args a) {
  co_await extend_list(r, a[0], a[1]);
  co_return a[0];
}

Coroutine list_insert(Recorder& r, Args a) {
  return list_set(r, args(a[0], r.make_slice({a[1], a[1]}), r.make_tuple({a[2]})));
}

Coroutine list_pop(Recorder& r, Args a) {
  Value* index = a.size() == 2 ? a[1] : r.integer(-1);
  index = co_await position_of(r, a[0], index);
  Value* item = r.item(a[0], number(index));
  co_await list_set(r, args(a[0], index));
  co_return item;
}

Coroutine list_remove(Recorder& r, Args a) {
  Value* list = a[0];
  Value* position = co_await sequence_index(r, std::move(a));
  co_return co_await list_set(r, args(list, position));
}

Coroutine list_clear(Recorder& r, Args a) {
  r.replace_items(a[0], {});
  return r.none();
}

Coroutine list_copy(Recorder& r, Args a) { return r.make_list(r.items(a[0])); }

Coroutine list_reverse(Recorder& r, Args a) {
  const Values& items = r.items(a[0]);
  r.replace_items(a[0], {items.rbegin(), items.rend()});
  return r.none();
}

constexpr Row kSequenceRows[] = {
    {"builtins:list.__add__", sequence_add, 2},
    {"builtins:list.__contains__", sequence_contains, 2},
    {"builtins:list.__delitem__", list_set, 2},
    {"builtins:list.__eq__", sequence_equals, 2},
    {"builtins:list.__ge__", sequence_order<Py_GE>, 2},
    {"builtins:list.__getitem__", sequence_get, 2},
    {"builtins:list.__gt__", sequence_order<Py_GT>, 2},
    {"builtins:list.__iadd__", list_add_in_place, 2},
    {"builtins:list.__init__", list_init, 1, 2},
    {"builtins:list.__iter__", container_iterator},
    {"builtins:list.__le__", sequence_order<Py_LE>, 2},
    {"builtins:list.__len__", container_size},
    {"builtins:list.__lt__", sequence_order<Py_LT>, 2},
    {"builtins:list.__mul__", sequence_repeat, 2},
    {"builtins:list.__ne__", differs<sequence_equals>, 2},
    {"builtins:list.__new__", new_instance, 1, kAny, true},
    {"builtins:list.__repr__", fold},
    {"builtins:list.__reversed__", container_reversed},
    {"builtins:list.__rmul__", sequence_repeat, 2},
    {"builtins:list.__setitem__", list_set, 3},
    {"builtins:list.append", list_append, 2},
    {"builtins:list.clear", list_clear},
    {"builtins:list.copy", list_copy},
    {"builtins:list.count", sequence_count, 2},
    {"builtins:list.extend", list_extend, 2},
    {"builtins:list.index", sequence_index, 2},
    {"builtins:list.insert", list_insert, 3},
    {"builtins:list.pop", list_pop, 1, 2},
    {"builtins:list.remove", list_remove, 2},
    {"builtins:list.reverse", list_reverse},
    {"builtins:tuple.__add__", sequence_add, 2},
    {"builtins:tuple.__contains__", sequence_contains, 2},
    {"builtins:tuple.__eq__", sequence_equals, 2},
    {"builtins:tuple.__ge__", sequence_order<Py_GE>, 2},
    {"builtins:tuple.__getitem__", sequence_get, 2},
    {"builtins:tuple.__gt__", sequence_order<Py_GT>, 2},
    {"builtins:tuple.__iter__", container_iterator},
    {"builtins:tuple.__le__", sequence_order<Py_LE>, 2},
    {"builtins:tuple.__len__", container_size},
    {"builtins:tuple.__lt__", sequence_order<Py_LT>, 2},
    {"builtins:tuple.__mul__", sequence_repeat, 2},
    {"builtins:tuple.__ne__", differs<sequence_equals>, 2},
    {"builtins:tuple.__new__", tuple_new, 1, 2},
    {"builtins:tuple.__repr__", fold},
    {"builtins:tuple.__rmul__", sequence_repeat, 2},
    {"builtins:tuple.count", sequence_count, 2},
    {"builtins:tuple.index", sequence_index, 2},
};

}  // namespace

Coroutine container_size(Recorder& r, Args a) { return r.length(a[0]); }

std::span<const Row> sequence_rows() { return kSequenceRows; }

}  // namespace slipstream::record
