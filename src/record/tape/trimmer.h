// Keeps a recording from raising the peak of memory. In eager, each large tensor takes the place of
// one that has just died. The recorder's own small objects settle in those holes and spoil them, so
// the heap grows instead. This hands the holes' pages back to the system.
#pragma once

#include <c10/core/Storage.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace slipstream::record {

class Trimmer {
 public:
  // Of a tensor that an operator has just made.
  void note(const c10::Storage& storage);
  // Before an operator runs.
  void trim();

 private:
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::size_t bytes;
  };

  std::vector<Block> live_;
  std::size_t made_ = 0;  // bytes, since the last look for dead blocks
  std::size_t dead_ = 0;  // since the last look at what is resident
  std::size_t peak_ = 0;
  std::size_t trims_ = 0;
  std::optional<std::int64_t> floor_;  // what was resident beside the live blocks, at the last trim
};

}  // namespace slipstream::record
