#include "guards/tree.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace slipstream::guards {

void Tree::insert(const Program& program, Leaf leaf, bool preferred) {
  slots_ = std::max(slots_, program.slots);
  Node* parent = &root_;
  std::span<const Step> rest = program.steps;
  while (!rest.empty()) {
    const auto child = std::ranges::find_if(parent->children, [&](const Node& node) {
      return !node.steps.empty() && node.steps.front() == rest.front();
    });
    if (child == parent->children.end()) break;
    const auto split = std::ranges::mismatch(child->steps, rest).in1;
    rest = rest.subspan(split - child->steps.begin());
    if (split != child->steps.end() || child->leaf != kNoLeaf) {
      Node tail{{split, child->steps.end()},
                std::exchange(child->children, {}),
                std::exchange(child->leaf, kNoLeaf)};
      child->steps.erase(split, child->steps.end());
      child->children.push_back(std::move(tail));
    }
    parent = &*child;
  }
  parent->children.push_back({.steps = {rest.begin(), rest.end()}, .leaf = leaf});
  if (preferred) prefer(leaf);
}

void Tree::prefer(Leaf leaf) { prefer_below(root_, leaf); }

void Tree::remove(Leaf leaf) { remove_below(root_, leaf); }

Tree::Leaf Tree::find(const Call& call, PyObject** slots, std::span<const Leaf> skipped) const {
  return find_below(root_, call, slots, skipped);
}

Tree::Leaf Tree::find_below(const Node& parent, const Call& call, PyObject** slots,
                            std::span<const Leaf> skipped) {
  for (const Node& child : parent.children) {
    if (std::ranges::find(skipped, child.leaf) != skipped.end()) continue;
    if (!run(child.steps, call, slots)) continue;
    const Leaf leaf = child.leaf != kNoLeaf ? child.leaf : find_below(child, call, slots, skipped);
    if (leaf != kNoLeaf) return leaf;
  }
  return kNoLeaf;
}

bool Tree::prefer_below(Node& parent, Leaf leaf) {
  const auto child = std::ranges::find_if(
      parent.children, [&](Node& node) { return node.leaf == leaf || prefer_below(node, leaf); });
  if (child == parent.children.end()) return false;
  std::rotate(parent.children.begin(), child, std::next(child));
  return true;
}

void Tree::remove_below(Node& parent, Leaf leaf) {
  for (Node& child : parent.children) remove_below(child, leaf);
  std::erase_if(parent.children, [&](const Node& child) {
    return child.leaf == leaf || (child.leaf == kNoLeaf && child.children.empty());
  });
}

}  // namespace slipstream::guards
