// Gives a general graph the sizes and numbers that it was seen to have, so that it can be planned.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ir/graph.h"
#include "ir/number.h"

namespace slipstream::passes {

// What one value was, in one or more runs.
struct Observation {
  ir::TensorType type;
  std::int64_t offset = 0;
  ir::ValueId alias = -1;  // an operand or earlier result of its node, whose memory it shared
  ir::Number number{};
  bool varies = false;  // in type or in value; the rest is then from one of the runs
};
using Profile = std::vector<Observation>;  // for each value

// Notes in `profile` what was otherwise in `other`. Whether that changed it.
bool join(Profile& profile, const Profile& other);

struct Specialised {
  // Right for any inputs, and any older numbers, that are as the profile has them where it says
  // that they do not vary. It checks all else that it assumes.
  ir::Graph graph;
  // Numbers that the graph no longer computes, and that later graphs or scripts may read.
  std::vector<std::pair<ir::NumberId, ir::Number>> presets;
};

Specialised specialise(const ir::Graph& general, const Profile& profile);

}  // namespace slipstream::passes
