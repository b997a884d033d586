// Operators that read or write elements by the values of integer tensors.
#include <algorithm>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Lookup;
using Move = Lookup::Move;

// Which element of a table goes with each element of a dense array. The walk and the indices have
// that array's sizes. The walk is the table, standing still along the dimensions that are picked.
struct Picking {
  Array walk;
  c10::SmallVector<Lookup::Picked, Lookup::kMaxIndices> picked;
  std::vector<Array> indices;
  bool wraps = false;
};

Array as_index(Builder& b, const Array& index) {
  if (index.dtype == at::kInt) return b.arranged(index, index.order(), at::kLong);
  b.require(index.dtype == at::kLong && !index.is_number());
  return index;
}

// As table[:, ..., indices], where the indices pick from `dims`. They broadcast together, and their
// dimensions come `at` a position among the others.
Picking pick_slices(Builder& b, const Array& table, c10::IntArrayRef dims,
                    std::vector<Array> indices, std::int64_t at, bool wraps) {
  Picking picking{.walk = table, .indices = std::move(indices), .wraps = wraps};
  Array& walk = picking.walk;
  for (const std::int64_t dim : dims)
    picking.picked.push_back({table.sizes[dim], table.strides[dim]});
  for (std::size_t i = dims.size(); i-- > 0;) walk = walk.squeeze(dims[i]);
  const std::int64_t after = walk.rank() - at;
  for (Array& index : picking.indices) {
    index = as_index(b, index);
    while (walk.rank() < at + index.rank() + after) walk = walk.unsqueeze(at);
    for (std::int64_t back = 1; back <= index.rank(); ++back) {
      std::int64_t& size = walk.sizes[walk.rank() - after - back];
      size = std::max(size, index.sizes[index.rank() - back]);
    }
    for (std::int64_t i = 0; i < after; ++i) index = index.unsqueeze(-1);
  }
  for (Array& index : picking.indices) index = index.expand(walk.sizes);
  return picking;
}

// As `index_select` picks.
Picking pick_along(Builder& b, const Array& table, std::int64_t dim, const Array& index) {
  if (!b.require(table.has_dim(dim) && index.rank() <= 1)) return {};
  dim = table.wrap(dim);
  return pick_slices(b, table, {dim}, {index.rank() == 0 ? index.unsqueeze(0) : index}, dim, false);
}

// As `gather` picks.
Picking pick_elements(Builder& b, const Array& table, std::int64_t dim, const Array& index) {
  if (!b.require(table.has_dim(dim) && index.rank() == table.rank())) return {};
  dim = table.wrap(dim);
  Picking picking{table, {{table.sizes[dim], table.strides[dim]}}, {as_index(b, index)}};
  picking.walk.sizes = index.sizes;
  picking.walk.strides[dim] = 0;
  return picking;
}

Picking pick_by_subscript(Builder& b, const Array& table, const std::vector<Array>& given) {
  c10::DimVector dims;
  std::vector<Array> indices;
  for (std::int64_t dim = 0; dim < std::ssize(given); ++dim) {
    if (given[dim].is_number()) continue;
    dims.push_back(dim);
    indices.push_back(given[dim]);
  }
  if (!b.require(!dims.empty() && dims.back() < table.rank())) return {};
  const bool are_neighbours = dims.back() - dims.front() + 1 == std::ssize(dims);
  return pick_slices(b, table, dims, std::move(indices), are_neighbours ? dims[0] : 0, true);
}

// `dense` is so in this order.
void add_lookup(Builder& b, Move move, const Picking& picking, const Array& dense,
                const Order& order) {
  const Array& walk = picking.walk;
  if (!b.require(picking.indices.size() <= Lookup::kMaxIndices && walk.dtype == dense.dtype &&
                 dense.has_sizes(walk.sizes) && walk.rank() <= kernels::kMaxRank)) {
    return;
  }
  // It may reach any part of the table.
  const Access table{walk.buffer, walk.access().format, walk.offset};
  Lookup lookup{.move = move,
                .domain = table.format,
                .wraps = picking.wraps,
                .indices = static_cast<int>(picking.indices.size()),
                .bytes = dense.item_size()};
  std::ranges::copy(picking.picked, lookup.picked);
  for (const std::int64_t dim : order) {
    if (walk.sizes[dim] == 1) continue;
    Lookup::Dimension next{walk.sizes[dim], walk.strides[dim], {}};
    bool is_plain = true;
    for (int i = 0; i < lookup.indices; ++i) {
      next.index_strides[i] = picking.indices[i].strides[dim];
      is_plain &= next.index_strides[i] == 0;
    }
    if (lookup.rank == 0 && is_plain && next.table_stride == lookup.bytes) {
      lookup.bytes *= next.size;
    } else {
      lookup.dimensions[lookup.rank++] = next;
      lookup.pieces *= next.size;
    }
  }
  if (lookup.rank == 0) lookup.dimensions[lookup.rank++] = {1, 0, {}};
  std::vector<Access> operands = {table};
  for (const Array& index : picking.indices) operands.push_back(index.access(order));
  operands.push_back(dense.access(order));
  if (lookup.scatters()) operands.push_back(table);
  b.add(lookup, dense.elements(), std::move(operands));
}

void finish_gather(Builder& b, const Picking& picking) {
  add_lookup(b, Move::Gather, picking, b.result(), b.result().order());
}

// The values broadcast. They go in row-major order, so the last for an element is the one that
// stays.
void scatter(Builder& b, Move move, const Picking& picking, const Array& values) {
  const Array& walk = picking.walk;
  const std::optional<kernels::Format> format = format_of(walk.dtype);
  if (!b.require(format && (move == Move::Assign || info(*format).domain == format) &&
                 (values.is_number() || values.dtype == walk.dtype))) {
    return;
  }
  const Order order = row_major_order(walk.rank());
  const Array dense = values.is_number() ? b.temporary(walk.sizes, order, walk.dtype)
                                         : b.row_major(values.expand(walk.sizes));
  if (values.is_number()) b.copy(values, dense);
  add_lookup(b, move, picking, dense, order);
}

// The result, once it holds `self`. In place, ATen refuses other operands that share its memory.
const Array& updated(Builder& b, std::span<const Array> others) {
  const Array self = b.input("self");
  b.require(std::ranges::count(others, b.result().buffer, &Array::buffer) == 0);
  if (self.buffer != b.result().buffer) b.finish(self);
  return b.result();
}

const Array& zeroed(Builder& b) {
  b.finish(0.0);
  return b.result();
}

std::int64_t dim_of(Builder& b) { return b.constant("dim").toInt(); }

// ---- Gathers ----

void embedding(Builder& b) {
  const Array table = b.input("weight");
  if (b.require(table.rank() == 2))
    finish_gather(b, pick_slices(b, table, {0}, {b.input("indices")}, 0, false));
}

void index_select(Builder& b) {
  finish_gather(b, pick_along(b, b.input("self"), dim_of(b), b.input("index")));
}

void index(Builder& b) {
  finish_gather(b, pick_by_subscript(b, b.input("self"), b.optional_inputs("indices")));
}

void gather(Builder& b) {
  finish_gather(b, pick_elements(b, b.input("self"), dim_of(b), b.input("index")));
}

void embedding_bag(Builder& b) {
  const Array table = b.input("weight");
  const Array indices = b.input("indices");
  const Array offsets = b.input("offsets");
  const Array weights = b.has("per_sample_weights") ? b.input("per_sample_weights") : Array();
  const double mode = b.number("mode", 0);
  const Array& out = b.result();
  if (!b.require(b.is_real() && table.dtype == b.domain() && table.rank() == 2 &&
                 indices.rank() == 1 && offsets.rank() == 1 &&
                 (table.sizes[1] == 1 || table.strides[1] == table.item_size()) && mode >= 0 &&
                 mode <= 2 && (weights.is_number() || weights.has_sizes(indices.sizes)))) {
    return;
  }

  const auto skipped = static_cast<std::int64_t>(b.number("padding_idx", -1));
  const bool wraps = b.has("padding_idx") && skipped < 0;
  const kernels::Bags bags{.mode = static_cast<kernels::Bags::Mode>(mode),
                           .format = *format_of(table.dtype),
                           .rows = table.sizes[0],
                           .width = table.sizes[1],
                           .row_stride = table.strides[0],
                           .indices = indices.sizes[0],
                           .bags = out.sizes[0],
                           .has_last_offset = offsets.sizes[0] > out.sizes[0],
                           .skipped = wraps ? skipped + table.sizes[0] : skipped};
  const auto dense = [&](const Array& line, c10::ScalarType dtype) {
    return line.is_number() ? Access() : b.arranged(line, {0}, dtype).access();
  };
  b.add(kernels::Routine(bags), bags.indices * bags.width,
        {table.access(), dense(indices, at::kLong), dense(offsets, at::kLong),
         dense(weights, table.dtype), out.access()});
}

// ---- Scatters ----

void index_add(Builder& b) {
  const Array index = b.input("index");
  const Array source = b.input("source");
  const double alpha = b.number("alpha", 1);
  const Array scaled = alpha == 1 ? source : b.map(kernels::Op::Mul, {source, alpha});
  scatter(b, Move::Add, pick_along(b, updated(b, std::array{index, source}), dim_of(b), index),
          scaled);
}

void index_copy(Builder& b) {
  const Array index = b.input("index");
  const Array source = b.input("source");
  scatter(b, Move::Assign, pick_along(b, updated(b, std::array{index, source}), dim_of(b), index),
          source);
}

void index_put(Builder& b) {
  std::vector<Array> given = b.optional_inputs("indices");
  Array values = b.input("values");
  const bool adds = b.number("accumulate", 0) != 0;
  if (given.size() == 1 && given[0].dtype == at::kBool && values.elements() == 1 && !adds) {
    const Array self = b.input("self");
    Array mask = given[0];
    b.require(values.dtype == self.dtype && values.buffer != self.buffer &&
              mask.buffer != self.buffer);
    while (mask.rank() < self.rank()) mask = mask.unsqueeze(-1);
    return b.finish(b.map(kernels::Op::Where, {mask, values.reshaped({}), self}));
  }
  given.push_back(values);
  const Array& table = updated(b, given);
  given.pop_back();
  scatter(b, adds ? Move::Add : Move::Assign, pick_by_subscript(b, table, given), values);
}

template <Move How>
void scatter_elements(Builder& b) {
  const Array index = b.input("index");
  Array source = b.input(3);
  if (!b.require(!b.has("reduce") && !source.is_variable &&
                 (source.is_number() || source.rank() == index.rank())))
    return;
  for (std::int64_t dim = 0; dim < source.rank(); ++dim)
    source = source.narrow(dim, 0, index.sizes[dim]);
  scatter(b, How, pick_elements(b, updated(b, std::array{index, source}), dim_of(b), index),
          source);
}

void one_hot(Builder& b) {
  // Otherwise the largest index decides the size.
  b.require(b.number("num_classes", -1) > 0);
  scatter(b, Move::Assign, pick_elements(b, zeroed(b), -1, b.input("self").unsqueeze(-1)), 1.0);
}

// ---- Gradients ----

void of_embedding(Builder& b) {
  b.require(b.number("scale_grad_by_freq", 0) == 0 && b.number("sparse", 0) == 0);
  const Array& table = zeroed(b);
  scatter(b, Move::Add, pick_slices(b, table, {0}, {b.input("indices")}, 0, false), b.input(0));
  const auto skipped = static_cast<std::int64_t>(b.number("padding_idx", -1));
  if (skipped >= 0) b.copy(0.0, table.narrow(0, skipped, 1));
}

void of_index_select(Builder& b) {
  scatter(b, Move::Add, pick_along(b, zeroed(b), dim_of(b), b.input("index")), b.input(0));
}

void of_gather(Builder& b) {
  b.require(b.number("sparse_grad", 0) == 0);
  scatter(b, Move::Add, pick_elements(b, zeroed(b), dim_of(b), b.input("index")), b.input(0));
}

// Each index is a position in its own plane.
void of_max_pool(Builder& b) {
  const Array& out = zeroed(b);
  const Array places = b.input("indices");
  if (!b.require(out.rank() >= 3 && out.access().is_adjacent(out.item_size()))) return;
  const std::int64_t planes = out.elements() / (out.sizes.back() * out.sizes.end()[-2]);
  const auto by_plane = [&](const Array& x) {
    return b.row_major(x).reshaped({planes, x.elements() / planes});
  };
  scatter(b, Move::Add, pick_elements(b, by_plane(out), 1, by_plane(places)), by_plane(b.input(0)));
}

constexpr Rule kIndexRules[] = {
    {"embedding", embedding},
    {"index_select", index_select},
    {"index", index},
    {"gather", gather},
    {"embedding_bag", embedding_bag},

    {"index_add", index_add},
    {"index_copy", index_copy},
    {"index_put", index_put},
    {"_index_put_impl", index_put},
    {"scatter", scatter_elements<Move::Assign>},
    {"scatter_add", scatter_elements<Move::Add>},
    {"one_hot", one_hot},

    {"embedding_backward", of_embedding},
    {"embedding_dense_backward", of_embedding},
    {"index_select_backward", of_index_select},
    {"gather_backward", of_gather},
    {"max_pool2d_with_indices_backward", of_max_pool},
};

}  // namespace

Array gathered(Builder& b, const Array& table, std::int64_t dim, const Array& index) {
  const Order order = row_major_order(index.rank());
  Array out = b.temporary(index.sizes, order, table.dtype);
  add_lookup(b, Move::Gather, pick_elements(b, table, dim, index), out, order);
  return out;
}

void assign_at(Builder& b, const Array& table, std::int64_t dim, const Array& index,
               const Array& values) {
  scatter(b, Move::Assign, pick_elements(b, table, dim, index), values);
}

std::span<const Rule> index_rules() { return kIndexRules; }

}  // namespace slipstream::compile
