#include "backends/piece.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "backends/export.h"
#include "bridge/torch_objects.h"
#include "cpython/errors.h"
#include "cpython/lists.h"

namespace slipstream::backends {
namespace {

using cpython::list_of;
using cpython::Ref;
using ir::ValueId;

// A tensor of the recorded call that is still alive, and is like the value. Else undefined.
at::Tensor survivor_like(const ir::TensorWork& work, const ir::Value& value) {
  for (auto [entry, end] = work.survivors.equal_range(value.storage); entry != end; ++entry) {
    at::Tensor tensor(entry->second.lock());
    if (tensor.defined() && value.type.matches(tensor)) return tensor;
  }
  return {};
}

// Whether the back end still holds the result, and so may write its next one there. Autograd
// holds results too, and notices a write itself.
bool is_kept(PyObject* results, PyObject* object) {
  const at::Tensor& tensor = bridge::unwrap(object);
  if (tensor.requires_grad() || !tensor.has_storage()) return false;
  const bool has_base = tensor.is_view();
  return Py_REFCNT(results) > 1 || Py_REFCNT(object) > 1 || tensor.use_count() > 1 ||
         (has_base && tensor._base().use_count() > 1) ||
         tensor.storage().use_count() > (has_base ? 2U : 1U);
}

bool same_steps(const at::Tensor& tensor, const ir::TensorType& type) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (type.sizes[dim] > 1 && tensor.stride(dim) != type.strides[dim]) return false;
  }
  return true;
}

// A back end may choose other strides. Undefined if more than those differ.
at::Tensor as_recorded(const at::Tensor& tensor, const ir::TensorType& type, bool must_copy) {
  if (!must_copy && type.matches(tensor)) return tensor;
  if (!tensor.sizes().equals(type.sizes) || tensor.scalar_type() != type.dtype) return {};
  const at::Tensor restrided =
      !must_copy && same_steps(tensor, type)
          ? tensor.as_strided(type.sizes, type.strides)
          : at::empty_strided(type.sizes, type.strides, tensor.options()).copy_(tensor);
  return type.matches(restrided) ? restrided : at::Tensor();
}

}  // namespace

void FxPiece::compile_ahead(const ir::TensorWork& work) {
  const c10::AutoGradMode mode(state_.grad_enabled);
  if (bridge::ThreadState::current().without_cpu_autocast() != state_) return;
  compile(list_of(inputs, [&](ValueId id) {
    const ir::TensorType& type = graph_[id].type;
    at::Tensor tensor = survivor_like(work, graph_[id]);
    if (!tensor.defined()) {
      tensor =
          at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype).device(type.device));
      tensor
          .as_strided({static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())},
                      {1})
          .zero_();
      tensor.set_requires_grad(type.requires_grad);
    }
    return Ref::steal(bridge::wrap(tensor));
  }));
}

bool FxPiece::run(runtime::Registers registers, torch::jit::Stack& stack, runtime::Host& host) {
  c10::GradMode::set_enabled(state_.grad_enabled);
  Ref error;
  if (!failed_) {
    const Ref arguments = list_of(
        inputs, [&](ValueId id) { return Ref::steal(bridge::wrap(registers[id].toTensor())); });
    if (callable_ == nullptr) compile(arguments);
    if (!failed_ && call(arguments, registers)) return true;
    if (!failed_) error = cpython::take_error();
  }
  // The error is the back end's only if the operators themselves raise none.
  for (const ir::Node& node : nodes_) {
    if (!runtime::run_boxed(graph_, node, registers, stack, host)) return false;
  }
  if (error) {
    cpython::restore_error(std::move(error));
    // An interrupt is no fault of the graph's.
    failed_ = PyErr_ExceptionMatches(PyExc_Exception) != 0;
    backend_.blame(fx_);
  }
  return true;
}

void FxPiece::compile(const Ref& examples) {
  if (stands_alone_.empty()) find_lone_outputs();
  fx_ = backend_.keep(
      Ref::steal(examples ? PyObject_CallNoArgs(backend_.new_graph_.get()) : nullptr));
  if (fx_ != nullptr && export_nodes(graph_, inputs, nodes_, outputs, fx_)) {
    callable_ = backend_.keep(Ref::steal(PyObject_CallMethod(fx_, "compile", "O", examples.get())));
  }
  failed_ = callable_ == nullptr;
  if (failed_) backend_.blame(fx_);
}

bool FxPiece::call(const Ref& arguments, runtime::Registers registers) {
  const Ref given =
      Ref::steal(arguments ? PyObject_Vectorcall(callable_, PySequence_Fast_ITEMS(arguments.get()),
                                                 inputs.size(), nullptr)
                           : nullptr);
  if (!given) return false;
  if ((!PyTuple_Check(given.get()) && !PyList_Check(given.get())) ||
      Py_SIZE(given.get()) != std::ssize(outputs)) {
    PyErr_Format(PyExc_TypeError, "expected a sequence of %zu tensors as its result",
                 outputs.size());
    return false;
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    PyObject* object = PySequence_Fast_GET_ITEM(given.get(), i);
    const bool is_tensor = bridge::is_plain_tensor(Py_TYPE(object));
    const bool must_copy = is_tensor && stands_alone_[i] && is_kept(given.get(), object);
    const at::Tensor result =
        is_tensor ? as_recorded(bridge::unwrap(object), graph_[outputs[i]].type, must_copy)
                  : at::Tensor();
    if (!result.defined()) {
      PyErr_Format(PyExc_TypeError, "result %zu is not a tensor of the type that eager gives", i);
      return false;
    }
    registers[outputs[i]] = result;
  }
  return true;
}

void FxPiece::find_lone_outputs() {
  std::unordered_map<std::int32_t, int> sharers;
  for (const auto* ids : {&inputs, &outputs}) {
    for (const ValueId id : *ids) ++sharers[graph_[id].storage];
  }
  for (const ValueId id : outputs) {
    const ir::TensorType& type = graph_[id].type;
    const bool is_expanded = std::ranges::count(type.strides, 0) != 0;
    stands_alone_.push_back(sharers[graph_[id].storage] == 1 && !is_expanded);
  }
}

}  // namespace slipstream::backends
