// Compares what operators really give with what their type functions say.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "ops/inference.h"

namespace slipstream::checks {

inline ops::Arguments arguments_of(c10::ArrayRef<c10::IValue> values) {
  return ops::Arguments(values.data(), values.size());
}

// A call that is about to run, and the verdict on it.
class Prediction {
 public:
  Prediction(const ops::Operator& op, ops::Arguments arguments);

  [[nodiscard]] ops::Verdict verdict() const { return verdict_; }
  [[nodiscard]] bool is_intercepted() const { return intercepted_; }
  [[nodiscard]] bool has_odd_tensor() const { return has_odd_tensor_; }
  [[nodiscard]] double nanoseconds() const;
  // What is wrong with it, or nothing.
  [[nodiscard]] std::string fault_given(ops::Arguments outputs) const;
  [[nodiscard]] std::string describe() const;

 private:
  // Where a tensor was before the call. These are only compared.
  struct Place {
    std::size_t position;
    std::size_t item;
    const c10::TensorImpl* tensor;
    const c10::StorageImpl* storage;
  };

  ops::Operand operand_for(const c10::IValue& value, std::size_t position, std::size_t item);
  [[nodiscard]] std::string fault_in(const ops::Result& result, const c10::IValue& output) const;
  [[nodiscard]] bool depends_on_form(ops::Arguments arguments) const;

  ops::Operator op_;
  ops::Modes modes_ = ops::Modes::current();
  std::deque<ops::TensorType> types_;
  std::deque<c10::IValue> constants_;
  std::deque<std::vector<ops::Operand>> lists_;
  std::vector<ops::Operand> operands_;
  std::vector<Place> places_;
  ops::Results results_;
  ops::Verdict verdict_;
  bool intercepted_ = modes_.intercepted;
  bool has_odd_tensor_ = false;
  bool inconsistent_ = false;
};

struct Tally {
  std::int64_t known = 0;
  std::int64_t raises = 0;
  std::int64_t unknown = 0;
  std::int64_t odd = 0;  // of the unknown, those that raised or had an empty or unusual tensor
  double nanoseconds = 0;
  std::string unknown_example;
};

// Of one overload.
struct Account {
  ops::Operator op;
  Tally outermost;  // what a trace would hold, beneath any transform
  Tally parts;      // what autograd saw inside a composite
  Tally inner;      // all else that ran inside an operator
  Tally varied;
  std::vector<torch::jit::Stack> examples;  // a fair sample of the calls that returned
  std::int64_t returned = 0;
};

// It watches the operators of the thread that starts it.
struct Audit {
  std::map<std::string, Account> accounts;
  std::vector<std::string> faults;
  std::vector<std::string> surprises;  // calls that were known, and raised
  bool times = false;

  static Audit& get();
  void start();
  void stop();
  Account& account_of(const c10::OperatorName& name);
  void count(Tally& tally, const Prediction& prediction, bool raised) const;
  // The surprises become faults, unless the message tells of an error that depends on data.
  void settle(const std::string& message);
};

// Runs an operator on arguments that differ at random from its examples'.
void run_variations(Account& account, std::int64_t seed, std::int64_t count);

}  // namespace slipstream::checks
