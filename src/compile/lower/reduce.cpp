// Chooses the kernels for a reduction, by how the reduced dimensions lie in memory.
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Reduction;

// ATen does better than a large copy that goes across memory, and spreads a very long row over its
// threads.
constexpr std::int64_t kLargestRearranged = std::int64_t{1} << 13;
constexpr std::int64_t kLongestRow = std::int64_t{1} << 18;
// Reductions in float64 and int64 use no vectors.
constexpr std::int64_t kLargestWide = 2048;

// The innermost run of neighbours among `dims`.
Dims innermost_run(const Array& array, Dims dims) {
  Dims run;
  for (const std::int64_t dim : array.order()) {
    if (array.sizes[dim] == 1) continue;
    if (!dims[dim] && run.any()) break;
    run[dim] = dims[dim];
  }
  return run;
}

}  // namespace

std::optional<kernels::Lines> lines_along(const Array& array, const Order& order, Dims dims) {
  kernels::Lines lines{.format = format_of(array.dtype).value_or(kernels::Format::UInt8)};
  for (const std::int64_t dim : order) {
    if (dims[dim] && array.sizes[dim] > 1 && lines.outer > 1) return std::nullopt;
    (dims[dim] ? lines.length : lines.length > 1 ? lines.outer : lines.inner) *= array.sizes[dim];
  }
  return lines;
}

Array Builder::reduce(Reduction reduction, const Array& array, Dims dims) {
  if (!require(!array.is_number() && fits_domain(array))) return array;
  require(info(reduction).term != kernels::ReductionInfo::Distance || domain_ != at::kLong);
  const Order in_memory = array.order();
  Order reduced;
  Order kept;
  c10::DimVector sizes = array.sizes;
  std::int64_t width = 1;
  for (const std::int64_t dim : in_memory) {
    (dims[dim] ? reduced : kept).push_back(dim);
    if (dims[dim]) width *= std::exchange(sizes[dim], 1);
  }
  const Access row = array.access(reduced);
  const Access rows = array.access(kept);
  Order order = reduced;
  order.append(kept);
  require(domain_ == at::kFloat || array.elements() <= kLargestWide);

  const bool has_rows =
      domain_ == at::kFloat && row.is_adjacent_floats() && rows.extents.size() <= 1;
  const bool is_dense =
      array.dtype == domain_ && array.access(in_memory).is_adjacent(array.item_size());
  const bool is_small = array.elements() <= kLargestRearranged;
  if (!has_rows && is_dense && !is_small && !lines_along(array, in_memory, dims)) {
    const Dims first = innermost_run(array, dims);
    return reduce(info(reduction).of_parts, reduce(reduction, array, first), dims & ~first);
  }
  Array source = array;
  if (!has_rows && is_dense && lines_along(array, in_memory, dims)) {
    order = in_memory;
  } else if (!has_rows) {
    require(is_small || (!row.extents.empty() && row.extents[0].stride == array.item_size()));
    source = arranged(array, order, domain_);
  }
  Array out = temporary(sizes, order, domain_);
  out.is_truth = array.is_truth && info(reduction).picks();
  const kernels::Lines lines = lines_along(source, order, dims).value_or(kernels::Lines());
  std::vector<Access> operands = {source.access(order), out.access(order)};
  if (has_rows || (domain_ == at::kFloat && lines.inner == 1)) {
    require(width <= kLongestRow);
    const bool is_spaced = has_rows && !rows.extents.empty();
    const kernels::Rows shape{.count = out.elements(),
                              .width = width,
                              .stride = is_spaced ? rows.extents[0].stride / kFloatBytes : width};
    add(ReduceWork{reduction, shape}, array.elements(), std::move(operands));
  } else {
    add(kernels::Routine(kernels::Fold{lines, reduction}), array.elements(), std::move(operands));
  }
  return out;
}

}  // namespace slipstream::compile
