// Operators that read or write at positions which a tensor holds.
#include <algorithm>
#include <bit>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// Where the tensors of `x[:, i, j]` put their dimensions in the result.
struct Subscript {
  Dims picked;              // the sizes of the broadcast index tensors
  std::uint64_t dims = 0;   // of `x`, that they index
  std::int64_t before = 0;  // how many of the result's dimensions come before theirs
  Temporary source;         // `x` with the result's sizes, and a stride of 0 for those
};

std::optional<Subscript> subscript_of(Call& call) {
  const Operand& self = call[0];
  const auto count = static_cast<std::int64_t>(call.count(1));
  Subscript subscript;
  bool picks_from_nothing = false;
  for (std::int64_t dim = 0; dim < count; ++dim) {
    const Operand index = call.item(1, dim);
    if (index.is_none()) continue;
    call.expect(index.dtype, kIndices);  // a mask's count depends on its data
    if (dim >= self.rank() || !broadcast_with(subscript.picked, index.sizes)) {
      call.raises();
      break;
    }
    picks_from_nothing |= self.sizes[dim] == 0;
    subscript.dims |= std::uint64_t{1} << dim;
  }
  if (subscript.dims == 0 || picks_from_nothing || count > self.rank()) call.unknown();
  if (call.failed()) return std::nullopt;
  // They stay in place if they are adjacent, and otherwise come first.
  const int first = std::countr_zero(subscript.dims);
  if (std::has_single_bit((subscript.dims >> first) + 1)) subscript.before = first;
  Temporary& source = subscript.source;
  for (std::int64_t dim = 0; dim < self.rank(); ++dim) {
    if ((subscript.dims >> dim & 1) != 0) continue;
    source.sizes.push_back(self.sizes[dim]);
    source.strides.push_back(self.strides[dim]);
  }
  source.sizes.insert(source.sizes.begin() + subscript.before, subscript.picked.begin(),
                      subscript.picked.end());
  source.strides.insert(source.strides.begin() + subscript.before, subscript.picked.size(), 0);
  return subscript;
}

bool is_one_fitting_mask(const Call& call) {
  if (call.count(1) != 1) return false;
  const Operand mask = call.item(1, 0);
  return mask.dtype == c10::kBool && mask.rank() > 0 && mask.rank() <= call[0].rank() &&
         same_dims(mask.sizes, call[0].sizes.slice(0, mask.rank()));
}

// Whether `index` has the rank of `x`, and is no larger, but in one dimension.
bool lies_within(const Strided& index, const Strided& x, std::int64_t exception) {
  if (index.rank() != x.rank()) return false;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dim != exception && index.sizes[dim] > x.sizes[dim]) return false;
  }
  return true;
}

// The dimension of `gather` or `scatter`, after the checks that they share.
std::int64_t check_positions(Call& call) {
  const Operand& self = call[0];
  const Operand& index = call[2];
  call.expect(index.dtype, kIndices);
  if (self.rank() == 0 || index.rank() == 0 || self.numel() == 0 || index.numel() == 0)
    call.unknown();
  const std::int64_t dim = call.dim(1, self.rank());
  if (!lies_within(index, self, dim)) call.raises();
  return dim;
}

// The sizes of the slices that a vector of indices picks.
Dims slices_at(Call& call, Ints whole, std::size_t dim_position, const Operand& index) {
  call.expect(index.dtype, kIndices);
  Dims sizes = dims_of(whole);
  if (whole.empty()) {
    call.unknown();
    return sizes;
  }
  if (product_of(whole) == 0) call.unknown();
  if (index.rank() > 1) call.raises();
  sizes[call.dim(dim_position, std::ssize(whole))] = index.numel();
  return sizes;
}

void give_with_slices(Call& call) {
  const Operand& self = call[0];
  const Dims sizes = slices_at(call, self.sizes, 1, call[2]);
  if (call[3].dtype != self.dtype) return call.raises();
  if (!same_dims(call[3].sizes, sizes)) return call.unknown();
  call.fresh(self.dtype, self.sizes);
}

void give_places(Call& call, const Operand& boundaries, const Operand& values) {
  call.expect(boundaries.dtype, kIntegers | kFloats);
  call.expect(values.dtype, kIntegers | kFloats);
  const std::string_view side = call.text(4);
  const Operand& sorter = call[5];
  if ((call.has(4) && side != "right" && (side != "left" || call.flag(3))) ||
      boundaries.rank() == 0 ||
      (!sorter.is_none() &&
       (sorter.dtype != c10::kLong || !same_dims(sorter.sizes, boundaries.sizes))))
    return call.unknown();
  if (boundaries.rank() != 1 &&
      !same_but_for(boundaries.rank() - 1, boundaries.sizes, values.sizes))
    return call.raises();
  call.fresh(call.flag(2) ? c10::kInt : c10::kLong, values.sizes);
}

}  // namespace

void embedding(Call& call) {
  const Operand& weight = call[0];
  if (weight.rank() != 2 || !is_in(call[1].dtype, kIndices)) return call.raises();
  if (weight.numel() == 0 || !is_in(weight.dtype, kReals)) return call.unknown();
  Dims sizes = dims_of(call[1].sizes);
  sizes.push_back(weight.sizes[1]);
  call.fresh(weight.dtype, sizes);
}

// The later results are for the gradient, and their sizes depend on the way that ATen takes.
void embedding_bag(Call& call) {
  const Operand& weight = call[0];
  const Operand& indices = call[1];
  const Operand& offsets = call[2];
  const Operand& scales = call[6];
  const std::int64_t mode = call.integer(4);
  call.expect(weight.dtype, kWideFloats);
  call.expect(indices.dtype, kIndices);
  if (weight.rank() != 2 || indices.rank() != 1 || offsets.rank() != 1 ||
      offsets.dtype != indices.dtype || weight.numel() == 0 || indices.numel() == 0 || mode < 0 ||
      mode > 2)
    return call.unknown();
  const std::int64_t bags = offsets.numel() - (call.flag(7) ? 1 : 0);
  if (bags < 1 || call.integer(8) < -weight.sizes[0] || call.integer(8) >= weight.sizes[0] ||
      (call.has(6) &&
       (mode != 0 || scales.dtype != weight.dtype || !same_dims(scales.sizes, indices.sizes))))
    return call.unknown();
  call.fresh(weight.dtype, {bags, weight.sizes[1]});
  call.cut_history();
  const bool is_quick = mode == 0 && weight.dtype == c10::kFloat && weight.strides[1] == 1 &&
                        !call.has(8) && (!call.has(6) || scales.strides[0] == 1);
  call.fresh(indices.dtype, {is_quick ? 0 : indices.numel()});
  const std::int64_t counts =
      mode != 0 || weight.requires_grad || scales.requires_grad ? bags : offsets.numel();
  call.fresh(indices.dtype, {counts});
  call.fresh(indices.dtype, mode == 2 ? Dims{bags, weight.sizes[1]} : Dims{counts});
}

// Also `embedding_dense_backward`, which has no `sparse`.
void embedding_backward(Call& call) {
  const Operand& gradient = call[0];
  call.expect(gradient.dtype, kFloats);
  call.expect(call[1].dtype, kIndices);
  if (call.flag(5) || gradient.rank() == 0 || gradient.numel() == 0 ||
      !same_dims(gradient.sizes.slice(0, gradient.rank() - 1), call[1].sizes))
    return call.unknown();
  call.fresh(gradient.dtype, {call.integer(2), gradient.sizes.back()});
}

void one_hot(Call& call) {
  if (call[0].dtype != c10::kLong) return call.raises();
  if (call.integer(1) <= 0) return call.unknown();
  Dims sizes = dims_of(call[0].sizes);
  sizes.push_back(call.integer(1));
  call.fresh(c10::kLong, sizes);
}

// One TensorIterator reads the source and each index, so they all have a say in the strides.
void index(Call& call) {
  const std::optional<Subscript> subscript = subscript_of(call);
  if (!subscript) return;
  const Dims& sizes = subscript->source.sizes;
  Dims index_sizes(sizes.size(), 1);
  std::ranges::copy(subscript->picked, index_sizes.begin() + subscript->before);
  c10::SmallVector<Temporary, 4> indices;
  for (std::size_t dim = 0; dim < call.count(1); ++dim) {
    const Operand given = call.item(1, dim);
    if (given.is_none()) continue;
    Temporary expanded = Temporary::of(given);
    if (!same_dims(given.sizes, subscript->picked)) {
      expanded.sizes = subscript->picked;
      set_expanded_strides(expanded.strides, given, expanded.sizes);
    }
    if (given.dtype != c10::kLong) expanded = converted(expanded, c10::kLong);
    indices.push_back(reshaped(expanded, index_sizes));
  }
  c10::SmallVector<Strided, 5> inputs{subscript->source};
  for (const Temporary& each : indices) inputs.push_back(each);
  TensorType& type = call.fresh(call[0].dtype).type;
  set_dims(type.sizes, sizes);
  set_iterated_strides(type.strides, sizes, inputs);
}

void index_put(Call& call) {
  const Operand& self = call[0];
  const Operand& values = call[2];
  if (values.dtype != self.dtype || values.is_number) return call.unknown();
  if (!is_one_fitting_mask(call) || values.rank() > 1 || values.numel() != 1) {
    const std::optional<Subscript> subscript = subscript_of(call);
    if (!subscript) return;
    if (values.sizes.size() > subscript->source.sizes.size()) return call.unknown();
    if (!broadcasts_to(values.sizes, subscript->source.sizes)) return call.raises();
  }
  call.fresh_like(self, self.dtype);
}

void index_select(Call& call) {
  call.fresh(call[0].dtype, slices_at(call, call[0].sizes, 1, call[2]));
}

void index_select_backward(Call& call) {
  const Dims sizes = call.integers(1);
  if (!same_dims(slices_at(call, sizes, 2, call[3]), call[0].sizes)) return call.unknown();
  call.fresh(call[0].dtype, sizes);
}

void index_add(Call& call) {
  if (call[4].dtype != c10::kLong)
    call.expect(call[0].dtype, call[4].dtype == c10::kDouble ? kInexact : 0);
  call.converts(4, call[0].dtype);
  give_with_slices(call);
}

void index_copy(Call& call) {
  if (call[2].dtype != c10::kLong) return call.unknown();
  give_with_slices(call);
}

void index_fill(Call& call) {
  const Operand& self = call[0];
  if (call[2].dtype != c10::kLong || (call[3].is_tensor() && call[3].dtype != self.dtype))
    return call.unknown();
  call.converts(3, self.dtype);
  call.dim(1, self.rank());
  if (call[2].rank() > 1 || call[3].rank() != 0) return call.raises();
  call.fresh_like(self, self.dtype);
}

void gather(Call& call) {
  check_positions(call);
  call.fresh(call[0].dtype, call[2].sizes);
}

void gather_backward(Call& call) {
  const Operand& self = call[1];
  const Operand& index = call[3];
  call.expect(index.dtype, set_of(c10::kLong));
  if (call.flag(4) || self.rank() == 0 || self.numel() == 0 || index.numel() == 0 ||
      !same_dims(call[0].sizes, index.sizes) || !lies_within(index, self, call.dim(2, self.rank())))
    return call.unknown();
  call.follow_history_of(0);
  call.fresh(call[0].dtype, self.sizes);
}

// Also `scatter_add` and `scatter_reduce`.
void scatter(Call& call) {
  const Operand& self = call[0];
  const Operand& source = call[3];
  if (call.has(4)) {
    const std::string_view how = call.text(4);
    const bool is_known =
        call.size() == 5
            ? !call.is_differentiated() && (how == "add" || how == "multiply")
            : how == "sum" || how == "prod" || how == "mean" || how == "amax" || how == "amin";
    call.expect(self.dtype, is_known ? kIntegers | kFloats : 0);
  }
  // The kernel for an expanded index takes only one dtype of index.
  if (is_expanded(call[2]) && call[2].dtype != c10::kLong) return call.unknown();
  call.converts(3, self.dtype);
  check_positions(call);
  if (source.is_tensor() && (source.dtype != self.dtype || !lies_within(call[2], source, -1)))
    return call.raises();
  call.fresh(self.dtype, self.sizes);
}

void isin(Call& call) {
  const Operand& elements = call[0];
  for (const std::size_t position : {0, 1})
    call.expect(call[position].dtype, kIntegers | kWideFloats);
  if (call.is_differentiated() || call[1].numel() == 0 || !is_contiguous(call[1]))
    return call.unknown();
  call.fresh(c10::kBool, elements.sizes);
}

void searchsorted(Call& call) { give_places(call, call[0], call[1]); }

void bucketize(Call& call) {
  if (call[1].rank() != 1) return call.raises();
  give_places(call, call[1], call[0]);
}

}  // namespace slipstream::ops::infer
