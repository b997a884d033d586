// The Python arguments of a tensor call, as the tape needs them to find its numbers' places.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "ir/ids.h"
#include "ir/number.h"

namespace slipstream::record {

// A number in a register, or a constant.
struct Term {
  ir::Number now{};
  ir::NumberId id = ir::kNoNumber;

  [[nodiscard]] bool varies() const { return id != ir::kNoNumber; }
};

struct Given {
  enum class Kind : std::uint8_t { Other, None, Ellipsis, Tensor, Number, Tuple, List, Slice };

  Kind kind = Kind::Other;
  ir::TensorId tensor = -1;
  Term term;
  std::vector<Given> items;
  std::string keyword;  // empty for a positional argument

  [[nodiscard]] bool varies() const {
    return term.varies() || std::ranges::any_of(items, &Given::varies);
  }
  [[nodiscard]] bool is_sequence() const { return kind == Kind::Tuple || kind == Kind::List; }
};

}  // namespace slipstream::record
