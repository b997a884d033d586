// The few Python functions that are not recorded line by line.
#include <string>

#include "record/models/models.h"

namespace slipstream::record {
namespace {

// Any function may be recorded, or be called for real, so these tests need no guards.
std::string module_of(PyObject* globals) {
  PyObject* name = PyDict_GetItem(globals, SLIPSTREAM_NAME("__name__"));
  return name != nullptr && PyUnicode_Check(name) ? cpython::text(name) : "";
}

bool is_named(const PyFunctionObject* function, const char* module, const char* name) {
  const auto* code = cpython::as<PyCodeObject>(function->func_code);
  return PyUnicode_CompareWithASCIIString(code->co_qualname, name) == 0 &&
         module_of(function->func_globals) == module;
}

// PyTorch keeps torch.compile out of many of its own functions, which is no reason to keep us out.
bool is_disabled_by_user(Recorder& r, const PyFunctionObject* function) {
  return function->func_dict != nullptr &&
         PyDict_GetItem(function->func_dict, SLIPSTREAM_NAME("_torchdynamo_disable")) == Py_True &&
         module_of(function->func_globals) == "torch._dynamo.eval_frame" &&
         module_of(r.frame()->globals->real) != "torch._compile";
}

}  // namespace

std::optional<Task> python_model(Recorder& r, Value* callee) {
  if (callee->real == nullptr || r.frame() == nullptr) return std::nullopt;
  const auto* function = cpython::as<PyFunctionObject>(callee->real);
  // Once torch.compile has run, each new module is noted in a weak table that only it reads.
  if (is_named(function, "torch._dynamo.mutation_guard", "GenerationTracker.tag")) {
    return r.look_away_until_return();
  }
  if (is_disabled_by_user(r, function) && r.has_offer()) {
    return r.refuse(Reason::Disabled, qualified_name(callee->real));
  }
  // It walks the stack, and takes locks.
  if (is_named(function, "logging", "Logger._log") && r.has_offer()) {
    return r.refuse(Reason::OpaquePython, "logging");
  }
  // Each turn of its loops that reject a draw would be another branch.
  if (r.may_call_python() && module_of(function->func_globals) == "random" && r.has_offer()) {
    return r.refuse(Reason::OpaquePython, qualified_name(callee->real));
  }
  return std::nullopt;
}

}  // namespace slipstream::record
