// The methods of sets and frozen sets.
#include <algorithm>

#include "cpython/sets.h"
#include "record/models/models.h"

namespace slipstream::record {
namespace {

Value* empty_like(Recorder& r, const Value* set) {
  return r.make_set(PyType_IsSubtype(set->type, &PyFrozenSet_Type) ? &PyFrozenSet_Type
                                                                   : &PySet_Type);
}

bool includes(Recorder& r, Value* whole, Value* part) {
  return std::ranges::all_of(r.entries(part), [&](const Table::Entry& entry) {
    return r.find(whole, entry.key) != nullptr;
  });
}

Coroutine set_update(Recorder& r, Args a) {
  for (std::size_t i = 1; i < a.size(); ++i) co_await update_set(r, a[0], a[i]);
  co_return r.none();
}

Coroutine set_clear(Recorder& r, Args a) {
  r.clear_set(a[0]);
  return r.none();
}

Coroutine set_init(Recorder& r, Args a) {
  r.clear_set(a[0]);
  return set_update(r, std::move(a));
}

Value* copy_of(Recorder& r, Value* set) {
  Value* copy = empty_like(r, set);
  r.merge(copy, set);
  return copy;
}

Coroutine set_union(Recorder& r, Args a) {
  Value* result = copy_of(r, a[0]);
  for (std::size_t i = 1; i < a.size(); ++i) {
    if (!r.same(a[0], a[i])) co_await update_set(r, result, a[i]);
  }
  co_return result;
}

Coroutine frozenset_new(Recorder& r, Args a) {
  if (!a[0]->is(cpython::as_object(&PyFrozenSet_Type))) return r.unsupported("subclassing", a[0]);
  if (a.size() == 2 && a[1]->type == &PyFrozenSet_Type) return a[1];
  a.positional[0] = r.make_set(&PyFrozenSet_Type);
  return set_union(r, std::move(a));
}

// A new set like `model`: the members of `walked` that are in `other`, or those that are not.
Value* filtered(Recorder& r, const Value* model, Value* walked, Value* other, bool shared) {
  Value* result = empty_like(r, model);
  const std::optional<Values> ordered = r.members(walked);
  Values members = ordered.value_or(Values());
  if (!ordered) {
    for (const Table::Entry& entry : r.entries(walked)) members.push_back(entry.key);
  }
  for (Value* member : members) {
    if ((r.find(other, member) != nullptr) == shared) r.assign(result, member, member);
  }
  if (!ordered && r.size(result) > 1) result->table->twin = {};
  return result;
}

// Gives the iterator's next item that is in the set, or that is not, or nothing.
Coroutine next_with(Recorder& r, Value* set, Value* iterator, bool shared) {
  while (true) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) co_return item;
    co_await hash_key(r, item);
    if ((r.find(set, item) != nullptr) == shared) co_return item;
  }
}

// Of two equal members it takes that of the smaller set, or else that of the argument.
Coroutine set_intersection(Recorder& r, Args a) {
  if (r.same(a[0], a[1])) co_return copy_of(r, a[0]);
  if (a[1]->is_set()) {
    const std::size_t walked = r.size(a[1]) > r.size(a[0]) ? 0 : 1;
    co_return filtered(r, a[0], a[walked], a[1 - walked], true);
  }
  Value* result = empty_like(r, a[0]);
  Value* iterator = co_await get_iterator(r, a[1]);
  while (true) {
    Value* item = co_await next_with(r, a[0], iterator, true);
    if (item == r.nothing()) co_return result;
    r.assign(result, item, item);
    if (r.size(result) >= r.size(a[0])) co_return result;
  }
}

// CPython removes a few members from a copy, and otherwise collects the ones that stay.
Coroutine set_difference(Recorder& r, Args a) {
  const bool is_table = a[1]->is_set() || a[1]->type == &PyDict_Type;
  if (is_table && (r.size(a[0]) < 4 || r.size(a[0]) / 4 <= r.size(a[1]))) {
    co_return filtered(r, a[0], a[0], a[1], false);
  }
  Value* result = copy_of(r, a[0]);
  if (a[1]->is_set()) {
    for (const Table::Entry& entry : r.entries(a[1])) r.assign(result, entry.key, nullptr);
  } else {
    Value* iterator = co_await get_iterator(r, a[1]);
    while (true) {
      Value* item = co_await next_with(r, result, iterator, true);
      if (item == r.nothing()) break;
      r.assign(result, item, nullptr);
    }
  }
  r.compact(result);
  co_return result;
}

Coroutine has_none_with(Recorder& r, Value* set, Value* iterable, bool shared) {
  Value* iterator = co_await get_iterator(r, iterable);
  Value* item = co_await next_with(r, set, iterator, shared);
  co_return r.boolean(item == r.nothing());
}

Coroutine set_superset(Recorder& r, Args a) {
  return a[1]->is_set() ? r.boolean(includes(r, a[0], a[1])) : has_none_with(r, a[0], a[1], false);
}

Coroutine set_subset(Recorder& r, Args a) {
  Value* whole = a[1];
  if (!whole->is_set() && cpython::kSubsetStopsEarly) {
    whole = co_await set_intersection(r, a);
  } else if (!whole->is_set()) {
    whole = r.make_set();
    co_await update_set(r, whole, a[1]);
  }
  co_return r.boolean(includes(r, whole, a[0]));
}

Coroutine set_disjoint(Recorder& r, Args a) {
  if (a[1]->type != &PySet_Type && a[1]->type != &PyFrozenSet_Type) {
    return r.same(a[0], a[1]) ? r.boolean(r.size(a[0]) == 0) : has_none_with(r, a[0], a[1], true);
  }
  return r.boolean(std::ranges::none_of(r.entries(a[0]), [&](const Table::Entry& entry) {
    return r.find(a[1], entry.key) != nullptr;
  }));
}

Coroutine set_equals(Recorder& r, Args a) {
  if (!a[1]->is_set()) return r.not_implemented();
  return r.boolean(r.size(a[0]) == r.size(a[1]) && includes(r, a[0], a[1]));
}

// An operator takes only sets, where the method takes any iterable.
template <Model method>
Coroutine as_operator(Recorder& r, Args a) {
  return a[1]->is_set() ? method(r, std::move(a)) : r.not_implemented();
}

Coroutine set_union_in_place(Recorder& r, Args a) {
  co_await update_set(r, a[0], a[1]);
  co_return a[0];
}

Coroutine set_add(Recorder& r, Args a) { return put_item(r, a[0], a[1], a[1]); }

Coroutine set_discard(Recorder& r, Args a) { return put_item(r, a[0], a[1], nullptr); }

Coroutine set_remove(Recorder& r, Args a) {
  co_await hash_key(r, a[1]);
  if (r.find(a[0], a[1]) == nullptr) co_return r.raise(PyExc_KeyError);
  r.assign(a[0], a[1], nullptr);
  co_return r.none();
}

#define SLIPSTREAM_SET_READERS(type)                                 \
  {"builtins:" type ".__and__", as_operator<set_intersection>, 2},   \
      {"builtins:" type ".__contains__", table_contains, 2},         \
      {"builtins:" type ".__eq__", set_equals, 2},                   \
      {"builtins:" type ".__ge__", as_operator<set_superset>, 2},    \
      {"builtins:" type ".__iter__", container_iterator},            \
      {"builtins:" type ".__le__", as_operator<set_subset>, 2},      \
      {"builtins:" type ".__len__", container_size},                 \
      {"builtins:" type ".__ne__", differs<set_equals>, 2},          \
      {"builtins:" type ".__or__", as_operator<set_union>, 2},       \
      {"builtins:" type ".__sub__", as_operator<set_difference>, 2}, \
      {"builtins:" type ".difference", set_difference, 2},           \
      {"builtins:" type ".intersection", set_intersection, 2},       \
      {"builtins:" type ".isdisjoint", set_disjoint, 2},             \
      {"builtins:" type ".issubset", set_subset, 2},                 \
      {"builtins:" type ".issuperset", set_superset, 2}, {           \
    "builtins:" type ".union", set_union, 1, kAny                    \
  }

constexpr Row kSetRows[] = {
    SLIPSTREAM_SET_READERS("set"),
    SLIPSTREAM_SET_READERS("frozenset"),
    {"builtins:frozenset.__new__", frozenset_new, 1, 2},
    {"builtins:set.__init__", set_init, 1, 2},
    {"builtins:set.__ior__", as_operator<set_union_in_place>, 2},
    {"builtins:set.__new__", new_instance, 1, kAny, true},
    {"builtins:set.add", set_add, 2},
    {"builtins:set.clear", set_clear},
    {"builtins:set.copy", set_union},
    {"builtins:set.discard", set_discard, 2},
    {"builtins:set.remove", set_remove, 2},
    {"builtins:set.update", set_update, 1, kAny},
};

}  // namespace

Coroutine update_set(Recorder& r, Value* set, Value* iterable) {
  if (iterable->is_set() || iterable->type == &PyDict_Type) {  // their hashes are reused
    r.merge(set, iterable);
    co_return r.none();
  }
  Value* iterator = co_await get_iterator(r, iterable);
  while (true) {
    Value* member = co_await next_item(r, iterator);
    if (member == r.nothing()) co_return r.none();
    co_await put_item(r, set, member, member);
  }
}

std::span<const Row> set_rows() { return kSetRows; }

}  // namespace slipstream::record
