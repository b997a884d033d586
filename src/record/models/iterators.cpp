// The functions that make and advance iterators.
#include "record/models/models.h"

namespace slipstream::record {

using cpython::as;
using cpython::Ref;

namespace {

Coroutine builtin_iter(Recorder& r, Args a) { return get_iterator(r, a[0]); }

Coroutine builtin_next(Recorder& r, Args a) {
  Coroutine next = a.size() == 1 ? next_directly(r, a[0]) : next_item(r, a[0]);
  Value* item = co_await next;
  if (item != r.nothing()) co_return item;
  co_return a.size() == 2 ? a[1] : r.raise(PyExc_StopIteration);
}

Coroutine generator_send(Recorder& r, Args a) {
  if (a[0]->form != Form::Generator) co_return r.unsupported("advancing it", a[0]);
  Value* item = co_await resume_generator(r, a[0], a.size() == 2 ? a[1] : r.none());
  co_return item != r.nothing() ? item : r.raise(PyExc_StopIteration);
}

Coroutine returns_self(Recorder& /*r*/, Args a) { return a[0]; }

// An instance of the class `a.callee`, over iterators of the arguments from `first` on.
template <Form form, std::size_t first>
Coroutine adaptor(Recorder& r, Args a) {
  for (std::size_t i = first; i < a.size(); ++i) a.positional[i] = co_await get_iterator(r, a[i]);
  co_return r.make(as<PyTypeObject>(a.callee), form, a.callee, a.positional);
}

Ref with_keywords(PyObject* function, PyObject* keywords) {
  const Ref operands = Ref::steal(PyTuple_Pack(1, function));
  return Ref::steal(operands ? PyObject_Call(resolve("functools:partial"), operands.get(), keywords)
                             : nullptr);
}

PyObject* strict_zip() {
  static PyObject* const maker = [] {
    const Ref keywords = Ref::steal(Py_BuildValue("{sO}", "strict", Py_True));
    return with_keywords(cpython::as_object(&PyZip_Type), keywords.get()).release();
  }();
  return maker;
}

Coroutine builtin_zip(Recorder& r, Args a) {
  Value* strict = a.find(kAny, SLIPSTREAM_NAME("strict"));
  if (strict != nullptr) strict = co_await truth(r, strict);
  Value* zip = co_await adaptor<Form::Zip, 0>(r, std::move(a));
  if (strict != nullptr && strict->is_true()) {
    zip->cursor = 1;
    zip->maker = strict_zip();
  }
  co_return zip;
}

PyObject* zip_with_filler(PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
  static PyObject* const longest = resolve("itertools:zip_longest");
  const Ref keywords = Ref::steal(Py_BuildValue("{sO}", "fillvalue", given[0]));
  return keywords ? PyObject_VectorcallDict(longest, given + 1, count - 1, keywords.get())
                  : nullptr;
}

Coroutine zip_longest(Recorder& r, Args a) {
  static PyMethodDef definition{"zip_with_filler", _PyCFunction_CAST(zip_with_filler),
                                METH_FASTCALL, nullptr};
  static PyObject* const maker = PyCFunction_New(&definition, nullptr);
  Value* filler = a.find(kAny, SLIPSTREAM_NAME("fillvalue"));
  Value* zip = co_await adaptor<Form::ZipLongest, 1>(
      r, std::move(a).after(filler != nullptr ? filler : r.none()));
  zip->maker = maker;
  co_return zip;
}

Coroutine builtin_enumerate(Recorder& r, Args a) {
  Value* start = a.find(1, SLIPSTREAM_NAME("start"));
  const std::optional<Py_ssize_t> count = start != nullptr ? r.index(start) : 0;
  if (!count || *count > PY_SSIZE_T_MAX / 2) co_return r.unsupported("counting from it", start);
  Value* iterator = co_await get_iterator(r, a[0]);
  co_return r.make(&PyEnum_Type, Form::Enumerate, a.callee, values(iterator, r.integer(*count)));
}

Coroutine builtin_reversed(Recorder& r, Args a) {
  if (a[0]->is_view() || r.is_literal(a[0]) || a[0]->type == &PyTuple_Type) {
    return reverse_iterator(r, a[0]);
  }
  Value* method = r.lookup(a[0]->type, SLIPSTREAM_NAME("__reversed__"));
  if (method == nullptr) return r.unsupported("reversing by index", a[0]);
  return call_special(r, method, a[0], args());
}

// A chain that goes on with an iterator, if it is given one, and then with further iterables.
PyObject* resume_chain(PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
  static PyObject* const chain = resolve("itertools:chain");
  const Ref later = Ref::steal(
      count == 0 ? PyTuple_New(0) : PyObject_CallMethod(chain, "from_iterable", "O", given[0]));
  return later ? PyObject_CallFunctionObjArgs(chain, count == 2 ? given[1] : later.get(),
                                              count == 2 ? later.get() : nullptr, nullptr)
               : nullptr;
}

Coroutine chain_from_iterable(Recorder& r, Args a) {
  static PyMethodDef definition{"resume_chain", _PyCFunction_CAST(resume_chain), METH_FASTCALL,
                                nullptr};
  static PyObject* const maker = PyCFunction_New(&definition, nullptr);
  Value* iterables = co_await get_iterator(r, a[1]);
  co_return r.make(a[0]->as_class(), Form::Chain, maker, values(iterables));
}

Coroutine chain(Recorder& r, Args a) {
  return chain_from_iterable(r, args(r.constant(a.callee), r.make_tuple(a.positional)));
}

Coroutine accumulate(Recorder& r, Args a) {
  Value* iterator = co_await get_iterator(r, a[0]);
  Value* function = a.size() == 2 ? a[1] : r.none();
  co_return r.make(as<PyTypeObject>(a.callee), Form::Accumulate, nullptr,
                   values(iterator, function));
}

Coroutine islice(Recorder& r, Args a) {
  Value* iterator = co_await get_iterator(r, a[0]);
  PyTypeObject* type = as<PyTypeObject>(a.callee);
  Values parts = r.make_slice(std::move(a).rest().positional)->parts;
  for (Value* bound : parts) {
    if (!bound->is_none() && !r.index(bound)) co_return r.unsupported("as a bound", bound);
  }
  parts.insert(parts.begin(), iterator);
  co_return r.make(type, Form::Slice, nullptr, std::move(parts));
}

// An instance of the class `a.callee`, which `maker` makes of the arguments, and that gives
// `items`.
Value* iterator_over(Recorder& r, const Args& a, PyObject* maker, Values items) {
  Value* iterator = r.make(as<PyTypeObject>(a.callee), Form::Forward, maker, a.positional);
  iterator->sequence = std::make_unique<Sequence>(Sequence{std::move(items)});
  return iterator;
}

// Only the finite form.
Coroutine repeat(Recorder& r, Args a) {
  const Py_ssize_t count = r.index(a[1]).value_or(Heap::kMaxSteps);
  if (count >= Heap::kMaxSteps) return r.unsupported("as a count", a[1]);
  return iterator_over(r, a, a.callee, Values(std::max<Py_ssize_t>(count, 0), a[0]));
}

// `product`, `permutations` and `combinations` copy their first `pools` arguments at once. So the
// real function can choose among their positions.
Coroutine choose(Recorder& r, Args a, std::size_t pools) {
  Values items;
  Values indices = a.positional;
  for (std::size_t i = 0; i < pools; ++i) {
    Value* pool = co_await collect_for_tuple(r, a[i]);
    Values positions;
    for (Value* item : r.items(pool)) {
      positions.push_back(r.integer(std::ssize(items)));
      items.push_back(item);
    }
    indices[i] = r.make_tuple(std::move(positions));
    a.positional[i] = r.make_tuple(r.items(pool));
  }
  Value* keywords = r.make_dict();
  for (const auto& [name, value] : a.keywords) r.assign(keywords, r.constant(name), value);
  const Ref real_keywords = r.concrete(keywords);
  const Ref operands = r.concrete(r.make_tuple(indices));
  if (!operands || !real_keywords) co_return r.unsupported("as a count", a.positional.back());
  const Ref choices = Ref::steal(PyObject_Call(a.callee, operands.get(), real_keywords.get()));
  if (!choices) co_return r.adopt(choices);
  Values tuples;
  while (const Ref choice = Ref::steal(r.spend() ? PyIter_Next(choices.get()) : nullptr)) {
    Values chosen;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(choice.get()); ++i) {
      chosen.push_back(items[PyLong_AsSsize_t(PyTuple_GET_ITEM(choice.get(), i))]);
    }
    tuples.push_back(r.make_tuple(std::move(chosen)));
  }
  const Ref maker = with_keywords(a.callee, real_keywords.get());
  co_return maker ? iterator_over(r, a, r.keep(maker.get()), std::move(tuples)) : r.adopt(maker);
}

Coroutine product(Recorder& r, Args a) {
  const std::size_t pools = a.size();
  return choose(r, std::move(a), pools);
}

Coroutine arrangements(Recorder& r, Args a) { return choose(r, std::move(a), 1); }

constexpr Row kIteratorRows[] = {
    {"builtins:enumerate", builtin_enumerate, 1, 2, true},
    {"builtins:filter", adaptor<Form::Filter, 1>, 2},
    {"builtins:iter", builtin_iter},
    {"builtins:map", adaptor<Form::Map, 1>, 2, kAny},
    {"builtins:next", builtin_next, 1, 2},
    {"builtins:range.__reversed__", container_reversed},
    {"builtins:reversed", builtin_reversed},
    {"builtins:zip", builtin_zip, 0, kAny, true},
    {"itertools:accumulate", accumulate, 1, 2},
    {"itertools:chain", chain, 0, kAny},
    {"itertools:chain.from_iterable", chain_from_iterable, 2},
    {"itertools:combinations", arrangements, 1, 2, true},
    {"itertools:combinations_with_replacement", arrangements, 1, 2, true},
    {"itertools:islice", islice, 2, 4},
    {"itertools:permutations", arrangements, 1, 2, true},
    {"itertools:product", product, 1, kAny, true},
    {"itertools:repeat", repeat, 2},
    {"itertools:zip_longest", zip_longest, 0, kAny, true},
    {"types:GeneratorType.__iter__", returns_self},
    {"types:GeneratorType.__next__", generator_send},
    {"types:GeneratorType.send", generator_send, 2},
};

}  // namespace

Coroutine container_iterator(Recorder& r, Args a) { return builtin_iterator(r, a[0]); }

Coroutine container_reversed(Recorder& r, Args a) { return reverse_iterator(r, a[0]); }

std::span<const Row> iterator_rows() { return kIteratorRows; }

}  // namespace slipstream::record
