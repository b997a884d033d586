// What an operator call does besides computing its results.
#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace slipstream::record {

using Arguments = c10::ArrayRef<const c10::IValue>;

bool is_custom(const c10::OperatorHandle& op);

// Whether one of ATen's operators reads or changes more of a tensor than its type and its data.
bool has_hidden_effects(const c10::OperatorHandle& op);

// Whether an argument is a device such as "cuda", which means whichever is current.
bool names_current_device(Arguments arguments);

bool draws_random_numbers(const c10::OperatorHandle& op, Arguments arguments);

// Whether it takes a number out of a tensor, or has results whose sizes depend on data.
bool reads_data(const c10::OperatorHandle& op);

// Whether it is written in terms of other operators, and autograd sees only those.
bool is_composite(const c10::OperatorHandle& op);

// Whether sizes and strides have no say in whether the operator gives back its argument.
bool ignores_layout(const c10::OperatorHandle& op, c10::function_ref<bool(std::size_t)> is_none);

// The positions of the arguments that the call writes to.
std::vector<std::size_t> written_arguments(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace slipstream::record
