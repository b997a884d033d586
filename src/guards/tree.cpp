#include "guards/tree.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace slipstream::guards {

Settings settings;

void Tree::insert(const Program& program, std::span<const Slot> wanted, Leaf leaf, bool preferred) {
  // Sections point into the steps and the slots, which are about to move.
  arranged_for_.shortcut = false;
  paths_.clear();
  arrange(root_);
  slots_.resize(std::max<std::size_t>(slots_.size(), program.slots));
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
                std::exchange(child->leaf, kNoLeaf),
                std::exchange(child->wanted, {})};
      child->steps.erase(split, child->steps.end());
      child->children.push_back(std::move(tail));
    }
    parent = &*child;
  }
  parent->children.push_back({.steps = {rest.begin(), rest.end()},
                              .leaf = leaf,
                              .wanted = {wanted.begin(), wanted.end()}});
  if (preferred) prefer(leaf);
}

void Tree::prefer(Leaf leaf) {
  paths_.clear();
  prefer_below(root_, leaf);
}

void Tree::remove(Leaf leaf) {
  paths_.clear();
  remove_below(root_, leaf);
}

[[gnu::always_inline]] inline void Tree::follow_settings() {
  const Settings present{settings.shortcut && cpython::watchers_are_alive(), settings.max_tags};
  if (present != arranged_for_) [[unlikely]] {
    arranged_for_ = present;
    arrange(root_);
  }
}

[[gnu::always_inline]] inline bool Tree::passes(Node& node, const Call& call) {
  const auto holds = [&](Section& section) { return section.passes(call, slots_.data()); };
  return node.sections.empty() ? run(node.steps, call, slots_.data())
                               : std::ranges::all_of(node.sections, holds);
}

Tree::Leaf Tree::find(const Call& call, std::span<const Leaf> skipped) {
  follow_settings();
  return find_below(root_, call, skipped);
}

bool Tree::passes(const Call& call, Leaf leaf, Leaf passed) {
  follow_settings();
  if (std::vector<Node*> path; paths_.empty()) note_paths(root_, path);
  if (leaf >= std::ssize(paths_) || paths_[leaf].empty()) return false;
  const std::vector<Node*>& path = paths_[leaf];
  // A search meets each leaf once, and so would gain nothing from a proof.
  if (passed == kNoLeaf)
    return std::ranges::all_of(path,
                               [&](Node* node) { return run(node->steps, call, slots_.data()); });
  const auto first = std::ranges::mismatch(path, paths_[passed]).in1;
  return std::all_of(first, path.end(), [&](Node* node) { return passes(*node, call); });
}

void Tree::note_paths(Node& parent, std::vector<Node*>& path) {
  if (parent.leaf >= std::ssize(paths_)) paths_.resize(parent.leaf + 1);
  if (parent.leaf != kNoLeaf) paths_[parent.leaf] = path;
  for (Node& child : parent.children) {
    path.push_back(&child);
    note_paths(child, path);
    path.pop_back();
  }
}

Tree::Leaf Tree::find_below(Node& parent, const Call& call, std::span<const Leaf> skipped) {
  for (Node& child : parent.children) {
    if (!skipped.empty() && std::ranges::find(skipped, child.leaf) != skipped.end()) continue;
    if (!passes(child, call)) continue;
    const Leaf leaf = child.leaf != kNoLeaf ? child.leaf : find_below(child, call, skipped);
    if (leaf != kNoLeaf) return leaf;
  }
  return kNoLeaf;
}

std::vector<bool> Tree::arrange(Node& node) {
  std::vector<bool> read(arranged_for_.shortcut ? slots_.size() : 0);
  for (Node& child : node.children) {
    const std::vector<bool> below = arrange(child);
    for (std::size_t slot = 0; slot < below.size(); ++slot) read[slot] = read[slot] || below[slot];
  }
  node.sections.clear();
  if (!arranged_for_.shortcut) return read;
  for (const Slot slot : node.wanted) {
    if (slot != kNoSlot) read[slot] = true;
  }
  std::vector<std::span<const Step>> cuts;
  for (std::span<const Step> rest = node.steps; !rest.empty();) {
    cuts.push_back(rest.first(Section::measure(rest, arranged_for_.max_tags)));
    rest = rest.subspan(cuts.back().size());
  }
  for (; !cuts.empty(); cuts.pop_back()) {
    std::vector<Slot> wanted;
    for (const Step& step : cuts.back()) {
      // A set has one slot for each entry, not two. Wanting the slots after those does no harm.
      const Slot count = step.test == Test::Entries ? 2 * step.count : step.into != kNoSlot ? 1 : 0;
      for (Slot slot = step.into; slot < step.into + count; ++slot) {
        if (std::cmp_less(slot, read.size()) && read[slot]) wanted.push_back(slot);
      }
    }
    for (const Step& step : cuts.back()) for_each_read(step, [&](Slot slot) { read[slot] = true; });
    node.sections.emplace_back(cuts.back(), std::move(wanted));
  }
  std::ranges::reverse(node.sections);
  return read;
}

Coverage Tree::coverage() const {
  Coverage coverage;
  add_coverage(root_, coverage);
  return coverage;
}

void Tree::add_coverage(const Node& node, Coverage& coverage) {
  for (const Section& section : node.sections) section.add_to(coverage);
  for (const Node& child : node.children) add_coverage(child, coverage);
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
