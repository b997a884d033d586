// Runs the Python side of a trace.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>

#include "cpython/ref.h"
#include "ir/number.h"
#include "replay/trace.h"
#include "trace/script.h"

namespace at {
class Tensor;
}

namespace slipstream::replay {

using trace::Operand;
using trace::Script;
using trace::Statement;

// One run of a script, with the GIL held.
class ScriptRun {
 public:
  ScriptRun(PyObject** held, const at::Tensor* tensors, const ir::Number* numbers)
      : held_(held), tensors_(tensors), numbers_(numbers) {}

  // For objects that are only to be looked at: dropping a generator would run its handlers.
  void end_generators() { ends_generators_ = true; }

  // False with an error set.
  bool run(const Script& script);

  // False with an error set. A Null operand gives a null, and so may a slot of a paused frame.
  bool load(const Operand& operand, cpython::Ref& object) const;

  // Null with an error set.
  [[nodiscard]] PyObject* call(const trace::RealCall& call, Owner& owner) const;

 private:
  cpython::Ref perform(const Statement& statement, std::span<cpython::Ref> operands);

  PyObject** held_;
  const at::Tensor* tensors_;
  const ir::Number* numbers_;
  c10::SmallVector<cpython::Ref, 8> temporaries_;
  bool ends_generators_ = false;
};

}  // namespace slipstream::replay
