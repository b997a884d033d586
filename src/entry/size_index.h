// Finds a trace by the sizes of a call, among many whose guards all pass.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "guards/tree.h"

namespace slipstream::entry {

// What it finds is only a hint.
class SizeIndex {
 public:
  using Leaf = guards::Tree::Leaf;

  // The trace that last served sizes with this hash, or kNoLeaf if none would.
  [[nodiscard]] std::optional<Leaf> find(std::uint64_t sizes) const;
  void note(std::uint64_t sizes, Leaf leaf);
  void forget_misses();

 private:
  std::unordered_map<std::uint64_t, Leaf> leaves_;
};

}  // namespace slipstream::entry
