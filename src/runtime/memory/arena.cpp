#include "runtime/memory/arena.h"

#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <utility>

#include "kernels/scratch.h"

namespace slipstream::runtime {
namespace {

// A thread keeps smaller blocks for itself. Larger ones are shared, so that an idle thread has
// none.
constexpr std::size_t kLargestOwn = std::size_t{1} << 20;
// Together. Past that, a block goes back to the system after each run.
constexpr std::size_t kMostShared = std::size_t{128} << 20;

// Last in, first out, so that each depth of nesting meets the block that it had before.
struct OwnBlocks {
  Arena::Block* top = nullptr;

  ~OwnBlocks() {
    while (top != nullptr) c10::free_cpu(std::exchange(top, top->next));
  }

  Arena::Block* take() { return top != nullptr ? std::exchange(top, top->next) : nullptr; }
  void put(Arena::Block* block) { block->next = std::exchange(top, block); }
};

// It has no lock, which a fork could leave held.
class SharedBlocks {
 public:
  Arena::Block* take() {
    for (std::atomic<Arena::Block*>& slot : slots_) {
      if (Arena::Block* block = slot.exchange(nullptr)) {
        bytes_ -= block->bytes;
        return block;
      }
    }
    return nullptr;
  }

  void put(Arena::Block* block) {
    const std::size_t bytes = block->bytes;
    const auto takes_it = [&](std::atomic<Arena::Block*>& slot) {
      Arena::Block* empty = nullptr;
      return slot.compare_exchange_strong(empty, block);
    };
    if ((bytes_ += bytes) <= kMostShared && std::ranges::any_of(slots_, takes_it)) return;
    bytes_ -= bytes;
    c10::free_cpu(block);
  }

 private:
  std::array<std::atomic<Arena::Block*>, 32> slots_{};
  std::atomic<std::size_t> bytes_ = 0;
};

thread_local OwnBlocks own;
SharedBlocks shared;

}  // namespace

Arena::Block* Arena::borrow(std::size_t bytes) {
  if (Block* block = bytes <= kLargestOwn ? own.take() : shared.take()) {
    if (block->bytes >= bytes) return block;
    c10::free_cpu(block);
  }
  void* memory = c10::alloc_cpu(sizeof(Block) + bytes);
  kernels::prefer_huge_pages(memory, bytes);
  return new (memory) Block{bytes, nullptr};
}

void Arena::give_back(Block* block) {
  return block->bytes <= kLargestOwn ? own.put(block) : shared.put(block);
}

}  // namespace slipstream::runtime
