// Which kernels the recorded operators ran. A plan stands for PyTorch's own, at every depth, so an
// operator that reaches any other counts as custom, and a guard notices a change.
#include <algorithm>
#include <ranges>
#include <utility>

#include "ops/relatives.h"
#include "record/tape/state.h"

namespace slipstream::record {
namespace {

const c10::DispatchKeySet kPlainKeys{c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU};

c10::DispatchKeySet keys_of(Arguments arguments) {
  c10::DispatchKeySet keys;
  const auto add = [&](const c10::IValue& value) {
    if (value.isTensor()) keys = keys | value.unsafeToTensorImpl()->key_set();
  };
  for (const c10::IValue& value : arguments) {
    add(value);
    if (Identities::holds_tensors(value)) std::ranges::for_each(value.toListRef(), add);
    if (value.isDevice())
      keys = keys.add(c10::computeDispatchKey(std::nullopt, std::nullopt, value.toDevice()));
  }
  if (keys.empty()) keys = keys.add(c10::DispatchKey::CPU);
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (keys | local.included_) - local.excluded_;
}

}  // namespace

bool Tape::State::note_kernels(const ops::Operator& op, Arguments arguments) {
  return note_kernels(op, keys_of(arguments));
}

bool Tape::State::note_kernels(const ops::Operator& op, c10::DispatchKeySet keys) {
  auto& calls = kernels[op.handle()];
  for (const auto& [known, is_own] : calls) {
    if (known == keys) return is_own;
  }
  return calls.emplace_back(keys, registrations.add(op.handle(), keys)).second;
}

bool Tape::State::opens_composite(const ops::Operator& op, Arguments arguments) {
  if (!std::exchange(may_open_composite, false) || op.is(ops::Builtin) || !is_outermost() ||
      op.schema().hasAnyAliasInfo() ||
      !registrations.add_python_composite(op.handle(), keys_of(arguments)))
    return false;
  ++opened_composites;
  return true;
}

Tape::Kernels Tape::take_kernels() {
  State& tape = *state_;
  std::string replaced;
  const auto require = [&](const ops::Operator& op) {
    if (!op.is(ops::Builtin) || tape.kernels.contains(op.handle()) ||
        tape.note_kernels(op, kPlainKeys))
      return;
    replaced = op.name();
  };
  // The tape makes some nodes itself, such as the copy that stands for `torch.tensor`.
  bool may_choose = false;
  const std::size_t first = std::exchange(tape.kernels_start, tape.graph.nodes.size());
  for (const ir::Node& node : tape.graph.nodes | std::views::drop(first)) {
    // The operator of a custom node may be gone.
    if (!node.op || node.effect == ir::Effect::Custom) continue;
    require(*node.op);
    may_choose = may_choose || (node.varies && node.op->is_composite());
    for (const ir::Node& part : node.parts) {
      if (part.op) require(*part.op);
    }
  }
  if (may_choose) std::ranges::for_each(ops::chosen_by_size(), require);
  tape.kernels.clear();
  return {std::exchange(tape.registrations, {}), std::move(replaced)};
}

}  // namespace slipstream::record
