// What a profile says of a kernel: the operators that it stands for, and what they read.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "passes/tasks.h"

namespace slipstream::passes {

struct Label {
  struct Operand {
    c10::ScalarType dtype;
    c10::DimVector sizes;
    c10::DimVector strides;
  };

  std::size_t step = 0;
  std::vector<c10::OperatorHandle> operators;  // in program order
  std::vector<ir::SiteId> sites;               // of each
  std::vector<Operand> inputs;                 // the tensors that none of them makes

  // As in `aten::add, aten::tanh`, with each name once.
  [[nodiscard]] std::string text() const;
};

// For tasks that run as one step.
Label label_of(const ir::Graph& graph, std::span<const Task> tasks, std::size_t step);

}  // namespace slipstream::passes
