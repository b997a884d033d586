// Runs the steps of a plan that are kernels. `bases` is the run's table of base pointers.
#pragma once

#include <cstddef>

#include "runtime/plan.h"

namespace slipstream::runtime {

// Returns false if a lookup fails.
bool launch(kernels::Isa isa, const BandStep& step, std::byte* const* bases, std::int64_t first_row,
            std::int64_t end_row);

void launch(kernels::Isa isa, const AttentionStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const ProductStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const ConvolutionStep& step, std::byte* const* bases);

// Returns false if the number does not fit.
bool exchange(const NumberStep& step, std::byte* const* bases, ir::Number* numbers);

// Returns false if the routine fails.
bool attempt(kernels::Isa isa, const RoutineStep& step, std::byte* const* bases);

}  // namespace slipstream::runtime
