#include "kernels/scratch.h"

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

}  // namespace slipstream::kernels
