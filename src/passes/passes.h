// The passes from a graph to a plan, in the order in which they run.
#pragma once

#include <vector>

#include "ir/graph.h"
#include "kernels/isa.h"
#include "passes/plan.h"
#include "passes/storages.h"
#include "passes/tasks.h"

namespace slipstream::passes {

// Computes now what depends on no input, and merges nodes that compute the same.
void simplify(ir::Graph& graph, const Storages& storages);

// Turns views into strides, and each other node into kernel tasks or a boxed call.
Schedule lower(ir::Graph graph, Storages storages);

// Merges into each convolution the batch norm, residual sum and bounds that follow it.
void absorb(Schedule& schedule);

// Drops the tasks that nothing needs, and merges pointwise tasks into loops.
void fuse(Schedule& schedule);

// Finds the runs of tasks that can work through their data together, a block at a time.
std::vector<Group> group(const Schedule& schedule);

// Fixes loop nests, block sizes and addresses.
Plan lay_out(const Schedule& schedule, const std::vector<Group>& groups, kernels::Isa isa);

}  // namespace slipstream::passes
