// Which kernels the recorded operators ran. A plan stands for PyTorch's own, at every depth, so an
// operator that reaches any other is opaque, and a guard notices a change.
#include <algorithm>
#include <ranges>
#include <utility>

#include "record/tape_state.h"

namespace slipstream::record {
namespace {

const c10::DispatchKeySet kPlainKeys{c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU};

// For other sizes, a composite operator may call these in place of those that were recorded.
// clang-format off
constexpr std::pair<const char*, const char*> kChosenBySize[] = {
    {"aten::_adaptive_avg_pool2d", ""}, {"aten::_nnpack_spatial_convolution", ""},
    {"aten::_reshape_alias", ""}, {"aten::_slow_conv2d_forward", ""}, {"aten::_unsafe_view", ""},
    {"aten::add_", "Tensor"}, {"aten::addmm", ""}, {"aten::bmm", ""}, {"aten::clone", ""},
    {"aten::copy_", ""}, {"aten::mean", "dim"}, {"aten::mkldnn_convolution", ""}, {"aten::mm", ""},
    {"aten::mul", "Tensor"}, {"aten::sum", "dim_IntList"}, {"aten::view", ""}};
// clang-format on

c10::DispatchKeySet keys_of(Arguments arguments) {
  c10::DispatchKeySet keys;
  const auto add = [&](const c10::IValue& value) {
    if (value.isTensor()) keys = keys | value.unsafeToTensorImpl()->key_set();
  };
  for (const c10::IValue& value : arguments) {
    add(value);
    if (Tape::State::holds_tensors(value)) std::ranges::for_each(value.toListRef(), add);
    if (value.isDevice())
      keys = keys.add(c10::computeDispatchKey(std::nullopt, std::nullopt, value.toDevice()));
  }
  if (keys.empty()) keys = keys.add(c10::DispatchKey::CPU);
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (keys | local.included_) - local.excluded_;
}

}  // namespace

bool Tape::State::note_kernels(const c10::OperatorHandle& op, Arguments arguments) {
  return note_kernels(op, keys_of(arguments));
}

bool Tape::State::note_kernels(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  auto& calls = kernels[op];
  for (const auto& [known, is_own] : calls) {
    if (known == keys) return is_own;
  }
  return calls.emplace_back(keys, registrations.add(op, keys)).second;
}

Tape::Kernels Tape::take_kernels() {
  State& tape = *state_;
  std::string replaced;
  const auto require = [&](const c10::OperatorHandle& op) {
    if (!op.schema().name().starts_with("aten::") || tape.kernels.contains(op) ||
        tape.note_kernels(op, kPlainKeys))
      return;
    replaced = c10::toString(op.operator_name());
  };
  // The tape makes some nodes itself, such as the copy that stands for `torch.tensor`.
  bool may_choose = false;
  const std::size_t first = std::exchange(tape.kernels_start, tape.graph.nodes.size());
  for (const ir::Node& node : tape.graph.nodes | std::views::drop(first)) {
    // The operator of an opaque node may be gone.
    if (!node.op || node.effect == ir::Effect::Opaque) continue;
    require(*node.op);
    may_choose = may_choose || (node.varies && is_composite(*node.op));
    for (const ir::Node& part : node.parts) {
      if (part.op) require(*part.op);
    }
  }
  for (const auto& [name, overload] : kChosenBySize) {
    if (may_choose) require(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
  }
  tape.kernels.clear();
  return {std::exchange(tape.registrations, {}), std::move(replaced)};
}

}  // namespace slipstream::record
