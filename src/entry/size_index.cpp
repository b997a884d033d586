#include "entry/size_index.h"

namespace slipstream::entry {
namespace {

constexpr std::size_t kMostSizes = 4096;

}  // namespace

std::optional<SizeIndex::Leaf> SizeIndex::find(std::uint64_t sizes) const {
  const auto found = leaves_.find(sizes);
  return found != leaves_.end() ? std::optional(found->second) : std::nullopt;
}

void SizeIndex::note(std::uint64_t sizes, Leaf leaf) {
  if (leaves_.size() >= kMostSizes) leaves_.clear();
  leaves_[sizes] = leaf;
}

void SizeIndex::forget_misses() {
  std::erase_if(leaves_, [](const auto& entry) { return entry.second == guards::Tree::kNoLeaf; });
}

}  // namespace slipstream::entry
