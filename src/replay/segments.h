// The parts of a trace that run its operators.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "compile/pipeline.h"
#include "compile/strip_autograd.h"
#include "replay/script_run.h"
#include "replay/trace.h"
#include "runtime/program.h"

namespace slipstream::replay {

// Several segments as one program, barriers and all. It takes effect whole, or fails with no
// effect.
struct Transaction {
  std::unique_ptr<runtime::Program> program;
  std::size_t end_segment = 0;
  std::vector<Operand> inputs;
  std::vector<ir::TensorType> input_types;
  std::vector<std::int32_t> outputs;  // registers
  compile::AutogradDuties autograd;
  std::vector<Operand> leaves;  // whose `grad` it sets or adds to
  bool stores = false;          // into objects, or into a `grad`
  bool has_marks = false;
  // The GIL guards these.
  std::uint64_t taken = 0;
  int failures = 0;  // in a row
  int pause = 0;     // calls to let pass before it is tried again
};

// Either the operators of one barrier, or the stretch between two.
struct Segment {
  std::unique_ptr<runtime::Program> program;
  std::vector<Operand> inputs;
  // Other code has run since the guards, so a stretch that follows a barrier checks its inputs.
  std::vector<ir::TensorType> input_types;
  std::int32_t first_output = 0;      // its outputs are consecutive registers
  std::vector<std::int32_t> retired;  // registers that nothing reads after it
  const Barrier* barrier = nullptr;
  std::unique_ptr<Transaction> transaction;  // one that begins here
  std::size_t first_node = 0;
  std::size_t end_node = 0;
  bool has_marks = false;
  bool has_tasks = false;
};

// What runs a trace's stretches.
struct Tier {
  bool boxed = false;                    // all of it is dispatcher calls
  backends::Backend* backend = nullptr;  // null for our own kernels
  compile::Tuning tuning;
};

// Cuts the work at its barriers, makes a program of each part, and gives registers to the tensors
// that cross a cut.
void build_segments(Trace& trace, const ir::TensorWork& work, const Tier& tier);

// Gives one site to the nodes of one instruction, so that a model's layers look alike.
void merge_sites(ir::Graph& graph, const Recording& recording);

}  // namespace slipstream::replay
