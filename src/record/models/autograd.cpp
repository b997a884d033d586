// `autograd.Function`, where no gradient is wanted of it. Otherwise it is a real call.
#include <algorithm>
#include <string_view>

#include "record/models/models.h"

namespace slipstream::record {

using cpython::as;

namespace {

// Only a backward pass would read these attributes of the context.
constexpr std::string_view kForBackward[] = {"materialize_grads", "non_differentiable",
                                             "saved_for_forward", "to_save"};

Coroutine wants_gradient(Recorder& r, Args a) {
  bool wanted = false;
  for (Value* argument : a.positional) {
    if (PyType_IsSubtype(argument->type, bridge::torch_types().tensor_base) == 0) continue;
    if (!argument->is_tensor()) co_return r.boolean(true);
    Value* flag = co_await get_attribute(r, argument, SLIPSTREAM_NAME("requires_grad"));
    wanted |= flag->is_true();
  }
  co_return r.boolean(wanted && r.grad_enabled);
}

Coroutine run_forward(Recorder& r, Value* type, Args a) {
  static auto* const base =
      as<PyTypeObject>(resolve("torch.autograd.function:_SingleLevelFunction"));
  Value* context_type = co_await get_attribute(r, type, SLIPSTREAM_NAME("_backward_cls"));
  if (base == nullptr || !context_type->is_class()) co_return r.unsupported("applying", type);
  Value* context = r.make(context_type->as_class());
  PyObject* set_up = SLIPSTREAM_NAME("setup_context");
  if (r.lookup(type->as_class(), set_up) == r.lookup(base, set_up)) {
    co_return co_await call_method(r, type, SLIPSTREAM_NAME("forward"),
                                   std::move(a).after(context));
  }
  Value* inputs = r.make_tuple(a.positional);
  // Before PyTorch 2.14, `Function.apply` has filled in the defaults itself.
  if (static PyObject* const bind_defaults = resolve("torch.autograd.function:_bind_default_args");
      bind_defaults != nullptr) {
    Value* forward = co_await get_attribute(r, type, SLIPSTREAM_NAME("forward"));
    Value* bound = co_await call(r, r.load_global(bind_defaults), args(forward, inputs, r.none()));
    if (r.size(r.item(bound, 1)) != 0) co_return r.unsupported("keyword-only defaults", type);
    inputs = r.item(bound, 0);
    a.positional = r.items(inputs);
  }
  Value* outputs = co_await call_method(r, type, SLIPSTREAM_NAME("forward"), std::move(a));
  co_return co_await call_method(r, type, set_up, args(context, inputs, outputs));
}

Coroutine apply(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  Value* type = a[0];
  Value* wanted = co_await wants_gradient(r, a);
  if (wanted->is_true() || !tail.direct || !r.inlines_functions()) {
    co_return r.refuse(Reason::NoModel, type->as_class()->tp_name + std::string(".apply"));
  }
  ++r.open_functions;
  const bool grad_enabled = std::exchange(r.grad_enabled, false);
  co_await run_forward(r, type, std::move(a).rest());
  r.grad_enabled = grad_enabled;
  // It gives a view in place of an argument that `forward` returned.
  co_await r.next_event();
  Value* result = co_await Coroutine(take_result(r, tail));
  if (!r.refused()) --r.open_functions;
  co_return result;
}

constexpr Row kAutogradRows[] = {{"torch._C:_FunctionBase.apply", apply, 1, kAny}};

}  // namespace

bool is_only_for_backward(PyObject* descriptor, const Value* object) {
  static PyObject* const owner = resolve("torch._C:_FunctionBase");
  return object->origin == Origin::Made && cpython::as_object(PyDescr_TYPE(descriptor)) == owner &&
         std::ranges::count(kForBackward, cpython::text(PyDescr_NAME(descriptor))) != 0;
}

std::span<const Row> autograd_rows() { return kAutogradRows; }

}  // namespace slipstream::record
