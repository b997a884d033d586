// The graph of a whole call, and which of the program's tensors its values are.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace slipstream::ir {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct TensorWork {
  Graph graph;
  std::vector<TensorId> tensor_of_value;
  // Its place among the objects that a replay holds. Negative for an operator's result.
  std::vector<std::int32_t> held_of_tensor;
  std::unordered_map<ValueId, std::string> grad_fns;  // the names of those that have one
  // For each storage, the tensors of the recorded call that have outlived it.
  std::unordered_multimap<std::int32_t, WeakTensor> survivors;
};

}  // namespace slipstream::ir
