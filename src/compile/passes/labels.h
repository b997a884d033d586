// Tells which operators a step of a plan stands for.
#pragma once

#include <span>

#include "compile/schedule.h"
#include "runtime/label.h"

namespace slipstream::compile {

// For kernels that run as one step.
runtime::Label label_of(const ir::Graph& graph, std::span<const Kernel> kernels, std::size_t step);

}  // namespace slipstream::compile
