// Gives a dynamic graph the sizes and numbers of one call, so that it can be planned.
#pragma once

#include <optional>

#include "ir/graph.h"
#include "runtime/specialisation.h"

namespace slipstream::compile {

// All but the plan is set. There is no graph for a misfit, nor if boxed calls must decide.
struct Specialised : runtime::Specialisation {
  // Right for any call that is as given. What cannot be foreseen stays dynamic.
  std::optional<ir::Graph> graph;
};

Specialised specialise(const ir::Graph& dynamic, const runtime::Given& given);

// Whether a call gives back its first operand, with the sizes and strides that this had.
bool keeps_shape(const ir::Node& node);

// Whether it is a view that a number in a register moves, and whose sizes that leaves as they are.
bool has_moving_index(const ir::Graph& graph, const ir::Node& node);

}  // namespace slipstream::compile
