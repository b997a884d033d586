#include "exec/script.h"

#include <ATen/core/Tensor.h>

#include "bridge/torch_objects.h"
#include "cpython/objects.h"

namespace slipstream::exec {
namespace {

using cpython::Ref;

Ref none_unless_failed(int status) { return Ref::borrow(status < 0 ? nullptr : Py_None); }

Ref call(const std::vector<Ref>& operands) {
  c10::SmallVector<PyObject*, 8> objects;
  for (const Ref& operand : operands) objects.push_back(operand.get());
  return Ref::steal(PyObject_Vectorcall(objects[0], &objects[1], objects.size() - 1, nullptr));
}

Ref tuple(std::vector<Ref>& items) {
  Ref tuple = Ref::steal(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
  for (std::size_t i = 0; tuple && i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, items[i].release());
  }
  return tuple;
}

Ref advance(PyObject* iterator, std::int64_t steps) {
  while (steps > 0 && Ref::steal(PyIter_Next(iterator))) --steps;
  return none_unless_failed(PyErr_Occurred() != nullptr ? -1 : 0);
}

}  // namespace

bool ScriptRun::load(const Operand& operand, Ref& object) const {
  switch (operand.kind) {
    case Operand::Kind::Null: object = {}; return true;
    case Operand::Kind::Constant: object = Ref::borrow(operand.constant); break;
    case Operand::Kind::Held: object = Ref::borrow(held_[operand.index]); break;
    case Operand::Kind::Temporary: object = temporaries_[operand.index]; break;
    case Operand::Kind::Tensor: object = Ref::steal(bridge::wrap(tensors_[operand.index])); break;
  }
  return static_cast<bool>(object);
}

bool ScriptRun::run(const Script& script) {
  temporaries_.reserve(script.size());
  std::vector<Ref> operands;
  for (const Statement& statement : script) {
    operands.clear();
    for (const Operand& operand : statement.operands) {
      if (!load(operand, operands.emplace_back())) return false;
    }
    if (!temporaries_.emplace_back(perform(statement, operands))) return false;
  }
  return true;
}

Ref ScriptRun::perform(const Statement& statement, std::vector<Ref>& operands) {
  const auto at = [&](std::size_t index) { return operands[index].get(); };
  switch (statement.action) {
    case Action::Call: return call(operands);
    case Action::Tuple: return tuple(operands);
    case Action::List: return Ref::steal(PyList_New(0));
    case Action::Dict: return Ref::steal(PyDict_New());
    case Action::Function: return Ref::steal(PyFunction_New(at(0), at(1)));
    case Action::InstanceDict: return Ref::steal(PyObject_GenericGetDict(at(0), nullptr));
    case Action::Append: return none_unless_failed(PyList_Append(at(0), at(1)));
    case Action::SetItem: return none_unless_failed(PyDict_SetItem(at(0), at(1), at(2)));
    case Action::Advance: return advance(at(0), statement.number);
    case Action::SetField:
      Py_XSETREF(cpython::field_at(at(0), statement.number), operands[1].release());
      break;
    case Action::Keep: held_[statement.number] = operands[0].release(); break;
  }
  return Ref::borrow(Py_None);
}

}  // namespace slipstream::exec
