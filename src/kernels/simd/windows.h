// Gathers the windows of neighbouring results of a convolution, with one lane for each result.
#pragma once

#include <cstdint>

#include "kernels/convolution.h"
#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

SLIPSTREAM_INLINE std::int64_t pixels_of(const ConvolutionShape& shape) {
  return shape.depth.output * shape.height.output * shape.width.output;
}

SLIPSTREAM_INLINE std::int64_t taps_of(const ConvolutionShape& shape) {
  return shape.depth.window * shape.height.window * shape.width.window;
}

// What it costs to gather one vector, in vector multiply-adds.
double gather_cost(const ConvolutionShape& shape);

// Where the vector for each channel, and each tap of the window, is stored.
struct WindowPanel {
  float* data;
  std::int64_t channel_step;
  std::int64_t tap_step;
};

// Walks through the pixels of the result, image after image.
class Windows {
 public:
  Windows(const ConvolutionShape& shape, const float* input, std::int64_t first_pixel);

  // Moves on to the next `count` pixels, at most kLanes. Other lanes gather anything.
  void advance(int count);

  // Stores the windows in `channels` channels of the input, from `first` on.
  void gather(std::int64_t first, std::int64_t channels, WindowPanel to) const;

  // Aims at the rows of those channels that about `count` more pixels will be the first to read.
  void aim_ahead(Prefetcher& ahead, std::int64_t count, std::int64_t first, std::int64_t channels,
                 std::int64_t steps) const;

 private:
  struct Row;

  void step_over(std::int64_t columns);
  [[nodiscard]] std::int64_t next_offset() const;
  [[nodiscard]] bool may_read(std::int64_t at, std::int64_t floats) const;
  [[nodiscard]] Vec read_lanes(std::int64_t at, IntVec inside) const;
  void gather_taps(const Row& row) const;
  void gather_channels(const Row& row) const;
  template <int Spacing, int Taps>
  void gather_evenly(const Row& row) const;
  void gather_lanes(const Row& row) const;

  const ConvolutionShape& shape_;
  const float* input_;
  std::int64_t span_;  // from the input's first element to the end of its last
  // The next pixel.
  std::int64_t image_;
  std::int64_t z_;
  std::int64_t y_;
  std::int64_t x_;
  // Where each lane's window starts, which may be in the padding: as positions, and as an offset.
  IntVec front_{};
  IntVec top_{};
  IntVec left_{};
  std::int64_t offsets_[kLanes] = {};
  std::int64_t lowest_ = 0;
  std::int64_t highest_ = 0;
  int spacing_ = 0;  // 1 or 2 if the offsets rise evenly by that, and otherwise 0
};

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
