// The fast tier for a graph whose sizes or numbers change between calls.
#pragma once

#include <memory>

#include "exec/tensor/program.h"
#include "ir/graph.h"

namespace slipstream::exec {

// It starts on the general tier, and makes plans for what it sees recur: whole sets of sizes and
// numbers, or the part of them that stays the same from one call to the next.
std::unique_ptr<Program> make_general(ir::Graph graph, Planner planner);

}  // namespace slipstream::exec
