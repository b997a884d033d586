// The Python side of a trace: statements that build the objects which leave it, and that make its
// buffered stores.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

namespace slipstream::trace {

struct Operand {
  enum class Kind : std::uint8_t {
    Null,
    Constant,
    Held,       // an object that the guards found, or that an earlier script kept
    Temporary,  // the result of this script's statement `index`
    Tensor,     // an operator's result
    Number,     // a register
  };

  Kind kind = Kind::Null;
  std::int32_t index = 0;
  PyObject* constant = nullptr;  // borrowed from the recording

  static Operand of(PyObject* constant) { return {.kind = Kind::Constant, .constant = constant}; }
};

enum class Action : std::uint8_t {
  Call,       // operands[0](*operands[1:])
  Tuple,      // of the operands
  List,       // an empty one
  Dict,       // an empty one
  Function,   // from code and globals
  Generator,  // from a function, its code and its slots; it goes on at unit `number`, or has ended
  InstanceDict,  // operands[0].__dict__
  Append,        // to a list
  SetItem,       // in a dict that keeps no order of its own
  SetField,      // the pointer `number` bytes into operands[0] becomes operands[1]
  SetThrough,    // operands[0].__set__(*operands[1:])
  Advance,       // an iterator, `number` times
  Keep,          // operands[0] becomes held object `number`
};

struct Statement {
  Action action = Action::Call;
  std::int64_t number = 0;
  std::vector<Operand> operands;
};

inline constexpr std::int64_t kEnded = -1;

using Script = std::vector<Statement>;

}  // namespace slipstream::trace
