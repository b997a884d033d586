// The table of operators: one row for each, with its traits and its type function.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace slipstream::ops {

namespace infer {
class Call;
}

// clang-format off
enum Trait : std::uint32_t {
  Pure = 0,  // nothing beyond what its schema says

  // An operator has these by its schema and tags, unless its row takes them away.
  Builtin    = 1U << 0,  // it is one of ATen's
  Custom     = 1U << 1,  // it may do anything, and may run Python
  Seeded     = 1U << 2,  // it draws random numbers, unless an argument switches that off
  ReadsData  = 1U << 3,  // it takes numbers out of tensors, or has sizes that depend on their data
  Reshapes   = 1U << 4,  // it changes the sizes or strides of its first argument
  InPlace    = 1U << 5,  // it writes its result to its first argument
  Foreach    = 1U << 6,  // it is a loop over lists of tensors
  Statistics = 1U << 7,  // while training it writes its `running_` arguments, and does not say so
  Pointwise  = 1U << 8,  // each element of its result comes from one element of each operand

  // Only a row gives these.
  // A result that shares memory with the first argument lies at a distance from it that only sizes
  // and constant arguments decide.
  View           = 1U << 9,
  CutsHistory    = 1U << 10,  // no gradient flows from its result to its argument
  OwnVersion     = 1U << 11,  // its result shares memory with its argument, but no version counter
  KeepsVersions  = 1U << 12,  // its writes change only elements, and raise no version
  Hidden         = 1U << 13,  // it reads or changes more of a tensor than its type and its data
  Rebinds        = 1U << 14,  // it may move a tensor to other memory, and leave its type as it was
  Selective      = 1U << 15,  // in place, it leaves some elements unwritten
  Dropout        = 1U << 16,  // it draws nothing at a rate of zero
  // Unless it is given a memory format, strides have no say in whether it returns its argument.
  IgnoresLayout  = 1U << 17,
  // It begins by converting a wrapped number, as its second operand, to the type of its first.
  ConvertsNumber = 1U << 18,
  Unfilled       = 1U << 19,  // the elements of its result are whatever lay in that memory
  // Whether it calls a matrix product, which autocast changes, depends on its operands' sizes.
  Contracts      = 1U << 20,
};
// clang-format on

using Traits = std::uint32_t;

struct Row {
  // "add" serves every overload of `add` and of `add_` that has no row of its own, such as
  // "add.Tensor" or "add_". An operator that is not ATen's is named with its namespace.
  std::string_view name;
  Traits traits = Pure;
  void (*infer)(infer::Call& call) = nullptr;
  Traits lacks = Pure;  // those that its schema suggests, wrongly
};

std::span<const Row> rows();

// Null if no row has just that name.
const Row* row_named(std::string_view name);

}  // namespace slipstream::ops
