// Visits the operands in the Python side of a trace.
#pragma once

#include <algorithm>
#include <functional>

#include "trace/recording.h"

namespace slipstream::trace {

template <class Visit>
void for_each_operand(Script& script, Visit& visit) {
  for (Statement& statement : script) std::ranges::for_each(statement.operands, std::ref(visit));
}

template <class Visit>
void for_each_operand(Expression& expression, Visit& visit) {
  for_each_operand(expression.script, visit);
  visit(expression.value);
}

template <class Visit>
void for_each_operand(Barrier& barrier, Visit& visit) {
  for_each_operand(barrier.commit, visit);
  for_each_operand(barrier.gradients, visit);
  for_each_operand(barrier.locals, visit);
  for_each_operand(barrier.result, visit);
  if (barrier.call) std::ranges::for_each(barrier.call->operands, std::ref(visit));
  for (FrameRecipe& frame : barrier.frames) {
    visit(frame.function);
    visit(frame.substitute);
    visit(frame.generator);
    std::ranges::for_each(frame.slots, std::ref(visit));
  }
}

}  // namespace slipstream::trace
