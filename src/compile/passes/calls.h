// The part of a graph that a plan leaves to the dispatcher, as a small graph of its own.
#pragma once

#include <vector>

#include "compile/schedule.h"
#include "runtime/plan.h"

namespace slipstream::compile {

// Fills in the plan's `calls`, `registers` and `input_positions`, with one node for each boxed
// kernel. Returns each value's register, or kNone.
std::vector<ir::ValueId> extract_calls(const Schedule& schedule, runtime::Plan& plan);

}  // namespace slipstream::compile
