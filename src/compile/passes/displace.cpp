// In `x[edges[0]] - x[edges[1]]`, the rows that are gathered need not be copied. The lookup only
// says where each lies, and the loop reads it there. A loop writes the rows of a scatter likewise.
#include <algorithm>
#include <optional>
#include <utility>

#include "compile/passes.h"
#include "kernels/parallel.h"

namespace slipstream::compile {
namespace {

using kernels::Lookup;
using kernels::Op;

// Shorter rows are faster copied together, to fill the vectors. Fewer are not worth the planning.
constexpr std::int64_t kShortestDisplacedRow = 64;
constexpr std::int64_t kFewestDisplaced = 4096;
constexpr std::size_t kFarthestLoop = 32;

// Whether it takes all of a buffer's elements in order.
bool is_whole(const Kernel& kernel, const Access& access, const Buffer& buffer) {
  return access.offset == 0 && access.is_adjacent() &&
         kernel.elements * info(access.format).size == buffer.bytes;
}

bool can_go_by_rows(const Kernel& loop) {
  const auto& work = std::get<LoopWork>(loop.work);
  Cuts cuts;
  if (loop.operands.size() > kernels::kMaxStreams || work.terms.size() > kernels::kMaxTerms ||
      !std::ranges::all_of(loop.operands, [&](const Access& access) { return cuts.add(access); }))
    return false;
  kernels::LoopNest nest = nest_for(loop.operands, cuts);
  return nest.sizes[0] * info(work.domain).size >= kShortestDisplacedRow &&
         std::ranges::all_of(work.terms, [&](const kernels::Term& term) {
           return term.op > Op::Store || lies_in_rows(nest.streams[term.stream], work.domain);
         });
}

class Displacer {
 public:
  explicit Displacer(Schedule& schedule)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        is_private_(schedule.private_buffers()),
        uses_(schedule.buffers.size()) {
    for (const Kernel& kernel : kernels_) {
      for (const Access& access : kernel.operands) {
        if (access.buffer != kNone) ++uses_[access.buffer];
      }
    }
  }

  void run() {
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      if (!is_worth_displacing(kernels_[index])) continue;
      const Access& dense = dense_of(kernels_[index]);
      // Only the lookup and one loop may use it.
      if (!is_private_[dense.buffer] || uses_[dense.buffer] != 2 ||
          !is_whole(kernels_[index], dense, schedule_.buffers[dense.buffer]))
        continue;
      kernels_[index].scatters() ? displace_scatter(index) : displace_gather(index);
    }
  }

  static bool is_worth_displacing(const Kernel& kernel) {
    const auto* lookup = std::get_if<Lookup>(&kernel.work);
    return lookup != nullptr && lookup->bytes >= kShortestDisplacedRow && lookup->pieces > 1 &&
           kernel.elements >= kFewestDisplaced;
  }

 private:
  static const Access& dense_of(const Kernel& lookup) {
    return lookup.operands[1 + std::get<Lookup>(lookup.work).indices];
  }

  // The loop's operand for the dense array, if it can have one for the table in its place.
  [[nodiscard]] std::optional<int> stream_of(const Kernel& loop, BufferId dense) const {
    const auto* work = std::get_if<LoopWork>(&loop.work);
    const auto found = std::ranges::find(loop.operands, dense, &Access::buffer);
    if (work == nullptr || !work->nest.regions.empty() || found == loop.operands.end() ||
        !is_whole(loop, *found, schedule_.buffers[dense]))
      return std::nullopt;
    return static_cast<int>(found - loop.operands.begin());
  }

  [[nodiscard]] bool touches(const Kernel& kernel, const Access& access, bool by_writing) const {
    bool found = false;
    schedule_.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      found |= storage == schedule_.storage_of(access) && (written || !by_writing);
    });
    return found;
  }

  // Gives the loop a read of the displacements, and returns its way to the table.
  static Access displaced(Kernel& loop, kernels::Format format, const Kernel& lookup) {
    const auto& shape = std::get<Lookup>(lookup.work);
    const std::int64_t item = info(format).size;
    const std::int64_t row = shape.bytes / item;
    const Access& table = lookup.operands[0];
    const int displacements = add_read(
        loop, {dense_of(lookup).buffer, kernels::Format::Int64, 0, {{row, 0}, {shape.pieces, 8}}});
    return {table.buffer, format, table.offset, {{row, item}, {shape.pieces, 0}}, displacements};
  }

  // The buffer of the dense array becomes that of the displacements.
  void only_locate(Kernel& lookup) {
    auto& shape = std::get<Lookup>(lookup.work);
    shape.move = Lookup::Move::Locate;
    shape.bytes = sizeof(std::int64_t);
    const BufferId buffer = dense_of(lookup).buffer;
    lookup.elements = shape.pieces;
    lookup.read_count = 1 + shape.indices;
    lookup.operands.resize(lookup.read_count);
    lookup.operands.push_back({buffer, kernels::Format::Int64, 0, {{shape.pieces, shape.bytes}}});
    schedule_.buffers[buffer].value = kNone;
    schedule_.buffers[buffer].bytes = shape.pieces * shape.bytes;
  }

  void displace_gather(std::size_t index) {
    Kernel& lookup = kernels_[index];
    const std::size_t end = std::min(kernels_.size(), index + kFarthestLoop);
    for (std::size_t next = index + 1; next < end; ++next) {
      if (touches(kernels_[next], lookup.operands[0], true)) return;
      const std::optional<int> stream = stream_of(kernels_[next], dense_of(lookup).buffer);
      if (!stream) continue;
      Kernel loop = kernels_[next];
      const Access table = displaced(loop, loop.operands[*stream].format, lookup);
      loop.operands[*stream] = table;
      if (std::cmp_greater_equal(*stream, kernels_[next].read_count) || !can_go_by_rows(loop))
        return;
      kernels_[next] = std::move(loop);
      return only_locate(lookup);
    }
  }

  // The loop then runs on one thread, so with several it is better left apart.
  void displace_scatter(std::size_t index) {
    if (index == 0 || kernels::thread_count() > 1) return;
    Kernel& lookup = kernels_[index];
    Kernel loop = kernels_[index - 1];
    const std::optional<int> stream = stream_of(loop, dense_of(lookup).buffer);
    if (!stream || loop.writes().size() != 1 || std::cmp_less(*stream, loop.read_count) ||
        touches(loop, lookup.operands[0], false) ||
        loop.operands.back().format != dense_of(lookup).format)
      return;
    const Access table = displaced(loop, loop.operands.back().format, lookup);
    if (std::get<Lookup>(lookup.work).move == Lookup::Move::Add) {
      const int old = add_read(loop, table);
      std::vector<kernels::Term>& terms = std::get<LoopWork>(loop.work).terms;
      kernels::Term store = terms.back();
      const auto load = static_cast<int>(terms.size()) - 1;
      terms.back() = {.op = Op::Load, .stream = old, .overwritten_by = store.stream};
      terms.push_back({.op = Op::Add, .arguments = {load, store.arguments[0]}});
      store.arguments[0] = load + 1;
      terms.push_back(store);
    }
    loop.operands.back() = table;
    if (!can_go_by_rows(loop)) return;
    only_locate(lookup);
    loop.nodes.append(lookup.nodes);
    kernels_[index - 1] = std::exchange(lookup, std::move(loop));
  }

  Schedule& schedule_;
  std::vector<Kernel>& kernels_;
  std::vector<bool> is_private_;  // for each buffer
  std::vector<int> uses_;         // for each buffer, as an operand
};

}  // namespace

void displace(Schedule& schedule) {
  if (std::ranges::any_of(schedule.kernels, Displacer::is_worth_displacing))
    Displacer(schedule).run();
}

}  // namespace slipstream::compile
