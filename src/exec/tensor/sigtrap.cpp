#include "exec/tensor/sigtrap.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <csignal>

namespace slipstream::exec {
namespace {

void raise_sigtrap() { std::raise(SIGTRAP); }

TORCH_LIBRARY_FRAGMENT(slipstream, library) { library.def("sigtrap() -> ()", &raise_sigtrap); }

}  // namespace

bool is_sigtrap(const c10::OperatorHandle& op) {
  return op.schema().name() == "slipstream::sigtrap";
}

}  // namespace slipstream::exec
