// The traces that begin at one place: at the start of a call, or after a junction.
#pragma once

#include <Python.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "guards/tree.h"
#include "record/record.h"
#include "replay/trace.h"

namespace slipstream::entry {

using Leaf = guards::Tree::Leaf;
inline constexpr Leaf kNoLeaf = guards::Tree::kNoLeaf;

// A trace, or a refusal that will recur.
struct Entry {
  std::unique_ptr<replay::Trace> trace;
  std::string cause;   // why the older traces would not do
  trace::Place place;  // where the call left one of them, if that is why
  std::uint64_t replays = 0;
  std::uint64_t exits = 0;
  int running = 0;          // calls that are in it, and need it to stay
  bool is_retired = false;  // it is kept only to be reported
  bool pins_sizes = false;  // it serves only some of the sizes that its guards admit
  // If there is no trace.
  std::optional<record::Failure> failure;
  std::size_t line = 0;  // in the journal

  [[nodiscard]] const guards::Program& guards() const {
    return trace ? trace->recording().guards() : failure->guards;
  }
  [[nodiscard]] PyObject* constants() const {
    return (trace ? trace->recording().constants : failure->constants).get();
  }
};

using Entries = std::vector<std::unique_ptr<Entry>>;

class Anchor {
 public:
  struct Hint {
    Leaf leaf = kNoLeaf;  // the trace that last served those sizes
    Leaf tried = 0;       // if there is none, how many entries have not
  };

  Anchor() = default;
  Anchor(PyCodeObject* own_code, int own_unit)
      : code(cpython::Ref::borrow(cpython::as_object(own_code))), unit(own_unit) {}

  // Indexed by leaf. They own the constants that the tree borrows.
  [[nodiscard]] const Entries& entries() const { return entries_; }
  Entry& operator[](Leaf leaf) { return *entries_[leaf]; }
  // What it takes to find that none of them fits.
  [[nodiscard]] trace::Time cost_of_miss() const { return cost_of_miss_; }

  Entry& add(Entry entry);
  void retire(Entry& entry);
  // Gives the retired ones a place after the others, when none can be recorded in their stead.
  void reinstate();
  // Takes out those that no call is in, and so changes the leaves of the rest. Destroying them may
  // run Python code.
  [[nodiscard]] Entries remove_if(const std::function<bool(const Entry&)>& is_unwanted);

  const cpython::Ref code;  // null at the start of a call
  const int unit = 0;
  guards::Tree tree;
  std::unordered_map<std::uint64_t, Hint> by_sizes;  // by the hash of a call's sizes
  std::shared_ptr<const record::Failure> doubted;    // the last one for Reason::Finaliser
  int recordings = 0;                                // fruitless ones too

 private:
  void insert(Leaf leaf, bool preferred = true);

  Entries entries_;
  trace::Time cost_of_miss_ = 0;
};

}  // namespace slipstream::entry
