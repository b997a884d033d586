// Hands operators over to the recorder, and tells it which of them cannot be undone.
#include <algorithm>

#include "record/tape/state.h"

namespace slipstream::record {

bool Tape::State::is_irreversible(const ir::Node& node) const {
  return node.effect > ir::Effect::Writes || std::ranges::any_of(node.writes, [&](ValueId id) {
           const std::optional<std::size_t> made_by = storages[graph[id].storage].made_by;
           return !made_by || *made_by < barrier_end;
         });
}

void Tape::State::account_for(std::size_t index, Work& work) const {
  const ir::Node& node = graph.nodes[index];
  work.custom |= node.effect == ir::Effect::Custom;
  work.reads_data |= node.kind == ir::NodeKind::Check;
  if (!work.first_irreversible && is_irreversible(node)) work.first_irreversible = index;
  node.for_each_read(graph, [&](ValueId id) {
    work.has_unknown_operand |=
        graph[id].kind == ValueKind::Tensor && held_of_tensor[tensor_of_value[id]] == kUnclaimed;
  });
  for (const ValueId id : node.writes) {
    const ir::Value& after = graph[tensors[tensor_of_value[id]].latest];
    work.reshapes_outside |= !storages[graph[id].storage].made_by &&
                             (after.type != graph[id].type || (dynamic && node.is(ops::Reshapes)));
  }
}

Work Tape::State::take(std::size_t count, ir::SiteId site) {
  Work work{.operators = count, .uses_current_device = std::exchange(uses_current_device, false)};
  const std::size_t first = taken_end;
  taken += count;
  if (count != 0) taken_end = ends[taken - 1];
  warned = false;
  warnings_known = 0;
  for (std::size_t index = first; index < taken_end; ++index) {
    graph.nodes[index].site = site;
    account_for(index, work);
  }
  return work;
}

const ir::Value* Tape::State::sole_result() const {
  return taken != 0 && results[taken - 1].size() == 1 ? &graph[results[taken - 1][0]] : nullptr;
}

}  // namespace slipstream::record
