#include "compile/schedule.h"

#include <utility>

namespace slipstream::compile {

bool Cuts::add(const Access& access) {
  std::int64_t count = 1;
  for (const Extent& extent : access.extents) {
    count *= extent.size;
    std::int64_t* const begin = counts_.data();
    std::int64_t* const end = begin + size_;
    std::int64_t* const above = std::lower_bound(begin, end, count);
    if (above != end && *above == count) continue;
    if (size_ == counts_.size() || (above != end && *above % count != 0) ||
        (above != begin && count % *(above - 1) != 0)) {
      return false;
    }
    std::copy_backward(above, end, end + 1);
    *above = count;
    ++size_;
  }
  return true;
}

void LoopWork::shift_streams(int first, int by) {
  for (kernels::Term& term : terms) {
    if (term.op <= kernels::Op::Store && term.stream >= first) term.stream += by;
    if (term.overwritten_by >= first) term.overwritten_by += by;
  }
}

int add_read(Kernel& loop, const Access& source) {
  const auto stream =
      static_cast<int>(std::ranges::find(loop.reads(), source) - loop.reads().begin());
  if (std::cmp_less(stream, loop.read_count)) return stream;
  std::get<LoopWork>(loop.work).shift_streams(stream, 1);
  loop.operands.insert(loop.operands.begin() + stream, source);
  ++loop.read_count;
  return stream;
}

kernels::LoopNest nest_for(std::span<const Access> accesses, const Cuts& cuts) {
  kernels::LoopNest nest;
  std::int64_t inner = 1;
  for (const std::int64_t count : cuts.counts()) {
    nest.sizes.push_back(count / std::exchange(inner, count));
  }
  nest.streams.reserve(accesses.size());
  for (const Access& access : accesses) {
    kernels::Stream& stream = nest.streams.emplace_back();
    stream.format = access.format;
    stream.displaced_by = access.displaced_by;
    stream.strides[0] = info(access.format).size;  // for a loop of one element
    std::size_t dim = 0;
    for (const Extent& extent : access.extents) {
      for (std::int64_t covered = 1; covered < extent.size; covered *= nest.sizes[dim++]) {
        stream.strides[dim] = covered * extent.stride;
      }
    }
  }
  if (nest.sizes.empty()) nest.sizes.push_back(1);
  return nest;
}

std::vector<bool> Schedule::private_buffers() const {
  std::vector<int> users(storages.size());
  for (const Buffer& buffer : buffers) ++users[buffer.storage];
  for (const Kernel& kernel : kernels) {
    if (!std::holds_alternative<BoxedWork>(kernel.work)) continue;
    for_each_storage(kernel, [&](std::int32_t storage, bool /*written*/) { ++users[storage]; });
  }
  std::vector<bool> is_private(buffers.size());
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    const Buffer& buffer = buffers[id];
    is_private[id] =
        !buffer.given && users[buffer.storage] == 1 && !storages[buffer.storage].escapes;
  }
  return is_private;
}

}  // namespace slipstream::compile
