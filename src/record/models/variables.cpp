// Pure functions of literals that vary: arithmetic, ranges, `torch.Size` and text. Whatever is not
// here pins its operands, and is folded.
#include <algorithm>
#include <climits>
#include <cmath>
#include <string>
#include <string_view>

#include "cpython/objects.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::Ref;
using ir::Compute;

namespace {

struct Operation {
  std::string_view name;
  Compute op;
  bool swapped = false;
  bool negated = false;
};

constexpr Operation kOfOne[] = {
    {"__abs__", Compute::Abs},
    {"__ceil__", Compute::Ceil},
    {"__float__", Compute::ToFloat},
    {"__floor__", Compute::Floor},
    {"__index__", Compute::Truncate},
    {"__int__", Compute::Truncate},
    {"__invert__", Compute::Invert},
    {"__neg__", Compute::Negate},
    {"__round__", Compute::Round},
    {"__trunc__", Compute::Truncate},
    {"ceil", Compute::Ceil},
    {"cos", Compute::Cos},
    {"exp", Compute::Exp},
    {"float", Compute::ToFloat},
    {"floor", Compute::Floor},
    {"int", Compute::Truncate},
    {"log", Compute::Log},
    {"log2", Compute::Log2},
    {"sin", Compute::Sin},
    {"sqrt", Compute::Sqrt},
    {"trunc", Compute::Truncate},
};

constexpr Operation kOfTwo[] = {
    {"__add__", Compute::Add},
    {"__radd__", Compute::Add, true},
    {"__sub__", Compute::Subtract},
    {"__rsub__", Compute::Subtract, true},
    {"__mul__", Compute::Multiply},
    {"__rmul__", Compute::Multiply, true},
    {"__truediv__", Compute::Divide},
    {"__rtruediv__", Compute::Divide, true},
    {"__floordiv__", Compute::FloorDivide},
    {"__rfloordiv__", Compute::FloorDivide, true},
    {"__mod__", Compute::Remainder},
    {"__rmod__", Compute::Remainder, true},
    {"__pow__", Compute::Power},
    {"__rpow__", Compute::Power, true},
    {"__lshift__", Compute::ShiftLeft},
    {"__rlshift__", Compute::ShiftLeft, true},
    {"__rshift__", Compute::ShiftRight},
    {"__rrshift__", Compute::ShiftRight, true},
    {"__and__", Compute::And},
    {"__rand__", Compute::And, true},
    {"__or__", Compute::Or},
    {"__ror__", Compute::Or, true},
    {"__xor__", Compute::Xor},
    {"__rxor__", Compute::Xor, true},
    {"__lt__", Compute::Less},
    {"__gt__", Compute::Less, true},
    {"__le__", Compute::LessEqual},
    {"__ge__", Compute::LessEqual, true},
    {"__eq__", Compute::Equal},
    {"__ne__", Compute::Equal, false, true},
};

constexpr std::string_view kTextMethods[] = {"__add__", "__format__", "__mod__", "__repr__",
                                             "__str__", "format",     "join"};

// Those of tuples, which torch.Size has too.
constexpr std::string_view kSizeMethods[] = {"__add__", "__getitem__", "__mul__", "__rmul__",
                                             "__eq__",  "__ne__",      "__len__", "__iter__"};

bool is_method(PyObject* callable) {
  return Py_IS_TYPE(callable, &PyWrapperDescr_Type) || Py_IS_TYPE(callable, &PyMethodDescr_Type);
}

Value* arithmetic(Recorder& r, const Args& a, std::string_view name) {
  if (name == "__pos__") return a[0];
  const bool is_truth = name == "__bool__";
  const std::span<const Operation> table =
      a.size() == 1 ? std::span<const Operation>(kOfOne) : kOfTwo;
  const auto row = std::ranges::find(table, name, &Operation::name);
  if (row == table.end() && !is_truth) return nullptr;
  const Operation operation = is_truth ? Operation{name, Compute::Equal, false, true} : *row;
  if (a.size() == 2 && !a[1]->has_flag(Py_TPFLAGS_LONG_SUBCLASS) &&
      (PyDescr_TYPE(a.callee) != &PyFloat_Type || !PyType_IsSubtype(a[1]->type, &PyFloat_Type))) {
    return r.not_implemented();
  }
  std::optional<Term> first = r.term(a[0]);
  std::optional<Term> second =
      is_truth ? Term{ir::Number::of(std::int64_t{0})} : r.term(a.positional.back());
  if (!first || !second) return nullptr;
  if (operation.swapped) std::swap(first, second);
  const std::optional<Term> result = r.compute(operation.op, *first, *second);
  Value* value = result ? r.number(*result) : nullptr;
  return value != nullptr && operation.negated ? r.boolean(!value->is_true()) : value;
}

// Of ints alone: a sum of floats may compensate for rounding.
Value* combined(Recorder& r, Compute op, Value* start, Value* sequence) {
  if (!sequence->is_list() && !sequence->is_tuple()) return nullptr;
  std::optional<Term> total = start->type == &PyLong_Type ? r.term(start) : std::nullopt;
  for (Value* item : Values(r.items(sequence))) {
    const std::optional<Term> next = item->type == &PyLong_Type ? r.term(item) : std::nullopt;
    total = total && next ? r.compute(op, *total, *next) : std::nullopt;
  }
  return total ? r.number(*total) : nullptr;
}

Value* as_size(Recorder& r, Value* sequence) {
  if (!sequence->is_list() && !sequence->is_tuple()) return nullptr;
  const auto is_int = [](const Value* item) { return item->type == &PyLong_Type; };
  return std::ranges::all_of(r.items(sequence), is_int) ? r.make_size(r.items(sequence)) : nullptr;
}

Coroutine size_method(Recorder& r, Args a, PyObject* name) {
  if (name == SLIPSTREAM_NAME("__radd__")) {
    if (!a[1]->is_tuple()) co_return r.not_implemented();
    std::swap(a.positional[0], a.positional[1]);
    name = SLIPSTREAM_NAME("__add__");
  }
  a.positional[0] = r.make_tuple(r.items(a[0]));
  Value* result = co_await call(r, r.lookup(&PyTuple_Type, name), std::move(a));
  if (result->type != &PyTuple_Type) co_return result;
  Value* size = as_size(r, result);
  co_return size != nullptr ? size : r.unsupported("a size that is not an int", result);
}

// The same arguments with awkward numbers and with `text` for each str, so that most ways to make
// text that could fail do.
Ref awkward(Recorder& r, Value* value, PyObject* text) {
  if (!r.varies(value)) return r.present(value);
  if (value->type == &PyUnicode_Type) return Ref::borrow(text);
  if (value->type == &PyFloat_Type) return Ref::steal(PyFloat_FromDouble(std::nan("")));
  if (value->type == &PyLong_Type) return Ref::steal(PyLong_FromLongLong(-LLONG_MAX));
  if (Heap::is_literal_type(value->type)) return r.present(value);
  const Values items = r.items(value);
  Ref tuple = Ref::steal(PyTuple_New(std::ssize(items)));
  for (Py_ssize_t i = 0; tuple && i < std::ssize(items); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, awkward(r, items[i], text).release());
  }
  return tuple;
}

// A script makes the text if it is needed, where an exception would be out of place.
Value* text(Recorder& r, Args a, std::string_view name) {
  const bool has_template = name == "__mod__" || name == "format";
  if (has_template) r.pin(a[0]);
  if (name == "__format__") r.concrete(a.positional.back());
  if (name == "join" && a.size() == 2 && a[1]->is_list())
    a.positional[1] = r.make_tuple(r.items(a[1]));
  Value* operands = r.make_tuple(a.positional);
  if (!r.is_literal(operands) || !r.varies(operands)) return nullptr;
  const Ref real = r.present(operands);
  const Ref now = Ref::steal(real ? PyObject_Call(a.callee, real.get(), nullptr) : nullptr);
  const bool is_text = now && PyUnicode_CheckExact(now.get());
  const auto takes = [&](PyObject* text) {
    const Ref probe = awkward(r, operands, text);
    return probe && Ref::steal(PyObject_Call(a.callee, probe.get(), nullptr));
  };
  const bool is_safe = is_text && takes(SLIPSTREAM_NAME("")) && takes(SLIPSTREAM_NAME("?!"));
  PyErr_Clear();
  return is_safe ? r.derive(now, a.callee, std::move(a.positional)) : nullptr;
}

Value* quotient_and_remainder(Recorder& r, const Args& a) {
  const std::optional<Term> first = r.term(a[0]);
  const std::optional<Term> second = r.term(a[1]);
  Values both;
  for (const Compute op : {Compute::FloorDivide, Compute::Remainder}) {
    const std::optional<Term> part =
        first && second ? r.compute(op, *first, *second) : std::nullopt;
    if (!part) return nullptr;
    both.push_back(r.number(*part));
  }
  return r.make_tuple(std::move(both));
}

// Only a step of zero could make it fail.
Value* range_of(Recorder& r, const Args& a) {
  const auto is_int = [](const Value* bound) { return bound->type == &PyLong_Type; };
  if (!std::ranges::all_of(a.positional, is_int)) return nullptr;
  if (a.size() == 3 && r.index(a[2]).value_or(0) == 0) return nullptr;
  const Ref bounds = r.present(r.make_tuple(a.positional));
  if (!bounds) return nullptr;
  return r.derive(Ref::steal(PyObject_Call(a.callee, bounds.get(), nullptr)), a.callee,
                  a.positional);
}

Value* function(Recorder& r, const Args& a, std::string_view name) {
  if (name == "range") return range_of(r, a);
  if (a.size() == 1 && name == "torch.Size") return as_size(r, a[0]);
  if (a.size() == 1 && name == "prod") return combined(r, Compute::Multiply, r.integer(1), a[0]);
  if (a.size() == 2 && name == "divmod") return quotient_and_remainder(r, a);
  if (a.size() == 2 && name == "sum") return combined(r, Compute::Add, a[1], a[0]);
  return a.size() == 1 ? arithmetic(r, a, name) : nullptr;
}

}  // namespace

std::optional<Coroutine> apply_to_variables(Recorder& r, const Args& a) {
  const auto varies = [&](Value* value) { return r.varies(value); };
  if (!a.keywords.empty() || !std::ranges::any_of(a.positional, varies)) return std::nullopt;
  const std::string name = name_of(a.callee);
  const PyTypeObject* owner = is_method(a.callee) ? PyDescr_TYPE(a.callee) : nullptr;
  const bool is_of_number = owner == &PyLong_Type || owner == &PyFloat_Type;
  Value* result = nullptr;
  if (owner == nullptr) {
    result = function(r, a, name);
  } else if (is_of_number && a.size() <= 2 && (result = arithmetic(r, a, name))) {
    return result;
  } else if (owner == bridge::torch_types().size && name == "numel") {
    result = combined(r, Compute::Multiply, r.integer(1), a[0]);
  } else if (owner == bridge::torch_types().size &&
             (name == "__radd__" || std::ranges::count(kSizeMethods, name) != 0)) {
    return size_method(r, a, PyDescr_NAME(a.callee));
  } else if (std::ranges::count(kTextMethods, name) != 0 &&
             (owner == &PyUnicode_Type || name == "__format__" || name == "__repr__")) {
    result = text(r, a, name);
  }
  if (result != nullptr) return result;
  // Pinning a float would cost a recording for each value. Ints are mostly sizes, which recur.
  const auto is_changing_float = [&](Value* value) {
    return value->type == &PyFloat_Type && r.varies(value);
  };
  if (std::ranges::any_of(a.positional, is_changing_float) && r.has_offer())
    return r.refuse(Reason::NoModel, name);
  return std::nullopt;
}

}  // namespace slipstream::record
