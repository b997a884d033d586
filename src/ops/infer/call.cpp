#include "ops/infer/call.h"

#include <algorithm>
#include <cstdlib>

namespace slipstream::ops::infer {
namespace {

// Sets of dimensions are words, and a result may have twice the rank of an operand.
constexpr std::int64_t kMostDims = 24;
// Beyond these, arithmetic on sizes could overflow, here or in PyTorch.
constexpr std::int64_t kMostInList = std::int64_t{1} << 31;
constexpr double kMostElements = 0x1p48;

// Whether an argument's value has no say in sizes.
bool takes_any_number(const c10::Argument& argument) {
  const c10::Type* type = argument.type().get();
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType)
    type = type->containedTypes()[0].get();
  return type->kind() == c10::TypeKind::NumberType || type->kind() == c10::TypeKind::TensorType ||
         type->kind() == c10::TypeKind::FloatType;
}

bool has_sane_sizes(const TensorType& type) {
  double elements = 1;
  for (const std::int64_t size : type.sizes) {
    if (size < 0) return false;
    elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  return elements < kMostElements;
}

}  // namespace

Verdict Call::run(TypeFunction* function) {
  if (!survey()) return Verdict::Unknown;
  function(*this);
  if (!failed() && in_place()) write_first_operand();
  for (std::size_t index = first_; index < results_.size(); ++index) {
    if (!has_sane_sizes(results_[index].type)) unknown();
  }
  return verdict_;
}

void Call::delegate(TypeFunction* function, std::span<const Operand> operands) {
  Call inner(op_, operands, modes_, results_);
  function(inner);
  if (!inner.failed() && in_place()) {
    inner.write_first_operand();
    results_.pop_back();
  }
  if (inner.failed()) settle(inner.verdict_);
}

bool Call::survey() {
  bool requires_grad = false;
  bool has_inference = false;
  const auto admits = [&](const Operand& operand, std::size_t position) {
    requires_grad |= operand.requires_grad;
    has_inference |= operand.is_inference;
    if (operand.is_number && !operand.has_value)
      return takes_any_number(op_.schema().arguments()[position]);
    return operand.is_ordinary && operand.rank() <= kMostDims;
  };
  for (std::size_t position = 0; position < size(); ++position) {
    const Operand& operand = operands_[position];
    if (!admits(operand, position)) return false;
    if (operand.kind == Operand::Kind::List) {
      for (const Operand& each : std::span(operand.items, operand.count)) {
        if (!admits(each, position)) return false;
      }
    } else if (is_list(position)) {
      for (const c10::IValue& each : operand.boxed->toListRef()) {
        if (!each.isInt() && !admits(Operand::constant(each), position)) return false;
      }
    } else if (operand.is_none() &&
               op_.schema().arguments()[position].type()->kind() == c10::TypeKind::TensorType) {
      return false;  // an undefined tensor
    }
  }
  differentiated_ = requires_grad && modes_.grad_enabled;
  // Autograd refuses to save an inference tensor, and only its formulas say which ones it saves.
  return !(differentiated_ && has_inference);
}

bool Call::is_list(std::size_t position) const {
  const Operand& operand = (*this)[position];
  return operand.kind == Operand::Kind::List ||
         (operand.kind == Operand::Kind::Constant && operand.boxed->isList());
}

std::size_t Call::count(std::size_t position) const {
  if (!is_list(position)) return 0;
  const Operand& list = operands_[position];
  return list.kind == Operand::Kind::List ? list.count : list.boxed->toListRef().size();
}

Operand Call::item(std::size_t position, std::size_t index) const {
  const Operand& list = operands_[position];
  if (list.kind == Operand::Kind::List) return list.items[index];
  return Operand::constant(list.boxed->toListRef()[index]);
}

std::string_view Call::text(std::size_t position) const {
  const Operand& operand = (*this)[position];
  return operand.kind == Operand::Kind::Constant ? operand.boxed->toStringView() : "";
}

double Call::real(const Operand& number) {
  if (number.has_value)
    return number.dtype == c10::kDouble ? number.real : static_cast<double>(number.integer);
  unknown();
  return 1;
}

Dtype Call::dtype(std::size_t position, Dtype if_none) {
  const Dtype given = has(position) ? static_cast<Dtype>(integer(position)) : if_none;
  if (is_in(given, kAnyDtype)) return given;
  unknown();
  return c10::kFloat;
}

Dtype Call::options(std::size_t first, Dtype if_none) {
  if (static_cast<c10::Layout>(integer(first + 1)) != c10::kStrided || flag(first + 3)) unknown();
  expect_cpu(first + 2);
  return dtype(first, if_none);
}

void Call::expect_cpu(std::size_t position) {
  if (has(position) && operands_[position].boxed->toDevice() != c10::Device(c10::kCPU)) unknown();
}

Dims Call::integers(std::size_t position) {
  const Operand& operand = (*this)[position];
  Dims values;
  const auto add = [&](std::int64_t value) {
    const bool is_modest = value > -kMostInList && value < kMostInList;
    if (!is_modest) unknown();
    values.push_back(is_modest ? value : 1);
  };
  if (operand.kind == Operand::Kind::List) {
    for (const Operand& each : std::span(operand.items, operand.count)) add(each.integer);
  } else if (operand.kind == Operand::Kind::Constant) {
    for (const c10::IValue& each : operand.boxed->toListRef())
      add(each.isBool() ? each.toBool() : each.toInt());
  } else if (operand.is_number) {
    add(operand.integer);
  }
  return values;
}

std::int64_t Call::wrap(std::int64_t dim, std::int64_t rank) {
  rank = std::max<std::int64_t>(rank, 1);
  if (dim >= -rank && dim < rank) return dim < 0 ? dim + rank : dim;
  raises();
  return 0;
}

std::uint64_t Call::dim_set(std::size_t position, std::int64_t rank) {
  std::uint64_t set = 0;
  for (const std::int64_t dim : integers(position)) {
    const std::uint64_t bit = std::uint64_t{1} << wrap(dim, rank);
    if ((set & bit) != 0) raises();
    set |= bit;
  }
  return set;
}

Result& Call::fresh(Dtype dtype) {
  expect(dtype, kAnyDtype);
  Result& result = results_.emplace_back();
  result.type.dtype = dtype;
  result.type.keys = modes_.inference ? kInferenceKeys : kNormalKeys;
  result.type.requires_grad = differentiated_ && is_in(dtype, kInexact);
  // A composite may return a view of a temporary, which is locked if grad mode is off.
  result.lineage = modes_.grad_enabled ? Lineage::Writable : Lineage::Unknown;
  return result;
}

Result& Call::fresh(Dtype dtype, Ints sizes, Format format) {
  Result& result = fresh(dtype);
  if (!has_rank_for(format, sizes.size())) {
    raises();
    format = Format::Contiguous;
  }
  set_dims(result.type.sizes, sizes);
  set_strides(result.type.strides, sizes, format);
  return result;
}

Result& Call::fresh(const Strided& layout) {
  Result& result = fresh(layout.dtype);
  set_dims(result.type.sizes, layout.sizes);
  set_dims(result.type.strides, layout.strides);
  return result;
}

Result& Call::fresh_like(const Strided& x, Dtype dtype, Format format) {
  if (format != Format::Preserve) return fresh(dtype, x.sizes, format);
  Result& result = fresh(dtype);
  set_dims(result.type.sizes, x.sizes);
  set_preserved_strides(result.type.strides, x);
  return result;
}

Result& Call::alias(Result::Kind kind, const Operand& x, std::size_t position, std::size_t index) {
  if (!x.is_tensor()) unknown();
  Result& result = results_.emplace_back();
  result.type.dtype = x.dtype;
  result.type.keys = x.is_inference ? kInferenceKeys : kNormalKeys;
  set_dims(result.type.sizes, x.sizes);
  set_dims(result.type.strides, x.strides);
  result.offset = x.is_tensor() ? x.offset : 0;
  result.kind = kind;
  result.operand = static_cast<std::uint16_t>(position);
  result.item = static_cast<std::uint32_t>(index);
  return result;
}

Result& Call::view(std::size_t position, std::size_t index) {
  const Operand& x = is_list(position) ? item(position, index) : operands_[position];
  Result& result = alias(Result::Kind::View, x, position, index);
  if (modes_.bare || x.is_inference) return result;
  // Without grad mode, a view takes `requires_grad` from the tensor that owns the memory.
  if (x.requires_grad && !modes_.grad_enabled && x.lineage == Lineage::Unknown && !in_place())
    unknown();
  result.type.requires_grad = x.requires_grad;
  result.lineage = x.lineage == Lineage::Owner ? Lineage::Writable : x.lineage;
  if (!modes_.grad_enabled && x.lineage != Lineage::Unknown) result.lineage = Lineage::Locked;
  return result;
}

Result& Call::untracked_view(std::size_t position) {
  Result& result = alias(Result::Kind::View, operands_[position], position, 0);
  result.type.requires_grad = differentiated_;
  result.lineage = Lineage::Owner;
  return result;
}

Result& Call::same(std::size_t position, std::size_t index) {
  const Operand& x = is_list(position) ? item(position, index) : operands_[position];
  Result& result = alias(Result::Kind::Same, x, position, index);
  result.type.requires_grad = x.requires_grad;
  result.lineage = x.lineage;
  return result;
}

void Call::number(Dtype kind) {
  Result& result = results_.emplace_back();
  result.kind = Result::Kind::Number;
  result.type.dtype = kind;
}

void Call::check_overlap(const Operand& other) {
  const Operand& self = operands_[0];
  if (other.storage != self.storage || other.numel() == 0) return;
  if (other.dtype != self.dtype) return unknown();
  const std::int64_t end = self.offset + extent_of(self);
  const std::int64_t other_end = other.offset + extent_of(other);
  if (end <= other.offset || other_end <= self.offset) return;
  if (overlap_ != Overlap::Elementwise) return unknown();
  // PyTorch looks no further at tensors that have gaps.
  if (!is_dense(self) || !is_dense(other)) return;
  if (self.offset != other.offset || end != other_end || !same_dims(self.strides, other.strides))
    raises();
}

void Call::write_first_operand() {
  if (!writes_) return;
  const Operand& self = operands_[0];
  if (self.is_inference && !modes_.inference) return unknown();
  if (differentiated_ && self.lineage == Lineage::Unknown) return unknown();
  if (differentiated_ && self.lineage == Lineage::Locked) return raises();
  Result& result = results_.back();
  if (result.kind == Result::Kind::Same) return;
  if (op_.is(Reshapes)) {
    result.kind = Result::Kind::Same;
    result.type.requires_grad = self.requires_grad;
    result.lineage = self.lineage;
    return;
  }
  if (!same_dims(result.type.sizes, self.sizes) || !c10::canCast(result.type.dtype, self.dtype))
    return raises();
  if (overlap_ != Overlap::Harmless && is_expanded(self))
    return overlap_ == Overlap::Elementwise ? raises() : unknown();
  if (self.storage != Operand::kApart && self.numel() != 0) {
    for (std::size_t position = 1; position < size(); ++position) {
      check_overlap(operands_[position]);
      for (std::size_t index = 0; index < count(position); ++index)
        check_overlap(item(position, index));
    }
  }
  if (differentiated_ && !is_in(self.dtype, kInexact)) return unknown();
  results_.pop_back();
  same().type.requires_grad |= differentiated_;
}

}  // namespace slipstream::ops::infer
