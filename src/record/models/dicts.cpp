// The methods of dicts, ordered dicts, default dicts and mapping proxies.
#include "cpython/objects.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::as_object;

namespace {

// Gives the value for the key a[1], or nothing.
Coroutine look_up(Recorder& r, Value* dict, Value* key) {
  co_await hash_key(r, key);
  Value* value = r.find(dict, key);
  co_return value != nullptr ? value : r.nothing();
}

Coroutine dict_subscript(Recorder& r, Args a) {
  Value* value = co_await look_up(r, a[0], a[1]);
  if (value != r.nothing()) co_return value;
  Value* missing = r.lookup(a[0]->type, SLIPSTREAM_NAME("__missing__"));
  if (missing == nullptr) co_return r.raise(PyExc_KeyError);
  co_return co_await call_special(r, missing, a[0], args(a[1]));
}

Coroutine dict_get(Recorder& r, Args a) {
  Value* value = co_await look_up(r, a[0], a[1]);
  co_return value != r.nothing() ? value : a.size() == 3 ? a[2] : r.none();
}

Coroutine dict_set(Recorder& r, Args a) { return put_item(r, a[0], a[1], a[2]); }

Coroutine dict_pop(Recorder& r, Args a) {
  Value* value = co_await look_up(r, a[0], a[1]);
  if (value == r.nothing()) co_return a.size() == 3 ? a[2] : r.raise(PyExc_KeyError);
  r.assign(a[0], a[1], nullptr);
  co_return value;
}

Coroutine dict_clear(Recorder& r, Args a) {
  for (const Table::Entry& entry : r.entries(a[0])) r.assign(a[0], entry.key, nullptr);
  return r.none();
}

Coroutine dict_delete(Recorder& r, Args a) {
  co_await dict_pop(r, std::move(a));
  co_return r.none();
}

Coroutine dict_setdefault(Recorder& r, Args a) {
  if (a[0]->is_ordered_dict() && a[0]->type != &PyODict_Type) {
    co_return r.unsupported("setdefault", a[0]);
  }
  Value* value = co_await look_up(r, a[0], a[1]);
  if (value != r.nothing()) co_return value;
  value = a.size() == 3 ? a[2] : r.none();
  r.assign(a[0], a[1], value);
  co_return value;
}

// An ordered dict fills itself through `__setitem__`, which a subclass may override.
Coroutine insert(Recorder& r, Value* dict, Value* key, Value* value) {
  if (!dict->is_ordered_dict()) return put_item(r, dict, key, value);
  return call_special(r, dict, SLIPSTREAM_NAME("__setitem__"), args(key, value));
}

Coroutine insert_pairs(Recorder& r, Value* dict, Value* pairs) {
  Value* iterator = co_await get_iterator(r, pairs);
  while (true) {
    Value* pair = co_await next_item(r, iterator);
    if (pair == r.nothing()) co_return r.none();
    pair = co_await collect(r, pair);
    if (r.size(pair) != 2) co_return r.raise(PyExc_ValueError);
    co_await insert(r, dict, r.item(pair, 0), r.item(pair, 1));
  }
}

// Whether CPython copies the entries directly, without asking the source for them.
bool copies_directly(Recorder& r, const Value* dict, const Value* source) {
  if (dict->is_ordered_dict() || !source->is_dict()) return source->type == &PyDict_Type;
  PyObject* name = SLIPSTREAM_NAME("__iter__");
  return r.lookup(source->type, name) == r.lookup(&PyDict_Type, name);
}

Coroutine dict_update(Recorder& r, Args a) {
  if (a.size() == 2) co_await update_dict(r, a[0], a[1]);
  for (const Args::Keyword& keyword : a.keywords) {
    co_await insert(r, a[0], r.constant(keyword.name), keyword.value);
  }
  co_return r.none();
}

Coroutine dict_copy(Recorder& r, Args a) {
  Value* copy = r.make_dict();
  co_await update_dict(r, copy, a[0]);
  co_return copy;
}

Coroutine ordered_copy(Recorder& r, Args a) {
  if (a[0]->type != &PyODict_Type) return r.unsupported("copying", a[0]);
  Value* copy = r.make(&PyODict_Type, Form::Plain, as_object(&PyODict_Type));
  for (const auto& [key, value] : r.entries(a[0])) r.assign(copy, key, value);
  return copy;
}

Coroutine dict_union(Recorder& r, Args a) {
  if (!a[1]->is_dict()) co_return r.not_implemented();
  Value* copy = co_await dict_copy(r, args(a[0]));
  co_await update_dict(r, copy, a[1]);
  co_return copy;
}

Coroutine dict_union_in_place(Recorder& r, Args a) {
  co_await update_dict(r, a[0], a[1]);
  co_return a[0];
}

Coroutine dict_from_keys(Recorder& r, Args a) {
  if (!a[0]->is(as_object(&PyDict_Type))) co_return r.unsupported("fromkeys", a[0]);
  Value* dict = r.make_dict();
  Value* iterator = co_await get_iterator(r, a[1]);
  while (true) {
    Value* key = co_await next_item(r, iterator);
    if (key == r.nothing()) co_return dict;
    co_await put_item(r, dict, key, a.size() == 3 ? a[2] : r.none());
  }
}

Coroutine dict_equals(Recorder& r, Args a) {
  if (!a[1]->is_dict()) co_return r.not_implemented();
  if (r.size(a[0]) != r.size(a[1])) co_return r.boolean(false);
  for (const Table::Entry& entry : r.entries(a[0])) {
    Value* other = r.find(a[1], entry.key);
    if (other == nullptr) co_return r.boolean(false);
    Value* answer = co_await equal(r, entry.value, other);
    if (!answer->is_true()) co_return answer;
  }
  co_return r.boolean(true);
}

template <Form form>
Coroutine dict_view(Recorder& r, Args a) {
  return make_view(r, a[0], form);
}

Py_ssize_t factory_offset(const Args& a) {
  return member_offset(PyDescr_TYPE(a.callee), "default_factory");
}

Coroutine default_init(Recorder& r, Args a) {
  r.set_field(a[0], factory_offset(a), a.find(1));
  if (a.size() > 1) a.positional.erase(a.positional.begin() + 1);
  return dict_update(r, std::move(a));
}

Coroutine default_missing(Recorder& r, Args a) {
  Value* factory = r.field(a[0], factory_offset(a));
  if (factory == nullptr || factory->is_none()) co_return r.raise(PyExc_KeyError);
  Value* value = co_await call(r, factory, args());
  co_await call_special(r, a[0], SLIPSTREAM_NAME("__setitem__"), args(a[1], value));
  co_return value;
}

constexpr Py_ssize_t kProxiedMapping = sizeof(PyObject);

Coroutine proxy_new(Recorder& r, Args a) { return make_proxy(r, a[0]); }

Coroutine proxy_forward(Recorder& r, Args a) {
  Value* mapping = r.field(a[0], kProxiedMapping);
  PyObject* name = PyDescr_NAME(a.callee);
  return call_special(r, mapping, name, std::move(a).rest());
}

constexpr Row kDictRows[] = {
    {"builtins:dict.__contains__", table_contains, 2},
    {"builtins:dict.__delitem__", dict_delete, 2},
    {"builtins:dict.__eq__", dict_equals, 2},
    {"builtins:dict.__getitem__", dict_subscript, 2},
    {"builtins:dict.__init__", dict_update, 1, 2, true},
    {"builtins:dict.__ior__", dict_union_in_place, 2},
    {"builtins:dict.__iter__", container_iterator},
    {"builtins:dict.__len__", container_size},
    {"builtins:dict.__ne__", differs<dict_equals>, 2},
    {"builtins:dict.__new__", new_instance, 1, kAny, true},
    {"builtins:dict.__or__", dict_union, 2},
    {"builtins:dict.__repr__", fold},
    {"builtins:dict.__reversed__", container_reversed},
    {"builtins:dict.__setitem__", dict_set, 3},
    {"builtins:dict.clear", dict_clear},
    {"builtins:dict.copy", dict_copy},
    {"builtins:dict.fromkeys", dict_from_keys, 2, 3},
    {"builtins:dict.get", dict_get, 2, 3},
    {"builtins:dict.items", dict_view<Form::Items>},
    {"builtins:dict.keys", dict_view<Form::Keys>},
    {"builtins:dict.pop", dict_pop, 2, 3},
    {"builtins:dict.setdefault", dict_setdefault, 2, 3},
    {"builtins:dict.update", dict_update, 1, 2, true},
    {"builtins:dict.values", dict_view<Form::ValuesView>},
    {"collections:OrderedDict.__delitem__", dict_delete, 2},
    {"collections:OrderedDict.__init__", dict_update, 1, 2, true},
    {"collections:OrderedDict.__iter__", container_iterator},
    {"collections:OrderedDict.__reversed__", container_reversed},
    {"collections:OrderedDict.__setitem__", dict_set, 3},
    {"collections:OrderedDict.clear", dict_clear},
    {"collections:OrderedDict.copy", ordered_copy},
    {"collections:OrderedDict.items", dict_view<Form::Items>},
    {"collections:OrderedDict.keys", dict_view<Form::Keys>},
    {"collections:OrderedDict.pop", dict_pop, 2, 3},
    {"collections:OrderedDict.setdefault", dict_setdefault, 2, 3},
    {"collections:OrderedDict.update", dict_update, 1, 2, true},
    {"collections:OrderedDict.values", dict_view<Form::ValuesView>},
    {"collections:defaultdict.__init__", default_init, 1, 3, true},
    {"collections:defaultdict.__missing__", default_missing, 2},
    {"types:MappingProxyType", proxy_new},
    {"types:MappingProxyType.__contains__", proxy_forward, 2},
    {"types:MappingProxyType.__getitem__", proxy_forward, 2},
    {"types:MappingProxyType.__iter__", proxy_forward},
    {"types:MappingProxyType.__len__", proxy_forward},
    {"types:MappingProxyType.copy", proxy_forward},
    {"types:MappingProxyType.get", proxy_forward, 2, 3},
    {"types:MappingProxyType.items", proxy_forward},
    {"types:MappingProxyType.keys", proxy_forward},
    {"types:MappingProxyType.values", proxy_forward},
};

}  // namespace

Value* make_proxy(Recorder& r, Value* mapping) {
  Value* proxy = r.make(&PyDictProxy_Type, Form::Fixed, as_object(&PyDictProxy_Type), {mapping});
  proxy->fields = {{kProxiedMapping, mapping}};
  return proxy;
}

Coroutine put_item(Recorder& r, Value* table, Value* key, Value* value) {
  co_await hash_key(r, key);
  r.assign(table, key, value);
  co_return r.none();
}

Coroutine update_dict(Recorder& r, Value* dict, Value* source, bool unique) {
  if (copies_directly(r, dict, source)) {
    for (const Table::Entry& entry : r.entries(source)) {
      if (unique && r.find(dict, entry.key) != nullptr) co_return r.raise(PyExc_TypeError);
      if (dict->is_ordered_dict()) {
        co_await insert(r, dict, entry.key, entry.value);
      } else {
        r.assign(dict, entry.key, entry.value);
      }
    }
    co_return r.none();
  }
  Value* keys = co_await find_attribute(r, source, SLIPSTREAM_NAME("keys"));
  if (keys == r.nothing()) co_return co_await insert_pairs(r, dict, source);
  keys = co_await call(r, keys, args());
  // A plain dict lists the keys first, and so asks only their iterator for a length.
  if (!dict->is_ordered_dict() && keys->type != &PyList_Type) {
    keys = co_await get_iterator(r, keys);
    keys = co_await collect(r, keys);
  }
  Value* iterator = co_await get_iterator(r, keys);
  while (true) {
    Value* key = co_await next_item(r, iterator);
    if (key == r.nothing()) break;
    if (unique) {
      Value* earlier = co_await look_up(r, dict, key);
      if (earlier != r.nothing()) co_return r.raise(PyExc_TypeError);
    }
    Value* value = co_await get_item(r, source, key);
    co_await insert(r, dict, key, value);
  }
  co_return r.none();
}

Coroutine table_contains(Recorder& r, Args a) {
  Value* value = co_await look_up(r, a[0], a[1]);
  co_return r.boolean(value != r.nothing());
}

std::span<const Row> dict_rows() { return kDictRows; }

}  // namespace slipstream::record
