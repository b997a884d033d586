// Writes nodes as an FX graph.
#pragma once

#include <Python.h>

#include <span>

#include "ir/graph.h"

namespace slipstream::backends {

// `fx` is an empty `slipstream._backend.Graph`. False with an error set.
bool export_nodes(const ir::Graph& graph, std::span<const ir::ValueId> inputs,
                  std::span<const ir::Node> nodes, std::span<const ir::ValueId> outputs,
                  PyObject* fx);

}  // namespace slipstream::backends
