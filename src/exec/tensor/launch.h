// Runs the steps of a plan that are kernels. `bases` is the run's table of base pointers.
#pragma once

#include <cstddef>

#include "passes/plan.h"

namespace slipstream::exec {

void launch(kernels::Isa isa, const passes::BandStep& step, std::byte* const* bases,
            std::int64_t first_row, std::int64_t end_row);
void launch(kernels::Isa isa, const passes::AttentionStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const passes::ProductStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const passes::ConvolutionStep& step, std::byte* const* bases);

// Returns false if the number does not fit.
bool exchange(const passes::NumberStep& step, std::byte* const* bases, ir::Number* numbers);

// Returns false if the routine fails.
bool attempt(kernels::Isa isa, const passes::RoutineStep& step, std::byte* const* bases);

}  // namespace slipstream::exec
