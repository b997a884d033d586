// Some operators that lead to one tensor, and that have one autograd node between them.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "ir/graph.h"
#include "runtime/program.h"
#include "runtime/registrations.h"

namespace slipstream::runtime {

// For a program that a backward pass runs. The engine has released the interpreter.
struct EngineHost final : Host {
  EngineHost() { released = true; }
  void release_interpreter() override {}
};

class Derivative : public torch::CustomClassHolder {
 public:
  // An operator saves what its own node would in eager. A saved view stands as its base.
  struct Saved {
    std::size_t node = 0;
    ir::ValueId value = 0;
  };

  struct Pass {
    static constexpr int kUnwanted = -2;
    static constexpr int kGiven = -1;

    // It takes the gradient of the result, and then some of the saved tensors.
    ir::Graph graph;
    std::unique_ptr<Program> program;  // if there is one, it has taken the graph's place
    Registrations kernels;             // of the operators that the program stands for
    std::vector<std::size_t> saved;
    std::vector<int> gradients;  // for each edge, an output of the program
    std::size_t outputs = 0;
  };

  // The operators, with one output. The first inputs are those that get a gradient.
  ir::Graph forward;
  std::size_t edges = 0;
  std::vector<Saved> saved;
  std::vector<bool> keeps_number;  // for each node. It can run only once, as if that were saved

  // Null if there is no plan for a gradient with those strides. Any thread may ask.
  [[nodiscard]] virtual std::shared_ptr<const Pass> pass_for(
      const std::vector<bool>& wanted, const ir::TensorType& gradient) const = 0;

  // Its operators are right for any gradient.
  [[nodiscard]] virtual Pass unplanned_pass(const std::vector<bool>& wanted) const = 0;

  // For each value of `forward`, whether a gradient passes through it to a wanted edge.
  [[nodiscard]] std::vector<bool> values_on_the_way(const std::vector<bool>& wanted) const;
};

// Gives the node to the result, which was computed beneath autograd, and gives that tensor back:
//
//   give_history(result, edges, saved, derivative) -> result
ops::Operator give_history_operator();

}  // namespace slipstream::runtime
