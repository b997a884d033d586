// The operator behind `slipstream.debug.raise_sigtrap`. Being an operator gives it a place in a
// trace. It touches nothing, so unlike a custom operator it is no barrier, and may run anywhere.
#include <torch/library.h>

#include <csignal>

namespace slipstream::runtime {
namespace {

void raise_sigtrap() { std::raise(SIGTRAP); }

TORCH_LIBRARY_FRAGMENT(slipstream, library) { library.def("sigtrap() -> ()", &raise_sigtrap); }

}  // namespace

}  // namespace slipstream::runtime
