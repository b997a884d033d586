// The fast tier on a chosen instruction set. `make_plan(graph)` takes the best one.
#pragma once

#include "exec/tensor/program.h"
#include "kernels/isa.h"
#include "passes/tasks.h"

namespace slipstream::exec {

std::unique_ptr<Program> make_plan(ir::Graph graph, kernels::Isa isa);

// Its two halves.
passes::Schedule make_tasks(ir::Graph graph);
std::unique_ptr<Program> plan_tasks(passes::Schedule schedule, kernels::Isa isa);

}  // namespace slipstream::exec
