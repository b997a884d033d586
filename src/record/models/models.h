// What C callables read, write and return. One that is not listed is never assumed to be pure.
#pragma once

#include <optional>
#include <span>

#include "record/python/protocols.h"

namespace slipstream::record {

using Model = Coroutine (*)(Recorder& r, Args a);

// As a number of arguments, or the position of one.
inline constexpr std::size_t kAny = SIZE_MAX;

struct Row {
  const char* path;  // "module:function" or "module:Class.method"; skipped if this build lacks it
  Model model;
  std::size_t least = 1;  // positional arguments, with the receiver
  std::size_t most = least;
  bool keywords = false;
};

std::span<const Row> builtin_rows();
std::span<const Row> object_rows();
std::span<const Row> iterator_rows();
std::span<const Row> sequence_rows();
std::span<const Row> dict_rows();
std::span<const Row> set_rows();
std::span<const Row> state_rows();
std::span<const Row> task_rows();
std::span<const Row> autograd_rows();
std::span<const Row> gradient_rows();
std::span<const Row> transform_rows();
std::span<const Row> autocast_rows();
std::span<const Row> subclass_rows();
std::span<const Row> deque_rows();
std::span<const Row> frame_rows();

// ---- table.cpp

bool has_model(PyObject* callable);
Coroutine call_model(Recorder& r, Value* callee, Args a);
// Whether instances of the type become bound methods when they are read from a class.
bool binds_like_function(PyTypeObject* type);
// The target of a compiled or a disabled callable. Null for any other object.
Value* wrapped_by(Recorder& r, Value* object);
// For messages. `callable` is a Python or C function.
std::string qualified_name(PyObject* callable);
// Of a C function, method or attribute, or of a class. Empty for anything else.
std::string name_of(PyObject* callable);
// The object at a Row's path, which lives as long as its module. Null if there is none.
PyObject* resolve(std::string_view path);

// ---- folding.cpp

// Calls the pure function `a.callee` now, on literals and containers of them.
Coroutine fold(Recorder& r, Args a);
// The same for a method of a literal type.
Coroutine fold_method(Recorder& r, Args a);

// ---- variables.cpp

// The pure function `a.callee` of literals that vary. Nothing if they must be pinned.
std::optional<Coroutine> apply_to_variables(Recorder& r, const Args& a);

// ---- python.cpp

// What stands for a Python function that is not to be recorded, if it is one.
std::optional<Coroutine> python_model(Recorder& r, Value* callee, const Args& a);

// ---- tensor_bindings.cpp and tensor_calls.cpp

// The model of one of PyTorch's tensor functions or methods, or null.
Model tensor_model(PyObject* callable);
// Whether it is such a class as that of what `torch.max` gives, and its `__new__`.
bool is_named_result(PyTypeObject* type);
Coroutine new_named_result(Recorder& r, Args a);
// The tensors that the current instruction has just given, from operators that are not yet taken.
Value* take_result(Recorder& r, const Tail& tail);

// ---- autograd.cpp

// Whether a store through this getset descriptor may be left out.
bool is_only_for_backward(PyObject* descriptor, const Value* object);

// ---- gradients.cpp

// PyTorch's `_engine_run_backward`.
Coroutine run_backward(Recorder& r, Args a);
// `Tensor.register_hook` is a store, if the call has made the tensor and drops the handle.
bool can_put_off_hook(Recorder& r, const Args& a);
Coroutine put_off_hook(Recorder& r, Value* function, Args a);
// A store through one of the tensor base class's getset descriptors. Nothing if it has no model.
std::optional<Coroutine> set_tensor_attribute(Recorder& r, PyObject* descriptor, Value* tensor,
                                              Value* value);

// ---- subclasses.cpp

// Runs the model of one of PyTorch's bindings, unless an argument has a `__torch_function__`.
Coroutine call_tensor_model(Recorder& r, Model model, Args a);
Coroutine as_subclass(Recorder& r, Args a);

// ---- transforms.cpp

// Whether the roots of a backward pass are wrappers of `torch.func`'s.
bool is_pass_of_transform(Recorder& r, const Args& a);
Coroutine run_pass_of_transform(Recorder& r, Args a);

// ---- state.cpp

// A function that only reads a setting which a recorded call cannot change.
Coroutine fixed_setting(Recorder& r, Args a);

// ---- Shared between the tables.

// A built-in `__new__` that makes an empty instance of a[0].
Coroutine new_instance(Recorder& r, Args a);
Coroutine returns_none(Recorder& r, Args a);
Coroutine container_size(Recorder& r, Args a);
Coroutine container_iterator(Recorder& r, Args a);
Coroutine container_reversed(Recorder& r, Args a);
Coroutine table_contains(Recorder& r, Args a);
Value* make_proxy(Recorder& r, Value* mapping);

// `__ne__`, from the model of `__eq__`.
template <Model equals>
Coroutine differs(Recorder& r, Args a) {
  Value* answer = co_await equals(r, std::move(a));
  co_return answer == r.not_implemented() ? answer : r.boolean(!answer->is_true());
}

}  // namespace slipstream::record
