#include "runtime/registrations.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <string_view>
#include <typeinfo>
#include <unordered_map>
#include <utility>

#include "ops/operator.h"
#include "runtime/private_member.h"

namespace slipstream::runtime {
namespace {

SLIPSTREAM_PRIVATE_MEMBER(definition_of, c10::OperatorHandle::operatorDef_);
SLIPSTREAM_PRIVATE_MEMBER(table_of, c10::impl::OperatorEntry::dispatchTable_);
SLIPSTREAM_PRIVATE_MEMBER(boxed_of, c10::KernelFunction::boxed_kernel_func_);
SLIPSTREAM_PRIVATE_MEMBER(function_of, c10::BoxedKernel::boxed_kernel_func_);
SLIPSTREAM_PRIVATE_MEMBER(functor_of, c10::BoxedKernel::functor_);

// An operator's table is freed with it, so a count of its deregistrations stands in. Names that
// share a count cost each other a recording, and in return there is no lock.
std::uintptr_t& deregistrations(const c10::OperatorName& name) {
  static std::array<std::uintptr_t, 4096> counts;
  return counts[std::hash<c10::OperatorName>()(name) % counts.size()];
}

class Listener final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    __atomic_add_fetch(&deregistrations(op.operator_name()), 1, __ATOMIC_RELAXED);
  }
};

// `origin` names the file that made a registration.
bool is_pytorchs(const std::string& origin) {
  return origin.find("aten/src/ATen/") != std::string::npos ||
         origin.find("torch/csrc/") != std::string::npos;
}

// Each question adds a token to a list in the kernel, which has no lock of its own.
std::string origin_of_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  static std::mutex asking;
  const auto unlock = [] { asking.unlock(); };
  [[maybe_unused]] static const int watching_forks =
      pthread_atfork([] { asking.lock(); }, unlock, unlock);
  const std::scoped_lock lock(asking);
  return op.getComputedKernelForDispatchKey(key).debug();
}

// The answers are kept, so that those lists do not grow with each recording.
bool has_own_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                    const c10::KernelFunction& entry) {
  using Function = c10::BoxedKernel::InternalBoxedKernelFunction;
  static thread_local std::unordered_map<const void*, std::pair<Function*, bool>> known;
  Function* present = entry.*boxed_of().*function_of();
  if (present == nullptr) return true;
  auto& [function, is_own] = known[&entry];
  if (std::exchange(function, present) != present) is_own = is_pytorchs(origin_of_kernel(op, key));
  return is_own;
}

}  // namespace

void Registrations::listen() {
  [[maybe_unused]] static const auto* const for_good = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
}

bool Registrations::add(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  if (!ops::Operator(op).is(ops::Builtin) || !is_pytorchs(op.debug())) {
    add_word(&deregistrations(op.operator_name()), op, nullptr);
    return false;
  }
  // Other devices have kernels from elsewhere as a rule, and their operators are never lowered.
  const bool on_cpu = keys.highestBackendKey() == c10::BackendComponent::CPUBit;
  bool is_own = true;
  for (const c10::DispatchKey key : keys) {
    const int index = c10::getDispatchTableIndexForDispatchKey(key);
    if (index < 0) continue;
    const c10::KernelFunction& entry = ((op.*definition_of())->op.*table_of())[index];
    add_word(&(entry.*boxed_of().*function_of()), op, c10::toString(key));
    is_own &= !on_cpu || has_own_kernel(op, key, entry);
  }
  return is_own;
}

bool Registrations::add_python_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      op.hasKernelForDispatchKey(c10::DispatchKey::CPU))
    return false;
  const auto kernel_for = [&](c10::DispatchKey key) -> const c10::BoxedKernel& {
    return ((op.*definition_of())->op.*table_of())[c10::getDispatchTableIndexForDispatchKey(key)].*
           boxed_of();
  };
  const auto functor = kernel_for(c10::DispatchKey::CPU).*functor_of();
  const c10::OperatorKernel* kernel = functor.get();
  if (kernel == nullptr ||
      std::string_view(typeid(*kernel).name()).find("PythonKernelHolder") == std::string_view::npos)
    return false;
  for (const c10::DispatchKey key : keys) {
    if (!kernel_for(key).isFallthrough() && kernel_for(key).*functor_of() != functor) return false;
  }
  const std::size_t known = words_.size();
  add_word(&deregistrations(op.operator_name()), op, nullptr);
  for (const c10::DispatchKey key : keys) {
    add_word(&(kernel_for(key).*function_of()), op, c10::toString(key));
    add_word(&(kernel_for(key).*functor_of()), op, c10::toString(key));
  }
  if (words_.size() > known) kernels_.push_back(std::make_shared<decltype(functor)>(functor));
  return true;
}

void Registrations::add_word(const void* address, const c10::OperatorHandle& op, const char* key) {
  if (std::ranges::find(words_, address, &Word::address) != words_.end()) return;
  words_.push_back({address, Word{address, 0}.difference()});
  subjects_.push_back({c10::toString(op.operator_name()), key});
}

bool Registrations::lost_an_operator() const {
  for (std::size_t i = 0; i < words_.size(); ++i) {
    if (subjects_[i].key == nullptr && words_[i].difference() != 0) return true;
  }
  return false;
}

std::string Registrations::first_change() const {
  for (std::size_t i = 0; i < words_.size(); ++i) {
    if (words_[i].difference() == 0) continue;
    const auto& [op, key] = subjects_[i];
    return (key != nullptr ? c10::str("the ", key, " kernel of ") : "the definition of ") + op;
  }
  return "a kernel";
}

}  // namespace slipstream::runtime
