// A view such as `x[t]`, in which a number in a register moves along one dimension. Where only
// kernels read it, it needs no tensor: its address is enough.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace slipstream::runtime {

struct Slide {
  ir::NumberId start = ir::kNoNumber;
  ir::NumberId end = ir::kNoNumber;  // of a slice
  std::int64_t size = 0;             // of the dimension
  std::int64_t length = 1;
  std::int64_t step_bytes = 0;

  // From the start of the tensor. Nothing if the operator would raise, or give other sizes.
  [[nodiscard]] std::optional<std::int64_t> bytes(const ir::Number* numbers) const;
};

// For each of a plan's boxed calls. Empty if none of them is one.
std::vector<std::optional<Slide>> find_slides(const ir::Graph& calls);

}  // namespace slipstream::runtime
