// Makes a node of each outermost operator, with the checks that follow it.
#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <exception>

#include "ops/relatives.h"
#include "record/tape/state.h"

namespace slipstream::record {
namespace {

// Whether an argument is a device such as "cuda", which means whichever is current.
bool names_current_device(Arguments arguments) {
  return std::ranges::any_of(arguments, [](const c10::IValue& value) {
    if (!value.isDevice()) return false;
    const c10::Device device = value.toDevice();
    return !device.has_index() && !device.is_cpu() && !device.is_meta();
  });
}

// An operator that is given indices may read little of its other operands.
std::int64_t elements_of(const ir::Graph& graph, const ir::Node& node) {
  if (node.is(ops::View)) return 0;
  constexpr std::int64_t kMost = std::int64_t{1} << 32;  // an expanded tensor may have any number
  const auto count = [&](ValueId id) {
    return graph[id].kind == ValueKind::Tensor ? std::min(graph[id].type.numel(), kMost) : 0;
  };
  std::int64_t read = 0;
  bool has_indices = false;
  node.for_each_read(graph, [&](ValueId id) {
    read += count(id);
    has_indices |= graph[id].kind == ValueKind::Tensor && graph[id].type.dtype == at::kLong;
  });
  std::int64_t written = 0;
  ir::for_each_result(graph, node, [&](ValueId id) { written += count(id); });
  return written + (has_indices ? written : read);
}

}  // namespace

ValueId Tape::State::result(const c10::IValue& value) {
  if (value.isTensorList())
    return list(value, [&](const c10::IValue& item) { return result(item); });
  if (value.isTensor() && value.toTensor().defined()) {
    return depth == 0 && descended ? outer_result(value.toTensor())
                                   : define(value.toTensor(), true);
  }
  if (value.isTensor() || value.isNone()) return graph.add_constant(value);
  return value.isScalar() ? graph.add({.kind = ValueKind::Scalar}) : give_up();
}

void Tape::State::note_writes(ir::Node& node, Arguments arguments) const {
  for (const std::size_t position : node.op->written(arguments)) {
    graph.for_each_leaf(node.inputs[position], [&](ValueId id) {
      if (graph[id].kind != ValueKind::Tensor) return;
      node.writes.push_back(id);
      node.effect = std::max(node.effect, ir::Effect::Writes);
    });
  }
}

void Tape::State::compare_types(ir::Node& node) {
  node.derivable =
      node.effect != ir::Effect::Custom && typing.confirms(graph, node, ops::Modes::current());
}

void Tape::State::start(ir::Node node) {
  running = std::move(node);
  running.grad_enabled = c10::GradMode::is_enabled();
  exceptions_at_start = std::uncaught_exceptions();
  first_new_tensor = static_cast<TensorId>(tensors.size());
  first_new_value = static_cast<ValueId>(graph.values.size());
  descended = casts_within = is_settled = false;
  overwritten_by_parts.clear();
  outer_results.clear();
}

void Tape::State::begin(const ops::Operator& op, Arguments arguments) {
  if (op == ops::known().lift_fresh) {
    // The binding has filled this tensor from Python data, unseen. Each replay gets a fresh copy.
    start(
        {.op = ops::known().clone,
         .inputs = {graph.add_constant(arguments[0].toTensor().clone()), graph.add_constant({})}});
    forget(arguments[0].toTensor());
    return;
  }
  start({.op = op});
  for (const c10::IValue& value : arguments) running.inputs.push_back(argument(value));
  first_new_tensor = static_cast<TensorId>(tensors.size());
  note_writes(running, arguments);
  const bool may_resize = running.is(ops::Reshapes) || !running.is(ops::InPlace);
  for (const ValueId id : running.writes) {
    if (hooked.contains(graph[id].storage) || (may_resize && compared.contains(graph[id].storage)))
      give_up();
  }
  note_effects(op, arguments);
  if (!dynamic || !follows_backward || running.effect > ir::Effect::Writes ||
      (running.reads_data && op != ops::known().item))
    return;
  int fixed = 0;
  int varying = 0;
  running.for_each_read(graph, [&](ValueId id) {
    if (graph[id].kind == ValueKind::Tensor) ++(graph[id].type.dynamic ? varying : fixed);
  });
  const auto is_size = [](const c10::Argument& argument) {
    return argument.real_type()->str().starts_with("SymInt");
  };
  is_settled = fixed > 0 && varying == 0 && !running.is(ops::Reshapes) &&
               std::ranges::none_of(op.schema().arguments(), is_size);
}

void Tape::State::note_effects(const ops::Operator& op, Arguments arguments) {
  const bool is_replaced = !note_kernels(op, arguments) && op.is(ops::Builtin);
  if (is_replaced && in_backward()) {
    trouble = Trouble::Unrepresentable;
  } else if (is_replaced || (depth == 1 && (op.is(ops::Custom) || op.is(ops::Hidden)))) {
    running.effect = ir::Effect::Custom;
  }
  uses_current_device |= depth == 1 && names_current_device(arguments);
  if (op.draws(arguments)) {
    running.effect = std::max(running.effect, ir::Effect::Draws);
  }
  running.reads_data |= op.is(ops::ReadsData);
}

bool Tape::State::returned_its_argument(c10::ArrayRef<c10::IValue> outputs) const {
  if (running.effect != ir::Effect::Pure || outputs.size() != 1 || !outputs[0].isTensor()) {
    return false;
  }
  const auto known = tensor_of_impl.find(outputs[0].toTensor().unsafeGetTensorImpl());
  return known != tensor_of_impl.end() && known->second < first_new_tensor &&
         (!dynamic || is_settled || running.op->ignores_layout([&](std::size_t position) {
           return graph[running.inputs[position]].constant.isNone();
         }));
}

void Tape::State::allow_for_other_sizes(ValueId result, std::vector<ir::Node>& checks) {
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

void Tape::State::spread_requires_grad(ValueId written) {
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
      graph.nodes.push_back({.op = ops::known().identity,
                             .inputs = {before, before},
                             .outputs = {define(other, true)},
                             .derivable = true});
    }
    if (other.unsafeGetTensorImpl() == base) return;
  }
}

void Tape::State::split_off_write(c10::ArrayRef<c10::IValue> outputs) {
  if (dynamic || running.effect != ir::Effect::Writes || running.is(ops::InPlace) ||
      !running.is(ops::Pointwise) || outputs.size() != 1 || !outputs[0].isTensor())
    return;
  const ValueId out = running.inputs.back();
  const ir::TensorType type = graph[out].type;
  ir::Node pure{.op = ops::without_out(running.op.value()),
                .inputs = {running.inputs.begin(), running.inputs.end() - 1},
                .grad_enabled = running.grad_enabled,
                .derivable = true};
  // Eager raises for some ways in which an operand may overlap it.
  bool fits = pure.op && type.is_plain() && type.matches(outputs[0].toTensor()) &&
              !storages[graph[out].storage].made_by;
  pure.for_each_read(graph, [&](ValueId id) {
    fits &= graph[id].kind != ValueKind::Tensor || storages[graph[id].storage].made_by;
  });
  if (!fits || typing.derive(graph, pure, ops::Modes::current()) != ops::Verdict::Known) return;
  const ir::TensorType own = typing.results()[0].type;
  const at::Tensor example = at::detail::empty_strided_cpu(own.sizes, own.strides, own.dtype);
  if (own.dtype != type.dtype || own.sizes != type.sizes || !own.matches(example)) return;
  pure.outputs = {define(example, true)};
  running.op = ops::known().copy;
  running.inputs = {out, pure.outputs[0], graph.add_constant(false)};
  graph.nodes.push_back(std::move(pure));
}

void Tape::State::end(c10::ArrayRef<c10::IValue> outputs) {
  split_off_write(outputs);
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
  keep_autocast();
  compare_types(running);
  running.varies = dynamic && !is_settled;
  for (const ValueId id : running.varies ? running.outputs : std::vector<ValueId>()) {
    const std::vector<ValueId> leaves = graph[id].items.empty() ? std::vector{id} : graph[id].items;
    for (const ValueId leaf : leaves) allow_for_other_sizes(leaf, checks);
  }
  ir::for_each_result(graph, running, [&](ValueId id) {
    if (graph[id].kind != ValueKind::Tensor) return;
    tensors[tensor_of_value[id]].is_inner = false;
    if (!changed.empty() && running.is(ops::Unfilled)) unfilled.insert(graph[id].storage);
  });
  close_parts();
  note_history(outputs);
  ++operators;
  elements += elements_of(graph, running);
  has_checks |= !checks.empty();
  const std::vector<ValueId> writes = running.writes;
  graph.nodes.push_back(std::move(running));
  for (const ValueId written : writes) spread_requires_grad(written);
  for (ir::Node& check : checks) graph.nodes.push_back(std::move(check));
  ends.push_back(graph.nodes.size());
}

}  // namespace slipstream::record
