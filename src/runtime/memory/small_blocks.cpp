#include "runtime/memory/small_blocks.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <span>
#include <utility>

namespace slipstream::runtime {
namespace {

// Blocks have a multiple of this many bytes, which their alignment would take up anyway.
constexpr std::size_t kSmallest = 64;
constexpr std::size_t kSizes = 32;
constexpr std::size_t kMostKept = 7;  // of each size

struct Shelf {
  std::size_t count;
  std::array<void*, kMostKept> blocks;
};

// It has no destructor, since tensors may die after the thread's objects have.
struct Shelves {
  std::array<Shelf, kSizes> by_size;
  bool is_open;
};

constinit thread_local Shelves shelves{};

struct Keeper {
  Keeper() { shelves.is_open = true; }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    const Shelves kept = std::exchange(shelves, {});
    for (const Shelf& shelf : kept.by_size) {
      for (void* block : std::span(shelf.blocks).first(shelf.count)) c10::free_cpu(block);
    }
  }
};

template <std::size_t Size>
void give_back(void* block) {
  Shelves& own = shelves;
  Shelf& shelf = own.by_size[Size];
  if (!own.is_open || shelf.count == kMostKept) return c10::free_cpu(block);
  shelf.blocks[shelf.count++] = block;
}

constexpr auto kDeleters = []<std::size_t... Size>(std::index_sequence<Size...>) {
  return std::array<c10::DeleterFnPtr, kSizes>{give_back<Size>...};
}(std::make_index_sequence<kSizes>());

}  // namespace

c10::DataPtr allocate_quickly(std::size_t bytes) {
  const std::size_t size = (bytes - 1) / kSmallest;
  if (size >= kSizes) return c10::GetDefaultCPUAllocator()->allocate(bytes);
  Shelf& shelf = shelves.by_size[size];
  void* block = nullptr;
  if (shelf.count != 0) {
    block = shelf.blocks[--shelf.count];
  } else {
    static thread_local const Keeper keeper;
    block = c10::alloc_cpu(kSmallest * (size + 1));
  }
  return {block, block, kDeleters[size], c10::Device(c10::kCPU)};
}

}  // namespace slipstream::runtime
