// Operators that fill, convert or rearrange, and compute nothing.
#include <algorithm>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

template <int Value>
void fill_with(Builder& b) {
  b.finish(static_cast<double>(Value));
}

void full(Builder& b) { b.finish(b.input("fill_value")); }

void fill(Builder& b) {
  const Array value = b.input("value");
  // ATen raises if a tensor's value does not fit the result's type.
  b.require(value.is_number() || value.dtype == b.result().dtype);
  b.finish(value);
}

// In eval mode, and in place: otherwise it draws, or returns its argument.
void dropout(Builder& b) {
  b.require(b.number("train", 1) == 0 && b.input(0).buffer == b.result().buffer);
}

void convert(Builder& b) { b.finish(b.input("self")); }
void assign(Builder& b) { b.finish(b.input("src")); }

// The result's memory, which is row-major, under other sizes.
Array result_as(Builder& b, c10::IntArrayRef sizes) {
  b.require(b.result().access().is_adjacent(b.result().item_size()));
  return b.result().reshaped(sizes);
}

// A reshape comes here only if it is not a view.
void reshape(Builder& b) {
  const Array x = b.input("self");
  b.copy(x, result_as(b, x.sizes));
}

// Also `tile`, which may leave out the first counts.
void repeat(Builder& b) {
  Array x = b.input("self");
  c10::DimVector repeats = b.constant(b.has("dims") ? "dims" : "repeats").toDimVector();
  while (std::ssize(repeats) < x.rank()) repeats.insert(repeats.begin(), 1);
  while (x.rank() < std::ssize(repeats)) x = x.unsqueeze(0);
  for (std::int64_t dim = x.rank(); dim-- > 0;) {
    if (repeats[dim] == 1) continue;
    x = x.unsqueeze(dim);
    x.sizes[dim] = repeats[dim];
  }
  if (b.require(x.rank() < kernels::kMaxRank)) b.copy(x, result_as(b, x.sizes));
}

void repeat_each(Builder& b) {
  Array x = b.input("self");
  if (!b.require(b.constant("repeats").isInt() && x.rank() > 0)) return;
  const std::int64_t dim = b.has("dim") ? x.wrap(b.constant("dim").toInt()) : x.rank() - 1;
  x = x.unsqueeze(dim + 1);
  x.sizes[dim + 1] = b.constant("repeats").toInt();
  b.copy(x, result_as(b, x.sizes));
}

template <bool Stack>
void join(Builder& b) {
  const std::vector<Array> parts = b.inputs("tensors");
  if (!b.require(!parts.empty() && b.constant("dim").isInt())) return;
  const std::int64_t dim = b.result().wrap(b.constant("dim").toInt());
  std::int64_t start = 0;
  for (const Array& given : parts) {
    const Array part = Stack ? given.unsqueeze(dim) : given;
    b.copy(part, b.result().narrow(dim, start, part.sizes[dim]), true);
    start += part.sizes[dim];
  }
}

void flip(Builder& b) {
  Array x = b.input("self");
  if (!b.require(x.rank() > 0)) return;
  for (const std::int64_t dim : b.constant("dims").toDimVector()) x = x.flipped(dim);
  b.finish(x);
}

// Each dimension that rolls cuts the pieces in two.
void roll_from(Builder& b, const Array& from, const Array& to, c10::IntArrayRef shifts,
               c10::IntArrayRef dims) {
  if (dims.empty()) return b.copy(from, to, true);
  const std::int64_t dim = from.wrap(dims[0]);
  const std::int64_t size = from.sizes[dim];
  const std::int64_t by = (shifts[0] % size + size) % size;
  roll_from(b, from.narrow(dim, 0, size - by), to.narrow(dim, by, size - by), shifts.slice(1),
            dims.slice(1));
  if (by == 0) return;
  roll_from(b, from.narrow(dim, size - by, by), to.narrow(dim, 0, by), shifts.slice(1),
            dims.slice(1));
}

void roll(Builder& b) {
  const Array x = b.input("self");
  const c10::DimVector dims = b.constant("dims").toDimVector();
  if (!b.require(x.rank() > 0)) return;
  Dims seen;
  for (const std::int64_t dim : dims) seen.set(x.wrap(dim));
  if (!b.require(!dims.empty() && dims.size() <= 3 && seen.count() == dims.size())) return;
  roll_from(b, x, b.result(), b.constant("shifts").toDimVector(), dims);
}

// Between [channel * by * by, height, width] and [channel, height * by, width * by].
template <bool ToPixels>
void shuffle_pixels(Builder& b) {
  const auto by =
      static_cast<std::int64_t>(b.number(ToPixels ? "upscale_factor" : "downscale_factor", 1));
  Array deep = ToPixels ? b.input("self") : b.result();
  Array wide = ToPixels ? b.result() : b.input("self");
  if (!b.require(deep.rank() <= 4)) return;
  if (deep.rank() == 3) {
    deep = deep.unsqueeze(0);
    wide = wide.unsqueeze(0);
  }
  wide = wide.split(3, deep.sizes[3]).split(2, deep.sizes[2]).permuted({0, 1, 3, 5, 2, 4});
  deep = deep.split(1, wide.sizes[1]).split(2, by);
  // In pieces, so that the loop runs along the width and not along `by`.
  for (std::int64_t column = 0; column < by; ++column) {
    b.copy((ToPixels ? deep : wide).narrow(3, column, 1),
           (ToPixels ? wide : deep).narrow(3, column, 1), true);
  }
}

// Whether an element stays depends only on its diagonal, so one line of truths serves all rows.
template <bool Upper>
void triangle(Builder& b) {
  const Array x = b.input("self");
  if (!b.require(x.rank() >= 2)) return;
  const std::int64_t rows = x.sizes[x.rank() - 2];
  const std::int64_t columns = x.sizes.back();
  const Array line = b.temporary({rows + columns - 1});
  const std::int64_t diagonal = std::clamp(b.constant("diagonal").toInt(), -rows, columns);
  const std::int64_t lower =
      std::clamp<std::int64_t>(rows - (Upper ? 1 : 0) + diagonal, 0, line.sizes[0]);
  b.copy(Upper ? 0.0 : 1.0, line.narrow(0, 0, lower), true);
  b.copy(Upper ? 1.0 : 0.0, line.narrow(0, lower, line.sizes[0] - lower), true);
  Array stays = line.narrow(0, rows - 1, columns).expand({rows, columns});
  stays.strides[0] = -line.item_size();
  b.finish(b.map(kernels::Op::Where, {stays, x, 0.0}));
}

constexpr Rule kCopyRules[] = {
    {"zero", fill_with<0>},
    {"zeros", fill_with<0>},
    {"zeros_like", fill_with<0>},
    {"new_zeros", fill_with<0>},
    {"ones", fill_with<1>},
    {"ones_like", fill_with<1>},
    {"new_ones", fill_with<1>},
    {"full", full},
    {"full_like", full},
    {"new_full", full},
    {"fill", fill},

    {"dropout", dropout},
    {"feature_dropout", dropout},
    {"clone", convert},
    {"contiguous", convert},
    {"to", convert},
    {"_to_copy", convert},
    {"type_as", convert},
    {"copy", assign},
    {"reshape", reshape},
    {"reshape_as", reshape},
    {"flatten", reshape},
    {"ravel", reshape},
    {"repeat", repeat},
    {"tile", repeat},
    {"repeat_interleave", repeat_each},
    {"cat", join<false>},
    {"concat", join<false>},
    {"concatenate", join<false>},
    {"stack", join<true>},
    {"flip", flip},
    {"roll", roll},
    {"pixel_shuffle", shuffle_pixels<true>},
    {"pixel_unshuffle", shuffle_pixels<false>},
    {"triu", triangle<true>},
    {"tril", triangle<false>},
};

}  // namespace

// Each dimension that has a border cuts the pieces in three.
void copy_with_border(Builder& b, const Array& from, const Array& to, c10::IntArrayRef widths,
                      std::string_view mode) {
  if (widths.empty()) return b.copy(from, to, true);
  const std::int64_t dim = from.rank() - std::ssize(widths) / 2;
  if (!b.require(dim >= 0)) return;
  const std::int64_t size = from.sizes[dim];
  const std::int64_t before = widths[widths.size() - 2];
  const std::int64_t after = widths.back();
  const auto part = [&](const Array& source, std::int64_t start, std::int64_t length) {
    const Array target = to.narrow(dim, start, length);
    if (length != 0) copy_with_border(b, source, target, widths.slice(0, widths.size() - 2), mode);
  };
  // The elements that stand for those beyond an edge.
  const auto beyond = [&](bool is_first, std::int64_t width) {
    if (mode == "replicate") return from.narrow(dim, is_first ? 0 : size - 1, 1);
    if (mode == "circular") return from.narrow(dim, is_first ? size - width : 0, width);
    return from.narrow(dim, is_first ? 1 : size - 1 - width, width).flipped(dim);
  };
  part(beyond(true, before), 0, before);
  part(from, before, size);
  part(beyond(false, after), before + size, after);
}

std::span<const Rule> copy_rules() { return kCopyRules; }

}  // namespace slipstream::compile
