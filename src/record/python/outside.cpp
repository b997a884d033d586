// Reads of objects and types, and the guards that stand for them.
#include <algorithm>
#include <span>

#include "cpython/objects.h"
#include "guards/literal.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;
using guards::Source;
using guards::Test;

namespace {

// Among the fields of a tensor, it stands for `grad`.
constexpr Py_ssize_t kGradientField = -1;

// Whether one Value stands for the object however it was reached, under a guard that it stays so.
// Immutable objects need neither.
bool has_one_value(PyTypeObject* type) {
  return !guards::is_value_type(type) && type != &PyTuple_Type && type != &PySlice_Type &&
         type != &PyFrozenSet_Type && type != &PyMethod_Type;
}

// Each evaluation of `int | None` or `list[int]` makes another object.
bool is_type_expression(PyObject* object) {
  return Py_IS_TYPE(object, &Py_GenericAliasType) || cpython::is_union_type(Py_TYPE(object));
}

}  // namespace

void Heap::note_slotted(Value* value) {
  value->epoch = recording_.epochs.size() - 1;
  slotted_.push_back(value);
  if (has_one_value(value->type)) known_[value->real] = value;
}

Value* Heap::load(guards::Step step) {
  PyObject* object = guards::fetch(step, slots_.data());
  return loaded(std::move(step), object);
}

Value* Heap::loaded(guards::Step step, PyObject* object) {
  Value* value = nullptr;
  if (object == nullptr) {
    step.test = Test::Absent;
  } else if (is_static(object) && !(unsteady_.contains(step.from) && is_type_expression(object))) {
    value = constant(object);
    step.test = Test::Is;
    step.expected = object;
  } else if (const auto known = known_.find(object);
             known != known_.end() && has_one_value(Py_TYPE(object))) {
    value = known->second;
    step.test = Test::SameAs;
    step.count = slot_of(value);
  } else {
    alive_.push_back(Ref::borrow(object));
    value = make(Py_TYPE(object));
    value->origin = Origin::Outside;
    value->real = object;
    value->slot = step.into = step.source == Source::Slot ? step.from : new_slot(object);
    note_slotted(value);
    step.test = Test::HasType;
    step.expected = as_object(value->type);
    routes_.follow(step);
    value->route = routes_[value->slot];
    const bool is_number = value->type == &PyLong_Type || value->type == &PyFloat_Type;
    const bool is_sequence = value->type == &PyList_Type || value->type == &PyTuple_Type;
    if (unsteady_.contains(step.from) && step.source != Source::InstanceDict) {
      unsteady_.insert(value->slot);
      value->variable = is_number || is_sequence || value->type == &PyUnicode_Type;
    }
    value->variable |= (is_number || is_sequence) && changes_.numbers.contains(value->route);
  }
  emit(std::move(step));
  const bool is_size = value != nullptr && value->type == bridge::torch_types().size;
  return is_size && changes_.numbers.contains(value->route) ? changing_size(value) : value;
}

// A literal has no identity to keep, so a new one stands for it.
Value* Heap::changing_size(Value* size) {
  const auto rank = static_cast<std::int32_t>(Py_SIZE(size->real));
  emit({.test = Test::Length, .from = size->slot, .count = rank});
  Values sizes;
  for (std::int32_t dim = 0; dim < rank; ++dim) {
    Value* item =
        sizes.emplace_back(load({.source = Source::Item, .from = size->slot, .number = dim}));
    item->variable = item->type == &PyLong_Type;
  }
  Value* made = make_size(std::move(sizes));
  return made != nullptr ? made : size;
}

Value* Heap::unread(guards::Slot slot) {
  Value* value = make(&PyBaseObject_Type, Form::Unread);
  value->origin = Origin::Outside;
  value->real = slots_[slot];
  value->slot = slot;
  value->route = routes_[slot];
  return value;
}

Value* Heap::read(Value* unread) {
  return load({.from = epochs() == 1 ? unread->slot
                                     : give_slot(unread->real, hold(unread), unread->route)});
}

void Heap::check_droppable(Value* old) {
  if (old == nullptr || old->origin != Origin::Outside) return;
  if (lookup(old->type, SLIPSTREAM_NAME("__del__")) != nullptr) {
    unsupported("dropping an object that has __del__", old);
  }
}

void Heap::check_droppable(guards::Step step) {
  PyObject* old = guards::fetch(step, slots_.data());
  if (old != nullptr && Py_TYPE(old)->tp_finalize != nullptr) {
    return check_droppable(loaded(std::move(step), old));
  }
  step.test = Test::Inert;
  emit(std::move(step));
}

Value* Heap::load_global(PyObject* object) {
  if (is_static(object) || is_literal_type(Py_TYPE(object))) return constant(object);
  const auto known = known_.find(object);
  if (known != known_.end() && known->second->pinned) return known->second;
  Value* value = load({.source = Source::Constant, .key = object});
  value->pinned = true;
  return value;
}

guards::Slot Heap::slot_of(Value* value) {
  if (value->slot == guards::kNoSlot) {
    value->slot = new_slot(value->real);
    slotted_.push_back(value);
    emit({.source = Source::Constant,
          .test = Test::HasType,
          .into = value->slot,
          .key = value->real,
          .expected = as_object(value->type)});
  }
  return value->slot;
}

Value* Heap::query(PyObject* function, const Values& arguments) {
  Value*& answer = queries_[{function, arguments}];
  if (answer != nullptr) return answer;
  const Ref tuple = Ref::steal(PyTuple_New(std::ssize(arguments)));
  if (!tuple) return adopt(tuple);
  for (Py_ssize_t i = 0; i < std::ssize(arguments); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, Py_NewRef(pin(arguments[i])));
  }
  const Ref result = Ref::steal(PyObject_Call(function, tuple.get(), nullptr));
  answer = result ? adopt(result) : nullptr;
  if (answer == nullptr || answer->origin != Origin::Constant) {
    return refuse(Reason::UnsupportedObject, "a setting or a class attribute that is no literal");
  }
  emit({.test = Test::Returns,
        .from = slot_of(constant(function)),
        .key = tuple.get(),
        .expected = result.get()});
  return answer;
}

Value* Heap::lookup(PyTypeObject* type, PyObject* name, PyTypeObject* after) {
  if (stored_in_classes_.contains(name)) return lookup_in_dicts(type, name, after);
  const TypeAttribute key{type, name, after};
  if (const auto known = type_attributes_.find(key); known != type_attributes_.end())
    return known->second;
  Value* value = nullptr;
  if (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) {
    value = load({.source = Source::TypeAttribute, .key = name, .type = type, .after = after});
  } else if (PyObject* found = cpython::type_lookup(type, after, name)) {
    value = load_global(found);
  }
  return type_attributes_[key] = value;
}

// Unlike the class itself, the models of its dicts tell what was there before a store from what is.
Value* Heap::lookup_in_dicts(PyTypeObject* type, PyObject* name, PyTypeObject* after) {
  guard_bases(type);
  for (PyObject* base :
       std::span(PySequence_Fast_ITEMS(type->tp_mro), PyTuple_GET_SIZE(type->tp_mro))) {
    if (after != nullptr) {
      if (base == as_object(after)) after = nullptr;
    } else if (Value* found =
                   find(load_global(cpython::type_dict(cpython::as<PyTypeObject>(base))), name)) {
      return found;
    }
  }
  return nullptr;
}

void Heap::set_class_attribute(PyTypeObject* type, PyObject* name, Value* value) {
  Value* dict = load_global(cpython::type_dict(type));
  check_droppable(find(dict, name));
  if (refused()) return;
  // Only this one tells the interpreter's caches. The dict's own store then changes nothing.
  PyObject* setter = cpython::type_lookup(&PyType_Type, nullptr, SLIPSTREAM_NAME("__setattr__"));
  store({.operands = {constant(setter), constant(type), constant(name), value}});
  assign(dict, constant(name), value);
  stored_in_classes_.insert(name);
}

void Heap::guard_bases(PyTypeObject* type) {
  if (PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) || !guarded_bases_.insert(type).second) {
    return;
  }
  emit({.source = Source::Field,
        .test = Test::Is,
        .from = slot_of(constant(type)),
        .number = offsetof(PyTypeObject, tp_mro),
        .expected = type->tp_mro});
}

bool Heap::is_subtype(PyTypeObject* type, PyTypeObject* base) {
  if (type == base) return true;
  guard_bases(type);
  return PyType_IsSubtype(type, base) != 0;
}

bool Heap::same(Value* a, Value* b) {
  if (a == b) return true;
  if (a->type != b->type) return false;
  if ((a->variable || b->variable) && is_literal_type(a->type)) {
    pin(a);
    pin(b);
  }
  const bool is_new = a->origin == Origin::Made || b->origin == Origin::Made;
  if (is_new && a->real != nullptr && b->real != nullptr) return a->real == b->real;
  if (is_new && a->is_tensor() && tape_.is_dynamic()) {  // an operator may give back its argument
    const TensorId first = tensor_id(a);
    const TensorId second = tensor_id(b);
    if (!refused())
      tape_.check({ir::Number::of(false), tape_.measure(ir::Compute::Same, first, second)});
  }
  if (is_new) {
    return a->type == &PyTuple_Type && size(a) == 0 && size(b) == 0;  // there is only one
  }
  const bool result = a->real == b->real;
  if (a->origin == Origin::Outside || b->origin == Origin::Outside) {
    const guards::Slot other = slot_of(b);
    emit({.test = result ? Test::SameAs : Test::NotSameAs, .from = slot_of(a), .count = other});
  }
  return result;
}

Value* Heap::field(Value* object, Py_ssize_t offset) {
  const auto known = std::ranges::find(object->fields, offset, &Field::offset);
  if (known != object->fields.end()) return known->value;
  if (object->origin == Origin::Made) return nullptr;
  Value* value = load({.source = Source::Field,
                       .from = slot_of(object),
                       .number = static_cast<std::int32_t>(offset)});
  object->fields.push_back({offset, value});
  return value;
}

void Heap::set_field(Value* object, Py_ssize_t offset, Value* value) {
  if (object->origin == Origin::Constant)
    return static_cast<void>(unsupported("storing an attribute", object));
  touch(object);
  const auto known = std::ranges::find(object->fields, offset, &Field::offset);
  if (known != object->fields.end()) {
    if (object->is_shared()) check_droppable(known->value);
    object->fields.erase(known);
  } else if (object->origin == Origin::Outside) {
    check_droppable({.source = Source::Field,
                     .from = object->slot,
                     .number = static_cast<std::int32_t>(offset)});
  }
  object->fields.push_back({offset, value});
  if (!object->is_shared()) return;
  object->written = true;
  store({trace::Action::SetField, offset, {object, value}});
}

Value* Heap::instance_dict(Value* object) {
  if (object->dict != nullptr && !object->is_tensor()) return object->dict;
  if (object->origin == Origin::Outside && !object->is_tensor()) {
    object->dict = load({.source = Source::InstanceDict, .from = object->slot});
    if (object->dict != nullptr) return object->dict;
  }
  if (object->origin != Origin::Made || object->is_tensor()) {
    unsupported("using __dict__", object);
    return make_dict();
  }
  object->dict = make_dict();
  object->dict->owner = object;
  return object->dict;
}

Value* Heap::own_attribute(Value* object, PyObject* name) {
  if (!cpython::has_instance_dict(object->type)) return nullptr;
  if (object->origin == Origin::Made && object->dict == nullptr) return nullptr;
  if (!object->is_tensor()) return find(instance_dict(object), name);
  if (object->origin == Origin::Made) return find(object->dict, name);
  object->distinct |= stored_in_tensors_.contains(name);
  // Few tensors have a dict, and making one for each argument would slow every call.
  const auto [entry, is_new] = tensor_attributes_.try_emplace({object, name});
  if (is_new) {
    entry->second = load({.source = Source::OwnAttribute, .from = object->slot, .key = name});
  }
  return entry->second;
}

Value* Heap::set_tensor_attribute(Value* tensor, PyObject* name, Value* value) {
  if (tensor->origin == Origin::Made) {
    if (tensor->dict == nullptr) (tensor->dict = make_dict())->owner = tensor;
    touch(tensor);
    assign(tensor->dict, constant(name), value);
    if (!tensor->escaped || tensor->dict->is_shared()) return refused() ? nullptr : none();
  } else {
    // Whatever another tensor has under this name must not change with it.
    if (stored_in_tensors_.insert(name).second) {
      for (const auto& [key, known] : tensor_attributes_) key.first->distinct |= key.second == name;
    }
    check_droppable(own_attribute(tensor, name));
    if (refused()) return nullptr;
    tensor_attributes_[{tensor, name}] = value;
    tensor->written = true;
  }
  PyObject* setter =
      cpython::type_lookup(&PyBaseObject_Type, nullptr, SLIPSTREAM_NAME("__setattr__"));
  store({.operands = {constant(setter), tensor, constant(name), value}});
  return none();
}

TensorId Heap::tensor_id(Value* tensor) {
  if (tensor->tensor != kNoTensor) return tensor->tensor;
  const TensorId id = Tape::is_shell(tensor->real) ? tape_.add_shell(tensor->real)
                                                   : tape_.add_input(tensor->real, hold(tensor));
  if (id == kNoTensor) {
    unsupported("a layout that is not strided, or a forward-mode tangent", tensor);
    return id;
  }
  emit(
      {.test = Test::Tensor,
       .from = tensor->slot,
       .detail = std::make_shared<guards::Detail>(guards::Detail{.tensor = tape_.input_type(id)})});
  if (id >= std::ssize(tensors_)) tensors_.resize(id + 1);
  tensors_[id] = tensor;
  return tensor->tensor = id;
}

Value* Heap::tensor_value(TensorId id) {
  if (id >= std::ssize(tensors_)) tensors_.resize(id + 1);
  if (tensors_[id] == nullptr) {
    if (!tape_.is_result(id))
      return refuse(Reason::UnsupportedTensor, "a tensor of unknown origin");
    tensors_[id] = make(bridge::torch_types().tensor, Form::Tensor);
    tensors_[id]->tensor = id;
  }
  return tensors_[id];
}

Value* Heap::make_subclass(PyTypeObject* type, TensorId id, PyObject* maker, Values parts) {
  Value* instance = make(type, Form::Plain, maker, std::move(parts));
  instance->tensor = id;
  if (id >= std::ssize(tensors_)) tensors_.resize(id + 1);
  return tensors_[id] = instance;
}

Value* Heap::gradient(Value* tensor, bool plain) {
  const TensorId id = tensor_id(tensor);
  if (refused() || tape_.is_wrapper(id) || !tensor->is_tensor()) return nullptr;
  const auto known = std::ranges::find(tensor->fields, kGradientField, &Field::offset);
  Value* value = known != tensor->fields.end() ? known->value : nullptr;
  if (tensor->origin == Origin::Made) {
    // A real call may have given it hooks or a gradient, through a graph that it is part of.
    const Ref real = tensor->serial >= first_of_epoch_ ? tape_.object(id) : Ref();
    if (!real || !bridge::is_plain_leaf(real.get())) return nullptr;
    return value != nullptr ? value : none();
  }
  if (plain && !tensor->is_plain_leaf) {
    if (load({.source = Source::PlainLeaf, .from = tensor->slot}) == nullptr) return nullptr;
    tensor->is_plain_leaf = true;
  }
  if (value != nullptr) return value;
  value = load({.source = Source::Gradient, .from = tensor->slot});
  if (value != nullptr) tensor->fields.push_back({kGradientField, value});
  return value;
}

void Heap::set_gradient(Value* tensor, Value* gradient) {
  PyObject* descriptor =
      cpython::type_lookup(bridge::torch_types().tensor_base, nullptr, SLIPSTREAM_NAME("grad"));
  std::erase_if(tensor->fields, [](const Field& field) { return field.offset == kGradientField; });
  tensor->fields.push_back({kGradientField, gradient});
  tensor->written = true;
  store(
      {.action = trace::Action::SetThrough, .operands = {constant(descriptor), tensor, gradient}});
}

// Whether `reader` would have read something else, were it the same object as `written`.
bool Heap::may_see_store(Value* reader, Value* written) {
  if (written->is_any_tensor() && reader->tensor != kNoTensor) return true;
  if (written->is_tensor()) return false;
  if (reader->type != written->type) return false;
  if (!reader->fields.empty() && !written->fields.empty()) return true;
  if (reader->sequence && written->sequence) return reader->sequence->measured || reader->variable;
  if (!reader->table || !written->table) return false;
  if (reader->table->measured || written->table->complete) return true;
  return std::ranges::any_of(written->table->writes, [&](const Table::Entry& write) {
    return entry(*reader->table, stand_in(write.key).get()) != nullptr;
  });
}

void Heap::guard_aliases() {
  Values outside;
  for (Value* value : slotted_) {
    if (value->origin == Origin::Outside && has_one_value(value->type)) outside.push_back(value);
  }
  for (Value* written : outside) {
    if (!written->written) continue;
    for (Value* reader : outside) {
      if (reader == written || (reader->distinct && written->distinct)) continue;
      if (may_see_store(reader, written)) reader->distinct = written->distinct = true;
    }
  }
  auto detail = std::make_shared<guards::Detail>();
  for (const Value* value : outside) {
    if (value->distinct) detail->slots.push_back(value->slot);
  }
  if (detail->slots.size() > 1) emit({.test = Test::Distinct, .detail = std::move(detail)});
}

}  // namespace slipstream::record
