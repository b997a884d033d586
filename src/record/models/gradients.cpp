// Backward passes, and the attributes of tensors that belong to autograd. Whatever these models
// leave out, such as most uses of hooks, is a real call.
#include <algorithm>

#include "guards/literal.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

bool requires_grad(Recorder& r, Value* tensor) {
  const TensorId id = r.tensor_id(tensor);
  return id != kNoTensor && r.tape().requires_grad(id);
}

// An in-place operator has given an older tensor its first history, after the guards looked at it.
bool gained_history(Recorder& r, Value* tensor) {
  return tensor->origin == Origin::Outside && requires_grad(r, tensor) &&
         !r.tape().required_grad(tensor->tensor);
}

// Neither of these two holds of a view that was made without gradients: PyTorch must be asked.
bool is_leaf(Recorder& r, Value* tensor) {
  return !gained_history(r, tensor) && r.gradient(tensor, false) != nullptr;
}

bool has_history(Recorder& r, Value* tensor) {
  return tensor->origin == Origin::Outside && !r.refused() && !gained_history(r, tensor) &&
         r.load({.source = guards::Source::History, .from = tensor->slot}) != nullptr;
}

Coroutine read_gradient(Recorder& r, Args a) {
  Value* gradient = gained_history(r, a[0]) ? nullptr : r.gradient(a[0], false);
  return gradient != nullptr ? gradient : r.unsupported("the attribute grad", a[0]);
}

Coroutine read_history(Recorder& r, Args a) {
  const bool asks_if_leaf = name_of(a.callee) == "is_leaf";
  if (!requires_grad(r, a[0]) || is_leaf(r, a[0])) return asks_if_leaf ? r.boolean(true) : r.none();
  return asks_if_leaf && has_history(r, a[0]) ? r.boolean(false)
                                              : r.unsupported("its history", a[0]);
}

Coroutine set_requires_grad(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  Value* tensor = a[0];
  Value* flag = a.find(1, SLIPSTREAM_NAME("requires_grad"));
  if (!tensor->is_tensor() || (flag != nullptr && flag->type != &PyBool_Type)) {
    co_return r.unsupported("requires_grad_", tensor);
  }
  if (r.tape().is_wrapper(tensor->tensor)) co_return tensor;  // only the transform sees that
  const bool wanted = flag == nullptr || flag->is_true();
  if (requires_grad(r, tensor) == wanted) {
    // The attribute raises for a tensor that is no leaf, and a view may have the flag from its
    // base.
    const bool is_method = a.callee != nullptr;
    const Ref real = r.refused() ? Ref() : r.tape().object(tensor->tensor);
    const bool has_made_history =
        tensor->origin == Origin::Made && real && bridge::has_history(real.get());
    const bool does_nothing = !wanted || is_leaf(r, tensor) ||
                              (is_method && (has_made_history || has_history(r, tensor)));
    co_return does_nothing ? tensor : r.unsupported("requires_grad_", tensor);
  }
  if (!wanted || tensor->origin != Origin::Made || !tail.direct || r.tape().is_dynamic()) {
    co_return r.unsupported("requires_grad_", tensor);
  }
  co_await r.next_event();
  if (r.real_result() == nullptr) co_return nullptr;
  r.tape().add_requires_grad(tensor->tensor);
  r.absorb(r.tape().take_all(r.site()), tail, tensor);
  co_return tensor;
}

// False unless it is a tuple of plain tensors.
bool declare_all(Recorder& r, Value* tuple, std::vector<TensorId>& tensors) {
  if (!tuple->is_tuple()) return false;
  for (Value* item : r.items(tuple)) {
    if (!item->is_tensor()) return false;
    tensors.push_back(r.tensor_id(item));
  }
  return !r.refused();
}

// Nothing if the pass must be made for real.
std::optional<Tape::Backward> read_backward(Recorder& r, const Args& a) {
  Value* accumulate = a.find(kAny, SLIPSTREAM_NAME("accumulate_grad"));
  if (a.size() < 5 || accumulate == nullptr || a[2]->type != &PyBool_Type ||
      a[3]->type != &PyBool_Type) {
    return std::nullopt;
  }
  Tape::Backward pass{
      .retain = a[2]->is_true(), .create = a[3]->is_true(), .accumulate = accumulate->is_true()};
  if ((pass.accumulate && pass.create) || !declare_all(r, a[0], pass.roots) ||
      !declare_all(r, a[1], pass.seeds) || !declare_all(r, a[4], pass.targets)) {
    return std::nullopt;
  }
  std::optional<std::vector<TensorId>> leaves = r.tape().leaves_under(pass.roots);
  if (!leaves) return std::nullopt;
  pass.leaves = *std::move(leaves);
  const auto is_leaf = [&](TensorId id) { return std::ranges::count(pass.leaves, id) != 0; };
  if (pass.accumulate && !std::ranges::all_of(pass.targets, is_leaf)) return std::nullopt;
  for (Value* target : r.items(a[4])) target->distinct = true;

  for (const TensorId id : pass.leaves) {
    Value* gradient = r.tape().object(id) ? r.gradient(r.tensor_value(id), true) : nullptr;
    if (gradient == nullptr) return std::nullopt;
    r.tensor_value(id)->distinct = true;  // two leaves that were one would share a gradient
    r.tensor_value(id)->written |= pass.accumulate;
    if (!pass.accumulate || gradient->is_none()) continue;
    if (!gradient->is_tensor() || requires_grad(r, gradient)) return std::nullopt;
    if (std::ranges::count(pass.sums, gradient->tensor) == 0) pass.sums.push_back(gradient->tensor);
  }
  return r.refused() ? std::nullopt : std::optional(std::move(pass));
}

// The gradients that the leaves have gained, with None for the others.
Value* take_new_gradients(Recorder& r, const Tape::Backward& pass, const std::vector<Ref>& leaves,
                          const Tail& tail) {
  std::vector<PyObject*> gradients;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const bool had_none = r.gradient(r.tensor_value(pass.leaves[i]), true) == r.none();
    gradients.push_back(had_none ? bridge::gradient_of(leaves[i].get()) : Py_None);
    if (gradients.back() == nullptr) return r.diverged();
  }
  r.tape().end_backward(gradients);
  if (r.tape().trouble() != Tape::Trouble::None) {
    return r.refuse(Reason::UnsupportedTensor, "a gradient that is not strided");
  }
  r.absorb(r.tape().take_all(r.site()), tail, r.none());
  for (std::size_t i = 0; i < leaves.size() && !r.refused(); ++i) {
    if (gradients[i] == Py_None) continue;
    r.set_gradient(r.tensor_value(pass.leaves[i]), r.tensor_value(r.tape().find(gradients[i])));
  }
  if (!r.refused()) r.credit_stores_to_engine();
  return r.none();
}

// `torch._C._group_tensors_by_device_and_dtype`, where all the tensors make one group.
Coroutine group_tensors(Recorder& r, Args a) {
  const auto give_up = [&] { return r.refuse(Reason::NoModel, name_of(a.callee)); };
  if (!a[0]->is_list() || r.size(a[0]) == 0 || a[1]->type != &PyBool_Type) co_return give_up();
  const Values lists = r.items(a[0]);
  if (!lists[0]->is_list() || r.size(lists[0]) == 0) co_return give_up();
  Values key;
  Values copies;
  for (Value* list : lists) {
    if (!list->is_list() || (r.size(list) != 0 && r.size(list) != r.size(lists[0]))) {
      co_return give_up();
    }
    copies.push_back(r.make_list(r.items(list)));
    for (Value* tensor : r.items(copies.back())) {
      if (!tensor->is_tensor()) co_return give_up();
      // The real function raises if a later list does not fit, and the guards fix that too.
      r.tensor_id(tensor);
      if (list != lists[0]) continue;
      Value* device = co_await get_attribute(r, tensor, SLIPSTREAM_NAME("device"));
      Value* dtype = co_await get_attribute(r, tensor, SLIPSTREAM_NAME("dtype"));
      if (key.empty()) key = values(device, dtype);
      if (!guards::same_literal(device->real, key[0]->real) || dtype != key[1]) co_return give_up();
    }
  }
  Values indices;
  for (Py_ssize_t i = 0; a[1]->is_true() && i < r.size(lists[0]); ++i) {
    indices.push_back(r.integer(i));
  }
  Value* groups = r.make_dict();
  r.assign(groups, r.make_tuple(key),
           r.make_tuple(values(r.make_list(copies), r.make_list(indices))));
  co_return groups;
}

constexpr Row kGradientRows[] = {
    {"torch._C:TensorBase.grad", read_gradient},
    {"torch._C:TensorBase.grad_fn", read_history},
    {"torch._C:TensorBase.is_leaf", read_history},
    {"torch._C:TensorBase.requires_grad_", set_requires_grad, 1, 2, true},
    {"torch._C:_group_tensors_by_device_and_dtype", group_tensors, 2},
};

}  // namespace

Coroutine run_backward(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  r.differentiates = true;
  const bool may_record = r.records_backward() && !r.tape().is_dynamic() && r.can_resume(tail) &&
                          !bridge::ThreadState::current().autocast;
  const std::optional<Tape::Backward> pass = may_record ? read_backward(r, a) : std::nullopt;
  if (!pass) {
    r.tape().note_real_backward();
    co_return r.refuse(Reason::NoModel, "the backward pass");
  }

  std::vector<Ref> leaves;
  for (const TensorId id : pass->leaves) leaves.push_back(r.tape().object(id));
  r.in_backward = true;
  r.tape().begin_backward(*pass);
  co_await r.look_away_until_return(true);
  PyObject* real = r.real_result();
  if (real == nullptr) co_return nullptr;
  Value* result = nullptr;
  if (pass->accumulate) {
    result = take_new_gradients(r, *pass, leaves, tail);
  } else {
    r.tape().end_backward(std::span(PySequence_Fast_ITEMS(real), PyTuple_GET_SIZE(real)));
    result = take_result(r, tail);
  }
  r.in_backward = r.refused();
  co_return result;
}

bool can_put_off_hook(Recorder& r, const Args& a) {
  const Frame& frame = *r.frame();
  return a.size() == 2 && a.keywords.empty() && a[0]->form == Form::Tensor && a[0]->is_tensor() &&
         a[0]->origin == Origin::Made && !r.tape().is_wrapper(a[0]->tensor) &&
         r.tape().requires_grad(a[0]->tensor) && frame.offer.instruction == frame.current &&
         r.inlines_functions() && (*frame.code)[frame.next].op == cpython::Op::Pop &&
         !r.outliner.in_task();
}

Coroutine put_off_hook(Recorder& r, Value* function, Args a) {
  const Tail tail = co_await OwnTail{};
  if (!tail.direct) co_return r.unsupported("a hook that a builtin registers", a[0]);
  co_await r.look_away_until_return();
  PyObject* handle = r.real_result();
  if (handle == nullptr) co_return nullptr;
  r.tape().note_hook(a[0]->tensor);
  r.store({.operands = {function, a[0], a[1]}, .runs_python = true});
  co_return r.make(Py_TYPE(handle));
}

std::optional<Coroutine> set_tensor_attribute(Recorder& r, PyObject* descriptor, Value* tensor,
                                              Value* value) {
  const std::string name = name_of(descriptor);
  if (name == "requires_grad" && value != nullptr && r.frame() != nullptr &&
      r.frame()->is_storing()) {
    return set_requires_grad(r, args(tensor, value));
  }
  if (name != "grad") return std::nullopt;
  if (value == nullptr) value = r.none();
  // The setter compares the two tensors' sizes, which must be the same on each replay.
  const bool is_fixed = value->is_none() || (value->is_tensor() && !r.tape().is_dynamic());
  if (!is_fixed || r.gradient(tensor, !value->is_none()) == nullptr) return std::nullopt;
  if (!value->is_none()) {
    const auto ids = {r.tensor_id(tensor), r.tensor_id(value)};
    if (r.refused()) return std::nullopt;
    for (const auto id : ids) r.tape().note_comparison(id);
  }
  r.set_gradient(tensor, value);
  return r.none();
}

std::span<const Row> gradient_rows() { return kGradientRows; }

}  // namespace slipstream::record
