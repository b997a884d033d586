// The program of a stretch that has marks.
#include "runtime/fork/tasks.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace slipstream::runtime {
namespace {

class TasksProgram final : public Program {
 public:
  explicit TasksProgram(Tasks tasks) : tasks_(std::move(tasks)) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return run_tasks(tasks_, inputs, outputs, host);
  }

  [[nodiscard]] std::string describe() const override {
    std::string text;
    for (std::size_t index = 0; index < tasks_.tasks.size(); ++index) {
      if (index != 0) text += title(index) + ":\n";
      for (const auto& [op, operand] : tasks_.tasks[index].instructions) {
        if (op == Instruction::Op::Run) text += tasks_.pieces[operand].program->describe();
        if (op == Instruction::Op::Fork) text += "fork " + title(operand) + "\n";
        if (op == Instruction::Op::Wait) text += "wait for " + title(operand) + "\n";
      }
    }
    return text;
  }

  [[nodiscard]] std::vector<KernelText> kernels() const override {
    std::vector<KernelText> all;
    for (const Piece& piece : tasks_.pieces) {
      std::ranges::move(piece.program->kernels(), std::back_inserter(all));
    }
    return all;
  }

 private:
  [[nodiscard]] std::string title(std::size_t task) const {
    return "task " + std::to_string(task) + " (" + tasks_.tasks[task].name + ")";
  }

  Tasks tasks_;
};

// Nothing is fused across the edge of an event, so a profiled call has a program of its own.
class Alternatives final : public Program {
 public:
  Alternatives(std::unique_ptr<Program> plain, Tasks profiled)
      : plain_(std::move(plain)), profiled_(std::move(profiled)) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return host.profiled ? run_tasks(profiled_, inputs, outputs, host)
                         : plain_->run(inputs, outputs, host);
  }

  [[nodiscard]] std::string describe() const override { return plain_->describe(); }
  [[nodiscard]] std::vector<KernelText> kernels() const override { return plain_->kernels(); }

 private:
  std::unique_ptr<Program> plain_;
  Tasks profiled_;
};

}  // namespace

std::unique_ptr<Program> make_program(Tasks tasks) {
  return std::make_unique<TasksProgram>(std::move(tasks));
}

std::unique_ptr<Program> make_alternatives(std::unique_ptr<Program> plain, Tasks profiled) {
  return std::make_unique<Alternatives>(std::move(plain), std::move(profiled));
}

}  // namespace slipstream::runtime
