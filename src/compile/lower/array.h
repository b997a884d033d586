// Strided arrays, and the views of them that rules take.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>

#include "compile/schedule.h"

namespace slipstream::compile {

// Dimensions, innermost first.
using Order = c10::SmallVector<std::int64_t, kernels::kMaxRank>;

std::optional<kernels::Format> format_of(c10::ScalarType dtype);

// The buffer of a view that its array does not have, such as a slice past the end. Views of that
// view keep it, and a rule that lets a kernel touch one is refused.
inline constexpr BufferId kMisfit = -2;

// A strided array in a buffer, or a number.
struct Array {
  BufferId buffer = kNone;
  std::int64_t offset = 0;  // in bytes
  c10::ScalarType dtype = at::kFloat;
  c10::DimVector sizes;
  c10::DimVector strides;  // in bytes
  double number = 0;
  double imaginary = 0;
  bool is_integer = false;   // a number that the program gave as one
  bool is_truth = false;     // known to be 0 or 1
  bool is_variable = false;  // it holds a number that changes from call to call

  Array() = default;
  Array(double value) : number(value) {}  // NOLINT(google-explicit-constructor)

  [[nodiscard]] bool is_number() const { return buffer == kNone; }
  [[nodiscard]] std::int64_t rank() const { return std::ssize(sizes); }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t item_size() const {
    return static_cast<std::int64_t>(c10::elementSize(dtype));
  }
  [[nodiscard]] std::int64_t wrap(std::int64_t dim) const { return dim < 0 ? dim + rank() : dim; }

  [[nodiscard]] bool has_dim(std::int64_t dim) const { return dim >= -rank() && dim < rank(); }
  [[nodiscard]] bool has_sizes(c10::IntArrayRef wanted) const {
    return !is_number() && wanted.equals(sizes);
  }

  // Views. A negative `dim` counts from the end.
  [[nodiscard]] Array narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  [[nodiscard]] Array every(std::int64_t dim, std::int64_t start, std::int64_t step) const;
  [[nodiscard]] Array flipped(std::int64_t dim) const;
  [[nodiscard]] Array unsqueeze(std::int64_t dim) const;
  [[nodiscard]] Array squeeze(std::int64_t dim) const;
  // Two dimensions in the place of one, of which the first has size `parts`.
  [[nodiscard]] Array split(std::int64_t dim, std::int64_t parts) const;
  [[nodiscard]] Array permuted(c10::IntArrayRef dims) const;
  [[nodiscard]] Array transposed() const;  // in its last two dimensions
  [[nodiscard]] Array expand(c10::IntArrayRef to) const;
  [[nodiscard]] Array reshaped(c10::IntArrayRef to) const;  // of a row-major array

  // The order in which the dimensions lie in memory.
  [[nodiscard]] Order order() const;
  // These go through the elements in row-major order, and in the given one.
  [[nodiscard]] Access access() const;
  [[nodiscard]] Access access(const Order& order) const;
};

}  // namespace slipstream::compile
