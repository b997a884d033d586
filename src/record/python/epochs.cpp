// A real call may change whatever it can reach. So the heap then forgets all that it has read,
// and what has escaped becomes outside state, to be read again under new guards.
#include <unordered_map>
#include <unordered_set>

#include "guards/reading.h"
#include "record/python/frame.h"
#include "record/python/heap.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

// Whether other code may now hold it, and change it.
bool is_exposed(const Value* value) {
  if (value->origin != Origin::Made)
    return value->origin == Origin::Outside && value->form != Form::Unread;
  if (value->is_iterator()) return value->held >= 0;
  if (value->form == Form::Tensor) return value->escaped;
  return value->held >= 0 && (value->form == Form::Plain || value->form == Form::Function) &&
         value->type != &PyTuple_Type && value->type != &PyFrozenSet_Type;
}

void add_parts(const Value& value, Values& pending) {
  pending.insert(pending.end(), value.parts.begin(), value.parts.end());
  pending.push_back(value.dict);
  pending.push_back(value.owner);
  for (const Field& field : value.fields) pending.push_back(field.value);
  if (value.sequence) {
    pending.insert(pending.end(), value.sequence->items.begin(), value.sequence->items.end());
  }
  if (!value.table) return;
  for (const Table::Entry& entry : value.table->entries) {
    if (entry.value != nullptr) pending.insert(pending.end(), {entry.key, entry.value});
  }
}

void forget_contents(Value& value) {
  value.slot = guards::kNoSlot;
  value.dict = value.owner = nullptr;
  value.fields.clear();
  if (value.origin == Origin::Constant) return;
  value.written = value.is_plain_leaf = false;
  value.tensor = kNoTensor;
  value.sequence.reset();
  value.table.reset();
  if (value.is_list()) value.number = ir::kNoNumber;
}

}  // namespace

Values Heap::exposed_from(Values roots) {
  Values exposed;
  std::unordered_set<Value*> met;
  while (!roots.empty() && spend()) {
    Value* value = roots.back();
    roots.pop_back();
    if (value == nullptr || value->origin == Origin::Constant || !met.insert(value).second)
      continue;
    if (!is_exposed(value)) {
      if (value->frame) value->frame->add_values(roots);
      add_parts(*value, roots);
      continue;
    }
    exposed.push_back(value);
    if (value->origin == Origin::Outside) continue;
    // The program can still reach it, so the object that it was last seen to be is alive.
    Ref real = value->form == Form::Tensor ? tape_.object(value->tensor) : Ref::borrow(value->seen);
    if (!real) refuse(Reason::CannotRebuild, std::string("a ") + value->type->tp_name);
    value->seen = real.get();
    alive_.push_back(std::move(real));
  }
  return exposed;
}

bool Heap::is_held_from(Values roots, const Value* object) {
  std::unordered_set<Value*> met;
  while (!roots.empty() && spend()) {
    Value* value = roots.back();
    roots.pop_back();
    if (value == object) return true;
    if (value == nullptr || !met.insert(value).second) continue;
    if (PyType_IsSubtype(value->type, &_PyWeakref_RefType) == 0) add_parts(*value, roots);
  }
  return false;
}

Values Heap::stored_values() {
  stores_ = take_stores();
  Values stored;
  for (const Store& store : stores_)
    stored.insert(stored.end(), store.operands.begin(), store.operands.end());
  return stored;
}

bool Heap::reaches(Values roots, c10::function_ref<bool(const Value&)> is_wanted) {
  std::unordered_set<Value*> met;
  while (!roots.empty()) {
    Value* value = roots.back();
    roots.pop_back();
    if (value == nullptr || value->is_shared() || value->origin != Origin::Made ||
        !met.insert(value).second)
      continue;
    if (is_wanted(*value)) return true;
    if (value->frame) value->frame->add_values(roots);
    add_parts(*value, roots);
  }
  return false;
}

bool Heap::holds_wrapper(Values roots) {
  std::ranges::copy(stored_values(), std::back_inserter(roots));
  return reaches(std::move(roots), [&](const Value& value) {
    return value.form == Form::Tensor && tape_.is_wrapper(value.tensor);
  });
}

bool Heap::stores_iterator() {
  return reaches(stored_values(), [](const Value& value) { return value.is_iterator(); });
}

void Heap::check_thread(bool allows_hooks) {
  if (epoch().state.hooked && !allows_hooks) refuse(Reason::Hooked);
  if (!Tape::can_listen()) refuse(Reason::Interrupted, "RecordFunction is switched off");
}

void Heap::check_settings() {
  bridge::ThreadState now = bridge::ThreadState::current();
  now.grad_enabled = epoch().state.grad_enabled;  // a replay follows that one
  if (!settings_.empty()) now.has_default_device = epoch().state.has_default_device;
  const bool is_same = settings_.empty()
                           ? now == epoch().state
                           : now.without_cpu_autocast() == epoch().state.without_cpu_autocast();
  if (!is_same) refuse(Reason::Interrupted, "one of PyTorch's settings changed");
}

void Heap::guard_kernels() {
  Tape::Kernels kernels = tape_.take_kernels();
  if (kernels.registrations.empty()) return;
  emit({.test = guards::Test::Registered,
        .detail = std::make_shared<guards::Detail>(
            guards::Detail{.registrations = std::move(kernels.registrations)})});
  if (!kernels.replaced.empty()) refuse(Reason::ReplacedKernel, kernels.replaced);
}

void Heap::list_targets() {
  std::unordered_map<guards::Slot, std::vector<guards::Step>> reads;
  for (const Value* value : slotted_) {
    if (value->origin != Origin::Outside || !value->written) continue;
    std::vector<guards::Step>& own = reads[value->slot];
    if (value->is_list() && value->number != ir::kNoNumber)
      own.push_back({.test = guards::Test::Length, .from = 0});
  }
  for (const guards::Step& step : epoch().guards.steps) {
    const auto own = reads.find(step.from);
    if (own != reads.end() && guards::reads_contents(step)) own->second.emplace_back(step).from = 0;
  }
  for (Value* value : slotted_) {
    auto own = reads.extract(value->slot);
    if (own && !own.mapped().empty())
      epoch().targets.push_back({hold(value), std::move(own.mapped())});
  }
}

void Heap::forget_tensors() {
  for (const Value* tensor : std::exchange(escaped_, {})) tape_.forget(tensor->tensor);
  for (const Value* value : slotted_) {
    if (value->tensor != kNoTensor) tape_.forget(value->tensor);
  }
}

void Heap::begin_epoch(const Values& exposed) {
  guard_aliases();
  list_targets();
  guard_kernels();
  for (Value* value : exposed) hold(value);
  forget_tensors();
  for (Value* value : std::exchange(slotted_, {})) {
    const auto known = known_.find(value->real);
    if (value->origin == Origin::Outside && known != known_.end() && known->second == value) {
      known_.erase(known);
    }
    forget_contents(*value);
  }
  slots_.clear();
  routes_ = {};
  unsteady_.clear();
  type_attributes_.clear();
  tensor_attributes_.clear();
  stored_in_classes_.clear();
  stored_in_tensors_.clear();
  guarded_bases_.clear();
  queries_.clear();
  settings_.clear();
  has_stored_ = true;
  first_of_epoch_ = values_.size();

  recording_.epochs.push_back({.state = bridge::ThreadState::current()});
  check_thread();
  for (Value* value : exposed) {
    if (value->origin == Origin::Made) {
      Value outside{.origin = Origin::Outside,
                    .distinct = value->distinct,
                    .real = value->seen,
                    .serial = value->serial};
      outside.route = outside.held = value->held;
      outside.key_changes = value->key_changes;
      *value = std::move(outside);
    }
    value->type = Py_TYPE(value->real);
    value->slot = give_slot(value->real, value->held, value->route);
    note_slotted(value);
    emit({.test = guards::Test::HasType,
          .from = value->slot,
          .into = value->slot,
          .expected = as_object(value->type)});
  }
  load_device_mode();
}

guards::Slot Heap::give_slot(PyObject* object, std::int32_t held, guards::Route route) {
  const guards::Slot slot = new_slot(object);
  epoch().given.emplace_back(held, slot);
  epoch().guards.names.resize(slot);
  epoch().guards.names.push_back(std::string("<") +
                                 (object != nullptr ? Py_TYPE(object)->tp_name : "unbound") + ">");
  epoch().routes.start(slot, route);
  routes_.start(slot, route);
  return slot;
}

Value* Heap::unread_result(PyObject* result, std::int32_t held) {
  Value* value = make(Py_TYPE(result), Form::Unread);
  value->origin = Origin::Outside;
  value->real = result;
  value->held = held;
  value->variable = true;
  return value;
}

Value* Heap::load_result(PyObject* result, std::int32_t held) {
  const guards::Slot slot = give_slot(result, held, ~static_cast<guards::Route>(held));
  unsteady_.insert(slot);
  return load({.from = slot});
}

}  // namespace slipstream::record
