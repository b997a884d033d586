// Lets a convolution do the pointwise work that usually follows it, as it writes its result: a
// batch norm, then a residual sum, then a lower bound, then an upper one. Any may be missing.
#include <algorithm>
#include <utility>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::ConvolutionShape;
using kernels::Op;

// In the order in which the kernel does them.
enum class Epilogue : std::uint8_t { Convolve, Normalise, Add, Raise, Cap };

// How a loop over the result reads an array with one float for each channel.
bool is_per_channel(const ConvolutionShape& shape, const Access& access) {
  const Extent channels{shape.groups * shape.outputs, sizeof(float)};
  const Extent pixels{shape.depth.output * shape.height.output * shape.width.output, 0};
  Access expected{access.buffer, kernels::Format::Float, access.offset};
  expected.add_outer(shape.channels_last ? channels : pixels);
  expected.add_outer(shape.channels_last ? pixels : channels);
  expected.add_outer({shape.images, 0});
  return access.buffer != kNone && access == expected;
}

class Absorber {
 public:
  explicit Absorber(Schedule& schedule)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        uses_(schedule.storages.size()),
        writes_(schedule.storages.size()),
        gone_(kernels_.size()) {
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      schedule.for_each_storage(kernels_[index], [&](std::int32_t storage, bool written) {
        uses_[storage].push_back(index);
        if (written) writes_[storage].push_back(index);
      });
    }
  }

  void run() {
    std::vector<std::size_t> convolutions;
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      if (std::holds_alternative<ConvolutionShape>(kernels_[index].work)) {
        convolutions.push_back(index);
      }
    }
    for (std::size_t index : convolutions) {
      for (Epilogue epilogue = Epilogue::Convolve; absorb_next(index, epilogue);) continue;
    }
    std::size_t kept = 0;
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      if (!gone_[index]) std::swap(kernels_[kept++], kernels_[index]);
    }
    kernels_.resize(kept);
  }

 private:
  // The first of `indices` that comes after `index`, or else the number of kernels.
  [[nodiscard]] std::size_t after(const std::vector<std::size_t>& indices,
                                  std::size_t index) const {
    const auto found = std::ranges::upper_bound(indices, index);
    return found == indices.end() ? kernels_.size() : *found;
  }

  // Whether anything may read these elements after that kernel, before they are written again.
  [[nodiscard]] bool is_needed_after(const Access& access, std::size_t index) const {
    const std::int32_t storage = schedule_.storage_of(access);
    const std::size_t next = after(uses_[storage], index);
    if (next == kernels_.size()) return schedule_.storages[storage].escapes;
    const Kernel& kernel = kernels_[next];
    const auto reads_it = [&](const Access& read) {
      return read.buffer != kNone && schedule_.storage_of(read) == storage;
    };
    return gone_[next] || !std::holds_alternative<PointwiseWork>(kernel.work) ||
           kernel.operands.back() != access || std::ranges::any_of(kernel.reads(), reads_it);
  }

  // Merges the convolution into the next kernel that uses its result, and takes that kernel's
  // place.
  bool absorb_next(std::size_t& index, Epilogue& epilogue) {
    const Access& result = kernels_[index].operands.back();
    const std::int32_t storage = schedule_.storage_of(result);
    const std::size_t next = after(uses_[storage], index);
    if (next == kernels_.size() || gone_[next]) return false;
    const Kernel& user = kernels_[next];
    if (!std::holds_alternative<PointwiseWork>(user.work)) return false;
    const Access& target = user.operands.back();
    if (user.elements != kernels_[index].elements || !target.is_adjacent_floats()) return false;
    if (target != result && is_needed_after(result, next)) return false;

    Kernel merged = kernels_[index];
    const Epilogue reached = extend(merged, user);
    const auto is_disturbed = [&](const Access& read) {
      if (read.buffer == kNone) return false;
      const std::int32_t other = schedule_.storage_of(read);
      return other == storage || other == schedule_.storage_of(target);
    };
    const auto is_stale = [&](const Access& read) {
      return read.buffer != kNone && after(writes_[schedule_.storage_of(read)], index) < next;
    };
    if (reached <= epilogue || std::ranges::any_of(merged.reads(), is_disturbed) ||
        std::ranges::any_of(kernels_[index].reads(), is_stale)) {
      return false;
    }
    merged.operands.back() = target;
    merged.nodes.append(user.nodes.begin(), user.nodes.end());
    kernels_[next] = std::move(merged);
    gone_[std::exchange(index, next)] = true;
    epilogue = reached;
    return true;
  }

  // Adds the user's operation to the convolution. Returns its epilogue, or Convolve if it has none.
  static Epilogue extend(Kernel& convolution, const Kernel& user) {
    auto& shape = std::get<ConvolutionShape>(convolution.work);
    const auto& work = std::get<PointwiseWork>(user.work);
    const Access& result = convolution.operands.back();
    const std::span<const Access> reads = user.reads();
    if (work.op == Op::Add) {
      const Access& other = reads[reads[0] == result ? 1 : 0];
      const bool fits = (reads[0] == result || reads[1] == result) && other.buffer != kNone &&
                        other.is_adjacent_floats();
      convolution.operands[kResidual] = other;
      return fits ? Epilogue::Add : Epilogue::Convolve;
    }
    if (reads[0] != result) return Epilogue::Convolve;
    if (work.op == Op::MulAdd && is_per_channel(shape, reads[1]) &&
        is_per_channel(shape, reads[2])) {
      convolution.operands[kScale] = reads[1];
      convolution.operands[kShift] = reads[2];
      return Epilogue::Normalise;
    }
    if (work.op != Op::AtLeast && work.op != Op::AtMost) return Epilogue::Convolve;
    (work.op == Op::AtLeast ? shape.low : shape.high) = static_cast<float>(work.constants[1]);
    return work.op == Op::AtLeast ? Epilogue::Raise : Epilogue::Cap;
  }

  // Positions among a convolution's operands.
  static constexpr std::size_t kScale = 3;
  static constexpr std::size_t kShift = 4;
  static constexpr std::size_t kResidual = 5;

  Schedule& schedule_;
  std::vector<Kernel>& kernels_;
  // For each storage, the kernels that touched it before any moved. One that moves goes no further
  // than the next use of its result, nor past a write to what it reads, so these stay a safe guide.
  std::vector<std::vector<std::size_t>> uses_;
  std::vector<std::vector<std::size_t>> writes_;
  std::vector<bool> gone_;
};

}  // namespace

void absorb(Schedule& schedule) {
  const auto convolves = [](const Kernel& kernel) {
    return std::holds_alternative<ConvolutionShape>(kernel.work);
  };
  if (std::ranges::any_of(schedule.kernels, convolves)) Absorber(schedule).run();
}

}  // namespace slipstream::compile
