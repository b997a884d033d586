// A transform of `torch.func`, or autocast, turns an operator into others and hands those to the
// dispatcher again. The tape lets such a call pass, and makes nodes of the plain ones inside it.
// To the recorder, they are all one operator. A subclass's `__torch_dispatch__` does the same in
// Python code, which the recorder follows, and so does a custom operator that is a composite.
#include <algorithm>
#include <exception>
#include <ranges>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "ops/relatives.h"
#include "record/tape/state.h"
#include "runtime/private_member.h"

namespace slipstream::record {
namespace {

SLIPSTREAM_PRIVATE_MEMBER(matches_policy, c10::TensorImpl::matches_policy);

using Changer = Tape::State::Counted::Changer;

bool is_transform_active() {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ - local.excluded_).has(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

template <class Test>
bool any_tensor(Arguments arguments, const Test& test) {
  bool found = false;
  for (const c10::IValue& argument : arguments)
    Identities::for_each_tensor(argument, [&](const at::Tensor& each) { found |= test(each); });
  return found;
}

bool wants_gradient(const at::Tensor& tensor) { return tensor.requires_grad(); }

}  // namespace

Changer Tape::State::changer_of(const ops::Operator& op, Arguments arguments) const {
  // The wrappers of `vjp` outlive it, and are taken off by whichever operator meets them.
  if (is_transform_active() || (has_wrappers && any_tensor(arguments, is_wrapper)))
    return Changer::Transform;
  // `jvp` asks where a tensor lies, to lay out its tangent alike. Either way has the same values.
  if (in_transformed_operator() && op.is(ops::Hidden) && !op.schema().hasAnyAliasInfo())
    return Changer::Transform;
  if (is_autocast(op, arguments)) return Changer::Autocast;
  const auto is_shell = [](const at::Tensor& each) {
    return each.unsafeGetTensorImpl()->is_python_dispatch();
  };
  return has_shells && any_tensor(arguments, is_shell) ? Changer::Subclass : Changer::None;
}

void Tape::State::begin_changed(Counted& call, const ops::Operator& op, Arguments arguments) {
  // Its rules may be any Python code.
  if (!op.is(ops::Builtin) && call.changer != Changer::Composite) give_up();
  // Autograd stands above `__torch_dispatch__`, and so has the operator that is not recorded.
  if (call.changer == Changer::Subclass &&
      (!op.written(arguments).empty() ||
       (c10::GradMode::is_enabled() && any_tensor(arguments, wants_gradient))))
    give_up();
  // The recorder must see its code, and take its operators one by one.
  if (call.is_followed() && (!is_outermost() || listens_to_all)) give_up();
  note_kernels(op, arguments);
  ++inner_operators;
  if (!call.is_followed() && (is_outermost() || is_autocast(op, arguments)))
    call.arguments.assign(arguments.begin(), arguments.end());
  if (is_autocast(op, arguments)) call.op = op;
  call.first_operator = ends.size();
  call.first_node = graph.nodes.size();
  call.first_tensor = static_cast<TensorId>(tensors.size());
  call.exceptions = std::uncaught_exceptions();
  changed.push_back(&call);
}

void Tape::State::declare_operands(const ops::Operator& op, Arguments arguments) {
  if (changed.back()->op == op) declare_cached_casts(*changed.back(), arguments);
  if (op == ops::known().lift_fresh || changer_of(op, arguments) != Changer::None) return;
  const std::vector<std::size_t> written = op.written(arguments);
  const std::optional<int> offset = op.schema().argumentIndexWithName("storage_offset");
  const bool has_offset = offset && !arguments[*offset].isNone();
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      if (!is_strided(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      if (is_unseen_number(tensor)) {
        start({.op = ops::known().clone,
               .inputs = {graph.add_constant(tensor.clone()), graph.add_constant({})}});
        return end({tensor});
      }
      const auto storage = storage_of_impl.find(tensor.storage().unsafeGetStorageImpl());
      if (storage == storage_of_impl.end()) return;
      // A rule has worked that out from where an older tensor lies, which no guard fixes.
      if (has_offset && in_transformed_operator() && !storages[storage->second].made_by) give_up();
      // It may also have filled a new tensor through a pointer.
      if (!unfilled.contains(storage->second)) return;
      if (std::ranges::count(written, position) != 0) {
        unfilled.erase(storage->second);
      } else if (!op.is(ops::View) && !op.is(ops::Unfilled) && !op.is(ops::Seeded) &&
                 tensor.numel() != 0) {
        give_up();
      }
    });
  }
}

// `vmap`'s rule for a product squeezes its result in place. No plan has such a change of shape, but
// nothing else knows that tensor yet, so a view may stand for it.
void Tape::State::reshape_as_view(Arguments arguments) {
  if (!running.is(ops::Reshapes) || running.is(ops::Rebinds) || !in_transformed_operator()) return;
  const std::optional<ops::Operator> view = ops::out_of_place(running.op.value());
  if (!view || running.writes.size() != 1 ||
      tensor_of_value[running.writes[0]] < changed.front()->first_tensor)
    return;
  running.op = view;
  running.writes.clear();
  running.effect = ir::Effect::Pure;
  tensor_of_impl.erase(arguments[0].toTensor().unsafeGetTensorImpl());
}

// A composite operator may read integers, such as lengths, straight from memory.
bool Tape::State::reads_integers_above(const Counted& call) const {
  std::unordered_set<const c10::StorageImpl*> unread;
  for (const c10::IValue& argument : call.arguments | std::views::drop(1)) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (is_strided(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
          tensor.numel() != 0 && c10::isIntegralType(tensor.scalar_type(), false))
        unread.insert(tensor.storage().unsafeGetStorageImpl());
    });
  }
  for (const ir::Node& node : graph.nodes | std::views::drop(call.first_node)) {
    node.for_each_read(graph, [&](ValueId id) {
      if (graph[id].kind == ValueKind::Tensor)
        unread.erase(storages[graph[id].storage].impl._unsafe_get_target());
    });
  }
  return !unread.empty();
}

void Tape::State::end_changed(Counted& call, c10::ArrayRef<c10::IValue> outputs) {
  changed.pop_back();
  if (std::uncaught_exceptions() > call.exceptions) {
    trouble = Trouble::OperatorThrew;
    return bridge::count_exceptions();
  }
  if (call.is_followed() || !is_outermost() || trouble != Trouble::None) return;
  if (call.changer == Changer::Transform && reads_integers_above(call)) give_up();
  unfilled.clear();
  // Autocast often has nothing to cast.
  if (call.changer == Changer::Autocast && ends.size() == call.first_operator + 1) return;
  ends.resize(call.first_operator);
  results.resize(call.first_operator);
  std::vector<ValueId>& seen = results.emplace_back();
  if (outputs.size() == 1 && outputs[0].isScalar()) seen.push_back(graph.add_constant(outputs[0]));
  if (outputs.size() == 1 && outputs[0].isTensor()) {
    const TensorId id = claim(outputs[0].toTensor());
    if (id != kNoTensor && tensors[id].is_wrapper) wrapper_results[ends.size()] = id;
    if (id != kNoTensor) seen.push_back(tensors[id].latest);
  }
  ends.push_back(graph.nodes.size());
  changed_end = ends.size();
}

TensorId Tape::State::claim(const at::Tensor& tensor) {
  const auto known = tensor_of_impl.find(tensor.unsafeGetTensorImpl());
  if (known != tensor_of_impl.end()) return known->second;
  has_wrappers = true;
  return is_wrapper(tensor) ? wrappers.emplace_back(add_wrapper(tensor)) : kNoTensor;
}

TensorId Tape::State::add_wrapper(const at::Tensor& tensor) {
  const ValueId value = graph.add_constant({});
  const auto id = static_cast<TensorId>(tensors.size());
  tensors.push_back({.impl = ir::WeakTensor(tensor.getIntrusivePtr()),
                     .first = value,
                     .latest = value,
                     .is_wrapper = true});
  held_of_tensor.push_back(kMadeInCall);
  tensor_of_impl.emplace(tensor.unsafeGetTensorImpl(), id);
  return id;
}

bool Tape::State::is_beneath_subclass(Arguments arguments) const {
  return std::ranges::count(changed, Changer::Subclass, &Counted::changer) != 0 &&
         any_tensor(arguments, wants_gradient) &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
}

bool Tape::is_shell(PyObject* tensor) {
  return bridge::unwrap(tensor).unsafeGetTensorImpl()->is_python_dispatch();
}

TensorId Tape::add_shell(PyObject* object) {
  const at::Tensor& tensor = bridge::unwrap(object);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // To ask for its type would run Python code.
  if ((impl.*matches_policy())(c10::TensorImpl::SizesStridesPolicy::CustomStrides) ||
      tensor.key_set().has(c10::DispatchKey::NestedTensor))
    return kNoTensor;
  state_->has_shells = true;
  const TensorId id = state_->add_wrapper(tensor);
  state_->graph.values[state_->tensors[id].first].type = ir::TensorType::of(tensor);
  return id;
}

std::size_t Tape::followed_operators() const {
  return std::ranges::count_if(state_->changed, &State::Counted::is_followed);
}

void Tape::may_open_composite(bool may) { state_->may_open_composite = may; }

std::size_t Tape::opened_composites() const { return state_->opened_composites; }

TensorId Tape::claim(PyObject* tensor) {
  if (State::is_wrapper(bridge::unwrap(tensor))) state_->claim(bridge::unwrap(tensor));
  return find(tensor);
}

bool Tape::is_wrapper(TensorId tensor) const {
  return tensor != kNoTensor && state_->tensors[tensor].is_wrapper;
}

bool Tape::has_live_wrappers() const {
  std::vector<TensorId>& wrappers = state_->wrappers;
  while (!wrappers.empty() && state_->tensors[wrappers.back()].impl.expired()) wrappers.pop_back();
  return !wrappers.empty();
}

bool Tape::in_transformed_operator() const { return state_->in_transformed_operator(); }

void Tape::drop_wrappers() { state_->wrappers.clear(); }

bool Tape::has_transformed() const { return state_->changed_end > state_->taken; }

void Tape::listen_to_all(bool listens) { state_->listens_to_all = listens; }

}  // namespace slipstream::record
