// Runs a graph whose sizes change between calls, as a chain of pieces that are planned apart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/program.h"
#include "runtime/variants.h"

namespace slipstream::runtime {

struct Chain {
  struct Link {
    std::size_t graph = 0;              // pieces that are alike, as a model's layers are, share one
    std::vector<std::int32_t> inputs;   // registers
    std::int32_t first_output = 0;      // its outputs are consecutive registers
    std::vector<std::int32_t> retired;  // registers that nothing reads after it
    std::vector<ir::NumberId> numbers;  // for each of its graph's own
  };

  std::vector<std::unique_ptr<Variants>> graphs;
  std::vector<Link> links;
  std::size_t inputs = 0;  // they take the first registers
  std::size_t registers = 0;
  std::vector<std::int32_t> outputs;
};

std::unique_ptr<Program> make_program(Chain chain);

}  // namespace slipstream::runtime
