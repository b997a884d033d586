// `torch.set_default_device` and `with torch.device(...)` push a `__torch_function__` mode that
// only gives a device to the functions that make tensors. The tape sees that device, so a replay
// needs the mode no more than it needs a binding. Python functions pop it around their calls of it.
#include "bridge/origins.h"
#include "bridge/torch_objects.h"
#include "record/models/models.h"
#include "record/python/heap.h"

namespace slipstream::record {
namespace {

PyObject* mode_counter() {
  static PyObject* const getter = resolve("torch._C:_len_torch_function_stack");
  return getter;
}

}  // namespace

void Heap::load_device_mode() {
  device_mode_ = nullptr;
  has_popped_mode_ = false;
  if (epoch().state.has_default_device)
    adopt_device_mode(load({.source = guards::Source::FunctionMode}));
}

void Heap::adopt_device_mode(Value* mode) {
  static PyObject* const is_disabled = resolve("torch._C:_is_torch_function_all_disabled");
  const Value* disabled = query(is_disabled, {});
  Value* device = own_attribute(mode, SLIPSTREAM_NAME("device"));
  Value* handler = lookup(mode->type, SLIPSTREAM_NAME("__torch_function__"));
  if (disabled == nullptr || disabled->is_true() || device == nullptr ||
      handler->type != &PyFunction_Type ||
      !bridge::is_part_of_pytorch(PyFunction_GET_GLOBALS(handler->real))) {
    refuse(Reason::Hooked);
    return;
  }
  pin(device);
  device_mode_ = mode;
  device_handler_ =
      cpython::as<PyCodeObject>(pin(field(handler, offsetof(PyFunctionObject, func_code))));
}

Value* Heap::pop_mode(PyObject* pop) {
  if (!is_device_mode_on()) return refuse(Reason::NoModel, name_of(pop));
  change_setting(mode_counter(), {}, integer(0), {constant(pop)});
  has_popped_mode_ = true;
  return device_mode_;
}

// A pop and a push that no commit parts cancel out, so both must be of one mode.
Value* Heap::push_mode(PyObject* push, Value* mode) {
  const bool is_first = device_mode_ == nullptr && mode->origin == Origin::Outside &&
                        mode->type == bridge::torch_types().device_mode;
  if (!is_first && !(has_popped_mode_ && mode == device_mode_))
    return refuse(Reason::NoModel, name_of(push));
  if (is_first) adopt_device_mode(mode);
  change_setting(mode_counter(), {}, integer(1), {constant(push), mode});
  has_popped_mode_ = false;
  return none();
}

}  // namespace slipstream::record
