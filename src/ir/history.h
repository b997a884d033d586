// The autograd graph that some nodes build, as far as their types show it.
#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/graph.h"

namespace slipstream::ir {

// A tensor, its views, and what each is after a write form a family, since they share their
// history. The family is named by its oldest value.
using Families = std::unordered_set<ValueId>;

class History {
 public:
  History(const Graph& graph, std::span<const Node> nodes);

  [[nodiscard]] ValueId family(ValueId tensor) const;
  // The families that a gradient of these tensors may reach, and their own.
  [[nodiscard]] Families ancestors(std::span<const ValueId> tensors) const;
  // Those whose gradients may reach these tensors, and their own.
  [[nodiscard]] Families descendants(std::span<const ValueId> tensors) const;

 private:
  using Edges = std::unordered_multimap<ValueId, ValueId>;

  [[nodiscard]] Families reach(std::span<const ValueId> tensors, const Edges& edges) const;

  std::unordered_map<ValueId, ValueId> family_;
  Edges parents_;
  Edges children_;
};

}  // namespace slipstream::ir
