// What the recorder hands over, apart from the tensor work.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "cpython/ref.h"
#include "exec/script.h"
#include "guards/step.h"
#include "ir/ids.h"
#include "ir/outline.h"

namespace slipstream::record {
enum class Reason : std::uint8_t;
}

namespace slipstream::exec {

// One tensor object. In-place operators give it several values in the graph.
using TensorId = std::int32_t;

struct Site {
  PyCodeObject* code = nullptr;  // null if the compiled callable is not Python
  int unit = 0;
  PyObject* globals = nullptr;

  [[nodiscard]] int line() const { return PyCode_Addr2Line(code, 2 * unit); }
};

// The operands of a cpython::WaitingFrame.
struct FrameRecipe {
  Operand function;
  PyCodeObject* code = nullptr;
  std::vector<Operand> slots;
  int unit = 0;
  int next_unit = 0;
  bool wants_result = true;
  Operand substitute;
};

// A script, and the object that it stands for.
struct Expression {
  Script script;
  Operand value;
};

// A run of operators that cannot be undone, all from one instruction. Once it has begun, the call
// can leave the trace only by resuming at that instruction.
struct Barrier {
  std::size_t first_node = 0;
  std::size_t end_node = 0;
  bool opaque = false;  // it may change whatever the guards checked
  Script commit;        // the stores that precede it
  Script locals;        // builds what `frames` refer to
  std::vector<FrameRecipe> frames;
  Expression result;  // of the instruction
  bool grad_enabled = false;
};

// Something that the user may want to know of a trace, such as why a task keeps program order.
struct Note {
  record::Reason reason;
  std::string culprit;
  ir::SiteId site = 0;
};

struct Recording {
  // A list that owns each object that the rest borrows, so that the collector can see them all.
  cpython::Ref constants;
  guards::Program guards;
  std::vector<guards::Slot>
      held;  // where each held object comes from; kNoSlot if a script keeps it
  std::vector<Barrier> barriers;
  Expression result;  // also makes the last stores
  bool grad_enabled = false;
  ir::Outline outline;
  std::vector<Note> notes;
  std::vector<Site> sites;
  std::vector<PyCodeObject*> codes;  // every function that it stands for
};

}  // namespace slipstream::exec
