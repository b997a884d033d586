// Failing, making objects, and collecting the parts of a recording.
#include "record/python/heap.h"

#include <new>

#include "cpython/interruptions.h"
#include "cpython/objects.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

Heap::Heap(const guards::Call& call, guards::Changes changes)
    : changes_(std::move(changes)), tape_(changes_.sizes, [this] { return site_for(purpose_); }) {
  recording_.epochs.push_back({.state = call.state});
  recording_.constants = Ref::steal(PyList_New(0));
  if (!recording_.constants) throw std::bad_alloc();
}

Value* Heap::refuse(Reason reason, std::string culprit) {
  if (cpython::postpone_signal_error()) {
    reason = Reason::Interrupted;
    culprit = "a signal handler raised";
  }
  PyErr_Clear();
  if (refusal_) return nullptr;
  refusal_ = {reason, std::move(culprit), place()};
  steps_at_refusal_ = recording_.guards().steps.size();
  return nullptr;
}

Refusal Heap::forgive() {
  steps_at_refusal_.reset();
  return std::exchange(refusal_, std::nullopt).value_or(Refusal());
}

Value* Heap::unsupported(const char* use, const Value* value) {
  const bool is_tensor = PyType_IsSubtype(value->type, bridge::torch_types().tensor) != 0;
  return refuse(is_tensor ? Reason::UnsupportedTensor : Reason::UnsupportedObject,
                std::string(use) + ", with a " + value->type->tp_name);
}

Value* Heap::raise(PyObject* type) { return raise(make(constant(type)->as_class())); }

Value* Heap::raise(Value* exception) {
  raised_ = exception;
  return nullptr;
}

bool Heap::caught(PyObject* type) {
  if (refused() || !is_subtype(raised_->type, cpython::as<PyTypeObject>(type))) return false;
  raised_ = nullptr;
  return true;
}

bool Heap::spend() {
  if (++steps_ > kMaxSteps) refuse(Reason::TooLong, "over " + std::to_string(kMaxSteps) + " steps");
  return !refused();
}

Heap::Nested::Nested(Heap& heap) : heap_(heap) {
  if (++heap_.nesting_ > kMaxNesting) {
    heap_.refuse(Reason::TooDeep, "over " + std::to_string(kMaxNesting) + " levels");
  }
}

Value* Heap::constant(PyObject* object) {
  Value*& value = known_[object];
  if (value != nullptr) return value;
  alive_.push_back(Ref::borrow(object));
  value = make(Py_TYPE(object));
  value->origin = Origin::Constant;
  value->real = object;
  if (PySlice_Check(object)) {  // its parts need no guards
    for (const Py_ssize_t offset : kSliceFields) {
      value->fields.push_back({offset, constant(cpython::field_at(object, offset))});
    }
  }
  return value;
}

Value* Heap::make(PyTypeObject* type, Form form, PyObject* maker, Values parts) {
  Value& value = values_.emplace_back();
  value.serial = values_.size() - 1;
  value.type = type;
  value.form = form;
  value.maker = maker;
  value.parts = std::move(parts);
  return &value;
}

Value* Heap::make_sequence(PyTypeObject* type, Values items) {
  Value* value = make(type);
  sequence(value).items = std::move(items);
  return value;
}

Value* Heap::make_set(PyTypeObject* type) { return make(type, Form::Plain, as_object(type)); }

Value* Heap::make_cell(Value* content) {
  Value* cell = make(&PyCell_Type, Form::Plain, as_object(&PyCell_Type));
  set_field(cell, offsetof(PyCellObject, ob_ref), content);
  return cell;
}

Value* Heap::make_slice(Values parts) {
  if (parts.size() == 1) parts.insert(parts.begin(), none());
  parts.resize(3, none());
  Value* slice = make(&PySlice_Type, Form::Fixed, as_object(&PySlice_Type), parts);
  for (std::size_t i = 0; i < parts.size(); ++i)
    slice->fields.push_back({kSliceFields[i], parts[i]});
  return slice;
}

Value* Heap::make_method(Value* function, Value* self) {
  Value* method = make(&PyMethod_Type, Form::Fixed, as_object(&PyMethod_Type), {function, self});
  method->fields = {{offsetof(PyMethodObject, im_func), function},
                    {offsetof(PyMethodObject, im_self), self}};
  return method;
}

void Heap::emit(guards::Step step) {
  routes_.follow(step);
  for (PyObject* object : {step.key, step.expected, as_object(step.type), as_object(step.after)}) {
    if (object != nullptr) keep(object);
  }
  step.site = static_cast<std::int32_t>(recording_.sites.size());
  epoch().guards.steps.push_back(std::move(step));
}

guards::Slot Heap::new_slot(PyObject* object) {
  slots_.push_back(object);
  return epoch().guards.slots++;
}

void Heap::note_escape(Value* tensor) {
  if (!std::exchange(tensor->escaped, true)) escaped_.push_back(tensor);
}

PyObject* Heap::keep(PyObject* object) {
  if (kept_.insert(object).second && PyList_Append(recording_.constants.get(), object) < 0) {
    throw std::bad_alloc();
  }
  return object;
}

std::int32_t Heap::hold(Value* value) {
  if (value->held < 0) {
    value->held = add_held();
    if (value->slot != guards::kNoSlot) {
      recording_.epochs[value->epoch].taken.emplace_back(value->held, value->slot);
    }
  }
  return value->held;
}

void Heap::forget() {
  tape_.forget_all();
  values_.clear();
  alive_.clear();
}

}  // namespace slipstream::record
