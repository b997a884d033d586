// Operators, truth, containment, class tests and conversions to text.
#include <algorithm>
#include <array>
#include <string>

#include "cpython/objects.h"
#include "record/python/protocols.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

struct Methods {
  PyObject* forward;
  PyObject* reflected;
  PyObject* in_place;
};

PyObject* dunder(const char* prefix, const char* stem) {
  return PyUnicode_InternFromString((std::string("__") + prefix + stem + "__").c_str());
}

constexpr int kBinaryOperators = 13;

// In the order of the NB_ constants, whose in-place forms follow in the same order.
const std::array<Methods, kBinaryOperators>& binary_methods() {
  static const auto table = [] {
    std::array<Methods, kBinaryOperators> methods{};
    std::size_t next = 0;
    for (const char* stem : {"add", "and", "floordiv", "lshift", "matmul", "mul", "mod", "or",
                             "pow", "rshift", "sub", "truediv", "xor"}) {
      methods[next++] = {dunder("", stem), dunder("r", stem), dunder("i", stem)};
    }
    return methods;
  }();
  return table;
}

// In the order of Py_LT and its like.
const std::array<Methods, 6>& comparison_methods() {
  const auto row = [](const char* forward, const char* reflected) {
    return Methods{dunder("", forward), dunder("", reflected), nullptr};
  };
  static const std::array table{row("lt", "gt"), row("le", "ge"), row("eq", "eq"),
                                row("ne", "ne"), row("gt", "lt"), row("ge", "le")};
  return table;
}

struct Candidate {
  Value* method;
  Value* self;
  Value* other;
};
using Candidates = std::array<Candidate, 3>;

// PyTorch's own methods take any number or tensor.
bool cannot_decline(const Candidate& candidate) {
  const Value* other = candidate.other;
  return candidate.self->is_any_tensor() && candidate.method->type == &PyMethodDescr_Type &&
         (other->is_any_tensor() || PyType_IsSubtype(other->type, &PyFloat_Type) ||
          other->has_flag(Py_TPFLAGS_LONG_SUBCLASS) || other->type == &PyComplex_Type);
}

// Gives NotImplemented if every candidate does.
Coroutine first_implemented(Recorder& r, Candidates candidates) {
  for (const Candidate& candidate : candidates) {
    if (candidate.method == nullptr) continue;
    Coroutine task = call_special(r, candidate.method, candidate.self, args(candidate.other));
    if (cannot_decline(candidate)) co_return co_await tail(std::move(task));
    Value* result = co_await task;
    if (result != r.not_implemented()) co_return result;
  }
  co_return r.not_implemented();
}

// `check` is `__instancecheck__` or `__subclasscheck__`.
Coroutine check_classes(Recorder& r, Value* subject, Value* classes, PyObject* check) {
  const Heap::Nested nested(r);
  if (r.refused()) co_return nullptr;
  if (check == SLIPSTREAM_NAME("__instancecheck__") && classes->is(as_object(subject->type))) {
    co_return r.boolean(true);
  }
  if (cpython::is_union_type(classes->type)) {
    classes =
        co_await Coroutine(r.adopt(Ref::steal(PyObject_GetAttrString(r.pin(classes), "__args__"))));
  }
  if (!classes->is_tuple()) {
    Value* answer = co_await call_special(r, classes, check, args(subject));
    co_return co_await truth(r, answer);
  }
  for (Py_ssize_t i = 0; i < r.size(classes); ++i) {
    Value* answer = co_await check_classes(r, subject, r.item(classes, i), check);
    if (answer->is_true()) co_return answer;
  }
  co_return r.boolean(false);
}

// Whether it is an int in a register, which is now checked not to be negative.
bool is_variable_length(Recorder& r, Value* answer) {
  const std::optional<Term> length =
      answer->type == &PyLong_Type && r.varies(answer) ? r.term(answer) : std::nullopt;
  if (!length) return false;
  const std::optional<Term> negative =
      r.compute(ir::Compute::Less, *length, {ir::Number::of(std::int64_t{0})});
  return negative && !r.number(*negative)->is_true();
}

Coroutine truth_by_method(Recorder& r, Value* method, Value* value) {
  Value* answer = co_await call_special(r, method, value, args());
  if (is_variable_length(r, answer)) co_return co_await truth(r, answer);
  const std::optional<Py_ssize_t> number = r.index(answer);
  co_return number ? r.boolean(*number != 0) : r.unsupported("as a truth value", answer);
}

}  // namespace

PyObject* binary_method(int op) {
  const Methods& names = binary_methods()[op % kBinaryOperators];
  return op < kBinaryOperators ? names.forward : names.in_place;
}

PyObject* comparison_method(int op) { return comparison_methods()[op].forward; }

bool is_binary_method(PyObject* name) {
  const auto names_it = [&](const Methods& row) {
    return name == row.forward || name == row.reflected || name == row.in_place;
  };
  return std::ranges::any_of(binary_methods(), names_it) ||
         std::ranges::any_of(comparison_methods(), names_it);
}

Coroutine binary(Recorder& r, int op, Value* left, Value* right) {
  const Methods& names = binary_methods()[op % kBinaryOperators];
  Candidates candidates{};
  if (op >= kBinaryOperators) candidates[0] = {r.lookup(left->type, names.in_place), left, right};
  candidates[1] = {r.lookup(left->type, names.forward), left, right};
  if (left->type != right->type) {
    candidates[2] = {r.lookup(right->type, names.reflected), right, left};
    if (r.is_subtype(right->type, left->type) &&
        candidates[2].method != r.lookup(left->type, names.reflected)) {
      std::swap(candidates[1], candidates[2]);
    }
  }
  Value* result = co_await tail(first_implemented(r, candidates));
  co_return result != r.not_implemented() ? result : r.raise(PyExc_TypeError);
}

Coroutine compare(Recorder& r, int op, Value* left, Value* right) {
  const Methods& names = comparison_methods()[op];
  Candidates candidates{};
  candidates[0] = {r.lookup(left->type, names.forward), left, right};
  candidates[1] = {r.lookup(right->type, names.reflected), right, left};
  if (left->type != right->type && r.is_subtype(right->type, left->type)) {
    std::swap(candidates[0], candidates[1]);
  }
  Value* result = co_await tail(first_implemented(r, candidates));
  if (result != r.not_implemented()) co_return result;
  if (op != Py_EQ && op != Py_NE) co_return r.raise(PyExc_TypeError);
  co_return r.boolean(r.same(left, right) == (op == Py_EQ));
}

Coroutine truth(Recorder& r, Value* value) {
  if (value->type == &PyBool_Type) return value;
  if (value->is_view()) return r.boolean(r.size(value->parts[0]) != 0);
  // It has only two instances, and before Python 3.13 a branch could not make this call for real.
  if (std::string_view(value->type->tp_name).starts_with("numpy.bool") &&
      value->has_flag(Py_TPFLAGS_IMMUTABLETYPE)) {
    return r.boolean(PyObject_IsTrue(r.pin(value)) == 1);
  }
  Value* method = r.lookup(value->type, SLIPSTREAM_NAME("__bool__"));
  if (method == nullptr) method = r.lookup(value->type, SLIPSTREAM_NAME("__len__"));
  return method != nullptr ? truth_by_method(r, method, value) : r.boolean(true);
}

Coroutine equal(Recorder& r, Value* left, Value* right) {
  const Heap::Nested nested(r);
  if (!r.spend()) co_return nullptr;
  const bool plain = Heap::is_literal_type(left->type) && left->type != &PyFloat_Type &&
                     left->type != &PyComplex_Type;
  if (left == right || (!plain && r.same(left, right))) co_return r.boolean(true);
  Value* answer = co_await compare(r, Py_EQ, left, right);
  co_return co_await truth(r, answer);
}

Coroutine contains(Recorder& r, Value* container, Value* item) {
  if (container->form == Form::Keys) {
    co_await hash_key(r, item);
    co_return r.boolean(r.find(container->parts[0], item) != nullptr);
  }
  if (Value* method = r.lookup(container->type, SLIPSTREAM_NAME("__contains__"))) {
    Value* answer = co_await call_special(r, method, container, args(item));
    co_return co_await truth(r, answer);
  }
  Value* iterator = co_await get_iterator(r, container);
  while (true) {
    Value* member = co_await next_item(r, iterator);
    if (member == r.nothing()) co_return r.boolean(false);
    Value* answer = co_await equal(r, member, item);
    if (answer->is_true()) co_return answer;
  }
}

Coroutine is_instance(Recorder& r, Value* object, Value* classes) {
  return check_classes(r, object, classes, SLIPSTREAM_NAME("__instancecheck__"));
}

Coroutine is_subclass(Recorder& r, Value* type, Value* classes) {
  return check_classes(r, type, classes, SLIPSTREAM_NAME("__subclasscheck__"));
}

Coroutine length(Recorder& r, Value* value) {
  if (value->is_view()) co_return r.integer(r.size(value->parts[0]));
  Value* answer = co_await call_special(r, value, SLIPSTREAM_NAME("__len__"), args());
  if (is_variable_length(r, answer)) co_return answer;
  const std::optional<Py_ssize_t> number = r.index(answer);
  co_return number ? r.integer(*number) : r.unsupported("as a length", answer);
}

Coroutine to_index(Recorder& r, Value* value) {
  if (value->has_flag(Py_TPFLAGS_LONG_SUBCLASS)) return value;
  return call_special(r, value, SLIPSTREAM_NAME("__index__"), args());
}

Coroutine get_item(Recorder& r, Value* container, Value* key) {
  if (container->is_class() && !r.lookup(container->type, SLIPSTREAM_NAME("__getitem__"))) {
    return call_method(r, container, SLIPSTREAM_NAME("__class_getitem__"), args(key));
  }
  return call_special(r, container, SLIPSTREAM_NAME("__getitem__"), args(key));
}

Coroutine hash_key(Recorder& r, Value* key) {
  if (Heap::is_literal_type(key->type)) co_return key;
  const Heap::Nested nested(r);
  if (key->type == &PyTuple_Type) {
    for (Py_ssize_t i = 0; i < r.size(key) && r.spend(); ++i) co_await hash_key(r, r.item(key, i));
    co_return key;
  }
  Value* method = r.lookup(key->type, SLIPSTREAM_NAME("__hash__"));
  if (method->is_none()) co_return r.raise(PyExc_TypeError);
  if (method->origin == Origin::Constant) co_return key;
  if (key->origin == Origin::Made && !key->is_any_tensor()) {
    co_return r.unsupported("a key that has its own __hash__", key);
  }
  co_return co_await call_special(r, method, key, args());
}

Coroutine to_text(Recorder& r, Value* value, int conversion) {
  if (conversion > 2) return r.unsupported("ascii()", value);
  if (conversion == 1 && value->type == &PyUnicode_Type) return value;
  PyObject* name = conversion == 1 ? SLIPSTREAM_NAME("__str__") : SLIPSTREAM_NAME("__repr__");
  return call_special(r, value, name, args());
}

Coroutine format(Recorder& r, Value* value, Value* spec) {
  return call_special(r, value, SLIPSTREAM_NAME("__format__"), args(spec));
}

}  // namespace slipstream::record
