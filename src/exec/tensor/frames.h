// A stretch with tasks or profiler ranges in it: pieces of its graph, and frames that run them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "exec/tensor/program.h"
#include "ir/graph.h"
#include "ir/outline.h"

namespace slipstream::exec {

struct Piece {
  std::unique_ptr<Program> program;
  std::vector<std::int32_t> inputs;  // registers
  std::int32_t first_output = 0;     // its outputs are consecutive registers
};

struct Instruction {
  enum class Op : std::uint8_t {
    Run,    // a piece
    Fork,   // a frame
    Wait,   // for a frame
    Begin,  // a span's event
    End,
  };

  Op op = Op::Run;
  std::int32_t operand = 0;
};

struct FrameCode {
  std::string name;
  std::vector<Instruction> instructions;
};

// A frame waits only for one that ends before it in program order, so there is no deadlock.
struct Frames {
  std::vector<FrameCode> frames;  // the first is the caller's
  std::vector<Piece> pieces;      // in program order
  std::size_t inputs = 0;         // they take the first registers
  std::vector<std::int32_t> outputs;
  // For each register, the pieces that read it, and one more if it must outlast them.
  std::vector<std::int32_t> readers;
  std::shared_ptr<const std::vector<ir::Span>> spans;
};

// The outline has only the marks of this graph, counted from its first node.
// As the planner's program, but tasks run in parallel, and all have ended
// when it returns. If any frame fails, so does the stretch, and no exception passes through.
std::unique_ptr<Program> make_framed(ir::Graph graph, const ir::Outline& outline,
                                     const Planner& planner);

// Cuts the graph wherever a task begins, ends or is needed and, if `profiled`, at every other mark.
Frames cut_into_frames(const ir::Graph& graph, const ir::Outline& outline, const Planner& planner,
                       bool profiled);

// As Program::run.
bool run_frames(const Frames& frames, const at::Tensor* const* inputs, at::Tensor* outputs,
                Host& host);

}  // namespace slipstream::exec
