#include "record/python/script_writer.h"

#include <algorithm>
#include <iterator>

#include "record/python/frame.h"

#include "cpython/objects.h"
#include "cpython/sets.h"

namespace slipstream::record {

using trace::Action;
using trace::Operand;

namespace {

constexpr Py_ssize_t kCode = offsetof(PyFunctionObject, func_code);
constexpr Py_ssize_t kGlobals = offsetof(PyFunctionObject, func_globals);
constexpr Py_ssize_t kBuiltins = offsetof(PyFunctionObject, func_builtins);

PyObject* fill_like(PyObject* /*self*/, PyObject* const* args, Py_ssize_t /*count*/) {
  return cpython::fill_like(args[0], args[1]) ? Py_NewRef(Py_None) : nullptr;
}

bool has_twin(const Value* value) { return value->table && value->table->twin; }

}  // namespace

Operand ScriptWriter::add(Action action, std::vector<Operand> operands, std::int64_t number) {
  heap_.spend();
  script_.push_back({action, number, std::move(operands)});
  return {Operand::Kind::Temporary, static_cast<std::int32_t>(script_.size() - 1)};
}

Operand ScriptWriter::method(PyTypeObject* type, PyObject* name) {
  return Operand::of(heap_.keep(cpython::type_lookup(type, nullptr, name)));
}

Operand ScriptWriter::build(Value* value) {
  if (value == nullptr || heap_.refused()) return {};
  if (value->origin == Origin::Constant) return Operand::of(heap_.keep(value->real));
  if (value->origin == Origin::Made && value->pinned) return Operand::of(heap_.keep(value->real));
  if (value->form == Form::Number) return {Operand::Kind::Number, value->number};
  if (value->form == Form::Tensor) {
    if (heap_.tape().is_wrapper(value->tensor))
      heap_.refuse(Reason::CannotRebuild, "a tensor that a transform has wrapped");
    if (mode_ == Mode::Escapes) heap_.note_escape(value);
    if (value->dict != nullptr) build(value->dict);
    return {Operand::Kind::Tensor, value->tensor};
  }
  if (const auto known = built_.find(value); known != built_.end()) return known->second;
  if (value->is_shared()) return {Operand::Kind::Held, heap_.hold(value)};
  const Heap::Nested nested(heap_);
  const Operand operand = create(value);
  // Creating an iterator fills what it walks, and that may have led back here.
  const auto [entry, is_new] = built_.try_emplace(value, operand);
  if (!is_new) return entry->second;
  order_.push_back(value);
  if (value->form == Form::Plain || value->form == Form::Function) unfilled_.push_back(value);
  return operand;
}

std::vector<Operand> ScriptWriter::build_all(const Values& values) {
  std::vector<Operand> operands;
  operands.reserve(values.size());
  for (Value* value : values) operands.push_back(build(value));
  return operands;
}

Operand ScriptWriter::create(Value* value) {
  if (value->owner != nullptr && value->owner->form == Form::Tensor)
    return add(Action::InstanceDict, {{Operand::Kind::Tensor, value->owner->tensor}});
  if (value->owner != nullptr) return add(Action::InstanceDict, {build(value->owner)});
  if (value->type == &PyTuple_Type) return add(Action::Tuple, build_all(heap_.items(value)));
  if (value->type == &PyList_Type) return add(Action::List);
  if (value->type == &PyDict_Type) return add(Action::Dict);
  if (value->form == Form::Function) {
    return add(Action::Function,
               build_all({heap_.field(value, kCode), heap_.field(value, kGlobals)}));
  }
  if (value->form == Form::Token) {  // one that has been used: a live one is a store's result
    const Operand variable = build(value->parts[0]);
    const Operand token =
        add(Action::Call, {method(&PyContextVar_Type, SLIPSTREAM_NAME("set")), variable, variable});
    add(Action::Call, {method(&PyContextVar_Type, SLIPSTREAM_NAME("reset")), variable, token});
    return token;
  }
  if (value->form == Form::Generator) return create_generator(*value->frame);
  if (value->maker != nullptr) return create_by_maker(value);
  heap_.refuse(Reason::CannotRebuild, std::string("a ") + value->type->tp_name);
  return {};
}

Operand ScriptWriter::create_by_maker(Value* value) {
  std::vector<Operand> operands = build_all(value->parts);
  operands.insert(operands.begin(), Operand::of(heap_.keep(value->maker)));
  const bool is_frozen = value->type == &PyFrozenSet_Type;
  if (is_frozen && !has_twin(value)) {
    Values members;
    for (const Table::Entry& entry : heap_.entries(value)) members.push_back(entry.key);
    operands.push_back(add(Action::Tuple, build_all(members)));
  }
  if (value->is_iterator() || value->form == Form::Future) fill_pending();
  const Operand object = add(Action::Call, std::move(operands));
  if (is_frozen && has_twin(value)) fill_set(value, object);
  if (value->is_iterator()) position(value, object);
  return object;
}

void ScriptWriter::position(Value* iterator, Operand object) {
  const bool has_ended = iterator->cursor < 0;
  const bool walks_list =
      iterator->type == &PyListIter_Type || iterator->type == &PyListRevIter_Type;
  bool is_lost = !has_ended && iterator->walks_table() && !heap_.is_current(iterator);
  if (walks_list && iterator->parts[0]->sequence) {  // a new one cannot be put past the list's end
    const Py_ssize_t reached = iterator->cursor + (iterator->form == Form::Backward ? 1 : 0);
    is_lost = reached > std::ssize(iterator->parts[0]->sequence->items);
  }
  if (is_lost) heap_.refuse(Reason::CannotRebuild, "an iterator whose container has changed");
  if (iterator->type == &PyListRevIter_Type && !has_ended) {  // the list's length may have changed
    add(Action::Call, {method(iterator->type, SLIPSTREAM_NAME("__setstate__")), object,
                       build(heap_.integer(iterator->cursor))});
  } else if (has_ended && (walks_list || iterator->walks_table())) {  // it may grow again
    add(Action::Advance, {object}, PY_SSIZE_T_MAX);
  } else if (iterator->position != 0) {
    add(Action::Advance, {object}, iterator->position);
  }
}

void ScriptWriter::fill_set(Value* set, Operand object) {
  static PyMethodDef definition{"fill_like", _PyCFunction_CAST(fill_like), METH_FASTCALL, nullptr};
  static PyObject* const function = PyCFunction_New(&definition, nullptr);
  const cpython::Ref twin = cpython::exact_copy(set->table->twin.get());
  add(Action::Call, {Operand::of(function), object, Operand::of(heap_.keep(twin.get()))});
}

Operand ScriptWriter::create_generator(const Frame& frame) {
  std::vector<Operand> operands{build(frame.function),
                                Operand::of(heap_.keep(cpython::as_object(frame.code->code())))};
  if (frame.state == Frame::State::Finished)
    return add(Action::Generator, std::move(operands), trace::kEnded);
  const bool has_begun = frame.current->op != cpython::Op::MakeGenerator;
  for (const Values* slots : {&frame.locals, &frame.stack}) {
    for (Value* slot : *slots) operands.push_back(build(slot));
  }
  return add(Action::Generator, std::move(operands), has_begun ? frame.current->next_unit : 0);
}

void ScriptWriter::fill(Value* value) {
  const Operand self = built_.at(value);
  for (const auto& [offset, content] : value->fields) {
    const bool given = offset == kCode || offset == kGlobals || offset == kBuiltins;
    if (value->form == Form::Function && given) continue;
    add(Action::SetField, {self, build(content)}, offset);
  }
  if (value->dict != nullptr) build(value->dict);
  if (value->is_list()) {
    for (Value* item : heap_.items(value)) add(Action::Append, {self, build(item)});
  } else if (value->table && value->type != &PyFrozenSet_Type) {
    fill_table(value);
  }
}

void ScriptWriter::fill_table(Value* value) {
  const Operand self = built_.at(value);
  if (has_twin(value)) return fill_set(value, self);
  for (const auto& [key, item] : heap_.entries(value)) {
    if (!value->is_dict()) {
      add(Action::Call, {method(&PySet_Type, SLIPSTREAM_NAME("add")), self, build(key)});
    } else if (value->is_ordered_dict()) {
      add(Action::Call,
          {method(&PyODict_Type, SLIPSTREAM_NAME("__setitem__")), self, build(key), build(item)});
    } else {
      add(Action::SetItem, {self, build(key), build(item)});
    }
  }
}

void ScriptWriter::fill_pending() {
  while (!unfilled_.empty()) {
    Value* value = unfilled_.back();
    unfilled_.pop_back();
    fill(value);
  }
}

bool ScriptWriter::make_stores() {
  const std::vector<Store> stores = heap_.take_stores();
  for (const Store& store : stores) {
    std::vector<Operand> operands = build_all(store.operands);
    fill_pending();
    const Operand result = add(store.action, std::move(operands), store.number);
    if (store.result == nullptr) continue;
    built_[store.result] = result;
    order_.push_back(store.result);
  }
  return !stores.empty();
}

void ScriptWriter::keep_all(bool begins_epoch) {
  // Attributes stored later need a dict to go into. Building one lengthens `order_`.
  for (std::size_t index = 0; index < order_.size(); ++index) {  // NOLINT(modernize-loop-convert)
    Value* value = order_[index];
    if (value->form == Form::Generator || (value->is_iterator() && !begins_epoch))
      heap_.refuse(Reason::CannotRebuild, "an iterator that is stored");
    if (cpython::has_instance_dict(value->type)) build(heap_.instance_dict(value));
    fill_pending();
  }
  for (Value* value : order_) keep(value);
}

void ScriptWriter::keep(Value* value) {
  const Operand operand = build(value);
  add(Action::Keep, {operand}, heap_.hold(value));
}

bool ScriptWriter::has_built_generator() const {
  return std::ranges::count(order_, Form::Generator, &Value::form) != 0;
}

Values ScriptWriter::containers_of(std::size_t items) const {
  Values found;
  std::ranges::copy_if(order_, std::back_inserter(found), [&](const Value* value) {
    return value->form == Form::Plain && value->owner == nullptr &&
           ((value->sequence && value->sequence->items.size() >= items) ||
            (value->table && value->table->entries.size() >= items));
  });
  return found;
}

trace::Script ScriptWriter::finish() {
  fill_pending();
  return std::move(script_);
}

}  // namespace slipstream::record
