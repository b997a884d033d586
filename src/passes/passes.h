// The passes from a graph to a plan, in the order in which they run.
#pragma once

#include <vector>

#include "ir/graph.h"
#include "kernels/isa.h"
#include "passes/plan.h"
#include "passes/storages.h"
#include "passes/tasks.h"

namespace slipstream::passes {

// Turns each `_foreach_` operator on the CPU into one ordinary operator for each tensor.
void unroll_foreach(ir::Graph& graph);

// Computes now what depends on no input, and merges nodes that compute the same.
void simplify(ir::Graph& graph, const Storages& storages);

// Turns views into strides, and each other node into kernel tasks or a boxed call.
Schedule lower(ir::Graph graph, Storages storages);

// For a graph that writes to its inputs: makes those writes follow all that may fail. Gives the
// nodes that prevent it, and if there are any, leaves the schedule unfit for use.
std::vector<std::size_t> defer_writes(Schedule& schedule);

// Merges into each convolution the batch norm, residual sum and bounds that follow it.
void absorb(Schedule& schedule);

// Drops the tasks that nothing needs, and merges pointwise tasks into loops.
void fuse(Schedule& schedule);

// Finds the runs of tasks that can work through their data together, a block at a time.
std::vector<Group> group(const Schedule& schedule);

// Fixes loop nests, block sizes and addresses.
Plan lay_out(const Schedule& schedule, const std::vector<Group>& groups, kernels::Isa isa);

}  // namespace slipstream::passes
