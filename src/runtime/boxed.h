// Running nodes through the dispatcher, on a file of registers indexed by value.
#pragma once

#include <ATen/core/stack.h>

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "runtime/program.h"
#include "runtime/specialisation.h"

namespace slipstream::runtime {

using Registers = std::span<c10::IValue>;

// Returns false if a check or a computation fails, or a result has another type than the
// recorded one; results are stored either way. `stack` is scratch space, and is left empty.
bool run_boxed(const ir::Graph& graph, const ir::Node& node, Registers registers,
               torch::jit::Stack& stack, Host& host);

class BoxedProgram final : public Program {
 public:
  BoxedProgram(ir::Graph graph, bool run_to_end);

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return observe(inputs, outputs, host, nullptr);
  }
  // The same, and notes what each value was in `observations`, if there is one.
  bool observe(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host,
               Observations* observations) const;

  [[nodiscard]] std::string describe() const override { return ir::to_string(graph_); }
  [[nodiscard]] std::vector<KernelText> kernels() const override;
  [[nodiscard]] const ir::Graph& graph() const { return graph_; }

 private:
  ir::Graph graph_;
  std::vector<std::vector<ir::ValueId>> last_uses_;  // per node, the tensors to free after it
  bool run_to_end_;
  bool is_long_ = false;
};

}  // namespace slipstream::runtime
