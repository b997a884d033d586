// Picks elements or rows of a table by indices.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "kernels/loop.h"
#include "kernels/parallel.h"
#include "kernels/routine.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

constexpr int64_t kBytesForAThread = 1 << 18;
// Finding an element takes about as long as copying this many bytes.
constexpr int64_t kBytesPerLookup = 32;

// Copies the pieces from `begin` to `end`. A `Bytes` other than zero is their known size.
template <int64_t Bytes>
bool gather(const Gather& shape, std::byte* const* operands, int64_t begin, int64_t end) {
  const std::size_t indices = shape.picked.size();
  const int64_t bytes = Bytes != 0 ? Bytes : shape.bytes;
  std::byte* out = operands[indices + 1] + begin * bytes;
  const std::byte* table = operands[0];
  std::array<const std::byte*, Gather::kMaxIndices> at = {};
  for (std::size_t i = 0; i < indices; ++i) at[i] = operands[1 + i];
  std::array<int64_t, kMaxRank> position = {};
  const auto move = [&](std::size_t dim, int64_t distance) {
    const Gather::Dimension& dimension = shape.dimensions[dim];
    position[dim] += distance;
    table += distance * dimension.table_stride;
    for (std::size_t i = 0; i < indices; ++i) at[i] += distance * dimension.index_strides[i];
  };
  for (int64_t dim = 0, rest = begin; rest != 0; rest /= shape.dimensions[dim++].size) {
    move(dim, rest % shape.dimensions[dim].size);
  }

  const Gather::Dimension row = shape.dimensions[0];
  for (int64_t left = end - begin;;) {
    const int64_t count = std::min(left, row.size - position[0]);
    for (int64_t column = 0; column < count; ++column, out += bytes) {
      int64_t offset = column * row.table_stride;
      for (std::size_t i = 0; i < indices; ++i) {
        const auto [size, stride] = shape.picked[i];
        int64_t index = *reinterpret_cast<const int64_t*>(at[i] + column * row.index_strides[i]);
        if (index < 0 && shape.wraps) index += size;
        if (index < 0 || index >= size) return false;
        offset += index * stride;
      }
      std::memcpy(out, table + offset, bytes);
    }
    if ((left -= count) == 0) return true;
    move(0, count);
    for (std::size_t dim = 0; position[dim] == shape.dimensions[dim].size; ++dim) {
      move(dim, -position[dim]);
      move(dim + 1, 1);
    }
  }
}

}  // namespace

bool run(Isa /*isa*/, const Gather& shape, std::byte* const* operands) {
  int64_t count = 1;
  for (const Gather::Dimension& dimension : shape.dimensions) count *= dimension.size;
  const auto copy = shape.bytes == 4 ? gather<4> : shape.bytes == 8 ? gather<8> : gather<0>;
  std::atomic<bool> in_range = true;
  const int64_t grain = 1 + kBytesForAThread / (shape.bytes + kBytesPerLookup);
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    if (!copy(shape, operands, begin, end)) in_range.store(false, std::memory_order_relaxed);
  });
  return in_range.load(std::memory_order_relaxed);
}

}  // namespace slipstream::kernels
