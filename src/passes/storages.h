// What a graph does to each piece of memory, which decides what the passes may do to it.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace slipstream::passes {

struct StorageFacts {
  bool written = false;   // by an in-place operator
  bool escapes = false;   // an output lies in it
  bool autograd = false;  // a backward pass may read it, and check its version
  bool outside = false;   // it is an input's, and is written
  bool unstable = false;  // a tensor in it does not keep its recorded type: only ATen may touch it
};

// Indexed by Value::storage.
using Storages = std::vector<StorageFacts>;

// Renumbers the graph's storages from zero, and gives each constant tensor a type and a storage.
Storages study_storages(ir::Graph& graph);

// Whether the value is a tensor, constant or not. Wrapped numbers do not count.
inline bool is_tensor(const ir::Value& value) { return value.storage >= 0; }

// From the first element to the end of the last.
std::int64_t span_in_bytes(const ir::TensorType& type);

// Whether it is a batch norm whose only writes are to its running statistics.
bool updates_statistics(const ir::Node& node);

// The Python number that a wrapped number stands for.
c10::Scalar number_in(const at::Tensor& wrapped);

// Whether the operator begins by converting a wrapped number, as its second operand, to the type of
// its first.
bool converts_number(const c10::FunctionSchema& schema);

// Whether a tensor is ordinary CPU memory of known sizes, whose bytes mean what its dtype says.
bool is_plain(const ir::TensorType& type);

}  // namespace slipstream::passes
