// What tests of kernels share: memory that faults just out of bounds, and the accuracy they owe.
#pragma once

#include <ATen/core/Tensor.h>

namespace slipstream::testing {

// A copy with the same strides, next to a page that faults: usually after its last element, and
// sometimes before its first. Floats that the strides skip are NaN.
at::Tensor fenced(const at::Tensor& tensor);

// Expects NaN and infinity exactly where `exact`, a float64 result, has them. Elsewhere the worst
// error must be at most twice that of `aten`, or a few ulps of the largest element. Where sums may
// cancel to nearly nothing, `usual_size` stands in for that element.
void expect_accurate(const at::Tensor& actual, const at::Tensor& aten, const at::Tensor& exact,
                     double usual_size = 0);

}  // namespace slipstream::testing
