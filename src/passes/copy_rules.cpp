// Operators that fill, convert or rearrange, and compute nothing.
#include <algorithm>

#include "passes/builder.h"

namespace slipstream::passes {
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

void repeat(Builder& b) {
  Array x = b.input("self");
  const c10::DimVector repeats = b.constant("repeats").toDimVector();
  while (x.rank() < std::ssize(repeats)) x = x.unsqueeze(0);
  for (std::int64_t dim = x.rank(); dim-- > 0;) {
    if (repeats[dim] == 1) continue;
    x = x.unsqueeze(dim);
    x.sizes[dim] = repeats[dim];
  }
  if (b.require(x.rank() < kernels::kMaxRank)) b.copy(x, result_as(b, x.sizes));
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

void pad(Builder& b) {
  const c10::DimVector widths = b.constant("pad").toDimVector();
  b.require(!b.has("mode") || b.constant("mode").toStringRef() == "constant");
  if (b.require(std::ranges::all_of(widths, [](std::int64_t width) { return width >= 0; }))) {
    b.finish_padded(b.input("self"), widths, b.number("value", 0));
  }
}

constexpr Rule kRules[] = {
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
    {"cat", join<false>},
    {"concat", join<false>},
    {"concatenate", join<false>},
    {"stack", join<true>},
    {"pad", pad},
    {"constant_pad_nd", pad},
};

}  // namespace

std::span<const Rule> copy_rules() { return kRules; }

}  // namespace slipstream::passes
