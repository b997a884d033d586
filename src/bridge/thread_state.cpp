#include "bridge/thread_state.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>
#include <cfenv>
#include <cstring>

#include "bridge/torch_objects.h"
#include "runtime/autocast_state.h"
#include "runtime/private_member.h"

// Its header would include Python's.
namespace torch::tensors {
TORCH_API c10::DispatchKey get_default_dispatch_key();
}

namespace slipstream::bridge {
namespace {

SLIPSTREAM_PRIVATE_MEMBER(first_switch, at::Context::enabled_cudnn);
SLIPSTREAM_PRIVATE_MEMBER(precision_table, at::Context::fp32_precision);

std::string truth(bool value) { return value ? "True" : "False"; }

// Numbers the states of `at::Context`. It compares the members as bytes, which is quicker than
// forty getters, and covers the switches that a later PyTorch adds.
class Switches {
 public:
  struct State {
    std::vector<char> bytes;
    std::vector<at::Float32Precision> precisions;
    bool deterministic = false;
    std::vector<Fact> facts;
  };

  Switches() {
    const auto& table = context_.*precision_table();
    size_ = reinterpret_cast<const char*>(&table) - bytes_;
    for (const auto& [key, precision] : table) precisions_.push_back(&precision);
    look_up();
  }

  std::uint32_t current() {
    if (!is_current(states_[latest_])) [[unlikely]]
      look_up();
    return latest_;
  }

  const State& operator[](std::uint32_t number) const { return states_[number]; }

 private:
  [[nodiscard]] bool is_current(const State& state) const {
    bool same = std::memcmp(bytes_, state.bytes.data(), size_) == 0;
    for (std::size_t i = 0; i < precisions_.size(); ++i)
      same &= *precisions_[i] == state.precisions[i];
    return same;
  }

  [[gnu::noinline]] void look_up() {
    latest_ = std::ranges::find_if(states_, [&](const State& each) { return is_current(each); }) -
              states_.begin();
    if (latest_ < states_.size()) return;
    State state{{bytes_, bytes_ + size_}, {}, context_.deterministicAlgorithms(), facts()};
    for (const at::Float32Precision* each : precisions_) state.precisions.push_back(*each);
    states_.push_back(std::move(state));
  }

  [[nodiscard]] std::vector<Fact> facts() const {
    std::string order;
    for (const at::SDPBackend backend : context_.sDPPriorityOrder())
      order += std::to_string(static_cast<int>(backend));
    const auto precision = [&](at::Float32Op op) {
      return at::precision2str(context_.float32Precision(at::Float32Backend::MKLDNN, op));
    };
    return {
        {"torch.are_deterministic_algorithms_enabled()", truth(context_.deterministicAlgorithms())},
        {"torch.backends.mkldnn.enabled", truth(context_.userEnabledMkldnn())},
        {"torch.backends.mkldnn.matmul.fp32_precision", precision(at::Float32Op::MATMUL)},
        {"torch.backends.mkldnn.conv.fp32_precision", precision(at::Float32Op::CONV)},
        {"torch.backends.cudnn.enabled", truth(context_.userEnabledCuDNN())},
        {"NNPACK", truth(context_.userEnabledNNPACK())},
        {"sdpa_kernel allows FLASH_ATTENTION", truth(context_.userEnabledFlashSDP())},
        {"sdpa_kernel allows MATH", truth(context_.userEnabledMathSDP())},
        {"sdpa_kernel's priorities", order}};
  }

  at::Context& context_ = at::globalContext();
  const char* bytes_ = reinterpret_cast<const char*>(&(context_.*first_switch()));
  std::size_t size_ = 0;
  std::vector<const at::Float32Precision*> precisions_;  // the table's keys never change
  std::vector<State> states_;
  std::uint32_t latest_ = 0;
};

Switches& all_switches() {
  static auto* const switches = new Switches;  // a daemon thread may outlive destructors
  return *switches;
}

std::uint32_t floating_point_controls() {
#if defined(__x86_64__)
  constexpr std::uint32_t kControls = 0xFFC0;  // the rest are flags that arithmetic raises
  return __builtin_ia32_stmxcsr() & kControls;
#elif defined(__aarch64__)
  std::uint64_t controls = 0;
  asm volatile("mrs %0, fpcr" : "=r"(controls));
  return static_cast<std::uint32_t>(controls);
#else
  return std::fegetround();  // PyTorch cannot flush denormals here
#endif
}

[[gnu::noinline]] std::uint64_t other_autocast_dtypes() {
  constexpr int kBitsPerDtype = 6;
  std::uint64_t packed = 0;
  for (const at::DeviceType device : {at::kCUDA, at::kXPU, at::kMPS, at::kHPU, at::kXLA, at::kIPU,
                                      at::kMTIA, at::kMAIA, at::kPrivateUse1}) {
    packed = (packed << kBitsPerDtype) |
             static_cast<std::uint64_t>(at::autocast::get_autocast_dtype(device));
  }
  return packed;
}

}  // namespace

ThreadState ThreadState::current() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  Switches& switches = all_switches();
  ThreadState state{
      .included_keys = keys.included_.raw_repr(),
      .excluded_keys = keys.excluded_.raw_repr(),
      .switches = switches.current(),
      .floating_point = floating_point_controls(),
      .default_backend = static_cast<std::uint16_t>(torch::tensors::get_default_dispatch_key()),
      .default_dtype = static_cast<std::int8_t>(c10::get_default_dtype_as_scalartype()),
      .grad_enabled = autograd.get_grad_mode(),
      .inference_mode = autograd.get_inference_mode(),
      .replays_views = autograd.get_view_replay_enabled(),
      .enforces_grad_layout = autograd.get_grad_layout_enforcement_enabled(),
      .warns_always = c10::WarningUtils::get_warnAlways(),
      .autocast = !keys.excluded_.isSupersetOf(c10::autocast_dispatch_keyset)};
  state.deterministic = switches[state.switches].deterministic;
  if (state.autocast) {
    state.cpu_autocast_dtype = static_cast<std::int8_t>(at::autocast::get_autocast_dtype(at::kCPU));
    state.other_autocast_dtypes = bridge::other_autocast_dtypes();
  }
  const bool has_modes = at::impl::PythonTorchFunctionTLS::stack_len() != 0;
  if (PyObject* mode = has_modes ? only_function_mode() : nullptr)
    state.has_default_device = Py_IS_TYPE(mode, torch_types().device_mode);
  state.hooked = !c10::default_included_set.isSupersetOf(keys.included_) ||
                 (has_modes && !state.has_default_device) ||
                 torch::autograd::AnomalyMode::is_enabled();
  if (at::SavedTensorDefaultHooks::get_hooks().has_value())
    state.only_saves_are_hooked = !std::exchange(state.hooked, true);
  return state;
}

ThreadState ThreadState::without_cpu_autocast() const {
  ThreadState state = *this;
  const c10::DispatchKeySet excluded = c10::DispatchKeySet(c10::DispatchKeySet::RAW, excluded_keys)
                                           .add(c10::DispatchKey::AutocastCPU);
  state.excluded_keys = excluded.raw_repr();
  state.autocast = !excluded.isSupersetOf(c10::autocast_dispatch_keyset);
  state.cpu_autocast_dtype = 0;
  if (!state.autocast) state.other_autocast_dtypes = 0;
  return state;
}

std::vector<Fact> ThreadState::rare_facts() const {
  std::vector<Fact> facts = all_switches()[switches].facts;
  facts.insert(facts.end(),
               {{"the state of torch.backends", "#" + std::to_string(switches)},
                {"torch.set_flush_denormal's register", std::to_string(floating_point)},
                {"the default tensor type", c10::toString(c10::DispatchKey{default_backend})},
                {"view replay", truth(replays_views)},
                {"the enforcement of gradients' layouts", truth(enforces_grad_layout)},
                {"torch.is_warn_always_enabled()", truth(warns_always)}});
  return facts;
}

}  // namespace slipstream::bridge
