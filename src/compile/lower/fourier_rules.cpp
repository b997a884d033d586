// Fourier transforms, one dimension after another.
#include <algorithm>
#include <cmath>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::FourierShape;
using Kind = FourierShape::Kind;

// ATen's kernels take longer to start, and then are faster. They win beyond these many elements,
// for each kind in turn, and wherever most lanes of a vector of lines would be idle.
constexpr std::int64_t kMostElements[] = {1 << 12, 1 << 14, 1 << 16};
constexpr std::int64_t kMostPoints = 1024;
constexpr std::int64_t kFewestLines = 8;

// Along `dim`, with a scale that `norm` tells.
void add_transform(Builder& b, Kind kind, bool is_inverse, const Array& from, const Array& to,
                   std::int64_t dim) {
  const c10::ScalarType real = c10::toRealValueType(to.dtype);
  const auto item = static_cast<std::int64_t>(c10::elementSize(real));
  const auto along = [&](std::int64_t each) {
    return FourierShape::Dimension{std::max(from.sizes[each], to.sizes[each]),
                                   from.strides[each] / item, to.strides[each] / item};
  };
  std::vector<FourierShape::Dimension> others;
  for (const std::int64_t each : from.order()) {
    if (each == dim || from.sizes[each] == 1) continue;
    const FourierShape::Dimension next = along(each);
    if (!others.empty() && others.back().size * others.back().from_stride == next.from_stride &&
        others.back().size * others.back().to_stride == next.to_stride) {
      others.back().size *= next.size;
    } else {
      others.push_back(next);
    }
  }
  b.require(others.size() <= 2);
  others.resize(2);
  if (others[0].size < kFewestLines) std::swap(others[0], others[1]);

  const std::int64_t points = along(dim).size;
  const std::int64_t shorter = std::min(from.sizes[dim], to.sizes[dim]);
  if (!b.require(others[0].size >= kFewestLines && points <= kMostPoints &&
                 kernels::is_smooth(points) &&
                 (kind == Kind::Complex ? shorter == points : 2 * (shorter - 1) == points)))
    return;
  const std::string_view norm = b.has("norm") ? b.constant("norm").toStringView() : "backward";
  const auto count = static_cast<double>(points);
  const double scale = norm == "ortho"                      ? 1 / std::sqrt(count)
                       : (norm == "backward") == is_inverse ? 1 / count
                                                            : 1;
  const kernels::Fourier transform(
      {kind, *format_of(real), is_inverse, scale, along(dim), others[0], others[1]});
  b.add(kernels::Routine(transform), to.elements(), {from.access(), to.access()});
}

// The real dimension, if there is one, comes last.
c10::DimVector transformed_dims(const Builder& b, const Array& x) {
  const c10::IValue& given = b.constant("dim");
  if (given.isInt()) return {x.wrap(given.toInt())};
  c10::DimVector dims;
  if (given.isList()) {
    for (const std::int64_t dim : given.toDimVector()) dims.push_back(x.wrap(dim));
    return dims;
  }
  const std::int64_t count = b.has("s") ? std::ssize(b.constant("s").toDimVector()) : x.rank();
  for (std::int64_t dim = x.rank() - count; dim < x.rank(); ++dim) dims.push_back(dim);
  return dims;
}

// A length that pads or cuts a line shows in the result's sizes, and is refused.
template <Kind Sides, bool IsInverse>
void fourier(Builder& b) {
  Array x = b.complex_input("self");
  const Array& out = b.result();
  const c10::ScalarType real = c10::toRealValueType(out.dtype);
  if (!b.require((real == at::kFloat || real == at::kDouble) && !x.is_number() &&
                 c10::toRealValueType(x.dtype) == real && x.rank() == out.rank()))
    return;
  const c10::ScalarType complex = c10::toComplexType(real);
  c10::DimVector dims = transformed_dims(b, x);
  if (!b.require(!dims.empty())) return;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim)
    b.require(x.sizes[dim] == out.sizes[dim] || (Sides != Kind::Complex && dim == dims.back()));
  if (Sides == Kind::FromReal) {
    // Two lengths give a spectrum of one size.
    const c10::IValue& given = b.constant(b.has("s") ? "s" : "n");
    const std::int64_t length = given.isInt()    ? given.toInt()
                                : given.isList() ? given.toDimVector().back()
                                                 : -1;
    b.require(length == -1 || length == x.sizes[dims.back()]);
  }
  if (!b.require(std::max(x.elements(), out.elements()) <= kMostElements[static_cast<int>(Sides)]))
    return;
  if (Sides != Kind::FromReal && x.dtype == real) {
    const Array given = std::exchange(x, b.temporary(x.sizes, x.order(), complex));
    Array part = x;
    part.dtype = real;
    b.copy(given, part);
    part.offset += part.item_size();
    b.copy(0.0, part);
  }
  if (Sides != Kind::ToReal) std::ranges::reverse(dims);
  for (std::size_t i = 0; i < dims.size(); ++i) {
    const bool is_last = i + 1 == dims.size();
    const bool has_real_side = Sides == Kind::ToReal ? is_last : i == 0;
    const Array to =
        is_last ? out
                : b.temporary(Sides == Kind::ToReal ? x.sizes : out.sizes, x.order(), complex);
    add_transform(b, has_real_side ? Sides : Kind::Complex, IsInverse, x, to, dims[i]);
    x = to;
  }
}

constexpr auto kForward = fourier<Kind::Complex, false>;
constexpr auto kInverse = fourier<Kind::Complex, true>;
constexpr auto kFromReal = fourier<Kind::FromReal, false>;
constexpr auto kToReal = fourier<Kind::ToReal, true>;

constexpr Rule kFourierRules[] = {
    {"fft_fft", kForward},   {"fft_fft2", kForward},   {"fft_fftn", kForward},
    {"fft_ifft", kInverse},  {"fft_ifft2", kInverse},  {"fft_ifftn", kInverse},
    {"fft_rfft", kFromReal}, {"fft_rfft2", kFromReal}, {"fft_rfftn", kFromReal},
    {"fft_irfft", kToReal},  {"fft_irfft2", kToReal},  {"fft_irfftn", kToReal},
};

}  // namespace

std::span<const Rule> fourier_rules() { return kFourierRules; }

}  // namespace slipstream::compile
