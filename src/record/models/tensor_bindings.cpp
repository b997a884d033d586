// Chooses the model for each of PyTorch's tensor functions, methods and attributes.
#include <unordered_map>

#include "record/models/tensors.h"

namespace slipstream::record {
namespace {

using cpython::as;

// clang-format off
// A binding that is named after an operator does nothing but call the dispatcher. So do these.
constexpr std::string_view kDispatching[] = {
    "H", "T", "__abs__", "__add__", "__and__", "__bool__", "__complex__", "__div__", "__eq__",
    "__float__", "__floordiv__", "__ge__", "__getitem__", "__gt__", "__iadd__", "__iand__",
    "__idiv__", "__ifloordiv__", "__ilshift__", "__imod__", "__imul__", "__index__", "__int__",
    "__invert__", "__ior__", "__irshift__", "__isub__", "__ixor__", "__le__", "__lshift__",
    "__lt__", "__matmul__", "__mod__", "__mul__", "__ne__", "__neg__", "__or__", "__radd__",
    "__rand__", "__rmul__", "__ror__", "__rshift__", "__rxor__", "__setitem__", "__sub__",
    "__truediv__", "__xor__", "as_tensor", "bfloat16", "bool", "byte", "cdouble", "cfloat", "char",
    "cpu", "cuda", "double", "float", "half", "int", "long", "new_tensor", "short", "tensor",
    "type"};

// Named after operators, but they use state that a trace does not follow, or warn through Python.
constexpr std::string_view kStateful[] = {
    "_make_dual", "_unpack_dual", "_version", "backward", "from_file", "is_leaf", "is_pinned",
    "is_set_to", "output_nr", "range", "record_stream", "requires_grad_", "resize_", "resize_as_",
    "retain_grad", "retains_grad", "set_", "storage_offset"};
// clang-format on

constexpr std::string_view kBindingOwners[] = {"torch._C._fft", "torch._C._linalg", "torch._C._nn",
                                               "torch._C._special"};

Model model_named(const std::string& name) {
  if (is_metadata(name)) return metadata;
  if (name == "as_subclass") return as_subclass;
  if (listed(kStateful, name)) return nullptr;
  return listed(kDispatching, name) || Tape::is_operator_name(name) ? binding : nullptr;
}

Model classify(PyObject* callable) {
  if (!PyCFunction_Check(callable)) {
    const PyTypeObject* owner = PyDescr_TYPE(callable);
    if (owner == bridge::torch_types().tensor_base) return model_named(name_of(callable));
    const bool skips = std::string_view(owner->tp_name) == "torch._C._PyObjectDispatchFunc";
    return skips ? call_around_dispatcher : nullptr;
  }
  static PyObject* const functions = resolve("torch._C:_VariableFunctionsClass");
  const auto* function = as<PyCFunctionObject>(callable);
  const bool in_module = function->m_self != nullptr && PyModule_Check(function->m_self);
  if (function->m_self == functions ||
      (in_module && listed(kBindingOwners, PyModule_GetName(function->m_self)))) {
    return model_named(name_of(callable));
  }
  const bool in_torch_ops = function->m_module != nullptr && PyUnicode_Check(function->m_module) &&
                            cpython::text(function->m_module).starts_with("torch._ops.");
  return in_torch_ops ? run_binding : nullptr;
}

}  // namespace

Model tensor_model(PyObject* callable) {
  static std::unordered_map<PyObject*, Model> known;  // the GIL guards it
  if (const auto found = known.find(callable); found != known.end()) return found->second;
  const Model model = classify(callable);
  if (model != nullptr) known.emplace(Py_NewRef(callable), model);
  return model;
}

Coroutine tensor_attribute(Recorder& r, PyObject* descriptor, Value* tensor) {
  const Model model = has_model(descriptor) ? nullptr : tensor_model(descriptor);
  if (model == nullptr && (!has_model(descriptor) || !tensor->is_tensor()))
    return r.unsupported(("the attribute " + name_of(descriptor)).c_str(), tensor);
  if (model == nullptr) return call_model(r, r.constant(descriptor), args(tensor));
  return call_tensor_model(r, model, {.positional = {tensor}, .callee = descriptor});
}

}  // namespace slipstream::record
