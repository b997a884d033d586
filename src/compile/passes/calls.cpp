#include "compile/passes/calls.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>
#include "ir/compute.h"

namespace slipstream::compile {
namespace {

// Converts a wrapped number once. That takes as long as the rest of a small operation.
void convert_number(ir::Graph& graph, ir::Node& node) {
  if (!node.op || !node.op->converts_number()) return;
  const ir::Value& self = graph[node.inputs[0]];
  const ir::Value& other = graph[node.inputs[1]];
  if (!is_tensor(self) || !self.type.is_plain() || self.type.dtype != at::kFloat) return;
  if (is_tensor(other) || !other.constant.isTensor()) return;
  const c10::Scalar number = ir::number_in(other.constant.toTensor());
  if (number.isComplex()) return;
  const c10::InferenceMode saveable_for_backward(false);
  at::Tensor converted = at::detail::empty_cpu({}, at::kFloat);
  *converted.mutable_data_ptr<float>() = number.isIntegral(true) && number.type() != at::kUInt64
                                             ? static_cast<float>(number.toLong())
                                             : static_cast<float>(number.toDouble());
  converted.unsafeGetTensorImpl()->set_wrapped_number(true);
  node.inputs[1] = graph.add_constant(std::move(converted));
}

}  // namespace

std::vector<ir::ValueId> extract_calls(const Schedule& schedule, runtime::Plan& plan) {
  const ir::Graph& graph = schedule.graph;
  ir::Graph& calls = plan.calls;
  for (const Kernel& kernel : schedule.kernels) {
    if (const auto* boxed = std::get_if<BoxedWork>(&kernel.work)) {
      calls.nodes.push_back(graph.nodes[boxed->node]);
    }
  }

  std::vector<ir::ValueId> renamed(graph.values.size(), kNone);
  const auto add_register = [&](ir::ValueId id) {
    if (renamed[id] == kNone && graph[id].kind != ir::ValueKind::Constant) {
      renamed[id] = calls.add(graph[id]);
    }
  };
  for (ir::ValueId id = 0; id < std::ssize(graph.values); ++id) {
    if (schedule.needs_tensor[id]) add_register(id);
  }
  for (const ir::Node& node : calls.nodes) {
    ir::for_each_result(graph, node, add_register);
  }
  plan.registers = calls.values.size();
  std::vector<ir::ValueId> registers = renamed;

  const auto rename_leaf = [&](ir::ValueId& id) {
    if (renamed[id] == kNone) renamed[id] = calls.add(graph[id]);
    id = renamed[id];
  };
  const auto rename = [&](ir::ValueId& id) {
    if (graph[id].kind != ir::ValueKind::List) return rename_leaf(id);
    ir::Value list = graph[id];
    std::ranges::for_each(list.items, rename_leaf);
    id = calls.add(std::move(list));
  };
  for (ir::Node& node : calls.nodes) {
    for (auto* ids : {&node.inputs, &node.outputs, &node.writes})
      std::ranges::for_each(*ids, rename);
    convert_number(calls, node);
  }
  for (std::size_t position = 0; position < graph.inputs.size(); ++position) {
    if (registers[graph.inputs[position]] == kNone) continue;
    calls.inputs.push_back(registers[graph.inputs[position]]);
    plan.input_positions.push_back(position);
  }
  for (const ir::ValueId id : graph.outputs) calls.outputs.push_back(registers[id]);
  return registers;
}

}  // namespace slipstream::compile
