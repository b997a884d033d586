// Cuts a loop nest into blocks, and shows each block to the machine as plain arrays.
#include "kernels/loop.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

namespace slipstream::kernels {
namespace {

using std::int64_t;

// The machine counts bytes in an int.
constexpr int64_t kLongestBlock = int64_t{1} << 27;

// The staged copies of a loop share about this much of the first-level cache.
constexpr int64_t kStagedBudget = 16384;
constexpr int64_t kSmallestStaged = 1024;
constexpr int64_t kLargestStaged = 4096;
// Each call stages again a short row that all others share, so flat blocks are smaller.
constexpr int64_t kLargestFlat = 2048;
// Each element of a transposed operand has a cache line of its own, which the next rows use too.
constexpr int64_t kTransposedColumns = 128;

// Rows shorter than this are always staged several at a time, to fill the accumulator.
constexpr int64_t kShortRow = 32;

// An array of this many bytes is taken not to be in the nearer caches.
constexpr int64_t kLargeArray = int64_t{1} << 20;

// A smaller loop would take many runs to repay the making of machine code, and a page for it.
constexpr int64_t kFewestGenerated = 4096;
// It takes about as long to start a row as to stage this many bytes.
constexpr int64_t kBytesWorthARow = 128;
// Rows with gaps between them would be staged one by one, which gains only if they fill no vector.
constexpr int64_t kShortestGappedRow = 32;
// The cells of this many rows are done together, so that they find their rows in cache.
constexpr int64_t kCellRows = 16;

constexpr int64_t kTemporaryBytes = kAccumulatorVectors * kMaxVectorBytes;
constexpr int64_t kUniformBytes = 2 * kMaxVectorBytes;
constexpr int kMaxSlots = kMaxStreams + kMaxTerms;
static_assert(kMaxSlots <= 256, "an instruction names a slot in a byte");

int64_t bytes_in(const Stream& stream, const LoopNest& nest) {
  int64_t bytes = 0;
  for (std::size_t dim = 0; dim < nest.sizes.size(); ++dim) {
    bytes = std::max(bytes, nest.sizes[dim] * stream.strides[dim]);
  }
  return bytes;
}

bool has(std::uint32_t set, std::size_t stream) { return (set >> stream & 1) != 0; }

// Whether it moves rows of a format that the machine would widen and narrow again.
bool is_narrow_copy(const Code& code, const LoopNest& nest) {
  const Format format = nest.streams[0].format;
  const auto is_alike = [&](const Stream& stream) {
    return stream.format == format && stream.strides[0] == info(format).size;
  };
  return format != code.domain && format != Format::Bool && code.instructions.size() == 3 &&
         code.loaded == 1 && nest.streams.size() == 2 && nest.regions.empty() &&
         std::ranges::all_of(nest.streams, is_alike);
}

}  // namespace

bool lies_in_rows(const Stream& stream, Format domain) {
  return stream.format == domain &&
         (stream.strides[0] == 0 || stream.strides[0] == info(domain).size);
}

// Left uninitialised: a small loop uses very little of it.
struct Loop::Workspace {
  Slot slots[kMaxSlots];
  x86::Rows rows;
  std::byte* const* data;
  // Where the patch starts, in the nest and in each stream.
  std::array<int64_t, kMaxRank> index;
  std::byte* at[kMaxStreams];
  Stage stages[kMaxStreams];
  std::byte* copies[kMaxStreams];
  // What each copy holds, so that a broadcast stream is not staged again for every block.
  const std::byte* staged_from[kMaxStreams];
  int64_t mapped_strides[kMaxStreams];  // between the rows of what a slot points to
  int64_t staged_rows;
  int64_t staged_columns;
};

Loop::Loop(Isa isa, Code code, LoopNest nest)
    : isa_(isa),
      machine_(&SLIPSTREAM_FOR_ISA(isa, machine_for)(code.domain)),
      code_(std::move(code)),
      nest_(std::move(nest)),
      item_(info(code_.domain).size),
      lanes_(machine_->vector_bytes / item_),
      block_columns_(kLongestBlock) {
  if (is_narrow_copy(code_, nest_)) {
    walk_ = Walk::Copy;
    routes_.fill(Route::Unused);
    return;
  }
  std::erase_if(nest_.regions,
                [&](const Region& region) { return !has(code_.loaded, region.stream); });
  // Staging a repeated number may spill into the rows after its own.
  std::ranges::sort(nest_.regions, {}, [](const Region& region) { return region.begin[1]; });
  const bool generates = isa >= Isa::Avx2 &&
                         std::reduce(nest_.sizes.begin(), nest_.sizes.end(), int64_t{1},
                                     std::multiplies()) >= kFewestGenerated &&
                         x86::can_generate(code_);
  if (nest_.sizes.size() > 1) walk_ = choose_walk(generates);
  choose_routes();
  choose_blocks();
  if (!generates) return;
  x86::Streams streams;
  for (int i = 0; i < code_.streams; ++i) {
    if (routes_[i] == Route::Uniform) streams.repeated |= 1U << i;
    const int by = nest_.streams[i].displaced_by;
    if (by >= 0 && nest_.streams[by].strides[1] != 0) streams.displaced |= 1U << i;
  }
  generated_ = x86::Generated(code_, streams);
}

// False unless each stream is read where it lies, or is the same in all rows of a cell.
bool Loop::cut_into_cells() {
  std::uint32_t mapped = 0;
  for (const Region& region : nest_.regions) {
    const bool is_adjacent = region.strides[0] == item_ || region.end[0] - region.begin[0] == 1;
    if (region.strides[1] != 0 &&
        (!is_adjacent || nest_.streams[region.stream].format != code_.domain))
      return false;
    mapped |= 1U << region.stream;
    for (const int dim : {0, 1}) cell_ends_[dim].push_back(region.end[dim]);
  }
  for (int i = 0; i < code_.streams; ++i) {
    const Stream& stream = nest_.streams[i];
    if (!has(mapped, i) && stream.strides[1] != 0 && !lies_in_rows(stream, code_.domain))
      return false;
  }
  for (std::vector<int64_t>& ends : cell_ends_) {
    std::ranges::sort(ends);
    ends.erase(std::ranges::unique(ends).begin(), ends.end());
  }
  return nest_.sizes[0] * item_ >= kBytesWorthARow * std::ssize(cell_ends_[0]);
}

Loop::Walk Loop::choose_walk(bool generates) {
  if (std::ranges::any_of(nest_.streams, [](const Stream& s) { return s.displaced_by >= 0; }))
    return Walk::Plain;
  if (generates && !nest_.regions.empty() && cut_into_cells()) return Walk::Cells;
  // Rows that lie a multiple of this apart would all fall in a few sets of the cache.
  constexpr int64_t kCriticalStride = 2048;
  const int64_t row = nest_.sizes[0] * item_;
  const int64_t accumulator = kAccumulatorVectors * machine_->vector_bytes;
  const auto goes_down = [&](const Stream& stream) {
    const int64_t step = stream.strides[1];
    return stream.format == code_.domain &&
           (stream.strides[0] == item_
                ? step == 0 || (step % kCriticalStride != 0 && std::abs(step) < kLongestBlock)
                : stream.strides[0] == 0 && step == 0);
  };
  if (!generates && machine_->interpret_down != nullptr && row % machine_->vector_bytes == 0 &&
      row < accumulator && nest_.sizes[1] >= kAccumulatorVectors && nest_.regions.empty() &&
      std::ranges::all_of(nest_.streams, goes_down)) {
    return Walk::Down;
  }
  const auto has_gaps = [&](const Stream& stream) {
    return stream.format == code_.domain && stream.strides[0] == item_ && stream.strides[1] != 0 &&
           stream.strides[1] != row;
  };
  const auto is_at_hand = [&](const Stream& stream) { return lies_in_rows(stream, code_.domain); };
  const bool has_any_gaps = std::ranges::any_of(nest_.streams, has_gaps);
  if (generates && nest_.regions.empty() && std::ranges::all_of(nest_.streams, is_at_hand) &&
      row >= (has_any_gaps ? kShortestGappedRow : kBytesWorthARow))
    return Walk::Plain;
  const bool gains = nest_.regions.empty()
                         ? row < accumulator && nest_.sizes[1] >= kAccumulatorVectors
                         : 2 * row <= kLargestStaged;
  const bool is_flat = nest_.sizes[0] < kShortRow || (gains && !has_any_gaps);
  return is_flat ? Walk::Flat : Walk::Rows;
}

void Loop::choose_routes() {
  std::uint32_t mapped = 0;
  for (const Region& region : nest_.regions) mapped |= 1U << region.stream;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const Stream& stream = nest_.streams[i];
    const auto advances_by = [&](int64_t stride) {
      return stream.strides[0] == stride &&
             (walk_ != Walk::Flat || stream.strides[1] == nest_.sizes[0] * stride);
    };
    if (!has(code_.loaded | code_.stored, i)) {
      routes_[i] = Route::Unused;
    } else if (has(mapped, i)) {
      routes_[i] = Route::Mapped;
    } else if (stream.format == code_.domain && advances_by(item_)) {
      routes_[i] = Route::Direct;
      if (!stream.is_cached && bytes_in(stream, nest_) >= kLargeArray) {
        code_.instructions.insert(code_.instructions.begin(),
                                  {kPrefetch, static_cast<std::uint8_t>(i)});
      }
    } else if (!has(code_.stored, i) && advances_by(0)) {
      routes_[i] = Route::Uniform;
    } else {
      routes_[i] = Route::Staged;
      stages_stores_ |= has(code_.stored, i);
    }
  }
}

void Loop::choose_blocks() {
  int64_t copies = 0;
  bool is_plain = true;     // nothing need be staged from one row to the next
  bool is_shared = false;   // a staged row serves all others
  bool is_crossed = false;  // a staged stream lies the other way
  scratch_bytes_ = code_.temporaries * kTemporaryBytes;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const Stream& stream = nest_.streams[i];
    if (routes_[i] == Route::Uniform) {
      scratch_bytes_ += kUniformBytes;
      is_plain &= stream.format == code_.domain || stream.strides[1] == 0;
      shares_copies_ |= stream.strides[1] == 0;
    } else if (routes_[i] == Route::Staged || routes_[i] == Route::Mapped) {
      ++copies;
      const bool repeats = routes_[i] == Route::Staged && stream.strides[1] == 0;
      is_plain &= repeats;
      is_shared |= repeats;
      shares_copies_ |= repeats;
      is_crossed |= !repeats && std::abs(stream.strides[1]) < std::abs(stream.strides[0]);
    }
  }
  const int64_t width = nest_.sizes[0];
  const int64_t accumulator = kAccumulatorVectors * lanes_;
  const int64_t largest =
      walk_ == Walk::Flat && nest_.regions.empty() ? kLargestFlat : kLargestStaged;
  int64_t staged =
      std::clamp(kStagedBudget / std::max<int64_t>(copies, 1), kSmallestStaged, largest) /
      kTemporaryBytes * kTemporaryBytes / item_;
  if (walk_ == Walk::Flat) {
    block_rows_ = std::max<int64_t>(staged / width, 1);
    staged = block_rows_ * width;
  } else if (copies != 0) {
    if (is_crossed) staged = std::min(staged, kTransposedColumns);
    // In equal blocks, so that the last is not a scrap.
    const int64_t blocks = (width + staged - 1) / staged;
    staged = block_columns_ =
        ((width + blocks - 1) / blocks + accumulator - 1) / accumulator * accumulator;
  }
  // A gap keeps the copies from falling in the same sets of the cache.
  staged_bytes_ = (staged * item_ / kMaxVectorBytes + 2) * kMaxVectorBytes;
  scratch_bytes_ += copies * staged_bytes_;
  if (walk_ != Walk::Rows || nest_.sizes.size() == 1) return;
  if (is_plain) {
    walk_ = Walk::Plain;
  } else if (is_shared || is_crossed) {
    walk_ = Walk::Columns;
  }
}

[[gnu::always_inline]] inline void Loop::prepare(Workspace& workspace, std::byte* scratch) const {
  Slot* slot = workspace.slots;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const Route route = routes_[i];
    const std::int32_t mask = route == Route::Uniform ? 0 : -1;
    *slot++ = {scratch, mask, mask};
    workspace.at[i] = workspace.data[i];
    if (route == Route::Direct || route == Route::Unused) continue;
    const auto find = has(code_.stored, i) ? SLIPSTREAM_FOR_ISA(isa_, stage_out)
                                           : SLIPSTREAM_FOR_ISA(isa_, stage_in);
    workspace.stages[i] = find(nest_.streams[i].format, code_.domain);
    workspace.copies[i] = scratch;
    scratch += route == Route::Uniform ? kUniformBytes : staged_bytes_;
  }
  for (const Code::Constant& constant : code_.constants) {
    *slot++ = {const_cast<std::byte*>(constant.data()), 0, 0};
  }
  for (int i = 0; i < code_.temporaries; ++i) *slot++ = {scratch + i * kTemporaryBytes, 0, -1};
  workspace.staged_rows = workspace.staged_columns = 0;
  workspace.rows.constants = code_.constants.data();
  workspace.rows.temporaries = scratch;
}

void Loop::stage_regions(Workspace& workspace, const Block& block) const {
  const std::array<int64_t, kMaxRank>& index = workspace.index;
  const int64_t top = index[1] + block.row;
  const int64_t left = index[0] + block.column;
  for (const Region& region : nest_.regions) {
    const int64_t row = std::max(top, region.begin[1]);
    const int64_t rows = std::min(top + block.rows, region.end[1]) - row;
    if (rows <= 0) continue;
    const int64_t column = std::max(left, region.begin[0]);
    const int64_t columns = std::min(left + block.columns, region.end[0]) - column;
    bool meets = columns > 0;
    int64_t offset = region.offset + (row - region.begin[1]) * region.strides[1] +
                     (column - region.begin[0]) * region.strides[0];
    for (std::size_t dim = 2; dim < nest_.sizes.size(); ++dim) {
      meets &= region.begin[dim] <= index[dim] && index[dim] < region.end[dim];
      offset += (index[dim] - region.begin[dim]) * region.strides[dim];
    }
    if (!meets) continue;
    std::byte* from = region.source == Region::kConstant
                          ? const_cast<std::byte*>(region.constant.data())
                          : workspace.data[region.source] + offset;
    Slot& slot = workspace.slots[region.stream];
    workspace.mapped_strides[region.stream] = region.strides[1];
    if (rows == block.rows && columns == block.columns &&
        (region.strides[0] == item_ || columns == 1) &&
        nest_.streams[region.stream].format == code_.domain &&
        (rows == 1 || region.strides[1] == columns * item_)) {
      slot.data = from;
      continue;
    }
    slot.data = workspace.copies[region.stream];
    workspace.stages[region.stream](
        {from, rows, columns, region.strides[1], region.strides[0]},
        slot.data + ((row - top) * block.columns + column - left) * item_, block.columns);
  }
}

// Makes the slot of each stream that is loaded hold the block.
[[gnu::always_inline]] inline void Loop::stage(Workspace& workspace, const Block& block) const {
  const bool is_alike =
      block.rows <= workspace.staged_rows && block.columns == workspace.staged_columns;
  workspace.staged_rows = block.rows;
  workspace.staged_columns = block.columns;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    const Route route = routes_[i];
    const auto& strides = nest_.streams[i].strides;
    std::byte* from = workspace.at[i] + block.row * strides[1] + block.column * strides[0];
    if (route == Route::Direct) {
      workspace.slots[i].data = from;
      continue;
    }
    if (route > Route::Staged || has(code_.stored, i)) continue;
    if (is_alike && workspace.staged_from[i] == from) continue;
    workspace.staged_from[i] = from;
    const Patch patch = route == Route::Staged
                            ? Patch{from, block.rows, block.columns, strides[1], strides[0]}
                            : Patch{from, 1, lanes_, 0, 0};
    workspace.stages[i](patch, workspace.copies[i], patch.columns);
  }
  if (!nest_.regions.empty()) stage_regions(workspace, Block(block));
}

[[gnu::always_inline]] inline void Loop::run_generated(Workspace& workspace, int64_t rows,
                                                       int64_t length) const {
  workspace.rows.count = rows;
  workspace.rows.length = length;
  generated_(workspace.rows);
}

[[gnu::always_inline]] inline void Loop::run_block(Workspace& workspace, const Block& block) const {
  stage(workspace, block);
  const auto length = static_cast<int>(block.rows * block.columns * item_);
  if (generated_) {
    for (int i = 0; i < code_.streams; ++i) workspace.rows.steps[i] = {workspace.slots[i].data, 0};
    run_generated(workspace, 1, length);
  } else {
    machine_->interpret({code_.instructions.data(), workspace.slots, length, !code_.in_place});
  }
  if (!stages_stores_) return;
  for (std::size_t i = 0; i < nest_.streams.size(); ++i) {
    if (routes_[i] != Route::Staged || !has(code_.stored, i)) continue;
    const auto& strides = nest_.streams[i].strides;
    std::byte* to = workspace.at[i] + block.row * strides[1] + block.column * strides[0];
    workspace.stages[i]({to, block.rows, block.columns, strides[1], strides[0]},
                        workspace.copies[i], block.columns);
  }
}

[[gnu::always_inline]] inline void Loop::run_rows(Workspace& workspace, const Block& block) const {
  if (shares_copies_ || walk_ == Walk::Cells)
    stage(workspace, {block.row, block.column, 1, block.columns});
  RowStep* steps = workspace.rows.steps;
  const int streams = code_.streams;
  for (int i = 0; i < streams; ++i) {
    const Stream& stream = nest_.streams[i];
    const auto& strides = stream.strides;
    std::byte* start = workspace.at[i] + block.row * strides[1] + block.column * strides[0];
    if (stream.displaced_by >= 0) {
      const RowStep own{start, nest_.streams[stream.displaced_by].strides[1],
                        workspace.at[stream.displaced_by]};
      // One displacement may serve several rows.
      steps[i] = own.stride != 0 ? own : RowStep{own.at(0), strides[1]};
    } else if (routes_[i] == Route::Mapped) {
      steps[i] = {workspace.slots[i].data, workspace.mapped_strides[i]};
    } else if (routes_[i] == Route::Direct || (routes_[i] == Route::Uniform && strides[1] != 0)) {
      steps[i] = {start, strides[1]};
      workspace.staged_from[i] = nullptr;
    } else {
      steps[i] = {generated_ ? workspace.slots[i].data : nullptr, 0};
    }
  }
  if (generated_) return run_generated(workspace, block.rows, block.columns * item_);
  Pass pass{code_.instructions.data(), workspace.slots, static_cast<int>(block.columns * item_),
            !code_.in_place};
  const int64_t down = walk_ == Walk::Down ? block.rows - block.rows % kAccumulatorVectors : 0;
  if (down != 0) {
    Slot slots[kMaxSlots];
    std::copy_n(workspace.slots, code_.slots(), slots);
    machine_->interpret_down({pass.code, slots, pass.length, false}, code_.slots(), steps, streams,
                             down);
    for (int i = 0; i < streams; ++i) {
      if (steps[i].data != nullptr) steps[i].data = steps[i].at(down);
    }
  }
  machine_->interpret_rows(pass, steps, streams, block.rows - down);
}

void Loop::run_cells(Workspace& workspace, int64_t rows, int64_t columns) const {
  const auto room = [&](int dim, int64_t from) {
    from += workspace.index[dim];
    return *std::ranges::upper_bound(cell_ends_[dim], from) - from;
  };
  for (Block cell{}; cell.row < rows; cell.row += cell.rows) {
    cell.rows = std::min({kCellRows, rows - cell.row, room(1, cell.row)});
    for (cell.column = 0; cell.column < columns; cell.column += cell.columns) {
      cell.columns = std::min({block_columns_, columns - cell.column, room(0, cell.column)});
      run_rows(workspace, cell);
    }
  }
}

void Loop::run_patch(Workspace& workspace, int64_t rows, int64_t columns) const {
  const auto width_at = [&](int64_t column) { return std::min(block_columns_, columns - column); };
  switch (walk_) {
    case Walk::Flat:
      for (int64_t row = 0; row < rows; row += block_rows_)
        run_block(workspace, {row, 0, std::min(block_rows_, rows - row), columns});
      return;
    case Walk::Down:
    case Walk::Plain:
      for (int64_t column = 0; column < columns; column += block_columns_)
        run_rows(workspace, {0, column, rows, width_at(column)});
      return;
    case Walk::Cells: return run_cells(workspace, rows, columns);
    case Walk::Rows:
    case Walk::Columns:
      // Rows take all columns as one strip, and Columns take a block of them.
      for (int64_t first = 0, strip = walk_ == Walk::Rows ? columns : block_columns_;
           first < columns; first += strip) {
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t column = first; column < std::min(first + strip, columns);
               column += block_columns_)
            run_block(workspace, {row, column, 1, width_at(column)});
        }
      }
      return;
    case Walk::Copy:
      for (int64_t row = 0; row < rows; ++row) {
        std::memmove(workspace.at[1] + row * nest_.streams[1].strides[1],
                     workspace.at[0] + row * nest_.streams[0].strides[1],
                     columns * nest_.streams[0].strides[0]);
      }
  }
}

void Loop::operator()(std::byte* const* data, int64_t begin, int64_t end) const {
  Workspace workspace;
  workspace.data = data;
  constexpr int kCacheLineBits = 512;
  prepare(workspace,
          static_cast<std::byte*>(__builtin_alloca_with_align(scratch_bytes_, kCacheLineBits)));
  std::array<int64_t, kMaxRank>& index = workspace.index = {};
  const std::size_t rank = nest_.sizes.size();
  if (rank == 2 && begin == 0 && end == nest_.sizes[0] * nest_.sizes[1])
    return run_patch(workspace, nest_.sizes[1], nest_.sizes[0]);
  if (rank == 1 && begin == 0 && end <= block_columns_ && walk_ == Walk::Rows)
    return run_block(workspace, {0, 0, 1, end});

  const std::size_t streams = nest_.streams.size();
  const auto move = [&](std::size_t dim, int64_t distance) {
    index[dim] += distance;
    for (std::size_t i = 0; i < streams; ++i)
      workspace.at[i] += distance * nest_.streams[i].strides[dim];
  };
  int64_t rest = begin;
  for (std::size_t dim = 0; rest != 0; ++dim) {
    const int64_t size = nest_.sizes[dim];
    move(dim, rest < size ? rest : rest % size);
    rest = rest < size ? 0 : rest / size;
  }

  const int64_t width = nest_.sizes[0];
  for (int64_t left = end - begin;;) {
    const int64_t columns = std::min(width - index[0], left);
    const bool whole_rows = columns == width && rank > 1;
    int64_t rows = whole_rows ? nest_.sizes[1] - index[1] : 1;
    if (rows * columns > left) rows = left / width;
    run_patch(workspace, rows, columns);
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
