// Finds the parts of a graph that repeat, as a model's layers do, so that they are planned once.
#pragma once

#include <cstddef>
#include <vector>

#include "ir/graph.h"

namespace slipstream::compile {

// The calls that begin or follow a repeat, in order. Little would have fused across them.
std::vector<std::size_t> bounds_of_repeats(const ir::Graph& graph);

// Whether the plans of one dynamic graph serve the other. Both must be pieces from `split`.
bool are_alike(const ir::Graph& a, const ir::Graph& b);

// Equal for graphs that are alike.
std::uint64_t hash_of_nodes(const ir::Graph& graph);

}  // namespace slipstream::compile
