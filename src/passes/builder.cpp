#include "passes/builder.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>

namespace slipstream::passes {
namespace {

using kernels::Format;
using kernels::Op;

constexpr std::int64_t kFloat = sizeof(float);

// ATen does better on a large reduction that is not along memory, and spreads a very long row over
// its threads.
constexpr std::int64_t kLargestRearranged = std::int64_t{1} << 13;
constexpr std::int64_t kLongestRow = std::int64_t{1} << 18;

std::optional<Format> format_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat: return Format::Float;
    case at::kBool: return Format::Bool;
    case at::kByte: return Format::UInt8;
    case at::kInt: return Format::Int32;
    case at::kLong: return Format::Int64;
    case at::kDouble: return Format::Double;
    default: return std::nullopt;
  }
}

bool gives_truth(Op op) { return op >= Op::Less && op <= Op::Or; }
static_assert(static_cast<int>(Op::Or) - static_cast<int>(Op::Less) == 5);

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

std::int64_t Array::elements() const { return c10::multiply_integers(sizes); }

Array Array::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
  Array view = *this;
  view.offset += start * strides[wrap(dim)];
  view.sizes[wrap(dim)] = length;
  return view;
}

Array Array::unsqueeze(std::int64_t dim) const {
  Array view = *this;
  const std::int64_t position = dim < 0 ? dim + rank() + 1 : dim;
  view.sizes.insert(view.sizes.begin() + position, 1);
  view.strides.insert(view.strides.begin() + position, 0);
  return view;
}

Array Array::squeeze(std::int64_t dim) const {
  Array view = *this;
  view.sizes.erase(view.sizes.begin() + wrap(dim));
  view.strides.erase(view.strides.begin() + wrap(dim));
  return view;
}

Array Array::transposed() const {
  Array view = *this;
  std::swap(view.sizes[rank() - 1], view.sizes[rank() - 2]);
  std::swap(view.strides[rank() - 1], view.strides[rank() - 2]);
  return view;
}

Array Array::expand(c10::IntArrayRef to) const {
  Array view = *this;
  view.sizes.assign(to.begin(), to.end());
  view.strides.assign(to.size(), 0);
  for (std::int64_t back = 1; back <= std::min(rank(), view.rank()); ++back) {
    if (sizes[rank() - back] != 1) view.strides[view.rank() - back] = strides[rank() - back];
  }
  return view;
}

Access Array::access() const {
  Access access{buffer, format_of(dtype).value_or(Format::UInt8), offset};
  for (std::int64_t dim = rank(); dim-- > 0;) access.add_outer({sizes[dim], strides[dim]});
  return access;
}

Builder::Builder(Schedule& schedule, const std::vector<Place>& places, const ir::Node& node,
                 const c10::FunctionSchema& schema, Place result)
    : schedule_(schedule),
      places_(places),
      node_(node),
      schema_(schema),
      first_task_(schedule.tasks.size()),
      result_(array_at(result, schedule.graph[node.outputs[0]].type)) {}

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
  for (const ir::ValueId item : schedule_.graph[*id].items) {
    if (schedule_.graph[item].type.numel() != 0) arrays.push_back(array_of(item));
  }
  return arrays;
}

Array Builder::array_of(ir::ValueId id) {
  const ir::Value& value = schedule_.graph[id];
  if (is_tensor(value)) {
    require(value.type.numel() != 0);
    return array_at(places_[id], value.type);
  }
  const c10::IValue& constant = value.constant;
  const bool wrapped = constant.isTensor() && constant.toTensor().defined();
  if (!require(wrapped || constant.isScalar())) return {};
  const c10::Scalar scalar = wrapped ? number_in(constant.toTensor()) : constant.toScalar();
  if (!require(!scalar.isComplex())) return {};
  // A larger integer would be rounded twice on its way to a float.
  require(scalar.isFloatingPoint() || std::abs(scalar.toDouble()) < 0x1p53);
  return scalar.toDouble();
}

Builder::Order Builder::order_of(const Array& array) {
  Order order;
  for (std::int64_t dim = array.rank(); dim-- > 0;) {
    const auto is_outer = [&](std::int64_t other) {
      return array.strides[other] > array.strides[dim];
    };
    order.insert(std::ranges::find_if(order, is_outer), dim);
  }
  return order;
}

Access Builder::access_in(const Order& order, const Array& array) {
  Access access{array.buffer, format_of(array.dtype).value_or(Format::UInt8), array.offset};
  for (const std::int64_t dim : order) access.add_outer({array.sizes[dim], array.strides[dim]});
  return access;
}

Array Builder::temporary(c10::IntArrayRef sizes, const Order& order) {
  Array array;
  array.buffer = static_cast<BufferId>(schedule_.buffers.size());
  array.sizes.assign(sizes.begin(), sizes.end());
  array.strides.resize(sizes.size());
  std::int64_t bytes = kFloat;
  for (const std::int64_t dim : order) {
    array.strides[dim] = std::exchange(bytes, bytes * sizes[dim]);
  }
  schedule_.buffers.push_back({kNone, static_cast<std::int32_t>(schedule_.storages.size()), bytes});
  schedule_.storages.emplace_back();
  return array;
}

Array Builder::temporary(c10::IntArrayRef sizes) {
  Order order;
  for (std::int64_t dim = std::ssize(sizes); dim-- > 0;) order.push_back(dim);
  return temporary(sizes, order);
}

void Builder::add(decltype(Task::work) work, std::int64_t elements, std::vector<Access> operands) {
  const std::size_t reads = operands.size() - 1;
  schedule_.tasks.push_back({std::move(work), elements, std::move(operands), reads});
}

// A task goes through its elements in the order in which its result lies in memory.
void Builder::add_pointwise(PointwiseWork work, std::initializer_list<Array> arguments,
                            const Array& to) {
  const Order order = order_of(to);
  std::vector<Access> operands;
  operands.reserve(arguments.size() + 1);
  for (const Array& argument : arguments) {
    require(format_of(argument.dtype).has_value());
    work.constants[operands.size()] = static_cast<float>(argument.number);
    operands.push_back(argument.is_number() ? Access()
                                            : access_in(order, argument.expand(to.sizes)));
  }
  operands.push_back(access_in(order, to));
  add(work, to.elements(), std::move(operands));
}

Array Builder::map(Op op, std::initializer_list<Array> arguments) {
  c10::DimVector sizes;
  const Array* largest = &result_;
  for (const Array& argument : arguments) {
    require(argument.dtype != at::kDouble);  // eager would compute in double
    if (argument.rank() > std::ssize(sizes)) {
      sizes.insert(sizes.begin(), argument.sizes.size() - sizes.size(), 1);
    }
    for (std::int64_t back = 1; back <= argument.rank(); ++back) {
      std::int64_t& size = *(sizes.end() - back);
      size = std::max(size, *(argument.sizes.end() - back));
    }
  }
  // Follow the result's layout, or failing that an argument's, so that the tasks can share a loop.
  for (const Array& argument : arguments) {
    if (largest->sizes != sizes) largest = &argument;
  }
  Array out = largest->sizes == sizes ? temporary_like(*largest, sizes) : temporary(sizes);
  out.is_truth = gives_truth(op);
  add_pointwise({.op = op}, arguments, out);
  return out;
}

Array Builder::truth(const Array& array) {
  if (array.is_number()) return array.number != 0 ? 1.0 : 0.0;
  return array.is_truth ? array : map(Op::NotEqual, {array, 0.0});
}

Array Builder::reduce(kernels::Reduction reduction, const Array& array, Dims dims) {
  if (!require(!array.is_number() && array.dtype != at::kDouble)) return array;
  Order order;
  Order kept;
  c10::DimVector sizes = array.sizes;
  std::int64_t width = 1;
  for (const std::int64_t dim : order_of(array)) {
    (dims[dim] ? order : kept).push_back(dim);
    if (dims[dim]) width *= std::exchange(sizes[dim], 1);
  }
  const Access row = access_in(order, array);
  const Access rows = access_in(kept, array);
  order.append(kept);
  require(width <= kLongestRow);

  Array source = array;
  std::int64_t stride = rows.extents.empty() ? width : rows.extents[0].stride / kFloat;
  if (!row.is_adjacent_floats() || rows.extents.size() > 1) {
    const bool along_memory = !row.extents.empty() &&
                              std::cmp_equal(row.extents[0].stride, c10::elementSize(array.dtype));
    require(along_memory || array.elements() <= kLargestRearranged);
    source = temporary(array.sizes, order);
    add_pointwise({}, {array}, source);
    stride = width;
  }
  Array out = temporary(sizes, order);
  out.is_truth = array.is_truth && reduction >= kernels::Reduction::Max;
  const kernels::Rows shape{.count = out.elements(), .width = width, .stride = stride};
  add(ReduceWork{reduction, shape}, array.elements(),
      {access_in(order, source), access_in(order, out)});
  return out;
}

void Builder::copy(const Array& from, const Array& to, bool is_piece) {
  if (!accepted_ || to.elements() == 0) return;
  if (to.dtype != at::kFloat && to.dtype != at::kBool) return copy_bits(from, to, is_piece);
  const Array source = to.dtype == at::kBool ? truth(from) : from;
  if (is_piece || !redirect_last_task(source, to)) {
    add_pointwise({.is_piece = is_piece}, {source}, to);
  }
}

void Builder::pad(const Array& from, Array to, c10::IntArrayRef widths, double value) {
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
}

// Loops cannot compute in other types, but can move them as so many floats.
void Builder::copy_bits(Array from, Array to, bool is_piece) {
  const auto item = static_cast<std::int64_t>(c10::elementSize(to.dtype));
  const bool is_zero = from.is_number() && from.number == 0 && !std::signbit(from.number);
  if (!require(item % kFloat == 0 && (is_zero || (!from.is_number() && from.dtype == to.dtype)))) {
    return;
  }
  for (Array* array : {&from, &to}) {
    array->dtype = at::kFloat;
    array->sizes.push_back(item / kFloat);
    array->strides.push_back(kFloat);
  }
  add_pointwise({.is_piece = is_piece}, {from}, to);
}

// Lets the task that has just made `from` write to `to` in its place.
bool Builder::redirect_last_task(const Array& from, const Array& to) {
  if (schedule_.tasks.size() == first_task_ || from.is_number()) return false;
  if (schedule_.buffers[from.buffer].value != kNone) return false;
  Task& last = schedule_.tasks.back();
  const Order order = order_of(to);
  if (last.operands.back() != access_in(order, from.expand(to.sizes))) return false;
  Access target = access_in(order, to);
  if (!std::holds_alternative<PointwiseWork>(last.work) && !target.is_adjacent_floats()) {
    return false;
  }
  last.operands.back() = std::move(target);
  return true;
}

}  // namespace slipstream::passes
