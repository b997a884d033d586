// Upsampling and padding. All but padding with a constant resample one dimension after another.
#include <algorithm>
#include <cmath>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Sample;

// So that a float holds any position exactly, and a plan's tables stay small.
constexpr std::int64_t kLongestLine = std::int64_t{1} << 18;

// Resamples the last `count` dimensions of the input, the last one first. `sample_at(dim,
// position)` says where each position of the result comes from.
template <class SampleAt>
void finish_resampled(Builder& b, std::int64_t count, bool blends, SampleAt sample_at) {
  const Array& out = b.result();
  const Order order = out.order();
  if (!b.require(out.dtype == at::kFloat)) return;
  Array x = b.arranged(b.input(0), order, at::kFloat);
  for (std::int64_t dim = out.rank() - 1; dim >= out.rank() - count; --dim) {
    if (!b.require(std::max(x.sizes[dim], out.sizes[dim]) <= kLongestLine)) return;
    kernels::Resample resample{.blends = blends};
    for (const std::int64_t other : order) {
      if (other == dim) break;
      resample.lines.inner *= x.sizes[other];
    }
    resample.lines.length = x.sizes[dim];
    resample.lines.outer = x.elements() / (resample.lines.inner * x.sizes[dim]);
    for (std::int64_t at = 0; at < out.sizes[dim]; ++at) {
      resample.samples.push_back(sample_at(dim, at));
    }
    c10::DimVector sizes = x.sizes;
    sizes[dim] = out.sizes[dim];
    const Array next = b.temporary(sizes, order, at::kFloat);
    b.add(kernels::Routine(std::move(resample)), next.elements(),
          {x.access(order), next.access(order)});
    x = next;
  }
  b.finish(x);
}

// How far apart the samples of a dimension lie in the input, in ATen's own precision.
float spacing(Builder& b, std::int64_t from, std::int64_t dim) {
  const c10::IValue& factors = b.constant("scale_factors");
  return factors.isNone() ? static_cast<float>(from) / static_cast<float>(b.result().sizes[dim])
                          : static_cast<float>(1 / factors.toListRef()[dim - 2].toDouble());
}

// The overloads that take one factor for each dimension are left alone.
bool has_usual_arguments(Builder& b) { return b.require(b.has("input")); }

void nearest(Builder& b) {
  if (!has_usual_arguments(b)) return;
  const c10::DimVector from = b.input("input").sizes;
  finish_resampled(b, b.result().rank() - 2, false, [&](std::int64_t dim, std::int64_t at) {
    const float position = static_cast<float>(at) * spacing(b, from[dim], dim);
    const auto index = std::min(static_cast<std::int64_t>(position), from[dim] - 1);
    // At these sizes, some of ATen's kernels ignore the factor.
    const std::int64_t to = b.result().sizes[dim];
    if (to == from[dim] || to == 2 * from[dim]) b.require(index == at / (to / from[dim]));
    return Sample{static_cast<std::int32_t>(index), static_cast<std::int32_t>(index)};
  });
}

void blend_linearly(Builder& b) {
  if (!has_usual_arguments(b)) return;
  const c10::DimVector from = b.input("input").sizes;
  const bool aligned = b.number("align_corners", 0) != 0;
  finish_resampled(b, b.result().rank() - 2, true, [&](std::int64_t dim, std::int64_t at) {
    const auto last = static_cast<std::int32_t>(from[dim] - 1);
    const std::int64_t to = b.result().sizes[dim];
    const auto place = static_cast<float>(at);
    const float step =
        aligned ? static_cast<float>(last) / static_cast<float>(std::max<std::int64_t>(to - 1, 1))
                : spacing(b, from[dim], dim);
    if (to == from[dim]) {
      b.require(aligned || step == 1);
      return Sample{static_cast<std::int32_t>(at), static_cast<std::int32_t>(at)};
    }
    const float position =
        aligned ? step * place : std::max(std::fma(step, place + 0.5F, -0.5F), 0.0F);
    const std::int32_t first = std::min(static_cast<std::int32_t>(position), last);
    return Sample{first, std::min(first + 1, last),
                  std::min(position - static_cast<float>(first), 1.0F)};
  });
}

enum class Border : std::uint8_t { Reflect, Replicate, Circular };

void finish_bordered(Builder& b, const c10::DimVector& widths, Border border) {
  const c10::DimVector from = b.input("self").sizes;
  finish_resampled(b, std::ssize(widths) / 2, false, [&](std::int64_t dim, std::int64_t at) {
    const std::int64_t last = from[dim] - 1;
    at -= widths[2 * (std::ssize(from) - 1 - dim)];
    const std::int64_t index = border == Border::Replicate ? std::clamp<std::int64_t>(at, 0, last)
                               : border == Border::Reflect ? last - std::abs(last - std::abs(at))
                                                           : (at + from[dim]) % from[dim];
    return Sample{static_cast<std::int32_t>(index), static_cast<std::int32_t>(index)};
  });
}

void pad(Builder& b) {
  const c10::DimVector widths = b.constant("pad").toDimVector();
  if (!b.require(std::ranges::all_of(widths, [](std::int64_t width) { return width >= 0; })))
    return;
  const std::string_view mode = b.has("mode") ? b.constant("mode").toStringView() : "constant";
  if (mode != "constant" && b.result().dtype != at::kFloat)
    return copy_with_border(b, b.input("self"), b.result(), widths, mode);
  if (mode == "reflect") return finish_bordered(b, widths, Border::Reflect);
  if (mode == "replicate") return finish_bordered(b, widths, Border::Replicate);
  if (mode == "circular") return finish_bordered(b, widths, Border::Circular);
  b.finish_padded(b.input("self"), widths, b.number("value", 0));
}

constexpr Rule kResampleRules[] = {
    {"pad", pad},
    {"constant_pad_nd", pad},
    {"upsample_nearest1d", nearest},
    {"upsample_nearest2d", nearest},
    {"upsample_nearest3d", nearest},
    {"upsample_linear1d", blend_linearly},
    {"upsample_bilinear2d", blend_linearly},
    {"upsample_trilinear3d", blend_linearly},
};

}  // namespace

std::span<const Rule> resample_rules() { return kResampleRules; }

}  // namespace slipstream::compile
