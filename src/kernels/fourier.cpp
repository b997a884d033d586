// Prepares a Fourier transform, and shares its lines among threads.
#include "kernels/fourier.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numbers>

#include "kernels/parallel.h"
#include "kernels/routine.h"

namespace slipstream::kernels {

bool is_smooth(std::int64_t points) {
  for (const int factor : {2, 3, 5}) {
    while (points > 1 && points % factor == 0) points /= factor;
  }
  return points == 1;
}

Fourier::Fourier(const FourierShape& shape) : shape(shape) {
  const std::int64_t points = shape.points.size;
  std::vector<double> table;
  for (std::int64_t i = 0; i < points; ++i) {
    // From the nearest quarter turn, so that those are exact.
    const std::int64_t quarter = (8 * i + points) / (2 * points);
    const double angle = std::numbers::pi / 2 * static_cast<double>(4 * i - quarter * points) /
                         static_cast<double>(points);
    const double cosines[] = {std::cos(angle), -std::sin(angle), -std::cos(angle), std::sin(angle)};
    table.insert(table.end(), {cosines[quarter % 4], cosines[(quarter + 1) % 4]});
  }
  turns = std::make_shared<const std::vector<double>>(std::move(table));
}

bool run(Isa isa, const Fourier& transform, std::byte* const* operands) {
  constexpr std::int64_t kPointsForAThread = 1 << 14;
  constexpr std::int64_t kLinesTogether = 16;  // whole vectors, in any instruction set
  const FourierShape& shape = transform.shape;
  const std::int64_t item = info(shape.format).size;
  const std::int64_t groups = (shape.lines.size + kLinesTogether - 1) / kLinesTogether;
  std::atomic<bool> is_finite = true;
  parallel_for(shape.outer.size * groups,
               1 + kPointsForAThread / (kLinesTogether * shape.points.size),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t group = begin; group < end; ++group) {
                   const std::int64_t outer = group / groups;
                   const std::int64_t line = group % groups * kLinesTogether;
                   if (!SLIPSTREAM_FOR_ISA(isa, transform_lines)(
                           shape, transform.turns->data(),
                           operands[0] + outer * shape.outer.from_stride * item,
                           operands[1] + outer * shape.outer.to_stride * item, line,
                           std::min(line + kLinesTogether, shape.lines.size)))
                     return is_finite.store(false, std::memory_order_relaxed);
                 }
               });
  return is_finite.load(std::memory_order_relaxed);
}

}  // namespace slipstream::kernels
