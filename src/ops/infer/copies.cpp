// Operators that copy, convert, join or rearrange elements.
#include <algorithm>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

void give_conversion(Call& call, Dtype dtype, bool must_copy, Format format) {
  const Operand& self = call[0];
  if (dtype == self.dtype && !must_copy &&
      (format == Format::Preserve || format == suggested_format(self)))
    return void(call.same());
  call.follow_history_of(0);
  call.fresh_like(self, dtype, format);
}

// `cat` keeps a format only if every piece suggests it.
class SharedFormat {
 public:
  void add(const Strided& piece) {
    const Format own = suggested_format(piece);
    format_ = !format_ || format_ == own ? own : Format::Contiguous;
  }
  [[nodiscard]] Format get() const { return *format_; }

 private:
  std::optional<Format> format_;
};

// A copy of the two stretches of a dimension, in the other order.
Temporary rolled(const Strided& x, std::int64_t dim, std::int64_t shift) {
  const std::int64_t size = x.sizes[dim];
  const std::int64_t start = ((size - shift) % size + size) % size;
  Dims sizes = dims_of(x.sizes);
  SharedFormat format;
  for (const std::int64_t length : {size - start, start}) {
    sizes[dim] = length;
    format.add({sizes, x.strides});
  }
  return laid_out(x.dtype, x.sizes, format.get());
}

void give_repeated(Call& call, Dims counts) {
  const Operand& self = call[0];
  if (counts.size() < self.sizes.size()) return call.raises();
  if (std::ranges::any_of(counts, [](std::int64_t count) { return count < 0; }))
    return call.unknown();
  std::int64_t* count = counts.end() - self.rank();
  for (const std::int64_t size : self.sizes) *count++ *= size;
  call.fresh(self.dtype, counts);
}

// Whether dropout has anything to do. If not, it has given its answer.
bool drops(Call& call) {
  const double rate = call.real(1);
  if (!(rate >= 0 && rate <= 1)) {
    call.raises();
  } else if (rate == 0 || !call.flag(2) || call[0].numel() == 0) {
    // In place too, autograd and the version counter see nothing.
    if (call.in_place()) call.writes_nothing();
    call.same();
  } else {
    call.expect(call[0].dtype, kFloats);
    return true;
  }
  return false;
}

void give_masked(Call& call, const Strided& noise) {
  call.fresh(iterated(call[0].dtype, {call[0], call.real(1) == 1 ? Strided{} : noise}));
}

// Zeros of the given sizes, into a part of which the gradient is copied.
void give_scattered_gradient(Call& call, Ints sizes, Ints part) {
  if (!broadcasts_to(call[0].sizes, part)) return call.unknown();
  call.fresh(call[0].dtype, sizes);
}

}  // namespace

void clone(Call& call) {
  call.fresh_like(call[0], call[0].dtype, call.format(1, Format::Preserve));
}

void contiguous(Call& call) {
  const Format format = call.format(1, Format::Contiguous);
  if (format == Format::Preserve) return call.unknown();
  if (is_contiguous(call[0], format)) return void(call.same());
  call.fresh(call[0].dtype, call[0].sizes, format);
}

void to(Call& call) {
  Dtype dtype = call[1].dtype;
  if (call.size() == 8) {
    dtype = call.options(1, call[0].dtype);
  } else if (call.size() == 6) {
    call.expect_cpu(1);
    dtype = call.dtype(2, dtype);
  } else if (call.overload() == "dtype") {
    dtype = call.dtype(1, dtype);
  }
  give_conversion(call, dtype, call.flag(call.size() - 2),
                  call.format(call.size() - 1, Format::Preserve));
}

void to_copy(Call& call) {
  give_conversion(call, call.options(1, call[0].dtype), true, call.format(6, Format::Preserve));
}

void type_as(Call& call) { give_conversion(call, call[1].dtype, false, Format::Preserve); }

void copy(Call& call) {
  const Operand& self = call[0];
  // A copy of a tensor onto itself is skipped before anything is checked.
  if (!call.in_place() || is_expanded(self)) return call.unknown();
  if (!broadcasts_to(call[1].sizes, self.sizes)) return call.raises();
  call.set_overlap(Call::Overlap::Elementwise);
  call.fresh(self);
}

void cat(Call& call) {
  if (call.count(0) == 0) return call.raises();
  Dims sizes;
  std::int64_t dim = 0;
  Dtype dtype = call.item(0, 0).dtype;
  SharedFormat format;
  for (std::size_t index = 0; index < call.count(0); ++index) {
    const Operand piece = call.item(0, index);
    if (piece.rank() == 0) return call.raises();
    if (piece.dtype != dtype) dtype = c10::promoteTypes(dtype, piece.dtype);
    format.add(piece);
    if (piece.rank() == 1 && piece.sizes[0] == 0) continue;  // this fits anywhere
    if (sizes.empty()) {
      set_dims(sizes, piece.sizes);
      dim = call.dim(1, piece.rank());
      continue;
    }
    if (!same_but_for(dim, piece.sizes, sizes)) return call.raises();
    sizes[dim] += piece.sizes[dim];
  }
  if (sizes.empty()) return call.unknown();
  call.fresh(dtype, sizes, format.get());
}

// It is a view of a `cat`, or along a new last dimension a `cat` of views.
void stack(Call& call) {
  const auto count = static_cast<std::int64_t>(call.count(0));
  if (count == 0) return call.raises();
  const Operand first = call.item(0, 0);
  const std::int64_t dim = call.dim(1, first.rank() + 1);
  Dtype dtype = first.dtype;
  SharedFormat format;
  for (std::int64_t index = 0; index < count; ++index) {
    const Operand piece = call.item(0, index);
    if (!same_dims(piece.sizes, first.sizes)) return call.raises();
    if (piece.dtype != dtype) dtype = c10::promoteTypes(dtype, piece.dtype);
    format.add(dim == first.rank() ? Strided(unsqueezed(piece, dim)) : Strided(piece));
  }
  Dims sizes = dims_of(first.sizes);
  sizes.insert(sizes.begin() + dim, count);
  if (dim == first.rank() || format.get() == Format::Contiguous)
    return void(call.fresh(dtype, sizes, format.get()));
  Dims joined = dims_of(first.sizes);
  joined[dim] *= count;
  call.fresh(reshaped(laid_out(dtype, joined, format.get()), sizes));
}

void repeat(Call& call) { give_repeated(call, call.integers(1)); }

void tile(Call& call) {
  Dims counts = call.integers(1);
  if (std::ssize(counts) < call[0].rank())
    counts.insert(counts.begin(), call[0].rank() - counts.size(), 1);
  give_repeated(call, std::move(counts));
}

void repeat_interleave(Call& call) {
  const Operand& self = call[0];
  const std::int64_t count = call.integer(1);
  if (call.overload() != "self_int" || call.has(3) || self.rank() == 0 || self.numel() == 0 ||
      count < 1 || count > INT32_MAX)
    return call.unknown();
  Dims sizes = call.has(2) ? dims_of(self.sizes) : Dims{self.numel()};
  sizes[call.dim(2, std::ssize(sizes))] *= count;
  call.fresh(self.dtype, sizes);
}

void flip(Call& call) {
  call.dim_set(1, call[0].rank());
  call.fresh_like(call[0], call[0].dtype);
}

void roll(Call& call) {
  const Operand& self = call[0];
  const Dims shifts = call.integers(1);
  const Dims dims = call.integers(2);
  if (self.numel() == 0 || self.rank() == 0) return call.unknown();
  if (dims.empty() && shifts.size() == 1) return void(call.fresh(self.dtype, self.sizes));
  if (shifts.empty() || shifts.size() != dims.size()) return call.raises();
  Temporary result = Temporary::of(self);
  for (std::size_t index = 0; index < dims.size(); ++index)
    result = rolled(result, call.wrap(dims[index], self.rank()), shifts[index]);
  call.fresh(result);
}

void diff(Call& call) {
  const Operand& self = call[0];
  const std::int64_t times = call.integer(1);
  if (times < 1 || self.numel() == 0) return call.unknown();
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(2, self.rank());
  Temporary whole = Temporary::of(self);
  if (call.has(3) || call.has(4)) {
    SharedFormat format;
    format.add(self);
    for (const std::size_t position : {3, 4}) {
      const Operand& edge = call[position];
      if (edge.is_none()) continue;
      if (edge.dtype != self.dtype || edge.numel() == 0) return call.unknown();
      if (!same_but_for(dim, edge.sizes, self.sizes)) return call.raises();
      whole.sizes[dim] += edge.sizes[dim];
      format.add(edge);
    }
    set_strides(whole.strides, whole.sizes, format.get());
  }
  for (std::int64_t left = std::min(times, whole.sizes[dim]); left > 0; --left) {
    --whole.sizes[dim];
    whole = iterated(self.dtype, {whole});
  }
  call.fresh(whole);
}

void pixel_shuffle(Call& call) {
  const Operand& self = call[0];
  const std::int64_t factor = call.integer(1);
  if (self.numel() == 0 || factor > INT16_MAX || self.rank() > 4) return call.unknown();
  if (self.rank() < 3 || factor <= 0 || self.sizes.end()[-3] % (factor * factor) != 0)
    return call.raises();
  Dims sizes = dims_of(self.sizes);
  sizes.end()[-3] /= factor * factor;
  sizes.end()[-2] *= factor;
  sizes.end()[-1] *= factor;
  call.fresh(self.dtype, sizes, suggested_format(self));
}

void pixel_unshuffle(Call& call) {
  const Operand& self = call[0];
  const std::int64_t factor = call.integer(1);
  if (self.numel() == 0 || self.rank() > 4) return call.unknown();
  if (self.rank() < 3 || factor <= 0 || self.sizes.end()[-2] % factor != 0 ||
      self.sizes.end()[-1] % factor != 0)
    return call.raises();
  Dims sizes = dims_of(self.sizes);
  sizes.end()[-3] *= factor * factor;
  sizes.end()[-2] /= factor;
  sizes.end()[-1] /= factor;
  call.fresh(self.dtype, sizes, suggested_format(self));
}

void triangle(Call& call) {
  if (call[0].rank() < 2) return call.raises();
  call.fresh(call[0].dtype, call[0].sizes);
}

void diag_embed(Call& call) {
  const Operand& self = call[0];
  const std::int64_t shift = call.integer(1);
  if (self.rank() == 0 || shift < INT32_MIN || shift > INT32_MAX) return call.unknown();
  const std::int64_t rows = call.dim(2, self.rank() + 1);
  const std::int64_t columns = call.dim(3, self.rank() + 1);
  if (rows == columns || call.failed()) return call.raises();
  Dims sizes = dims_of(self.sizes);
  const std::int64_t side = sizes.pop_back_val() + std::abs(shift);
  sizes.insert(sizes.begin() + std::min(rows, columns), side);
  sizes.insert(sizes.begin() + std::max(rows, columns), side);
  call.fresh(self.dtype, sizes);
}

// Also `alpha_dropout`.
void dropout(Call& call) {
  if (drops(call)) give_masked(call, copied(call[0], call[0].dtype));
}

void feature_dropout(Call& call) {
  if (!drops(call)) return;
  if (call[0].rank() < 2) return call.unknown();
  Dims sizes = dims_of(call[0].sizes);
  std::fill(sizes.begin() + 2, sizes.end(), 1);
  give_masked(call, laid_out(call[0].dtype, sizes));
}

void native_dropout(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kFloats);
  const double rate = call.real(1);
  if (self.numel() == 0 || !(rate >= 0 && rate <= 1)) return call.unknown();
  const Temporary mask = copied(self, c10::kBool);
  call.fresh(call.integer(2, 1) != 0 ? iterated(self.dtype, {self, mask})
                                     : copied(self, self.dtype));
  call.fresh(mask);
}

void select_backward(Call& call) {
  const Dims sizes = call.integers(1);
  if (sizes.empty()) return call.raises();
  const std::int64_t dim = call.dim(2, std::ssize(sizes));
  if (call.integer(3) < -sizes[dim] || call.integer(3) >= sizes[dim]) return call.raises();
  Dims part = sizes;
  part.erase(part.begin() + dim);
  give_scattered_gradient(call, sizes, part);
}

void slice_backward(Call& call) {
  const Dims sizes = call.integers(1);
  if (sizes.empty() || call.integer(5) <= 0) return call.raises();
  const std::int64_t dim = call.dim(2, std::ssize(sizes));
  if (sizes[dim] < 0 || call.integer(5) > INT32_MAX) return call.unknown();
  Dims part = sizes;
  part[dim] = sliced(sizes[dim], call.integer(3), call.integer(4), call.integer(5)).length;
  give_scattered_gradient(call, sizes, part);
}

}  // namespace slipstream::ops::infer
