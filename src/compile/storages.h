// What a graph does to each piece of memory, which decides what the passes may do to it.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace slipstream::compile {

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

}  // namespace slipstream::compile
