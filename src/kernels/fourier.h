// Discrete Fourier transforms of many lines. Strides count real numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/format.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

struct FourierShape {
  // A real line goes with the first `points / 2 + 1` of its complex transform.
  enum class Kind : std::uint8_t { Complex, FromReal, ToReal };

  struct Dimension {
    std::int64_t size = 1;
    std::int64_t from_stride = 0;
    std::int64_t to_stride = 0;
  };

  Kind kind = Kind::Complex;
  Format format = Format::Float;  // of a real number
  bool is_inverse = false;
  double scale = 1;
  Dimension points;  // an even number, if a side is real
  Dimension lines;   // each has a lane of the vectors
  Dimension outer;
};

// Whether there is a kernel for lines of this length.
bool is_smooth(std::int64_t points);

// Lines, and their transforms. Fails if a result is not finite, since which of them are infinite
// and which NaN depends on the method.
struct Fourier {
  explicit Fourier(const FourierShape& shape);

  FourierShape shape;
  // The cosine and sine of each multiple of -2 pi / points.
  std::shared_ptr<const std::vector<double>> turns;
};

// Transforms the lines from `begin` to `end` of one outer position, on this thread.
SLIPSTREAM_DECLARE_PER_ISA(bool transform_lines(const FourierShape& shape, const double* turns,
                                                const std::byte* from, std::byte* to,
                                                std::int64_t begin, std::int64_t end));

}  // namespace slipstream::kernels
