// Pure functions of literals. The recorder calls them itself, and their results are constants.
#include <algorithm>
#include <string_view>

#include "record/models/models.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

// Each makes no other use of an iterable than to read all of it.
constexpr std::string_view kDrains[] = {"dist", "from_bytes", "fsum",      "join",
                                        "prod", "sumprod",    "torch.Size"};

// With `scalars`, an instance of a subclass of int, float or str counts as a literal.
Coroutine fold_with(Recorder& r, const Args& a, bool scalars) {
  if (std::optional<Coroutine> task = apply_to_variables(r, a)) return *std::move(task);
  Value* culprit = nullptr;
  const auto real = [&](Value* value) {
    Ref object = r.concrete(value);
    if (!object && scalars && Heap::is_scalar_subclass(value)) object = Ref::borrow(r.pin(value));
    if (!object) culprit = value;
    return object;
  };
  const Ref positional = Ref::steal(PyTuple_New(std::ssize(a.positional)));
  const Ref keywords = Ref::steal(PyDict_New());
  if (!positional || !keywords) return r.adopt({});
  for (std::size_t i = 0; i < a.size(); ++i) {
    PyTuple_SET_ITEM(positional.get(), i, real(a[i]).release());
  }
  for (const auto& [name, value] : a.keywords) {
    const Ref object = real(value);
    if (object && PyDict_SetItem(keywords.get(), name, object.get()) < 0) return r.adopt({});
  }
  if (culprit != nullptr) {
    return r.unsupported(("calling " + qualified_name(a.callee)).c_str(), culprit);
  }
  return r.adopt(Ref::steal(PyObject_Call(a.callee, positional.get(), keywords.get())));
}

// Such as `", ".join(name for name in names)` and `math.prod(map(int, sizes))`.
Coroutine fold_drained(Recorder& r, Args a, std::size_t position) {
  a.positional[position] = co_await collect(r, a[position]);
  co_return co_await fold(r, std::move(a));
}

}  // namespace

Coroutine fold(Recorder& r, Args a) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (!a[i]->is_iterator() && !a[i]->is_view()) continue;
    if (std::ranges::count(kDrains, name_of(a.callee)) != 0)
      return fold_drained(r, std::move(a), i);
  }
  return fold_with(r, a, false);
}

Coroutine fold_method(Recorder& r, Args a) {
  if (!Py_IS_TYPE(a.callee, &PyWrapperDescr_Type)) return fold(r, std::move(a));
  PyObject* name = PyDescr_NAME(a.callee);
  if (name == SLIPSTREAM_NAME("__iter__")) {
    return r.is_literal(a[0]) ? builtin_iterator(r, a[0]) : r.unsupported("iterating", a[0]);
  }
  if (name == SLIPSTREAM_NAME("__mod__") && PyDescr_TYPE(a.callee) == &PyUnicode_Type) {
    return fold(r, std::move(a));
  }
  // The slots of literal types look at no attribute of their operands, and decline other objects.
  if (a.size() == 2 && is_binary_method(name) && a[1]->type != a[0]->type &&
      a[1]->form != Form::Identity && !Heap::is_scalar_subclass(a[1]) && !r.is_literal(a[1])) {
    return r.not_implemented();
  }
  return fold_with(r, a, true);
}

}  // namespace slipstream::record
