// Reductions, scans and sorts. Whatever their operands' layouts, most give contiguous results.
#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

constexpr std::uint64_t kEveryDim = ~std::uint64_t{0};

struct Reduction {
  Dims sizes;
  bool is_of_nothing = false;  // a reduced dimension has size 0
};

Reduction reduction_over(Ints sizes, std::uint64_t dims, bool keep) {
  Reduction reduction;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const bool is_reduced = (dims >> dim & 1) != 0;
    reduction.is_of_nothing |= is_reduced && sizes[dim] == 0;
    if (!is_reduced || keep) reduction.sizes.push_back(is_reduced ? 1 : sizes[dim]);
  }
  return reduction;
}

// Of the first operand, over the dimensions at a position. None, or an empty list, means all.
Reduction reduction_at(Call& call, std::size_t dims, std::size_t keep) {
  const std::uint64_t set = call.dim_set(dims, call[0].rank());
  return reduction_over(call[0].sizes, set != 0 ? set : kEveryDim, call.flag(keep));
}

// The dtype comes last, after the dimensions and `keepdim` if there are those.
void give_accumulated(Call& call, Dtype dtype) {
  call.fresh(dtype, call.size() == 2 ? Dims() : reduction_at(call, 1, 2).sizes);
}

Dtype accumulated_dtype(Call& call) {
  const Dtype own = call[0].dtype;
  const Dtype dtype =
      call.dtype(call.size() - 1, is_in(own, kExact) && !call.in_place() ? c10::kLong : own);
  if (call.is_differentiated() && !is_in(dtype, kInexact)) call.unknown();
  return dtype;
}

void give_moments(Call& call, int count) {
  call.expect(call[0].dtype, kFloats);
  if (call[0].numel() == 0) return call.unknown();
  const Dims sizes = call.size() == 2 ? Dims() : reduction_at(call, 1, 3).sizes;
  while (count-- > 0) call.fresh(call[0].dtype, sizes);
}

void give_norm(Call& call, std::size_t dims, std::size_t keep, std::size_t dtype_position) {
  const Operand& self = call[0];
  call.expect(self.dtype, kFloats);
  const Dtype dtype = call.dtype(dtype_position, self.dtype);
  if (self.numel() == 0 || is_in(call[1].dtype, kComplexes | kBools) || !is_in(dtype, kFloats) ||
      c10::promoteTypes(self.dtype, dtype) != dtype)
    return call.unknown();
  call.converts(1, widened(dtype));
  call.fresh(dtype, reduction_at(call, dims, keep).sizes);
}

void give_softmax(Call& call, Dtype dtype) {
  call.expect(dtype, kFloats);
  call.expect(call[0].dtype, kReals);
  call.dim(1, call[0].rank());
  call.fresh(dtype, call[0].sizes);
}

void give_sorted(Call& call, bool with_values) {
  const Operand& self = call[0];
  call.expect(self.dtype, kReals);
  call.dim(call.size() - 2, self.rank());
  if (with_values) call.fresh_like(self, self.dtype);
  call.fresh_like(self, c10::kLong);
}

}  // namespace

// Also `prod`.
void sum(Call& call) { give_accumulated(call, accumulated_dtype(call)); }

void mean(Call& call) {
  const Dtype dtype = call.dtype(call.size() - 1, call[0].dtype);
  if (!is_in(dtype, kInexact)) return call.raises();
  give_accumulated(call, dtype);
}

// `amax` and `amin`.
void extreme(Call& call) {
  call.expect(call[0].dtype, kReals);
  const Reduction reduction = reduction_at(call, 1, 2);
  if (reduction.is_of_nothing) return call.raises();
  call.fresh(call[0].dtype, reduction.sizes);
}

// `max` and `min`: of all elements, of two tensors, or along a dimension and with indices.
void max(Call& call) {
  if (call.size() == 2) return binary_real(call);
  extreme(call);
  if (call.size() == 3) call.fresh(c10::kLong, reduction_at(call, 1, 2).sizes);
}

void argmax(Call& call) {
  call.expect(call[0].dtype, kIntegers | kFloats);
  const Reduction reduction = reduction_at(call, 1, 2);
  if (reduction.is_of_nothing) return call.raises();
  call.fresh(c10::kLong, reduction.sizes);
}

// Also `all`.
void any(Call& call) {
  if (call.is_list(1) && call.count(1) == 0) return call.unknown();
  call.fresh(call[0].dtype == c10::kByte ? c10::kByte : c10::kBool, reduction_at(call, 1, 2).sizes);
}

void count_nonzero(Call& call) { call.fresh(c10::kLong, reduction_at(call, 1, 2).sizes); }

void logsumexp(Call& call) {
  call.expect(call[0].dtype, kFloats);
  if (call[0].numel() == 0 || call.count(1) == 0) return call.unknown();
  call.fresh(call[0].dtype, reduction_at(call, 1, 2).sizes);
}

// Also `std`.
void var(Call& call) { give_moments(call, 1); }
void var_mean(Call& call) { give_moments(call, 2); }

void norm(Call& call) {
  const std::size_t none = call.size();
  if (call.size() < 4) return give_norm(call, none, none, 2);
  give_norm(call, 2, 3, 4);
}

void vector_norm(Call& call) { give_norm(call, 2, 3, 4); }

// With an order and two dimensions it is a norm of matrices.
void linalg_norm(Call& call) {
  const std::int64_t dims = call.has(2) ? static_cast<std::int64_t>(call.count(2)) : call[0].rank();
  if (call[1].kind == Operand::Kind::Constant || (dims != 1 && (call.has(1) || call.has(2))))
    return call.unknown();
  vector_norm(call);
}

void cosine_similarity(Call& call) {
  const Dtype dtype = call[0].dtype;
  call.expect(dtype, kFloats);
  if (call[1].dtype != dtype || !(call.real(3) >= 0 && call.real(3) <= 1)) return call.unknown();
  Dims sizes = dims_of(call[0].sizes);
  if (!broadcast_with(sizes, call[1].sizes)) return call.raises();
  const std::int64_t dim = call.dim(2, std::ssize(sizes));
  call.fresh(dtype, reduction_over(sizes, std::uint64_t{1} << dim, false).sizes);
}

// `cumsum` and `cumprod`.
void scan(Call& call) {
  const Dtype dtype = accumulated_dtype(call);
  call.expect(dtype, kAnyDtype & ~kBools);
  if (call.in_place() && dtype != call[0].dtype) return call.raises();
  call.dim(1, call[0].rank());
  call.fresh(dtype, call[0].sizes);
}

void running_extreme(Call& call) {
  call.expect(call[0].dtype, kIntegers | kFloats);
  if (call[0].numel() == 0) return call.unknown();
  call.dim(1, call[0].rank());
  call.fresh(call[0].dtype, call[0].sizes);
  call.cut_history();
  call.fresh(c10::kLong, call[0].sizes);
}

void softmax(Call& call) {
  if (call[0].numel() == 0) return call.unknown();
  give_softmax(call, call.dtype(2, call[0].dtype));
}

void softmax_kernel(Call& call) {
  if (call.flag(2) || call[0].numel() == 0) return call.unknown();
  give_softmax(call, call[0].dtype);
}

void softmax_backward(Call& call) {
  const Operand& gradient = call[0];
  call.expect(gradient.dtype, kFloats);
  if (call[1].dtype != gradient.dtype || call.dtype(3, gradient.dtype) != gradient.dtype ||
      !same_dims(gradient.sizes, call[1].sizes))
    return call.unknown();
  call.dim(2, gradient.rank());
  call.fresh(gradient.dtype, gradient.sizes);
}

void sort(Call& call) { give_sorted(call, true); }
void argsort(Call& call) { give_sorted(call, false); }

void topk(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kIntegers | kFloats);
  if (self.rank() == 0) return call.unknown();
  const std::int64_t dim = call.dim(2, self.rank());
  if (call.integer(1) < 0 || call.integer(1) > self.sizes[dim]) return call.raises();
  Dims sizes = dims_of(self.sizes);
  sizes[dim] = call.integer(1);
  call.fresh(self.dtype, sizes);
  call.fresh(c10::kLong, sizes);
}

void histc(Call& call) {
  call.expect(call[0].dtype, kWideFloats);
  const double width = call.real(3) - call.real(2);
  if (call.is_differentiated() || !(width >= 0 && width < 0x1p31)) return call.unknown();
  if (call.integer(1) <= 0) return call.raises();
  call.fresh(call[0].dtype, {call.integer(1)});
}

void item(Call& call) {
  const Dtype dtype = call[0].dtype;
  if (call[0].numel() != 1) return call.raises();
  if (is_in(dtype, kComplexes)) return call.number(c10::kComplexDouble);
  call.number(dtype == c10::kBool ? dtype : is_in(dtype, kFloats) ? c10::kDouble : c10::kLong);
}

// It reads the first element of any tensor that has one.
void first_item(Call& call) {
  if (call[0].numel() != 1) return call.unknown();
  item(call);
}

void is_nonzero(Call& call) {
  if (call[0].numel() != 1) return call.raises();
  call.number(c10::kBool);
}

void equal(Call& call) {
  if (call[0].dtype != call[1].dtype) return call.unknown();
  call.number(c10::kBool);
}

}  // namespace slipstream::ops::infer
