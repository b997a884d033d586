// Products of matrices and vectors, attention, and solvers.
#include <algorithm>
#include <utility>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

constexpr Dtypes kMultipliable = kAnyDtype & ~kBools;

void check_factors(Call& call, const Operand& a, const Operand& b) {
  call.expect(a.dtype, kMultipliable);
  if (a.dtype == b.dtype) return;
  // Some kernels return early when there is nothing to multiply.
  if (a.numel() == 0 || b.numel() == 0) call.unknown();
  call.raises();
}

// The sizes of a product whose factors must have just these ranks.
Dims product_sizes(Call& call, const Operand& a, const Operand& b, int a_rank, int b_rank) {
  if (call.overload() == "dtype") call.unknown();
  check_factors(call, a, b);
  if (a.rank() != a_rank || b.rank() != b_rank || a.sizes.back() != b.sizes[b_rank == 3 ? 1 : 0] ||
      (a_rank == 3 && a.sizes[0] != b.sizes[0])) {
    call.raises();
    return {};
  }
  Dims sizes = dims_of(a.sizes.slice(0, a_rank - 1));
  if (b_rank > 1) sizes.push_back(b.sizes.back());
  return sizes;
}

void give_product(Call& call, int a_rank, int b_rank) {
  call.fresh(call[0].dtype, product_sizes(call, call[0], call[1], a_rank, b_rank));
}

void give_added_product(Call& call, int a_rank, int b_rank) {
  const Operand& self = call[0];
  call.converts(3, self.dtype);
  call.converts(4, self.dtype);
  if (self.dtype != call[1].dtype) return call.unknown();
  const Dims sizes = product_sizes(call, call[1], call[2], a_rank, b_rank);
  if (!broadcasts_to(self.sizes, sizes)) return call.raises();
  const bool is_integral = c10::isIntegralType(self.dtype, true);
  if ((b_rank == 1 || is_integral) && call[1].numel() == 0) return call.unknown();
  call.fresh(self.dtype, sizes);
}

// Of a linear layer whose weight has so many numbers in each byte.
bool check_packed(const Call& call, Dtype dtype, std::int64_t per_byte, const Operand& scales) {
  const Operand& x = call[0];
  const Operand& weight = call[1];
  const auto is_dense = [](const Operand& each) {
    return each.numel() != 0 && is_contiguous(each) &&
           (each.rank() == 0 || each.strides.back() == 1);
  };
  return is_in(x.dtype, kFloats) && x.dtype != c10::kDouble && scales.dtype == x.dtype &&
         weight.dtype == dtype && x.rank() == 2 && weight.rank() == 2 &&
         x.sizes[1] == per_byte * weight.sizes[1] && is_dense(x) && is_dense(weight) &&
         is_dense(scales) && !call.is_differentiated();
}

Ints batch_of(const Strided& x) {
  return x.sizes.slice(0, std::max<std::int64_t>(x.rank() - 2, 0));
}

// LAPACK's layout: a contiguous batch of matrices, each of which is stored by columns.
void give_by_columns(Call& call, Dtype dtype, Dims sizes) {
  std::swap(sizes.end()[-1], sizes.end()[-2]);
  TensorType& type = call.fresh(dtype, sizes).type;
  std::swap(type.sizes.end()[-1], type.sizes.end()[-2]);
  std::swap(type.strides.end()[-1], type.strides.end()[-2]);
}

bool check_square(Call& call, const Operand& x) {
  call.expect(x.dtype, kWideFloats | kComplexes);
  if (x.numel() == 0) call.unknown();
  if (x.rank() < 2 || x.sizes.end()[-1] != x.sizes.end()[-2]) call.raises();
  return !call.failed();
}

// The sizes of the attention weights, if the operands have the form that all kernels accept.
std::optional<Dims> score_sizes(Call& call, std::size_t first, bool grouped) {
  const Operand& query = call[first];
  const Operand& key = call[first + 1];
  const Operand& value = call[first + 2];
  const std::int64_t heads = query.rank() - 3;
  if (!is_in(query.dtype, kFloats) || key.dtype != query.dtype || value.dtype != query.dtype ||
      heads < 0 || query.numel() == 0 || key.numel() == 0 || value.numel() == 0 ||
      !same_but_for(heads + 2, key.sizes, value.sizes) || key.rank() != query.rank() ||
      !same_dims(key.sizes.slice(0, heads), query.sizes.slice(0, heads)) ||
      key.sizes.back() != query.sizes.back() ||
      (grouped ? query.sizes[heads] % key.sizes[heads] != 0
               : query.sizes[heads] != key.sizes[heads])) {
    call.unknown();
    return std::nullopt;
  }
  Dims sizes = dims_of(query.sizes);
  sizes.back() = key.sizes[heads + 1];
  return sizes;
}

bool suits_flash(const Call& call, std::size_t first, const Operand& mask) {
  for (std::size_t position = first; position < first + 3; ++position) {
    const Operand& x = call[position];
    if (x.rank() != 4 || x.strides[3] != 1 || x.sizes[3] != call[first].sizes[3]) return false;
  }
  return mask.is_none() || (!mask.requires_grad && (mask.rank() == 2 || mask.rank() == 4));
}

bool check_flash(Call& call, std::size_t first, std::size_t rate, const Operand& mask) {
  const std::optional<Dims> scores = score_sizes(call, first, true);
  if (!scores || !suits_flash(call, first, mask) || call.real(rate) != 0 ||
      (!mask.is_none() && (mask.dtype != call[first].dtype || !broadcasts_to(mask.sizes, *scores))))
    call.unknown();
  return !call.failed();
}

// [batch, heads, length, ...], stored with the heads inside the length.
void give_heads_inside(Call& call, Dtype dtype, Dims sizes) {
  std::swap(sizes[1], sizes[2]);
  TensorType& type = call.fresh(dtype, sizes).type;
  std::swap(type.sizes[1], type.sizes[2]);
  std::swap(type.strides[1], type.strides[2]);
}

}  // namespace

void dot(Call& call) { give_product(call, 1, 1); }
void mv(Call& call) { give_product(call, 2, 1); }
void mm(Call& call) { give_product(call, 2, 2); }
void bmm(Call& call) { give_product(call, 3, 3); }
void addmv(Call& call) { give_added_product(call, 2, 1); }
void addmm(Call& call) { give_added_product(call, 2, 2); }
void baddbmm(Call& call) { give_added_product(call, 3, 3); }

void matmul(Call& call) {
  const Operand& a = call[0];
  const Operand& b = call[1];
  if (a.rank() == 0 || b.rank() == 0) return call.raises();
  if (a.numel() == 0 || b.numel() == 0) {
    if (a.rank() > 2 || b.rank() > 2) return call.unknown();
  }
  check_factors(call, a, b);
  Dims sizes = dims_of(batch_of(a));
  if (a.sizes.back() != b.sizes[batch_of(b).size()] || !broadcast_with(sizes, batch_of(b)))
    return call.raises();
  if (a.rank() > 1) sizes.push_back(a.sizes.end()[-2]);
  if (b.rank() > 1) sizes.push_back(b.sizes.back());
  // A matrix that requires grad multiplies a batch as one transposed product. That is then made
  // contiguous, which leaves a single row or column as it is.
  if (a.requires_grad && a.rank() > 1 && b.rank() > 2 &&
      (sizes.end()[-1] == 1) != (sizes.end()[-2] == 1)) {
    if (a.rank() == 2) return give_by_columns(call, a.dtype, sizes);
    if (a.rank() == 3 && b.rank() == 3 && a.sizes[0] == 1 && b.sizes[0] != 1) return call.unknown();
  }
  call.fresh(a.dtype, sizes);
}

void linear(Call& call) {
  const Operand& input = call[0];
  const Operand& weight = call[1];
  const Operand& bias = call[2];
  if (input.rank() == 0 || weight.rank() == 0) return call.raises();
  if (weight.rank() != 2 || weight.numel() == 0 || (input.numel() == 0 && input.rank() != 2))
    return call.unknown();
  check_factors(call, input, weight);
  if (input.sizes.back() != weight.sizes[1]) return call.raises();
  if (!bias.is_none() && (bias.dtype != input.dtype || !same_dims(bias.sizes, {weight.sizes[0]})))
    return call.unknown();
  TensorType& type = call.fresh(input.dtype).type;
  set_dims(type.sizes, input.sizes);
  type.sizes.back() = weight.sizes[0];
  set_strides(type.strides, type.sizes);
}

void integer_mm(Call& call) {
  const Operand& a = call[0];
  const Operand& b = call[1];
  if ((a.dtype != c10::kChar && a.dtype != c10::kByte) || b.dtype != c10::kChar || a.rank() != 2 ||
      b.rank() != 2 || a.numel() == 0 || b.numel() == 0 || a.sizes[1] != b.sizes[0])
    return call.unknown();
  call.fresh(c10::kInt, Dims{a.sizes[0], b.sizes[1]});
}

void int8_linear(Call& call) {
  const Operand& scales = call[2];
  if (!check_packed(call, c10::kChar, 1, scales) || !same_dims(scales.sizes, {call[1].sizes[0]}))
    return call.unknown();
  call.fresh(call[0].dtype, Dims{call[0].sizes[0], call[1].sizes[0]});
}

void int4_linear(Call& call) {
  const Operand& scales = call[3];
  const std::int64_t group = call.integer(2);
  if (!check_packed(call, c10::kByte, 2, scales) || call[1].sizes[0] % 16 != 0 ||
      (group != 32 && group != 64 && group != 128 && group != 256) ||
      call[0].sizes[1] % group != 0 ||
      !same_dims(scales.sizes, {call[0].sizes[1] / group, call[1].sizes[0], 2}))
    return call.unknown();
  call.fresh(call[0].dtype, Dims{call[0].sizes[0], call[1].sizes[0]});
}

void cross(Call& call) {
  const Operand& x = call[0];
  const Operand& y = call[1];
  call.expect(x.dtype, kIntegers | kWideFloats);
  Dims sizes = dims_of(x.sizes);
  if (!call.has(2) || y.dtype != x.dtype || x.rank() != y.rank() || x.rank() == 0 ||
      !broadcast_with(sizes, y.sizes))
    return call.unknown();
  const std::int64_t dim = call.dim(2, x.rank());
  if (x.sizes[dim] != 3 || y.sizes[dim] != 3) return call.raises();
  call.fresh(x.dtype, sizes);
}

void outer(Call& call) {
  const Operand& a = call[0];
  const Operand& b = call[1];
  if (a.rank() != 1 || b.rank() != 1) return call.raises();
  const Dtype dtype = c10::promoteTypes(a.dtype, b.dtype);
  call.fresh(
      iterated(dtype, {converted(reshaped(a, {a.sizes[0], 1}), dtype), converted(b, dtype)}));
}

void attention(Call& call) {
  const Operand& query = call[0];
  const Operand& mask = call[3];
  const double rate = call.real(4);
  std::optional<Dims> sizes = score_sizes(call, 0, call.flag(7));
  if (!sizes || !(rate >= 0 && rate <= 1)) return call.unknown();
  if (!mask.is_none() && (call.flag(5) || mask.rank() < 2 || !broadcasts_to(mask.sizes, *sizes) ||
                          (mask.dtype != c10::kBool && mask.dtype != query.dtype)))
    return call.unknown();
  if (call.modes().flash_attention && rate == 0 && suits_flash(call, 0, mask))
    return void(call.fresh_like(query, query.dtype));
  if (!call.modes().math_attention) return call.unknown();
  sizes->back() = call[2].sizes.back();
  call.fresh(query.dtype, *sizes);
}

void flash_attention(Call& call) {
  const Operand& query = call[0];
  if (!check_flash(call, 0, 3, call[5])) return;
  call.fresh_like(query, query.dtype);
  call.cut_history();
  give_heads_inside(call, widened(query.dtype), dims_of(query.sizes.slice(0, 3)));
}

void flash_attention_backward(Call& call) {
  const Operand& query = call[1];
  if (!check_flash(call, 1, 6, call[8])) return;
  for (const std::size_t position : {0, 4}) {
    if (call[position].dtype != query.dtype || !same_dims(call[position].sizes, query.sizes))
      return call.unknown();
  }
  if (call[5].dtype != widened(query.dtype) || !same_dims(call[5].sizes, query.sizes.slice(0, 3)) ||
      call.is_differentiated())
    return call.unknown();
  for (const std::size_t position : {1, 2, 3})
    give_heads_inside(call, query.dtype, dims_of(call[position].sizes));
}

// Also `linalg_cholesky`, whose upper factor is stored in the same way.
void inverse(Call& call) {
  if (check_square(call, call[0])) give_by_columns(call, call[0].dtype, dims_of(call[0].sizes));
}

void solve(Call& call) {
  const Operand& a = call[0];
  const Operand& b = call[1];
  if (!call.flag(2) || b.numel() == 0) return call.unknown();
  if (!check_square(call, a)) return;
  if (b.dtype != a.dtype || b.rank() == 0) return call.raises();
  const Ints rows = a.sizes.slice(0, a.rank() - 1);
  if (b.rank() == 1 || same_dims(b.sizes, rows)) {
    if (b.sizes.back() != rows.back()) return call.raises();
    return a.rank() == 2 ? void(call.fresh(a.dtype, rows))
                         : give_by_columns(call, a.dtype, dims_of(rows));
  }
  Dims sizes = dims_of(batch_of(a));
  if (b.sizes.end()[-2] != rows.back() || !broadcast_with(sizes, batch_of(b))) return call.raises();
  sizes.append(b.sizes.end() - 2, b.sizes.end());
  give_by_columns(call, a.dtype, std::move(sizes));
}

}  // namespace slipstream::ops::infer
