// Chooses the kernels for a reduction, by how the reduced dimensions lie in memory.
#include <limits>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Reduction;

// Up to here, one copy that goes across memory is better than two reductions.
constexpr std::int64_t kLargestRearranged = std::int64_t{1} << 13;
// ATen spreads a longer row over its threads.
constexpr std::int64_t kLongestRow = std::int64_t{1} << 18;
// From here on ATen multiplies a row in an order of its own, which decides what overflows.
constexpr std::int64_t kLongProductBytes = 128;
// Lines that span more are reduced in parts of about the second size. A part can be used while it
// is in cache, and threads can share the parts.
constexpr std::int64_t kLargestWhole = std::int64_t{1} << 16;
constexpr std::int64_t kPartElements = std::int64_t{1} << 12;
constexpr std::int64_t kShortestPart = 32;

// A divisor of the length. Factors of 2 and 3 go last, since they may be the components of a point.
std::int64_t part_length(const kernels::Lines& lines) {
  std::int64_t part = lines.length;
  if (part * lines.inner <= kLargestWhole) return part;
  for (const std::int64_t factor : {13, 11, 7, 5, 2, 3}) {
    while (part * lines.inner > kPartElements && part % factor == 0 &&
           part / factor >= kShortestPart)
      part /= factor;
  }
  return part;
}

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

void Builder::add_reduction(ReduceWork work, const Access& from, const Access& to) {
  const kernels::Lines lines = work.lines;
  const std::int64_t elements = work.results() * lines.length;
  require(work.reduction != Reduction::Product || !is_real() || lines.inner > 1 ||
          lines.length * info(lines.format).size < kLongProductBytes);
  const bool is_whole =
      work.result != ReduceWork::Result::Value || work.reduction == Reduction::Product;
  const std::int64_t part =
      !is_whole && work.stride == lines.length * lines.inner ? part_length(lines) : lines.length;
  require(is_whole || lines.inner > 1 || part <= kLongestRow);
  if (part == lines.length) return add(work, elements, {from, to});
  const std::int64_t parts = lines.length / part;
  Access between;
  between.buffer = schedule_.add_buffer(work.results() * parts * info(lines.format).size);
  between.format = lines.format;
  between.add_outer({work.results() * parts, info(lines.format).size});
  add(ReduceWork{work.reduction,
                 {lines.format, lines.outer * parts, part, lines.inner},
                 part * lines.inner},
      elements, {from, between});
  add(ReduceWork{info(work.reduction).of_parts,
                 {lines.format, lines.outer, parts, lines.inner},
                 parts * lines.inner},
      elements / part, {between, to});
}

Array Builder::reduce(ReduceWork work, const Array& array, Dims dims) {
  const kernels::ReductionInfo& row = info(work.reduction);
  const bool is_value = work.result == ReduceWork::Result::Value;
  const bool is_position = work.result == ReduceWork::Result::Position;
  const bool is_narrow = c10::elementSize(domain_) < kFloatBytes;
  if (!require(!array.is_number() && fits_domain(array))) return array;
  require(is_real() || row.term == kernels::ReductionInfo::Element);
  require(!is_narrow || (row.picks() && array.elements() <= kLargestRearranged));
  const c10::ScalarType dtype = is_narrow ? at::kInt : domain_;
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));

  const Order in_memory =
      is_position && dims.count() > 1 ? row_major_order(array.rank()) : array.order();
  Order reduced;
  Order kept;
  c10::DimVector sizes = array.sizes;
  std::int64_t length = 1;
  for (const std::int64_t dim : in_memory) {
    (dims[dim] ? reduced : kept).push_back(dim);
    if (dims[dim]) length *= std::exchange(sizes[dim], 1);
  }
  // Positions in a column are counted in lanes of 32 bits.
  require(!is_position || length <= std::numeric_limits<std::int32_t>::max());
  const Access rows = array.access(kept);
  const bool has_rows =
      array.dtype == dtype && array.access(reduced).is_adjacent() && rows.extents.size() <= 1;
  const bool has_lines = lines_along(array, in_memory, dims).has_value();
  const bool is_small = array.elements() <= kLargestRearranged;
  if (!has_rows && !has_lines && !is_small && is_value) {
    const Dims first = innermost_run(array, dims);
    return reduce(row.of_parts, reduce(work, array, first), dims & ~first);
  }
  Order order = reduced;
  order.append(kept);
  if (!has_rows && has_lines) order = in_memory;
  const Array source = has_rows ? array : arranged(array, order, dtype);
  Array out = temporary(sizes, order, is_position ? at::kLong : dtype);
  out.is_truth = array.is_truth && row.picks() && is_value;
  work.lines = has_rows || length == 1 ? kernels::Lines{*format_of(dtype), out.elements(), length}
                                       : *lines_along(source, order, dims);
  work.stride =
      has_rows && !rows.extents.empty() ? rows.extents[0].stride / item : length * work.lines.inner;
  add_reduction(work, source.access(order), out.access(order));
  return out;
}

}  // namespace slipstream::compile
