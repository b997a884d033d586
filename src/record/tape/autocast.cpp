// What is special to autocast for the CPU: it keeps its casts of weights, and it also acts inside
// operators that it has no kernel for.
#include "runtime/autocast.h"

#include <algorithm>

#include "record/tape/state.h"
#include "runtime/autocast_state.h"

namespace slipstream::record {
namespace {

std::vector<c10::ScalarType> dtypes_of(Arguments arguments) {
  std::vector<c10::ScalarType> dtypes;
  for (const c10::IValue& argument : arguments) {
    Identities::for_each_tensor(
        argument, [&](const at::Tensor& tensor) { dtypes.push_back(tensor.scalar_type()); });
  }
  return dtypes;
}

}  // namespace

bool Tape::State::is_autocast(const ops::Operator& op, Arguments arguments) {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastCPU;
  if (c10::impl::tls_is_dispatch_key_excluded(kKey) || !op.is(ops::Builtin) ||
      !op.handle().hasKernelForDispatchKey(kKey))
    return false;
  bool has_key = false;
  for (const c10::IValue& argument : arguments)
    for_each_tensor(argument, [&](const at::Tensor& each) { has_key |= each.key_set().has(kKey); });
  return has_key;
}

bool Tape::State::shares_cast_of(const at::Tensor& weight) const {
  const auto known = tensor_of_impl.find(weight.unsafeGetTensorImpl());
  return !owns_casts && known != tensor_of_impl.end() && held_of_tensor[known->second] >= 0 &&
         weight.requires_grad() && weight.scalar_type() == at::kFloat;
}

// No operator gives a cast that was kept.
void Tape::State::declare_cached_casts(const Counted& caller, Arguments arguments) {
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    if (!arguments[position].isTensor() || !caller.arguments[position].isTensor()) continue;
    const at::Tensor& cast = arguments[position].toTensor();
    const at::Tensor& weight = caller.arguments[position].toTensor();
    if (!cast.defined() || !is_strided(cast) || cast.scalar_type() == weight.scalar_type())
      continue;
    const auto known = tensor_of_impl.find(cast.unsafeGetTensorImpl());
    if (known != tensor_of_impl.end() && !tensors[known->second].is_inner) continue;
    forget(cast);
    const c10::AutoGradMode mode(cast.requires_grad());
    start({.op = shares_cast_of(weight) ? runtime::cached_cast_operator() : ops::known().to,
           .inputs = {argument(weight), graph.add_constant(cast.scalar_type()),
                      graph.add_constant(false), graph.add_constant(false), graph.add_constant({})},
           .hides_parts = true});
    end({cast});
  }
}

void Tape::State::route_through_cache(Arguments arguments) {
  if (changed.empty() || !changed.back()->op || running.op != ops::known().to) return;
  const at::Tensor& weight = arguments[0].toTensor();
  const auto is_weight = [&](const c10::IValue& each) {
    return each.isTensor() && each.toTensor().is_same(weight);
  };
  if (!shares_cast_of(weight) || std::ranges::none_of(changed.back()->arguments, is_weight) ||
      arguments[1].toScalarType() != at::autocast::get_autocast_dtype(at::kCPU) ||
      !at::autocast::is_autocast_cache_enabled())
    return;
  running.op = runtime::cached_cast_operator();
  running.hides_parts = true;  // other graphs may lead through it
}

void Tape::State::note_inner_autocast(Counted& call, const ops::Operator& op, Arguments arguments) {
  const Counted* caller = open.empty() ? nullptr : open.back();
  if (caller != nullptr && caller->op == op)
    casts_within |= dtypes_of(arguments) !=
                    dtypes_of(Arguments(caller->arguments.data(), caller->arguments.size()));
  if (!is_autocast(op, arguments)) return;
  call.op = op;
  call.arguments.assign(arguments.begin(), arguments.end());
}

void Tape::State::keep_autocast() {
  ops::Autocast autocast = runtime::current_autocast();
  const bool is_custom = running.effect == ir::Effect::Custom;
  if (!autocast.is_on() || !(casts_within || is_custom || (dynamic && running.is(ops::Contracts))))
    return;
  autocast.caches &= is_custom || !owns_casts;
  running.hides_parts |= autocast.caches;
  running.op = running.op.value().under(autocast);
}

void Tape::own_casts(bool owns) { state_->owns_casts = owns; }

bool Tape::owns_casts() const { return state_->owns_casts; }

}  // namespace slipstream::record
