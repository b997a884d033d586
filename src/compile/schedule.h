// The form between a graph and a plan: kernels that read and write buffers through strides.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "compile/storages.h"
#include "ir/graph.h"
#include "kernels/attention.h"
#include "kernels/convolution.h"
#include "kernels/loop.h"
#include "kernels/matmul.h"
#include "kernels/reduce.h"
#include "kernels/routine.h"
#include "runtime/plan.h"

namespace slipstream::compile {

using BufferId = std::int32_t;
inline constexpr std::int32_t kNone = -1;
inline constexpr std::int64_t kFloatBytes = sizeof(float);

// Memory that starts at the first element of one tensor, and that all its views share.
struct Buffer {
  ir::ValueId value = kNone;  // none for an intermediate result within one operator
  std::int32_t storage = 0;   // buffers overlap only if this is the same
  std::int64_t bytes = 0;
  bool given = false;  // an input, a constant or the result of a boxed call; not ours to place
};

struct Extent {
  std::int64_t size;
  std::int64_t stride;  // in bytes
  bool operator==(const Extent&) const = default;
};

// Where a kernel finds its i-th element. Extents come innermost first, none has size 1, and
// neighbours that could be one are, so two accesses that go the same way are equal whatever the
// shapes that they came from.
struct Access {
  BufferId buffer = kNone;
  kernels::Format format = kernels::Format::Float;
  std::int64_t offset = 0;  // in bytes
  c10::SmallVector<Extent, 3> extents;
  int displaced_by = kNone;  // as in kernels::Stream

  bool operator==(const Access&) const = default;

  void add_outer(Extent extent) {
    if (extent.size == 1) return;
    if (!extents.empty() && extents.back().size * extents.back().stride == extent.stride) {
      extents.back().size *= extent.size;
    } else {
      extents.push_back(extent);
    }
  }

  [[nodiscard]] bool is_adjacent(std::int64_t item_size) const {
    return extents.empty() || (extents.size() == 1 && extents[0].stride == item_size);
  }

  [[nodiscard]] bool is_adjacent() const { return is_adjacent(info(format).size); }

  [[nodiscard]] bool is_adjacent_floats() const {
    return format == kernels::Format::Float && is_adjacent(sizeof(float));
  }
};

// The element counts at which some access jumps, in rising order. Accesses can share a loop nest
// if each count divides the next.
class Cuts {
 public:
  bool add(const Access& access);  // false if there is no such nest
  [[nodiscard]] std::span<const std::int64_t> counts() const { return {counts_.data(), size_}; }

 private:
  std::array<std::int64_t, kernels::kMaxRank> counts_ = {};
  std::size_t size_ = 0;
};

// A call through the dispatcher. It has no operands: it works on the node's tensors.
struct BoxedWork {
  std::size_t node = 0;
  bool is_view = false;  // touches no element, and is needed only if one of its tensors is
};

// One operation on each element, before fusion. Load stands for a copy.
struct PointwiseWork {
  kernels::Op op = kernels::Op::Load;
  kernels::Format domain = kernels::Format::Float;  // what it computes in
  std::array<double, 3> constants = {};             // for the operands that have no buffer
  bool is_piece = false;  // one of the disjoint parts in which its buffer is first written
};

// Many operations on each element, after fusion. Its streams are the kernel's operands.
struct LoopWork {
  std::vector<kernels::Term> terms;
  kernels::Format domain = kernels::Format::Float;
  kernels::LoopNest nest;  // only if it has regions; otherwise the operands tell

  // Renumbers the streams from `first` on.
  void shift_streams(int first, int by);
};

using runtime::NumberWork;
using ReduceWork = kernels::ReduceShape;

struct Kernel {
  std::variant<BoxedWork, NumberWork, PointwiseWork, LoopWork, ReduceWork, kernels::Lookup,
               kernels::MatmulShape, kernels::AttentionShape, kernels::ConvolutionShape,
               kernels::Routine>
      work;
  std::int64_t elements = 0;     // those it writes or, for a reduction, reads
  std::vector<Access> operands;  // what it reads, in its kernel's order, then what it writes
  std::size_t read_count = 0;
  c10::SmallVector<std::size_t, 1> nodes;  // those whose work it does, for profiles

  [[nodiscard]] std::span<const Access> reads() const { return {operands.data(), read_count}; }
  [[nodiscard]] std::span<const Access> writes() const {
    return std::span(operands).subspan(read_count);
  }

  // Whether it leaves the plan for data on which its operator raises.
  [[nodiscard]] bool checks_data() const {
    const auto* routine = std::get_if<kernels::Routine>(&work);
    return std::holds_alternative<kernels::Lookup>(work) ||
           (routine != nullptr && kernels::may_fail(*routine));
  }

  // A lookup reads its table, its indices, and if it scatters its dense array. It writes what is
  // left. A loop scatters through its last operand.
  [[nodiscard]] bool scatters() const {
    const auto* lookup = std::get_if<kernels::Lookup>(&work);
    if (lookup != nullptr) return lookup->scatters();
    return !operands.empty() && operands.back().displaced_by != kNone;
  }

  // The most equal parts that it can be cut into; zero if it cannot be in a band.
  [[nodiscard]] std::int64_t most_parts() const {
    if (const auto* reduce = std::get_if<ReduceWork>(&work)) return reduce->lines.outer;
    if (const auto* lookup = std::get_if<kernels::Lookup>(&work)) return lookup->pieces;
    return std::holds_alternative<LoopWork>(work) ? elements : 0;
  }
};

// Returns the stream by which a loop reads that, which it adds after the others if it is new.
int add_read(Kernel& loop, const Access& source);

// The nest in which a loop goes through these accesses, with a dimension for each cut.
kernels::LoopNest nest_for(std::span<const Access> accesses, const Cuts& cuts);

struct Schedule {
  ir::Graph graph;
  Storages storages;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  // For each value, whether it must exist as an at::Tensor. Set by `fuse`.
  std::vector<bool> needs_tensor;

  [[nodiscard]] std::int32_t storage_of(const Access& access) const {
    return buffers[access.buffer].storage;
  }

  // Memory for an intermediate result.
  BufferId add_buffer(std::int64_t bytes) {
    buffers.push_back({kNone, static_cast<std::int32_t>(storages.size()), bytes});
    storages.emplace_back();
    return static_cast<BufferId>(buffers.size() - 1);
  }

  // For each buffer, whether only kernels see it. A pass may then lay it out anew, or drop it.
  [[nodiscard]] std::vector<bool> private_buffers() const;

  [[nodiscard]] bool writes_outside(const Kernel& kernel) const {
    return std::ranges::any_of(kernel.writes(), [&](const Access& access) {
      return storages[storage_of(access)].outside;
    });
  }

  // Calls `visit(storage, written)` for all memory whose elements the kernel touches.
  template <class Visit>
  void for_each_storage(const Kernel& kernel, Visit visit) const {
    for (std::size_t i = 0; i < kernel.operands.size(); ++i) {
      if (kernel.operands[i].buffer != kNone)
        visit(storage_of(kernel.operands[i]), i >= kernel.read_count);
    }
    const auto* boxed = std::get_if<BoxedWork>(&kernel.work);
    if (boxed == nullptr || boxed->is_view) return;
    const ir::Node& node = graph.nodes[boxed->node];
    node.for_each_read(graph, [&](ir::ValueId id) {
      if (is_tensor(graph[id])) visit(graph[id].storage, false);
    });
    for (const ir::ValueId id : node.writes) visit(graph[id].storage, true);
  }
};

// Neighbouring kernels that run as one step: a product and the loop that is its epilogue, or loops,
// reductions and lookups in a band. A band cuts each of its kernels into `rows` equal parts, and a
// part depends only on the same part of the kernels before it.
struct Group {
  std::size_t first = 0;
  std::size_t count = 1;
  std::int64_t rows = 0;
  std::int64_t lag = 0;  // as in runtime::BandStep
};

}  // namespace slipstream::compile
