#include "kernels/resample.h"

#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

using std::int64_t;

void resample(const Sample* samples, int64_t count, bool blends, const float* from, int64_t inner,
              float* to) {
  const Sample* end = samples + count;
  if (inner == 1 && !blends) {
    for (; samples != end; ++samples) *to++ = from[samples->first];
  } else if (inner == 1) {
    for (; samples != end; ++samples) {
      const float share = samples->share;
      *to++ = from[samples->first] * (1 - share) + from[samples->second] * share;
    }
  }
  for (; samples != end; ++samples, to += inner) {
    const float* first = from + samples->first * inner;
    const float* second = from + samples->second * inner;
    const float share = samples->share;
    for (int64_t i = 0; i < inner; i += kLanes) {
      const int lanes = static_cast<int>(min<int64_t>(inner - i, kLanes));
      Vec value = load_up_to(first + i, lanes);
      if (blends) value = value * (1 - share) + load_up_to(second + i, lanes) * share;
      store_up_to(to + i, value, lanes);
    }
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
