#include "bridge/torch_objects.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "bridge/exceptions.h"
#include "cpython/ref.h"
#include "ir/graph.h"

// Its header, jit/python/pybind_utils.h, would include most of TorchScript.
namespace torch::jit {
TORCH_PYTHON_API c10::IValue toIValue(py::handle, const c10::TypePtr&, std::optional<int32_t>);
}

namespace slipstream::bridge {
namespace {

TorchTypes types;

std::string tuple_text(c10::IntArrayRef numbers) {
  return "(" + c10::Join(", ", numbers) + (numbers.size() == 1 ? ",)" : ")");
}

}  // namespace

bool load_torch_types() {
  const auto module = cpython::Ref::steal(PyImport_ImportModule("torch"));
  if (!module) return false;
  const std::pair<PyTypeObject**, const char*> rows[] = {
      {&types.tensor, "Tensor"},       {&types.size, "Size"},
      {&types.device, "device"},       {&types.dtype, "dtype"},
      {&types.layout, "layout"},       {&types.memory_format, "memory_format"},
      {&types.generator, "Generator"}, {&types.finfo, "finfo"},
      {&types.iinfo, "iinfo"}};
  for (const auto& [type, name] : rows) {
    *type = cpython::as<PyTypeObject>(PyObject_GetAttrString(module.get(), name));
    if (*type == nullptr) return false;
  }
  types.tensor_base = types.tensor->tp_base;
  types.parameter = cpython::as<PyTypeObject>(ParameterClass);
  return true;
}

const TorchTypes& torch_types() { return types; }

const at::Tensor& unwrap(PyObject* tensor) { return THPVariable_Unpack(tensor); }

PyObject* wrap(at::Tensor tensor) {
  try {
    return THPVariable_Wrap(std::move(tensor));
  } catch (...) {
    ++cpp_exceptions;
    raise_in_python(std::current_exception());
    return nullptr;
  }
}

bool tensor_matches(PyObject* tensor, const ir::TensorType& type) {
  const at::Tensor& unwrapped = THPVariable_Unpack(tensor);
  if (!type.matches(unwrapped)) return false;
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(
      unwrapped.unsafeGetTensorImpl()->autograd_meta());
  return meta == nullptr || meta->fw_grad_ == nullptr || meta->fw_grad_->empty();
}

bool same_type(const ir::TensorType& a, const ir::TensorType& b) { return a == b; }

bool differs_only_in_sizes(PyObject* tensor, const ir::TensorType& type) {
  ir::TensorType loose = type;
  loose.loose = true;
  return tensor_matches(tensor, loose);
}

bool tensors_match(std::span<const TensorCheck> checks) {
  return std::ranges::all_of(
      checks, [](const TensorCheck& check) { return tensor_matches(check.tensor, *check.type); });
}

std::string dtype_name(int dtype) {
  return "torch." + std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first);
}

std::vector<TensorFact> facts_of(const ir::TensorType& type) {
  const auto truth = [](bool value) { return value ? "True" : "False"; };
  return {{"dtype", dtype_name(static_cast<int>(type.dtype))},
          type.loose ? TensorFact{"dim()", std::to_string(type.sizes.size())}
                     : TensorFact{"shape", tuple_text(type.sizes)},
          {"stride()", type.loose ? "-" : tuple_text(type.strides)},
          {"device", type.device.str()},
          {"requires_grad", truth(type.requires_grad)},
          {"is_inference()", truth(!type.keys.has(c10::DispatchKey::ADInplaceOrView))},
          {"is_conj()", truth(type.keys.has(c10::DispatchKey::Conjugate))},
          {"is_neg()", truth(type.keys.has(c10::DispatchKey::Negative))}};
}

std::vector<TensorFact> facts_of(PyObject* tensor, const ir::TensorType& model) {
  const at::Tensor& unwrapped = unwrap(tensor);
  if (unwrapped.layout() != c10::kStrided || unwrapped.is_nested()) return {};
  ir::TensorType type = ir::TensorType::of(unwrapped);
  type.loose = model.loose;
  return facts_of(type);
}

c10::IValue to_ivalue(PyObject* object, const c10::Argument& argument) {
  return torch::jit::toIValue(object, argument.real_type(), argument.N());
}

void raise_in_python(const std::exception_ptr& error) {
  try {
    torch::translate_exception_to_python(error);
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "an operator threw an unknown C++ exception");
  }
}

}  // namespace slipstream::bridge
