// Upsampling and padding. All but padding with a constant resample some dimensions at a time.
#include <algorithm>
#include <cmath>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

struct Sample {
  std::int32_t first = 0;
  std::int32_t second = 0;
  float share = 0;  // of the second
};

// So that a float holds any position exactly, and a plan's tables stay small.
constexpr std::int64_t kLongestLine = std::int64_t{1} << 18;
// A dimension that is resampled alone counts as rows if each position has so many floats.
constexpr std::int64_t kShortestRow = 64;
constexpr std::int64_t kLargestTurnedImage = std::int64_t{1} << 11;

// Two neighbouring dimensions as one, if neither blends.
kernels::Samples nested(const kernels::Samples& outer, const kernels::Samples& inner) {
  kernels::Samples both{.length = outer.length * inner.length};
  for (const std::int32_t line : outer.first) {
    for (const std::int32_t at : inner.first) {
      both.first.push_back(static_cast<std::int32_t>(line * inner.length + at));
    }
  }
  return both;
}

// Resamples the last `count` dimensions of the input, the last one first. `sample_at(dim,
// position)` says where each position of the result comes from.
template <class SampleAt>
void finish_resampled(Builder& b, std::int64_t count, bool blends, SampleAt sample_at) {
  const Array& out = b.result();
  const Order order = out.order();
  if (!b.require(out.dtype == at::kFloat)) return;
  Array x = b.input(0);
  if (!b.require(x.rank() == out.rank())) return;
  // A copy that goes across memory costs more than ATen's interpolation, unless that blends much.
  const auto is_long = [&](std::int64_t dim) { return x.sizes[dim] > 1; };
  b.require(x.elements() <= kLargestTurnedImage || b.has("pad") ||
            (blends && out.elements() >= x.elements()) ||
            x.strides[*std::ranges::find_if(order, is_long)] == x.item_size());
  // Planes are resampled before they are blended, even those that no sample reads.
  b.require(!blends || count < 3 || x.sizes[2] <= 2 * out.sizes[2] + 1 ||
            x.elements() <= kLargestTurnedImage);
  x = b.arranged(x, order, at::kFloat);
  const auto samples_of = [&](std::int64_t dim) {
    kernels::Samples samples{.length = x.sizes[dim]};
    b.require(std::max(x.sizes[dim], out.sizes[dim]) <= kLongestLine);
    for (std::int64_t at = 0; at < out.sizes[dim] && b.accepted(); ++at) {
      const Sample sample = sample_at(dim, at);
      samples.first.push_back(sample.first);
      if (!blends) continue;
      samples.second.push_back(sample.second);
      samples.share.push_back(sample.share);
    }
    return samples;
  };
  const std::int64_t first = out.rank() - count;
  for (std::int64_t dim = out.rank() - 1; dim >= first && b.accepted(); --dim) {
    kernels::Resample resample{.rows = {.first = {0}}, .columns = {.first = {0}}};
    auto place = order.begin();
    for (; *place != dim; ++place) resample.inner *= x.sizes[*place];
    c10::DimVector sizes = x.sizes;
    sizes[dim] = out.sizes[dim];
    // Whether the dimension before `dim` is resampled too, and is that far beyond `place`.
    const auto has_neighbour = [&](std::int64_t distance) {
      return dim > first && order.end() - place > distance && place[distance] == dim - 1;
    };
    if (has_neighbour(1)) {
      resample.columns = samples_of(dim--);
      resample.rows = samples_of(dim);
      sizes[dim] = out.sizes[dim];
      if (!blends && has_neighbour(2) &&
          std::max(x.sizes[dim] * x.sizes[dim - 1], out.sizes[dim] * out.sizes[dim - 1]) <=
              kLongestLine) {
        resample.rows = nested(samples_of(--dim), resample.rows);
        sizes[dim] = out.sizes[dim];
      }
    } else {
      (resample.inner < kShortestRow ? resample.columns : resample.rows) = samples_of(dim);
    }
    resample.planes =
        x.elements() /
        std::max<std::int64_t>(resample.rows.length * resample.columns.length * resample.inner, 1);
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

// ATen's kernels for the plainest x86 processors round twice.
float centred(float step, float place) {
#ifndef __FP_FAST_FMAF
  if (kernels::best_isa() == kernels::Isa::Baseline) return (step * (place + 0.5F)) - 0.5F;
#endif
  return std::fma(step, place + 0.5F, -0.5F);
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
    const float position = aligned ? step * place : std::max(centred(step, place), 0.0F);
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
