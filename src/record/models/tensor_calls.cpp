// A call of a tensor function or method has two witnesses: its Python arguments, which are
// pinned here, and the operators that the tape saw it run, which are what a replay repeats.
#include <string_view>

#include "bridge/numbers.h"
#include "record/models/tensors.h"
#include "record/python/warnings.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

constexpr std::string_view kGivesNumber[] = {"__float__", "__index__", "__int__", "item"};

// Makes the operators that the call has just run right for other sizes and numbers, or pins those.
void allow_for_changes(Recorder& r, const Args& a, const std::string& name, bool is_alone) {
  bool varies = false;
  for_each_leaf(r, a, [&](Value* leaf) { varies |= r.varies(leaf); });
  const bool is_subscript = name == "__getitem__" || name == "__setitem__";
  varies |= is_subscript && r.tape().gives_number();  // from an index that is a tensor
  if (!varies && !r.tape().is_dynamic()) return;
  if (r.tape().has_transformed()) return pin_numbers(r, a);
  if (r.tape().gave_back_operand()) {
    pin_numbers(r, a);
    return pin_layouts(r, a);
  }
  if (is_subscript) {
    if (a.size() == 3 && r.varies(a[2]) && !(is_alone && r.tape().bind_data(given(r, a[2]))))
      pin_numbers(r, a[2]);
    if (is_alone && r.tape().bind_subscript(a[0]->tensor, given(r, a[1]), a.size() == 3)) return;
    pin_numbers(r, a);
    return pin_layouts(r, a);
  }
  if (name == "contiguous" && !r.tape().has_untaken() && r.tape().is_dynamic(a[0]->tensor)) {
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

Value* make_result(Recorder& r, PyTypeObject* type, const Values& items) {
  Value* sequence = r.make_sequence(r.constant(type)->as_class(), items);
  sequence->maker = cpython::as_object(type);
  if (is_named_result(type)) sequence->parts = {r.make_tuple(items)};
  return sequence;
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

}  // namespace

bool is_named_result(PyTypeObject* type) {
  return std::string_view(type->tp_name).starts_with("torch.return_types.");
}

Coroutine new_named_result(Recorder& r, Args a) {
  if (a.size() != 2 || !a[0]->is_class()) co_return r.refuse(Reason::NoModel, name_of(a.callee));
  Value* items = co_await collect(r, a[1]);
  co_return make_result(r, a[0]->as_class(), r.items(items));
}

Value* from_real(Recorder& r, PyObject* real, const Work& work) {
  PyTypeObject* type = Py_TYPE(real);
  if (PyType_IsSubtype(type, bridge::torch_types().tensor_base) != 0) {
    const TensorId id = r.tape().claim(real);
    Value* tensor = id != kNoTensor ? r.tensor_value(id) : nullptr;
    if (tensor != nullptr && tensor->type == type) return tensor;
    return r.refuse(Reason::UnsupportedTensor, "a result that no operator gave as it is");
  }
  if (type == &PyTuple_Type || type == &PyList_Type || is_named_result(type)) {
    Values items;
    for (Py_ssize_t i = 0; i < Py_SIZE(real); ++i) {
      items.push_back(from_real(r, PySequence_Fast_GET_ITEM(real, i), work));
    }
    return r.refused() ? nullptr : make_result(r, type, items);
  }
  if (real == Py_None ? work.operators != 0 : work.reads_data) return r.adopt(Ref::borrow(real));
  return r.refuse(Reason::UnsupportedTensor, std::string("a result of type ") + type->tp_name);
}

Coroutine run_binding(Recorder& r, Args a) {
  const Tail tail = co_await OwnTail{};
  admit(r, a);
  if (r.refused()) co_return nullptr;
  bool has_shell = false;
  for_each_leaf(r, a, [&](Value* leaf) {
    has_shell |= !leaf->is_tensor() && r.tape().is_wrapper(leaf->tensor);
  });
  const int open_functions = r.open_functions;
  r.open_functions += has_shell ? 1 : 0;
  const std::size_t followed = r.tape().followed_operators();
  const std::size_t composites = r.tape().opened_composites();
  r.tape().may_open_composite(tail.direct && r.inlines_functions());
  const cpython::Event* event = co_await r.next_event();
  r.tape().may_open_composite(false);
  const bool has_handler = r.tape().followed_operators() > followed;
  if (r.tape().opened_composites() > composites) {
    ++r.open_functions;
    if (!has_handler) co_return r.refuse(Reason::CustomOperator);
  }
  while (r.tape().followed_operators() > followed) {
    co_await follow_dispatch(r, a);
    event = co_await r.next_event();
  }
  if (has_handler && !tail.direct)
    co_return r.refuse(Reason::UnsupportedTensor, "a subclass, in a call by a builtin");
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
    if (name == "data" && (r.tape().is_wrapper(a[0]->tensor) || !r.open_transforms.empty()))
      co_return r.unsupported("the attribute data", a[0]);
    if (name == "data") r.tape().add_data_alias(a[0]->tensor, real);
  }
  if (!has_handler) allow_for_changes(r, a, name, tail.direct);
  const ir::NumberId number =
      listed(kGivesNumber, name) && !has_handler ? r.tape().free_number() : ir::kNoNumber;
  if (name == "__bool__" || listed(kGivesNumber, name)) r.note_data_read();
  const ir::SiteId site = r.tape().gives_list() ? r.site_of_length() : r.site();
  const Work work = tail.direct ? r.tape().take_all(site) : r.tape().take_one(site);
  Value* result = number != ir::kNoNumber ? from_register(r, number, name)
                  : tail.direct           ? from_real(r, real, work)
                  : work.operators == 1   ? from_tape(r, name)
                                          : r.diverged();
  if (result == nullptr) co_return nullptr;
  if (work.reshapes_outside)
    for_each_leaf(r, a, [](Value* leaf) { leaf->written |= leaf->is_any_tensor(); });
  r.open_functions = open_functions;
  r.absorb(work, tail, result);
  co_return result;
}

Coroutine binding(Recorder& r, Args a) {
  const bool is_method = !PyCFunction_Check(a.callee);
  if (is_method && a.size() == 2 && is_binary_method(PyDescr_NAME(a.callee)) && !is_number(a[1]) &&
      !PyType_IsSubtype(a[1]->type, bridge::torch_types().tensor_base)) {
    return r.not_implemented();
  }
  const std::string name = name_of(a.callee);
  if (name == "type" && a.size() == 1 && a.keywords.empty()) return metadata(r, std::move(a));
  // The binding sets that flag on its result, unseen.
  if (const Value* flag = a.find(kAny, SLIPSTREAM_NAME("requires_grad"));
      flag != nullptr && flag->is_true()) {
    return r.refuse(Reason::NoModel, name + ", with requires_grad=True");
  }
  // Given a tensor, these warn from the binding, where a replay would not.
  if (name == "tensor" || name == "new_tensor") {
    const Value* data = a.find(is_method ? 1 : 0, SLIPSTREAM_NAME("data"));
    if (data != nullptr && data->is_any_tensor()) return r.unsupported(name.c_str(), data);
  }
  return run_binding(r, std::move(a));
}

// From PyTorch 2.14, `OpOverload.__call__` reaches a custom operator's Python kernel through an
// object that skips the dispatcher, so the tape must be told of the call.
Coroutine call_around_dispatcher(Recorder& r, Args a) {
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

Value* take_result(Recorder& r, const Tail& tail) {
  PyObject* real = r.real_result();
  if (real == nullptr) return nullptr;
  repeat_warnings(r);
  const Work work = r.tape().take_all(r.site());
  Value* result = from_real(r, real, work);
  if (result != nullptr) r.absorb(work, tail, result);
  return result;
}

}  // namespace slipstream::record
