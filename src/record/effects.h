// What an operator call does besides computing its results.
#pragma once

#include <ATen/core/function_schema.h>

#include <cstddef>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace slipstream::record {

using Arguments = c10::ArrayRef<const c10::IValue>;

bool is_custom(const c10::OperatorHandle& op);

bool draws_random_numbers(const c10::OperatorHandle& op, Arguments arguments);

// The positions of the arguments that the call writes to.
std::vector<std::size_t> written_arguments(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace slipstream::record
