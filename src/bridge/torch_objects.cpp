#include "bridge/torch_objects.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include <algorithm>
#include <typeinfo>

#include "bridge/exceptions.h"
#include "cpython/ref.h"
#include "ir/graph.h"
#include "runtime/autograd.h"
#include "runtime/registrations.h"

// Its header, jit/python/pybind_utils.h, would include most of TorchScript.
namespace torch::jit {
TORCH_PYTHON_API c10::IValue toIValue(py::handle, const c10::TypePtr&, std::optional<int32_t>);
TORCH_PYTHON_API py::object toPyObject(c10::IValue);
}  // namespace torch::jit

namespace slipstream::bridge {
namespace {

TorchTypes types;

const c10::TensorImpl& impl_of(PyObject* tensor) {
  return *THPVariable_Unpack(tensor).unsafeGetTensorImpl();
}

const torch::autograd::AutogradMeta* meta_of(const c10::TensorImpl& impl) {
  return static_cast<const torch::autograd::AutogradMeta*>(impl.autograd_meta());
}

bool has_tangent(const torch::autograd::AutogradMeta* meta) {
  return meta != nullptr && meta->fw_grad_ != nullptr && !meta->fw_grad_->empty();
}

// A view takes its tangent from its base when it is asked for one.
bool base_has_tangent(const torch::autograd::AutogradMeta& meta) {
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(meta);
  return view.has_fw_view() &&
         has_tangent(meta_of(*view.get_forward_view().base_.unsafeGetTensorImpl()));
}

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
  const auto modes = cpython::Ref::steal(PyImport_ImportModule("torch.utils._device"));
  if (!modes) return false;
  types.device_mode =
      cpython::as<PyTypeObject>(PyObject_GetAttrString(modes.get(), "DeviceContext"));
  if (types.device_mode == nullptr) return false;
  runtime::Registrations::listen();
  types.tensor_base = types.tensor->tp_base;
  types.parameter = cpython::as<PyTypeObject>(ParameterClass);
  return true;
}

const TorchTypes& torch_types() { return types; }

PyObject* only_function_mode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  if (Modes::stack_len() != 1) return nullptr;
  const c10::SafePyObject& mode = *Modes::get_stack_at(0);
  return mode.ptr(&mode.pyinterpreter());
}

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

bool is_plain_leaf(PyObject* tensor) { return runtime::is_plain_leaf(unwrap(tensor)); }

bool has_history(PyObject* tensor) {
  const torch::autograd::AutogradMeta* meta = meta_of(impl_of(tensor));
  return meta != nullptr && meta->grad_fn_ != nullptr;
}

std::uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

const void* impl_address(PyObject* tensor) { return &impl_of(tensor); }

PyObject* gradient_of(PyObject* tensor) {
  const at::Tensor& leaf = unwrap(tensor);
  if (!runtime::is_leaf(leaf)) return nullptr;
  const at::Tensor& gradient = leaf.grad();
  if (!gradient.defined()) return Py_None;
  const cpython::PausedCollector no_finalisers;
  // A tensor keeps its Python object for as long as C++ holds it.
  const auto object = cpython::Ref::steal(wrap(gradient));
  if (!object) PyErr_Clear();
  return object.get();
}

bool tensor_matches(PyObject* tensor, const ir::TensorType& type) {
  const c10::TensorImpl& impl = impl_of(tensor);
  if (!type.fits(impl)) return false;
  const torch::autograd::AutogradMeta* meta = meta_of(impl);
  if (meta == nullptr) return !type.requires_grad;
  if (has_tangent(meta)) return false;
  // A view has its base to ask too. For any other tensor, a virtual call can be saved.
  if (!meta->is_view_) return meta->AutogradMeta::requires_grad() == type.requires_grad;
  return meta->requires_grad() == type.requires_grad && !base_has_tangent(*meta);
}

bool same_type(const ir::TensorType& a, const ir::TensorType& b) { return a == b; }

bool differs_only_in_sizes(PyObject* tensor, const ir::TensorType& type) {
  ir::TensorType dynamic = type;
  dynamic.dynamic = true;
  return tensor_matches(tensor, dynamic);
}

bool tensors_match(std::span<const TensorCheck> checks) {
  // Each tensor is three objects, far apart. Each is asked for some turns before it is followed.
  constexpr std::size_t kTurns = 6;
  const auto fetch = [](const void* object, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += 64)
      __builtin_prefetch(static_cast<const char*>(object) + at);
  };
  for (std::size_t i = 0; i < checks.size(); ++i) {
    if (i + 3 * kTurns < checks.size()) {
      fetch(&cpython::as<THPVariable>(checks[i + 3 * kTurns].tensor)->cdata, 1);
      fetch(&impl_of(checks[i + 2 * kTurns].tensor), sizeof(c10::TensorImpl));
      fetch(impl_of(checks[i + kTurns].tensor).autograd_meta(),
            sizeof(torch::autograd::AutogradMeta));
    }
    if (!tensor_matches(checks[i].tensor, *checks[i].type)) return false;
  }
  return true;
}

std::string dtype_name(int dtype) {
  return "torch." + std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first);
}

std::vector<Fact> facts_of(const ir::TensorType& type) {
  const auto truth = [](bool value) { return value ? "True" : "False"; };
  return {{"dtype", dtype_name(static_cast<int>(type.dtype))},
          type.dynamic ? Fact{"dim()", std::to_string(type.sizes.size())}
                       : Fact{"shape", tuple_text(type.sizes)},
          {"stride()", type.dynamic ? "-" : tuple_text(type.strides)},
          {"device", type.device.str()},
          {"requires_grad", truth(type.requires_grad)},
          {"is_inference()", truth(!type.keys.has(c10::DispatchKey::ADInplaceOrView))},
          {"is_conj()", truth(type.keys.has(c10::DispatchKey::Conjugate))},
          {"is_neg()", truth(type.keys.has(c10::DispatchKey::Negative))}};
}

std::vector<Fact> facts_of(PyObject* tensor, const ir::TensorType& model) {
  const at::Tensor& unwrapped = unwrap(tensor);
  if (unwrapped.layout() != c10::kStrided || unwrapped.is_nested()) return {};
  ir::TensorType type = ir::TensorType::of(unwrapped);
  type.dynamic = model.dynamic;
  return facts_of(type);
}

c10::IValue to_ivalue(PyObject* object, const c10::Argument& argument) {
  return torch::jit::toIValue(object, argument.real_type(), argument.N());
}

PyObject* to_object(const c10::IValue& value, const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  const c10::TypeKind kind = (optional ? optional->getElementType() : argument.real_type())->kind();
  try {
    if (value.isInt() && kind == c10::TypeKind::ScalarTypeType)
      return Py_NewRef(torch::getTHPDtype(value.toScalarType()));
    if (value.isInt() && kind == c10::TypeKind::LayoutType)
      return Py_NewRef(torch::getTHPLayout(value.toLayout()));
    if (value.isInt() && kind == c10::TypeKind::MemoryFormatType)
      return Py_NewRef(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    return torch::jit::toPyObject(value).release().ptr();
  } catch (...) {
    raise_in_python(std::current_exception());
    return nullptr;
  }
}

std::span<const c10::Warning> pending_warnings(const c10::WarningHandler& handler) {
  // PyTorch exports no type information for the class.
  if (std::string_view(typeid(handler).name()).find("PyWarningHandler") == std::string_view::npos)
    return {};
  return static_cast<const torch::PyWarningHandler::InternalHandler&>(handler).warning_buffer_;
}

void raise_in_python(const std::exception_ptr& error) {
  try {
    torch::translate_exception_to_python(error);
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "an operator threw an unknown C++ exception");
  }
}

}  // namespace slipstream::bridge
