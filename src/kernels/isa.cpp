#include "kernels/isa.h"

#include <ATen/Version.h>

#include <string>

namespace slipstream::kernels {

Isa best_isa() {
  static const Isa best = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return Isa::Avx512;
    return capability == "AVX2" ? Isa::Avx2 : Isa::Baseline;
  }();
  return best;
}

std::string_view name_of(Isa isa) {
  switch (isa) {
    case Isa::Avx512: return "avx512";
    case Isa::Avx2: return "avx2";
    case Isa::Baseline: break;
  }
  return "baseline";
}

}  // namespace slipstream::kernels
