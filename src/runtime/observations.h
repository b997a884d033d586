// The sizes and numbers that the values of a dynamic graph were seen to have.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace slipstream::runtime {

// What one value was, in one or more runs.
struct Observation {
  ir::TensorType type;
  std::int64_t offset = 0;
  ir::ValueId alias = -1;  // an operand or earlier result of its node, whose memory it shared
  ir::Number number{};
  bool varies = false;  // in type or in value; the rest is then from one of the runs
};
using Observations = std::vector<Observation>;  // for each value

// Notes in `seen` what was otherwise in `other`. Whether that changed it.
inline bool join(Observations& seen, const Observations& other) {
  bool changed = false;
  for (std::size_t id = 0; id < seen.size(); ++id) {
    if (seen[id].varies) continue;
    seen[id].varies = seen[id].type != other[id].type || seen[id].number != other[id].number;
    changed |= seen[id].varies;
  }
  return changed;
}

}  // namespace slipstream::runtime
