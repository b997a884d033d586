// For convolutions whose vectors run along the channels. The result is cut into boxes of pixels,
// and a box reads a patch: a part of the input, with its channels last. A tap that falls in the
// padding is either left out or finds the padding in the patch.
#pragma once

#include <cstdint>

#include "kernels/convolution.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {

// Images, depth, height and width.
inline constexpr int kBoxAxes = 4;

// The pixels of a box follow each other in the result.
struct Box {
  std::int64_t first[kBoxAxes];
  std::int64_t count[kBoxAxes];
  std::int64_t first_pixel;  // over all images
  std::int64_t pixels;
};

class Boxes {
 public:
  // Each has about `pixels` pixels at most, and none is larger than the first.
  Boxes(const ConvolutionShape& shape, std::int64_t pixels);

  [[nodiscard]] SLIPSTREAM_INLINE std::int64_t count() const { return count_; }
  [[nodiscard]] Box operator[](std::int64_t index) const;

 private:
  std::int64_t totals_[kBoxAxes];
  std::int64_t sizes_[kBoxAxes];
  std::int64_t count_ = 1;
};

// The channels that a patch holds. Each channel of the input comes `repeats` times in a row.
struct PatchChannels {
  std::int64_t first;
  std::int64_t count;
  std::int64_t pitch;  // how many floats may be read at each pixel
  std::int64_t repeats = 1;
};

// Pixels of a box that meet the same taps. Those at an edge meet fewer if the padding is left out,
// and in a transposed convolution only pixels that are whole steps apart meet the same.
struct Team {
  std::int64_t first[kBoxAxes];
  std::int64_t end[kBoxAxes];
};

// Where to leave out the padding, at the price of small teams along the edges.
enum class Trim : std::uint8_t { Always, WhereItPays };

// Something that a patch holds, and its index: among the pixels of the box, or the window's taps.
struct Spot {
  std::int64_t offset;
  std::int64_t index;
};

class Patch {
 public:
  Patch(const ConvolutionShape& shape, const Box& box, PatchChannels channels, Trim trim);

  // How much room `read` needs.
  [[nodiscard]] std::int64_t floats() const;
  // Whether `read` copies. Where the input itself will do, it does not.
  [[nodiscard]] SLIPSTREAM_INLINE bool is_copied() const { return is_copied_; }
  [[nodiscard]] const float* read(const float* input, float* room) const;

  // The taps of all pixels, and of the idle rows in their tiles.
  [[nodiscard]] SLIPSTREAM_INLINE double work() const { return work_; }
  // The most teams that meet one tap, in this box or a smaller one, under Trim::WhereItPays.
  [[nodiscard]] std::int64_t most_teams() const;
  [[nodiscard]] Team first_team() const;
  // Moves on to the next team, if there is one.
  bool advance(Team& team) const;
  // These return the end of the list. A tap of a pixel lies at the sum of their offsets.
  Spot* list_pixels(const Team& team, Spot* to) const;
  Spot* list_taps(const Team& team, Spot* to) const;

 private:
  // Along one axis a patch has `pieces` evenly spaced pieces. It has one for each tap if a single
  // piece would hold more, as with a large dilation.
  struct Axis {
    WindowAxis window;
    std::int64_t start;  // in the input
    std::int64_t pieces;
    std::int64_t length;
    std::int64_t spacing;     // within a piece, in the input
    std::int64_t apart;       // the pixels of a team
    std::int64_t pixel_step;  // these two are in floats
    std::int64_t tap_step;
    bool is_trimmed = true;
  };

  void choose_trims();
  template <int Index>
  float* copy(const float* from, float* to) const;
  float* copy_pixels(const float* from, std::int64_t step, std::int64_t count, float* to) const;
  float* pad(std::int64_t pixels, float* to) const;
  [[nodiscard]] std::int64_t team_end(int index, std::int64_t first) const;
  [[nodiscard]] bool find_tap(int index, std::int64_t pixel, std::int64_t tap,
                              std::int64_t& offset) const;

  const ConvolutionShape& shape_;
  Box box_;
  PatchChannels channels_;
  Axis axes_[kBoxAxes];
  bool is_copied_;
  double work_ = 0;  // zero under Trim::Always
};

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
