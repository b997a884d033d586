// Copies some nodes of a recording into a graph of their own.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/tensor_work.h"

namespace slipstream::compile {

class Slicer {
 public:
  Slicer(const ir::TensorWork& work, bool intercepted) : work_(work) {
    slice.intercepted = intercepted;
  }

  void add(ir::Node node) {
    node.parts = {};
    node.spends = {};
    reshapes_in_place |= node.varies && node.is(ops::Reshapes);
    for (ir::ValueId& id : node.inputs) id = copy(id, false);
    for (ir::ValueId& id : node.writes) id = copy(id, false);
    for (ir::ValueId& id : node.outputs) id = copy(id, true);
    slice.nodes.push_back(std::move(node));
  }

  [[nodiscard]] ir::ValueId copy_of(ir::ValueId id) const { return copies_.at(id); }

  ir::Graph slice;
  std::vector<ir::TensorId> input_tensors;
  std::vector<ir::TensorId> new_tensors;
  std::unordered_map<ir::TensorId, ir::ValueId> latest;
  bool reshapes_in_place = false;

 private:
  ir::ValueId copy(ir::ValueId id, bool is_result) {
    if (const auto known = copies_.find(id); known != copies_.end()) return known->second;
    ir::Value value = work_.graph[id];
    for (ir::ValueId& item : value.items) item = copy(item, is_result);
    const ir::ValueId own = copies_[id] = slice.add(std::move(value));
    if (slice[own].kind != ir::ValueKind::Tensor) return own;
    const ir::TensorId tensor = work_.tensor_of_value[id];
    const auto [entry, is_new] = latest.try_emplace(tensor, own);
    if (!is_result) {
      slice.inputs.push_back(own);
      input_tensors.push_back(tensor);
    } else if (is_new) {
      new_tensors.push_back(tensor);
    } else {
      ir::Value before = slice[std::exchange(entry->second, own)];
      before.type.requires_grad |= slice[own].type.requires_grad;  // as `total += loss` does
      reshapes_in_place |= before.type != slice[own].type || before.offset != slice[own].offset ||
                           before.storage != slice[own].storage;
    }
    return own;
  }

  const ir::TensorWork& work_;
  std::unordered_map<ir::ValueId, ir::ValueId> copies_;
};

}  // namespace slipstream::compile
