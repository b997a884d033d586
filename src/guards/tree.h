// The guard programs of one callable, with their common prefixes shared. A recording is a function
// of what it has read so far, so two programs agree up to the first read that differed.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "guards/section.h"
#include "guards/step.h"

namespace slipstream::guards {

// For the whole process. The GIL guards it.
struct Settings {
  bool shortcut = true;
  std::size_t max_tags = 256;  // in one section

  bool operator==(const Settings&) const = default;
};
extern Settings settings;

class Tree {
 public:
  using Leaf = int;
  static constexpr Leaf kNoLeaf = -1;

  // The program's constants must outlive the tree. `wanted` are the slots that the caller reads
  // after a match. A preferred leaf is tried before the others.
  void insert(const Program& program, std::span<const Slot> wanted, Leaf leaf, bool preferred);
  void prefer(Leaf leaf);
  void remove(Leaf leaf);

  // The first leaf, apart from those in `skipped`, whose guards pass.
  Leaf find(const Call& call, std::span<const Leaf> skipped);

  // Whether one leaf's guards pass. If `passed` is the last match, and no Python code has run
  // since, the guards that the two share are not run again.
  bool passes(const Call& call, Leaf leaf, Leaf passed = kNoLeaf);

  // The objects that the last match found. They are valid until any Python code runs.
  // Slots that no step fills must be filled here before `find`.
  [[nodiscard]] PyObject** slots() { return slots_.data(); }

  [[nodiscard]] Coverage coverage() const;

 private:
  struct Node {
    std::vector<Step> steps;
    std::vector<Node> children;
    Leaf leaf = kNoLeaf;  // a leaf has no children
    std::vector<Slot> wanted;
    std::vector<Section> sections;  // of `steps`; none without the shortcut
  };

  void follow_settings();
  bool passes(Node& node, const Call& call);
  void note_paths(Node& parent, std::vector<Node*>& path);
  Leaf find_below(Node& parent, const Call& call, std::span<const Leaf> skipped);
  // Cuts each node into sections, and gives the slots that it and those below it read.
  std::vector<bool> arrange(Node& node);
  static bool prefer_below(Node& parent, Leaf leaf);
  static void remove_below(Node& parent, Leaf leaf);
  static void add_coverage(const Node& node, Coverage& coverage);

  Node root_;
  std::vector<PyObject*> slots_;
  std::vector<std::vector<Node*>> paths_;  // to each leaf; empty once nodes have moved
  Settings arranged_for_{.shortcut = false};
};

}  // namespace slipstream::guards
