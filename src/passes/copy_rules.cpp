// Operators that fill, convert or rearrange, and compute nothing.
#include <algorithm>
#include <utility>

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
  Array view = b.result();
  auto stride = static_cast<std::int64_t>(c10::elementSize(view.dtype));
  const Access whole = view.access();
  b.require(whole.extents.empty() ||
            (whole.extents.size() == 1 && whole.extents[0].stride == stride));
  view.sizes.assign(sizes.begin(), sizes.end());
  view.strides.resize(sizes.size());
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    view.strides[dim] = std::exchange(stride, stride * sizes[dim]);
  }
  return view;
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
    b.pad(b.input("self"), b.result(), widths, b.number("value", 0));
  }
}

void look_up(Builder& b, const Array& table, const Array& indices) {
  if (!b.require(table.rank() >= 1 && indices.dtype == at::kLong)) return;
  const auto item = static_cast<std::int64_t>(c10::elementSize(table.dtype));
  const Array row = table.narrow(0, 0, 1);
  const Access along_row = row.access();
  const Access along_indices = indices.access();
  b.require(along_row.extents.empty() ||
            (along_row.extents.size() == 1 && along_row.extents[0].stride == item));
  b.require(along_indices.extents.size() <= 1);
  const LookupWork work{
      .count = indices.elements(),
      .index_stride = along_indices.extents.empty() ? 0 : along_indices.extents[0].stride,
      .row_stride = table.strides[0],
      .row_bytes = row.elements() * item,
      .table_rows = table.sizes[0],
  };
  const Array out = result_as(b, b.result().sizes);
  b.add(work, out.elements(), {table.access(), along_indices, out.access()});
}

void embedding(Builder& b) { look_up(b, b.input("weight"), b.input("indices")); }

void index_select(Builder& b) {
  const Array table = b.input("self");
  const c10::IValue& dim = b.constant("dim");
  if (b.require(dim.isInt() && table.wrap(dim.toInt()) == 0)) look_up(b, table, b.input("index"));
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

    {"embedding", embedding},
    {"index_select", index_select},
};

}  // namespace

std::span<const Rule> copy_rules() { return kRules; }

}  // namespace slipstream::passes
