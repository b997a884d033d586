// The operator behind `slipstream.debug.raise_sigtrap`. Being an operator gives it a place in a
// trace. It touches nothing, so unlike a custom operator it is no barrier, and may run anywhere.
#pragma once

namespace c10 {
class OperatorHandle;
}

namespace slipstream::exec {

bool is_sigtrap(const c10::OperatorHandle& op);

}  // namespace slipstream::exec
