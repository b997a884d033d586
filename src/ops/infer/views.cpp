// Operators whose results share memory with an operand, always or where its strides allow.
#include <algorithm>
#include <utility>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// Replaces a size of -1. False, with a verdict, unless the sizes then hold that many elements.
bool complete_sizes(Call& call, Dims& sizes, std::int64_t numel) {
  std::int64_t* open = nullptr;
  std::int64_t given = 1;
  for (std::int64_t& size : sizes) {
    if (size == -1 && open == nullptr) {
      open = &size;
    } else if (size < 0) {
      call.raises();
    } else if (__builtin_mul_overflow(given, size, &given)) {
      call.unknown();
    }
  }
  if (open == nullptr ? given != numel : given <= 0 || numel % given != 0) call.raises();
  if (call.failed()) return false;
  if (open != nullptr) *open = numel / given;
  return true;
}

enum class Reshaping : std::uint8_t { View, UntrackedView, ViewOrCopy };

void give_reshaped(Call& call, Dims sizes, Reshaping how) {
  const Operand& self = call[0];
  if (!complete_sizes(call, sizes, self.numel())) return;
  const std::optional<Dims> strides = view_strides(self, sizes);
  if (!strides && how != Reshaping::ViewOrCopy) return call.raises();
  call.follow_history_of(0);
  if (!strides) return void(call.fresh(self.dtype, sizes));
  TensorType& type = (how == Reshaping::UntrackedView ? call.untracked_view() : call.view()).type;
  set_dims(type.sizes, sizes);
  set_dims(type.strides, *strides);
}

void view_as_dtype(Call& call) {
  const Operand& self = call[0];
  const Dtype dtype = call.dtype(1, self.dtype);
  if (self.is_inference != call.modes().inference) return call.unknown();
  call.cut_history();
  Result& result = call.untracked_view();
  result.type.dtype = dtype;
  const auto before = static_cast<std::int64_t>(c10::elementSize(self.dtype));
  const auto after = static_cast<std::int64_t>(c10::elementSize(dtype));
  if (before == after) return;
  if (self.rank() == 0 || self.strides.back() != 1) return call.raises();
  const auto rescale = [&](std::int64_t& elements) {
    if (elements * before % after != 0) call.raises();
    elements = elements * before / after;
  };
  rescale(result.offset);
  rescale(result.type.sizes.back());
  for (std::int64_t dim = 0; dim + 1 < self.rank(); ++dim) rescale(result.type.strides[dim]);
}

void give_expanded(Call& call, Result& result, const Strided& x, Ints sizes) {
  if (!broadcasts_to(x.sizes, sizes)) return call.raises();
  set_dims(result.type.sizes, sizes);
  set_expanded_strides(result.type.strides, x, sizes);
}

void give_permuted(Call& call, Ints order) {
  TensorType& type = call.view().type;
  for (std::size_t dim = 0; dim < order.size(); ++dim) {
    type.sizes[dim] = call[0].sizes[order[dim]];
    type.strides[dim] = call[0].strides[order[dim]];
  }
}

void give_transposed(Call& call, std::int64_t a, std::int64_t b) {
  TensorType& type = call.view().type;
  if (a == b) return;
  std::swap(type.sizes[a], type.sizes[b]);
  std::swap(type.strides[a], type.strides[b]);
}

void drop_dim(TensorType& type, std::int64_t dim) {
  type.sizes.erase(type.sizes.begin() + dim);
  type.strides.erase(type.strides.begin() + dim);
}

void narrow_to(Result& result, std::int64_t dim, std::int64_t start, std::int64_t length) {
  result.offset += start * result.type.strides[dim];
  result.type.sizes[dim] = length;
}

// Autograd refuses writes to the views that one call has returned several of.
Result& one_of_many(Call& call, bool tracked) {
  // In inference mode, nothing keeps the operators inside from tracking their views.
  if (!tracked && !call.modes().inference) return call.untracked_view();
  Result& result = call.view();
  if (result.lineage == Lineage::Writable) result.lineage = Lineage::Locked;
  return result;
}

constexpr std::int64_t kMostPieces = 1 << 16;

void give_pieces(Call& call, std::int64_t dim, std::int64_t length, std::int64_t pieces,
                 bool tracked) {
  if (pieces > kMostPieces) return call.unknown();
  const std::int64_t size = call[0].sizes[dim];
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    const std::int64_t start = piece * length;
    narrow_to(one_of_many(call, tracked), dim, start, std::min(length, size - start));
  }
}

void give_split(Call& call, bool tracked) {
  const Operand& self = call[0];
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(2, self.rank());
  const std::int64_t size = self.sizes[dim];
  if (!call.is_list(1)) {
    const std::int64_t length = call.integer(1);
    if (length < 0 || (length == 0 && size != 0)) return call.raises();
    return give_pieces(call, dim, length, size == 0 ? 1 : (size - 1) / length + 1, tracked);
  }
  std::int64_t start = 0;
  for (const std::int64_t length : call.integers(1)) {
    if (length < 0 || start + length > size) return call.raises();
    narrow_to(one_of_many(call, tracked), dim, std::exchange(start, start + length), length);
  }
  if (start != size) call.raises();
}

void give_chunks(Call& call, bool tracked) {
  const Operand& self = call[0];
  const std::int64_t chunks = call.integer(1);
  if (self.rank() == 0 || chunks <= 0) return call.raises();
  const std::int64_t dim = call.dim(2, self.rank());
  const std::int64_t size = self.sizes[dim];
  if (size == 0) return give_pieces(call, dim, 0, chunks, tracked);
  const std::int64_t length = (size - 1) / chunks + 1;
  give_pieces(call, dim, length, (size - 1) / length + 1, tracked);
}

}  // namespace

void alias(Call& call) { call.view(); }

void itself(Call& call) { call.same(); }

void lift_fresh(Call& call) {
  if (call[0].requires_grad) return call.unknown();
  call.same();
}

void itself_if_real(Call& call) {
  call.expect(call[0].dtype, kReals);
  call.same();
}

void detach(Call& call) {
  call.cut_history();
  if (!call.in_place()) return void(call.untracked_view());
  if (call[0].lineage != Lineage::Owner) return call.unknown();
  call.same().type.requires_grad = false;
}

void data(Call& call) {
  if (call[0].is_inference != call.modes().inference) return call.unknown();
  detach(call);
}

void view(Call& call) {
  if (!call.is_list(1)) return view_as_dtype(call);
  give_reshaped(call, call.integers(1), Reshaping::View);
}

void unsafe_view(Call& call) { give_reshaped(call, call.integers(1), Reshaping::UntrackedView); }
void view_as(Call& call) { give_reshaped(call, dims_of(call[1].sizes), Reshaping::View); }
void reshape(Call& call) { give_reshaped(call, call.integers(1), Reshaping::ViewOrCopy); }
void reshape_as(Call& call) { give_reshaped(call, dims_of(call[1].sizes), Reshaping::ViewOrCopy); }

void ravel(Call& call) {
  const Operand& self = call[0];
  if (is_contiguous(self)) return give_reshaped(call, {self.numel()}, Reshaping::View);
  call.fresh(self.dtype, {self.numel()});
}

void flatten(Call& call) {
  const Operand& self = call[0];
  const std::int64_t first = call.dim(1, self.rank());
  const std::int64_t last = call.dim(2, self.rank());
  if (first > last) return call.raises();
  if (self.rank() == 0) return give_reshaped(call, {1}, Reshaping::ViewOrCopy);
  if (first == last) return void(call.same());
  Dims sizes = dims_of(self.sizes.slice(0, first));
  sizes.push_back(product_of(self.sizes.slice(first, last - first + 1)));
  sizes.append(self.sizes.begin() + last + 1, self.sizes.end());
  give_reshaped(call, std::move(sizes), Reshaping::ViewOrCopy);
}

void unflatten(Call& call) {
  const Operand& self = call[0];
  if (self.rank() == 0) return call.unknown();
  const std::int64_t dim = call.dim(1, self.rank());
  Dims parts = call.integers(2);
  if (parts.empty()) return call.raises();
  if (!complete_sizes(call, parts, self.sizes[dim])) return;
  Dims sizes = dims_of(self.sizes.slice(0, dim));
  sizes.append(parts);
  sizes.append(self.sizes.begin() + dim + 1, self.sizes.end());
  give_reshaped(call, std::move(sizes), Reshaping::View);
}

// Also `_reshape_alias`, which takes no offset.
void as_strided(Call& call) {
  const Operand& self = call[0];
  Result& result = call.view();
  result.type.sizes = call.integers(1);
  result.type.strides = call.integers(2);
  result.offset = call.integer(3, self.offset);
  const Strided wanted{result.type.sizes, result.type.strides};
  const auto is_negative = [](std::int64_t value) { return value < 0; };
  // How far the memory reaches beyond the operand is not known.
  if (wanted.sizes.size() != wanted.strides.size() || result.offset < 0 ||
      std::ranges::any_of(wanted.sizes, is_negative) ||
      std::ranges::any_of(wanted.strides, is_negative) || self.numel() == 0 ||
      extent_of(wanted) > self.offset + extent_of(self) - result.offset)
    call.unknown();
}

void expand(Call& call) {
  const Operand& self = call[0];
  Dims sizes = call.integers(1);
  const std::int64_t added = std::ssize(sizes) - self.rank();
  if (added < 0) return call.raises();
  for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] == -1 && dim >= added) sizes[dim] = self.sizes[dim - added];
    if (sizes[dim] < 0) return call.unknown();
  }
  give_expanded(call, call.view(), self, sizes);
}

void expand_as(Call& call) { give_expanded(call, call.view(), call[0], call[1].sizes); }

void broadcast_tensors(Call& call) {
  Dims sizes;
  for (std::size_t index = 0; index < call.count(0); ++index) {
    if (!broadcast_with(sizes, call.item(0, index).sizes)) return call.raises();
  }
  for (std::size_t index = 0; index < call.count(0); ++index) {
    const Operand x = call.item(0, index);
    if (same_dims(x.sizes, sizes)) {
      call.same(0, index);
    } else {
      give_expanded(call, call.view(0, index), x, sizes);
    }
  }
}

void permute(Call& call) {
  const std::int64_t rank = call[0].rank();
  Dims order = call.integers(1);
  if (std::ssize(order) != rank) return call.raises();
  std::uint64_t seen = 0;
  for (std::int64_t& dim : order) seen |= std::uint64_t{1} << (dim = call.wrap(dim, rank));
  if (seen + 1 != std::uint64_t{1} << rank) return call.raises();
  give_permuted(call, order);
}

void movedim(Call& call) {
  const std::int64_t rank = call[0].rank();
  const Dims from = call.integers(1);
  const Dims to = call.integers(2);
  if (from.size() != to.size()) return call.raises();
  const std::uint64_t moved = call.dim_set(1, rank);
  call.dim_set(2, rank);
  if (call.failed() || rank == 0) return alias(call);
  Dims order(rank, -1);
  for (std::size_t index = 0; index < from.size(); ++index)
    order[call.wrap(to[index], rank)] = call.wrap(from[index], rank);
  std::int64_t next = 0;
  for (std::int64_t& dim : order) {
    if (dim != -1) continue;
    while ((moved >> next & 1) != 0) ++next;
    dim = next++;
  }
  give_permuted(call, order);
}

void reverse_dims(Call& call) {
  TensorType& type = call.view().type;
  std::ranges::reverse(type.sizes);
  std::ranges::reverse(type.strides);
}

void t(Call& call) {
  if (call[0].rank() > 2) return call.raises();
  reverse_dims(call);
}

void transpose(Call& call) {
  give_transposed(call, call.dim(1, call[0].rank()), call.dim(2, call[0].rank()));
}

void transpose_matrices(Call& call) {
  const std::int64_t rank = call[0].rank();
  if (rank < 2) return rank == 0 ? call.unknown() : call.raises();
  give_transposed(call, rank - 2, rank - 1);
}

void squeeze(Call& call) {
  const Operand& self = call[0];
  const std::uint64_t chosen = call.has(1) ? call.dim_set(1, self.rank()) : ~std::uint64_t{0};
  TensorType& type = call.view().type;
  for (std::int64_t dim = self.rank() - 1; dim >= 0; --dim) {
    if ((chosen >> dim & 1) != 0 && self.sizes[dim] == 1) drop_dim(type, dim);
  }
}

void unsqueeze(Call& call) {
  const Operand& self = call[0];
  const std::int64_t dim = call.dim(1, self.rank() + 1);
  TensorType& type = call.view().type;
  type.sizes.insert(type.sizes.begin() + dim, 1);
  type.strides.insert(type.strides.begin() + dim,
                      dim == self.rank() ? 1 : self.sizes[dim] * self.strides[dim]);
}

void select(Call& call) {
  const Operand& self = call[0];
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(1, self.rank());
  const std::int64_t index = call.integer(2);
  if (index < -self.sizes[dim] || index >= self.sizes[dim]) return call.raises();
  Result& result = call.view();
  narrow_to(result, dim, index < 0 ? index + self.sizes[dim] : index, 1);
  drop_dim(result.type, dim);
}

void slice(Call& call) {
  const Operand& self = call[0];
  const std::int64_t step = call.integer(4);
  if (self.rank() == 0 || step <= 0) return call.raises();
  const std::int64_t dim = call.dim(1, self.rank());
  const Span span =
      sliced(self.sizes[dim], call.integer(2), call.integer(3, self.sizes[dim]), step);
  Result& result = call.view();
  narrow_to(result, dim, span.start, span.length);
  if (step > INT32_MAX) return call.unknown();
  result.type.strides[dim] *= step;
}

void narrow(Call& call) {
  const Operand& self = call[0];
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(1, self.rank());
  const std::int64_t size = self.sizes[dim];
  std::int64_t start = call.integer(2);
  const std::int64_t length = call.integer(3);
  if (start < 0) start += size;
  if (start < 0 || length < 0 || start > size - length) return call.raises();
  narrow_to(call.view(), dim, start, length);
}

void split(Call& call) { give_split(call, true); }
void tensor_split(Call& call) {
  const Operand& self = call[0];
  if (call[1].is_tensor()) return call.unknown();
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(2, self.rank());
  const std::int64_t size = self.sizes[dim];
  Dims ends = call.integers(1);
  if (!call.is_list(1)) {
    const std::int64_t pieces = ends.pop_back_val();
    if (pieces <= 0) return call.raises();
    if (pieces > kMostPieces) return call.unknown();
    for (std::int64_t count = 1; count < pieces; ++count)
      ends.push_back((count * (size / pieces)) + std::min(count, size % pieces));
  }
  ends.push_back(size);
  std::int64_t start = 0;
  for (const std::int64_t end : ends) {
    const Span span = sliced(size, std::exchange(start, end), end, 1);
    narrow_to(call.view(), dim, span.start, span.length);
  }
}

void unsafe_split(Call& call) { give_split(call, false); }
void chunk(Call& call) { give_chunks(call, true); }
void unsafe_chunk(Call& call) { give_chunks(call, false); }

void unbind(Call& call) {
  const Operand& self = call[0];
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(1, self.rank());
  if (self.sizes[dim] > kMostPieces) return call.unknown();
  for (std::int64_t index = 0; index < self.sizes[dim]; ++index) {
    Result& result = one_of_many(call, true);
    narrow_to(result, dim, index, 1);
    drop_dim(result.type, dim);
  }
}

void diagonal(Call& call) {
  const Operand& self = call[0];
  const std::int64_t shift = call.integer(1);
  if (shift < INT32_MIN || shift > INT32_MAX) return call.unknown();
  const std::int64_t rows = call.dim(2, self.rank());
  const std::int64_t columns = call.dim(3, self.rank());
  if (rows == columns || call.failed()) return call.raises();
  const std::int64_t down = std::max<std::int64_t>(-shift, 0);
  const std::int64_t across = std::max<std::int64_t>(shift, 0);
  const std::int64_t length = std::min(self.sizes[rows] - down, self.sizes[columns] - across);
  Result& result = call.view();
  if (length > 0) result.offset += down * self.strides[rows] + across * self.strides[columns];
  drop_dim(result.type, std::max(rows, columns));
  drop_dim(result.type, std::min(rows, columns));
  result.type.sizes.push_back(std::max<std::int64_t>(length, 0));
  result.type.strides.push_back(self.strides[rows] + self.strides[columns]);
}

void unfold(Call& call) {
  const Operand& self = call[0];
  const std::int64_t dim = call.dim(1, self.rank());
  const std::int64_t window = call.integer(2);
  const std::int64_t step = call.integer(3);
  if (window < 0 || step > INT32_MAX) return call.unknown();
  if (step <= 0 || window > (self.rank() == 0 ? 1 : self.sizes[dim])) return call.raises();
  TensorType& type = call.view().type;
  type.sizes.push_back(window);
  type.strides.push_back(self.rank() == 0 ? 1 : self.strides[dim]);
  if (self.rank() == 0) return;
  type.sizes[dim] = (self.sizes[dim] - window) / step + 1;
  type.strides[dim] *= step;
}

}  // namespace slipstream::ops::infer
