#include "entry/anchor.h"

#include <algorithm>

namespace slipstream::entry {

void Anchor::insert(Leaf leaf, bool preferred) {
  const Entry& entry = *entries_[leaf];
  if (entry.trace) {
    tree.insert(entry.guards(), wanted_slots(entry.trace->recording().epochs[0]), leaf, preferred);
  } else {
    tree.insert(entry.guards(), {}, leaf, false);
  }
  // They share a prefix, and each has a branch of its own.
  constexpr trace::Time kGuardsInBranch = 8;
  cost_of_miss_ = std::max(cost_of_miss_, trace::cost::kGuard * std::ssize(entry.guards().steps)) +
                  (trace::cost::kGuard * kGuardsInBranch);
}

Entry& Anchor::add(Entry entry) {
  entries_.push_back(std::make_unique<Entry>(std::move(entry)));
  insert(static_cast<Leaf>(entries_.size() - 1));
  return *entries_.back();
}

void Anchor::retire(Entry& entry) {
  entry.is_retired = true;
  tree.remove(static_cast<Leaf>(std::ranges::find(entries_, &entry, &std::unique_ptr<Entry>::get) -
                                entries_.begin()));
}

void Anchor::reinstate() {
  for (Leaf leaf = 0; leaf < std::ssize(entries_); ++leaf) {
    if (std::exchange(entries_[leaf]->is_retired, false)) insert(leaf, false);
  }
}

Entries Anchor::remove_if(const std::function<bool(const Entry&)>& is_unwanted) {
  Entries removed;
  for (std::unique_ptr<Entry>& entry : entries_) {
    if (entry->running == 0 && is_unwanted(*entry)) removed.push_back(std::move(entry));
  }
  if (removed.empty()) return removed;
  std::erase(entries_, nullptr);
  tree = {};
  by_sizes.clear();
  cost_of_miss_ = 0;
  for (Leaf leaf = 0; leaf < std::ssize(entries_); ++leaf) {
    if (!entries_[leaf]->is_retired) insert(leaf);
  }
  return removed;
}

}  // namespace slipstream::entry
