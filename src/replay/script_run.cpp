#include "replay/script_run.h"

#include <ATen/core/Tensor.h>

#include <span>

#include "bridge/numbers.h"
#include "bridge/torch_objects.h"
#include "cpython/objects.h"
#include "cpython/resume.h"

namespace slipstream::replay {
namespace {

using cpython::Ref;

Ref none_unless_failed(int status) { return Ref::borrow(status < 0 ? nullptr : Py_None); }

using Objects = c10::SmallVector<PyObject*, 8>;

Objects borrowed(std::span<const Ref> operands) {
  Objects objects;
  for (const Ref& operand : operands) objects.push_back(operand.get());
  return objects;
}

Ref call_first(std::span<const Ref> operands) {
  const Objects objects = borrowed(operands);
  return Ref::steal(
      PyObject_Vectorcall(objects[0], objects.data() + 1, objects.size() - 1, nullptr));
}

Ref tuple(std::span<Ref> items) {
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
    case Operand::Kind::Held: object = Ref::borrow(held_[operand.index]); return true;
    case Operand::Kind::Temporary: object = temporaries_[operand.index]; break;
    case Operand::Kind::Number:
      object = Ref::steal(bridge::to_object(numbers_[operand.index]));
      break;
    case Operand::Kind::Tensor: object = Ref::steal(bridge::wrap(tensors_[operand.index])); break;
  }
  return static_cast<bool>(object);
}

PyObject* ScriptRun::call(const trace::RealCall& call, Owner& owner) const {
  c10::SmallVector<Ref, 8> operands;
  for (const Operand& operand : call.operands) {
    if (!load(operand, operands.emplace_back())) return nullptr;
  }
  const Objects objects = borrowed(operands);
  PyObject* names = call.keyword_names;
  const Py_ssize_t positional =
      std::ssize(objects) - 1 - (names != nullptr ? PyTuple_GET_SIZE(names) : 0);
  return call.is_cut ? owner.call_part(objects[0], objects.data() + 1, positional, names)
                     : PyObject_Vectorcall(objects[0], objects.data() + 1, positional, names);
}

bool ScriptRun::run(const Script& script) {
  temporaries_.reserve(script.size());
  c10::SmallVector<Ref, 8> operands;
  for (const Statement& statement : script) {
    operands.clear();
    for (const Operand& operand : statement.operands) {
      if (!load(operand, operands.emplace_back())) return false;
    }
    if (!temporaries_.emplace_back(perform(statement, operands))) return false;
  }
  return true;
}

Ref ScriptRun::perform(const Statement& statement, std::span<Ref> operands) {
  const auto at = [&](std::size_t index) { return operands[index].get(); };
  switch (statement.action) {
    case trace::Action::Call: return call_first(operands);
    case trace::Action::Tuple: return tuple(operands);
    case trace::Action::List: return Ref::steal(PyList_New(0));
    case trace::Action::Dict: return Ref::steal(PyDict_New());
    case trace::Action::Function: return Ref::steal(PyFunction_New(at(0), at(1)));
    case trace::Action::Generator: {
      const bool has_ended = ends_generators_ || statement.number == trace::kEnded;
      return cpython::make_generator(at(0), cpython::as<PyCodeObject>(at(1)),
                                     has_ended ? std::nullopt : std::optional(operands.subspan(2)),
                                     static_cast<int>(statement.number));
    }
    case trace::Action::InstanceDict: return Ref::steal(PyObject_GenericGetDict(at(0), nullptr));
    case trace::Action::Append: return none_unless_failed(PyList_Append(at(0), at(1)));
    case trace::Action::SetItem: return none_unless_failed(PyDict_SetItem(at(0), at(1), at(2)));
    case trace::Action::SetThrough:
      return none_unless_failed(Py_TYPE(at(0))->tp_descr_set(at(0), at(1), at(2)));
    case trace::Action::Advance: return advance(at(0), statement.number);
    case trace::Action::SetField:
      Py_XSETREF(cpython::field_at(at(0), statement.number), operands[1].release());
      break;
    case trace::Action::Keep: held_[statement.number] = operands[0].release(); break;
  }
  return Ref::borrow(Py_None);
}

}  // namespace slipstream::replay
