#include "compile/lower/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/compute.h"

namespace slipstream::compile {
namespace {

using kernels::Format;
using kernels::Op;

// Integers of one or two bytes are widened to four, so beyond this ATen's arithmetic is faster.
constexpr std::int64_t kLargestNarrowLoop = 1 << 14;
// How many kernels may lie between a padding and a convolution that looks through it.
constexpr std::size_t kFarthestPadding = 64;
// Each tensor of a list is a kernel, which takes time in the length of the list to plan.
constexpr std::size_t kLongestList = 128;

bool gives_truth(Op op) { return op >= Op::Less && op <= Op::Or; }
static_assert(static_cast<int>(Op::Or) - static_cast<int>(Op::Less) == 5);

// Whether a number can stand in the type as it is, or for a real type once it is rounded.
bool holds(c10::ScalarType dtype, double number) {
  if (c10::isFloatingType(dtype) || dtype == at::kBool) return true;
  const auto bits = static_cast<int>(8 * c10::elementSize(dtype));
  const double end = std::ldexp(1, dtype == at::kByte ? bits : std::min(bits - 1, 53));
  return number == std::trunc(number) && number < end && number >= (dtype == at::kByte ? 0 : -end);
}

bool is_narrow(c10::ScalarType dtype) {
  return dtype == at::kByte || dtype == at::kChar || dtype == at::kShort;
}

// Whether its result may be out of its arguments' range.
bool may_wrap(Op op) {
  return op <= Op::Mul || op == Op::ShiftLeft || op == Op::MulAdd || op == Op::Quotient;
}

Format domain_for(c10::ScalarType dtype) { return info(*format_of(dtype)).domain; }

Array array_at(Place place, const ir::TensorType& type) {
  Array array;
  array.buffer = place.buffer;
  array.offset = place.offset;
  array.dtype = type.dtype;
  array.sizes = type.sizes;
  array.strides = type.strides;
  const auto item = static_cast<std::int64_t>(c10::elementSize(type.dtype));
  for (std::int64_t& stride : array.strides) stride *= item;
  array.is_truth = type.dtype == at::kBool;
  return array;
}

}  // namespace

Order row_major_order(std::int64_t rank) {
  Order order;
  while (rank-- > 0) order.push_back(rank);
  return order;
}

Builder::Builder(Schedule& schedule, Lowered& lowered, const ir::Node& node,
                 const c10::FunctionSchema& schema)
    : schedule_(schedule),
      lowered_(lowered),
      node_(node),
      schema_(schema),
      first_kernel_(schedule.kernels.size()) {
  for (const ir::ValueId id : node.outputs) {
    const ir::Value& value = schedule.graph[id];
    results_.push_back(is_tensor(value) ? array_at(lowered.places[id], value.type) : Array());
  }
  if (result().dtype != at::kBool) {
    if (format_of(result().dtype) && !is_short_float(result().dtype)) domain_ = result().dtype;
    return;
  }
  node.for_each_read(schedule.graph, [&](ir::ValueId id) {
    const ir::Value& value = schedule.graph[id];
    if (is_tensor(value) && value.type.dtype == at::kDouble) domain_ = at::kDouble;
  });
}

std::optional<ir::ValueId> Builder::find(std::string_view name) const {
  for (std::size_t i = 0; i < node_.inputs.size(); ++i) {
    if (schema_.arguments()[i].name() == name) return node_.inputs[i];
  }
  return std::nullopt;
}

bool Builder::has(std::string_view name) const {
  const std::optional<ir::ValueId> id = find(name);
  if (!id) return false;
  const ir::Value& value = schedule_.graph[*id];
  if (value.kind != ir::ValueKind::Constant) return true;
  return value.constant.isTensor() ? value.constant.toTensor().defined() : !value.constant.isNone();
}

const c10::IValue& Builder::constant(std::string_view name) const {
  static const c10::IValue none;
  const std::optional<ir::ValueId> id = find(name);
  return id ? schedule_.graph[*id].constant : none;
}

double Builder::number(std::string_view name, double otherwise) {
  if (!has(name)) return otherwise;
  const Array array = input(name);
  require(array.is_number());
  return array.number;
}

Array Builder::input(std::string_view name) {
  const std::optional<ir::ValueId> id = find(name);
  require(id.has_value());
  return id ? array_of(*id) : Array();
}

Array Builder::input(std::size_t position) {
  return require(position < node_.inputs.size()) ? array_of(node_.inputs[position]) : Array();
}

Array Builder::complex_input(std::string_view name) {
  const std::optional<ir::ValueId> id = find(name);
  return require(id.has_value()) ? array_of(*id, true) : Array();
}

std::vector<Array> Builder::inputs(std::string_view name) {
  std::vector<Array> arrays;
  const std::optional<ir::ValueId> id = find(name);
  if (!id || !require(schedule_.graph[*id].kind == ir::ValueKind::List)) return arrays;
  if (!require(schedule_.graph[*id].items.size() <= kLongestList)) return arrays;
  for (const ir::ValueId item : schedule_.graph[*id].items) {
    if (schedule_.graph[item].type.numel() != 0) arrays.push_back(array_of(item));
  }
  return arrays;
}

std::vector<Array> Builder::optional_inputs(std::string_view name) {
  std::vector<Array> arrays;
  const std::optional<ir::ValueId> id = find(name);
  if (!id || !require(schedule_.graph[*id].kind == ir::ValueKind::List)) return arrays;
  for (const ir::ValueId item : schedule_.graph[*id].items) {
    const ir::Value& value = schedule_.graph[item];
    const bool is_given =
        is_tensor(value) || (value.constant.isTensor() && value.constant.toTensor().defined());
    require(is_given == is_tensor(value));
    arrays.push_back(is_given ? array_of(item) : Array());
  }
  return arrays;
}

const Padding* Builder::zero_padding_of(std::string_view name) const {
  const std::optional<ir::ValueId> id = find(name);
  const auto found = lowered_.paddings.find(id.value_or(kNone));
  if (found == lowered_.paddings.end()) return nullptr;
  const Padding& padding = found->second;
  bool intact = first_kernel_ - padding.next_kernel <= kFarthestPadding;
  for (std::size_t kernel = padding.next_kernel; intact && kernel < first_kernel_; ++kernel) {
    schedule_.for_each_storage(schedule_.kernels[kernel], [&](std::int32_t storage, bool written) {
      intact &= !written || (storage != schedule_.graph[*id].storage &&
                             storage != schedule_.buffers[padding.source.buffer].storage);
    });
  }
  return intact ? &padding : nullptr;
}

Array Builder::variable_number(ir::NumberId number, bool checked) {
  require(result().dtype == domain_ && is_real() && !(checked && widened_from_));
  Array array = temporary({});
  array.is_variable = true;
  add(NumberWork{.number = number, .checked = checked}, 1, {array.access()});
  return array;
}

Array Builder::array_of(ir::ValueId id, bool may_be_complex) {
  const Array array = given_as(id, may_be_complex);
  return widened_from_ ? widened(array) : array;
}

Array Builder::given_as(ir::ValueId id, bool may_be_complex) {
  const auto wraps = lowered_.wrapped.find(id);
  const ir::Value& value = schedule_.graph[wraps == lowered_.wrapped.end() ? id : wraps->second];
  if (value.number != ir::kNoNumber)
    return variable_number(value.number, wraps == lowered_.wrapped.end());
  if (is_tensor(value)) {
    require(value.type.numel() != 0);
    return array_at(lowered_.places[id], value.type);
  }
  const c10::IValue& constant = value.constant;
  const bool wrapped = constant.isTensor() && constant.toTensor().defined();
  if (!require(wrapped || constant.isScalar())) return {};
  const c10::Scalar scalar = wrapped ? ir::number_in(constant.toTensor()) : constant.toScalar();
  if (scalar.isComplex()) {
    require(may_be_complex);
    Array number = scalar.toComplexDouble().real();
    number.imaginary = scalar.toComplexDouble().imag();
    return number;
  }
  // A larger integer would be rounded twice on its way to a float.
  require(scalar.isFloatingPoint() || std::abs(scalar.toDouble()) < 0x1p53);
  Array number = scalar.toDouble();
  number.is_integer = !scalar.isFloatingPoint();
  return number;
}

Array Builder::temporary(c10::IntArrayRef sizes, const Order& order, c10::ScalarType dtype) {
  Array array;
  array.dtype = dtype;
  array.sizes.assign(sizes.begin(), sizes.end());
  array.strides.resize(sizes.size());
  std::int64_t bytes = array.item_size();
  for (const std::int64_t dim : order) {
    array.strides[dim] = std::exchange(bytes, bytes * sizes[dim]);
  }
  array.buffer = schedule_.add_buffer(bytes);
  return array;
}

Array Builder::temporary(c10::IntArrayRef sizes) {
  return temporary(sizes, row_major_order(std::ssize(sizes)), domain_);
}

Array Builder::arranged(const Array& array, const Order& order, c10::ScalarType dtype) {
  if (!require(!array.is_number())) return temporary(array.sizes, order, dtype);
  if (array.dtype == dtype && array.access(order).is_adjacent(array.item_size())) return array;
  const Array copied = temporary(array.sizes, order, dtype);
  copy(array, copied);
  return copied;
}

Array Builder::row_major(const Array& array) {
  return arranged(array, row_major_order(array.rank()), array.dtype);
}

void Builder::add(decltype(Kernel::work) work, std::int64_t elements,
                  std::vector<Access> operands) {
  require(std::ranges::count(operands, kMisfit, &Access::buffer) == 0);
  const std::size_t reads = operands.size() - 1;
  schedule_.kernels.push_back({std::move(work), elements, std::move(operands), reads});
}

// A kernel goes through its elements in the order in which its result lies in memory.
void Builder::add_pointwise(PointwiseWork work, std::initializer_list<Array> arguments,
                            const Array& to) {
  const Order order = to.order();
  require(std::ranges::count_if(to.sizes, [](std::int64_t size) { return size > 1; }) <=
          kernels::kMaxRank);
  std::vector<Access> operands;
  operands.reserve(arguments.size() + 1);
  for (const Array& argument : arguments) {
    require(format_of(argument.dtype).has_value());
    work.constants[operands.size()] = argument.number;
    operands.push_back(argument.is_number() ? Access() : argument.expand(to.sizes).access(order));
  }
  operands.push_back(to.access(order));
  add(work, to.elements(), std::move(operands));
}

bool Builder::fits_domain(const Array& array) const {
  if (array.is_number()) return holds(domain_, array.number);
  if (!format_of(array.dtype)) return false;
  // A tensor with no dimensions counts as a number beside one that has some.
  if (array.rank() == 0 && result().rank() > 0 && result().dtype == at::kFloat && is_real())
    return true;
  return array.dtype == domain_ || c10::promoteTypes(array.dtype, domain_) == domain_;
}

// The low bits of an array of int32, as a narrower type.
Array Builder::wrapped(const Array& array, c10::ScalarType dtype) {
  const auto apply = [&](Op op, const Array& x, double number, c10::ScalarType to) {
    Array out = temporary(x.sizes, x.order(), to);
    add_pointwise({.op = op, .domain = Format::Int32}, {x, number}, out);
    return out;
  };
  if (dtype == at::kByte) return apply(Op::BitAnd, array, 0xFF, dtype);
  const double spare = dtype == at::kChar ? 24 : 16;
  return apply(Op::ShiftRight, apply(Op::ShiftLeft, array, spare, at::kInt), spare, dtype);
}

Array Builder::map(Op op, std::initializer_list<Array> arguments) {
  c10::DimVector sizes;
  const Array* largest = &result();
  require(info(op).works_in(domain_for(domain_)));
  for (const Array& argument : arguments) {
    require(fits_domain(argument));
    if (argument.rank() > std::ssize(sizes)) {
      sizes.insert(sizes.begin(), argument.sizes.size() - sizes.size(), 1);
    }
    for (std::int64_t back = 1; back <= argument.rank(); ++back) {
      std::int64_t& size = *(sizes.end() - back);
      size = std::max(size, *(argument.sizes.end() - back));
    }
  }
  // Follow the result's layout, or failing that an argument's, so that the kernels can share a
  // loop.
  for (const Array& argument : arguments) {
    if (largest->sizes != sizes) largest = &argument;
  }
  const bool wraps = is_narrow(domain_) && may_wrap(op);
  Array out = temporary(
      sizes, largest->sizes == sizes ? largest->order() : row_major_order(std::ssize(sizes)),
      wraps ? at::kInt : domain_);
  require(!is_narrow(domain_) || out.elements() <= kLargestNarrowLoop);
  out.is_truth = gives_truth(op);
  add_pointwise({.op = op, .domain = domain_for(domain_)}, arguments, out);
  return wraps ? wrapped(out, domain_) : out;
}

Array Builder::truth(const Array& array) {
  if (array.is_number()) return array.number != 0 ? 1.0 : 0.0;
  return array.is_truth ? array : map(Op::NotEqual, {array, 0.0});
}

void Builder::forbid(const Array& truths) {
  const Array any = reduce(kernels::Reduction::Max, truths, Dims().set());
  add(kernels::Routine(kernels::Forbid{domain_for(domain_)}), 1,
      {any.access(), temporary({}).access()});
}

void Builder::copy(const Array& from, const Array& to, bool is_piece) {
  if (!require(!to.is_number() && to.buffer != kMisfit && from.buffer != kMisfit)) return;
  if (to.elements() == 0) return;
  if (!format_of(to.dtype)) return copy_bits(from, to, is_piece);
  Array source = to.dtype == at::kBool ? truth(from) : from;
  if (source.is_number()) {
    require(holds(to.dtype, source.number));
    if (is_short_float(to.dtype)) source = rounded_to(to.dtype, source.number);
  } else if (is_short_float(to.dtype) && source.dtype != to.dtype && source.item_size() > 1) {
    return add_pointwise({.op = rounding_to(to.dtype), .is_piece = is_piece}, {source}, to);
  } else if (is_narrow(to.dtype) && source.dtype != to.dtype && !source.is_truth) {
    // ATen takes a float64 to a byte by way of int64.
    require(source.dtype != at::kDouble);
    source = wrapped(source, to.dtype);
  }
  if (!is_piece && redirect_last_kernel(source, to)) return;
  // A truth value is best taken in the domain that it was made in.
  const bool keeps_domain = to.dtype == at::kBool && !source.is_number() && format_of(source.dtype);
  add_pointwise(
      {.domain = domain_for(keeps_domain ? source.dtype : to.dtype), .is_piece = is_piece},
      {source}, to);
}

void Builder::finish_padded(const Array& from, c10::IntArrayRef widths, double value) {
  Array to = result();
  for (std::int64_t pair = std::ssize(widths) / 2; pair-- > 0;) {
    const std::int64_t dim = to.rank() - 1 - pair;
    const std::int64_t before = widths[2 * pair];
    const std::int64_t after = widths[2 * pair + 1];
    const std::int64_t size = to.sizes[dim];
    copy(value, to.narrow(dim, 0, before), true);
    copy(value, to.narrow(dim, size - after, after), true);
    to = to.narrow(dim, before, size - before - after);
  }
  copy(from, to, true);
  if (accepted_ && value == 0) {
    lowered_.paddings[node_.outputs[0]] = {from, c10::DimVector(widths), schedule_.kernels.size()};
  }
}

// Loops can move a type that has no format as so many floats.
void Builder::copy_bits(Array from, Array to, bool is_piece) {
  const std::int64_t item = to.item_size();
  const bool is_zero = from.is_number() && from.number == 0 && !std::signbit(from.number);
  if (!require(item % kFloatBytes == 0 &&
               (is_zero || (!from.is_number() && from.dtype == to.dtype)))) {
    return;
  }
  for (Array* array : {&from, &to}) {
    array->dtype = at::kFloat;
    array->sizes.push_back(item / kFloatBytes);
    array->strides.push_back(kFloatBytes);
  }
  add_pointwise({.is_piece = is_piece}, {from}, to);
}

// Lets the kernel that has just made `from` write to `to` in its place.
bool Builder::redirect_last_kernel(const Array& from, const Array& to) {
  if (schedule_.kernels.size() == first_kernel_ || from.is_number()) return false;
  if (schedule_.buffers[from.buffer].value != kNone || !format_of(from.dtype)) return false;
  // A rule may go on reading `from` after it has copied it to another temporary.
  if (schedule_.buffers[to.buffer].value == kNone) return false;
  Kernel& last = schedule_.kernels.back();
  if (std::holds_alternative<NumberWork>(last.work)) return false;
  const Order order = to.order();
  if (last.operands.back() != from.expand(to.sizes).access(order)) return false;
  Access target = to.access(order);
  const auto* pointwise = std::get_if<PointwiseWork>(&last.work);
  const bool fits = pointwise != nullptr
                        ? !pointwise->is_piece &&
                              (from.dtype == to.dtype || to.dtype == at::kBool) &&
                              pointwise->domain == domain_for(from.dtype)
                        : from.dtype == to.dtype && target.is_adjacent(to.item_size());
  if (!fits) return false;
  last.operands.back() = std::move(target);
  return true;
}

}  // namespace slipstream::compile
