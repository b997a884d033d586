// Numbers as operators take and give them, and what Compute nodes do.
#pragma once

#include <optional>

#include "ir/graph.h"
#include "ir/number.h"

namespace slipstream::ir {

c10::IValue to_ivalue(Number number);
// Nothing unless it is an int, a float or a bool.
std::optional<Number> to_number(const c10::IValue& value);

// The tensor that stands for a Python number among an operator's operands.
at::Tensor wrap(Number number, c10::ScalarType dtype);
// The Python number that such a tensor stands for.
c10::Scalar number_in(const at::Tensor& wrapped);

// For any Compute but Wrap. Nothing if the trace must be left.
std::optional<Number> compute(Compute op, const c10::IValue& a, const c10::IValue& b);

// The same for a measure of one tensor, other than `Same`, that has just this type.
Number measure(Compute op, const TensorType& type, const c10::IValue& which);

// Whether any of its types is dynamic.
bool is_dynamic(const Graph& graph);

}  // namespace slipstream::ir
