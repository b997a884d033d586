// Drawing a random mask, as dropout does.
#pragma once

#include <ATen/core/stack.h>

namespace slipstream::runtime {

// Does the work of `bernoulli.p` or `bernoulli_.float` on these arguments, with its result and its
// use of the generator. False, with nothing done, for any but a plain tensor of floats or truths.
bool draw_mask(torch::jit::Stack& stack, bool in_place);

}  // namespace slipstream::runtime
