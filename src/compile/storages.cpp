#include "compile/storages.h"

#include <algorithm>
#include <unordered_map>

namespace slipstream::compile {
namespace {

Storages renumber(ir::Graph& graph) {
  Storages storages;
  std::unordered_map<std::int32_t, std::int32_t> numbers;
  for (ir::Value& value : graph.values) {
    const auto next = static_cast<std::int32_t>(storages.size());
    if (value.kind == ir::ValueKind::Tensor) {
      const auto [entry, is_new] = numbers.try_emplace(value.storage, next);
      const bool unknown = value.storage < 0;
      if (is_new) storages.push_back({unknown, unknown, unknown, false, unknown});
      value.storage = entry->second;
      continue;
    }
    value.storage = -1;
    if (!value.constant.isTensor()) continue;
    const at::Tensor& tensor = value.constant.toTensor();
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    value.type = ir::TensorType::of(tensor);
    value.storage = next;
    storages.emplace_back();
  }
  return storages;
}

// Whether the node may change more of the tensors that it writes than their elements.
bool changes_metadata(const ir::Graph& graph, const ir::Node& node) {
  if (!node.op || node.is(ops::Rebinds)) return true;
  const auto& arguments = node.op->schema().arguments();
  if (std::ranges::any_of(arguments, &c10::Argument::is_out)) return true;
  if (node.writes.size() != 1 || node.outputs.size() != 1) return true;
  const ir::Value& before = graph[node.writes[0]];
  const ir::Value& after = graph[node.outputs[0]];
  return before.storage != after.storage || before.offset != after.offset ||
         before.type != after.type;
}

// A kernel stores a truth as 0 or 1, where ATen may leave or copy any byte. That shows if the
// memory is also seen as another type.
void protect_bytes_under_truths(const ir::Graph& graph, Storages& storages) {
  std::vector<bool> has_truths(storages.size());
  for (const ir::Value& value : graph.values) {
    if (is_tensor(value) && value.type.dtype == at::kBool) has_truths[value.storage] = true;
  }
  for (const ir::Node& node : graph.nodes) {
    node.for_each_read(graph, [&](ir::ValueId id) {
      const ir::Value& value = graph[id];
      if (is_tensor(value) && value.type.dtype != at::kBool && has_truths[value.storage])
        storages[value.storage].unstable = true;
    });
  }
}

}  // namespace

Storages study_storages(ir::Graph& graph) {
  Storages storages = renumber(graph);
  const auto mark = [&](ir::ValueId id, bool StorageFacts::* fact) {
    graph.for_each_leaf(id, [&](ir::ValueId leaf) {
      if (is_tensor(graph[leaf])) storages[graph[leaf].storage].*fact = true;
    });
  };
  for (const ir::ValueId id : graph.outputs) mark(id, &StorageFacts::escapes);
  protect_bytes_under_truths(graph, storages);
  for (const ir::Node& node : graph.nodes) {
    bool differentiated = ir::gives_unseen_history(graph, node);
    for (const ir::ValueId id : node.outputs) {
      graph.for_each_leaf(id,
                          [&](ir::ValueId v) { differentiated |= graph[v].type.requires_grad; });
    }
    if (differentiated) {
      for (const ir::ValueId id : node.inputs) mark(id, &StorageFacts::autograd);
      for (const ir::ValueId id : node.outputs) mark(id, &StorageFacts::autograd);
    }
    if (node.writes.empty()) continue;
    for (const ir::ValueId id : node.writes) mark(id, &StorageFacts::written);
    if (node.is(ops::KeepsVersions) || !changes_metadata(graph, node)) continue;
    for (const auto* ids : {&node.inputs, &node.outputs}) {
      for (const ir::ValueId id : *ids) {
        mark(id, &StorageFacts::unstable);
        mark(id, &StorageFacts::written);
      }
    }
  }
  return storages;
}

}  // namespace slipstream::compile
