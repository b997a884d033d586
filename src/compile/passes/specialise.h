// Gives a dynamic graph the sizes and numbers that it was seen to have, so that it can be planned.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ir/graph.h"
#include "ir/number.h"
#include "runtime/observations.h"

namespace slipstream::compile {

struct Specialised {
  // Right for any inputs, and any older numbers, that are as the seen has them where it says
  // that they do not vary. It checks all else that it assumes.
  ir::Graph graph;
  // Numbers that the graph no longer computes, and that later graphs or scripts may read.
  std::vector<std::pair<ir::NumberId, ir::Number>> presets;
};

Specialised specialise(const ir::Graph& dynamic, const runtime::Observations& seen);

}  // namespace slipstream::compile
