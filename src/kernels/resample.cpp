#include "kernels/resample.h"

#include "kernels/parallel.h"
#include "kernels/per_isa.h"
#include "kernels/routine.h"

namespace slipstream::kernels {

// Writes the rows of the result from `begin` to `end`, counted over all planes.
SLIPSTREAM_DECLARE_PER_ISA(void resample(const ResampleWork& work, std::int64_t begin,
                                         std::int64_t end));

namespace {

constexpr std::int64_t kElementsForAThread = 1 << 15;

SampleTable table_of(const Samples& samples) {
  const bool blends = !samples.second.empty();
  return {samples.length, std::ssize(samples.first), samples.first.data(),
          blends ? samples.second.data() : nullptr, samples.share.data()};
}

}  // namespace

bool run(Isa isa, const Resample& shape, std::byte* const* operands) {
  const ResampleWork work{table_of(shape.rows), table_of(shape.columns), shape.inner,
                          reinterpret_cast<const float*>(operands[0]),
                          reinterpret_cast<float*>(operands[1])};
  parallel_for(shape.planes * work.rows.count,
               1 + kElementsForAThread / (work.columns.count * shape.inner),
               [&](std::int64_t begin, std::int64_t end) {
                 SLIPSTREAM_FOR_ISA(isa, resample)(work, begin, end);
               });
  return true;
}

}  // namespace slipstream::kernels
