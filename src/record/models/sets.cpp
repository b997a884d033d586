// The methods of sets and frozen sets.
#include <algorithm>

#include "record/models/models.h"

namespace slipstream::record {
namespace {

constexpr std::size_t kAny = Row::kAny;

Value* empty_like(Recorder& r, const Value* set) {
  return r.make_set(PyType_IsSubtype(set->type, &PyFrozenSet_Type) ? &PyFrozenSet_Type
                                                                   : &PySet_Type);
}

Task as_set(Recorder& r, Value* iterable) {
  if (iterable->is_set()) co_return iterable;
  Value* set = r.make_set();
  co_await update_set(r, set, iterable);
  co_return set;
}

bool includes(Recorder& r, Value* whole, Value* part) {
  return std::ranges::all_of(r.entries(part), [&](const Table::Entry& entry) {
    return r.find(whole, entry.key) != nullptr;
  });
}

Task set_update(Recorder& r, Args a) {
  for (std::size_t i = 1; i < a.size(); ++i) co_await update_set(r, a[0], a[i]);
  co_return r.none();
}

Task set_init(Recorder& r, Args a) {
  co_await table_clear(r, args(a[0]));
  co_return co_await set_update(r, std::move(a));
}

Task set_union(Recorder& r, Args a) {
  Value* result = empty_like(r, a[0]);
  co_await set_update(r, std::move(a).after(result));
  co_return result;
}

Task frozenset_new(Recorder& r, Args a) {
  if (!a[0]->is(cpython::as_object(&PyFrozenSet_Type))) return r.unsupported("subclassing", a[0]);
  if (a.size() == 2 && a[1]->type == &PyFrozenSet_Type) return a[1];
  a.positional[0] = r.make_set(&PyFrozenSet_Type);
  return set_union(r, std::move(a));
}

// The members of a[0] that are in a[1], or those that are not.
template <bool shared>
Task set_filter(Recorder& r, Args a) {
  Value* other = co_await as_set(r, a[1]);
  Value* result = empty_like(r, a[0]);
  for (const Table::Entry& entry : r.entries(a[0])) {
    if ((r.find(other, entry.key) != nullptr) == shared) r.assign(result, entry.key, entry.key);
  }
  co_return result;
}

template <bool is_subset>
Task set_inclusion(Recorder& r, Args a) {
  Value* other = co_await as_set(r, a[1]);
  co_return r.boolean(is_subset ? includes(r, other, a[0]) : includes(r, a[0], other));
}

Task set_disjoint(Recorder& r, Args a) {
  Value* shared = co_await set_filter<true>(r, std::move(a));
  co_return r.boolean(r.size(shared) == 0);
}

Task set_equals(Recorder& r, Args a) {
  if (!a[1]->is_set()) return r.not_implemented();
  return r.boolean(r.size(a[0]) == r.size(a[1]) && includes(r, a[0], a[1]));
}

// An operator takes only sets, where the method takes any iterable.
template <Model method>
Task as_operator(Recorder& r, Args a) {
  return a[1]->is_set() ? method(r, std::move(a)) : r.not_implemented();
}

Task set_union_in_place(Recorder& r, Args a) {
  co_await update_set(r, a[0], a[1]);
  co_return a[0];
}

Task set_add(Recorder& r, Args a) { return put_item(r, a[0], a[1], a[1]); }

Task set_discard(Recorder& r, Args a) { return put_item(r, a[0], a[1], nullptr); }

Task set_remove(Recorder& r, Args a) {
  co_await hash_key(r, a[1]);
  if (r.find(a[0], a[1]) == nullptr) co_return r.raise(PyExc_KeyError);
  r.assign(a[0], a[1], nullptr);
  co_return r.none();
}

#define SLIPSTREAM_SET_READERS(type)                                      \
  {"builtins:" type ".__and__", as_operator<set_filter<true>>, 2},        \
      {"builtins:" type ".__contains__", table_contains, 2},              \
      {"builtins:" type ".__eq__", set_equals, 2},                        \
      {"builtins:" type ".__ge__", as_operator<set_inclusion<false>>, 2}, \
      {"builtins:" type ".__iter__", container_iterator},                 \
      {"builtins:" type ".__le__", as_operator<set_inclusion<true>>, 2},  \
      {"builtins:" type ".__len__", container_size},                      \
      {"builtins:" type ".__ne__", differs<set_equals>, 2},               \
      {"builtins:" type ".__or__", as_operator<set_union>, 2},            \
      {"builtins:" type ".__sub__", as_operator<set_filter<false>>, 2},   \
      {"builtins:" type ".difference", set_filter<false>, 2},             \
      {"builtins:" type ".intersection", set_filter<true>, 2},            \
      {"builtins:" type ".isdisjoint", set_disjoint, 2},                  \
      {"builtins:" type ".issubset", set_inclusion<true>, 2},             \
      {"builtins:" type ".issuperset", set_inclusion<false>, 2}, {        \
    "builtins:" type ".union", set_union, 1, kAny                         \
  }

constexpr Row kRows[] = {
    SLIPSTREAM_SET_READERS("set"),
    SLIPSTREAM_SET_READERS("frozenset"),
    {"builtins:frozenset.__new__", frozenset_new, 1, 2},
    {"builtins:set.__init__", set_init, 1, 2},
    {"builtins:set.__ior__", as_operator<set_union_in_place>, 2},
    {"builtins:set.__new__", new_instance, 1, kAny, true},
    {"builtins:set.add", set_add, 2},
    {"builtins:set.clear", table_clear},
    {"builtins:set.copy", set_union},
    {"builtins:set.discard", set_discard, 2},
    {"builtins:set.remove", set_remove, 2},
    {"builtins:set.update", set_update, 1, kAny},
};

}  // namespace

Task update_set(Recorder& r, Value* set, Value* iterable) {
  if (iterable->is_set() || iterable->type == &PyDict_Type) {  // their hashes are reused
    for (const Table::Entry& entry : r.entries(iterable)) r.assign(set, entry.key, entry.key);
    co_return r.none();
  }
  Value* iterator = co_await get_iterator(r, iterable);
  while (true) {
    Value* member = co_await next_item(r, iterator);
    if (member == r.nothing()) co_return r.none();
    co_await put_item(r, set, member, member);
  }
}

std::span<const Row> set_rows() { return kRows; }

}  // namespace slipstream::record
