// Makes new calls out of one that worked: other layouts, sizes, dtypes, arguments and modes.
#include <ATen/Context.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <ranges>

#include "audit.h"

namespace slipstream::checks {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t kMostElements = std::int64_t{1} << 22;

struct Sketch {
  Sizes sizes;
  c10::ScalarType dtype;
};

// Calls `change` on a value, or on each item of a copy of it if it is a list.
void for_each_leaf(c10::IValue& value, const std::function<void(c10::IValue&)>& change) {
  if (!value.isList()) return change(value);
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index) {
    c10::IValue item = list.get(index);
    change(item);
    list.set(index, item);
  }
  value = list;
}

bool is_array(const c10::IValue& value) {
  return value.isTensor() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

class Variation {
 public:
  Variation(const ops::Operator& op, std::mt19937_64& random) : op_(op), random_(random) {}

  bool chance(int percent) { return below(100) < percent; }

  // Empty if it would be too large.
  torch::jit::Stack of(torch::jit::Stack stack) {
    const bool is_gentle = chance(40);  // it keeps the operands valid, or is likely to
    if (!stack.empty() && !is_gentle && chance(55)) {
      const std::size_t position = below(stack.size());
      change_argument(stack[position], op_.schema().arguments()[position]);
    }
    for_each_array(stack, [&](c10::IValue& value, std::size_t) {
      sketches_.push_back({value.toTensor().sizes().vec(), value.toTensor().scalar_type()});
    });
    if (sketches_.empty()) return stack;
    while (chance(35)) replace_size(stack);
    if (!is_gentle && chance(35)) change_shape(pick(sketches_).sizes);
    if (!is_gentle && chance(45)) replace_dtype(sketches_[0].dtype, any_dtype());
    if (!is_gentle && chance(25)) pick(sketches_).dtype = any_dtype();
    const auto is_huge = [](const Sketch& each) {
      return ops::Strided{each.sizes}.numel() > kMostElements;
    };
    if (std::ranges::any_of(sketches_, is_huge)) return {};
    const int grad_percent = chance(50) ? 0 : 60;
    auto sketch = sketches_.begin();
    for_each_array(stack, [&](c10::IValue& value, std::size_t position) {
      value = make(*sketch++, op_.schema().arguments()[position].name(), chance(grad_percent));
    });
    if (op_.is(ops::InPlace) && stack.size() > 1 && chance(15))
      share_memory(stack[0], stack.size() > 2 && is_array(stack[2]) ? stack[2] : stack[1]);
    return stack;
  }

 private:
  std::int64_t below(std::size_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  template <class T>
  T& pick(std::vector<T>& choices) {
    return choices[below(choices.size())];
  }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  c10::ScalarType any_dtype() {
    return one_of({c10::kFloat, c10::kFloat, c10::kDouble, c10::kHalf, c10::kBFloat16, c10::kLong,
                   c10::kInt, c10::kShort, c10::kChar, c10::kByte, c10::kBool, c10::kComplexFloat,
                   c10::kComplexDouble});
  }

  static void for_each_array(torch::jit::Stack& stack,
                             const std::function<void(c10::IValue&, std::size_t)>& change) {
    for (std::size_t position = 0; position < stack.size(); ++position) {
      for_each_leaf(stack[position], [&](c10::IValue& value) {
        if (is_array(value)) change(value, position);
      });
    }
  }

  std::int64_t near(std::int64_t value) {
    if (value > INT32_MAX || value < INT32_MIN || chance(50)) return below(8) - 3;
    return value + one_of({-1, 1});
  }

  c10::IValue any_number() {
    return one_of<c10::IValue>({0, 1, 2, -1, 300, 0.5, -2.5, 1e6, 1e300, 1e-50, true, HUGE_VAL});
  }

  Sizes changed_list(Sizes list) {
    if (list.empty() || chance(15)) {
      list.push_back(below(4));
    } else if (chance(15)) {
      list.pop_back();
    } else {
      std::int64_t& item = pick(list);
      item = near(item);
    }
    return list;
  }

  void change_argument(c10::IValue& value, const c10::Argument& argument) {
    c10::TypePtr type = argument.real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) {
      if (chance(30)) return void(value = c10::IValue());
      type = optional->getElementType();
    }
    switch (type->kind()) {
      case c10::TypeKind::ScalarTypeType: value = any_dtype(); break;
      case c10::TypeKind::MemoryFormatType: value = below(4); break;
      case c10::TypeKind::BoolType: value = chance(50); break;
      case c10::TypeKind::FloatType: value = one_of({0., 0.5, 1., 2., -1.}); break;
      case c10::TypeKind::NumberType: value = any_number(); break;
      case c10::TypeKind::IntType:
      case c10::TypeKind::SymIntType: value = near(value.isInt() ? value.toInt() : 0); break;
      default:
        if (value.isIntList()) value = changed_list(value.toIntVector());
        if (value.isBoolList()) for_each_leaf(value, [&](c10::IValue& each) { each = chance(50); });
        if (value.isTensorList() && !value.toListRef().empty()) {
          std::vector<at::Tensor> tensors = value.toTensorVector();
          tensors.resize(chance(50) ? tensors.size() - 1 : tensors.size() + 1, tensors[0]);
          value = tensors;
        }
    }
  }

  // Wherever one size occurs it becomes another, so that the operands still fit together.
  void replace_size(torch::jit::Stack& stack) {
    Sizes& chosen = pick(sketches_).sizes;
    if (chosen.empty()) return;
    const std::int64_t before = pick(chosen);
    const auto after = one_of<std::int64_t>({0, 1, 1, 1, 1, 2, before + 1, 17});
    for (Sketch& sketch : sketches_) std::ranges::replace(sketch.sizes, before, after);
    for (std::size_t position = 0; position < stack.size(); ++position) {
      const std::string& name = op_.schema().arguments()[position].name();
      if (name.find("size") == std::string::npos && name.find("shape") == std::string::npos)
        continue;
      for_each_leaf(stack[position], [&](c10::IValue& value) {
        if (value.isInt() && value.toInt() == before) value = after;
      });
    }
  }

  void change_shape(Sizes& sizes) {
    if (sizes.empty() || chance(25)) {
      sizes.insert(sizes.begin() + below(sizes.size() + 1), 1 + below(3));
    } else if (chance(15)) {
      sizes.clear();
    } else if (chance(25)) {
      sizes.erase(sizes.begin() + below(sizes.size()));
    } else {
      pick(sizes) = one_of({0, 1, 1, 1, 2, 7});
    }
  }

  void replace_dtype(c10::ScalarType before, c10::ScalarType after) {
    for (Sketch& sketch : sketches_) {
      if (sketch.dtype == before) sketch.dtype = after;
    }
  }

  Sizes any_strides(const Sizes& sizes) {
    Sizes order(sizes.size());  // outermost first
    std::iota(order.begin(), order.end(), 0);
    if (order.size() > 2 && chance(25)) {
      std::rotate(order.begin() + 1, order.begin() + 2, order.end());  // channels last
    } else if (chance(35)) {
      std::ranges::shuffle(order, random_);
    }
    const bool has_gaps = chance(25);
    const bool is_expanded = chance(15);
    const bool has_odd_ones = chance(25);
    Sizes strides(sizes.size());
    std::int64_t stride = 1;
    for (const std::int64_t dim : std::views::reverse(order)) {
      if (is_expanded && chance(40)) continue;
      if (has_gaps && chance(40)) stride = chance(50) ? stride * 2 : stride + 1;
      strides[dim] = has_odd_ones && sizes[dim] == 1 ? below(2 * stride + 8) : stride;
      stride *= std::max<std::int64_t>(sizes[dim], 1);
    }
    return strides;
  }

  // Its elements are valid as indices, as probabilities or as divisors, whichever its name
  // suggests.
  at::Tensor make(const Sketch& sketch, const std::string& name, bool requires_grad) {
    const Sizes strides = any_strides(sketch.sizes);
    const std::int64_t offset = chance(25) ? below(5) : 0;
    std::int64_t extent = offset + 2;
    for (std::size_t dim = 0; dim < strides.size(); ++dim)
      extent += std::max<std::int64_t>(sketch.sizes[dim] - 1, 0) * strides[dim];
    const bool is_exact = c10::isIntegralType(sketch.dtype, true);
    const double element = !is_exact ? 0.5 : name == "other" || name == "tensor2" ? 1 : 0;
    at::Tensor memory = at::full({extent}, element, at::dtype(sketch.dtype));
    requires_grad &= !is_exact && !c10::InferenceMode::is_enabled();
    if (requires_grad && chance(60))
      return memory.set_requires_grad(true).clone().as_strided(sketch.sizes, strides, offset);
    at::Tensor tensor = memory.as_strided(sketch.sizes, strides, offset).detach();
    return requires_grad ? tensor.set_requires_grad(true) : tensor;
  }

  void share_memory(const c10::IValue& target, c10::IValue& other) {
    if (!is_array(target) || !is_array(other)) return;
    const at::Tensor& self = target.toTensor();
    if (self.scalar_type() != other.toTensor().scalar_type()) return;
    other = chance(30)
                ? self
                : self.as_strided(self.sizes(), self.strides(), self.storage_offset() + below(2));
  }

  const ops::Operator& op_;
  std::mt19937_64& random_;
  std::vector<Sketch> sketches_;
};

void run_and_compare(Account& account, torch::jit::Stack stack) {
  Audit& audit = Audit::get();
  // The operands outlive the call, so no result can have the address of one by chance.
  const torch::jit::Stack operands = stack;
  const Prediction prediction(account.op, arguments_of(operands));
  audit.count(account.varied, prediction, false);
  // Some kernels trust their callers, and would crash on the arguments that are left unknown.
  if (prediction.verdict() == ops::Verdict::Unknown) return;
  try {
    account.op.handle().callBoxed(stack);
  } catch (const std::exception& error) {
    if (prediction.verdict() == ops::Verdict::Raises) return;
    audit.surprises.push_back(prediction.describe());
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    return audit.settle(own != nullptr ? own->what_without_backtrace() : error.what());
  }
  std::string fault = prediction.fault_given(arguments_of(stack));
  if (!fault.empty()) audit.faults.push_back(std::move(fault));
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void run_variations(Account& account, std::int64_t seed, std::int64_t count) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  at::Context& context = at::globalContext();
  const auto restore = c10::make_scope_exit([&context, before = ops::Modes::current()] {
    context.setUserEnabledMkldnn(before.onednn);
    context.setSDPUseFlash(before.flash_attention);
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(before.default_dtype));
  });
  std::mt19937_64 random(seed);
  for (std::int64_t turn = 0; turn < count && !account.examples.empty(); ++turn) {
    Variation variation(account.op, random);
    torch::jit::Stack stack;
    const bool inference = variation.chance(15);
    {
      const c10::InferenceMode mode(variation.chance(inference ? 60 : 3));
      stack = variation.of(account.examples[random() % account.examples.size()]);
    }
    if (stack.empty()) continue;
    context.setUserEnabledMkldnn(variation.chance(75));
    context.setSDPUseFlash(variation.chance(80));
    c10::set_default_dtype(
        c10::scalarTypeToTypeMeta(variation.chance(90) ? c10::kFloat : c10::kDouble));
    const c10::InferenceMode mode(inference);
    const c10::AutoGradMode grad_mode(!inference && variation.chance(65));
    run_and_compare(account, std::move(stack));
  }
}

}  // namespace slipstream::checks
