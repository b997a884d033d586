#include "kernels/simd/finish.h"

#include "kernels/simd/quads.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

using std::int64_t;

void write_pixels(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                  const Sums& sums, int64_t image, int64_t pixel, int64_t count) {
  const int64_t channels = shape.groups * shape.outputs;
  const int64_t pixels = pixels_of(shape);
  if (shape.channels_last) {
    for (int64_t c = 0; c < sums.channels; c += kLanes) {
      const int lanes = static_cast<int>(min<int64_t>(sums.channels - c, kLanes));
      const Finish finish(shape, operands, sums.first_channel + c, lanes);
      const LaneRows rows(sums.data + c * sums.row, sums.row, lanes);
      int64_t index = (image * pixels + pixel) * channels + sums.first_channel + c;
      for (int64_t at = 0; at < count; at += 4) {
        Vec four[4];
        rows.read_four(at, four);
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i, index += channels) {
          if (at + i < count) finish.write(index, four[i], lanes);
        }
      }
    }
    return;
  }
  for (int64_t c = 0; c < sums.channels; ++c) {
    const Finish finish(shape, operands, sums.first_channel + c);
    const float* from = sums.data + c * sums.row;
    const int64_t index = (image * channels + sums.first_channel + c) * pixels + pixel;
    if (count < kLanes) {
      finish.write(index, load(from), static_cast<int>(count));
      continue;
    }
    // The last vector overlaps the one before it.
    for (int64_t at = 0; at + kLanes < count; at += kLanes) {
      finish.write(index + at, load(from + at));
    }
    finish.write(index + count - kLanes, load(from + count - kLanes));
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
