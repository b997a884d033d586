// What the rule for an operator uses to describe that operator as tasks.
#pragma once

#include <bitset>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "passes/tasks.h"

namespace slipstream::passes {

using Dims = std::bitset<kernels::kMaxRank>;

// A strided array in a buffer, or a number.
struct Array {
  BufferId buffer = kNone;
  std::int64_t offset = 0;  // in bytes
  c10::ScalarType dtype = at::kFloat;
  c10::DimVector sizes;
  c10::DimVector strides;  // in bytes
  double number = 0;
  bool is_truth = false;  // known to be 0 or 1

  Array() = default;
  Array(double value) : number(value) {}  // NOLINT(google-explicit-constructor)

  [[nodiscard]] bool is_number() const { return buffer == kNone; }
  [[nodiscard]] std::int64_t rank() const { return std::ssize(sizes); }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t wrap(std::int64_t dim) const { return dim < 0 ? dim + rank() : dim; }

  // Views. A negative `dim` counts from the end.
  [[nodiscard]] Array narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  [[nodiscard]] Array unsqueeze(std::int64_t dim) const;
  [[nodiscard]] Array squeeze(std::int64_t dim) const;
  [[nodiscard]] Array transposed() const;  // in its last two dimensions
  [[nodiscard]] Array expand(c10::IntArrayRef to) const;

  // Goes through the elements in row-major order.
  [[nodiscard]] Access access() const;
};

// Where a tensor lies. Its sizes and strides are in its type.
struct Place {
  BufferId buffer = kNone;
  std::int64_t offset = 0;  // in bytes
};

// A rule may refuse at any point, and the node then stays a boxed call. It may also carry on after
// a refusal: every method stays safe to call, and what it adds is thrown away.
class Builder {
 public:
  Builder(Schedule& schedule, const std::vector<Place>& places, const ir::Node& node,
          const c10::FunctionSchema& schema, Place result);

  // Returns whether the rule still stands.
  bool require(bool condition) { return accepted_ = accepted_ && condition; }
  [[nodiscard]] bool accepted() const { return accepted_; }

  // The operator's arguments, by their names in its schema. One that is missing reads as None.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] const c10::IValue& constant(std::string_view name) const;
  double number(std::string_view name, double otherwise);
  Array input(std::string_view name);  // a tensor or a number
  Array input(std::size_t position);
  std::vector<Array> inputs(std::string_view name);  // without the tensors that are empty
  [[nodiscard]] const Array& result() const { return result_; }

  // Arguments broadcast, and are rounded to float first.
  Array map(kernels::Op op, std::initializer_list<Array> arguments);
  Array truth(const Array& array);
  // Keeps the reduced dimensions, with size 1.
  Array reduce(kernels::Reduction reduction, const Array& array, Dims dims);
  // Broadcasts and converts, as `copy_` does.
  void copy(const Array& from, const Array& to, bool is_piece = false);
  // `widths` has the room before and after each dimension, starting with the last.
  void pad(const Array& from, Array to, c10::IntArrayRef widths, double value);
  void finish(const Array& array) { copy(array, result_); }

  // A new row-major array of floats.
  Array temporary(c10::IntArrayRef sizes);
  // One whose dimensions lie in the same order as those of `model`.
  Array temporary_like(const Array& model, c10::IntArrayRef sizes) {
    return temporary(sizes, order_of(model));
  }
  // The last operand is the one that is written.
  void add(decltype(Task::work) work, std::int64_t elements, std::vector<Access> operands);

 private:
  // Dimensions, innermost first.
  using Order = c10::SmallVector<std::int64_t, kernels::kMaxRank>;

  static Order order_of(const Array& array);
  static Access access_in(const Order& order, const Array& array);

  [[nodiscard]] std::optional<ir::ValueId> find(std::string_view name) const;
  Array array_of(ir::ValueId id);
  Array temporary(c10::IntArrayRef sizes, const Order& order);
  void add_pointwise(PointwiseWork work, std::initializer_list<Array> arguments, const Array& to);
  void copy_bits(Array from, Array to, bool is_piece);
  bool redirect_last_task(const Array& from, const Array& to);

  Schedule& schedule_;
  const std::vector<Place>& places_;
  const ir::Node& node_;
  const c10::FunctionSchema& schema_;
  std::size_t first_task_;
  Array result_;
  bool accepted_ = true;
};

// One operator. A rule also serves its in-place form, whose name ends in an underscore.
struct Rule {
  std::string_view name;
  void (*build)(Builder& builder);
};

std::span<const Rule> pointwise_rules();
std::span<const Rule> reduction_rules();
std::span<const Rule> copy_rules();
std::span<const Rule> product_rules();

}  // namespace slipstream::passes
