// In `x @ w.float()`, the product can widen `w` as it reads it. Nothing then reads the copy, so
// `fuse` drops the kernel that makes it. A product in 16 bits is lowered to just that form.
#include <algorithm>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::Format;

// Whether it fills a whole buffer from as many adjacent numbers of fewer bits, and changes none.
bool is_widening(const Schedule& schedule, const Kernel& kernel) {
  const auto* work = std::get_if<PointwiseWork>(&kernel.work);
  if (work == nullptr || work->op != kernels::Op::Load) return false;
  const Access& from = kernel.operands[0];
  const Access& to = kernel.operands[1];
  const auto is_short = [](Format format) {
    return format == Format::BFloat16 || format == Format::Half;
  };
  const bool is_exact = to.format == Format::Float
                            ? is_short(from.format) || from.format == Format::Int8
                            : is_short(to.format) && from.format == Format::Int8;
  return is_exact && from.buffer != kNone && kernel.elements > 1 && from.is_adjacent() &&
         to.offset == 0 && to.is_adjacent() &&
         kernel.elements * info(to.format).size == schedule.buffers[to.buffer].bytes;
}

// Points the product's weight at what it was widened from, if that is still as it was.
bool look_through(Schedule& schedule, Kernel& product, const std::vector<int>& last_writer) {
  Access& weight = product.operands[1];
  const int writer = last_writer[schedule.storage_of(weight)];
  if (writer == kNone || !is_widening(schedule, schedule.kernels[writer])) return false;
  const Access& narrow = schedule.kernels[writer].operands[0];
  const Access& wide = schedule.kernels[writer].operands[1];
  const std::int32_t source = schedule.storage_of(narrow);
  if (wide.buffer != weight.buffer || wide.format != weight.format ||
      last_writer[source] >= writer || source == schedule.storage_of(product.operands.back()))
    return false;
  const std::int64_t times = info(wide.format).size / info(narrow.format).size;
  weight.buffer = narrow.buffer;
  weight.format = narrow.format;
  weight.offset = narrow.offset + weight.offset / times;
  for (Extent& extent : weight.extents) extent.stride /= times;
  return true;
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
      while (look_through(schedule, kernel, last_writer))
        shape->b_format = kernel.operands[1].format;
    }
    schedule.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      if (written) last_writer[storage] = index;
    });
  }
}

}  // namespace slipstream::compile
