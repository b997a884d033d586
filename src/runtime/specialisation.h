// What the runtime gives its planner when a dynamic graph meets new sizes, and what it gets back.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ir/graph.h"
#include "runtime/program.h"

namespace slipstream::runtime {

// How a graph's types are found for new sizes.
enum class Foresight : std::uint8_t {
  Derive,   // by type functions, at first sight
  Observe,  // by a run of boxed calls, once the sizes recur
};

struct Shape {
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
};

// What one tensor was, in a run.
struct Observation {
  ir::TensorType type;
  std::int64_t offset = 0;
  ir::ValueId alias = -1;  // an operand or earlier result of its node, whose memory it shared
  bool is_same = false;    // it was that very tensor
};
using Observations = std::vector<Observation>;  // for each value

// All that is known of a call before it runs.
struct Given {
  std::span<const Shape> inputs;
  // By NumberId. They are set for the numbers that the graph reads and does not compute.
  std::span<const ir::Number> numbers;
  std::vector<bool> free;              // a plan must serve any value of the same kind
  const Observations* seen = nullptr;  // if it is null, types are to be derived
};

struct Specialisation {
  // Where the call is sure to leave its trace. Nothing else is set then.
  std::optional<ir::SiteId> misfit;
  // Null if boxed calls must tell what happens, as when an operator will raise.
  std::unique_ptr<Program> plan;
  std::vector<ir::TensorType> outputs;                       // some may still be dynamic
  std::vector<std::pair<ir::NumberId, ir::Number>> presets;  // numbers that it does not compute
};

using Specialiser = std::function<Specialisation(const ir::Graph&, const Given&)>;

}  // namespace slipstream::runtime
