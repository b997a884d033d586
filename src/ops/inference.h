// Derives the types of an operator's results from those of its operands, without running it.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>

#include "ops/operator.h"
#include "ops/tensor_type.h"

namespace slipstream::ops {

// What autograd knows of a tensor beyond `requires_grad`. It decides whether a write that needs a
// gradient raises, and whether a view that is taken without grad mode requires grad.
enum class Lineage : std::uint8_t {
  Unknown,   // always allowed, and then the verdict on those calls is unknown too
  Owner,     // writable, and no view
  Writable,  // it may be a view
  Locked,    // a leaf that requires grad, a view of one, or a view from `split` or from `no_grad`
};

Lineage lineage_of(const at::Tensor& tensor);

// A dtype, sizes and strides that something else owns.
struct Strided {
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool is_number = false;  // it has the least say in a promotion

  [[nodiscard]] std::int64_t rank() const { return static_cast<std::int64_t>(sizes.size()); }
  [[nodiscard]] std::int64_t numel() const {
    std::int64_t count = 1;
    for (const std::int64_t size : sizes) count *= size;
    return count;
  }
};

// One argument of a call. It refers to what it was made from, which must outlive it.
// A number also stands for the wrapped number that an operator takes in place of a tensor.
struct Operand : Strided {
  enum class Kind : std::uint8_t { None, Tensor, Number, List, Constant };
  static constexpr std::int32_t kApart = -1;

  // Tensors with one `storage` share memory, and others are taken not to.
  // The sizes of a dynamic type count as they are.
  static Operand tensor(const TensorType& type, std::int64_t offset = 0,
                        std::int32_t storage = kApart, Lineage lineage = Lineage::Unknown);
  static Operand constant(const c10::IValue& value);
  static Operand list(std::span<const Operand> items);
  static Operand number(std::int64_t value);
  static Operand number(double value);
  static Operand number(bool value);
  // Of `Long`, `Double` or `Bool`. An error that its value alone would cause, as when it is too
  // large for a tensor's dtype, counts as one that depends on data.
  static Operand unknown_number(c10::ScalarType kind);

  [[nodiscard]] bool is_none() const { return kind == Kind::None; }
  [[nodiscard]] bool is_tensor() const { return kind == Kind::Tensor; }

  Kind kind = Kind::None;
  bool is_ordinary = true;  // false for a tensor that no type function can judge
  bool has_value = false;   // Number
  bool requires_grad = false;
  bool is_inference = false;
  Lineage lineage = Lineage::Unknown;
  std::int32_t storage = kApart;
  std::uint32_t count = 0;  // List
  union {
    std::int64_t offset = 0;   // Tensor
    std::int64_t integer;      // Number, of `Long` or `Bool`
    double real;               // Number, of `Double`
    const Operand* items;      // List
    const c10::IValue* boxed;  // Constant
  };
};

// The state of the thread and of the process that results depend on.
struct Modes {
  bool grad_enabled = false;
  bool inference = false;
  // Beneath autograd no result requires grad, not even a view. `grad_enabled` must then be false.
  bool bare = false;
  // A transform or a Python mode stands before the kernels, or only a part of autograd does.
  // Nothing is known then.
  bool intercepted = false;
  bool onednn = true;
  bool flash_attention = true;
  bool math_attention = true;
  c10::ScalarType default_dtype = c10::kFloat;

  static Modes current();
  bool operator==(const Modes&) const = default;
};

struct Result {
  enum class Kind : std::uint8_t {
    Fresh,      // a tensor in memory of its own
    View,       // another tensor in an operand's memory
    Same,       // that very operand
    Undefined,  // no tensor, as for a gradient that was not asked for
    Number,     // only `type.dtype` is set: `Long`, `Double`, `Bool` or `ComplexDouble`
  };

  TensorType type;
  std::int64_t offset = 0;
  Kind kind = Kind::Fresh;
  Lineage lineage = Lineage::Unknown;
  std::uint16_t operand = 0;  // View and Same: its position
  std::uint32_t item = 0;     // and its index, if that operand is a list
};

// In the order of the schema's returns, with lists opened.
using Results = c10::SmallVector<Result, 3>;

enum class Verdict : std::uint8_t {
  Known,    // eager gives these results, unless the operands' data makes it raise
  Raises,   // eager raises, whatever the data
  Unknown,  // only running the operator will tell
};

// There is one operand for each argument of the schema. `results` is overwritten, and means
// something only if the verdict is `Known`. It must not hold the types that the operands refer to.
Verdict infer_types(const Operator& op, std::span<const Operand> operands, const Modes& modes,
                    Results& results);

inline Operand Operand::list(std::span<const Operand> items) {
  Operand operand;
  operand.kind = Kind::List;
  operand.items = items.data();
  operand.count = static_cast<std::uint32_t>(items.size());
  return operand;
}

inline Operand Operand::unknown_number(c10::ScalarType kind) {
  Operand operand;
  operand.kind = Kind::Number;
  operand.dtype = kind;
  operand.is_number = true;
  return operand;
}

inline Operand Operand::number(std::int64_t value) {
  Operand operand = unknown_number(c10::kLong);
  operand.has_value = true;
  operand.integer = value;
  return operand;
}

inline Operand Operand::number(double value) {
  Operand operand = unknown_number(c10::kDouble);
  operand.has_value = true;
  operand.real = value;
  return operand;
}

inline Operand Operand::number(bool value) {
  Operand operand = number(std::int64_t{value});
  operand.dtype = c10::kBool;
  return operand;
}

}  // namespace slipstream::ops
