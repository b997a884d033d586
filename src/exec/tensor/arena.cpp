#include "exec/tensor/arena.h"

#include <c10/core/impl/alloc_cpu.h>

#include <new>
#include <utility>

#include "kernels/scratch.h"

namespace slipstream::exec {
namespace {

// A larger block goes back to the system after each run.
constexpr std::size_t kLargestKept = std::size_t{128} << 20;

// Last in, first out, so that each depth of nesting meets the block that it had before.
struct IdleBlocks {
  Arena::Block* top = nullptr;

  ~IdleBlocks() {
    while (top != nullptr) c10::free_cpu(std::exchange(top, top->next));
  }
};

thread_local IdleBlocks idle;

}  // namespace

Arena::Block* Arena::borrow(std::size_t bytes) {
  if (Block* block = idle.top) {
    idle.top = block->next;
    if (block->bytes >= bytes) return block;
    c10::free_cpu(block);
  }
  void* memory = c10::alloc_cpu(sizeof(Block) + bytes);
  kernels::prefer_huge_pages(memory, bytes);
  return new (memory) Block{bytes, nullptr};
}

void Arena::give_back(Block* block) {
  if (block->bytes > kLargestKept) return c10::free_cpu(block);
  block->next = std::exchange(idle.top, block);
}

}  // namespace slipstream::exec
