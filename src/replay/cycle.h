// The body of a counting loop whose own results are sure to pass its guards again. Many turns of it
// can run in one replay, with no Python objects in between.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "trace/recording.h"

namespace slipstream::replay {

struct Cycle {
  // A variable that one turn gives to the next.
  struct Carried {
    trace::Operand from;                   // a register; Null for the loop's own item
    std::int32_t held = -1;                // where the next turn has it as an object, if it does
    ir::NumberId number = ir::kNoNumber;   // and as a number
    std::optional<ir::Number::Kind> kind;  // what the guards ask of a number
    const ir::TensorType* type = nullptr;  // and of a tensor
  };

  std::vector<Carried> carried;
  std::vector<std::pair<std::int32_t, trace::Operand>> appends;  // to a held list; its only stores
};

// The recording must be compiled.
std::optional<Cycle> find_cycle(const trace::Recording& recording);

}  // namespace slipstream::replay
