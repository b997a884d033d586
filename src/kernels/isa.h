// The instruction sets that kernels are built for, and the choice among them.
#pragma once

#include <cstdint>
#include <string_view>

namespace slipstream::kernels {

// In rising order: a processor that runs one runs those before it.
enum class Isa : std::uint8_t { Baseline, Avx2, Avx512 };

// The widest set that PyTorch uses on this processor. It honours ATEN_CPU_CAPABILITY.
Isa best_isa();

std::string_view name_of(Isa isa);

}  // namespace slipstream::kernels
