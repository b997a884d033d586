// In `x @ w.float()`, the product can widen `w` as it reads it. Nothing then reads the copy, so
// `fuse` drops the kernel that makes it. A product in 16 bits is lowered to just that form.
#include <algorithm>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::Format;

// Whether it fills a whole buffer with floats, from as many adjacent numbers of fewer bits.
bool is_widening(const Schedule& schedule, const Kernel& kernel) {
  const auto* work = std::get_if<PointwiseWork>(&kernel.work);
  if (work == nullptr || work->op != kernels::Op::Load) return false;
  const Access& from = kernel.operands[0];
  const Access& to = kernel.operands[1];
  return (from.format == Format::BFloat16 || from.format == Format::Half ||
          from.format == Format::Int8) &&
         from.buffer != kNone && kernel.elements > 1 && from.is_adjacent() && to.offset == 0 &&
         to.is_adjacent_floats() &&
         kernel.elements * kFloatBytes == schedule.buffers[to.buffer].bytes;
}

}  // namespace

void read_narrow_weights(Schedule& schedule) {
  std::vector<Kernel>& all = schedule.kernels;
  if (std::ranges::none_of(all,
                           [&](const Kernel& kernel) { return is_widening(schedule, kernel); }))
    return;
  std::vector<int> last_writer(schedule.storages.size(), kNone);
  for (int index = 0; index < std::ssize(all); ++index) {
    Kernel& kernel = all[index];
    auto* shape = std::get_if<kernels::MatmulShape>(&kernel.work);
    if (shape != nullptr && shape->a.column == 1 && (shape->b.row == 1 || shape->b.column == 1)) {
      Access& weight = kernel.operands[1];
      const int writer = last_writer[schedule.storage_of(weight)];
      if (writer != kNone && is_widening(schedule, all[writer]) &&
          all[writer].operands[1].buffer == weight.buffer) {
        const Access& narrow = all[writer].operands[0];
        const std::int32_t source = schedule.storage_of(narrow);
        if (last_writer[source] < writer && source != schedule.storage_of(kernel.operands.back())) {
          const std::int64_t times = kFloatBytes / info(narrow.format).size;
          weight.buffer = narrow.buffer;
          weight.format = shape->b_format = narrow.format;
          weight.offset = narrow.offset + weight.offset / times;
          for (Extent& extent : weight.extents) extent.stride /= times;
        }
      }
    }
    schedule.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      if (written) last_writer[storage] = index;
    });
  }
}

}  // namespace slipstream::compile
