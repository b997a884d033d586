// From the JSON of a trace to its graph. The types in it are only claims: each node is marked as
// one that varies, so a plan derives its own, and a boxed call checks what it gets.
#pragma once

#include <span>

#include "ir/graph.h"
#include "saved/json.h"

namespace slipstream::saved {

// Why a saved program may not call it, or null.
const char* objection_to(const ops::Operator& op);

// None, a truth, a number or a string.
c10::IValue read_literal(const Json& json);

// The graph's first values are the file's, and each number among them has a register.
// It has no inputs or outputs yet.
ir::Graph read_graph(const Json& trace, std::span<const at::Tensor> weights, std::size_t sites);

// Once it has them.
void verify_graph(const ir::Graph& graph);

}  // namespace slipstream::saved
