#include "audit.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <random>
#include <sstream>

namespace slipstream::checks {
namespace {

using ops::Lineage;
using ops::Operand;
using ops::Result;
using ops::Verdict;

constexpr std::size_t kMostExamples = 24;
constexpr std::int64_t kMostElementsInExample = 20000;

constexpr std::string_view kErrorsOfData[] = {
    "ZeroDivisionError",
    "out of bounds",
    "index out of range in self",
    "INDICES element is out of DATA bounds",
    "elements of input should be between 0 and 1",
    "elements of target should be between 0 and 1",
    "Class values must be",
    "invalid multinomial distribution",
    "probability tensor contains",
    "Expected p_in >= 0",
    "singular",
    "not positive-definite",
    "is not finite",
};

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && Operand::constant(tensor).is_ordinary &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

void print(std::ostream& out, const ops::Strided& x, std::int64_t offset, bool requires_grad) {
  out << x.dtype << x.sizes << '/' << x.strides << '+' << offset << (requires_grad ? " grad" : "");
}

void print(std::ostream& out, const Operand& operand) {
  switch (operand.kind) {
    case Operand::Kind::None: out << "None"; break;
    case Operand::Kind::Constant: out << *operand.boxed; break;
    case Operand::Kind::Number:
      if (!operand.has_value) {
        out << operand.dtype;
      } else if (operand.dtype == c10::kDouble) {
        out << c10::IValue(operand.real);
      } else {
        out << (operand.dtype == c10::kBool ? "bool " : "") << operand.integer;
      }
      break;
    case Operand::Kind::Tensor:
      print(out, operand, operand.offset, operand.requires_grad);
      out << " @" << operand.storage << (operand.lineage == Lineage::Locked ? " locked" : "")
          << (operand.is_inference ? " inference" : "") << (operand.is_ordinary ? "" : " unusual");
      break;
    case Operand::Kind::List:
      out << '[';
      for (const Operand& item : std::span(operand.items, std::min(operand.count, 8U))) {
        print(out, item);
        out << "; ";
      }
      out << ']';
  }
}

bool are_alike(const ops::Results& a, const ops::Results& b) {
  return std::ranges::equal(a, b, [](const Result& x, const Result& y) {
    return x.type == y.type && x.offset == y.offset && x.kind == y.kind;
  });
}

// An example keeps no history alive, and does not change with a list that its caller reuses.
std::optional<c10::IValue> example_of(const c10::IValue& value) {
  if (value.isList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (std::size_t index = 0; index < list.size(); ++index) {
      std::optional<c10::IValue> item = example_of(list.get(index));
      if (!item) return std::nullopt;
      list.set(index, *item);
    }
    return list;
  }
  if (!value.isTensor()) return value;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined()) return c10::IValue();
  if (!Operand::constant(value).is_ordinary || tensor.numel() > kMostElementsInExample)
    return std::nullopt;
  return is_plain(tensor) ? c10::IValue(tensor.tensor_data()) : value;
}

std::optional<torch::jit::Stack> example_of(ops::Arguments arguments) {
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) {
    std::optional<c10::IValue> value = example_of(argument);
    if (!value) return std::nullopt;
    stack.push_back(std::move(*value));
  }
  return stack;
}

enum class Depth : std::uint8_t { Outermost, InComposite, InKernel };

thread_local Depth depth = Depth::Outermost;
thread_local at::CallbackHandle callback;

struct Running : at::ObserverContext {
  Running(Account& account, ops::Arguments arguments)
      : account(account), prediction(account.op, arguments) {}

  Account& account;
  Prediction prediction;
  Tally* tally = nullptr;
  Depth outside = depth;
  int exceptions = std::uncaught_exceptions();
  std::optional<torch::jit::Stack> example;
};

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  const std::optional<c10::OperatorName> name = function.operator_name();
  if (!name || name->name.starts_with("type_checks::") || name->name.starts_with("profiler::"))
    return nullptr;
  Audit& audit = Audit::get();
  Account& account = audit.account_of(*name);
  auto running = std::make_unique<Running>(account, function.inputs());
  if (running->prediction.is_intercepted()) return running;
  const bool is_composite = account.op.is_composite();
  const bool is_part = depth == Depth::InComposite && !is_composite && c10::GradMode::is_enabled();
  running->tally = depth == Depth::Outermost ? &account.outermost
                   : is_part                 ? &account.parts
                                             : &account.inner;
  depth = is_composite && depth != Depth::InKernel ? Depth::InComposite : Depth::InKernel;
  if (running->prediction.verdict() == Verdict::Known && !audit.times)
    running->example = example_of(function.inputs());
  return running;
}

void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& running = static_cast<Running&>(*context);
  Audit& audit = Audit::get();
  depth = running.outside;
  const bool raised = std::uncaught_exceptions() > running.exceptions;
  if (running.tally != nullptr) audit.count(*running.tally, running.prediction, raised);
  if (raised) {
    if (running.prediction.verdict() == Verdict::Known)
      audit.surprises.push_back(running.prediction.describe());
    return;
  }
  std::string fault = running.prediction.fault_given(arguments_of(function.outputs()));
  if (!fault.empty()) audit.faults.push_back(std::move(fault));
  if (!running.example) return;
  Account& account = running.account;
  std::mt19937_64 random(++account.returned);
  if (account.examples.size() < kMostExamples) {
    account.examples.push_back(std::move(*running.example));
  } else if (const std::size_t slot = random() % account.returned; slot < kMostExamples) {
    account.examples[slot] = std::move(*running.example);
  }
}

}  // namespace

Prediction::Prediction(const ops::Operator& op, ops::Arguments arguments) : op_(op) {
  for (std::size_t position = 0; position < arguments.size(); ++position)
    operands_.push_back(operand_for(arguments[position], position, 0));
  verdict_ = ops::infer_types(op_, operands_, modes_, results_);
  inconsistent_ = verdict_ == Verdict::Known && depends_on_form(arguments);
}

Operand Prediction::operand_for(const c10::IValue& value, std::size_t position, std::size_t item) {
  if (value.isTensorList() || value.isOptionalTensorList()) {
    std::vector<Operand>& items = lists_.emplace_back();
    for (const c10::IValue& each : value.toListRef())
      items.push_back(operand_for(each, position, items.size()));
    return Operand::list(items);
  }
  if (!value.isTensor()) return Operand::constant(constants_.emplace_back(value));
  const at::Tensor& tensor = value.toTensor();
  has_odd_tensor_ |=
      tensor.defined() && (!Operand::constant(value).is_ordinary || tensor.numel() == 0);
  if (!is_plain(tensor)) {
    using enum c10::DispatchKey;
    intercepted_ |= tensor.key_set().has(Python) || tensor.key_set().has(FuncTorchBatched) ||
                    tensor.key_set().has(FuncTorchGradWrapper);
    Operand operand = Operand::constant(value);
    operand.sizes = operand.strides = {};
    return operand;
  }
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  places_.push_back({position, item, tensor.unsafeGetTensorImpl(), storage});
  const auto number = std::ranges::find(places_, storage, &Place::storage) - places_.begin();
  return Operand::tensor(types_.emplace_back(ops::TensorType::of(tensor)), tensor.storage_offset(),
                         static_cast<std::int32_t>(number), ops::lineage_of(tensor));
}

// Operands in another form must give the same answer, and with less known of them, that or none.
bool Prediction::depends_on_form(ops::Arguments arguments) const {
  std::vector<Operand> other;
  ops::Results results;
  for (const c10::IValue& argument : arguments) other.push_back(Operand::constant(argument));
  if (ops::infer_types(op_, other, modes_, results) != Verdict::Known ||
      !are_alike(results, results_))
    return true;
  other = operands_;
  std::deque<std::vector<Operand>> lists;
  for (std::size_t position = 0; position < other.size(); ++position) {
    Operand& operand = other[position];
    operand.lineage = Lineage::Unknown;
    if (operand.is_number && !arguments[position].isBool() &&
        op_.schema().arguments()[position].type()->kind() != c10::TypeKind::IntType) {
      operand = Operand::unknown_number(operand.dtype);
    } else if (arguments[position].isIntList()) {
      lists.emplace_back();
      for (const c10::IValue& each : arguments[position].toListRef())
        lists.back().push_back(Operand::number(each.toInt()));
      operand = Operand::list(lists.back());
    }
  }
  const Verdict verdict = ops::infer_types(op_, other, modes_, results);
  return verdict == Verdict::Raises || (verdict == Verdict::Known && !are_alike(results, results_));
}

double Prediction::nanoseconds() const {
  constexpr int kRepeats = 16;
  ops::Results results;
  double least = HUGE_VAL;  // of a few tries, as the thread may be interrupted
  for (int attempt = 0; attempt < 2; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    for (int turn = 0; turn < kRepeats; ++turn) ops::infer_types(op_, operands_, modes_, results);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    least = std::min(least, time.count() / kRepeats);
  }
  return least;
}

std::string Prediction::fault_in(const Result& result, const c10::IValue& output) const {
  if (result.kind == Result::Kind::Number)
    return Operand::constant(output).dtype == result.type.dtype ? "" : "another kind of number";
  const bool is_defined = output.isTensor() && output.toTensor().defined();
  if (is_defined == (result.kind == Result::Kind::Undefined))
    return is_defined ? "a tensor where none was expected" : "no tensor";
  if (!is_defined) return "";
  const at::Tensor& tensor = output.toTensor();
  if (!result.type.matches(tensor) || tensor.storage_offset() != result.offset) {
    std::ostringstream out;
    print(out, {tensor.sizes(), tensor.strides(), tensor.scalar_type()}, tensor.storage_offset(),
          tensor.requires_grad());
    out << (tensor.key_set() == result.type.keys ? "" : " with other keys") << ", not ";
    print(out, {result.type.sizes, result.type.strides, result.type.dtype}, result.offset,
          result.type.requires_grad);
    return out.str();
  }
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (result.kind == Result::Kind::Fresh) {
    if (std::ranges::count(places_, storage, &Place::storage) != 0) return "an operand's memory";
  } else {
    const auto place = std::ranges::find_if(places_, [&](const Place& each) {
      return each.position == result.operand && each.item == result.item;
    });
    if (place == places_.end() || place->storage != storage) return "other memory";
    if ((place->tensor == tensor.unsafeGetTensorImpl()) != (result.kind == Result::Kind::Same))
      return result.kind == Result::Kind::Same ? "another tensor" : "its very operand";
  }
  const Lineage lineage = ops::lineage_of(tensor);
  const bool is_right = result.lineage == lineage || result.lineage == Lineage::Unknown ||
                        (result.lineage == Lineage::Writable && lineage == Lineage::Owner);
  return is_right ? "" : "another lineage";
}

std::string Prediction::fault_given(ops::Arguments outputs) const {
  if (verdict_ == Verdict::Unknown) return "";
  if (verdict_ == Verdict::Raises) return describe() + " did not raise";
  if (inconsistent_) return describe() + " depends on the form of its operands";
  std::vector<c10::IValue> flat;
  for (const c10::IValue& output : outputs) {
    const auto items = output.isList() ? output.toListRef() : c10::ArrayRef(output);
    flat.insert(flat.end(), items.begin(), items.end());
  }
  if (flat.size() != results_.size()) return describe() + " gave another number of results";
  for (std::size_t index = 0; index < flat.size(); ++index) {
    const std::string fault = fault_in(results_[index], flat[index]);
    if (!fault.empty())
      return describe() + " gave as result " + std::to_string(index) + ": " + fault;
  }
  return "";
}

std::string Prediction::describe() const {
  std::ostringstream out;
  out << op_.name() << '(';
  for (const Operand& operand : operands_) {
    print(out, operand);
    if (&operand != &operands_.back()) out << ", ";
  }
  out << ')' << (modes_.grad_enabled ? "" : " no_grad") << (modes_.inference ? " inference" : "")
      << (modes_.bare ? " bare" : "") << (modes_.onednn ? "" : " no_onednn")
      << (modes_.flash_attention ? "" : " no_flash")
      << (modes_.default_dtype == c10::kFloat ? "" : " default_float64");
  return out.str();
}

// It is never destroyed: its tensors must not outlive PyTorch's allocator.
Audit& Audit::get() {
  static auto* const audit = new Audit;
  return *audit;
}

void Audit::start() {
  callback = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                            .needsInputs(true)
                                            .needsOutputs(true)
                                            .scopes({at::RecordScope::FUNCTION}));
}

void Audit::stop() { at::removeCallback(callback); }

Account& Audit::account_of(const c10::OperatorName& name) {
  const std::string key = c10::toString(name);
  const auto found = accounts.find(key);
  if (found != accounts.end()) return found->second;
  const ops::Operator op(*c10::Dispatcher::singleton().findSchema(name));
  return accounts.emplace(key, Account{op}).first->second;
}

void Audit::count(Tally& tally, const Prediction& prediction, bool raised) const {
  const Verdict verdict = prediction.verdict();
  ++(verdict == Verdict::Known    ? tally.known
     : verdict == Verdict::Raises ? tally.raises
                                  : tally.unknown);
  if (verdict == Verdict::Unknown) {
    const bool is_odd = raised || prediction.has_odd_tensor();
    if (tally.unknown - 1 == tally.odd) tally.unknown_example = prediction.describe();
    if (is_odd) ++tally.odd;
  }
  if (times) tally.nanoseconds += prediction.nanoseconds();
}

void Audit::settle(const std::string& message) {
  const bool is_of_data = std::ranges::any_of(kErrorsOfData, [&](std::string_view words) {
    return message.find(words) != std::string::npos;
  });
  for (const std::string& call : std::exchange(surprises, {})) {
    if (!is_of_data) faults.push_back(call + " raised: " + message.substr(0, message.find('\n')));
  }
}

}  // namespace slipstream::checks
