#include "replay/digest.h"

#include "ir/compute.h"
#include "ir/graph.h"
#include "ir/hash.h"

namespace slipstream::replay {
namespace {

class Digest {
 public:
  explicit Digest(const ir::Graph& graph) : graph_(graph) {}

  std::uint64_t up_to(std::size_t end) {
    for (; next_ < end; ++next_) {
      const ir::Node& node = graph_.nodes[next_];
      add(node.op ? reinterpret_cast<std::uintptr_t>(&node.op->schema())
                  : static_cast<std::uintptr_t>(node.compute));
      for (const auto* ids : {&node.inputs, &node.outputs}) {
        for (const ir::ValueId id : *ids)
          graph_.for_each_leaf(id, [&](auto leaf) { add_value(leaf); });
      }
    }
    return hash_;
  }

  void add(std::uint64_t word) { hash_ = ir::mix(hash_, word); }

 private:
  // Other constants follow from the guards and the checks.
  void add_value(ir::ValueId id) {
    const ir::Value& value = graph_[id];
    add(id);
    add(value.number);
    if (const std::optional<ir::Number> number = ir::to_number(value.constant)) add(number->bits);
    add(static_cast<std::uint64_t>(value.type.dtype));
    add(value.type.sizes.size());
    for (std::size_t dim = 0; !value.type.dynamic && dim < value.type.sizes.size(); ++dim) {
      add(value.type.sizes[dim]);
      add(value.type.strides[dim]);
    }
  }

  const ir::Graph& graph_;
  std::size_t next_ = 0;
  std::uint64_t hash_ = 1;
};

}  // namespace

void write_digests(const ir::Graph& graph, trace::Recording& recording) {
  if (recording.barriers.empty()) return;
  Digest digest(graph);
  for (trace::Barrier& barrier : recording.barriers) {
    for (const trace::FrameRecipe& frame : barrier.frames) {
      digest.add(reinterpret_cast<std::uintptr_t>(frame.code));
      digest.add(frame.unit);
    }
    for (const std::size_t count : {barrier.commit.size(), barrier.kept.size()}) digest.add(count);
    digest.add(barrier.numbers);
    barrier.digest = digest.up_to(barrier.end_node);
  }
  recording.digest = digest.up_to(graph.nodes.size());
}

}  // namespace slipstream::replay
