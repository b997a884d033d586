// Picks or interpolates rows of floats, at positions that are known ahead.
#pragma once

#include <cstdint>

#include "kernels/per_isa.h"

namespace slipstream::kernels {

struct Sample {
  std::int32_t first = 0;
  std::int32_t second = 0;
  float share = 0;  // of the second row
};

// Writes a row of `inner` floats for each sample. Without `blends` it is a copy of the first row.
SLIPSTREAM_DECLARE_PER_ISA(void resample(const Sample* samples, std::int64_t count, bool blends,
                                         const float* from, std::int64_t inner, float* to));

}  // namespace slipstream::kernels
