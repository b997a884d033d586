// A plan that writes to its inputs and draws random numbers, and yet can fail with no effect. All
// that may fail comes first, and draws from a copy of the generator.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/program.h"

namespace slipstream::runtime {

// In elements: an input that is cheap to copy.
constexpr std::int64_t kSmallShadow = 4096;

struct TransactionInput {
  std::int64_t bytes = 0;   // from its first element to the end of its last
  bool is_dynamic = false;  // then those are only an example
  bool written = false;
  // The plan leaves it alone, and gives its new data as an output, after the transaction's own.
  // It must then be small and dense.
  bool is_shadowed = false;
  int versions = 0;  // by how many the writes raise its version
};

// It also fails if an operator throws or warns, if an input that it writes overlaps another, or if
// another thread has meanwhile drawn, or written to a shadowed input. Only a lack of memory passes
// through, as an exception.
std::unique_ptr<Program> make_transaction(std::unique_ptr<Program> plan,
                                          std::vector<TransactionInput> inputs, std::size_t outputs,
                                          bool draws);

}  // namespace slipstream::runtime
