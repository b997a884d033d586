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

}  // namespace

void offer_equivalent(Recorder& r, const Frame& frame, const cpython::Instruction& instruction) {
  const auto offer = [&](PyObject* name, auto... operands) {
    r.offer(r.constant(function_named(name)), args(operands...));
  };
  const auto at = [&](int depth) { return frame.peek(depth); };
  const auto attribute = [&] { return r.constant(instruction.object); };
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
