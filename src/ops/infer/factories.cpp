// Operators that make a tensor without reading one, or fill one with constants or random numbers.
#include <algorithm>
#include <cmath>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

// The options are the last four arguments, but for a memory format.
Dtype last_options(Call& call, Dtype if_none) { return call.options(call.size() - 4, if_none); }

Result& give_new(Call& call, Dtype dtype, Ints sizes, Format format = Format::Contiguous) {
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) call.raises();
  call.cut_history();
  Result& result = call.fresh(dtype, sizes, format);
  result.lineage = Lineage::Owner;
  return result;
}

Dtype give_like(Call& call) {
  const Dtype dtype = call.options(call.size() - 5, call[0].dtype);
  call.cut_history();
  call.fresh_like(call[0], dtype, call.format(call.size() - 1, Format::Preserve)).lineage =
      Lineage::Owner;
  return dtype;
}

void give_strided(Call& call, Dtype dtype, std::size_t first) {
  TensorType& type = give_new(call, dtype, call.integers(first)).type;
  type.strides = call.integers(first + 1);
  if (type.strides.size() != type.sizes.size() ||
      std::ranges::any_of(type.strides, [](std::int64_t stride) { return stride < 0; }))
    call.unknown();
}

// The form that is not in place works on a copy.
void give_drawn(Call& call, bool is_valid) {
  call.expect(call[0].dtype, kFloats);
  if (!is_valid || call.is_differentiated()) return call.unknown();
  call.fresh_like(call[0], call[0].dtype);
}

}  // namespace

void sized(Call& call) {
  give_new(call, last_options(call, call.modes().default_dtype), call.integers(0));
}

void sized_random(Call& call) {
  call.expect(last_options(call, call.modes().default_dtype), kFloats);
  sized(call);
}

void empty(Call& call) {
  give_new(call, call.options(1, call.modes().default_dtype), call.integers(0),
           call.format(5, Format::Contiguous));
}

void empty_strided(Call& call) {
  give_strided(call, last_options(call, call.modes().default_dtype), 0);
}

void full(Call& call) {
  const Dtype dtype = last_options(call, promoted({call[1]}, call.modes().default_dtype));
  call.converts(1, dtype);
  give_new(call, dtype, call.integers(0));
}

void scalar_tensor(Call& call) {
  const Dtype dtype = last_options(call, call.modes().default_dtype);
  call.converts(0, dtype);
  give_new(call, dtype, {});
}

void new_sized(Call& call) { give_new(call, last_options(call, call[0].dtype), call.integers(1)); }

void new_full(Call& call) {
  call.converts(2, last_options(call, call[0].dtype));
  new_sized(call);
}

void new_empty_strided(Call& call) { give_strided(call, last_options(call, call[0].dtype), 1); }
void like(Call& call) { give_like(call); }
void full_like(Call& call) { call.converts(1, give_like(call)); }
void random_like(Call& call) { call.expect(give_like(call), kFloats); }

void eye(Call& call) {
  give_new(call, last_options(call, call.modes().default_dtype),
           {call.integer(0), call.integer(call.size() - 5)});
}

void arange(Call& call) {
  const std::size_t given = call.size() - 4;
  bool is_integral = true;
  for (std::size_t position = 0; position < given; ++position) {
    if (call[position].dtype == c10::kBool) return call.unknown();
    is_integral &= call[position].dtype == c10::kLong;
  }
  const Dtype dtype = last_options(call, is_integral ? c10::kLong : call.modes().default_dtype);
  call.expect(dtype, is_integral ? kIndices | kFloats : kWideFloats);
  const double start = given > 1 ? call.real(0) : 0;
  const double end = call.real(given > 1 ? 1 : 0);
  const double step = given > 2 ? call.real(2) : 1;
  // Integers of this size are exact in a double, and so is the ceiling of their quotient.
  for (const double value : {start, end, step}) {
    if (!(std::abs(value) < 0x1p31)) return call.unknown();
  }
  if (step == 0 || (step > 0 ? end < start : end > start)) return call.raises();
  const double count = std::ceil((end - start) / step);
  if (count > 0x1p40) return call.unknown();
  give_new(call, dtype, {static_cast<std::int64_t>(count)});
}

void linspace(Call& call) {
  const Dtype dtype = last_options(call, call.modes().default_dtype);
  call.expect(dtype, kFloats);
  if (!call[0].is_number || !call[1].is_number) return call.unknown();
  call.converts(0, dtype);
  call.converts(1, dtype);
  give_new(call, dtype, {call.integer(2)});
}

void randint(Call& call) {
  const std::size_t sizes = call.is_list(1) ? 1 : 2;
  const Dtype dtype = last_options(call, c10::kLong);
  if (dtype != c10::kLong || !call.has(call.size() - 4) ||
      (sizes == 2 ? call.integer(0) : 0) >= call.integer(sizes - 1))
    return call.unknown();
  give_new(call, dtype, call.integers(sizes));
}

void randperm(Call& call) {
  if (last_options(call, c10::kFloat) != c10::kLong) return call.unknown();
  give_new(call, c10::kLong, {call.integer(0)});
}

// Also `zero`.
void fill(Call& call) {
  const Operand& self = call[0];
  if (call[1].rank() != 0) return call.raises();
  if (call[1].is_tensor() && call[1].dtype != self.dtype) return call.unknown();
  call.converts(1, self.dtype);
  if (!call.in_place() && self.requires_grad) call.expect(self.dtype, kReals);
  if (!call[1].is_tensor() && call.overload() != "Tensor")
    call.set_overlap(Call::Overlap::Harmless);
  call.fresh_like(self, self.dtype);
}

void uniform(Call& call) {
  const double from = call.real(1);
  const double to = call.real(2);
  give_drawn(call, from <= to && from > -0x1p14 && to < 0x1p14);
}

void normal_in_place(Call& call) { give_drawn(call, call.real(2) >= 0); }
void exponential(Call& call) { give_drawn(call, call.real(1) > 0); }

void bernoulli(Call& call) {
  const Operand& self = call[0];
  if (call.is_differentiated() || call[1].is_tensor()) return call.unknown();
  const double rate = call[1].is_number ? call.real(1) : 0;
  call.expect(self.dtype, call[1].is_number ? kReals : kFloats);
  if (!(rate >= 0 && rate <= 1)) return call.unknown();
  call.fresh(self.dtype, self.sizes);
}

void multinomial(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kFloats);
  const std::int64_t samples = call.integer(1);
  if (self.numel() == 0 || self.numel() > (1 << 24)) return call.unknown();
  if (self.rank() == 0 || self.rank() > 2 || samples <= 0 ||
      (!call.flag(2) && samples > self.sizes.back()))
    return call.raises();
  Dims sizes = dims_of(self.sizes);
  sizes.back() = samples;
  call.fresh(c10::kLong, sizes);
}

}  // namespace slipstream::ops::infer
