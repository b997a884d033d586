// Running one node through the dispatcher, on a file of registers indexed by value.
#pragma once

#include <ATen/core/stack.h>

#include <span>

#include "exec/tensor/program.h"
#include "ir/graph.h"

namespace slipstream::exec {

using Registers = std::span<c10::IValue>;

// Runs a Call or a Check. Returns false if the check fails or a result has another type than the
// recorded one; results are stored either way. `stack` is scratch space, and is left empty.
bool run_boxed(const ir::Graph& graph, const ir::Node& node, Registers registers,
               torch::jit::Stack& stack, Host& host);

}  // namespace slipstream::exec
