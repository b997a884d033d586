// The inside of a tape: how it listens to the dispatcher. Only the tape's own files include this.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/observer.h"
#include "ir/graph.h"
#include "record/effects.h"
#include "record/tape.h"
#include "record/trimmer.h"

namespace slipstream::record {

// The RecordFunction callbacks run without the GIL, so nothing that they reach runs Python code.
struct Tape::State final : c10::WarningHandler {
  using ValueId = ir::ValueId;
  using ValueKind = ir::ValueKind;

  static constexpr std::int32_t kMadeInCall = -1;
  static constexpr std::int32_t kUnclaimed = -2;

  static bool is_strided(const at::Tensor& tensor) {
    return tensor.layout() == c10::kStrided && tensor.has_storage() && !tensor.is_nested() &&
           !tensor.is_quantized() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  }

  static bool holds_tensors(const c10::IValue& list) {
    return list.isTensorList() || list.isOptionalTensorList();
  }

  // A weak reference also keeps the address from being reused.
  struct Tensor {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl;
    ValueId first;
    ValueId latest;
    bool is_inner = false;  // only a part has given it, so no node of the graph may read it
  };
  struct Storage {
    c10::weak_intrusive_ptr<c10::StorageImpl> impl;
    std::optional<std::size_t> made_by;  // a node
    std::vector<TensorId> tensors;
  };

  ir::Graph graph;
  std::vector<Tensor> tensors;
  std::vector<std::int32_t> held_of_tensor;
  std::vector<TensorId> tensor_of_value;
  std::unordered_map<const c10::TensorImpl*, TensorId> tensor_of_impl;
  std::vector<Storage> storages;
  std::unordered_map<const c10::StorageImpl*, std::int32_t> storage_of_impl;

  Trimmer trimmer;

  ir::Node running;  // the outermost operator in progress
  int depth = 0;
  int exceptions_at_start = 0;
  bool unseen = false;  // it is one that the recorder declared
  bool muted = false;
  bool suspended = false;
  bool ran_while_suspended = false;
  Trouble trouble = Trouble::None;

  // Where each operator's nodes end: it may have none, or checks after its call.
  std::vector<std::size_t> ends;
  std::vector<std::vector<ValueId>> results;
  std::size_t taken = 0;
  std::size_t taken_end = 0;  // a node
  std::size_t barrier_end = 0;

  bool notes_unobserved_writes = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> unobserved_writes;

  bool general = false;  // new tensors get loose types
  bool has_checks = false;
  std::size_t operators = 0;
  std::function<ir::SiteId()> current_site;
  std::vector<ValueId> value_of_number;
  std::map<std::tuple<ir::Compute, ValueId, std::int64_t>, ir::NumberId> measures;
  std::unordered_set<ir::NumberId> checked;

  // These are in tape_numbers.cpp. Each puts its nodes at `at`, which no taken node may follow, and
  // moves `at` past them.
  void insert(ir::Node node, std::size_t& at);
  ValueId compute(ir::Compute op, ValueId a, ValueId b, std::size_t& at);
  void check(ValueId number, ir::Number expected, std::size_t& at);
  ValueId size_of(ValueId tensor, std::int64_t dim, std::size_t& at);
  void pin_layout(ValueId tensor, std::size_t& at);
  ValueId add_number();
  ValueId value_of(const Term& term);
  ValueId list_of(c10::TypePtr type, std::vector<ValueId> items);
  // The tensor's value before the operators that are not yet taken.
  [[nodiscard]] ValueId as_taken(TensorId tensor) const;

  c10::WarningHandler* outer_handler = nullptr;
  bool warned = false;

  std::size_t warnings_known = 0;  // of those that the binding is yet to give
  std::vector<c10::Warning> binding_warnings;

  void process(const c10::Warning& warning) override {
    warned = true;
    ++warnings_known;
    outer_handler->process(warning);
  }

  void note_binding_warnings() {
    const std::span<const c10::Warning> pending = bridge::pending_warnings(*outer_handler);
    for (std::size_t index = warnings_known; index < pending.size(); ++index) {
      binding_warnings.push_back(pending[index]);
      warned = true;
    }
    warnings_known = pending.size();
  }

  // These are in tape_kernels.cpp.
  // False unless the call runs only PyTorch's own kernels.
  bool note_kernels(const c10::OperatorHandle& op, Arguments arguments);
  bool note_kernels(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

  bridge::Registrations registrations;  // of the present epoch, as are the next two
  // For each operator, the dispatch keys that it ran with, and whether the kernels were its own.
  std::unordered_map<c10::OperatorHandle, std::vector<std::pair<c10::DispatchKeySet, bool>>>
      kernels;
  std::size_t kernels_start = 0;  // a node
  bool uses_current_device = false;

  // A call that `depth` includes.
  struct Counted : at::ObserverContext {
    bool descends = false;         // the operators just inside it are parts
    std::optional<ir::Node> part;  // if it is one itself
  };
  std::vector<Counted*> open;  // outermost first

  // These are in tape_autograd.cpp.
  [[nodiscard]] bool has_parts(const c10::OperatorHandle& op, Arguments arguments) const;
  void begin_inner(Counted& call, const c10::OperatorHandle& op, Arguments arguments);
  void end_inner(Counted& call, c10::ArrayRef<c10::IValue> outputs);
  ValueId part_argument(const c10::IValue& value);
  [[nodiscard]] TensorId saved_from(const at::Tensor& tensor) const;
  // Once the results of the outermost operator are defined.
  void close_parts();
  void note_history(c10::ArrayRef<c10::IValue> outputs);
  // The value for a result of the outermost operator, which its parts must give too.
  ValueId outer_result(const at::Tensor& tensor);
  [[nodiscard]] bool in_backward() const {
    return unseen && running.effect == ir::Effect::Backward;
  }

  TensorId first_new_tensor = 0;  // of the outermost operator, as is the next
  ValueId first_new_value = 0;
  std::size_t epoch_start = 0;  // a node
  bool descended = false;
  std::vector<std::pair<TensorId, ValueId>> overwritten_by_parts;
  std::unordered_set<ValueId> outer_results;
  // For each differentiated node, the sequence number that follows its own, and a result.
  std::vector<std::pair<std::uint64_t, ValueId>> sequence;
  std::unordered_map<ValueId, std::string> grad_fns;
  // What stands for each wrapped number that varies.
  std::unordered_map<const c10::TensorImpl*, ValueId> wrapped;

  static inline thread_local State* active = nullptr;

  std::int32_t storage_number(const at::Tensor& tensor, bool is_result) {
    const auto [entry, is_new] = storage_of_impl.try_emplace(
        tensor.storage().unsafeGetStorageImpl(), static_cast<std::int32_t>(storages.size()));
    if (is_new) {
      storages.push_back({tensor.storage().getWeakStorageImpl(),
                          is_result ? std::optional(graph.nodes.size()) : std::nullopt});
      if (is_result) trimmer.note(tensor.storage());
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
      tensors.push_back({decltype(Tensor::impl)(tensor.getIntrusivePtr()), value, value,
                         is_result && depth != 0});
      held_of_tensor.push_back(is_result ? kMadeInCall : kUnclaimed);
      storages[graph[value].storage].tensors.push_back(entry->second);
    }
    graph.values[value].type.loose =
        is_new ? general : graph[tensors[entry->second].latest].type.loose;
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
    if (value.isTensor() && value.toTensor().defined()) {
      return depth == 0 && descended ? outer_result(value.toTensor())
                                     : define(value.toTensor(), true);
    }
    if (value.isTensor() || value.isNone()) return graph.add_constant(value);
    return value.isScalar() ? graph.add({.kind = ValueKind::Scalar}) : give_up();
  }

  void note_writes(ir::Node& node, Arguments arguments) const {
    for (const std::size_t position : written_arguments(*node.op, arguments)) {
      graph.for_each_leaf(node.inputs[position], [&](ValueId id) {
        if (graph[id].kind != ValueKind::Tensor) return;
        node.writes.push_back(id);
        node.effect = std::max(node.effect, ir::Effect::Writes);
      });
    }
  }

  void start(ir::Node node) {
    running = std::move(node);
    running.grad_enabled = c10::GradMode::is_enabled();
    exceptions_at_start = std::uncaught_exceptions();
    first_new_tensor = static_cast<TensorId>(tensors.size());
    first_new_value = static_cast<ValueId>(graph.values.size());
    descended = false;
    overwritten_by_parts.clear();
    outer_results.clear();
  }

  void begin(const c10::OperatorHandle& op, Arguments arguments) {
    if (op.schema().name() == "aten::lift_fresh") {
      // The binding has filled this tensor from Python data, unseen. Each replay gets a fresh copy.
      start({.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", ""),
             .inputs = {graph.add_constant(arguments[0].toTensor().clone()),
                        graph.add_constant({})}});
      forget(arguments[0].toTensor());
      return;
    }
    start({.op = op});
    for (const c10::IValue& value : arguments) running.inputs.push_back(argument(value));
    first_new_tensor = static_cast<TensorId>(tensors.size());
    note_writes(running, arguments);
    note_effects(op, arguments);
  }

  void note_effects(const c10::OperatorHandle& op, Arguments arguments) {
    const bool is_replaced =
        !note_kernels(op, arguments) && op.schema().name().starts_with("aten::");
    if (is_replaced && in_backward()) {
      trouble = Trouble::Unrepresentable;
    } else if (is_replaced || (depth == 1 && (is_custom(op) || has_hidden_effects(op)))) {
      running.effect = ir::Effect::Opaque;
    }
    uses_current_device |= depth == 1 && names_current_device(arguments);
    if (draws_random_numbers(op, arguments)) {
      running.effect = std::max(running.effect, ir::Effect::Draws);
    }
    running.reads_data |= reads_data(op);
  }

  void forget(const at::Tensor& tensor) {
    tensor_of_impl.erase(tensor.unsafeGetTensorImpl());
    storage_of_impl.erase(tensor.storage().unsafeGetStorageImpl());
  }

  // Such as `to` with nothing to convert, where the guards fix all that this depends on.
  [[nodiscard]] bool returned_its_argument(c10::ArrayRef<c10::IValue> outputs) const {
    if (running.effect != ir::Effect::Pure || outputs.size() != 1 || !outputs[0].isTensor()) {
      return false;
    }
    const auto known = tensor_of_impl.find(outputs[0].toTensor().unsafeGetTensorImpl());
    return known != tensor_of_impl.end() && known->second < first_new_tensor &&
           (!general || ignores_layout(
                            *running.op,
                            [&](std::size_t position) {
                              return graph[running.inputs[position]].constant.isNone();
                            }));
  }

  // For other sizes, an operator that gave back its argument may not, and a copy may be a view.
  void allow_for_other_sizes(ValueId result, std::vector<ir::Node>& checks) {
    if (graph[result].kind != ValueKind::Tensor || running.effect != ir::Effect::Pure) return;
    running.for_each_read(graph, [&](ValueId operand) {
      if (graph[operand].kind != ValueKind::Tensor ||
          tensor_of_value[operand] != tensor_of_value[result]) {
        return;
      }
      const ValueId same = add_number();
      checks.push_back({.kind = ir::NodeKind::Compute,
                        .inputs = {operand, result},
                        .outputs = {same},
                        .compute = ir::Compute::Same});
      checks.push_back({ir::NodeKind::Check, {}, {same, graph.add_constant(true)}});
    });
    if (running.op->schema().returns()[0].alias_info() == nullptr) return;
    const ir::Value& base = graph[running.inputs[0]];
    ir::Value& copy = graph.values[result];
    if (base.kind == ValueKind::Tensor && base.type.dtype == copy.type.dtype &&
        base.type.device == copy.type.device &&
        storages[copy.storage].made_by == graph.nodes.size()) {
      storage_of_impl[storages[copy.storage].impl._unsafe_get_target()] = base.storage;
      copy.storage = base.storage;
    }
  }

  // A write that makes a view require grad does so to its base and the other views. For each, an
  // operator that gives back its argument gives it the new type.
  void spread_requires_grad(ValueId written) {
    const at::Tensor view(tensors[tensor_of_value[written]].impl.lock());
    if (graph[written].type.requires_grad || !view.defined() || !view.requires_grad()) return;
    const c10::TensorImpl* base = (view.is_view() ? view._base() : view).unsafeGetTensorImpl();
    for (std::size_t id = tensors.size(); id-- > 0;) {
      const ValueId before = tensors[id].latest;
      if (tensors[id].is_inner || graph[before].storage != graph[written].storage) continue;
      const at::Tensor other(tensors[id].impl.lock());
      if (!other.defined()) continue;
      const auto known = tensor_of_impl.find(other.unsafeGetTensorImpl());
      if (other.requires_grad() && !graph[before].type.requires_grad &&
          known != tensor_of_impl.end() && std::cmp_equal(known->second, id)) {
        graph.nodes.push_back({.op = ir::identity_operator(),
                               .inputs = {before, before},
                               .outputs = {define(other, true)}});
      }
      if (other.unsafeGetTensorImpl() == base) return;
    }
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
      if (!general) continue;
      const std::vector<ValueId> leaves =
          graph[id].items.empty() ? std::vector{id} : graph[id].items;
      for (const ValueId leaf : leaves) allow_for_other_sizes(leaf, checks);
    }
    ir::for_each_result(graph, running, [&](ValueId id) {
      if (graph[id].kind == ValueKind::Tensor) tensors[tensor_of_value[id]].is_inner = false;
    });
    close_parts();
    note_history(outputs);
    ++operators;
    running.varies = general;
    has_checks |= !checks.empty();
    const std::vector<ValueId> writes = running.writes;
    graph.nodes.push_back(std::move(running));
    for (const ValueId written : writes) spread_requires_grad(written);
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
    self->ran_while_suspended |= self->suspended;
    if (self->suspended) return nullptr;
    if (!self->in_backward() && !cpython::Observer::sees_current_frame()) {
      self->note_unobserved(*op, call.inputs());
      return nullptr;
    }
    if (++self->depth == 1) {
      self->outer_handler = c10::WarningUtils::get_warning_handler();
      self->note_binding_warnings();
      c10::WarningUtils::set_warning_handler(self);
    }
    self->trimmer.trim();
    auto counted = std::make_unique<Counted>();
    self->muted = true;
    if (call.inputs().size() != op->schema().arguments().size()) {
      self->give_up();
    } else if (self->depth == 1) {
      self->begin(*op, call.inputs());
      self->descended = counted->descends = self->has_parts(*op, call.inputs());
    } else {
      self->note_effects(*op, call.inputs());
      self->begin_inner(*counted, *op, call.inputs());
    }
    self->muted = false;
    self->open.push_back(counted.get());
    return counted;
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext* counted) {
    State* self = active;
    if (self == nullptr || counted == nullptr) return;
    self->open.pop_back();
    if (--self->depth != 0) return self->end_inner(static_cast<Counted&>(*counted), call.outputs());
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
      work.reshapes_outside |=
          !storages[graph[id].storage].made_by &&
          (after.type != graph[id].type || (general && node.op->hasTag(at::Tag::inplace_view)));
    }
  }

  Work take(std::size_t count, ir::SiteId site) {
    Work work{.operators = count, .uses_current_device = std::exchange(uses_current_device, false)};
    const std::size_t first = taken_end;
    taken += count;
    if (count != 0) taken_end = ends[taken - 1];
    warned = false;
    warnings_known = 0;
    for (std::size_t index = first; index < taken_end; ++index) {
      graph.nodes[index].site = site;
      account_for(index, work);
    }
    return work;
  }

  [[nodiscard]] const ir::Value* sole_result() const {
    return taken != 0 && results[taken - 1].size() == 1 ? &graph[results[taken - 1][0]] : nullptr;
  }
};

}  // namespace slipstream::record
