// The few Python functions that are not recorded line by line.
#include <string>

#include "bridge/origins.h"
#include "record/models/models.h"

namespace slipstream::record {
namespace {

using bridge::module_of;

// Any function may be recorded, or be called for real, so these tests need no guards.
bool is_named(const PyFunctionObject* function, const char* module, const char* name) {
  const auto* code = cpython::as<PyCodeObject>(function->func_code);
  return PyUnicode_CompareWithASCIIString(code->co_qualname, name) == 0 &&
         module_of(function->func_globals) == module;
}

// A wrapper has the module and name of what it wraps.
bool is_private_to_pytorch(const PyFunctionObject* function) {
  PyObject* module = function->func_module;
  return module != nullptr && PyUnicode_Check(module) &&
         cpython::text(module).starts_with("torch.") &&
         cpython::text(function->func_name).starts_with('_');
}

// PyTorch keeps torch.compile out of many of its own functions, which is no reason to keep us out.
bool is_disabled_by_user(Recorder& r, const PyFunctionObject* function) {
  return bridge::is_hidden_from_dynamo(function) &&
         module_of(function->func_globals) == "torch._dynamo.eval_frame" &&
         module_of(r.frame()->globals->real) != "torch._compile" &&
         !is_private_to_pytorch(function);
}

}  // namespace

std::optional<Coroutine> python_model(Recorder& r, Value* callee, const Args& a) {
  if (callee->real == nullptr || r.frame() == nullptr) return std::nullopt;
  const auto* function = cpython::as<PyFunctionObject>(callee->real);
  // Once torch.compile has run, each new module is noted in a weak table that only it reads.
  if (is_named(function, "torch._dynamo.mutation_guard", "GenerationTracker.tag")) {
    return r.look_away_until_return();
  }
  if (is_named(function, "torch.autograd.graph", "_engine_run_backward"))
    return is_pass_of_transform(r, a) ? run_pass_of_transform(r, a) : run_backward(r, a);
  if (is_named(function, "torch._tensor", "Tensor.register_hook")) {
    if (can_put_off_hook(r, a)) return put_off_hook(r, callee, a);
    if (r.has_offer()) return r.refuse(Reason::NoModel, "registering a hook");
  }
  if (is_disabled_by_user(r, function) && r.has_offer()) {
    return r.refuse(Reason::Disabled, qualified_name(callee->real));
  }
  if (is_named(function, "torch._dynamo.decorators", "disable") &&
      module_of(r.frame()->globals->real) == "torch._compile") {
    return r.refuse(Reason::FirstUse, "a function that PyTorch hides from torch.compile");
  }
  // It reads versions, which takes real calls, where frames could not be rebuilt.
  if (is_named(function, "torch.autograd.grad_mode", "_unsafe_preserve_version_counter.__init__") &&
      r.has_offer()) {
    return r.refuse(Reason::NoModel, "reading version counters");
  }
  // Its hooks must see what each operator saves, and they run the function again.
  if (is_named(function, "torch.utils.checkpoint", "checkpoint") && r.has_offer()) {
    r.calls_checkpoint = !r.refused();
    return r.refuse(Reason::NoModel, "activation checkpointing");
  }
  // A subclass's first use of each operator makes one.
  if (is_named(function, "torch._library.simple_registry", "SimpleOperatorEntry.__init__"))
    return r.refuse(Reason::FirstUse, "PyTorch's registry of operators");
  // It walks the stack, and takes locks.
  if (is_named(function, "logging", "Logger._log") && r.has_offer()) {
    return r.refuse(Reason::Unrecorded, "logging");
  }
  // Each turn of its loops that reject a draw would be another branch.
  if (r.may_call_python() && module_of(function->func_globals) == "random" && r.has_offer()) {
    return r.refuse(Reason::Unrecorded, qualified_name(callee->real));
  }
  return std::nullopt;
}

}  // namespace slipstream::record
