// On the CPU, a `_foreach_` operator calls its namesake for each tensor in turn.
#include "ops/infer/call.h"

namespace slipstream::ops::infer {

// An argument that the `_foreach_` operator lacks, such as `alpha`, reads as None.
void for_each_tensor(Call& call, TypeFunction* function) {
  // Autograd gives the whole call one node, by rules of its own.
  if (call.is_differentiated()) return call.unknown();
  const std::size_t count = call.count(call.is_list(0) ? 0 : 1);
  if (count == 0) return call.raises();
  c10::SmallVector<Operand, 4> operands;
  for (std::size_t position = 0; position < call.size(); ++position) {
    if (call.is_list(position) && call.count(position) != count) return call.raises();
    // A single tensor holds one number, or one for each tensor.
    if (call[position].is_tensor() && (position != 1 || call[1].rank() != 0)) return call.unknown();
    operands.push_back(call[position]);
  }
  for (std::size_t index = 0; index < count && !call.failed(); ++index) {
    for (std::size_t position = 0; position < call.size(); ++position) {
      if (call.is_list(position)) operands[position] = call.item(position, index);
    }
    call.delegate(function, operands);
  }
  call.writes_nothing();  // beyond what those calls have written
}

// Its dtype is where `linalg_vector_norm` has its dimensions.
void whole_norm(Call& call) {
  const Operand operands[] = {call[0], call[1], {}, {}, call[2]};
  call.delegate(vector_norm, operands);
}

}  // namespace slipstream::ops::infer
