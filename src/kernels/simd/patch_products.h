// The products of a patch and a strip of packed weights.
#pragma once

#include <cstdint>

#include "kernels/convolution.h"
#include "kernels/simd/finish.h"
#include "kernels/simd/patches.h"
#include "kernels/simd/tile.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// Very few outputs would leave most lanes idle, so each is a dot product along the inputs.
SLIPSTREAM_INLINE bool takes_dots(const ConvolutionShape& shape) {
  return shape.outputs <= 4 && shape.inputs >= 2 * kLanes;
}

// A strip of output channels in a box of pixels. A term is a tap and an input, in that order.
struct PatchProduct {
  const ConvolutionShape& shape;
  const float* patch;
  const float* weights;  // [term][channel], or the other way round for dot products
  float* sums;           // [pixel][channel]. Both round their channels up to whole vectors.
  std::int64_t first_pixel;
  std::int64_t first_channel;
  std::int64_t channels;
  Prefetcher& ahead;               // advances once for each tile
  Finish finishes[kPanelVectors];  // for a result with its channels last
};

// Terms that are adjacent both in the patch and in the weights.
struct Run {
  std::int64_t offset;
  std::int64_t term;
  std::int64_t length;
};

// A team of pixels, and as many of its terms as are summed in one go.
struct Pass {
  const Spot* pixels;
  std::int64_t count;
  const Run* runs;
  const Run* end;
  bool is_first;
  bool is_last;
};

// What each strip does in one box.
class Passes {
 public:
  // For boxes with up to so many pixels, and so many teams that meet one tap.
  Passes(const ConvolutionShape& shape, std::int64_t pixels, std::int64_t teams);

  // How much room `list` needs.
  [[nodiscard]] std::int64_t floats() const;
  void list(const Patch& patch, float* room);

  // Leaves the sums in `sums`, unless the result has its channels last: that it writes itself.
  void multiply(const PatchProduct& product) const;

 private:
  Run* list_runs(const Spot* tap, const Spot* last, Run* to);

  std::int64_t inputs_;
  std::int64_t longest_;  // sum
  std::int64_t piece_;    // of the inputs
  std::int64_t most_pixels_;
  std::int64_t most_taps_;
  std::int64_t most_runs_;
  Pass* begin_ = nullptr;
  Pass* end_ = nullptr;
};

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
