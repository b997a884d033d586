#include <utility>

#include "exec/tensor/program.h"

namespace slipstream::exec {

std::unique_ptr<Program> make_plan(ir::Graph graph) { return make_boxed(std::move(graph), false); }

}  // namespace slipstream::exec
