// Cuts a loop nest into blocks, and shows each block to the machine as plain arrays of floats.
#include "kernels/loop.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "kernels/wide_loop.h"

namespace slipstream::kernels {
namespace {

constexpr std::int64_t kStagedElements = 512;
constexpr std::int64_t kDirectElements = std::int64_t{1} << 30;

// Rows shorter than this are staged several at a time, to fill the accumulator.
constexpr std::int64_t kShortRow = 32;

// An array of this many bytes is taken not to be in the nearer caches.
constexpr std::int64_t kLargeArray = std::int64_t{1} << 20;

constexpr std::int64_t kFloat = sizeof(float);

// The floats that each kind of slot takes. All keep the next slot aligned.
constexpr std::int64_t kStagedFloats = kStagedElements + kMaxLanes;
constexpr std::int64_t kUniformFloats = 2 * kMaxLanes;
constexpr std::int64_t kTemporaryFloats = kAccumulatorVectors * kMaxLanes;

std::int64_t bytes_in(const Stream& stream, const LoopNest& nest) {
  std::int64_t bytes = 0;
  for (std::size_t dim = 0; dim < nest.sizes.size(); ++dim) {
    bytes = std::max(bytes, nest.sizes[dim] * stream.strides[dim]);
  }
  return bytes;
}

// Whether the rows are too short to fill the accumulator, and it can have a vector in each of
// several.
bool can_go_down(Isa isa, const LoopNest& nest) {
  // Rows that lie a multiple of this apart would all fall in a few sets of the cache.
  constexpr std::int64_t kCriticalStride = 2048;
  const std::int64_t lanes = isa == Isa::Avx512 ? 16 : isa == Isa::Avx2 ? 8 : 4;
  const auto suits = [](const Stream& stream) {
    const std::int64_t step = stream.strides[1];
    return stream.format == Format::Float &&
           (stream.strides[0] == kFloat
                ? step == 0 || (step % kCriticalStride != 0 && std::abs(step) < kDirectElements)
                : stream.strides[0] == 0 && step == 0);
  };
  return nest.sizes.size() > 1 && nest.sizes[0] % lanes == 0 &&
         nest.sizes[0] < kAccumulatorVectors * lanes && nest.sizes[1] >= kAccumulatorVectors &&
         std::ranges::all_of(nest.streams, suits);
}

}  // namespace

// Left uninitialised: a small loop uses very little of it.
struct Loop::Workspace {
  Slot slots[2 * kMaxTerms];
  // What each staged copy holds, so that a broadcast stream is not gathered again for every block.
  const std::byte* staged_from[kMaxStreams];
  std::int64_t staged_count;
};

Loop::Loop(Isa isa, Code code, LoopNest nest)
    : isa_(isa), code_(std::move(code)), nest_(std::move(nest)), block_columns_(kDirectElements) {
  scratch_floats_ = code_.temporaries * kTemporaryFloats;
  const std::int64_t width = nest_.sizes[0];
  goes_down_ = can_go_down(isa_, nest_);
  if (nest_.sizes.size() > 1 && width < kShortRow && !goes_down_)
    block_rows_ = kStagedElements / width;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const Stream& stream = nest_.streams[i];
    const auto advances_by = [&](std::int64_t stride) {
      return stream.strides[0] == stride &&
             (block_rows_ == 1 || stream.strides[1] == width * stride);
    };
    const bool stored = (code_.stored >> i & 1) != 0;
    if (stream.format == Format::Float && advances_by(kFloat)) {
      routes_[i] = Route::Direct;
      if (bytes_in(stream, nest_) >= kLargeArray && code_.domain == Format::Float) {
        code_.instructions.insert(code_.instructions.begin(),
                                  {kPrefetch, static_cast<std::uint8_t>(i)});
      }
    } else if (!stored && advances_by(0)) {
      routes_[i] = Route::Uniform;
      scratch_floats_ += kUniformFloats;
    } else {
      routes_[i] = Route::Staged;
      scratch_floats_ += kStagedFloats;
      block_columns_ = kStagedElements;
      stages_stores_ |= stored;
    }
    has_plain_rows_ &=
        block_rows_ == 1 && routes_[i] != Route::Staged && stream.format == Format::Float;
  }
}

inline void Loop::prepare(Workspace& workspace, float* scratch) const {
  Slot* slot = workspace.slots;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const std::int32_t mask = routes_[i] == Route::Uniform ? 0 : -1;
    *slot++ = {scratch, mask, mask};
    if (routes_[i] == Route::Uniform) scratch += kUniformFloats;
    if (routes_[i] == Route::Staged) scratch += kStagedFloats;
  }
  for (std::size_t i = 0; i < code_.constants.size(); i += kMaxLanes) {
    *slot++ = {const_cast<float*>(&code_.constants[i]), 0, 0};
  }
  for (int i = 0; i < code_.temporaries; ++i) *slot++ = {scratch + i * kTemporaryFloats, 0, -1};
  workspace.staged_count = 0;
}

inline void Loop::run_block(Workspace& workspace, std::byte* const* data, std::int64_t rows,
                            std::int64_t columns) const {
  const std::size_t streams = nest_.streams.size();
  const std::int64_t count = rows * columns;
  const auto patch = [&](std::size_t i) {
    const Stream& stream = nest_.streams[i];
    return Patch{data[i], stream.format, rows, columns, stream.strides[1], stream.strides[0]};
  };
  for (std::size_t i = 0; i < streams; ++i) {
    if (routes_[i] == Route::Direct) {
      workspace.slots[i].data = reinterpret_cast<float*>(data[i]);
      continue;
    }
    if ((code_.stored >> i & 1) != 0) continue;
    if (workspace.staged_count == count && workspace.staged_from[i] == data[i]) continue;
    workspace.staged_from[i] = data[i];
    const Patch from = routes_[i] == Route::Staged
                           ? patch(i)
                           : Patch{data[i], nest_.streams[i].format, 1, kMaxLanes, 0, 0};
    SLIPSTREAM_FOR_ISA(isa_, gather)(from, workspace.slots[i].data);
  }
  workspace.staged_count = count;
  const auto interpret = SLIPSTREAM_FOR_ISA(isa_, interpret);
  interpret(code_.instructions.data(), workspace.slots, static_cast<int>(count));
  if (!stages_stores_) return;
  for (std::size_t i = 0; i < streams; ++i) {
    if (routes_[i] == Route::Staged && (code_.stored >> i & 1) != 0) {
      SLIPSTREAM_FOR_ISA(isa_, scatter)(workspace.slots[i].data, patch(i));
    }
  }
}

// For streams that are all Direct, or Uniform floats. The machine then goes from row to row itself.
inline void Loop::run_rows(Workspace& workspace, std::byte* const* data, std::int64_t rows) const {
  RowStep steps[kMaxStreams];
  const std::size_t streams = nest_.streams.size();
  for (std::size_t i = 0; i < streams; ++i) {
    steps[i] = {data[i], nest_.streams[i].strides[1]};
  }
  workspace.staged_count = 0;
  if (const std::int64_t down = goes_down_ ? rows - rows % kAccumulatorVectors : 0; down != 0) {
    const int slot_count = static_cast<int>(streams + code_.numbers.size()) + code_.temporaries;
    Slot slots[2 * kMaxTerms];
    std::copy_n(workspace.slots, slot_count, slots);
    SLIPSTREAM_FOR_ISA(isa_, interpret_down)(code_.instructions.data(), slots, slot_count, steps,
                                             static_cast<int>(streams), down,
                                             static_cast<int>(nest_.sizes[0]));
    for (std::size_t i = 0; i < streams; ++i) steps[i].data += down * steps[i].stride;
    rows -= down;
  }
  SLIPSTREAM_FOR_ISA(isa_, interpret_rows)(code_.instructions.data(), workspace.slots, steps,
                                           static_cast<int>(streams), rows,
                                           static_cast<int>(nest_.sizes[0]));
}

void Loop::operator()(std::byte* const* data, std::int64_t begin, std::int64_t end) const {
  if (code_.domain != Format::Float) return run_wide_loop(code_, nest_, data, begin, end);
  Workspace workspace;
  constexpr int kCacheLineBits = 512;
  void* scratch = __builtin_alloca_with_align(scratch_floats_ * kFloat, kCacheLineBits);
  prepare(workspace, static_cast<float*>(scratch));
  const std::size_t rank = nest_.sizes.size();
  if (rank == 1 && begin == 0 && end <= block_columns_) return run_block(workspace, data, 1, end);

  const std::size_t streams = nest_.streams.size();
  std::array<std::int64_t, kMaxRank> index = {};
  std::byte* at[kMaxStreams];
  std::copy_n(data, streams, at);
  const auto move = [&](std::size_t dim, std::int64_t distance) {
    index[dim] += distance;
    for (std::size_t i = 0; i < streams; ++i) at[i] += distance * nest_.streams[i].strides[dim];
  };
  std::int64_t rest = begin;
  for (std::size_t dim = 0; rest != 0; ++dim) {
    const std::int64_t size = nest_.sizes[dim];
    move(dim, rest < size ? rest : rest % size);
    rest = rest < size ? 0 : rest / size;
  }

  const std::int64_t width = nest_.sizes[0];
  for (std::int64_t left = end - begin;;) {
    const std::int64_t columns = std::min({width - index[0], left, block_columns_});
    const bool whole_rows = columns == width && rank > 1;
    std::int64_t rows = 1;
    if (whole_rows && (block_rows_ > 1 || has_plain_rows_)) {
      rows = std::min(has_plain_rows_ ? left : block_rows_, nest_.sizes[1] - index[1]);
      if (rows * width > left) rows = left / width;
    }
    if (whole_rows && has_plain_rows_) {
      run_rows(workspace, at, rows);
    } else {
      run_block(workspace, at, rows, columns);
    }
    left -= rows * columns;
    if (left == 0) return;
    std::size_t dim = whole_rows ? 1 : 0;
    move(dim, whole_rows ? rows : columns);
    for (; index[dim] == nest_.sizes[dim]; ++dim) {
      move(dim, -index[dim]);
      move(dim + 1, 1);
    }
  }
}

}  // namespace slipstream::kernels
