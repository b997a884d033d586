// PyTorch's Python objects. Their headers are slow to compile, so torch_objects.cpp alone includes
// them.
#pragma once

#include <Python.h>

#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "bridge/thread_state.h"
#include "ir/ids.h"

namespace at {
class Tensor;
}

namespace c10 {
struct Argument;
struct IValue;
class Warning;
class WarningHandler;
}  // namespace c10

namespace slipstream::bridge {

struct TorchTypes {
  PyTypeObject* tensor_base;
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  PyTypeObject* size;
  PyTypeObject* device;
  PyTypeObject* dtype;
  PyTypeObject* layout;
  PyTypeObject* memory_format;
  PyTypeObject* generator;
  PyTypeObject* finfo;
  PyTypeObject* iinfo;
  PyTypeObject* device_mode;  // what `set_default_device` and `with torch.device(...)` push
};

// Call it once, before all else here; false with an error set.
bool load_torch_types();
const TorchTypes& torch_types();

// The `__torch_function__` mode, borrowed. Null unless there is just one.
PyObject* only_function_mode();

// A subclass may override any operator, so only these two count.
inline bool is_plain_tensor(PyTypeObject* type) {
  return type == torch_types().tensor || type == torch_types().parameter;
}

const at::Tensor& unwrap(PyObject* tensor);

// A new reference to the tensor's one Python object.
PyObject* wrap(at::Tensor tensor);

// `tensor.grad`, borrowed. Null unless it is a leaf.
PyObject* gradient_of(PyObject* tensor);

// Whether it is a leaf, and giving it a gradient runs no hook and converts nothing.
bool is_plain_leaf(PyObject* tensor);

// Whether it has a `grad_fn`. A view may lack one for now, and get it when that is asked for.
bool has_history(PyObject* tensor);

// `tensor._version`, or zero for an inference tensor, which has none.
std::uint32_t version_of(const at::Tensor& tensor);

// Only `torch.utils.swap_tensors` gives a tensor another.
const void* impl_address(PyObject* tensor);

// Whether the tensor has that type, and no forward-mode tangent.
bool tensor_matches(PyObject* tensor, const ir::TensorType& type);
bool same_type(const ir::TensorType& a, const ir::TensorType& b);
bool differs_only_in_sizes(PyObject* tensor, const ir::TensorType& type);

struct TensorCheck {
  PyObject* tensor;
  const ir::TensorType* type;
};
bool tensors_match(std::span<const TensorCheck> checks);

// Such as "torch.float32", from the number of a c10::ScalarType.
std::string dtype_name(int dtype);

// The parts of a tensor's type. Any two lists have the same attributes.
std::vector<Fact> facts_of(const ir::TensorType& type);
// As far as `model` has them. Empty if its layout is not strided.
std::vector<Fact> facts_of(PyObject* tensor, const ir::TensorType& model);

// Converts an operator's argument or result as PyTorch would, and throws if it does not fit.
c10::IValue to_ivalue(PyObject* object, const c10::Argument& argument);

// The other way round. A new reference, or null with an error set.
PyObject* to_object(const c10::IValue& value, const c10::Argument& argument);

// What a binding will give as it returns, if the handler is a binding's. It needs no GIL.
std::span<const c10::Warning> pending_warnings(const c10::WarningHandler& handler);

// Sets the Python error that PyTorch's own bindings would raise for a C++ exception.
void raise_in_python(const std::exception_ptr& error);

}  // namespace slipstream::bridge
