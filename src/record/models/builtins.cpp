// Built-in functions, conversions, and the `operator` and `functools` modules.
#include <opcode.h>

#include <algorithm>

#include "cpython/objects.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

template <Coroutine (*protocol)(Recorder&, Value*)>
Coroutine of_one(Recorder& r, Args a) {
  return protocol(r, a[0]);
}

template <Coroutine (*protocol)(Recorder&, Value*, Value*)>
Coroutine of_two(Recorder& r, Args a) {
  return protocol(r, a[0], a[1]);
}

template <Coroutine (*protocol)(Recorder&, int, Value*, Value*), int op>
Coroutine operation(Recorder& r, Args a) {
  return protocol(r, op, a[0], a[1]);
}

// A function whose name is that of the special method it calls, such as `abs`.
Coroutine by_special_method(Recorder& r, Args a) {
  const Ref own = Ref::steal(PyObject_GetAttrString(a.callee, "__name__"));
  Value* name = r.adopt(Ref::steal(own ? PyUnicode_FromFormat("__%U__", own.get()) : nullptr));
  if (name == nullptr) return nullptr;
  Value* self = a[0];
  return call_special(r, self, r.name(name), std::move(a).rest());
}

Coroutine builtin_round(Recorder& r, Args a) {
  if (a.size() == 2 && a[1]->is_none()) a.positional.pop_back();
  return by_special_method(r, std::move(a));
}

Coroutine to_number(Recorder& r, Args a) {
  if (a.size() != 1 || r.is_literal(a[0])) return fold(r, std::move(a));
  return by_special_method(r, std::move(a));
}

Coroutine to_bool(Recorder& r, Args a) { return a.size() == 0 ? r.boolean(false) : truth(r, a[0]); }

Coroutine to_str(Recorder& r, Args a) {
  return a.size() == 1 ? to_text(r, a[0], 1) : fold(r, std::move(a));
}

Coroutine to_repr(Recorder& r, Args a) { return to_text(r, a[0], 2); }

Coroutine to_formatted(Recorder& r, Args a) {
  return format(r, a[0], a.size() == 2 ? a[1] : r.constant(SLIPSTREAM_NAME("")));
}

Coroutine make_range(Recorder& r, Args a) {
  for (Value*& bound : a.positional) bound = co_await to_index(r, bound);
  co_return co_await fold(r, std::move(a));
}

Coroutine make_slice(Recorder& r, Args a) { return r.make_slice(std::move(a.positional)); }

Coroutine type_of(Recorder& r, Args a) { return r.constant(a[0]->type); }

Coroutine is_callable(Recorder& r, Args a) {
  return r.boolean(r.lookup(a[0]->type, SLIPSTREAM_NAME("__call__")) != nullptr);
}

// A constant is the same object on each replay, so it has the same address.
Coroutine builtin_hash(Recorder& r, Args a) {
  const bool is_function = a[0]->origin == Origin::Constant && PyCFunction_Check(a[0]->real);
  return is_function ? r.integer(PyObject_Hash(a[0]->real)) : fold(r, std::move(a));
}

Coroutine object_id(Recorder& r, Args a) {
  return r.make(&PyLong_Type, Form::Identity, a.callee, std::move(a.positional));
}

Coroutine attribute_or_default(Recorder& r, Value* object, PyObject* name, Value* fallback) {
  Value* value = co_await find_attribute(r, object, name);
  co_return value != r.nothing() ? value : fallback;
}

Coroutine builtin_getattr(Recorder& r, Args a) {
  PyObject* name = r.name(a[1]);
  if (name == nullptr) return r.unsupported("naming an attribute", a[1]);
  return a.size() == 2 ? get_attribute(r, a[0], name) : attribute_or_default(r, a[0], name, a[2]);
}

Coroutine builtin_hasattr(Recorder& r, Args a) {
  a.positional.push_back(r.nothing());
  Value* value = co_await builtin_getattr(r, std::move(a));
  co_return r.boolean(value != r.nothing());
}

// Also `delattr`.
Coroutine builtin_setattr(Recorder& r, Args a) {
  PyObject* name = r.name(a[1]);
  if (name == nullptr) co_return r.unsupported("naming an attribute", a[1]);
  co_await set_attribute(r, a[0], name, a.find(2));
  co_return r.none();
}

Coroutine builtin_vars(Recorder& r, Args a) {
  return get_attribute(r, a[0], SLIPSTREAM_NAME("__dict__"));
}

// With no arguments, it reads the caller's first argument and its `__class__` cell.
Coroutine builtin_super(Recorder& r, Args a) {
  if (a.size() == 2) return make_super(r, a[0], a[1]);
  Frame* frame = r.frame();
  PyCodeObject* code = frame != nullptr ? frame->code->code() : nullptr;
  if (a.size() != 0 || code == nullptr || code->co_argcount == 0) return r.refuse(Reason::Raised);
  const auto content = [&](Value* cell) { return r.field(cell, offsetof(PyCellObject, ob_ref)); };
  Value* self = r.local(*frame, 0);
  if (self != nullptr && self->type == &PyCell_Type) self = content(self);
  for (int index = code->co_nlocalsplus - code->co_nfreevars; index < code->co_nlocalsplus;
       ++index) {
    if (PyTuple_GET_ITEM(code->co_localsplusnames, index) != SLIPSTREAM_NAME("__class__")) continue;
    Value* type = content(frame->locals[index]);
    if (type != nullptr && self != nullptr) return make_super(r, type, self);
  }
  return r.raise(PyExc_RuntimeError);
}

// `any` stops at the first true item, and `all` at the first false one.
template <bool decisive>
Coroutine any_or_all(Recorder& r, Args a) {
  Value* iterator = co_await get_iterator(r, a[0]);
  while (true) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) co_return r.boolean(!decisive);
    item = co_await truth(r, item);
    if (item->is_true() == decisive) co_return item;
  }
}

// Leading literals go through the real `sum`, which may compensate for rounding. The compensation
// is no part of the total, so a sum of literals can be resumed only before its first item.
Coroutine builtin_sum(Recorder& r, Args a) {
  Value* total = a.find(1, SLIPSTREAM_NAME("start"));
  if (total == nullptr) total = r.integer(0);
  Value* iterator = co_await get_iterator(r, a[0]);
  Values literals;
  for (bool is_first = true;; is_first = false) {
    const bool can_resume = is_first || !r.is_literal(total);
    Coroutine next = can_resume ? next_directly(r, iterator, total) : next_item(r, iterator);
    Value* item = co_await next;
    if (item != r.nothing() && r.is_literal(total) && r.is_literal(item)) {
      literals.push_back(item);
      continue;
    }
    if (!literals.empty()) {
      Args so_far = args(r.make_list(std::exchange(literals, Values())), total);
      so_far.callee = a.callee;
      total = co_await fold(r, std::move(so_far));
    }
    if (item == r.nothing()) co_return total;
    total = co_await binary(r, NB_ADD, total, item);
  }
}

Coroutine keyed(Recorder& r, Value* key, Value* item) {
  return key == nullptr || key->is_none() ? item : call(r, key, args(item));
}

// The better of two numbers, with no check of which that is. Null unless they are of one type, and
// one of them varies.
Value* choose_number(Recorder& r, int better, Value* best, Value* item) {
  if (best == nullptr || best->type != item->type ||
      (item->type != &PyFloat_Type && item->type != &PyLong_Type) ||
      (!r.varies(best) && !r.varies(item)))
    return nullptr;
  const std::optional<Term> first = r.term(best);
  const std::optional<Term> second = r.term(item);
  const ir::Compute op = better == Py_LT ? ir::Compute::Min : ir::Compute::Max;
  const std::optional<Term> chosen =
      first && second ? r.compute(op, *first, *second) : std::nullopt;
  return chosen ? r.number(*chosen) : nullptr;
}

template <int better>
Coroutine extreme(Recorder& r, Args a) {
  Value* iterable = a.size() == 1 ? a[0] : r.make_tuple(a.positional);
  Value* iterator = co_await get_iterator(r, iterable);
  Value* best = nullptr;
  Value* best_key = nullptr;
  while (true) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) break;
    Value* key = co_await keyed(r, a.find(kAny, SLIPSTREAM_NAME("key")), item);
    if (Value* either =
            best == best_key && item == key ? choose_number(r, better, best, item) : nullptr) {
      item = key = either;
    } else if (best != nullptr) {
      Value* verdict = co_await compare(r, better, key, best_key);
      verdict = co_await truth(r, verdict);
      if (!verdict->is_true()) continue;
    }
    best = item;
    best_key = key;
  }
  if (best == nullptr) best = a.find(kAny, SLIPSTREAM_NAME("default"));
  co_return best != nullptr ? best : r.raise(PyExc_ValueError);
}

// Whether a NaN lies in the tuple or list, deeper than `depth`.
bool has_nan(PyObject* object, int depth) {
  if (!PyTuple_Check(object) && !PyList_Check(object)) return depth < 0 && Heap::is_nan(object);
  return std::ranges::any_of(std::span(PySequence_Fast_ITEMS(object), Py_SIZE(object)),
                             [&](PyObject* item) { return has_nan(item, depth - 1); });
}

// The first items of tuples, as in `sorted(options.items())`, if those alone decide their order.
Ref distinct_names(Recorder& r, Value* keys) {
  Values names;
  for (Value* key : r.items(keys)) {
    Value* name = key->type == &PyTuple_Type && r.size(key) != 0 ? r.item(key, 0) : r.none();
    const auto is_same = [&](Value* other) { return r.name(other) == r.name(name); };
    if (r.name(name) == nullptr || std::ranges::any_of(names, is_same)) return {};
    names.push_back(name);
  }
  return r.concrete(r.make_list(std::move(names)));
}

// Sorts the positions by their literal keys, with the real `sorted`.
Value* in_order(Recorder& r, const Values& items, Value* keys, bool reverse) {
  Ref real_keys = r.concrete(keys);
  if (!real_keys) real_keys = distinct_names(r, keys);
  if (!real_keys) return r.unsupported("sorting objects that are not literals", keys);
  if (has_nan(real_keys.get(), 1)) return r.unsupported("sorting by keys that hold a NaN", keys);
  const Ref order =
      Ref::steal(PyObject_CallFunction(as_object(&PyRange_Type), "n", std::ssize(items)));
  const Ref operands = Ref::steal(order ? PyTuple_Pack(1, order.get()) : nullptr);
  const Ref options = Ref::steal(
      Py_BuildValue("{sNsO}", "key", PyObject_GetAttrString(real_keys.get(), "__getitem__"),
                    "reverse", reverse ? Py_True : Py_False));
  static PyObject* const sorted = resolve("builtins:sorted");
  Value* positions = r.adopt(Ref::steal(
      operands && options ? PyObject_Call(sorted, operands.get(), options.get()) : nullptr));
  if (positions == nullptr) return nullptr;
  Values result;
  for (Value* position : r.items(positions)) result.push_back(items[r.index(position).value_or(0)]);
  return r.make_list(std::move(result));
}

Coroutine builtin_sorted(Recorder& r, Args a) {
  Value* list = co_await collect(r, a[0]);
  const Values items = r.items(list);
  Values keys;
  for (Value* item : items) {
    Value* key = co_await keyed(r, a.find(kAny, SLIPSTREAM_NAME("key")), item);
    keys.push_back(key);
  }
  Value* reverse = a.find(kAny, SLIPSTREAM_NAME("reverse"));
  if (reverse != nullptr) reverse = co_await truth(r, reverse);
  co_return in_order(r, items, r.make_list(keys), reverse != nullptr && reverse->is_true());
}

Coroutine list_sort(Recorder& r, Args a) {
  Value* list = a[0];
  a.positional[0] = r.make_list(r.items(list));
  Value* sorted = co_await attempt(builtin_sorted(r, std::move(a)));
  if (sorted == nullptr) {  // it may be left half sorted
    r.take_raised();
    co_return r.unsupported("a sort that fails", list);
  }
  r.replace_items(list, r.items(sorted));
  co_return r.none();
}

Coroutine reduce(Recorder& r, Args a) {
  Value* iterator = co_await get_iterator(r, a[1]);
  Value* total = a.find(2);
  while (true) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) co_return total != nullptr ? total : r.raise(PyExc_TypeError);
    if (total != nullptr) item = co_await call(r, a[0], args(total, item));
    total = item;
  }
}

struct PartialLayout {
  PyTypeObject* type = cpython::as<PyTypeObject>(resolve("functools:partial"));
  Py_ssize_t function = member_offset(type, "func");
  Py_ssize_t positional = member_offset(type, "args");
  Py_ssize_t keywords = member_offset(type, "keywords");
  PyObject* placeholder = resolve("functools:Placeholder");  // null before Python 3.14

  [[nodiscard]] bool is_placeholder(const Value* value) const {
    return placeholder != nullptr && value->type == Py_TYPE(placeholder);
  }
};

const PartialLayout& partial_layout() {
  static const PartialLayout layout;
  return layout;
}

// The class is a[0].
Coroutine new_partial(Recorder& r, Args a) {
  const PartialLayout& layout = partial_layout();
  const auto is_gap = [&](Value* given) { return layout.is_placeholder(given); };
  Value* type = a[0];
  Value* function = a[1];
  Values bound(a.positional.begin() + 2, a.positional.end());
  Value* keywords = r.make_dict();
  if (r.is_subtype(function->type, layout.type)) {  // the two become one
    if (function->type != layout.type || function->is_shared() || function->dict != nullptr)
      return r.unsupported("nesting partials", function);
    const Values& first = r.items(r.field(function, layout.positional));
    if (std::ranges::any_of(first, is_gap)) return r.unsupported("nesting partials", function);
    bound.insert(bound.begin(), first.begin(), first.end());
    for (const auto& [name, value] : r.entries(r.field(function, layout.keywords)))
      r.assign(keywords, name, value);
    function = r.field(function, layout.function);
  }
  if (!type->is_class() || r.lookup(type->as_class(), SLIPSTREAM_NAME("__del__")) != nullptr)
    return r.unsupported("making a partial of it", type);
  for (const auto& [name, value] : a.keywords) r.assign(keywords, r.constant(name), value);
  Values parts{type, function};
  // Only its constructor counts the placeholders.
  if (std::ranges::any_of(bound, is_gap)) parts.insert(parts.end(), bound.begin(), bound.end());
  Value* partial = r.make(type->as_class(), Form::Plain, a.callee, std::move(parts));
  partial->fields = {{layout.function, function},
                     {layout.positional, r.make_tuple(std::move(bound))},
                     {layout.keywords, keywords}};
  return partial;
}

Coroutine call_partial(Recorder& r, Args a) {
  const PartialLayout& layout = partial_layout();
  Args all{.positional = r.items(r.field(a[0], layout.positional))};
  auto given = a.positional.begin() + 1;
  for (Value*& bound : all.positional) {
    if (!layout.is_placeholder(bound)) continue;
    if (given == a.positional.end()) return r.raise(PyExc_TypeError);
    bound = *given++;
  }
  all.positional.insert(all.positional.end(), given, a.positional.end());
  Value* keywords = r.make_dict();
  for (const auto& [key, value] : r.entries(r.field(a[0], layout.keywords))) {
    r.assign(keywords, key, value);
  }
  for (const auto& [name, value] : a.keywords) r.assign(keywords, r.constant(name), value);
  for (const auto& [key, value] : r.entries(keywords)) {
    if (r.name(key) == nullptr) return r.unsupported("naming an argument", key);
    all.keywords.push_back({r.name(key), value});
  }
  return call(r, r.field(a[0], layout.function), std::move(all));
}

Coroutine make_getter(Recorder& r, Args a) {
  return r.make(cpython::as<PyTypeObject>(a.callee), Form::Fixed, a.callee, a.positional);
}

// Such as "encoder.weight".
Coroutine get_dotted(Recorder& r, Value* object, Value* path) {
  Value* names = co_await call_method(r, path, SLIPSTREAM_NAME("split"),
                                      args(r.constant(SLIPSTREAM_NAME("."))));
  for (Value* name : r.items(names)) object = co_await builtin_getattr(r, args(object, name));
  co_return object;
}

// Of `attrgetter` and `itemgetter`.
template <Coroutine (*get)(Recorder&, Value*, Value*)>
Coroutine apply_getter(Recorder& r, Args a) {
  if (a[0]->origin != Origin::Made) co_return r.refuse(Reason::NoModel, qualified_name(a.callee));
  Values found;
  for (Value* key : a[0]->parts) {
    Value* item = co_await get(r, a[1], key);
    found.push_back(item);
  }
  co_return found.size() == 1 ? found[0] : r.make_tuple(std::move(found));
}

// Libraries make a key for a cache of their keyword arguments so. The bytes for anything but these
// depend on which objects are the same.
Coroutine pickle_options(Recorder& r, Args a) {
  const auto is_simple = [](const Table::Entry& entry) {
    const PyTypeObject* type = entry.value->type;
    return entry.key->type == &PyUnicode_Type && (entry.value->is_none() || type == &PyBool_Type ||
                                                  type == &PyLong_Type || type == &PyFloat_Type);
  };
  const bool folds = a[0]->type == &PyDict_Type && std::ranges::all_of(r.entries(a[0]), is_simple);
  return folds ? fold(r, std::move(a)) : r.refuse(Reason::NoModel, qualified_name(a.callee));
}

constexpr Row kBuiltinRows[] = {
    {"_pickle:dumps", pickle_options},
    {"builtins:abs", by_special_method},
    {"builtins:all", any_or_all<false>},
    {"builtins:any", any_or_all<true>},
    {"builtins:bool", to_bool, 0, 1},
    {"builtins:callable", is_callable},
    {"builtins:chr", fold},
    {"builtins:complex", fold, 0, 2, true},
    {"builtins:delattr", builtin_setattr, 2},
    {"builtins:divmod", fold, 2},
    {"builtins:float", to_number, 0, 1},
    {"builtins:format", to_formatted, 1, 2},
    {"builtins:getattr", builtin_getattr, 2, 3},
    {"builtins:hasattr", builtin_hasattr, 2},
    {"builtins:hash", builtin_hash},
    {"builtins:id", object_id},
    {"builtins:int", to_number, 0, 2},
    {"builtins:isinstance", of_two<is_instance>, 2},
    {"builtins:issubclass", of_two<is_subclass>, 2},
    {"builtins:len", of_one<length>},
    {"builtins:list.sort", list_sort, 1, 1, true},
    {"builtins:max", extreme<Py_GT>, 1, kAny, true},
    {"builtins:min", extreme<Py_LT>, 1, kAny, true},
    {"builtins:ord", fold},
    {"builtins:pow", operation<binary, NB_POWER>, 2},
    {"builtins:range", make_range, 1, 3},
    {"builtins:repr", to_repr},
    {"builtins:round", builtin_round, 1, 2},
    {"builtins:setattr", builtin_setattr, 3},
    {"builtins:slice", make_slice, 1, 3},
    {"builtins:sorted", builtin_sorted, 1, 1, true},
    {"builtins:str", to_str, 0, 3},
    {"builtins:sum", builtin_sum, 1, 2, true},
    {"builtins:super", builtin_super, 0, 2},
    {"builtins:type", type_of},
    {"builtins:vars", builtin_vars},
    {"functools:partial.__call__", call_partial, 1, kAny, true},
    {"functools:partial.__new__", new_partial, 2, kAny, true},
    {"functools:reduce", reduce, 2, 3},
    {"operator:add", operation<binary, NB_ADD>, 2},
    {"operator:and_", operation<binary, NB_AND>, 2},
    {"operator:attrgetter", make_getter, 1, kAny},
    {"operator:attrgetter.__call__", apply_getter<get_dotted>, 2},
    {"operator:eq", operation<compare, Py_EQ>, 2},
    {"operator:floordiv", operation<binary, NB_FLOOR_DIVIDE>, 2},
    {"operator:ge", operation<compare, Py_GE>, 2},
    {"operator:getitem", of_two<get_item>, 2},
    {"operator:gt", operation<compare, Py_GT>, 2},
    {"operator:index", of_one<to_index>},
    {"operator:itemgetter", make_getter, 1, kAny},
    {"operator:itemgetter.__call__", apply_getter<get_item>, 2},
    {"operator:le", operation<compare, Py_LE>, 2},
    {"operator:lt", operation<compare, Py_LT>, 2},
    {"operator:matmul", operation<binary, NB_MATRIX_MULTIPLY>, 2},
    {"operator:mod", operation<binary, NB_REMAINDER>, 2},
    {"operator:mul", operation<binary, NB_MULTIPLY>, 2},
    {"operator:ne", operation<compare, Py_NE>, 2},
    {"operator:neg", by_special_method},
    {"operator:or_", operation<binary, NB_OR>, 2},
    {"operator:pow", operation<binary, NB_POWER>, 2},
    {"operator:sub", operation<binary, NB_SUBTRACT>, 2},
    {"operator:truediv", operation<binary, NB_TRUE_DIVIDE>, 2},
    {"torch:Size", fold, 0, 1},
    {"torch:device", fold, 0, 2, true},
};

}  // namespace

std::span<const Row> builtin_rows() { return kBuiltinRows; }

}  // namespace slipstream::record
