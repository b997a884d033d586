// Numbers in registers, and the literals that are made of them. Each has the object that it is in
// this call, so any model may treat it as a literal: pinning it adds a check to the trace.
#include <algorithm>

#include "bridge/numbers.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

std::optional<Term> Heap::term(Value* value) {
  if (value->real == nullptr) return std::nullopt;
  const std::optional<ir::Number> now = bridge::to_number(value->real);
  if (!now) return std::nullopt;
  if (!varies(value)) {
    pin(value);
    return Term{*now};
  }
  if (value->number == ir::kNoNumber) value->number = add_number_input(value);
  return Term{*now, value->number};
}

ir::NumberId Heap::add_number_input(Value* value) {
  return epoch().numbers.emplace_back(tape_.add_number(), slot_of(value)).first;
}

bool Heap::varies(Value* value) {
  if (value->type == &PyTuple_Type || value->type == &PyList_Type) {
    const Nested nested(*this);
    return !refused() &&
           std::ranges::any_of(items(value), [&](Value* item) { return varies(item); });
  }
  return value->variable && !value->pinned;
}

Value* Heap::make_variable(const Ref& now, Form form) {
  if (!now) return adopt(now);
  alive_.push_back(now);
  Value* value = make(Py_TYPE(now.get()), form);
  value->real = now.get();
  value->variable = true;
  return value;
}

Value* Heap::number(const Term& term) {
  const Ref now = Ref::steal(bridge::to_object(term.now));
  if (!term.varies()) return adopt(now);
  if (term.now.kind == ir::Number::Kind::Bool) {
    tape().check(term);
    return adopt(now);
  }
  Value* value = make_variable(now, Form::Number);
  if (value != nullptr) value->number = term.id;
  return value;
}

std::optional<Term> Heap::compute(ir::Compute op, const Term& a, const Term& b) {
  const std::optional<ir::Number> now = ir::evaluate(op, a.now, b.now);
  if (!now) return std::nullopt;
  return Term{*now, a.varies() || b.varies() ? tape().compute(op, a, b) : ir::kNoNumber};
}

Value* Heap::derive(const Ref& now, PyObject* maker, Values parts) {
  Value* value = make_variable(now, Form::Derived);
  if (value == nullptr) return nullptr;
  value->maker = maker;
  value->parts = std::move(parts);
  return value;
}

Value* Heap::make_size(Values sizes) {
  Value* tuple = make_tuple(sizes);
  PyObject* type = as_object(bridge::torch_types().size);
  const Ref now = Ref::steal(PyObject_CallOneArg(type, present(tuple).get()));
  if (!varies(tuple)) {
    concrete(tuple);
    return adopt(now);
  }
  Value* size = derive(now, type, {tuple});
  if (size != nullptr) size->sequence = std::make_unique<Sequence>(Sequence{std::move(sizes)});
  return size;
}

Ref Heap::present(Value* value) {
  if (!varies(value)) return concrete(value);
  if (value->real != nullptr && is_literal_type(value->type)) return Ref::borrow(value->real);
  const Values parts = items(value);
  Ref tuple = Ref::steal(PyTuple_New(std::ssize(parts)));
  for (Py_ssize_t i = 0; tuple && i < std::ssize(parts); ++i) {
    Ref part = present(parts[i]);
    if (!part) return {};
    PyTuple_SET_ITEM(tuple.get(), i, part.release());
  }
  return tuple;
}

bool Heap::is_open_ended(Value* list) {
  return list->variable && list->type == &PyList_Type && !sequence(list).measured;
}

Value* Heap::length(Value* container) {
  if (!is_open_ended(container)) return integer(size(container));
  const Sequence& own = *container->sequence;
  if (container->number == ir::kNoNumber) container->number = add_number_input(container);
  const std::optional<Term> total =
      compute(ir::Compute::Add, {ir::Number::of(std::int64_t{own.original}), container->number},
              {ir::Number::of(std::int64_t{std::ssize(own.items) - own.original})});
  return number(total.value_or(Term()));
}

Value* Heap::item_from_end(Value* list, Py_ssize_t index) {
  if (!is_open_ended(list) || index >= 0 || -index > std::ssize(list->sequence->items))
    return nullptr;
  const Sequence& own = *list->sequence;
  const Py_ssize_t position = std::ssize(own.items) + index;
  if (position >= own.original) return own.items[position];
  return loaded({.source = guards::Source::Item,
                 .from = slot_of(list),
                 .number = static_cast<std::int32_t>(position - own.original)},
                PyList_GET_ITEM(list->real, position));
}

}  // namespace slipstream::record
