// The fast tier on a chosen instruction set. `make_plan(graph)` takes the best one.
#pragma once

#include "exec/tensor/program.h"
#include "kernels/isa.h"

namespace slipstream::exec {

std::unique_ptr<Program> make_plan(ir::Graph graph, kernels::Isa isa);

}  // namespace slipstream::exec
