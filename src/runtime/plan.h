// A plan: a flat list of steps with every size, stride and offset worked out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "kernels/attention.h"
#include "kernels/convolution.h"
#include "kernels/loop.h"
#include "kernels/matmul.h"
#include "kernels/reduce.h"
#include "kernels/routine.h"
#include "runtime/kernel_text.h"
#include "runtime/label.h"

namespace slipstream::runtime {

class Freezer;

// A run keeps a table of base pointers: the arena, a null pointer, and then one for each tensor
// that kernels touch.
inline constexpr std::int32_t kArenaBase = 0;
inline constexpr std::int32_t kNullBase = 1;
inline constexpr std::int32_t kFirstTensorBase = 2;
// Not in the table: each thread that works on a band has its own.
inline constexpr std::int32_t kBlockBase = -1;

struct Address {
  std::int32_t base = kNullBase;
  std::int64_t offset = 0;
  // kBlockBase: the bytes in one row. The block holds only the rows that are being worked on.
  std::int64_t row_bytes = 0;
};

// A tensor whose data becomes a base pointer.
struct Binding {
  std::int32_t source = 0;  // a register, or the position of an input
  std::int32_t base = kNullBase;
  std::int64_t bytes = 0;  // how many kernels may touch
  bool written = false;
};

// Writes a register's number to one real element, or reads one element into a register.
struct NumberWork {
  ir::NumberId number = ir::kNoNumber;
  bool from_memory = false;
  bool checked = false;  // it fails if the number is too large for a float
};

struct AllocateStep {
  ir::ValueId target = 0;         // a register, and the value that has its type
  std::int32_t base = kNullBase;  // if kernels touch it
  std::int64_t bytes = 0;
};

struct CallStep {
  std::size_t node = 0;
  std::vector<Binding> bindings;  // of its results
};

struct ReleaseStep {
  ir::ValueId target = 0;
};

struct BoundLoop {
  kernels::Loop loop;
  std::vector<Address> streams;
  std::int64_t elements_per_row = 1;
};

struct BoundReduction {
  kernels::ReduceShape shape;
  Address source;
  Address result;
  std::int64_t results_per_row = 1;
};

struct BoundLookup {
  kernels::Lookup shape;
  Address table;
  Address dense;
  std::array<Address, kernels::Lookup::kMaxIndices> indices;
  std::int64_t pieces_per_row = 1;
};

using BandMember = std::variant<BoundLoop, BoundReduction, BoundLookup>;

// Kernels that take turns on each block of rows. Often there is just one. A lookup that fails
// leaves the plan.
struct BandStep {
  std::vector<BandMember> members;
  std::int64_t rows = 0;
  std::int64_t block_rows = 0;
  std::int64_t thread_rows = 0;  // the fewest that are worth a thread
  std::int64_t slice_rows = 0;   // the most that are done with no look for a signal
  std::int64_t block_bytes = 0;
  // A stencil in place has two members, on one thread. The second keeps this many rows behind, so
  // that it overwrites nothing that the first has yet to read.
  std::int64_t lag = 0;
  std::vector<Address> carried;  // what passes between the two
};

struct ProductStep {
  kernels::Matmul matmul;
  std::array<Address, 4> operands;  // A, B, bias, C
  std::optional<BoundLoop> epilogue;
};

struct AttentionStep {
  kernels::AttentionShape shape;
  std::array<Address, 5> operands;  // query, key, value, mask, result
};

struct ConvolutionStep {
  kernels::Convolution convolution;
  std::array<Address, 8> operands;  // in the order of kernels::ConvolutionOperands
};

// Points a base at the packed copy of a frozen weight, which it makes if need be.
struct PackStep {
  kernels::Packing packing;
  std::size_t input = 0;  // the position of the tensor that has the weight
  Address weight;
  std::int32_t base = kNullBase;
};

// Leaves the plan if it fails.
struct RoutineStep {
  kernels::Routine routine;
  std::vector<Address> operands;
};

// Leaves the plan if the number does not fit.
struct NumberStep {
  NumberWork work;
  Address element;
  kernels::Format format = kernels::Format::Float;
};

// The steps after it write to the plan's inputs, and none of them can fail.
struct CommitStep {};

using Step = std::variant<AllocateStep, NumberStep, CommitStep, CallStep, ReleaseStep, PackStep,
                          BandStep, ProductStep, AttentionStep, ConvolutionStep, RoutineStep>;

struct Plan {
  kernels::Isa isa = kernels::Isa::Baseline;
  std::vector<Step> steps;
  std::vector<Label> labels;  // of the steps that are kernels, in their order
  // The boxed calls and the outputs. Its first `registers` values live in registers, and its
  // inputs are none but those that a boxed call reads.
  ir::Graph calls;
  std::size_t registers = 0;
  std::vector<std::size_t> input_positions;  // of calls.inputs, among the plan's inputs
  std::vector<Binding> input_bindings;
  std::vector<std::pair<std::int32_t, at::Tensor>> constant_bases;
  std::size_t bases = kFirstTensorBase;
  std::size_t arena_bytes = 0;
  std::int64_t work = 0;
  std::shared_ptr<Freezer> freezer;
};

// One line for each step.
std::string to_string(const Plan& plan);
std::vector<KernelText> kernels_of(const Plan& plan);

}  // namespace slipstream::runtime
