// Finds operators by how they relate to others.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/operator.h"

namespace slipstream::ops {

// Whether ATen has an operator of that name, such as "add".
bool exists(std::string_view name);

// An operator that does another's work, and where each of its arguments is among that one's.
struct Substitute {
  Operator op;
  std::vector<std::optional<std::size_t>> positions;  // none for its default
};

// What a `_foreach_` operator calls for each tensor.
std::optional<Substitute> for_one_tensor(const Operator& op);

// The overload that also takes a generator.
std::optional<Substitute> with_generator(const Operator& op);

// The overload that lacks only the last argument, `out`.
std::optional<Operator> without_out(const Operator& op);

// Such as `squeeze.dims` for `squeeze_.dims`.
std::optional<Operator> out_of_place(const Operator& op);

// For other sizes, a composite operator may call these in place of those that it was seen to call.
std::span<const Operator> chosen_by_size();

}  // namespace slipstream::ops
