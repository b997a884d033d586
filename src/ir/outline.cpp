#include "ir/outline.h"

#include <algorithm>
#include <unordered_map>

#include "ir/graph.h"

namespace slipstream::ir {

std::optional<Hazard> first_hazard(const Graph& graph, std::size_t first_node,
                                   std::size_t end_node) {
  std::unordered_map<std::int32_t, bool> is_own;  // for each storage

  for (std::size_t index = first_node; index < end_node; ++index) {
    const Node& node = graph.nodes[index];
    if (!node.op) continue;
    const auto found = [&](Hazard::Kind kind) { return Hazard{kind, node.op->schema().name()}; };
    bool on_cpu = true;
    const auto meet = [&](ValueId id, bool is_result) {
      if (graph[id].kind != ValueKind::Tensor) return;
      is_own.try_emplace(graph[id].storage, is_result);
      on_cpu &= graph[id].type.device.is_cpu();
    };
    node.for_each_read(graph, [&](ValueId id) { meet(id, false); });
    for (const ValueId output : node.outputs) {
      graph.for_each_leaf(output, [&](ValueId id) { meet(id, true); });
    }
    if (node.effect >= Effect::Backward) return found(Hazard::Kind::Custom);
    if (node.effect == Effect::Draws) return found(Hazard::Kind::Draws);
    for (const ValueId id : node.writes) {
      if (!is_own[graph[id].storage]) return found(Hazard::Kind::WritesOlder);
    }
    const auto is_number = [&](ValueId id) { return graph[id].kind == ValueKind::Scalar; };
    if (node.op && std::ranges::any_of(node.outputs, is_number)) return found(Hazard::Kind::Checks);
    if (!on_cpu) return found(Hazard::Kind::OtherDevice);
  }
  return std::nullopt;
}

}  // namespace slipstream::ir
