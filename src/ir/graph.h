// The tensor work of a trace: operators and checks in program order, over SSA values.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/ids.h"
#include "ir/number.h"
#include "ops/inference.h"
#include "ops/operator.h"
#include "ops/tensor_type.h"

namespace slipstream::ir {

enum class ValueKind : std::uint8_t {
  Tensor,    // a graph input or an operator's result
  Scalar,    // a number that a node gives, such as the result of `item`
  Constant,  // known while recording, and never written: this includes wrapped numbers
  List,      // an argument or result that is made of other values
};

struct Value {
  ValueKind kind = ValueKind::Constant;
  ops::Lineage lineage = ops::Lineage::Unknown;  // Tensor: while recording
  bool is_weight = false;  // Tensor: an `nn.Parameter`, or what freezing has made of some
  TensorType type;         // Tensor
  // Tensor: values with one number shared memory while recording. Graph inputs with different
  // numbers may share memory on replay.
  std::int32_t storage = -1;
  // Tensor: the storage offset while recording. On replay only the distance between a view and
  // the tensor it was taken from is the same.
  std::int64_t offset = 0;
  c10::IValue constant;        // Constant: its value. List: an empty list of the right type
  std::vector<ValueId> items;  // List
  // Scalar: where the replay keeps it, so that any later graph can read it. Without one, it is only
  // checked.
  NumberId number = kNoNumber;
};

enum class NodeKind : std::uint8_t {
  Call,     // outputs = op(inputs), with one input per schema argument and one output per return
  Check,    // leave the trace unless the Scalar inputs[0] is the Constant inputs[1]
  Compute,  // outputs[0] = compute(inputs), or leave the trace
};

struct Node {
  NodeKind kind = NodeKind::Call;
  std::optional<ops::Operator> op;
  std::vector<ValueId> inputs;
  // An in-place operator's result is a new value, in the storage of the argument that it wrote.
  // Older values in that storage stay usable, and see the write.
  std::vector<ValueId> outputs;
  std::vector<ValueId> writes;  // the tensors among the inputs whose data or metadata change
  Effect effect = Effect::Pure;
  bool grad_enabled = false;  // the grad mode that the operator runs under
  SiteId site = 0;            // the source line that ran it
  Compute compute = Compute::Size;
  // Its operands' sizes or numbers may change. A result that has a storage of its own is then
  // checked to be no view of an operand; one that shares an operand's may still be a copy.
  bool varies = false;
  // It runs beneath autograd, so no result requires grad, and no version is raised.
  bool bare = false;
  // It takes numbers out of its operands' data, or gives results whose sizes depend on that.
  bool reads_data = false;
  // Its type function gave just the results that the recorded call had.
  bool derivable = false;
  // The program wrote this result over the first operand, so autograd may not save that.
  bool was_in_place = false;
  // If not zero, it is a slice that checks have shown to have this length, wherever it starts.
  std::int32_t window = 0;

  // What ran inside a composite operator that autograd saw, or inside a backward pass. These nodes
  // give the same outputs, and the values in between that a backward pass reads.
  std::vector<Node> parts;
  bool hides_parts = false;  // it has some, but they could not be recorded
  // Backward: the tensors through which no later pass can go, as what they had saved is freed.
  std::vector<ValueId> spends;

  [[nodiscard]] bool is(ops::Trait trait) const { return op && op->is(trait); }

  // Calls `visit` on each value that the node reads, with lists opened.
  template <class Graph, class Visit>
  void for_each_read(const Graph& graph, Visit visit) const {
    for (const ValueId id : inputs) graph.for_each_leaf(id, visit);
  }
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;   // distinct tensors
  std::vector<ValueId> outputs;  // distinct tensors, each the result of a node
  // Whether autocast for another device than the CPU changes what operators do. Guards keep it as
  // recorded.
  bool intercepted = false;

  ValueId add(Value value);
  ValueId add_constant(c10::IValue constant);
  const Value& operator[](ValueId id) const { return values[id]; }

  // Calls `visit` on `id`, or on each of its items if it is a list.
  template <class Visit>
  void for_each_leaf(ValueId id, Visit&& visit) const {
    if (values[id].kind != ValueKind::List) return static_cast<void>(visit(id));
    for (const ValueId item : values[id].items) visit(item);
  }
};

template <class Visit>
void for_each_result(const Graph& graph, const Node& node, Visit visit) {
  for (const ValueId id : node.outputs) graph.for_each_leaf(id, visit);
}

// The operand of a Call that has this name in its schema, which it must have.
ValueId argument(const Node& node, std::string_view name);

// Whether a result lies in the memory of an operand.
bool gives_view(const Graph& graph, const Node& node);

// Whether autograd notes the node, for a backward pass.
bool is_differentiated(const Graph& graph, const Node& node);
// Whether it does so for a node that has no result, as `_foreach_add_` has none. What that writes
// gains a history, and no value of the node shows it.
bool gives_unseen_history(const Graph& graph, const Node& node);

// Whether two scalars have the same type and the same bits.
bool same_scalar(const c10::IValue& a, const c10::IValue& b);

// Of its operator, or of what it does instead.
std::string name_of(const Node& node);

// One line per node, with its results and their types.
std::string to_string(const Graph& graph);

// The first broken invariant, if there is one.
std::optional<std::string> verify(const Graph& graph);
// Throws it instead.
void insist_on_soundness(const Graph& graph);

}  // namespace slipstream::ir
