// The passes from a graph to a plan, in the order in which they run.
#pragma once

#include <vector>

#include "compile/schedule.h"
#include "compile/storages.h"
#include "ir/graph.h"
#include "kernels/isa.h"
#include "runtime/freezer.h"
#include "runtime/plan.h"
#include "runtime/transaction.h"

namespace slipstream::compile {

// For a transaction: makes each random operator a call of an overload that takes a generator. Gives
// those that have none, or do not draw from the CPU's default generator.
std::vector<ir::Node> admit_generators(ir::Graph& graph);

// For a transaction: finds what it does to each of its inputs.
std::vector<runtime::TransactionInput> study_inputs(const ir::Graph& graph);

// For a dynamic transaction: lets it write to copies of its inputs, which become further outputs.
void shadow_inputs(ir::Graph& graph, std::span<runtime::TransactionInput> inputs);

// Where only the first or the last position of a result is read, computes only that one. It takes
// the whole graph of a stretch, whose sizes may be dynamic.
void narrow_to_what_is_read(ir::Graph& graph);

// Turns each `_foreach_` operator on the CPU into one ordinary operator for each tensor.
void unroll_foreach(ir::Graph& graph);

// Under freezing: takes the work on weights alone out of the whole graph of a stretch. Its results
// become further inputs.
std::vector<runtime::Fold> fold_weights(ir::Graph& graph);

// Replaces each of PyTorch's own fused operators by those that it stands for.
void expand_fused(ir::Graph& graph);

// Replaces each dropout of fixed sizes by a mask, which a generator can be given, and its use.
void expand_dropouts(ir::Graph& graph);

// Takes the operators that have derivatives away from autograd. Their results get nodes whose
// backward passes are fused. So does any operator whose gradient nothing can ask for.
void fuse_histories(ir::Graph& graph, kernels::Isa isa);

// Computes now what depends on no input, and merges nodes that compute the same.
void simplify(ir::Graph& graph, const Storages& storages);

// Turns views into strides, and each other node into kernel kernels or a boxed call.
Schedule lower(ir::Graph graph, Storages storages);

// Puts an attention kernel in the place of each product, softmax and product that amount to one.
void find_attention(Schedule& schedule);

// For a graph that writes to its inputs: makes those writes follow all that may fail. Gives the
// nodes that prevent it, and if there are any, leaves the schedule unfit for use.
std::vector<ir::Node> defer_writes(Schedule& schedule);

// Merges into each convolution the batch norm, residual sum and bounds that follow it.
void absorb(Schedule& schedule);

// Lets a product read a weight of 16 or 8 bits where it lies, and not a copy in float32.
void read_narrow_weights(Schedule& schedule);

// Writes out the work on a short dimension, such as x, y and z, once for each component.
void unroll(Schedule& schedule);

// Drops the kernels that nothing needs, and merges pointwise kernels into loops.
void fuse(Schedule& schedule);

// Lets loops read the parts of a `roll`, a `pad` or a `cat` where they lie, and drops the copies.
void remap(Schedule& schedule);

// Lets loops read the rows of a gather, and write those of a scatter, where they lie in the table.
void displace(Schedule& schedule);

// Finds the runs of kernels that can work through their data together, a block at a time.
std::vector<Group> group(const Schedule& schedule);

// Fixes loop nests, block sizes and addresses. With a freezer, kernels may read packed weights.
runtime::Plan lay_out(const Schedule& schedule, const std::vector<Group>& groups, kernels::Isa isa,
                      std::shared_ptr<runtime::Freezer> freezer = nullptr);

}  // namespace slipstream::compile
