// The built-in functions that do what instructions do, for a replay to call where no model can.
#include <unordered_map>

#include "record/models/models.h"

namespace slipstream::record {
namespace {

using cpython::Op;

PyObject* function_named(PyObject* name) {
  static std::unordered_map<PyObject*, PyObject*> known;  // the GIL guards it
  PyObject*& function = known[name];
  if (function == nullptr) function = resolve("operator:" + cpython::text(name));
  if (function == nullptr) function = resolve("builtins:" + cpython::text(name));
  return function;
}

// `bool(a < b)` and its like, given `a`, `b` and the comparison's number.
PyObject* truth_of_comparison(PyObject* /*self*/, PyObject* const* args, Py_ssize_t /*count*/) {
  const cpython::Ref answer = cpython::Ref::steal(
      PyObject_RichCompare(args[0], args[1], static_cast<int>(PyLong_AsLong(args[2]))));
  const int truth = answer ? PyObject_IsTrue(answer.get()) : -1;
  return truth < 0 ? nullptr : PyBool_FromLong(truth);
}

// The items of an iterable for so many targets, as a tuple. One more shows that there are too many.
PyObject* items_to_unpack(PyObject* /*self*/, PyObject* const* args, Py_ssize_t /*count*/) {
  const cpython::Ref iterator = cpython::Ref::steal(PyObject_GetIter(args[0]));
  const cpython::Ref items = cpython::Ref::steal(iterator ? PyList_New(0) : nullptr);
  for (Py_ssize_t left = PyLong_AsSsize_t(args[1]); items && left >= 0; --left) {
    const cpython::Ref item = cpython::Ref::steal(PyIter_Next(iterator.get()));
    if (!item || PyList_Append(items.get(), item.get()) < 0) break;
  }
  return PyErr_Occurred() == nullptr ? PyList_AsTuple(items.get()) : nullptr;
}

}  // namespace

void offer_equivalent(Recorder& r, const Frame& frame, const cpython::Instruction& instruction) {
  const auto offer = [&](PyObject* name, auto... operands) {
    r.offer(r.constant(function_named(name)), args(operands...));
  };
  const auto at = [&](int depth) { return frame.peek(depth); };
  const auto attribute = [&] { return r.constant(instruction.object); };
  if (instruction.op == Op::Compare && !instruction.last) {  // its opcode also takes the truth
    static PyMethodDef definition{"truth_of_comparison", _PyCFunction_CAST(truth_of_comparison),
                                  METH_FASTCALL, nullptr};
    static PyObject* const function = PyCFunction_New(&definition, nullptr);
    return r.offer(r.constant(function), args(at(2), at(1), r.integer(instruction.arg)));
  }
  if (instruction.op == Op::Unpack && instruction.arg != 0 && frame.generator == nullptr) {
    static PyMethodDef definition{"items_to_unpack", _PyCFunction_CAST(items_to_unpack),
                                  METH_FASTCALL, nullptr};
    static PyObject* const function = PyCFunction_New(&definition, nullptr);
    return r.offer(r.constant(function), args(at(1), r.integer(instruction.arg)));
  }
  switch (instruction.last ? instruction.op : Op::Nop) {
    case Op::Binary: return offer(binary_method(instruction.arg), at(2), at(1));
    case Op::Compare: return offer(comparison_method(instruction.arg), at(2), at(1));
    case Op::LoadItem: return offer(SLIPSTREAM_NAME("getitem"), at(2), at(1));
    case Op::StoreItem: return offer(SLIPSTREAM_NAME("setitem"), at(2), at(1), at(3));
    case Op::DeleteItem: return offer(SLIPSTREAM_NAME("delitem"), at(2), at(1));
    case Op::LoadAttr: return offer(SLIPSTREAM_NAME("getattr"), at(1), attribute());
    case Op::StoreAttr: return offer(SLIPSTREAM_NAME("setattr"), at(1), attribute(), at(2));
    case Op::DeleteAttr: return offer(SLIPSTREAM_NAME("delattr"), at(1), attribute());
    case Op::Negative: return offer(SLIPSTREAM_NAME("neg"), at(1));
    case Op::Positive: return offer(SLIPSTREAM_NAME("pos"), at(1));
    case Op::Invert: return offer(SLIPSTREAM_NAME("invert"), at(1));
    case Op::Not: return offer(SLIPSTREAM_NAME("not_"), at(1));
    case Op::GetIter: return offer(SLIPSTREAM_NAME("iter"), at(1));
    case Op::ToBool: return offer(SLIPSTREAM_NAME("truth"), at(1));
    case Op::Contains:
      if (instruction.arg == 0) offer(SLIPSTREAM_NAME("contains"), at(1), at(2));
      return;
    case Op::Format:
      if (instruction.arg == 0) return offer(SLIPSTREAM_NAME("format"), at(1));
      return offer(SLIPSTREAM_NAME("format"), at(2), at(1));
    default: return;
  }
}

}  // namespace slipstream::record
