// Drawing one category for each row of probabilities, as a policy or a language model does.
#pragma once

#include <ATen/core/stack.h>

namespace slipstream::runtime {

// Does the work of `multinomial` on these arguments, with its result and its use of the generator.
// False, with nothing done, for any but one sample from valid rows of adjacent floats.
bool draw_categories(torch::jit::Stack& stack);

}  // namespace slipstream::runtime
