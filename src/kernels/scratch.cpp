#include "kernels/scratch.h"

#include <sys/mman.h>

#include <memory>
#include <new>

namespace slipstream::kernels {
namespace {

constexpr std::align_val_t kCacheLine{64};

struct Release {
  void operator()(float* data) const { ::operator delete(data, kCacheLine); }
};

struct Buffer {
  std::unique_ptr<float, Release> data;
  std::int64_t count = 0;
};

}  // namespace

float* scratch_floats(std::int64_t count) {
  thread_local Buffer buffer;
  if (count > buffer.count) {
    buffer.data.reset(static_cast<float*>(::operator new(count * sizeof(float), kCacheLine)));
    buffer.count = count;
  }
  return buffer.data.get();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) == nullptr) return;
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace slipstream::kernels
