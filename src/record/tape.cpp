#include "record/tape.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <exception>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/observer.h"
#include "ir/graph.h"
#include "record/effects.h"

namespace slipstream::record {

using cpython::Ref;
using ir::ValueId;
using ir::ValueKind;

namespace {

constexpr std::int32_t kMadeInCall = -1;
constexpr std::int32_t kUnclaimed = -2;

bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

bool holds_tensors(const c10::IValue& list) {
  return list.isTensorList() || list.isOptionalTensorList();
}

}  // namespace

// The RecordFunction callbacks run without the GIL, so nothing that they reach touches Python.
struct Tape::State final : c10::WarningHandler {
  // A weak reference also keeps the address from being reused.
  struct Tensor {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl;
    ValueId first;
    ValueId latest;
  };
  struct Storage {
    c10::weak_intrusive_ptr<c10::StorageImpl> impl;
    std::optional<std::size_t> made_by;  // a node
  };

  ir::Graph graph;
  std::vector<Tensor> tensors;
  std::vector<std::int32_t> held_of_tensor;
  std::vector<TensorId> tensor_of_value;
  std::unordered_map<const c10::TensorImpl*, TensorId> tensor_of_impl;
  std::vector<Storage> storages;
  std::unordered_map<const c10::StorageImpl*, std::int32_t> storage_of_impl;

  ir::Node running;  // the outermost operator in progress
  int depth = 0;
  int exceptions_at_start = 0;
  bool unseen = false;  // it is one that the recorder declared
  bool muted = false;
  Trouble trouble = Trouble::None;

  // Where each operator's nodes end: it may have none, or checks after its call.
  std::vector<std::size_t> ends;
  std::vector<std::vector<ValueId>> results;
  std::size_t taken = 0;
  std::size_t barrier_end = 0;

  bool notes_unobserved_writes = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> unobserved_writes;

  c10::WarningHandler* outer_handler = nullptr;
  bool warned = false;

  void process(const c10::Warning& warning) override {
    warned = true;
    outer_handler->process(warning);
  }

  struct Counted : at::ObserverContext {};  // marks a call that `depth` includes

  static inline thread_local State* active = nullptr;

  std::int32_t storage_number(const at::Tensor& tensor, bool is_result) {
    const auto [entry, is_new] = storage_of_impl.try_emplace(
        tensor.storage().unsafeGetStorageImpl(), static_cast<std::int32_t>(storages.size()));
    if (is_new) {
      storages.push_back({tensor.storage().getWeakStorageImpl(),
                          is_result ? std::optional(graph.nodes.size()) : std::nullopt});
    }
    return entry->second;
  }

  // A new value for the tensor, as it is now.
  ValueId define(const at::Tensor& tensor, bool is_result) {
    if (!is_strided(tensor)) return give_up();
    const ValueId value = graph.add({.kind = ValueKind::Tensor,
                                     .type = ir::TensorType::of(tensor),
                                     .storage = storage_number(tensor, is_result),
                                     .offset = tensor.storage_offset()});
    const auto [entry, is_new] = tensor_of_impl.try_emplace(tensor.unsafeGetTensorImpl(),
                                                            static_cast<TensorId>(tensors.size()));
    if (is_new) {
      tensors.push_back({decltype(Tensor::impl)(tensor.getIntrusivePtr()), value, value});
      held_of_tensor.push_back(is_result ? kMadeInCall : kUnclaimed);
    }
    tensors[entry->second].latest = value;
    tensor_of_value.resize(graph.values.size(), kNoTensor);
    tensor_of_value[value] = entry->second;
    return value;
  }

  ValueId give_up() {
    trouble = Trouble::Unrepresentable;
    return graph.add_constant({});
  }

  ValueId list(const c10::IValue& value, ValueId (State::*each)(const c10::IValue&)) {
    ir::Value list{.kind = ValueKind::List,
                   .constant = c10::impl::GenericList(value.toList().elementType())};
    for (const c10::IValue& item : value.toListRef()) list.items.push_back((this->*each)(item));
    return graph.add(std::move(list));
  }

  ValueId argument(const c10::IValue& value) {
    if (holds_tensors(value)) return list(value, &State::argument);
    if (value.isStorage() || value.isObject() || value.isPyObject()) return give_up();
    if (!value.isTensor() || !value.toTensor().defined() ||
        value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      return graph.add_constant(value);
    }
    const auto known = tensor_of_impl.find(value.toTensor().unsafeGetTensorImpl());
    if (known == tensor_of_impl.end()) return define(value.toTensor(), false);
    return tensors[known->second].latest;
  }

  ValueId result(const c10::IValue& value) {
    if (value.isTensorList()) return list(value, &State::result);
    if (value.isTensor() && value.toTensor().defined()) return define(value.toTensor(), true);
    if (value.isTensor() || value.isNone()) return graph.add_constant(value);
    return value.isScalar() ? graph.add({.kind = ValueKind::Scalar}) : give_up();
  }

  void note_write(ValueId id) {
    if (graph[id].kind != ValueKind::Tensor) return;
    running.writes.push_back(id);
    running.effect = std::max(running.effect, ir::Effect::Writes);
  }

  void begin(const c10::OperatorHandle& op, Arguments arguments) {
    running = {.op = op, .grad_enabled = c10::GradMode::is_enabled()};
    exceptions_at_start = std::uncaught_exceptions();
    if (op.schema().name() == "aten::lift_fresh") {
      // The binding has filled this tensor from Python data, unseen. Each replay gets a fresh copy.
      running.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
      running.inputs = {graph.add_constant(arguments[0].toTensor().clone()),
                        graph.add_constant({})};
      forget(arguments[0].toTensor());
      return;
    }
    for (const c10::IValue& value : arguments) running.inputs.push_back(argument(value));
    for (const std::size_t position : written_arguments(op, arguments)) {
      graph.for_each_leaf(running.inputs[position], [&](ValueId id) { note_write(id); });
    }
    note_effects(op, arguments);
  }

  void note_effects(const c10::OperatorHandle& op, Arguments arguments) {
    if (is_custom(op) && depth == 1) running.effect = ir::Effect::Opaque;
    if (draws_random_numbers(op, arguments)) {
      running.effect = std::max(running.effect, ir::Effect::Draws);
    }
  }

  void forget(const at::Tensor& tensor) {
    tensor_of_impl.erase(tensor.unsafeGetTensorImpl());
    storage_of_impl.erase(tensor.storage().unsafeGetStorageImpl());
  }

  // Such as `to` with nothing to convert. The guards fix all that this depends on.
  [[nodiscard]] bool returned_its_argument(c10::ArrayRef<c10::IValue> outputs) const {
    if (running.effect != ir::Effect::Pure || outputs.size() != 1 || !outputs[0].isTensor()) {
      return false;
    }
    return tensor_of_impl.contains(outputs[0].toTensor().unsafeGetTensorImpl());
  }

  void end(c10::ArrayRef<c10::IValue> outputs) {
    if (returned_its_argument(outputs)) {
      results.push_back({argument(outputs[0])});
      ends.push_back(graph.nodes.size());
      return;
    }
    std::vector<ir::Node> checks;
    std::vector<ValueId>& seen = results.emplace_back();
    for (const c10::IValue& output : outputs) {
      const ValueId id = running.outputs.emplace_back(result(output));
      seen.push_back(graph[id].kind == ValueKind::Scalar ? graph.add_constant(output) : id);
      if (seen.back() != id) checks.push_back({ir::NodeKind::Check, {}, {id, seen.back()}});
    }
    graph.nodes.push_back(std::move(running));
    for (ir::Node& check : checks) graph.nodes.push_back(std::move(check));
    ends.push_back(graph.nodes.size());
  }

  void note_unobserved(const c10::OperatorHandle& op, Arguments arguments) {
    if (!notes_unobserved_writes || arguments.size() != op.schema().arguments().size()) return;
    for (const std::size_t position : written_arguments(op, arguments)) {
      arguments[position].visit([&](const c10::IValue& part) {
        if (part.isTensor() && part.toTensor().has_storage()) {
          unobserved_writes.push_back(part.toTensor().storage().getWeakStorageImpl());
        }
        return false;
      });
    }
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    State* self = active;
    if (self == nullptr || self->muted) return nullptr;
    const std::optional<c10::OperatorName> name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op) return nullptr;  // a scope that is not an operator
    if (!cpython::Observer::sees_current_frame()) {
      self->note_unobserved(*op, call.inputs());
      return nullptr;
    }
    if (++self->depth == 1) {
      self->outer_handler = c10::WarningUtils::get_warning_handler();
      c10::WarningUtils::set_warning_handler(self);
    }
    self->muted = true;
    if (call.inputs().size() != op->schema().arguments().size()) {
      self->give_up();
    } else if (self->depth == 1) {
      self->begin(*op, call.inputs());
    } else {
      self->note_effects(*op, call.inputs());
    }
    self->muted = false;
    return std::make_unique<Counted>();
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext* counted) {
    State* self = active;
    if (self == nullptr || counted == nullptr || --self->depth != 0) return;
    c10::WarningUtils::set_warning_handler(self->outer_handler);
    if (std::uncaught_exceptions() > self->exceptions_at_start) {
      self->trouble = Trouble::OperatorThrew;
      bridge::count_exceptions();
    } else if (self->trouble == Trouble::None) {
      self->end(call.outputs());
    }
  }

  // A task's end restores the callbacks from before it, and so brings back one that it removed.
  static void remove_callbacks() {
    const at::RecordFunctionCallbacks all = at::get_record_function_tls_().sorted_tls_callbacks_;
    for (const at::RecordFunctionCallbacksEntry& entry : all) {
      if (entry.callback_.start() == on_start) at::removeCallback(entry.handle_);
    }
  }

  [[nodiscard]] std::size_t taken_nodes() const { return taken == 0 ? 0 : ends[taken - 1]; }

  [[nodiscard]] bool is_irreversible(const ir::Node& node) const {
    return node.effect > ir::Effect::Writes || std::ranges::any_of(node.writes, [&](ValueId id) {
             const std::optional<std::size_t> made_by = storages[graph[id].storage].made_by;
             return !made_by || *made_by < barrier_end;
           });
  }

  void account_for(std::size_t index, Work& work) const {
    const ir::Node& node = graph.nodes[index];
    work.opaque |= node.effect == ir::Effect::Opaque;
    work.reads_data |= node.kind == ir::NodeKind::Check;
    if (!work.first_irreversible && is_irreversible(node)) work.first_irreversible = index;
    node.for_each_read(graph, [&](ValueId id) {
      work.has_unknown_operand |=
          graph[id].kind == ValueKind::Tensor && held_of_tensor[tensor_of_value[id]] == kUnclaimed;
    });
    for (const ValueId id : node.writes) {
      const ir::Value& after = graph[tensors[tensor_of_value[id]].latest];
      work.reshapes_outside |= !storages[graph[id].storage].made_by && after.type != graph[id].type;
    }
  }

  Work take(std::size_t operators, ir::SiteId site) {
    Work work{.operators = operators};
    const std::size_t first = taken_nodes();
    taken += operators;
    warned = false;
    for (std::size_t index = first; index < taken_nodes(); ++index) {
      graph.nodes[index].site = site;
      account_for(index, work);
    }
    return work;
  }

  [[nodiscard]] const ir::Value* sole_result() const {
    return taken != 0 && results[taken - 1].size() == 1 ? &graph[results[taken - 1][0]] : nullptr;
  }
};

Tape::Tape(bool intercepted) : state_(std::make_unique<State>()) {
  state_->graph.intercepted = intercepted;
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

void Tape::stop() {
  if (State::active != state_.get()) return;
  State::active = nullptr;
  State::remove_callbacks();
}

void Tape::mute(bool muted) { state_->muted = muted; }

Tape::Trouble Tape::trouble() const { return state_->trouble; }

bool Tape::warned() const { return state_->warned; }

bool Tape::claim_python_code() {
  if (state_->depth == 0 || state_->unseen) return false;
  state_->running.effect = ir::Effect::Opaque;
  return true;
}

bool Tape::in_operator() const { return state_->depth != 0; }

void Tape::note_unobserved_writes() { state_->notes_unobserved_writes = true; }

bool Tape::uses_unobserved_write() const {
  return std::ranges::any_of(state_->unobserved_writes, [&](const auto& storage) {
    return state_->storage_of_impl.contains(storage._unsafe_get_target());
  });
}

TensorId Tape::add_input(PyObject* tensor, std::int32_t held) {
  if (!is_strided(bridge::unwrap(tensor))) return kNoTensor;
  const ValueId value = state_->argument(bridge::unwrap(tensor));
  if (state_->graph[value].kind != ValueKind::Tensor) return kNoTensor;
  const TensorId id = state_->tensor_of_value[value];
  if (state_->held_of_tensor[id] != kUnclaimed) return kNoTensor;
  if (!bridge::tensor_matches(tensor, state_->graph[value].type)) return kNoTensor;
  state_->held_of_tensor[id] = held;
  return id;
}

std::shared_ptr<const ir::TensorType> Tape::input_type(TensorId input) const {
  return std::make_shared<ir::TensorType>(state_->graph[state_->tensors[input].first].type);
}

TensorId Tape::find(PyObject* tensor) const {
  const auto known = state_->tensor_of_impl.find(bridge::unwrap(tensor).unsafeGetTensorImpl());
  if (known == state_->tensor_of_impl.end()) return kNoTensor;
  const ir::Value& value = state_->graph[state_->tensors[known->second].latest];
  return value.type.matches(bridge::unwrap(tensor)) ? known->second : kNoTensor;
}

bool Tape::is_result(TensorId tensor) const {
  return state_->held_of_tensor[tensor] == kMadeInCall;
}

Ref Tape::object(TensorId tensor) const {
  at::Tensor alive(state_->tensors[tensor].impl.lock());
  return Ref::steal(alive.defined() ? bridge::wrap(std::move(alive)) : nullptr);
}

void Tape::add_data_alias(TensorId input, PyObject* result) {
  state_->running = {.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::data", ""),
                     .inputs = {state_->tensors[input].latest},
                     .grad_enabled = c10::GradMode::is_enabled()};
  state_->end({bridge::unwrap(result)});
}

void Tape::begin_unseen(const std::string& name, PyObject* positional, PyObject* keywords) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size()));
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

Work Tape::take_all(ir::SiteId site) {
  return state_->take(state_->ends.size() - state_->taken, site);
}

Work Tape::take_one(ir::SiteId site) { return state_->take(has_untaken() ? 1 : 0, site); }

TensorId Tape::last_tensor() const {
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

std::size_t Tape::taken_nodes() const { return state_->taken_nodes(); }

void Tape::close_barrier() { state_->barrier_end = taken_nodes(); }

exec::TensorWork Tape::work() const {
  return {state_->graph, state_->tensor_of_value, state_->held_of_tensor};
}

bool Tape::is_operator_name(std::string_view name) {
  static const std::unordered_set<std::string> names = [] {
    std::unordered_set<std::string> all;
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      all.insert(op.name);
    }
    return all;
  }();
  return names.contains("aten::" + std::string(name));
}

}  // namespace slipstream::record
