// A stretch with tasks or profiler ranges in it: pieces of its graph, and tasks that run them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/outline.h"
#include "runtime/program.h"

namespace slipstream::runtime {

struct Piece {
  std::unique_ptr<Program> program;
  std::vector<std::int32_t> inputs;  // registers
  std::int32_t first_output = 0;     // its outputs are consecutive registers
};

struct Instruction {
  enum class Op : std::uint8_t {
    Run,    // a piece
    Fork,   // a task
    Wait,   // for a task
    Begin,  // a span's event
    End,
  };

  Op op = Op::Run;
  std::int32_t operand = 0;
};

struct TaskCode {
  std::string name;
  std::vector<Instruction> instructions;
};

// A task waits only for one that ends before it in program order, so there is no deadlock.
struct Tasks {
  std::vector<TaskCode> tasks;  // the first is the caller's
  std::vector<Piece> pieces;    // in program order
  std::size_t inputs = 0;       // they take the first registers
  std::vector<std::int32_t> outputs;
  // For each register, the pieces that read it, and one more if it must outlast them.
  std::vector<std::int32_t> readers;
  std::shared_ptr<const std::vector<ir::Span>> spans;
};

// Tasks run in parallel, and all have ended when it returns. If any fails, so does the program, and
// no exception passes through.
std::unique_ptr<Program> make_program(Tasks tasks);

// It runs `plain`, unless the call is profiled.
std::unique_ptr<Program> make_alternatives(std::unique_ptr<Program> plain, Tasks profiled);

// As Program::run.
bool run_tasks(const Tasks& tasks, const at::Tensor* const* inputs, at::Tensor* outputs,
               Host& host);

}  // namespace slipstream::runtime
