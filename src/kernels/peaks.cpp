// Finds where in its window each maximum of a pool lies.
#include <algorithm>
#include <cmath>

#include "kernels/parallel.h"
#include "kernels/routine.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

constexpr int64_t kTapsForAThread = 1 << 16;

// The positions of a window's first and last taps that lie in the input.
struct Taps {
  int64_t first;
  int64_t last;
};

Taps taps_of(const WindowAxis& axis, int64_t output) {
  const int64_t start = output * axis.step - axis.padding;
  return {std::max<int64_t>(start, 0), std::min(start + axis.window, axis.input) - 1};
}

int64_t find(const Peaks& shape, const float* plane, Taps rows, Taps columns, float peak) {
  const bool is_nan = std::isnan(peak);
  int64_t found = 0;
  for (int64_t y = rows.last; y >= rows.first; --y) {
    for (int64_t x = columns.last; x >= columns.first; --x) {
      const int64_t at = y * shape.width.input + x;
      if (is_nan && std::isnan(plane[at])) return at;
      // No processor could predict a branch here.
      found ^= (found ^ at) & -static_cast<int64_t>(plane[at] >= peak);
    }
  }
  return found;
}

// The usual pool, of two by two with nothing left over. It is right unless a peak is NaN.
bool find_in_quarters(const Peaks& shape, const float* plane, const float* peak, int64_t* out) {
  const int64_t width = shape.width.input;
  int nans = 0;
  for (int64_t top = 0; top < shape.height.input * width; top += 2 * width) {
    for (int64_t at = top; at < top + width; at += 2, ++peak) {
      const int64_t past_first = plane[at] < *peak ? 1 : 0;
      const int64_t past_row = past_first & (plane[at + 1] < *peak ? 1 : 0);
      const int64_t past_third = past_row & (plane[at + width] < *peak ? 1 : 0);
      *out++ = at + past_first + (past_row * (width - 1)) + past_third;
      nans |= std::isnan(*peak) ? 1 : 0;
    }
  }
  return nans == 0;
}

bool halves(const WindowAxis& axis) {
  return axis.window == 2 && axis.step == 2 && axis.padding == 0 && axis.input == 2 * axis.output;
}

}  // namespace

bool run(Isa /*isa*/, const Peaks& shape, std::byte* const* operands) {
  const int64_t results = shape.height.output * shape.width.output;
  const int64_t grain = 1 + kTapsForAThread / (results * shape.height.window * shape.width.window);
  parallel_for(shape.planes, grain, [&](int64_t begin, int64_t end) {
    const Peaks own = shape;  // which the compiler then need not read again after each store
    const int64_t area = own.height.input * own.width.input;
    const float* plane = reinterpret_cast<const float*>(operands[0]) + begin * area;
    const float* peak = reinterpret_cast<const float*>(operands[1]) + begin * results;
    int64_t* out = reinterpret_cast<int64_t*>(operands[2]) + begin * results;
    for (; begin < end; ++begin, plane += area) {
      if (halves(own.height) && halves(own.width) && find_in_quarters(own, plane, peak, out)) {
        peak += results;
        out += results;
        continue;
      }
      for (int64_t y = 0; y < own.height.output; ++y) {
        const Taps rows = taps_of(own.height, y);
        for (int64_t x = 0; x < own.width.output; ++x) {
          *out++ = find(own, plane, rows, taps_of(own.width, x), *peak++);
        }
      }
    }
  });
  return true;
}

}  // namespace slipstream::kernels
