// The text form of a guard step.
#include "cpython/ref.h"
#include "guards/literal.h"
#include "guards/step.h"

namespace slipstream::guards {
namespace {

std::string slot(Slot number) { return "$" + std::to_string(number); }

// Runs no repr that a user wrote.
std::string shown(PyObject* object) {
  if (PyType_Check(object)) return cpython::as<PyTypeObject>(object)->tp_name;
  if (!is_value_type(Py_TYPE(object)) && !PyBool_Check(object) && object != Py_None) {
    return std::string("<") + Py_TYPE(object)->tp_name + ">";
  }
  return cpython::text(cpython::Ref::steal(PyObject_Repr(object)).get());
}

std::string subject(const Step& step) {
  const std::string from = slot(step.from);
  switch (step.source) {
    case Source::Constant: return shown(step.key);
    case Source::Field: return from + "@" + std::to_string(step.number);
    case Source::Item: return from + "[" + std::to_string(step.number) + "]";
    case Source::DictItem: return from + "[" + shown(step.key) + "]";
    case Source::InstanceDict: return from + ".__dict__";
    case Source::OwnAttribute: return from + ".__dict__[" + shown(step.key) + "]";
    case Source::TypeAttribute: return step.type->tp_name + ("." + cpython::text(step.key));
    case Source::ContextValue: return from + ".get()";
    case Source::Slot: break;
  }
  return slot(step.from);
}

}  // namespace

std::string to_string(const Step& step) {
  const std::string count = std::to_string(step.count);
  switch (step.test) {
    case Test::Absent: return subject(step) + " is absent";
    case Test::Inert: return subject(step) + " has no finaliser";
    case Test::HasType:
      return slot(step.into) + ": " + shown(step.expected) + " = " + subject(step);
    case Test::Is: return subject(step) + " is " + shown(step.expected);
    case Test::Equals: return subject(step) + " == " + shown(step.expected);
    case Test::SameAs: return subject(step) + " is " + slot(step.count);
    case Test::NotSameAs: return subject(step) + " is not " + slot(step.count);
    case Test::Tensor: return subject(step) + " has the recorded tensor type";
    case Test::Length: return "len(" + subject(step) + ") == " + count;
    case Test::Entries:
      return slot(step.into) + "... = the " + count + " entries of " + subject(step);
    case Test::Contains:
      return shown(step.key) + (step.count != 0 ? " in " : " not in ") + subject(step);
    case Test::Returns: return subject(step) + "(...) == " + shown(step.expected);
    case Test::Signature: return count + " positional arguments, and the recorded thread state";
    case Test::Distinct: break;
  }
  return std::to_string(step.detail->slots.size()) + " objects are distinct";
}

}  // namespace slipstream::guards
