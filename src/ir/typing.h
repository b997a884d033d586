// Applies the operators' type functions to the nodes of a graph.
#pragma once

#include <vector>

#include "ir/graph.h"
#include "ops/inference.h"

namespace slipstream::ir {

// It keeps its memory from one node to the next.
class Typing {
 public:
  // For a Call, from the types and constants that its operands have in the graph. The sizes of a
  // dynamic type count as they are, and a number in a register leaves the verdict unknown, unless
  // its kind is given.
  ops::Verdict derive(const Graph& graph, const Node& node, const ops::Modes& modes);
  // With lists opened. They last until the next call.
  [[nodiscard]] const ops::Results& results() const { return results_; }

  // The value is a number of this kind, or the tensor that stands for one.
  void take_for_number(ValueId id, c10::ScalarType kind);

  // Whether that derives just the results that the node has in the graph.
  bool confirms(const Graph& graph, const Node& node, const ops::Modes& modes);

 private:
  [[nodiscard]] ops::Operand operand_for(const Graph& graph, ValueId id) const;

  std::vector<c10::ScalarType> kinds_;  // for each value, up to the last that has one
  std::vector<ops::Operand> operands_;
  std::vector<ops::Operand> items_;
  ops::Results results_;
};

// The operand whose memory a result shares.
ValueId base_of(const Graph& graph, const Node& node, const ops::Result& result);

}  // namespace slipstream::ir
