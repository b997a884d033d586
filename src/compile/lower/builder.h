// What the rule for an operator uses to describe that operator as kernels.
#pragma once

#include <bitset>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "compile/lower/array.h"
#include "compile/lower/short_floats.h"
#include "compile/schedule.h"

namespace slipstream::compile {

using Dims = std::bitset<kernels::kMaxRank>;

// Where a tensor lies. Its sizes and strides are in its type.
struct Place {
  BufferId buffer = kNone;
  std::int64_t offset = 0;  // in bytes
};

// How a tensor came from another, by a border of zeros.
struct Padding {
  Array source;
  c10::DimVector widths;  // before and after each dimension, starting with the last
  std::size_t next_kernel = 0;
};

// What is known of the values that have been lowered so far.
struct Lowered {
  std::vector<Place> places;
  std::unordered_map<ir::ValueId, Padding> paddings;
  std::unordered_map<ir::ValueId, ir::ValueId>
      wrapped;  // the number that each such tensor stands for
};

// A rule may refuse at any point, and the node then stays a boxed call. It may also carry on after
// a refusal: every method stays safe to call, and what it adds is thrown away. Operands that do
// not broadcast are a refusal too, since ATen reads some as flat lists, whatever their sizes.
class Builder {
 public:
  Builder(Schedule& schedule, Lowered& lowered, const ir::Node& node,
          const c10::FunctionSchema& schema);

  // Applies the rule, with the conversions that floats of 16 bits need around it.
  void apply(void (*rule)(Builder& builder));

  // Returns whether the rule still stands.
  bool require(bool condition) { return accepted_ = accepted_ && condition; }
  [[nodiscard]] bool accepted() const { return accepted_; }

  // The operator's arguments, by their names in its schema. One that is missing reads as None.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] const c10::IValue& constant(std::string_view name) const;
  double number(std::string_view name, double otherwise);
  Array input(std::string_view name);  // a tensor or a number
  Array input(std::size_t position);
  Array complex_input(std::string_view name);                 // which may be a complex number too
  std::vector<Array> inputs(std::string_view name);           // without the tensors that are empty
  std::vector<Array> optional_inputs(std::string_view name);  // with a number for each None
  // Null unless the argument still is such a tensor, and its source is unchanged.
  [[nodiscard]] const Padding* zero_padding_of(std::string_view name) const;

  // A rule need not write the later results. It stands if nothing uses those that it leaves.
  [[nodiscard]] const Array& result(std::size_t index = 0) const { return results_[index]; }
  // Whether the operator gives this one, and not an undefined tensor.
  [[nodiscard]] bool gives(std::size_t index) const { return !results_[index].is_number(); }
  [[nodiscard]] std::size_t result_count() const { return results_.size(); }

  // The type that `map` and `reduce` compute in. It starts as that of the result, or for a truth
  // value as float32 unless an operand is float64.
  [[nodiscard]] c10::ScalarType domain() const { return domain_; }
  [[nodiscard]] bool is_real() const { return c10::isFloatingType(domain_); }
  void compute_in(c10::ScalarType domain) { domain_ = domain; }

  // The type of 16 bits that the rule's float32 stands for, if any.
  [[nodiscard]] std::optional<c10::ScalarType> widened_from() const { return widened_from_; }

  // Whether eager would convert it to the domain, and not compute in a wider type.
  [[nodiscard]] bool fits_domain(const Array& array) const;

  // Arguments broadcast, and are converted to the domain first.
  Array map(kernels::Op op, std::initializer_list<Array> arguments);
  Array truth(const Array& array);
  // Keeps the reduced dimensions, with size 1.
  Array reduce(kernels::Reduction reduction, const Array& array, Dims dims) {
    return reduce(ReduceWork{reduction}, array, dims);
  }
  // The work says what to give, and has no lines yet. Positions count in row-major order.
  Array reduce(ReduceWork work, const Array& array, Dims dims);
  // Makes the plan give up, and leave the operator to raise, if any of these truths holds.
  void forbid(const Array& truths);
  // Broadcasts and converts, as `copy_` does. After a copy to a result, `from` may be gone.
  void copy(const Array& from, const Array& to, bool is_piece = false);
  void finish(const Array& array) { copy(array, result()); }
  void finish_padded(const Array& from, c10::IntArrayRef widths, double value);

  // A new array in the domain: row-major, or with its dimensions in the same order as `model`.
  Array temporary(c10::IntArrayRef sizes);
  Array temporary_like(const Array& model, c10::IntArrayRef sizes) {
    return temporary(sizes, model.order(), domain_);
  }
  Array temporary(c10::IntArrayRef sizes, const Order& order, c10::ScalarType dtype);
  // The array itself if it is dense in that order and of that type, and otherwise such a copy.
  Array arranged(const Array& array, const Order& order, c10::ScalarType dtype);
  Array row_major(const Array& array);

  // The last operand is the one that is written.
  void add(decltype(Kernel::work) work, std::int64_t elements, std::vector<Access> operands);

 private:
  [[nodiscard]] std::optional<ir::ValueId> find(std::string_view name) const;
  Array array_of(ir::ValueId id, bool may_be_complex = false);
  Array given_as(ir::ValueId id, bool may_be_complex);
  Array widened(const Array& given);
  Array variable_number(ir::NumberId number, bool checked);
  void add_pointwise(PointwiseWork work, std::initializer_list<Array> arguments, const Array& to);
  Array wrapped(const Array& array, c10::ScalarType dtype);
  void add_reduction(ReduceWork work, const Access& from, const Access& to);
  void copy_bits(Array from, Array to, bool is_piece);
  bool redirect_last_kernel(const Array& from, const Array& to);

  Schedule& schedule_;
  Lowered& lowered_;
  const ir::Node& node_;
  const c10::FunctionSchema& schema_;
  std::size_t first_kernel_;
  c10::SmallVector<Array, 1> results_;
  c10::ScalarType domain_ = at::kFloat;
  ShortFloats short_floats_ = ShortFloats::Refused;
  std::optional<c10::ScalarType> widened_from_;
  bool accepted_ = true;
};

// Of arrays with at least two dimensions. `bias` is a dense row, or a number if there is none.
Array multiply_matrices(Builder& builder, const Array& left, const Array& right, const Array& bias);

void einsum(Builder& builder);
// Pads in any mode of `pad` but "constant".
void copy_with_border(Builder& builder, const Array& from, const Array& to, c10::IntArrayRef widths,
                      std::string_view mode);
Array raised(Builder& builder, const Array& x, double exponent);
Array log_sigmoid(Builder& builder, const Array& x);
// From one number for each channel to an array that broadcasts to `x`.
Array along_channels(Array array, const Array& x);
// As `gather`, and as `scatter_`.
Array gathered(Builder& builder, const Array& table, std::int64_t dim, const Array& index);
void assign_at(Builder& builder, const Array& table, std::int64_t dim, const Array& index,
               const Array& values);
// Those that the argument `dim` names, or all if there is none.
Dims named_dims(Builder& builder, const Array& x);
// Drops the reduced dimensions, unless that result keeps them.
Array without_reduced(Builder& builder, Array reduced, Dims dims, std::size_t result = 0);
Order row_major_order(std::int64_t rank);
Dims last_dims(const Array& x, std::int64_t count);
// How many elements a reduction along `dims` takes for each result.
double count_of(const Array& x, Dims dims);

// An array that is dense in `order`, as lines along `dims`. None if those are not neighbours there.
std::optional<kernels::Lines> lines_along(const Array& array, const Order& order, Dims dims);

// For the operators that one row of the table serves, in-place forms included.
struct Rule {
  std::string_view row;
  void (*build)(Builder& builder);
};

std::span<const Rule> pointwise_rules();
std::span<const Rule> arithmetic_rules();
std::span<const Rule> reduction_rules();
std::span<const Rule> norm_rules();
std::span<const Rule> copy_rules();
std::span<const Rule> index_rules();
std::span<const Rule> product_rules();
std::span<const Rule> convolution_rules();
std::span<const Rule> resample_rules();
std::span<const Rule> recurrent_rules();
std::span<const Rule> fourier_rules();
std::span<const Rule> loss_rules();
std::span<const Rule> gradient_rules();
// These take the place of the others where an operand or a result is complex.
std::span<const Rule> complex_rules();

}  // namespace slipstream::compile
