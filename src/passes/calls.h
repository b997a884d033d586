// The part of a graph that a plan leaves to the dispatcher, as a small graph of its own.
#pragma once

#include <vector>

#include "passes/plan.h"
#include "passes/tasks.h"

namespace slipstream::passes {

// Fills in the plan's `calls`, `registers` and `input_positions`, with one node for each boxed
// task. Returns each value's register, or kNone.
std::vector<ir::ValueId> extract_calls(const Schedule& schedule, Plan& plan);

}  // namespace slipstream::passes
