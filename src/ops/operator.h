// One overload of an operator, with its row of the table.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "ops/table.h"

namespace slipstream::ops {

using Arguments = c10::ArrayRef<const c10::IValue>;

// Autocast for the CPU, as one call of an operator is to find it.
struct Autocast {
  c10::ScalarType dtype = c10::ScalarType::Undefined;  // if it is off
  bool caches = false;                                 // it may use the thread's casts of weights

  [[nodiscard]] bool is_on() const { return dtype != c10::ScalarType::Undefined; }
  bool operator==(const Autocast&) const = default;
};

class Operator {
 public:
  explicit Operator(const c10::OperatorHandle& handle);
  // One of ATen's, such as "add.Tensor". It throws if there is none.
  static Operator named(std::string_view name);
  static std::optional<Operator> find(std::string_view name);

  // A custom operator can be deregistered. Its traits and its row may still be read then, but
  // nothing else.
  [[nodiscard]] bool is(Trait trait) const { return (traits_ & trait) != 0; }
  // The row that serves it, or else one with no name.
  [[nodiscard]] const Row& row() const { return *row_; }

  [[nodiscard]] const c10::OperatorHandle& handle() const { return handle_; }
  [[nodiscard]] const c10::FunctionSchema& schema() const { return handle_.schema(); }
  // With its namespace and its overload.
  [[nodiscard]] std::string name() const;

  // Whether it is written in terms of other operators, and autograd sees only those.
  [[nodiscard]] bool is_composite() const;
  // Only the forms that take two tensors and give a third do, whatever their row says.
  [[nodiscard]] bool converts_number() const {
    return is(ConvertsNumber) && !is(InPlace) && schema().overload_name() == "Tensor";
  }

  // Graphs run with autocast off, and have its casts as nodes. This is for an operator within which
  // it acts. That keeps its traits and loses its row, so it is always a boxed call.
  [[nodiscard]] Operator under(Autocast autocast) const;
  [[nodiscard]] Autocast autocast() const { return autocast_; }

  // What one call of it does.
  [[nodiscard]] bool draws(Arguments arguments) const;
  [[nodiscard]] std::vector<std::size_t> written(Arguments arguments) const;  // positions
  [[nodiscard]] bool ignores_layout(c10::function_ref<bool(std::size_t)> is_none) const;

  bool operator==(const Operator& other) const {
    return handle_ == other.handle_ && autocast_ == other.autocast_;
  }

 private:
  c10::OperatorHandle handle_;
  const Row* row_;
  Traits traits_;
  Autocast autocast_;
};

// The operators that Slipstream makes nodes of itself, or looks for.
struct Known {
  Operator clone = Operator::named("clone");
  Operator copy = Operator::named("copy_");
  Operator data = Operator::named("data");
  Operator expand = Operator::named("expand");
  // Given a tensor twice, it gives that tensor back, and so gives it a new value.
  Operator identity = Operator::named("type_as");
  Operator item = Operator::named("item");
  Operator lift_fresh = Operator::named("lift_fresh");
  Operator masked_fill = Operator::named("masked_fill.Scalar");
  Operator require_grad = Operator::named("requires_grad_");
  Operator select = Operator::named("select.int");
  Operator slice = Operator::named("slice.Tensor");
  Operator to = Operator::named("to.dtype");
  Operator unsqueeze = Operator::named("unsqueeze");
  Operator view = Operator::named("view");
};

const Known& known();

}  // namespace slipstream::ops
