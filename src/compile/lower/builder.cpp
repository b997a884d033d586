#include "compile/lower/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/compute.h"

namespace slipstream::compile {
namespace {

using kernels::Format;
using kernels::Op;

// Loops in float64 and int64 use no wide vectors, so beyond these sizes ATen is faster.
constexpr std::int64_t kLargestWideLoop = 2048;
constexpr std::int64_t kLargestWideFunction = 128;
// How many kernels may lie between a padding and a convolution that looks through it.
constexpr std::size_t kFarthestPadding = 64;
// Each tensor of a list is a kernel, which takes time in the length of the list to plan.
constexpr std::size_t kLongestList = 128;

bool gives_truth(Op op) { return op >= Op::Less && op <= Op::Or; }
static_assert(static_cast<int>(Op::Or) - static_cast<int>(Op::Less) == 5);

Order row_major_order(std::int64_t rank) {
  Order order;
  while (rank-- > 0) order.push_back(rank);
  return order;
}

bool is_whole_number(double number) {
  return std::abs(number) < 0x1p53 && number == std::trunc(number);
}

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
  if (result().dtype == at::kDouble || result().dtype == at::kLong) domain_ = result().dtype;
  if (result().dtype != at::kBool) return;
  bool any_numbers = false;
  bool all_double = true;
  node.for_each_read(schedule.graph, [&](ir::ValueId id) {
    const ir::Value& value = schedule.graph[id];
    if (!is_tensor(value) || value.type.dtype == at::kBool) return;
    any_numbers = true;
    all_double &= value.type.dtype == at::kDouble;
  });
  if (any_numbers && all_double) domain_ = at::kDouble;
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
  require(result().dtype == at::kFloat && domain_ == at::kFloat);
  Array array = temporary({});
  add(NumberWork{.number = number, .checked = checked}, 1, {array.access()});
  return array;
}

Array Builder::array_of(ir::ValueId id) {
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
  if (!require(!scalar.isComplex())) return {};
  // A larger integer would be rounded twice on its way to a float.
  require(scalar.isFloatingPoint() || std::abs(scalar.toDouble()) < 0x1p53);
  Array number = scalar.toDouble();
  number.is_integer = !scalar.isFloatingPoint();
  return number;
}

Array Builder::temporary(c10::IntArrayRef sizes, const Order& order, c10::ScalarType dtype) {
  Array array;
  array.dtype = dtype;
  array.buffer = static_cast<BufferId>(schedule_.buffers.size());
  array.sizes.assign(sizes.begin(), sizes.end());
  array.strides.resize(sizes.size());
  std::int64_t bytes = array.item_size();
  for (const std::int64_t dim : order) {
    array.strides[dim] = std::exchange(bytes, bytes * sizes[dim]);
  }
  schedule_.buffers.push_back({kNone, static_cast<std::int32_t>(schedule_.storages.size()), bytes});
  schedule_.storages.emplace_back();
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
  const bool is_function = work.op > Op::Sqrt;
  require(work.domain == Format::Float ||
          to.elements() <= (is_function ? kLargestWideFunction : kLargestWideLoop));
  const Order order = to.order();
  require(std::ranges::count_if(to.sizes, [](std::int64_t size) { return size > 1; }) <=
          kernels::kMaxRank);
  std::vector<Access> operands;
  operands.reserve(arguments.size() + 1);
  for (const Array& argument : arguments) {
    require(format_of(argument.dtype).has_value());
    require(work.domain != Format::Int64 || is_whole_number(argument.number));
    work.constants[operands.size()] = argument.number;
    operands.push_back(argument.is_number() ? Access() : argument.expand(to.sizes).access(order));
  }
  operands.push_back(to.access(order));
  add(work, to.elements(), std::move(operands));
}

// Whether eager would convert it to the domain, and not compute in a wider type.
bool Builder::fits_domain(const Array& array) const {
  if (array.is_number() || domain_ == at::kDouble) return true;
  // A tensor with no dimensions counts as a number beside one that has some.
  if (array.rank() == 0 && result().rank() > 0 && result().dtype == at::kFloat) return true;
  return array.dtype != at::kDouble && (domain_ == at::kFloat || array.dtype != at::kFloat);
}

Array Builder::map(Op op, std::initializer_list<Array> arguments) {
  c10::DimVector sizes;
  const Array* largest = &result();
  require(domain_ != at::kLong || kernels::info(op).takes_integers);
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
  Array out = largest->sizes == sizes ? temporary_like(*largest, sizes) : temporary(sizes);
  out.is_truth = gives_truth(op);
  add_pointwise({.op = op, .domain = *format_of(domain_)}, arguments, out);
  return out;
}

Array Builder::truth(const Array& array) {
  if (array.is_number()) return array.number != 0 ? 1.0 : 0.0;
  return array.is_truth ? array : map(Op::NotEqual, {array, 0.0});
}

void Builder::forbid(const Array& truths) {
  require(domain_ == at::kFloat);
  const Array any = reduce(kernels::Reduction::Max, truths, Dims().set());
  add(kernels::Routine(kernels::Forbid()), 1, {any.access(), temporary({}).access()});
}

void Builder::copy(const Array& from, const Array& to, bool is_piece) {
  if (!require(!to.is_number() && to.buffer != kMisfit && from.buffer != kMisfit)) return;
  if (to.elements() == 0) return;
  const bool is_wide =
      (to.dtype == at::kDouble || to.dtype == at::kLong) && to.elements() <= kLargestWideLoop;
  const Array source = to.dtype == at::kBool ? truth(from) : from;
  if (!is_piece && redirect_last_kernel(source, to)) return;
  if (to.dtype != at::kFloat && to.dtype != at::kBool && !is_wide) {
    return copy_bits(from, to, is_piece);
  }
  const Format domain = *format_of(to.dtype == at::kBool ? domain_ : to.dtype);
  add_pointwise({.domain = domain, .is_piece = is_piece}, {source}, to);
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

// Loops can move any type as so many floats.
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
  if (schedule_.buffers[from.buffer].value != kNone) return false;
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
                              pointwise->domain == format_of(from.dtype)
                        : from.dtype == to.dtype && target.is_adjacent(to.item_size());
  if (!fits) return false;
  last.operands.back() = std::move(target);
  return true;
}

}  // namespace slipstream::compile
