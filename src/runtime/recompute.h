// A checkpointed function: it keeps only its inputs, and runs again in the backward pass.
#pragma once

#include <memory>
#include <vector>

#include "runtime/program.h"

namespace slipstream::runtime {

struct Recomputation {
  std::unique_ptr<Program> forward;  // beneath autograd
  // These give only the differentiable output, with its history. The second never fails.
  std::unique_ptr<Program> again;
  std::unique_ptr<Program> again_boxed;
  std::size_t output = 0;
  std::vector<bool> is_weight;     // for each input
  std::vector<std::size_t> edges;  // the inputs that get a gradient
  std::size_t numbers = 0;         // of the trace
  bool draws = false;
};

// It takes effect whole, or fails with no effect.
std::unique_ptr<Program> make_program(Recomputation recomputation);

}  // namespace slipstream::runtime
