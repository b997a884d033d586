// The invariants of a graph that passes and executors rely on.
#include <algorithm>
#include <stdexcept>

#include "ir/graph.h"

namespace slipstream::ir {
namespace {

using Problem = std::optional<std::string>;

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : graph_(graph), defined_(graph.values.size()) {}

  Problem run() {
    for (const ValueId id : graph_.inputs) {
      if (!is(id, ValueKind::Tensor)) return c10::str("input %", id, " is not a tensor");
      if (Problem problem = define(id)) return problem;
    }
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      if (const Problem problem = node(graph_.nodes[index])) {
        return c10::str("node ", index, ": ", *problem);
      }
    }
    for (const ValueId id : graph_.outputs) {
      if (!is(id, ValueKind::Tensor)) return c10::str("output %", id, " is not a tensor");
      if (Problem problem = use(id)) return problem;
    }
    return std::nullopt;
  }

 private:
  using Action = Problem (Verifier::*)(ValueId);

  [[nodiscard]] bool exists(ValueId id) const {
    return id >= 0 && static_cast<std::size_t>(id) < graph_.values.size();
  }
  [[nodiscard]] bool is(ValueId id, ValueKind kind) const {
    return exists(id) && graph_[id].kind == kind;
  }

  Problem each(const std::vector<ValueId>& ids, Action action) {
    for (const ValueId id : ids) {
      if (!exists(id)) return c10::str('%', id, " does not exist");
      if (Problem problem = (this->*action)(id)) return problem;
    }
    return std::nullopt;
  }

  Problem use(ValueId id) {
    if (is(id, ValueKind::List)) return each(graph_[id].items, &Verifier::use);
    if (is(id, ValueKind::Constant) || defined_[id] || graph_[id].number != kNoNumber) {
      return std::nullopt;
    }
    return c10::str('%', id, " is used before it is defined");
  }

  Problem define(ValueId id) {
    const Value& value = graph_[id];
    if (value.kind == ValueKind::List) return each(value.items, &Verifier::define);
    if (value.kind == ValueKind::Constant) return std::nullopt;  // an undefined tensor, or None
    if (defined_[id]) return c10::str('%', id, " is defined twice");
    if (value.type.sizes.size() != value.type.strides.size()) {
      return c10::str('%', id, " has not one stride per size");
    }
    defined_[id] = true;
    return std::nullopt;
  }

  Problem node(const Node& node) {
    if (Problem problem = each(node.inputs, &Verifier::use)) return problem;
    Problem problem = node.kind == NodeKind::Check  ? check(node)
                      : node.kind == NodeKind::Call ? call(node)
                                                    : compute(node);
    if (problem) return problem;
    return each(node.outputs, &Verifier::define);
  }

  [[nodiscard]] Problem check(const Node& node) const {
    if (node.inputs.size() == 2 && is(node.inputs[0], ValueKind::Scalar) &&
        is(node.inputs[1], ValueKind::Constant) && node.outputs.empty()) {
      return std::nullopt;
    }
    return "a check takes a scalar and a constant, and has no result";
  }

  [[nodiscard]] Problem compute(const Node& node) const {
    const bool wraps = node.compute == Compute::Wrap;
    if (node.inputs.size() == (wraps ? 1 : 2) && node.outputs.size() == 1 &&
        is(node.outputs[0], wraps ? ValueKind::Tensor : ValueKind::Scalar)) {
      return std::nullopt;
    }
    return "a computation takes two operands and gives a number, or wraps one in a tensor";
  }

  [[nodiscard]] Problem call(const Node& node) const {
    if (!node.op) return "a call has no operator";
    const c10::FunctionSchema& schema = node.op->schema();
    if (node.inputs.size() != schema.arguments().size() ||
        node.outputs.size() != schema.returns().size()) {
      return c10::str("the operands do not fit ", schema);
    }
    if (node.effect == Effect::Pure && !node.writes.empty()) return "a pure call writes";
    for (const ValueId written : node.writes) {
      bool is_argument = false;
      node.for_each_read(graph_, [&](ValueId id) { is_argument |= id == written; });
      if (!is_argument || !is(written, ValueKind::Tensor)) {
        return c10::str('%', written, " is written, but is no tensor argument");
      }
    }
    return std::nullopt;
  }

  const Graph& graph_;
  std::vector<bool> defined_;
};

}  // namespace

std::optional<std::string> verify(const Graph& graph) { return Verifier(graph).run(); }

void insist_on_soundness(const Graph& graph) {
  if (const Problem problem = verify(graph)) throw std::logic_error(*problem);
}

}  // namespace slipstream::ir
