// Operators that pick elements by the values of int64 tensors.
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Gather;

// `table` and `indices` have the result's sizes. The table does not move along the dimensions that
// are picked from, which `gather.picked` has.
void finish_gather(Builder& b, Gather gather, const Array& source, const Array& table,
                   std::span<const Array> indices) {
  const Array& out = b.result();
  if (!b.require(indices.size() <= Gather::kMaxIndices && source.dtype == out.dtype)) return;
  gather.bytes = out.item_size();
  Access written{out.buffer, out.access().format, out.offset};
  for (const std::int64_t dim : out.order()) {
    written.add_outer({out.sizes[dim], out.strides[dim]});
    if (out.sizes[dim] == 1) continue;
    Gather::Dimension next{out.sizes[dim], table.strides[dim], {}};
    for (std::size_t i = 0; i < indices.size(); ++i)
      next.index_strides[i] = indices[i].strides[dim];
    const bool is_plain = next.index_strides == decltype(next.index_strides){};
    if (gather.dimensions.empty() && is_plain && next.table_stride == gather.bytes) {
      gather.bytes *= next.size;
    } else {
      gather.dimensions.push_back(next);
    }
  }
  if (gather.dimensions.empty()) gather.dimensions.push_back({1, 0, {}});
  std::vector<Access> operands = {source.access()};
  for (const Array& index : indices) {
    b.require(index.dtype == at::kLong);
    operands.push_back(index.access());
  }
  operands.push_back(std::move(written));
  b.add(kernels::Routine(std::move(gather)), out.elements(), std::move(operands));
}

// As source[:, ..., indices], where the indices pick from `dims`. They broadcast together, and
// their dimensions come `at` a position in the result.
void index_at(Builder& b, const Array& source, c10::IntArrayRef dims, std::vector<Array> indices,
              std::int64_t at, bool wraps) {
  Gather gather{.wraps = wraps};
  for (const std::int64_t dim : dims)
    gather.picked.push_back({source.sizes[dim], source.strides[dim]});
  Array table = source;
  for (std::size_t i = dims.size(); i-- > 0;) table = table.squeeze(dims[i]);
  const std::int64_t after = table.rank() - at;
  while (table.rank() < b.result().rank()) table = table.unsqueeze(at);
  for (Array& index : indices) {
    for (std::int64_t i = 0; i < after; ++i) index = index.unsqueeze(-1);
    index = index.expand(b.result().sizes);
  }
  finish_gather(b, std::move(gather), source, table, indices);
}

void embedding(Builder& b) {
  const Array table = b.input("weight");
  if (b.require(table.rank() == 2)) index_at(b, table, {0}, {b.input("indices")}, 0, false);
}

void index_select(Builder& b) {
  const Array table = b.input("self");
  if (!b.require(b.constant("dim").isInt() && table.rank() > 0)) return;
  const std::int64_t dim = table.wrap(b.constant("dim").toInt());
  index_at(b, table, {dim}, {b.input("index")}, dim, false);
}

void index(Builder& b) {
  const std::vector<Array> given = b.optional_inputs("indices");
  c10::DimVector dims;
  std::vector<Array> indices;
  for (std::int64_t dim = 0; dim < std::ssize(given); ++dim) {
    if (given[dim].is_number()) continue;
    b.require(given[dim].dtype == at::kLong);
    dims.push_back(dim);
    indices.push_back(given[dim]);
  }
  if (!b.require(!dims.empty())) return;
  const bool are_neighbours = dims.back() - dims.front() + 1 == std::ssize(dims);
  index_at(b, b.input("self"), dims, std::move(indices), are_neighbours ? dims[0] : 0, true);
}

void gather(Builder& b) {
  const Array source = b.input("self");
  const Array indices[] = {b.input("index")};
  if (!b.require(b.constant("dim").isInt() && source.rank() > 0 &&
                 indices[0].rank() == source.rank())) {
    return;
  }
  const std::int64_t dim = source.wrap(b.constant("dim").toInt());
  Array table = source;
  table.strides[dim] = 0;
  finish_gather(b, {.picked = {{source.sizes[dim], source.strides[dim]}}}, source, table, indices);
}

constexpr Rule kIndexRules[] = {
    {"embedding", embedding},
    {"index_select", index_select},
    {"index", index},
    {"gather", gather},
};

}  // namespace

std::span<const Rule> index_rules() { return kIndexRules; }

}  // namespace slipstream::compile
