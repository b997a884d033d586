// Hands out ranges of an arena, and reuses those that are given back.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace slipstream::compile {

class Offsets {
 public:
  static std::int64_t padded(std::int64_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  // From the smallest gap that fits, or else from the end.
  std::int64_t take(std::int64_t bytes) {
    bytes = padded(bytes);
    const auto gap = by_size_.lower_bound({bytes, 0});
    if (gap == by_size_.end()) {
      peak_ = std::max(peak_, end_ + bytes);
      return std::exchange(end_, end_ + bytes);
    }
    const auto [size, offset] = *gap;
    remove_gap(by_offset_.find(offset));
    if (size > bytes) add_gap(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(std::int64_t offset, std::int64_t bytes) {
    std::int64_t end = offset + padded(bytes);
    if (const auto after = by_offset_.find(end); after != by_offset_.end()) {
      end += after->second;
      remove_gap(after);
    }
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        offset = before->first;
        remove_gap(before);
      }
    }
    if (end == end_) {
      end_ = offset;
    } else {
      add_gap(offset, end - offset);
    }
  }

  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  static constexpr std::int64_t kAlignment = 64;
  using Gaps = std::map<std::int64_t, std::int64_t>;

  void add_gap(std::int64_t offset, std::int64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  void remove_gap(Gaps::iterator gap) {
    by_size_.erase({gap->second, gap->first});
    by_offset_.erase(gap);
  }

  Gaps by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
  std::int64_t end_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace slipstream::compile
