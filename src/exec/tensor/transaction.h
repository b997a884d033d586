// A plan that writes to its inputs and draws random numbers, and yet can fail with no effect. All
// that may fail comes first, and draws from a copy of the generator.
#pragma once

#include <memory>
#include <vector>

#include "exec/tensor/program.h"

namespace slipstream::exec {

struct Transaction {
  // It also fails if an operator throws or warns, if an input that it writes overlaps another, or
  // if another thread has drawn meanwhile. Only a lack of memory passes through, as an exception.
  std::unique_ptr<Program> program;
  // If there is no program, the nodes that stand in its way.
  std::vector<ir::Node> obstacles;
};

Transaction make_transaction(ir::Graph graph);

}  // namespace slipstream::exec
