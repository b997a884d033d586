#include "ir/history.h"

#include <algorithm>

namespace slipstream::ir {

History::History(const Graph& graph, std::span<const Node> nodes) {
  for (const Node& node : nodes) {
    if (!node.op) continue;
    const bool aliases = !node.is(ops::CutsHistory) && node.effect != Effect::Backward;
    const auto descend = [&](ValueId child) {
      node.for_each_read(graph, [&](ValueId operand) {
        if (!graph[operand].type.requires_grad) return;
        parents_.emplace(family(child), family(operand));
        children_.emplace(family(operand), family(child));
      });
    };
    for_each_result(graph, node, [&](ValueId result) {
      if (graph[result].kind != ValueKind::Tensor) return;
      node.for_each_read(graph, [&](ValueId operand) {
        if (aliases && graph[operand].storage == graph[result].storage) {
          family_.try_emplace(result, family(operand));
        }
      });
      if (node.grad_enabled && graph[result].type.requires_grad) descend(result);
    });
    if (gives_unseen_history(graph, node)) std::ranges::for_each(node.writes, descend);
  }
}

ValueId History::family(ValueId tensor) const {
  const auto found = family_.find(tensor);
  return found == family_.end() ? tensor : found->second;
}

Families History::ancestors(std::span<const ValueId> tensors) const {
  return reach(tensors, parents_);
}

Families History::descendants(std::span<const ValueId> tensors) const {
  return reach(tensors, children_);
}

Families History::reach(std::span<const ValueId> tensors, const Edges& edges) const {
  Families found;
  std::vector<ValueId> pending(tensors.begin(), tensors.end());
  while (!pending.empty()) {
    const ValueId next = family(pending.back());
    pending.pop_back();
    if (!found.insert(next).second) continue;
    for (auto [edge, end] = edges.equal_range(next); edge != end; ++edge) {
      pending.push_back(edge->second);
    }
  }
  return found;
}

}  // namespace slipstream::ir
