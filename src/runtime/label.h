// What a profile says of a kernel: the operators that it stands for, and what they read.
#pragma once

#include <c10/util/DimVector.h>

#include <cstddef>
#include <string>
#include <vector>

#include "ir/ids.h"
#include "ops/operator.h"

namespace slipstream::runtime {

struct Label {
  struct Operand {
    c10::ScalarType dtype;
    c10::DimVector sizes;
    c10::DimVector strides;
  };

  std::size_t step = 0;
  std::vector<ops::Operator> operators;  // in program order
  std::vector<ir::SiteId> sites;         // of each
  std::vector<Operand> inputs;           // the tensors that none of them makes

  // The names of the operators, each once.
  [[nodiscard]] std::string text() const;
};

}  // namespace slipstream::runtime
