// Runs a graph whose sizes or numbers change between calls.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/observations.h"
#include "runtime/program.h"

namespace slipstream::runtime {

// A program for the calls that are as some observations have them, where those do not vary.
struct Specialisation {
  std::unique_ptr<Program> plan;  // null if it has failed for no reason that they show
  std::vector<std::pair<ir::NumberId, ir::Number>> presets;  // numbers that it does not compute
  bool mostly_fixed = false;  // most of its nodes have operands that do not vary
};

using Specialiser = std::function<Specialisation(const ir::Graph&, const Observations&)>;

// It starts with boxed calls, and asks for plans for what it sees recur: whole sets of sizes and
// numbers, or the part of them that stays the same from one call to the next.
std::unique_ptr<Program> make_dynamic(ir::Graph graph, Specialiser specialiser);

}  // namespace slipstream::runtime
