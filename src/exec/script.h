// The Python side of a trace: statements that build the objects which leave it, and that make its
// buffered stores.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

#include "cpython/ref.h"

namespace at {
class Tensor;
}

namespace slipstream::exec {

struct Operand {
  enum class Kind : std::uint8_t {
    Null,
    Constant,
    Held,       // an object that the guards found, or that an earlier script kept
    Temporary,  // the result of this script's statement `index`
    Tensor,     // an operator's result
  };

  Kind kind = Kind::Null;
  std::int32_t index = 0;
  PyObject* constant = nullptr;  // borrowed from the recording

  static Operand of(PyObject* constant) { return {.kind = Kind::Constant, .constant = constant}; }
};

enum class Action : std::uint8_t {
  Call,          // operands[0](*operands[1:])
  Tuple,         // of the operands
  List,          // an empty one
  Dict,          // an empty one
  Function,      // from code and globals
  InstanceDict,  // operands[0].__dict__
  Append,        // to a list
  SetItem,       // in a dict that keeps no order of its own
  SetField,      // the pointer `number` bytes into operands[0] becomes operands[1]
  Advance,       // an iterator, `number` times
  Keep,          // operands[0] becomes held object `number`
};

struct Statement {
  Action action = Action::Call;
  std::int64_t number = 0;
  std::vector<Operand> operands;
};

using Script = std::vector<Statement>;

// One run of a script, with the GIL held.
class ScriptRun {
 public:
  ScriptRun(PyObject** held, const at::Tensor* tensors) : held_(held), tensors_(tensors) {}

  // False with an error set.
  bool run(const Script& script);

  // False with an error set. A Null operand gives a null.
  bool load(const Operand& operand, cpython::Ref& object) const;

 private:
  cpython::Ref perform(const Statement& statement, std::vector<cpython::Ref>& operands);

  PyObject** held_;
  const at::Tensor* tensors_;
  std::vector<cpython::Ref> temporaries_;
};

}  // namespace slipstream::exec
