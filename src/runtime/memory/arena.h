// Scratch memory for plans. All plans share the blocks, which are kept between runs.
#pragma once

#include <cstddef>

namespace slipstream::runtime {

// Borrows a block for as long as it lives. A plan that starts within another gets another block.
class Arena {
 public:
  // The usable bytes follow this header.
  struct alignas(64) Block {
    std::size_t bytes;
    Block* next;
  };

  explicit Arena(std::size_t bytes) : block_(bytes == 0 ? nullptr : borrow(bytes)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    if (block_ != nullptr) give_back(block_);
  }

  // Aligned to a cache line, and not initialised.
  [[nodiscard]] std::byte* data() const {
    return block_ == nullptr ? nullptr : reinterpret_cast<std::byte*>(block_ + 1);
  }

 private:
  static Block* borrow(std::size_t bytes);
  static void give_back(Block* block);

  Block* block_;
};

}  // namespace slipstream::runtime
