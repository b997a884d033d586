#include "record/tape/tape.h"

#include <algorithm>
#include <set>
#include <string>

#include "bridge/torch_objects.h"
#include "bridge/warnings.h"
#include "ops/relatives.h"
#include "record/tape/state.h"

namespace slipstream::record {

using cpython::Ref;

Tape::Tape(bool dynamic, std::function<ir::SiteId()> current_site)
    : state_(std::make_unique<State>()) {
  state_->dynamic = dynamic;
  state_->current_site = std::move(current_site);
  State::remove_callbacks();
  at::addThreadLocalCallback(at::RecordFunctionCallback(State::on_start, State::on_end)
                                 .needsInputs(true)
                                 .needsOutputs(true)
                                 .scopes({at::RecordScope::FUNCTION}));
  State::active = state_.get();
}

Tape::~Tape() {
  stop();
  if (State::active == nullptr) State::remove_callbacks();
}

bool Tape::can_listen() { return at::get_record_function_tls_().tls_record_function_enabled_; }

void Tape::stop() {
  if (State::active != state_.get()) return;
  State::active = nullptr;
  State::remove_callbacks();
}

void Tape::mute(bool muted) { state_->muted = muted; }

void Tape::suspend() { state_->suspended = true; }

bool Tape::carry_on() {
  state_->suspended = false;
  return std::exchange(state_->ran_while_suspended, false);
}

bool Tape::is_dynamic() const { return state_->dynamic; }

bool Tape::has_checks() const { return state_->has_checks; }

std::size_t Tape::operators() const { return state_->operators; }

std::int64_t Tape::inner_operators() const { return state_->inner_operators; }

std::int64_t Tape::elements() const { return state_->elements; }

bool Tape::has_history() const { return !state_->sequence.empty(); }

ir::NumberId Tape::numbers() const {
  return static_cast<ir::NumberId>(state_->value_of_number.size());
}

void Tape::forget(TensorId tensor) {
  const auto known = state_->tensor_of_impl.find(state_->tensors[tensor].impl._unsafe_get_target());
  if (known != state_->tensor_of_impl.end() && known->second == tensor)
    state_->tensor_of_impl.erase(known);
  state_->tensors[tensor].impl.reset();
}

void Tape::forget_all() {
  state_->tensor_of_impl.clear();
  for (State::Tensor& tensor : state_->tensors) tensor.impl.reset();
}

Tape::Trouble Tape::trouble() const { return state_->trouble; }

bool Tape::warned() const { return state_->warned; }

std::vector<BindingWarning> Tape::take_binding_warnings() {
  static std::set<std::pair<const char*, std::uint32_t>> given;  // the GIL guards it
  std::vector<BindingWarning> all;
  for (const c10::Warning& warning : std::exchange(state_->binding_warnings, {})) {
    const c10::SourceLocation& origin = warning.source_location();
    all.push_back(
        {bridge::text_of(warning), bridge::is_deprecation(warning),
         c10::WarningUtils::get_warnAlways() || !given.emplace(origin.file, origin.line).second});
  }
  return all;
}

bool Tape::claim_python_code() {
  if (state_->depth == 0 || state_->unseen) return false;
  state_->running.effect = ir::Effect::Custom;
  return true;
}

bool Tape::in_operator() const { return state_->depth != 0; }

void Tape::note_unobserved_writes() { state_->notes_unobserved_writes = true; }

bool Tape::uses_unobserved_write() const {
  return std::ranges::any_of(state_->unobserved_writes, [&](const auto& storage) {
    return state_->storage_of_impl.contains(storage._unsafe_get_target());
  });
}

// As a gradient has, and an optimiser's state. If that is by chance, other sizes get another trace.
bool Tape::State::has_sizes_of_a_weight(ValueId id) const {
  const c10::DimVector& sizes = graph[id].type.sizes;
  return sizes.empty() || std::ranges::any_of(graph.inputs, [&](ValueId other) {
           return graph[other].is_weight && graph[other].type.sizes == sizes;
         });
}

void Tape::note_real_backward() { state_->follows_backward = true; }

TensorId Tape::add_input(PyObject* tensor, std::int32_t held) {
  if (!State::is_strided(bridge::unwrap(tensor))) return kNoTensor;
  const ValueId value = state_->argument(bridge::unwrap(tensor));
  if (state_->graph[value].kind != ValueKind::Tensor) return kNoTensor;
  const TensorId id = state_->tensor_of_value[value];
  if (state_->held_of_tensor[id] != State::kUnclaimed) return kNoTensor;
  if (!bridge::tensor_matches(tensor, state_->graph[value].type)) return kNoTensor;
  state_->held_of_tensor[id] = held;
  state_->graph.inputs.push_back(state_->tensors[id].first);
  if (PyObject_TypeCheck(tensor, bridge::torch_types().parameter)) {
    state_->graph.values[value].type.dynamic = false;
    state_->graph.values[value].is_weight = true;
  } else if (state_->follows_backward && state_->has_sizes_of_a_weight(value)) {
    state_->graph.values[value].type.dynamic = false;
  }
  return id;
}

std::shared_ptr<const ir::TensorType> Tape::input_type(TensorId input) const {
  auto type = std::make_shared<ir::TensorType>(state_->graph[state_->tensors[input].first].type);
  if (type->dynamic) {  // so that it equals any other of its rank
    std::ranges::fill(type->sizes, 0);
    std::ranges::fill(type->strides, 0);
  }
  return type;
}

TensorId Tape::find(PyObject* tensor) const {
  const auto known = state_->tensor_of_impl.find(bridge::unwrap(tensor).unsafeGetTensorImpl());
  if (known == state_->tensor_of_impl.end()) return kNoTensor;
  if (is_wrapper(known->second)) return known->second;
  const ir::Value& value = state_->graph[state_->tensors[known->second].latest];
  return value.type.matches(bridge::unwrap(tensor)) ? known->second : kNoTensor;
}

bool Tape::is_result(TensorId tensor) const {
  return state_->held_of_tensor[tensor] == State::kMadeInCall;
}

Ref Tape::object(TensorId tensor) const {
  at::Tensor alive(state_->tensors[tensor].impl.lock());
  return Ref::steal(alive.defined() ? bridge::wrap(std::move(alive)) : nullptr);
}

void Tape::add_data_alias(TensorId input, PyObject* result) {
  state_->start({.op = ops::known().data, .inputs = {state_->tensors[input].latest}});
  state_->end({bridge::unwrap(result)});
}

void Tape::begin_unseen(const std::string& name, PyObject* positional, PyObject* keywords) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const ops::Operator op(c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size())));
  std::vector<c10::IValue> arguments;
  for (const c10::Argument& argument : op.schema().arguments()) {
    PyObject* given = std::ssize(arguments) < PyTuple_GET_SIZE(positional)
                          ? PyTuple_GET_ITEM(positional, arguments.size())
                          : PyDict_GetItemString(keywords, argument.name().c_str());
    arguments.push_back(given != nullptr ? bridge::to_ivalue(given, argument)
                                         : argument.default_value().value_or(c10::IValue()));
  }
  state_->depth = 1;
  state_->unseen = true;
  state_->begin(op, Arguments(arguments.data(), arguments.size()));
}

void Tape::end_unseen(PyObject* result) {
  const std::vector<c10::Argument>& returns = state_->running.op->schema().returns();
  std::vector<c10::IValue> outputs;
  for (const c10::Argument& returned : returns) {
    const Ref output = returns.size() == 1
                           ? Ref::borrow(result)
                           : Ref::steal(PySequence_GetItem(result, std::ssize(outputs)));
    TORCH_CHECK(output, "a custom operator gave too few results");
    outputs.push_back(bridge::to_ivalue(output.get(), returned));
  }
  state_->depth = 0;
  state_->unseen = false;
  state_->end(outputs);
}

bool Tape::in_unseen() const { return state_->unseen; }

bool Tape::has_untaken() const { return state_->taken < state_->ends.size(); }

bool Tape::State::gives(ValueKind kind) const {
  return std::ranges::any_of(std::span(graph.nodes).subspan(taken_end), [&](const ir::Node& node) {
    return node.op && node.outputs.size() == 1 && graph[node.outputs[0]].kind == kind;
  });
}

bool Tape::gives_list() const { return state_->gives(ValueKind::List); }

bool Tape::gives_number() const { return state_->gives(ValueKind::Scalar); }

Work Tape::take_all(ir::SiteId site) {
  return state_->take(state_->ends.size() - state_->taken, site);
}

Work Tape::take_one(ir::SiteId site) { return state_->take(has_untaken() ? 1 : 0, site); }

TensorId Tape::last_tensor() const {
  const auto wrapper = state_->wrapper_results.find(state_->taken - 1);
  if (wrapper != state_->wrapper_results.end()) return wrapper->second;
  const ir::Value* result = state_->sole_result();
  if (result == nullptr || result->kind != ValueKind::Tensor) return kNoTensor;
  return state_->tensor_of_value[result - state_->graph.values.data()];
}

Ref Tape::last_number() const {
  const ir::Value* result = state_->sole_result();
  if (result == nullptr) return {};
  const c10::IValue& number = result->constant;
  if (number.isBool()) return Ref::borrow(number.toBool() ? Py_True : Py_False);
  if (number.isInt()) return Ref::steal(PyLong_FromLongLong(number.toInt()));
  return Ref::steal(number.isDouble() ? PyFloat_FromDouble(number.toDouble()) : nullptr);
}

std::size_t Tape::taken_nodes() const { return state_->taken_end; }

std::optional<ir::Hazard> Tape::first_hazard(std::size_t first_node) const {
  return ir::first_hazard(state_->graph, first_node, taken_nodes());
}

void Tape::close_barrier(bool begins_epoch) {
  state_->barrier_end = taken_nodes();
  state_->compared.clear();
  if (!begins_epoch) return;
  state_->epoch_start = taken_nodes();
  state_->owns_casts = false;
  state_->hooked.clear();
}

std::shared_ptr<ir::TensorWork> Tape::take_work() {
  State& tape = *state_;
  for (std::int32_t storage = 0; storage < std::ssize(tape.storages); ++storage) {
    for (const TensorId id : tape.storages[storage].tensors) {
      if (!tape.tensors[id].impl.expired()) tape.survivors.emplace(storage, tape.tensors[id].impl);
    }
  }
  return std::make_shared<ir::TensorWork>(std::move(static_cast<ir::TensorWork&>(tape)));
}

bool Tape::is_operator_name(std::string_view name) { return ops::exists(name); }

}  // namespace slipstream::record
