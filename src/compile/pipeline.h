// From graphs to programs.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/outline.h"
#include "kernels/isa.h"
#include "runtime/freezer.h"
#include "runtime/program.h"
#include "runtime/specialisation.h"

namespace slipstream::compile {

// Makes the program for a graph that is safe to abandon midway: its nodes are pure, or write only
// to storage that the graph itself made.
using Planner = std::function<std::unique_ptr<runtime::Program>(ir::Graph)>;

struct Tuning {
  kernels::Isa isa = kernels::best_isa();
  std::shared_ptr<runtime::Freezer> freezer;  // if weights are promised to keep their values
  bool fuses_histories = false;               // or else autograd gets a node for each operator
};

// The planner for our own kernels.
std::unique_ptr<runtime::Program> plan_stretch(ir::Graph graph, const Tuning& tuning = {});

// For a graph that also draws random numbers. Whoever runs it must be able to take those back.
std::unique_ptr<runtime::Program> plan_drawing(ir::Graph graph, const Tuning& tuning);

// For the whole graph of a checkpointed function, whose trace has so many numbers. Null unless it
// can be run again in the backward pass, with none of its Python code.
std::unique_ptr<runtime::Program> plan_recomputed(ir::Graph graph, std::size_t numbers);

// For a graph from a file, each of whose nodes varies. No plan relies on the types that it claims.
std::unique_ptr<runtime::Program> plan_unverified(const ir::Graph& graph, const Tuning& tuning);

// Whether such a graph, on these inputs, could fail a check once it has written or drawn.
bool may_fail_after_an_effect(const ir::Graph& graph, std::span<const at::Tensor* const> inputs,
                              std::span<const ir::Number> numbers);

// Whether its gradient can be a part of a fused pass.
bool has_derivative(const ir::Node& node);

// Whether it is a dropout, alone or within attention, that a transaction can write out.
bool drops_out(const ir::Graph& graph, const ir::Node& node);

// For a dynamic graph. The planner is given its pieces, with the sizes of a call.
std::unique_ptr<runtime::Program> plan_dynamic(const ir::Graph& graph, const Planner& planner,
                                               runtime::Foresight foresight);

// For a graph with tasks or profiler ranges. The outline has only its marks, counted from its first
// node. The planner is given the pieces between them.
std::unique_ptr<runtime::Program> plan_tasks(ir::Graph graph, const ir::Outline& outline,
                                             const Planner& planner);

struct Planned {
  std::unique_ptr<runtime::Program> program;
  std::vector<ir::Node> obstacles;  // if there is no program, the nodes that stand in its way
};

// A dynamic transaction writes to an input only through a shadow: a copy that replaces the input's
// data at the commit. The first says whether one could serve, and the second gives the nodes that
// the rest of the graph leaves without one.
bool fits_a_shadow(const ir::Graph& graph, const ir::Node& writer, ir::ValueId written);
std::vector<ir::Node> writes_without_shadow(const ir::Graph& graph);

// For a graph that writes to its inputs or draws random numbers.
Planned plan_transaction(ir::Graph graph, bool fuses_histories = false);

}  // namespace slipstream::compile
