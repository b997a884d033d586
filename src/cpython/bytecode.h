// One small instruction set for every supported CPython. Its value stack is laid out exactly as
// the running interpreter's, so that real frames can be checked against it and rebuilt from it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "cpython/ref.h"

namespace slipstream::cpython {

// Under a call's arguments lie a function and its receiver, or else a callable and a null.
inline constexpr bool kNullAboveCallable = PY_MINOR_VERSION >= 13;

// clang-format off
enum class Op : std::uint8_t {
  Unsupported,  // `object` is the opcode's name
  Nop,
  // The stack and the locals.
  Pop, PushNull, Copy, Swap, LoadConst, LoadFast, TakeFast, StoreFast, DeleteFast,
  MakeCell, CopyFreeVars, LoadCell, StoreCell, LoadGlobal, StoreGlobal,
  // Objects.
  LoadAttr, StoreAttr, DeleteAttr, LoadSuperAttr, LoadItem, StoreItem, DeleteItem,
  Binary,   // `arg` is an NB_ constant
  Compare,  // `arg` is Py_LT or its like
  Negative, Positive, Invert, Not, ToBool, Is, Contains,
  // Displays and unpacking.
  BuildTuple, BuildList, BuildSet, BuildMap, BuildConstKeyMap, BuildSlice, BuildString,
  ListAppend, ListExtend, ListToTuple, SetAdd, SetUpdate, MapAdd, DictUpdate, DictMerge,
  Unpack, UnpackStar,
  Convert,  // `arg` is 1 for str, 2 for repr, 3 for ascii
  Format,   // `arg` says whether a format spec lies on top of the value
  // Calls.
  SetKeywordNames, Call, MakeFunction, EnterWith, ImportName, ImportFrom,
  CallUnpacked,          // `arg` says whether the keywords, or a null, lie on top
  SetFunctionAttribute,  // `arg` is the offset of the function's field
  LoadSpecial,           // binds the method `object` of the operand's type
  // Control. `arg` is the index of the instruction to jump to.
  Jump, JumpIfTrue, JumpIfFalse, JumpIfNone, JumpIfNotNone, GetIter, ForIter,
  Return, MakeGenerator, Yield, GetDelegate,
  Send,  // leaves the result on top of the finished delegate
  // Patterns. Those for a class and for keys give a tuple of what they found, or None.
  MatchClass, MatchMapping, MatchSequence, MatchKeys, GetLength,
  // Exceptions.
  Raise, Reraise, PushHandled, PopHandled, MatchException,
  ExitWith,  // `arg` is how deep in the stack `__exit__` lies
};
// clang-format on

// One opcode becomes one or more of these.
struct Instruction {
  Op op = Op::Nop;
  // The interpreter reports it before running it. Others follow from the one before.
  bool announced = false;
  // It ends its opcode, and the real stack then holds the very result that it describes.
  bool last = false;
  bool in_loop = false;  // a later instruction may jump back over it
  int arg = 0;
  PyObject* object = nullptr;  // a constant or a name, borrowed from the code
  int first_unit = 0;          // where its opcode starts, with any argument prefixes
  int unit = 0;                // the opcode itself
  int next_unit = 0;
};

struct Handler {
  int target = 0;  // an instruction index
  int depth = 0;
  bool pushes_offset = false;
};

class Bytecode {
 public:
  explicit Bytecode(PyCodeObject* code);

  [[nodiscard]] PyCodeObject* code() const { return as<PyCodeObject>(code_.get()); }
  const Instruction& operator[](int index) const { return instructions_[index]; }
  [[nodiscard]] int index_of(int unit) const { return index_of_unit_[unit]; }
  // The first instruction from this one on that the interpreter reports.
  [[nodiscard]] const Instruction& announced_from(int index) const;
  [[nodiscard]] std::optional<Handler> handler_at(int unit) const;
  // Whether this unit begins an `except` or `finally` block, or the exit of a `with`.
  [[nodiscard]] bool starts_handler(int unit) const {
    return instructions_[index_of_unit_[unit]].op == Op::PushHandled;
  }
  // Whether some interpreters report this unit although no instruction waits for that.
  [[nodiscard]] bool is_quiet(int unit) const { return !announced_[unit]; }

 private:
  void resolve_jumps();

  Ref code_;
  std::vector<Instruction> instructions_;
  std::vector<int> index_of_unit_;
  std::vector<bool> announced_;
};

// Reads the interpreter's opcode names. Call it once, before decoding; false with an error set.
bool load_opcode_names();

}  // namespace slipstream::cpython
