// What the derivative of an operator uses to write its part of a backward pass.
#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "compile/graph_writer.h"
#include "runtime/derivative.h"

namespace slipstream::compile {

// Rules name the operator's arguments as its schema does, and compute with values of the pass.
class PassWriter : public GraphWriter {
 public:
  // `unfinished` is the derivative again if it is yet to learn what is saved, and otherwise null.
  PassWriter(ir::Graph& graph, std::int32_t& next_storage, const runtime::Derivative& derivative,
             const ops::Modes& modes, runtime::Derivative* unfinished,
             const std::vector<bool>& wanted);

  // Gives the node of the forward graph whose rule has failed, if one has.
  std::optional<std::size_t> write(const ir::TensorType& gradient, runtime::Derivative::Pass& pass);

  // The pass will not be fused, and its operators may get histories. Those of a layer must then be
  // eager's own, whose results have a history even if their values depend on nothing that has one.
  bool may_create_graph = false;

  // ---- The operator.

  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] const c10::IValue& constant(std::string_view name) const;
  [[nodiscard]] const ir::TensorType& type(std::string_view name) const;
  [[nodiscard]] Ints sizes_of(std::string_view name) const;
  [[nodiscard]] std::int64_t rank(std::string_view name) const {
    return std::ssize(type(name).sizes);
  }
  [[nodiscard]] bool wants(std::string_view name) const { return wants(operand(name)); }
  [[nodiscard]] bool wants(ir::ValueId operand) const { return passed_[operand]; }
  [[nodiscard]] const ir::Node& node() const { return forward_.nodes[index_]; }
  [[nodiscard]] const ir::Graph& forward() const { return forward_; }
  // Whether only these operators can reach its memory.
  [[nodiscard]] bool is_private(std::string_view name) const { return is_private(operand(name)); }
  [[nodiscard]] bool is_private(ir::ValueId id) const;

  // ---- Values of the pass. To ask for an argument or a result is to save it.

  [[nodiscard]] ir::ValueId gradient() const { return gradient_; }
  ir::ValueId save(ir::ValueId id);
  ir::ValueId operator[](std::string_view name) { return save(operand(name)); }
  ir::ValueId saved_result(std::size_t index = 0) { return save(node().outputs[index]); }

  // It is summed along the dimensions in which the operand was broadcast, and given its type.
  void give(std::string_view name, ir::ValueId gradient) { give(operand(name), gradient); }
  void give(ir::ValueId operand, ir::ValueId gradient);

  // For the slice of `self` that starts there. Slices that cover it are joined, with no zeros.
  void give_part(std::int64_t dim, std::int64_t start, ir::ValueId gradient);

  // The second may be a number.
  ir::ValueId times(ir::ValueId a, ir::ValueId b) { return arithmetic("mul", a, b); }
  ir::ValueId over(ir::ValueId a, ir::ValueId b) { return arithmetic("div", a, b); }
  ir::ValueId reshaped(ir::ValueId x, const Ints& sizes);
  ir::ValueId list_of(std::vector<ir::ValueId> items, const c10::TypePtr& type);

 private:
  struct Part {
    std::int64_t dim;
    std::int64_t start;
    ir::ValueId gradient;
  };

  ir::ValueId whole_gradient_of(ir::ValueId id);
  [[nodiscard]] ir::ValueId operand(std::string_view name) const {
    return ir::argument(node(), name);
  }
  [[nodiscard]] const ir::Node* view_that_gives(ir::ValueId id) const;
  ir::ValueId arithmetic(const std::string& name, ir::ValueId a, ir::ValueId b);
  ir::ValueId add_input(ir::TensorType type, std::int64_t offset);

  const runtime::Derivative& derivative_;
  runtime::Derivative* unfinished_;
  const ir::Graph& forward_;
  std::vector<bool> passed_;
  std::vector<std::int32_t> makers_;  // for each value of the forward graph, as are the next two
  std::vector<ir::ValueId> gradients_;
  std::vector<ir::ValueId> copies_;
  std::unordered_map<ir::ValueId, std::vector<Part>> parts_;  // that are yet to be added
  std::vector<std::size_t> taken_;                            // the saved tensors that are inputs
  std::size_t index_ = 0;
  ir::ValueId gradient_ = 0;
};

using DerivativeRule = void (*)(PassWriter& writer);

// Null if the operator has none. A rule may still refuse its arguments.
DerivativeRule derivative_of(const ir::Node& node);

// The writes of a batch norm have no bearing on its result or its gradient.
inline bool is_pure_but_for_statistics(const ir::Node& node) {
  return node.effect == ir::Effect::Pure ||
         (node.effect == ir::Effect::Writes && node.is(ops::Statistics));
}

// Whether a write could change what autograd has saved for an earlier operator.
bool may_overwrite_saved(const ir::Graph& graph);

// Rewrites composite operators, and writes that nothing can see, as operators that have rules.
void prepare_for_derivatives(ir::Graph& graph);

}  // namespace slipstream::compile
