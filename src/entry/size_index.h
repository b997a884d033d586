// Finds a trace by the sizes of a call, among many whose guards all pass.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "guards/tree.h"
#include "replay/trace.h"

namespace slipstream::entry {

// What it finds is only a hint.
class SizeIndex {
 public:
  using Leaf = guards::Tree::Leaf;

  // The trace that last served sizes with this hash, or kNoLeaf if none would.
  [[nodiscard]] std::optional<Leaf> find(std::uint64_t sizes) const;
  void note(std::uint64_t sizes, Leaf leaf);
  void forget_misses();

  // Runs the guards of one leaf alone. Gives their slots, or null if they fail. A refusal has no
  // trace.
  PyObject* const* check(Leaf leaf, const guards::Program& guards, const replay::Trace* trace,
                         const guards::Call& call);

 private:
  std::unordered_map<std::uint64_t, Leaf> leaves_;
  std::vector<std::unique_ptr<guards::Tree>> trees_;  // for each leaf, once it is needed
};

}  // namespace slipstream::entry
