// Operators that compute each element from the same element of their broadcast operands.
#include <algorithm>
#include <array>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

using Inputs = std::initializer_list<Strided>;

// One TensorIterator, over inputs that it reads as they are.
void give_iterated(Call& call, Dtype dtype, std::span<const Strided> inputs) {
  TensorType& type = call.fresh(dtype).type;
  for (const Strided& input : inputs) {
    if (!broadcast_with(type.sizes, input.sizes)) return call.raises();
  }
  call.set_overlap(Call::Overlap::Elementwise);
  if (!call.in_place()) set_iterated_strides(type.strides, type.sizes, inputs);
}

void give_iterated(Call& call, Dtype dtype, Inputs inputs) {
  give_iterated(call, dtype, std::span(inputs));
}

// It first copies each input to the `common` dtype, and a copy has no gaps and is not expanded.
void give_converted(Call& call, Dtype dtype, Dtype common, Inputs inputs) {
  const auto changes = [&](const Strided& x) { return x.dtype != common && !is_dense(x); };
  if (std::ranges::none_of(inputs, changes)) return give_iterated(call, dtype, inputs);
  std::array<Dims, 3> strides;
  std::array<Strided, 3> copies;
  std::ranges::copy(inputs, copies.begin());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!changes(copies[index])) continue;
    set_preserved_strides(strides[index], copies[index]);
    copies[index].strides = strides[index];
  }
  give_iterated(call, dtype, std::span<const Strided>(copies).first(inputs.size()));
}

Dtype common_dtype(const Call& call, Inputs inputs) {
  return promoted(inputs, call.modes().default_dtype);
}

Dtype inexact(const Call& call, Dtype dtype) {
  return is_in(dtype, kExact) ? call.modes().default_dtype : dtype;
}

Dtype give_promoted(Call& call, Dtypes supported, Inputs inputs) {
  const Dtype dtype = common_dtype(call, inputs);
  call.expect(dtype, supported);
  give_converted(call, dtype, dtype, inputs);
  return dtype;
}

void give_inexact(Call& call, Dtypes supported, Inputs inputs) {
  const Dtype dtype = inexact(call, common_dtype(call, inputs));
  call.expect(dtype, supported);
  give_converted(call, dtype, dtype, inputs);
}

// The operands from `first` on are parameters of the formula.
void converts_rest(Call& call, std::size_t first, Dtype dtype) {
  for (std::size_t position = first; position < call.size(); ++position)
    call.converts(position, dtype);
}

void give_unary(Call& call, Dtypes supported) {
  const Operand& self = call[0];
  call.expect(self.dtype, supported);
  converts_rest(call, 1, self.dtype);
  give_iterated(call, self.dtype, {self});
}

void give_sum(Call& call, const Operand& a, const Operand& b) {
  const Dtype dtype = common_dtype(call, {a, b});
  const Dtype alpha = call[2].dtype;
  if ((alpha == c10::kBool && dtype != c10::kBool) ||
      (alpha == c10::kDouble && is_in(dtype, kExact)))
    return call.raises();
  call.converts(2, dtype);
  call.expect(dtype, kAnyDtype);
  give_converted(call, dtype, dtype, {a, b});
}

void give_difference(Call& call, const Operand& a, const Operand& b) {
  if (a.dtype == c10::kBool || b.dtype == c10::kBool) return call.raises();
  // The kernel adds, with the negated factor.
  const Operand& alpha = call[2];
  if (alpha.has_value && alpha.dtype == c10::kLong && alpha.integer < -INT8_MAX) call.unknown();
  give_sum(call, a, b);
}

void give_comparison(Call& call, Dtypes supported) {
  const Dtype common = common_dtype(call, {call[0], call[1]});
  call.expect(common, supported);
  give_converted(call, c10::kBool, common, {call[0], call[1]});
}

void check_approximation(Call& call, std::size_t position) {
  if (call.text(position) != "none" && call.text(position) != "tanh") call.raises();
}

}  // namespace

void unary(Call& call) { give_unary(call, kAnyDtype); }
void unary_real(Call& call) { give_unary(call, kReals); }
void unary_number(Call& call) { give_unary(call, kIntegers | kFloats); }
void unary_float(Call& call) { give_unary(call, kFloats); }
void analytic(Call& call) { give_inexact(call, kInexact, {call[0]}); }
void analytic_real(Call& call) { give_inexact(call, kFloats, {call[0]}); }

void neg(Call& call) {
  if (call[0].dtype == c10::kBool) return call.raises();
  unary(call);
}

void bitwise_not(Call& call) {
  if (!is_in(call[0].dtype, kExact)) return call.raises();
  unary(call);
}

void round(Call& call) {
  call.expect(call[0].dtype, call.size() == 1 ? kIntegers | kFloats : kFloats);
  give_iterated(call, call[0].dtype, {call[0]});
}

void threshold(Call& call) {
  unary_number(call);
  call.set_overlap(Call::Overlap::Doubtful);
}

void gelu(Call& call) {
  check_approximation(call, 1);
  unary_float(call);
}

void celu(Call& call) {
  const double alpha = call.real(1);
  if (alpha == 0) return call.raises();
  if (!fits_in(Operand::number(1 / alpha), call[0].dtype)) return call.unknown();
  unary_float(call);
}

// Also `relu6`. With integers, it has rules of its own for its bounds.
void hardtanh(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kFloats);
  converts_rest(call, 1, self.dtype);
  call.set_overlap(Call::Overlap::Elementwise);
  call.fresh_like(self, self.dtype);
}

void log_sigmoid(Call& call) {
  call.expect(call[0].dtype, kFloats);
  call.fresh(call[0].dtype, call[0].sizes);
}

void nan_to_num(Call& call) {
  call.expect(call[0].dtype, kFloats);
  call.fresh_like(call[0], call[0].dtype);
}

// It scales its argument, takes `erf`, adds and scales again.
void normal_area(Call& call) {
  const Dtype dtype = call[0].dtype;
  call.expect(dtype, kFloats);
  const Temporary curve = iterated(dtype, {iterated(dtype, {call[0], Strided{}})});
  give_iterated(call, dtype, {iterated(dtype, {curve, Strided{}}), Strided{}});
}

void prelu(Call& call) {
  const Operand& self = call[0];
  const Operand& weight = call[1];
  call.expect(self.dtype, kFloats);
  const std::int64_t channels = self.rank() > 1 ? self.sizes[1] : 1;
  if (weight.dtype != self.dtype || weight.rank() > 1 ||
      (weight.numel() != 1 && weight.numel() != channels))
    return call.raises();
  call.fresh_like(self, self.dtype);
}

void glu(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kFloats);
  if (self.rank() == 0) return call.raises();
  const std::int64_t dim = call.dim(1, self.rank());
  if (self.sizes[dim] % 2 != 0) return call.raises();
  Temporary half = Temporary::of(self);
  half.sizes[dim] /= 2;
  give_iterated(call, self.dtype, {half});
}

void predicate(Call& call) { give_iterated(call, c10::kBool, {call[0]}); }

// It compares the magnitude with a number.
void isinf(Call& call) {
  const Operand& self = call[0];
  call.expect(self.dtype, kReals);
  if (is_in(self.dtype, kExact)) return void(call.fresh_like(self, c10::kBool));
  give_iterated(call, c10::kBool, {iterated(self.dtype, {self}), Strided{}});
}

void isfinite(Call& call) {
  const Operand& self = call[0];
  if (!is_in(self.dtype, kFloats)) return isinf(call);
  const Temporary magnitude = iterated(self.dtype, {self});
  give_iterated(call, c10::kBool, {magnitude, iterated(c10::kBool, {magnitude, Strided{}})});
}

void add(Call& call) { give_sum(call, call[0], call[1]); }
void sub(Call& call) { give_difference(call, call[0], call[1]); }
void rsub(Call& call) { give_difference(call, call[1], call[0]); }
void binary(Call& call) { give_promoted(call, kAnyDtype, {call[0], call[1]}); }
void binary_real(Call& call) { give_promoted(call, kReals, {call[0], call[1]}); }
void binary_number(Call& call) { give_promoted(call, kIntegers | kFloats, {call[0], call[1]}); }
void binary_float(Call& call) { give_promoted(call, kFloats, {call[0], call[1]}); }
void binary_analytic(Call& call) { give_inexact(call, kFloats, {call[0], call[1]}); }
void bitwise(Call& call) { give_promoted(call, kExact, {call[0], call[1]}); }
void shift(Call& call) { give_promoted(call, kIntegers, {call[0], call[1]}); }
void equality(Call& call) { give_comparison(call, kAnyDtype); }
void ordering(Call& call) { give_comparison(call, kReals); }

// Unlike comparisons, these have no derivative in place, and autograd does not see the write.
void logical(Call& call) {
  call.cut_history();
  call.size() == 1 ? predicate(call) : equality(call);
}

void div(Call& call) {
  if (!call.has(2)) return give_inexact(call, kInexact, {call[0], call[1]});
  if (call.text(2) != "floor" && call.text(2) != "trunc") return call.raises();
  binary_number(call);
}

void square(Call& call) {
  call.expect(call[0].dtype, kAnyDtype & ~kBools);
  unary(call);
}

void pow(Call& call) {
  const Operand& base = call[0];
  const Operand& exponent = call[1];
  const Dtype dtype = common_dtype(call, {base, exponent});
  call.expect(dtype, kAnyDtype & ~kBools);
  if (!base.is_number && !exponent.is_number)
    return give_converted(call, dtype, dtype, {base, exponent});
  // A wrapped number takes the path of a tensor, and is rare enough to be left out.
  if (call.overload() == "Tensor_Tensor" || call.overload() == "Tensor") return call.unknown();
  converts_rest(call, 0, dtype);
  if (base.is_number) return void(call.fresh(dtype, exponent.sizes));
  if (is_in(dtype, kExact) && call.real(exponent) < 0) return call.raises();
  give_converted(call, dtype, dtype, {base});
}

void addcmul(Call& call) {
  call.converts(3, common_dtype(call, {call[0], call[1], call[2]}));
  give_promoted(call, kAnyDtype & ~kBools, {call[0], call[1], call[2]});
}

void addcdiv(Call& call) {
  if (is_in(call[1].dtype, kExact) && is_in(call[2].dtype, kExact)) return call.raises();
  addcmul(call);
}

void lerp(Call& call) {
  const Operand& self = call[0];
  const Operand& weight = call[2];
  call.expect(self.dtype, kInexact);
  if (call[1].dtype != self.dtype || (weight.is_tensor() && weight.dtype != self.dtype))
    return call.unknown();
  if (weight.is_tensor()) return give_iterated(call, self.dtype, {self, call[1], weight});
  if (call.overload() == "Tensor") return call.unknown();
  call.converts(2, self.dtype);
  give_iterated(call, self.dtype, {self, call[1]});
}

// Also `clamp_min` and `clamp_max`.
void clamp(Call& call) {
  const Operand& self = call[0];
  if (!call.has(1) && !call.has(2)) return call.raises();
  const Operand& first = call[call.has(1) ? 1 : 2];
  const Operand& last = call[call.has(2) ? 2 : 1];
  for (const Operand* operand : {&self, &first, &last}) call.expect(operand->dtype, kReals);
  const Dtype dtype = common_dtype(call, {self, first, last});
  call.expect(dtype, kIntegers | kFloats);
  if (first.is_tensor() && last.is_tensor())
    return give_converted(call, dtype, dtype, {self, first, last});
  if (call.overload() == "Tensor" || (call.in_place() && dtype != self.dtype))
    return call.unknown();
  converts_rest(call, 1, dtype);
  give_converted(call, dtype, dtype, {self});
}

void where(Call& call) {
  if (call.size() == 1) return call.unknown();
  call.expect(call[0].dtype, kBools);
  const Dtype dtype = common_dtype(call, {call[1], call[2]});
  call.expect(dtype, kAnyDtype);
  converts_rest(call, 1, dtype);
  Strided condition = call[0];
  condition.dtype = dtype;  // it is not converted
  give_converted(call, dtype, dtype, {condition, call[1], call[2]});
}

void masked_fill(Call& call) {
  const Operand& self = call[0];
  if (call[1].dtype != c10::kBool || call[2].rank() != 0) return call.raises();
  if (call[2].is_tensor() && call[2].dtype != self.dtype) return call.unknown();
  call.converts(2, self.dtype);
  Dims sizes = dims_of(self.sizes);
  if (!broadcast_with(sizes, call[1].sizes)) return call.raises();
  call.fresh(self.dtype, sizes);
}

// The gradient and a saved tensor, and then parameters.
void gradient(Call& call) {
  converts_rest(call, 2, common_dtype(call, {call[0], call[1]}));
  binary_float(call);
}

// The same, but the kernel takes the saved tensor first.
void swapped_gradient(Call& call) {
  converts_rest(call, 2, common_dtype(call, {call[0], call[1]}));
  give_promoted(call, kFloats, {call[1], call[0]});
}

void leaky_relu_backward(Call& call) {
  if (call.flag(3) && call.real(2) < 0) return call.raises();
  swapped_gradient(call);
}

void elu_backward(Call& call) {
  if (call.flag(4) && call.real(1) < 0) return call.raises();
  const Dtype dtype = common_dtype(call, {call[0], call[5]});
  converts_rest(call, 1, dtype);
  give_promoted(call, kFloats, {call[0], call[5]});
}

void gelu_backward(Call& call) {
  check_approximation(call, 2);
  // oneDNN, where it serves, is given contiguous tensors.
  if (call[0].dtype != call[1].dtype || !same_dims(call[0].sizes, call[1].sizes)) call.unknown();
  binary_float(call);
}

// With grad mode on, it is a composite.
void silu_backward(Call& call) {
  if (call.modes().grad_enabled || call[0].dtype != call[1].dtype) return call.unknown();
  binary_float(call);
}

}  // namespace slipstream::ops::infer
