// The C functions beneath `torch.func`. The recorder follows its Python code, and the tape has the
// plain operators that it comes to, so a replay runs no transform at all.
#include <algorithm>

#include "record/models/tensors.h"

namespace slipstream::record {
namespace {

// What the current instruction really gave, if the guards decide that.
Coroutine real_literal(Recorder& r) {
  const Tail tail = co_await OwnTail{};
  if (!tail.direct)
    co_return r.refuse(Reason::NoModel, "a part of torch.func, called by a builtin");
  co_await r.next_event();
  PyObject* real = r.real_result();
  co_return real != nullptr ? r.adopt(cpython::Ref::borrow(real)) : nullptr;
}

Coroutine begin_transform(Recorder& r, Args a) {
  r.transforms = true;
  // Its rules put sizes into their operators as constants.
  if (r.tape().is_dynamic()) return r.refuse(Reason::FirstUse, "that a transform fixes sizes");
  admit(r, a);
  pin_numbers(r, a);
  r.open_transforms.push_back(a.callee);
  return real_literal(r);
}

Coroutine end_transform(Recorder& r, Args a) {
  if (r.open_transforms.empty()) return r.refuse(Reason::NoModel, name_of(a.callee));
  r.open_transforms.pop_back();
  return real_literal(r);
}

// Outside a transform these give plain tensors tangents, which a trace does not follow.
template <Model model>
Coroutine within_transform(Recorder& r, Args a) {
  return !r.open_transforms.empty() ? model(r, std::move(a))
                                    : r.refuse(Reason::NoModel, name_of(a.callee));
}

Coroutine dual_level(Recorder& r, Args a) {
  admit(r, a);
  pin_numbers(r, a);
  return real_literal(r);
}

Coroutine make_dual(Recorder& r, Args a) {
  const bool is_forward = name_of(r.open_transforms.back()) == "_jvp_increment_nesting";
  return is_forward ? run_binding(r, std::move(a)) : r.refuse(Reason::NoModel, name_of(a.callee));
}

// An older tensor that a transform has left wrapped is not strided, and so is refused here.
Coroutine unwrap_if_dead(Recorder& r, Args a) {
  if (!a[0]->is_any_tensor()) return r.unsupported("unwrapping", a[0]);
  return r.tape().is_wrapper(r.tensor_id(a[0])) && a[0]->is_tensor() ? run_binding(r, std::move(a))
                                                                     : a[0];
}

PyObject* inplace_getter() {
  return resolve("torch._C._functorch:get_inplace_requires_grad_allowed");
}
PyObject* forward_getter() { return resolve("torch._C:_is_fwd_grad_enabled"); }
PyObject* hooks_getter() {
  return resolve("torch._C._autograd:_saved_tensors_hooks_get_disabled_error_message");
}

Coroutine read_switch(Recorder& r, Args a) { return r.setting(a.callee); }

// Its argument, or None if it takes none, is what the getter gives from then on.
template <PyObject* (*find_getter)()>
Coroutine set_switch(Recorder& r, Args a) {
  static PyObject* const getter = find_getter();
  Value* value = a.size() != 0 ? a[0] : r.none();
  if (getter == nullptr || r.outliner.in_task() || !Heap::is_literal_type(value->type))
    return r.refuse(Reason::NoModel, name_of(a.callee));
  Value* setter = r.constant(a.callee);
  r.change_setting(getter, {}, value, std::move(a).after(setter).positional);
  return r.none();
}

// `torch.func` switches compiled autograd off around its passes. That does nothing while it is off
// already, which only a variable of the caller's module tells.
Coroutine set_autograd_compiler(Recorder& r, Args a) {
  const Value* is_on = r.frame() != nullptr ? r.find(r.frame()->globals,
                                                     SLIPSTREAM_NAME("compiled_autograd_enabled"))
                                            : nullptr;
  const bool does_nothing = is_on != nullptr && is_on->is(Py_False) && a[0]->is_none();
  return does_nothing ? real_literal(r) : r.refuse(Reason::NoModel, name_of(a.callee));
}

constexpr Row kTransformRows[] = {
    {"torch._C._autograd:_saved_tensors_hooks_disable", set_switch<hooks_getter>},
    {"torch._C._autograd:_saved_tensors_hooks_enable", set_switch<hooks_getter>, 0},
    {"torch._C._autograd:_saved_tensors_hooks_get_disabled_error_message", read_switch, 0},
    {"torch._C:_dynamo.compiled_autograd.set_autograd_compiler", set_autograd_compiler, 2},
    {"torch._C._functorch:_add_batch_dim", within_transform<run_binding>, 3},
    {"torch._C._functorch:_grad_decrement_nesting", end_transform, 0},
    {"torch._C._functorch:_grad_increment_nesting", begin_transform, 0},
    {"torch._C._functorch:_jvp_decrement_nesting", end_transform, 0},
    {"torch._C._functorch:_jvp_increment_nesting", begin_transform, 0},
    {"torch._C._functorch:_remove_batch_dim", within_transform<run_binding>, 4},
    {"torch._C._functorch:_unwrap_for_grad", within_transform<run_binding>, 2},
    {"torch._C._functorch:_vmap_decrement_nesting", end_transform, 0},
    {"torch._C._functorch:_vmap_increment_nesting", begin_transform, 2},
    {"torch._C._functorch:_wrap_for_grad", within_transform<run_binding>, 2},
    {"torch._C._functorch:get_inplace_requires_grad_allowed", read_switch, 0},
    {"torch._C._functorch:is_batchedtensor", metadata},
    {"torch._C._functorch:is_functorch_wrapped_tensor", metadata},
    {"torch._C._functorch:is_gradtrackingtensor", metadata},
    {"torch._C._functorch:is_legacy_batchedtensor", metadata},
    {"torch._C._functorch:maybe_get_level", metadata},
    {"torch._C._functorch:set_inplace_requires_grad_allowed", set_switch<inplace_getter>},
    {"torch._C._functorch:unwrap_if_dead", unwrap_if_dead},
    {"torch._C:_enter_dual_level", within_transform<dual_level>, 0},
    {"torch._C:_exit_dual_level", within_transform<dual_level>, 0, 1, true},
    {"torch._C:_is_fwd_grad_enabled", read_switch, 0},
    {"torch._C:_set_fwd_grad_enabled", set_switch<forward_getter>},
    {"torch:_make_dual", within_transform<make_dual>, 2, 3, true},
    {"torch:_unpack_dual", within_transform<make_dual>, 1, 2, true},
};

}  // namespace

bool is_pass_of_transform(Recorder& r, const Args& a) {
  const Value* accumulate = a.find(kAny, SLIPSTREAM_NAME("accumulate_grad"));
  const auto is_wrapper = [&](const Value* root) {
    return root->is_tensor() && r.tape().is_wrapper(root->tensor);
  };
  return r.transforms && a.size() >= 5 && accumulate != nullptr && accumulate->is(Py_False) &&
         a[0]->is_tuple() && r.size(a[0]) != 0 && std::ranges::all_of(r.items(a[0]), is_wrapper);
}

// The graph of a wrapper was all made by this call, with no hook and no Python code in it.
Coroutine run_pass_of_transform(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  admit(r, a);
  if (r.refused()) co_return nullptr;
  r.tape().listen_to_all(true);
  co_await r.look_away_until_return(true);
  r.tape().listen_to_all(false);
  co_return take_result(r, tail);
}

std::span<const Row> transform_rows() { return kTransformRows; }

}  // namespace slipstream::record
