// Guards in the user's terms. Nothing here runs Python code.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "guards/step.h"

namespace slipstream::guards {

// One line for each step, such as `self.layers[3].active is False`.
std::vector<std::string> describe(const Program& program);

// What keeps a call from the program that it gets furthest in, the last of several such.
struct Miss {
  std::size_t program = 0;
  const Step* step = nullptr;  // null if all of them pass
  std::string text;            // such as `self.layers[3].active: False -> True`
};
Miss describe_miss(std::span<const Program* const> programs, const Call& call);

}  // namespace slipstream::guards
