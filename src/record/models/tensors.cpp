// PyTorch's tensor functions and methods. A call has two witnesses: its Python arguments, which are
// pinned here, and the operators that the tape saw it run, which are what a replay repeats.
#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "bridge/numbers.h"
#include "record/models/models.h"
#include "record/warnings.h"

namespace slipstream::record {

using cpython::as;
using cpython::Ref;

namespace {

using Names = std::span<const std::string_view>;

// clang-format off
// Their answers follow from the tensor's guarded type.
constexpr std::string_view kMetadata[] = {
    "device", "dim", "dtype", "element_size", "get_device", "is_complex", "is_conj",
    "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_inference", "is_meta",
    "is_mkldnn", "is_mps", "is_neg", "is_nested", "is_quantized", "is_same_size", "is_signed",
    "is_sparse", "is_sparse_csr", "is_xla", "is_xpu", "itemsize", "layout", "nbytes", "ndim",
    "ndimension", "nelement", "numel", "requires_grad", "result_type", "shape", "size", "stride"};

// These are the ones that follow from its sizes and strides.
constexpr std::string_view kLayout[] = {
    "is_contiguous", "is_same_size", "nbytes", "nelement", "numel", "shape", "size", "stride"};

constexpr std::string_view kGivesNumber[] = {"__float__", "__index__", "__int__", "item"};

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

bool listed(Names names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool is_number(const Value* value) {
  return value->has_flag(Py_TPFLAGS_LONG_SUBCLASS) ||
         PyType_IsSubtype(value->type, &PyFloat_Type) || value->type == &PyComplex_Type;
}

// Guards all that a binding could read from an argument, except the numbers that vary.
void admit(Recorder& r, Value* value) {
  const Heap::Nested nested(r);
  if (!r.spend()) return;
  if (value->is_tensor()) {
    r.tensor_id(value);
  } else if (value->type == &PySlice_Type) {
    for (const Py_ssize_t offset : kSliceFields) admit(r, r.field(value, offset));
  } else if (value->is_list() || value->is_tuple()) {
    for (Value* item : r.items(value)) admit(r, item);
  } else if (is_number(value) && r.varies(value) && r.term(value)) {
    return;
  } else if (r.is_literal(value) || value->origin == Origin::Constant ||
             Heap::is_scalar_subclass(value)) {
    r.pin(value);
  } else {
    r.unsupported("an operator's argument", value);
  }
}

void admit(Recorder& r, const Args& a) {
  for (Value* value : a.positional) admit(r, value);
  for (const Args::Keyword& keyword : a.keywords) admit(r, keyword.value);
}

// Calls `visit` on each tensor and number in an admitted argument.
template <class Visit>
void for_each_leaf(Recorder& r, Value* value, const Visit& visit) {
  if (value->type == &PySlice_Type) {
    for (const Py_ssize_t offset : kSliceFields) for_each_leaf(r, r.field(value, offset), visit);
  } else if (value->is_list() || value->is_tuple()) {
    for (Value* item : r.items(value)) for_each_leaf(r, item, visit);
  } else {
    visit(value);
  }
}

template <class Visit>
void for_each_leaf(Recorder& r, const Args& a, const Visit& visit) {
  for (Value* value : a.positional) for_each_leaf(r, value, visit);
  for (const Args::Keyword& keyword : a.keywords) for_each_leaf(r, keyword.value, visit);
}

template <class Arguments>
void pin_numbers(Recorder& r, const Arguments& a) {
  for_each_leaf(r, a, [&](Value* leaf) {
    if (leaf->variable) r.pin(leaf);
  });
}

void pin_layouts(Recorder& r, const Args& a) {
  for_each_leaf(r, a, [&](Value* leaf) {
    if (leaf->is_tensor()) r.tape().pin_layout(leaf->tensor);
  });
}

Given given(Recorder& r, Value* value) {
  using Kind = Given::Kind;
  if (value->is_tensor()) return {Kind::Tensor, value->tensor};
  if (const std::optional<Term> term = r.term(value)) return {.kind = Kind::Number, .term = *term};
  Values items;
  Given result{value->is_none()         ? Kind::None
               : value->is(Py_Ellipsis) ? Kind::Ellipsis
                                        : Kind::Other};
  if (value->type == &PySlice_Type) {
    result.kind = Kind::Slice;
    for (const Py_ssize_t offset : kSliceFields) items.push_back(r.field(value, offset));
  } else if (value->is_list() || value->is_tuple()) {
    result.kind = value->is_list() ? Kind::List : Kind::Tuple;
    items = r.items(value);
  }
  for (Value* item : items) result.items.push_back(given(r, item));
  return result;
}

// Makes the operators that the call has just run right for other sizes and numbers, or pins those.
void generalise(Recorder& r, const Args& a, const std::string& name, bool is_alone) {
  bool varies = false;
  for_each_leaf(r, a, [&](Value* leaf) { varies |= r.varies(leaf); });
  if (!varies && !r.tape().is_general()) return;
  if (r.tape().gave_back_operand()) {
    pin_numbers(r, a);
    return pin_layouts(r, a);
  }
  if (name == "__getitem__" || name == "__setitem__") {
    if (a.size() == 3 && r.varies(a[2]) && !(is_alone && r.tape().bind_data(given(r, a[2]))))
      pin_numbers(r, a[2]);
    if (is_alone && r.tape().bind_subscript(a[0]->tensor, given(r, a[1]), a.size() == 3)) return;
    pin_numbers(r, a);
    return pin_layouts(r, a);
  }
  if (name == "contiguous" && !r.tape().has_untaken() && r.tape().is_loose(a[0]->tensor)) {
    if (!a.keywords.empty()) return pin_layouts(r, a);
    r.tape().check(
        {ir::Number::of(true), r.tape().measure(ir::Compute::IsContiguous, a[0]->tensor, 0)});
  }
  if (!varies) return;
  const bool fills = name == "tensor" || name == "as_tensor" || name == "new_tensor";
  if (fills && is_alone && a.size() == (name == "new_tensor" ? 2 : 1) &&
      r.tape().bind_data(given(r, a.positional.back()))) {
    for (const Args::Keyword& keyword : a.keywords) pin_numbers(r, keyword.value);
    return;
  }
  std::vector<Given> arguments;
  for (Value* value : a.positional) arguments.push_back(given(r, value));
  for (const auto& [keyword, value] : a.keywords) {
    arguments.emplace_back(given(r, value)).keyword = cpython::text(keyword);
  }
  if (!r.tape().bind(arguments)) pin_numbers(r, a);
}

// For the recorder's own use. Null, with the recording refused, if there is none.
Ref real_argument(Recorder& r, Value* value);

Ref real_tuple(Recorder& r, const Values& items) {
  Ref tuple = Ref::steal(PyTuple_New(std::ssize(items)));
  for (std::size_t i = 0; tuple && i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, real_argument(r, items[i]).release());
  }
  if (!tuple) r.refuse(Reason::Interrupted);
  return r.refused() ? Ref() : tuple;
}

Ref real_argument(Recorder& r, Value* value) {
  if (r.refused()) return {};
  if (value->is_list() || value->is_tuple()) return real_tuple(r, r.items(value));
  Ref real =
      value->form == Form::Tensor ? r.tape().object(value->tensor) : Ref::borrow(value->real);
  if (!real) r.unsupported("an operator's argument", value);
  return real;
}

struct RealArgs {
  Ref positional;
  Ref keywords;
};

RealArgs real_arguments(Recorder& r, const Args& a) {
  admit(r, a);
  RealArgs real{real_tuple(r, a.positional), Ref::steal(PyDict_New())};
  for (const auto& [name, value] : a.keywords) {
    const Ref object = real_argument(r, value);
    if (!object || !real.keywords || PyDict_SetItem(real.keywords.get(), name, object.get()) < 0) {
      r.refuse(Reason::Interrupted);
    }
  }
  return real;
}

// What a question about a tensor of loose type gives, which in this call is `now`.
Value* measured(Recorder& r, const Args& a, const Ref& now) {
  const auto measure = [&](ir::Compute op, std::int64_t which, PyObject* number) {
    return r.number({bridge::to_number(number).value_or(ir::Number()),
                     r.tape().measure(op, a[0]->tensor, which)});
  };
  const std::string name = name_of(a.callee);
  const bool is_bare = a.size() == 1 && a.keywords.empty();
  if ((name == "shape" || name == "size") && PyTuple_Check(now.get())) {
    Values sizes;
    for (Py_ssize_t dim = 0; dim < PyTuple_GET_SIZE(now.get()); ++dim) {
      sizes.push_back(measure(ir::Compute::Size, dim, PyTuple_GET_ITEM(now.get(), dim)));
    }
    return r.make_size(std::move(sizes));
  }
  Value* dim = name == "size" ? a.find(1, SLIPSTREAM_NAME("dim")) : nullptr;
  if (const auto which = dim != nullptr ? r.index(dim) : std::nullopt)
    return measure(ir::Compute::Size, *which, now.get());
  if (name == "numel" || name == "nelement") return measure(ir::Compute::Numel, 0, now.get());
  if (name == "is_contiguous" && is_bare) return measure(ir::Compute::IsContiguous, 0, now.get());
  if (listed(kLayout, name)) pin_layouts(r, a);
  return r.adopt(now);
}

Task metadata(Recorder& r, Args a) {
  const RealArgs real = real_arguments(r, a);
  if (r.refused()) return nullptr;
  pin_numbers(r, a);
  const Ref now =
      Ref::steal(Py_IS_TYPE(a.callee, &PyGetSetDescr_Type)
                     ? PyGetSetDescr_Type.tp_descr_get(
                           a.callee, PyTuple_GET_ITEM(real.positional.get(), 0), nullptr)
                     : PyObject_Call(a.callee, real.positional.get(), real.keywords.get()));
  if (now && a.size() != 0 && r.tape().is_loose(a[0]->tensor)) return measured(r, a, now);
  if (listed(kLayout, name_of(a.callee))) pin_layouts(r, a);
  return r.adopt(now);
}

// The Value for what a binding really returned.
Value* from_real(Recorder& r, PyObject* real, const Work& work) {
  PyTypeObject* type = Py_TYPE(real);
  if (bridge::is_plain_tensor(type)) {
    const TensorId id = r.tape().find(real);
    if (id != kNoTensor) return r.tensor_value(id);
    return r.refuse(Reason::UnsupportedTensor, "a result that no operator gave as it is");
  }
  const bool is_named = std::string_view(type->tp_name).starts_with("torch.return_types.");
  if (type == &PyTuple_Type || type == &PyList_Type || is_named) {
    Values items;
    for (Py_ssize_t i = 0; i < Py_SIZE(real); ++i) {
      items.push_back(from_real(r, PySequence_Fast_GET_ITEM(real, i), work));
    }
    if (r.refused()) return nullptr;
    Value* sequence = r.make_sequence(r.constant(type)->as_class(), items);
    sequence->maker = cpython::as_object(type);
    if (is_named) sequence->parts = {r.make_tuple(items)};
    return sequence;
  }
  if (real == Py_None ? work.operators != 0 : work.reads_data) return r.adopt(Ref::borrow(real));
  return r.refuse(Reason::UnsupportedTensor, std::string("a result of type ") + type->tp_name);
}

// Inside a builtin such as `sum`, the real result is out of sight, but it is the operator's own.
Value* from_tape(Recorder& r, const std::string& name) {
  if (const TensorId id = r.tape().last_tensor(); id != kNoTensor) return r.tensor_value(id);
  const Ref number = r.tape().last_number();
  if (!number) return r.refuse(Reason::UnsupportedTensor, name + ", called by a builtin");
  if (name == "__float__") return r.adopt(Ref::steal(PyNumber_Float(number.get())));
  const bool to_int = name == "__int__" || name == "__index__";
  return r.adopt(to_int ? Ref::steal(PyNumber_Long(number.get())) : number);
}

// The number that the last operator gave, as the binding converts it.
Value* from_register(Recorder& r, ir::NumberId id, const std::string& name) {
  std::optional<Term> term =
      Term{bridge::to_number(r.tape().last_number().get()).value_or(ir::Number()), id};
  if (name != "item" && term->now.is_float() != (name == "__float__")) {
    term =
        r.compute(name == "__float__" ? ir::Compute::ToFloat : ir::Compute::Truncate, *term, *term);
  }
  return term ? r.number(*term) : r.refuse(Reason::UnsupportedTensor, "a number that is too large");
}

// A replay runs no binding, so it gives the binding's warnings itself.
void repeat_warnings(Recorder& r) {
  for (const BindingWarning& warning : r.tape().take_binding_warnings()) {
    if (!warning.repeats) {
      r.refuse(Reason::FirstUse, "a warning that PyTorch may give only once");
    } else if (r.frame() == nullptr) {
      r.refuse(Reason::UnsupportedTensor, "a binding that warns, with no Python caller");
    }
    if (r.refused()) return;
    Value* text = r.adopt(Ref::steal(PyUnicode_FromString(warning.text.c_str())));
    Value* category =
        r.constant(warning.is_deprecation ? PyExc_DeprecationWarning : PyExc_UserWarning);
    if (Value* giver = text != nullptr ? buffer_warning(r, text, category) : nullptr)
      r.outliner.excuse(giver);
  }
}

Task run_binding(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  admit(r, a);
  if (r.refused()) co_return nullptr;
  const cpython::Event* event = co_await r.next_event();
  // Showing an operator's warning runs Python code, as a custom operator may. A replay repeats it.
  while ((r.tape().warned() || r.tape().in_unseen()) && event->code != nullptr &&
         (r.frame() == nullptr || event->frame != r.frame()->real)) {
    r.consume();
    event = co_await r.next_event();
  }
  repeat_warnings(r);
  if (r.refused()) co_return nullptr;
  const std::string name = name_of(a.callee);
  PyObject* real = tail.direct ? r.real_result() : nullptr;
  if (tail.direct) {
    if (real == nullptr) co_return nullptr;
    if (r.tape().in_unseen()) r.tape().end_unseen(real);
    if (name == "data") r.tape().add_data_alias(a[0]->tensor, real);
  }
  generalise(r, a, name, tail.direct);
  const ir::NumberId number = listed(kGivesNumber, name) ? r.tape().free_number() : ir::kNoNumber;
  if (name == "__bool__" || listed(kGivesNumber, name)) ++r.data_reads;
  const Work work = tail.direct ? r.tape().take_all(r.site()) : r.tape().take_one(r.site());
  Value* result = number != ir::kNoNumber ? from_register(r, number, name)
                  : tail.direct           ? from_real(r, real, work)
                  : work.operators == 1   ? from_tape(r, name)
                                          : r.diverged();
  if (result == nullptr) co_return nullptr;
  if (work.reshapes_outside)
    for_each_leaf(r, a, [](Value* leaf) { leaf->written |= leaf->is_tensor(); });
  r.absorb(work, tail, result);
  co_return result;
}

Task binding(Recorder& r, Args a) {
  const bool is_method = !PyCFunction_Check(a.callee);
  if (is_method && a.size() == 2 && is_binary_method(PyDescr_NAME(a.callee)) && !is_number(a[1]) &&
      !PyType_IsSubtype(a[1]->type, bridge::torch_types().tensor_base)) {
    return r.not_implemented();
  }
  const std::string name = name_of(a.callee);
  if (name == "type" && a.size() == 1 && a.keywords.empty()) return metadata(r, std::move(a));
  // The binding sets that flag on its result, unseen.
  if (const Value* flag = a.find(Row::kAny, SLIPSTREAM_NAME("requires_grad"));
      flag != nullptr && flag->is_true()) {
    return r.refuse(Reason::OpaqueCall, name + ", with requires_grad=True");
  }
  // Given a tensor, these warn from the binding, where a replay would not.
  if (name == "tensor" || name == "new_tensor") {
    const Value* data = a.find(is_method ? 1 : 0, SLIPSTREAM_NAME("data"));
    if (data != nullptr && data->is_tensor()) return r.unsupported(name.c_str(), data);
  }
  return run_binding(r, std::move(a));
}

// From PyTorch 2.14, `OpOverload.__call__` reaches a custom operator's Python kernel through an
// object that skips the dispatcher, so the tape must be told of the call.
Task call_around_dispatcher(Recorder& r, Args a) {
  Value* overload =
      r.frame() != nullptr && !r.frame()->locals.empty() ? r.frame()->locals[0] : nullptr;
  const bool is_own =
      overload != nullptr && r.own_attribute(overload, SLIPSTREAM_NAME("_op")) == a[0];
  Value* name = is_own ? r.own_attribute(overload, SLIPSTREAM_NAME("_name")) : nullptr;
  if (name == nullptr || r.name(name) == nullptr) return r.refuse(Reason::CustomOperator);
  r.pin(a[0]);
  a = std::move(a).rest();
  const RealArgs real = real_arguments(r, a);
  if (r.refused()) return nullptr;
  r.tape().begin_unseen(cpython::text(name->real), real.positional.get(), real.keywords.get());
  return run_binding(r, std::move(a));
}

Model model_named(const std::string& name) {
  if (listed(kMetadata, name)) return metadata;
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

Value* take_result(Recorder& r, const Tail& tail) {
  PyObject* real = r.real_result();
  if (real == nullptr) return nullptr;
  const Work work = r.tape().take_all(r.site());
  Value* result = from_real(r, real, work);
  if (result != nullptr) r.absorb(work, tail, result);
  return result;
}

Task tensor_attribute(Recorder& r, PyObject* descriptor, Value* tensor) {
  if (!tensor->is_tensor())
    return r.unsupported(("the attribute " + name_of(descriptor)).c_str(), tensor);
  if (has_model(descriptor)) return call_model(r, r.constant(descriptor), args(tensor));
  const Model model = tensor_model(descriptor);
  if (model == nullptr)
    return r.unsupported(("the attribute " + name_of(descriptor)).c_str(), tensor);
  return model(r, {.positional = {tensor}, .callee = descriptor});
}

}  // namespace slipstream::record
