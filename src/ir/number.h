// Python's numbers, as a trace computes with them. Including this costs no PyTorch header.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace slipstream::ir {

// An index into the numbers of one replay, which all its graphs and scripts share.
using NumberId = std::int32_t;
inline constexpr NumberId kNoNumber = -1;

// Two are equal if they have the same kind and the same bits.
struct Number {
  enum class Kind : std::uint8_t { Int, Float, Bool };

  std::int64_t bits;
  Kind kind;

  static Number of(std::int64_t value) { return {value, Kind::Int}; }
  static Number of(double value) { return {std::bit_cast<std::int64_t>(value), Kind::Float}; }
  static Number of(bool value) { return {value ? 1 : 0, Kind::Bool}; }

  [[nodiscard]] bool is_float() const { return kind == Kind::Float; }
  [[nodiscard]] double real() const {
    return is_float() ? std::bit_cast<double>(bits) : static_cast<double>(bits);
  }
  bool operator==(const Number&) const = default;
};

// clang-format off
enum class Compute : std::uint8_t {
  // Of a tensor, and of a dimension, a memory format or another tensor.
  Size, Stride, Numel, IsContiguous, Same,
  Wrap,  // a number, as the tensor that an operator takes for one
  // Of one number.
  Negate, Abs, ToFloat, Truncate, Floor, Ceil, Round, Invert, Sqrt, Exp, Log, Log2, Sin, Cos,
  // Of two.
  Add, Subtract, Multiply, Divide, FloorDivide, Remainder, Power, ShiftLeft, ShiftRight, And, Or, Xor,
  Min, Max,  // of two of one kind
  Less, LessEqual, Equal,
};

inline constexpr auto kComputeNames = std::to_array<std::string_view>({
  "size", "stride", "numel", "is_contiguous", "same",
  "wrap",
  "negate", "abs", "float", "truncate", "floor", "ceil", "round", "invert", "sqrt", "exp", "log",
  "log2", "sin", "cos",
  "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "shift_left",
  "shift_right", "and", "or", "xor", "min", "max", "less", "less_equal", "equal",
});
// clang-format on
static_assert(kComputeNames.size() == static_cast<std::size_t>(Compute::Equal) + 1);

// Exactly what Python gives, and always of one kind for operands of the same kinds. Nothing where
// Python would raise, give another kind, or need more than 64 bits. `op` must be one of numbers.
std::optional<Number> evaluate(Compute op, Number a, Number b);

}  // namespace slipstream::ir
