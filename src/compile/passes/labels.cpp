#include "compile/passes/labels.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

namespace slipstream::compile {

runtime::Label label_of(const ir::Graph& graph, std::span<const Kernel> kernels, std::size_t step) {
  c10::SmallVector<std::size_t, 32> nodes;
  for (const Kernel& kernel : kernels) nodes.append(kernel.nodes.begin(), kernel.nodes.end());
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());

  runtime::Label label{step};
  c10::SmallVector<ir::ValueId, 64> seen;
  for (const std::size_t index : nodes) {
    const ir::Node& node = graph.nodes[index];
    label.operators.push_back(*node.op);
    label.sites.push_back(node.site);
    node.for_each_read(graph, [&](ir::ValueId id) {
      if (!is_tensor(graph[id]) || std::ranges::find(seen, id) != seen.end()) return;
      seen.push_back(id);
      const ir::TensorType& type = graph[id].type;
      label.inputs.push_back({type.dtype, type.sizes, type.strides});
    });
    seen.append(node.outputs.begin(), node.outputs.end());
  }
  return label;
}

}  // namespace slipstream::compile
