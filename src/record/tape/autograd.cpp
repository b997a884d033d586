// What the tape records for a backward pass. That reads tensors which composite operators made and
// never returned, so the operators inside those are recorded too, as their parts.
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <ranges>

#include "bridge/torch_objects.h"
#include "ir/history.h"
#include "record/tape/state.h"
#include "runtime/autograd.h"

namespace slipstream::record {
namespace {

bool any_requires_grad(Arguments arguments) {
  const auto wants = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
  };
  return std::ranges::any_of(arguments, [&](const c10::IValue& value) {
    return value.isTensorList() ? std::ranges::any_of(value.toListRef(), wants) : wants(value);
  });
}

// A write through a view may have made the tensor require grad since.
bool has_layout(const at::Tensor& tensor, const ir::Value& value) {
  return tensor.scalar_type() == value.type.dtype && tensor.storage_offset() == value.offset &&
         tensor.sizes().equals(value.type.sizes) && tensor.strides().equals(value.type.strides) &&
         tensor.key_set() == value.type.keys;
}

// A composite operator may read integers, such as lengths, straight from memory. Its parts then
// have those as constants, and no part reads that tensor.
bool reads_integers_unseen(const ir::Graph& graph, const ir::Node& node) {
  std::unordered_set<std::int32_t> unread;
  const auto add = [&](ValueId id) {
    const ir::Value& value = graph[id];
    if (value.kind == ValueKind::Tensor && value.type.numel() != 0 &&
        (value.type.dtype == at::kLong || value.type.dtype == at::kInt)) {
      unread.insert(value.storage);
    }
  };
  const auto remove = [&](ValueId id) { unread.erase(graph[id].storage); };
  node.for_each_read(graph, add);
  for (const ir::Node& part : node.parts) {
    const bool is_view = part.writes.empty() && part.outputs.size() == 1 && !part.inputs.empty() &&
                         graph[part.outputs[0]].kind == ValueKind::Tensor &&
                         graph[part.outputs[0]].storage == graph[part.inputs[0]].storage;
    if (is_view) continue;
    part.for_each_read(graph, remove);
    // Other results, such as the indices of a pool, are there for the backward pass.
    if (part.outputs.size() == 1) ir::for_each_result(graph, part, add);
  }
  ir::for_each_result(graph, node, remove);
  return !unread.empty();
}

}  // namespace

bool Tape::State::has_parts(const ops::Operator& op, Arguments arguments) const {
  return !dynamic && c10::GradMode::is_enabled() && !op.is(ops::Custom) &&
         (any_requires_grad(arguments) || op.draws(arguments)) && op.is_composite();
}

// A saved result comes back as another tensor, over the same elements.
TensorId Tape::State::saved_from(const at::Tensor& tensor) const {
  const auto storage = storage_of_impl.find(tensor.storage().unsafeGetStorageImpl());
  if (storage == storage_of_impl.end()) return kNoTensor;
  const std::vector<TensorId>& sharers = storages[storage->second].tensors;
  const auto found = std::ranges::find_if(sharers, [&](TensorId id) {
    const ir::Value& value = graph[tensors[id].latest];
    return has_layout(tensor, value) && value.type.requires_grad == tensor.requires_grad();
  });
  return found == sharers.end() ? kNoTensor : *found;
}

ValueId Tape::State::part_argument(const c10::IValue& value) {
  if (holds_tensors(value))
    return list(value, [&](const c10::IValue& item) { return part_argument(item); });
  if (!value.isTensor() || !value.toTensor().defined()) return argument(value);
  const at::Tensor& tensor = value.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    const auto varying = wrapped.find(tensor.unsafeGetTensorImpl());
    return varying == wrapped.end() ? argument(value) : varying->second;
  }
  if (!is_strided(tensor)) return give_up();
  const auto known = tensor_of_impl.find(tensor.unsafeGetTensorImpl());
  const TensorId id = known != tensor_of_impl.end() ? known->second
                      : in_backward()               ? saved_from(tensor)
                                                    : kNoTensor;
  if (id != kNoTensor) {
    return has_layout(tensor, graph[tensors[id].latest]) ? tensors[id].latest : give_up();
  }
  return is_unseen_number(tensor) ? graph.add_constant(tensor.clone()) : give_up();
}

bool Tape::State::is_unseen_number(const at::Tensor& tensor) const {
  return tensor.dim() == 0 && tensor.is_cpu() && !tensor.requires_grad() &&
         !storage_of_impl.contains(tensor.storage().unsafeGetStorageImpl());
}

void Tape::State::begin_inner(Counted& call, const ops::Operator& op, Arguments arguments) {
  if (running.hides_parts || (open.empty() && !in_backward())) return;
  const Counted* parent = open.empty() ? nullptr : open.back();
  if (parent != nullptr && !parent->descends) {
    // An in-place operator saves a copy of what it is about to overwrite.
    const ir::Node* writer = parent->part ? &*parent->part : depth == 2 ? &running : nullptr;
    if (writer == nullptr || writer->writes.empty() || !writer->grad_enabled || dynamic ||
        op != ops::known().clone ||
        tensors[tensor_of_value[writer->writes[0]]].impl._unsafe_get_target() !=
            arguments[0].toTensor().unsafeGetTensorImpl()) {
      return;
    }
  } else if (call.op || has_parts(op, arguments)) {
    call.descends = true;
    return;
  }

  const Trouble before = std::exchange(trouble, Trouble::None);
  ir::Node& part =
      call.part.emplace(ir::Node{.op = op, .grad_enabled = c10::GradMode::is_enabled()});
  for (const c10::IValue& value : arguments) part.inputs.push_back(part_argument(value));
  note_writes(part, arguments);
  if (op.draws(arguments)) part.effect = ir::Effect::Draws;
  running.hides_parts |= std::exchange(trouble, before) != Trouble::None || op.is(ops::Custom);
  for (const std::size_t position : op.written(arguments)) {
    const ir::Value& written = graph[part.inputs[position]];
    running.hides_parts |= written.constant.isTensor() && written.constant.toTensor().defined();
  }

  if (!in_backward() || graph[running.inputs[runtime::kRetain]].constant.toBool()) return;
  const std::vector<ValueId>& seeds = graph[running.inputs[runtime::kSeeds]].items;
  bool reads_saved = false;
  part.for_each_read(graph, [&](ValueId id) {
    const ir::Value& value = graph[id];
    reads_saved |= value.kind == ValueKind::Tensor
                       ? id < first_new_value && std::ranges::count(seeds, id) == 0
                       : value.constant.isTensor() && value.constant.toTensor().defined();
  });
  const auto maker = std::ranges::upper_bound(sequence, runtime::running_sequence_number(), {},
                                              &std::pair<std::uint64_t, ValueId>::first);
  if (reads_saved && maker != sequence.end()) running.spends.push_back(maker->second);
}

void Tape::State::end_inner(Counted& call, c10::ArrayRef<c10::IValue> outputs) {
  if (!call.part) return;
  ir::Node& part = *call.part;
  running.hides_parts |= outputs.size() != part.op->schema().returns().size();  // it threw
  if (running.hides_parts) return;
  if (part.effect == ir::Effect::Pure && outputs.size() == 1 && outputs[0].isTensor() &&
      tensor_of_impl.contains(outputs[0].toTensor().unsafeGetTensorImpl())) {
    return;  // it gave back its argument
  }
  for (const ValueId written : part.writes) {
    const TensorId id = tensor_of_value[written];
    if (id < first_new_tensor) overwritten_by_parts.emplace_back(id, tensors[id].latest);
  }
  const Trouble before = std::exchange(trouble, Trouble::None);
  std::vector<ir::Node> checks;
  for (const c10::IValue& output : outputs) {
    const ValueId id = part.outputs.emplace_back(result(output));
    if (graph[id].kind != ValueKind::Scalar) continue;
    checks.push_back({ir::NodeKind::Check, {}, {id, graph.add_constant(output)}});
  }
  running.hides_parts |= std::exchange(trouble, before) != Trouble::None;
  compare_types(part);
  running.parts.push_back(std::move(part));
  std::ranges::move(checks, std::back_inserter(running.parts));
}

ValueId Tape::State::outer_result(const at::Tensor& tensor) {
  const auto known = tensor_of_impl.find(tensor.unsafeGetTensorImpl());
  running.hides_parts |= known == tensor_of_impl.end();
  if (running.hides_parts) return define(tensor, true);
  const ValueId latest = tensors[known->second].latest;
  if (latest >= first_new_value && graph[latest].type.matches(tensor) &&
      outer_results.insert(latest).second) {
    return latest;
  }
  running.hides_parts |= !has_layout(tensor, graph[latest]);
  const ValueId result = define(tensor, true);
  outer_results.insert(result);
  running.parts.push_back({.op = ops::known().identity,
                           .inputs = {latest, latest},
                           .outputs = {result},
                           .derivable = true});
  return result;
}

void Tape::State::close_parts() {
  // Without its parts, an operator gives no new value to a tensor that it does not return.
  for (const auto& [id, value] : std::views::reverse(overwritten_by_parts)) {
    if (!outer_results.contains(tensors[id].latest)) tensors[id].latest = value;
  }
  if (running.effect != ir::Effect::Backward) {
    const bool is_needed =
        running.effect == ir::Effect::Draws || ir::is_differentiated(graph, running);
    if (!is_needed || running.effect == ir::Effect::Custom) running.parts.clear();
    if (descended && is_needed) running.hides_parts |= reads_integers_unseen(graph, running);
  }
  if (running.hides_parts) running.parts.clear();
  if (descended || running.parts.empty()) return;
  ir::Node itself = running;
  itself.parts.clear();
  running.parts.push_back(std::move(itself));
}

void Tape::State::note_history(c10::ArrayRef<c10::IValue> outputs) {
  if (dynamic || !ir::is_differentiated(graph, running)) return;
  const auto note = [&](ValueId id, const c10::IValue& output) {
    if (!graph[id].type.requires_grad) return;
    grad_fns[id] = runtime::grad_fn_name(output.toTensor());
    if (sequence.empty() || sequence.back().first != at::sequence_number::peek()) {
      sequence.emplace_back(at::sequence_number::peek(), id);
    }
  };
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const ValueId id = running.outputs[position];
    note(id, outputs[position]);
    for (std::size_t item = 0; item < graph[id].items.size(); ++item) {
      note(graph[id].items[item], outputs[position].toListRef()[item]);
    }
  }
}

bool Tape::requires_grad(TensorId tensor) const {
  if (is_wrapper(tensor)) {
    const at::Tensor wrapper(state_->tensors[tensor].impl.lock());
    return wrapper.defined() && wrapper.requires_grad();
  }
  return state_->graph[state_->tensors[tensor].latest].type.requires_grad;
}

bool Tape::required_grad(TensorId tensor) const {
  return state_->graph[state_->tensors[tensor].first].type.requires_grad;
}

void Tape::note_hook(TensorId tensor) {
  state_->hooked.insert(state_->graph[state_->tensors[tensor].latest].storage);
}

void Tape::note_comparison(TensorId tensor) {
  state_->compared.insert(state_->graph[state_->tensors[tensor].latest].storage);
}

bool Tape::has_hooks() const { return !state_->hooked.empty(); }

void Tape::add_requires_grad(TensorId tensor) {
  State& tape = *state_;
  const ValueId before = tape.tensors[tensor].latest;
  tape.start({.op = ops::known().require_grad,
              .inputs = {before, tape.graph.add_constant(true)},
              .writes = {before},
              .effect = ir::Effect::Writes});
  tape.end({at::Tensor(tape.tensors[tensor].impl.lock())});
}

std::optional<std::vector<TensorId>> Tape::leaves_under(std::span<const TensorId> roots) const {
  const State& tape = *state_;
  const ir::Graph& graph = tape.graph;
  const std::span<const ir::Node> nodes = std::span(graph.nodes).subspan(tape.epoch_start);
  std::vector<ValueId> values;
  for (const TensorId root : roots) values.push_back(tape.tensors[root].latest);
  const ir::History history(graph, nodes);
  const ir::Families families = history.ancestors(values);

  bool is_known = tape.hooked.empty();
  std::unordered_set<ValueId> defined;
  std::vector<TensorId> leaves;
  std::unordered_set<TensorId> listed;
  const auto meet = [&](ValueId id, bool is_leaf) {
    if (!graph[id].type.requires_grad || !families.contains(history.family(id))) return;
    // The engine has other threads for other devices.
    is_known &= graph[id].type.device.is_cpu();
    const TensorId tensor = tape.tensor_of_value[id];
    if (!is_leaf && (!defined.insert(id).second || is_result(tensor))) return;
    if (listed.insert(tensor).second) leaves.push_back(tensor);
  };
  const auto read = [&](ValueId id) {
    if (graph[id].type.requires_grad && families.contains(history.family(id))) {
      is_known &= defined.contains(id) || !is_result(tape.tensor_of_value[id]);
    }
    meet(id, false);
  };
  for (const ir::Node& node : nodes) {
    node.for_each_read(graph, read);
    ir::for_each_result(graph, node, [&](ValueId id) {
      defined.insert(id);
      meet(id, node.op == ops::known().require_grad);
    });
  }
  std::ranges::for_each(values, read);
  return is_known ? std::optional(std::move(leaves)) : std::nullopt;
}

void Tape::begin_backward(const Backward& backward) {
  State& tape = *state_;
  const auto list = [&](const std::vector<TensorId>& tensors) {
    std::vector<ValueId> items;
    items.reserve(tensors.size());
    for (const TensorId tensor : tensors) items.push_back(tape.tensors[tensor].latest);
    return tape.list_of(c10::TensorType::get(), std::move(items));
  };
  const auto flag = [&](bool value) { return tape.graph.add_constant(value); };
  tape.start({.op = ops::Operator(runtime::backward_operator()),
              .inputs = {list(backward.roots), list(backward.seeds), list(backward.targets),
                         flag(backward.retain), flag(backward.create), flag(backward.accumulate),
                         list(backward.leaves), list(backward.sums)},
              .effect = ir::Effect::Backward});
  tape.running.writes = tape.graph[tape.running.inputs[runtime::kSums]].items;
  tape.running.grad_enabled = backward.create;
  tape.depth = 1;
  tape.unseen = tape.descended = true;
}

void Tape::end_backward(std::span<PyObject* const> gradients) {
  c10::List<at::Tensor> tensors;
  for (PyObject* gradient : gradients) {
    tensors.push_back(gradient == Py_None ? at::Tensor() : bridge::unwrap(gradient));
  }
  state_->depth = 0;
  state_->unseen = false;
  state_->end({tensors});
}

}  // namespace slipstream::record
