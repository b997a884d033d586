// The program of a stretch that has marks.
#include "exec/tensor/frames.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace slipstream::exec {
namespace {

class FramedProgram final : public Program {
 public:
  explicit FramedProgram(Frames frames) : frames_(std::move(frames)) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return run_frames(frames_, inputs, outputs, host);
  }

  [[nodiscard]] std::string describe() const override {
    std::string text;
    for (std::size_t index = 0; index < frames_.frames.size(); ++index) {
      if (index != 0) text += title(index) + ":\n";
      for (const auto& [op, operand] : frames_.frames[index].instructions) {
        if (op == Instruction::Op::Run) text += frames_.pieces[operand].program->describe();
        if (op == Instruction::Op::Fork) text += "fork " + title(operand) + "\n";
        if (op == Instruction::Op::Wait) text += "wait for " + title(operand) + "\n";
      }
    }
    return text;
  }

  [[nodiscard]] std::vector<passes::KernelText> kernels() const override {
    std::vector<passes::KernelText> all;
    for (const Piece& piece : frames_.pieces) {
      std::ranges::move(piece.program->kernels(), std::back_inserter(all));
    }
    return all;
  }

 private:
  [[nodiscard]] std::string title(std::size_t frame) const {
    return "task " + std::to_string(frame) + " (" + frames_.frames[frame].name + ")";
  }

  Frames frames_;
};

// Nothing is fused across the edge of an event, so a profiled call has a program of its own.
class Alternatives final : public Program {
 public:
  Alternatives(std::unique_ptr<Program> plain, Frames profiled)
      : plain_(std::move(plain)), profiled_(std::move(profiled)) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return host.profiled ? run_frames(profiled_, inputs, outputs, host)
                         : plain_->run(inputs, outputs, host);
  }

  [[nodiscard]] std::string describe() const override { return plain_->describe(); }
  [[nodiscard]] std::vector<passes::KernelText> kernels() const override {
    return plain_->kernels();
  }

 private:
  std::unique_ptr<Program> plain_;
  Frames profiled_;
};

}  // namespace

std::unique_ptr<Program> make_framed(ir::Graph graph, const ir::Outline& outline,
                                     const Planner& planner) {
  const auto is_of_task = [&](const ir::Mark& mark) {
    return (*outline.spans)[mark.span].kind == ir::Span::Kind::Task;
  };
  const auto forks = [&](const ir::Mark& mark) {
    return mark.kind == ir::Mark::Kind::Begin && is_of_task(mark);
  };
  Frames profiled = cut_into_frames(graph, outline, planner, true);
  if (std::ranges::all_of(outline.marks, is_of_task)) {
    return std::make_unique<FramedProgram>(std::move(profiled));
  }
  std::unique_ptr<Program> plain;
  if (std::ranges::any_of(outline.marks, forks)) {
    plain = std::make_unique<FramedProgram>(cut_into_frames(graph, outline, planner, false));
  } else {
    plain = planner(std::move(graph));
  }
  return std::make_unique<Alternatives>(std::move(plain), std::move(profiled));
}

}  // namespace slipstream::exec
