// The guard programs of one callable, with their common prefixes shared. A recording is a function
// of what it has read so far, so two programs agree up to the first read that differed.
#pragma once

#include <span>
#include <vector>

#include "guards/step.h"

namespace slipstream::guards {

class Tree {
 public:
  using Leaf = int;
  static constexpr Leaf kNoLeaf = -1;

  // The program's constants must outlive the tree. A preferred leaf is tried before the others.
  void insert(const Program& program, Leaf leaf, bool preferred);
  void prefer(Leaf leaf);
  void remove(Leaf leaf);

  // The first leaf, apart from those in `skipped`, whose guards pass. Fills `slots`.
  Leaf find(const Call& call, PyObject** slots, std::span<const Leaf> skipped) const;

  // How many slots `find` needs.
  [[nodiscard]] Slot slots() const { return slots_; }

 private:
  struct Node {
    std::vector<Step> steps;
    std::vector<Node> children;
    Leaf leaf = kNoLeaf;  // a leaf has no children
  };

  static Leaf find_below(const Node& parent, const Call& call, PyObject** slots,
                         std::span<const Leaf> skipped);
  static bool prefer_below(Node& parent, Leaf leaf);
  static void remove_below(Node& parent, Leaf leaf);

  Node root_;
  Slot slots_ = 0;
};

}  // namespace slipstream::guards
