// Runs a plan: our kernels over an arena, with boxed calls for the rest.
#pragma once

#include <memory>

#include "runtime/plan.h"
#include "runtime/program.h"

namespace slipstream::runtime {

std::unique_ptr<Program> make_program(Plan plan);

}  // namespace slipstream::runtime
