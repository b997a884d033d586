// The result of a `roll`, a `pad` or a `cat` is a few boxes, each a copy of something else. If only
// loops read it, they are told where each box comes from, and it is never made. A stencil is then
// one pass.
#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::Op;
using kernels::Region;

// A smaller copy costs less than finding the boxes, and so does one of shorter rows.
constexpr std::int64_t kFewestRemappedBytes = std::int64_t{1} << 14;
constexpr std::int64_t kShortestRemappedRow = 16;
// Each block of a loop looks at all of its regions.
constexpr std::size_t kMostBoxes = 32;
constexpr std::size_t kMostRegions = 128;

using Index = c10::SmallVector<std::int64_t, kernels::kMaxRank>;  // innermost first

struct Box {
  Index begin;
  Index sizes;
};

// The box of a dense array that an access goes through in order, if there is one.
std::optional<Box> box_of(const Access& access, const Index& shape) {
  const std::int64_t item = info(access.format).size;
  std::int64_t first = access.offset / item;
  std::int64_t last = first;
  for (const Extent& extent : access.extents) last += (extent.size - 1) * extent.stride / item;
  Box box;
  Access rebuilt{access.buffer, access.format, access.offset};
  std::int64_t stride = item;
  for (const std::int64_t size : shape) {
    box.begin.push_back(first % size);
    box.sizes.push_back(last % size - first % size + 1);
    if (box.sizes.back() < 1) return std::nullopt;
    rebuilt.add_outer({box.sizes.back(), std::exchange(stride, stride * size)});
    first /= size;
    last /= size;
  }
  return rebuilt == access ? std::optional(box) : std::nullopt;
}

// Adds the cuts between the dimensions of a box.
bool cut_along(Cuts& cuts, const Box& box) {
  Access unmerged;
  for (const std::int64_t size : box.sizes) {
    if (size > 1) unmerged.extents.push_back({size, 0});
  }
  return cuts.add(unmerged);
}

// A box, and what a loop stores there.
struct Copy {
  std::size_t kernel;
  Box box;
  Access source;  // of the first element; it has no buffer for a constant
  Index strides;  // of the source, for each dimension
  double constant = 0;
};

struct Patchwork {
  Index shape;
  std::vector<Copy> copies;
  std::int64_t copied = 0;
  bool stands = false;
};

// Joins neighbouring dimensions wherever all streams and regions go straight on.
void merge_dimensions(kernels::LoopNest& nest) {
  for (std::size_t dim = nest.sizes.size() - 1; dim-- > 0;) {
    const std::int64_t size = nest.sizes[dim];
    const auto goes_on = [&](const auto& part) {
      return part.strides[dim + 1] == size * part.strides[dim];
    };
    const auto is_whole = [&](const Region& region) {
      return region.end[dim] - region.begin[dim] == size &&
             (goes_on(region) || region.end[dim + 1] - region.begin[dim + 1] == 1);
    };
    if (!std::ranges::all_of(nest.streams, goes_on) || !std::ranges::all_of(nest.regions, is_whole))
      continue;
    const auto drop = [](auto& numbers, std::size_t position, std::int64_t last) {
      *std::shift_left(numbers.begin() + position, numbers.end(), 1) = last;
    };
    for (kernels::Stream& stream : nest.streams) drop(stream.strides, dim + 1, 0);
    for (Region& region : nest.regions) {
      region.begin[dim + 1] *= size;
      region.end[dim + 1] *= size;
      drop(region.begin, dim, 0);
      drop(region.end, dim, 1);
      drop(region.strides, dim + 1, 0);
    }
    nest.sizes[dim + 1] *= size;
    nest.sizes.erase(nest.sizes.begin() + static_cast<std::ptrdiff_t>(dim));
  }
}

// Narrows a region to the part of the nest that meets the copy. The nest goes through `read`. False
// if that part is not a box of the nest. It is empty if its first end is 0.
bool place(Region& region, const Copy& copy, const Box& read,
           const std::vector<std::int64_t>& sizes) {
  region.end.fill(1);
  region.offset = copy.source.offset;
  bool is_box = true;
  for (std::size_t dim = 0, level = 0; dim < read.sizes.size(); ++dim) {
    const std::int64_t begin = std::max(copy.box.begin[dim], read.begin[dim]);
    const std::int64_t end =
        std::min(copy.box.begin[dim] + copy.box.sizes[dim], read.begin[dim] + read.sizes[dim]);
    if (begin >= end) {
      region.end[0] = 0;
      return true;
    }
    region.offset += (begin - copy.box.begin[dim]) * copy.strides[dim];
    // Another stream may have cut the dimension into several levels. Only the last can be partial.
    for (std::int64_t unit = 1; unit < read.sizes[dim]; unit *= sizes[level++]) {
      region.strides[level] = unit * copy.strides[dim];
      region.end[level] = sizes[level];
      if (unit * sizes[level] < read.sizes[dim]) continue;
      is_box &= (begin - read.begin[dim]) % unit == 0 && (end - read.begin[dim]) % unit == 0;
      region.begin[level] = (begin - read.begin[dim]) / unit;
      region.end[level] = (end - read.begin[dim]) / unit;
    }
  }
  return is_box;
}

class Remapper {
 public:
  Remapper(Schedule& schedule, const std::vector<BufferId>& candidates)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        patchworks_(schedule.buffers.size()),
        writers_(schedule.storages.size()) {
    const std::vector<bool> is_private = schedule.private_buffers();
    for (const BufferId id : candidates) {
      const ir::TensorType& type = schedule.graph[schedule.buffers[id].value].type;
      Patchwork& patchwork = patchworks_[id];
      patchwork.stands = is_private[id];
      for (std::int64_t stride = 1; patchwork.stands && stride < type.numel();
           stride *= patchwork.shape.back()) {
        std::size_t dim = 0;
        while (type.sizes[dim] == 1 || type.strides[dim] != stride) ++dim;
        patchwork.shape.push_back(type.sizes[dim]);
      }
    }
  }

  void run() {
    for (std::size_t index = 0; index < kernels_.size(); ++index) study(index);
    for (std::size_t id = 0; id < patchworks_.size(); ++id) {
      Patchwork& patchwork = patchworks_[id];
      if (!patchwork.stands) continue;
      patchwork.stands =
          patchwork.copied == schedule_.buffers[id].bytes && patchwork.copies.size() <= kMostBoxes;
    }
    // What a box comes from must be there.
    for (const Patchwork& patchwork : patchworks_) {
      for (const Copy& copy : patchwork.copies) {
        if (patchwork.stands && is_patchwork(copy.source))
          patchworks_[copy.source.buffer].stands = false;
      }
    }
    std::vector<std::pair<std::size_t, Kernel>> readers;
    while (!remap_readers(readers)) readers.clear();
    for (auto& [index, kernel] : readers) kernels_[index] = std::move(kernel);
    std::erase_if(kernels_, [&](const Kernel& kernel) {
      return std::holds_alternative<LoopWork>(kernel.work) && kernel.writes().empty();
    });
  }

 private:
  [[nodiscard]] bool is_patchwork(const Access& access) const {
    return access.buffer != kNone && patchworks_[access.buffer].stands;
  }

  void study(std::size_t index) {
    const Kernel& kernel = kernels_[index];
    schedule_.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      if (written) writers_[storage].push_back(index);
    });
    const auto* work = std::get_if<LoopWork>(&kernel.work);
    for (const Access& access : kernel.operands) {
      if (!is_patchwork(access)) continue;
      const ir::Value& value = schedule_.graph[schedule_.buffers[access.buffer].value];
      patchworks_[access.buffer].stands =
          work != nullptr &&
          info(access.format).size == static_cast<std::int64_t>(c10::elementSize(value.type.dtype));
    }
    if (work == nullptr) return;
    for (const kernels::Term& term : work->terms) {
      if (term.op != Op::Store || !is_patchwork(kernel.operands[term.stream])) continue;
      const Access& target = kernel.operands[term.stream];
      Patchwork& patchwork = patchworks_[target.buffer];
      patchwork.stands = add_copy(patchwork, index, target, work->terms[term.arguments[0]]);
    }
  }

  bool add_copy(Patchwork& patchwork, std::size_t index, const Access& target,
                const kernels::Term& stored) {
    const Kernel& kernel = kernels_[index];
    const std::optional<Box> box = box_of(target, patchwork.shape);
    if (!box || (stored.op != Op::Load && stored.op != Op::Constant)) return false;
    Copy copy{index, *box, {}, Index(patchwork.shape.size()), stored.constant};
    if (stored.op == Op::Load) {
      copy.source = kernel.operands[stored.stream];
      Cuts cuts;
      cut_along(cuts, *box);
      const std::size_t rank = cuts.counts().size();
      if (copy.source.format != target.format || !cuts.add(copy.source) ||
          cuts.counts().size() != rank)
        return false;
      const kernels::Stream stream = nest_for({&copy.source, 1}, cuts).streams[0];
      // Any stride will do along a size of 1. That of a dense array lets dimensions merge.
      std::int64_t next = info(target.format).size;
      for (std::size_t dim = 0, level = 0; dim < box->sizes.size(); ++dim) {
        copy.strides[dim] = box->sizes[dim] > 1 ? stream.strides[level++] : next;
        next = copy.strides[dim] * box->sizes[dim];
      }
    }
    patchwork.copies.push_back(std::move(copy));
    patchwork.copied += kernel.elements * info(target.format).size;
    return true;
  }

  // Whether the copy has been made before that kernel, and its source is the same until after it.
  [[nodiscard]] bool is_intact(const Copy& copy, std::size_t reader) const {
    if (copy.kernel >= reader) return false;
    if (copy.source.buffer == kNone) return true;
    const std::vector<std::size_t>& writers = writers_[schedule_.storage_of(copy.source)];
    const auto next = std::ranges::lower_bound(writers, copy.kernel);
    return next == writers.end() || *next > reader;
  }

  // Collects the kernels that change. If one cannot, gives up on what it reads, and returns false.
  bool remap_readers(std::vector<std::pair<std::size_t, Kernel>>& changed) {
    const auto is_ours = [&](const Access& access) { return is_patchwork(access); };
    bool all = true;
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      if (std::ranges::none_of(kernels_[index].operands, is_ours)) continue;
      Kernel kernel = kernels_[index];
      drop_stores(kernel);
      if (std::ranges::none_of(kernel.reads(), is_ours) || remap_reads(kernel, index)) {
        changed.emplace_back(index, std::move(kernel));
        continue;
      }
      for (const Access& read : kernels_[index].reads()) patchworks_[read.buffer].stands = false;
      all = false;
    }
    return all;
  }

  void drop_stores(Kernel& kernel) const {
    auto& work = std::get<LoopWork>(kernel.work);
    for (std::size_t stream = kernel.operands.size(); stream-- > kernel.read_count;) {
      if (!is_patchwork(kernel.operands[stream])) continue;
      // Stores come last, so no other term is renumbered.
      std::erase_if(work.terms, [&](const kernels::Term& term) {
        return term.op == Op::Store && std::cmp_equal(term.stream, stream);
      });
      work.shift_streams(static_cast<int>(stream) + 1, -1);
      kernel.operands.erase(kernel.operands.begin() + static_cast<std::ptrdiff_t>(stream));
    }
  }

  // A loop's operand for a source stays at the start of the buffer. That keeps the buffer alive,
  // and keeps the loop out of a band with whatever writes it.
  bool remap_reads(Kernel& kernel, std::size_t index) const {
    struct Read {
      int stream;
      const Patchwork* patchwork;
      Box box;
    };
    c10::SmallVector<Read, 8> reads;
    Cuts cuts;
    for (int stream = 0; stream < std::ssize(kernel.operands); ++stream) {
      Access& access = kernel.operands[stream];
      if (is_patchwork(access)) {
        const Patchwork& patchwork = patchworks_[access.buffer];
        const std::optional<Box> box = box_of(access, patchwork.shape);
        const auto copy = std::ranges::find_if(
            patchwork.copies, [](const Copy& each) { return each.source.buffer != kNone; });
        if (!box || !cut_along(cuts, *box) || copy == patchwork.copies.end()) return false;
        reads.push_back({stream, &patchwork, *box});
        access = {copy->source.buffer, access.format, 0, {{kernel.elements, 0}}};
      }
      if (!cuts.add(access)) return false;
    }
    auto& work = std::get<LoopWork>(kernel.work);
    const std::vector<std::int64_t> sizes = nest_for({}, cuts).sizes;
    std::vector<Region> regions;
    for (const Read& read : reads) {
      const kernels::Format format = kernel.operands[read.stream].format;
      for (const Copy& copy : read.patchwork->copies) {
        Region region{.stream = read.stream};
        if (!place(region, copy, read.box, sizes)) return false;
        if (region.end[0] == 0) continue;
        if (!is_intact(copy, index)) return false;
        if (copy.source.buffer == kNone) {
          with_element(format, [&]<class T> {
            const auto number =
                static_cast<std::conditional_t<std::is_enum_v<T>, bool, T>>(copy.constant);
            std::memcpy(region.constant.data(), &number, sizeof number);
          });
        } else {
          region.source = add_read(kernel, {copy.source.buffer, format, 0, {{kernel.elements, 0}}});
        }
        regions.push_back(region);
        kernel.nodes.append(kernels_[copy.kernel].nodes);
      }
    }
    work.nest = nest_for(kernel.operands, cuts);
    work.nest.regions = std::move(regions);
    merge_dimensions(work.nest);
    return work.nest.sizes[0] >= kShortestRemappedRow && work.nest.regions.size() <= kMostRegions &&
           kernel.operands.size() <= kernels::kMaxStreams;
  }

  Schedule& schedule_;
  std::vector<Kernel>& kernels_;
  std::vector<Patchwork> patchworks_;              // for each buffer
  std::vector<std::vector<std::size_t>> writers_;  // for each storage
};

}  // namespace

void remap(Schedule& schedule) {
  // The results of operators that loops write a part of.
  std::vector<BufferId> candidates;
  for (const Kernel& kernel : schedule.kernels) {
    if (!std::holds_alternative<LoopWork>(kernel.work)) continue;
    for (const Access& written : kernel.writes()) {
      const Buffer& buffer = schedule.buffers[written.buffer];
      const StorageFacts& facts = schedule.storages[buffer.storage];
      if (buffer.value != kNone && buffer.bytes >= kFewestRemappedBytes && !facts.written &&
          !facts.escapes && kernel.elements * info(written.format).size < buffer.bytes) {
        candidates.push_back(written.buffer);
      }
    }
  }
  if (candidates.empty()) return;
  std::ranges::sort(candidates);
  candidates.erase(std::ranges::unique(candidates).begin(), candidates.end());
  Remapper(schedule, candidates).run();
}

}  // namespace slipstream::compile
