// Runs the steps of a plan that are kernels. `bases` is the run's table of base pointers.
#pragma once

#include <cstddef>

#include "passes/plan.h"

namespace slipstream::exec {

void launch(kernels::Isa isa, const passes::BandStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const passes::AttentionStep& step, std::byte* const* bases);
void launch(kernels::Isa isa, const passes::ProductStep& step, std::byte* const* bases);

// Returns false if an index is out of range.
bool look_up(const passes::LookupStep& step, std::byte* const* bases);

}  // namespace slipstream::exec
