// Puts the writes to a graph's inputs after all that may fail. A write that such a kernel depends
// on goes to a shadow of the input instead, and what it wrote is copied back at the end.
#include <algorithm>
#include <iterator>
#include <numeric>
#include <ranges>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

// An input that is not small gets a shadow only if the write covers a good part of it.
constexpr std::int64_t kLeastShareWritten = 4;
// No signal handler can run among the writes, so they end after about so many operations.
constexpr std::int64_t kLongestTail = std::int64_t{1} << 27;
constexpr std::int64_t kMultiplyAddsToAnOperation = 4;
// What waits for the writes may raise the peak of memory by a tenth, and by this.
constexpr std::int64_t kFreeBytes = std::int64_t{1} << 20;

std::int64_t operations_of(const Kernel& kernel) {
  const auto* product = std::get_if<kernels::MatmulShape>(&kernel.work);
  if (product != nullptr) return kernel.elements * (1 + (product->k / kMultiplyAddsToAnOperation));
  if (const auto* attention = std::get_if<kernels::AttentionShape>(&kernel.work))
    return kernel.elements * attention->keys;
  if (const auto* windows = std::get_if<kernels::ConvolutionShape>(&kernel.work)) {
    return kernels::Convolution(kernels::best_isa(), *windows).multiply_adds() /
           kMultiplyAddsToAnOperation;
  }
  return kernel.elements;
}

// The same bytes, as floats. It has no buffer if no loop can walk them so.
Access as_floats(const Access& access, std::int64_t item_size) {
  Access floats{.buffer = access.buffer, .offset = access.offset};
  floats.add_outer({item_size / kFloatBytes, kFloatBytes});
  for (const Extent& extent : access.extents) floats.add_outer(extent);
  if (item_size % kFloatBytes != 0 || !Cuts().add(floats)) floats.buffer = kNone;
  return floats;
}

bool may_fail(const Kernel& kernel) {
  if (const auto* boxed = std::get_if<BoxedWork>(&kernel.work)) return !boxed->is_view;
  return std::holds_alternative<NumberWork>(kernel.work) || kernel.checks_data();
}

// The storages that a set of kernels touches.
class Footprint {
 public:
  explicit Footprint(const Schedule& schedule)
      : schedule_(schedule), read_(schedule.storages.size()), written_(schedule.storages.size()) {}

  void add(const Kernel& kernel) {
    schedule_.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      (written ? written_ : read_)[storage] = true;
    });
  }

  // Whether the kernel must keep its order with any of them.
  [[nodiscard]] bool meets(const Kernel& kernel) const {
    bool any = false;
    schedule_.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      any |= written_[storage] || (written && read_[storage]);
    });
    return any;
  }

  [[nodiscard]] bool writes(std::int32_t storage) const { return written_[storage]; }

 private:
  const Schedule& schedule_;
  std::vector<bool> read_;
  std::vector<bool> written_;
};

class Deferrer {
 public:
  explicit Deferrer(Schedule& schedule)
      : schedule_(schedule),
        graph_(schedule.graph),
        buffers_(schedule.storages.size()),
        shadows_(schedule.buffers.size()) {
    for (const ir::ValueId id : graph_.inputs) {
      StorageFacts& facts = schedule_.storages[graph_[id].storage];
      facts.outside = facts.written;
      facts.escapes |= facts.outside;
    }
    for (const Buffer& buffer : schedule_.buffers) ++buffers_[buffer.storage];
  }

  std::vector<std::size_t> run() && {
    Footprint early(schedule_);
    for (const Kernel& kernel : std::views::reverse(schedule_.kernels)) {
      if (may_fail(kernel) || early.meets(kernel)) early.add(kernel);
    }
    std::vector<bool> changed(schedule_.storages.size());
    for (Kernel& kernel : std::exchange(schedule_.kernels, {})) {
      check(kernel, changed);
      redirect(kernel, early);
      schedule_.kernels.push_back(std::move(kernel));
    }
    if (!obstacles_.empty()) return std::move(obstacles_);

    const std::vector<bool> is_late = find_late();
    limit_time(is_late);
    limit_memory(is_late);
    if (!obstacles_.empty()) return std::move(obstacles_);

    std::vector<Kernel> tail;
    std::size_t index = 0;
    for (Kernel& kernel : std::exchange(schedule_.kernels, {}))
      (is_late[index++] ? tail : schedule_.kernels).push_back(std::move(kernel));
    std::ranges::move(tail, std::back_inserter(schedule_.kernels));
    for (Shadow& shadow : shadows_)
      std::ranges::move(shadow.copies_back, std::back_inserter(schedule_.kernels));
    return {};
  }

 private:
  struct Shadow {
    BufferId buffer = kNone;
    std::vector<Kernel> copies_back;
    bool is_covered = false;  // one of them takes all of it
  };

  [[nodiscard]] std::vector<bool> find_late() const {
    Footprint late(schedule_);
    std::vector<bool> is_late;
    for (const Kernel& kernel : schedule_.kernels) {
      is_late.push_back(schedule_.writes_outside(kernel) || late.meets(kernel));
      if (!is_late.back()) continue;
      TORCH_INTERNAL_ASSERT(!may_fail(kernel), "a kernel that may fail follows a write");
      late.add(kernel);
    }
    return is_late;
  }

  void limit_time(const std::vector<bool>& is_late) {
    std::int64_t operations = 0;
    for (std::size_t index = 0; index < is_late.size(); ++index) {
      const Kernel& kernel = schedule_.kernels[index];
      if (!is_late[index]) continue;
      operations += operations_of(kernel);
      if (operations <= kLongestTail || !schedule_.writes_outside(kernel)) continue;
      obstacles_.push_back(kernel.nodes[0]);
      operations = 0;
    }
  }

  // In `total += chunk.T @ chunk`, each product would wait for all the others.
  void limit_memory(const std::vector<bool>& is_late) {
    struct Life {
      std::int64_t bytes = 0;
      std::size_t first = 0;
      std::size_t last = 0;
      bool is_met = false;
      bool waits = false;  // an early kernel makes it, and a late one reads it
    };
    std::vector<Life> lives(schedule_.storages.size());
    for (const Buffer& buffer : schedule_.buffers)
      lives[buffer.storage].bytes = std::max(lives[buffer.storage].bytes, buffer.bytes);
    for (const ir::ValueId id : graph_.inputs) lives[graph_[id].storage].bytes = 0;
    const std::size_t count = is_late.size();
    for (std::size_t index = 0; index < count; ++index) {
      const auto touch = [&](std::int32_t storage, bool /*written*/) {
        Life& life = lives[storage];
        if (!std::exchange(life.is_met, true)) life.first = index;
        life.last = schedule_.storages[storage].escapes ? count - 1 : index;
        life.waits |= is_late[index] && !is_late[life.first];
      };
      schedule_.for_each_storage(schedule_.kernels[index], touch);
      const auto* boxed = std::get_if<BoxedWork>(&schedule_.kernels[index].work);
      if (boxed == nullptr || boxed->is_view) continue;
      ir::for_each_result(graph_, graph_.nodes[boxed->node], [&](ir::ValueId id) {
        if (is_tensor(graph_[id])) touch(graph_[id].storage, true);
      });
    }
    std::vector<std::int64_t> live(count + 1);
    std::vector<std::int64_t> held_after(count);
    for (const Life& life : lives) {
      if (!life.is_met) continue;
      live[life.first] += life.bytes;
      live[life.last + 1] -= life.bytes;
      if (life.waits) held_after[life.last] += life.bytes;
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    const std::int64_t peak = std::ranges::max(live);
    std::int64_t held = 0;
    const Kernel* writer = nullptr;
    for (std::size_t index = 0; index < count; held += held_after[index++]) {
      const Kernel& kernel = schedule_.kernels[index];
      if (schedule_.writes_outside(kernel)) writer = &kernel;
      if (is_late[index] || writer == nullptr ||
          live[index] + held <= peak + (peak / 10) + kFreeBytes)
        continue;
      obstacles_.push_back(writer->nodes[0]);
      held = 0;
    }
  }

  // Only a kernel can be put off, or be given a shadow. It needs the input to be the only buffer in
  // its memory.
  void check(const Kernel& kernel, std::vector<bool>& changed) {
    const bool is_boxed = std::holds_alternative<BoxedWork>(kernel.work);
    schedule_.for_each_storage(kernel, [&](std::int32_t storage, bool written) {
      if (!schedule_.storages[storage].outside) return;
      if (is_boxed ? written || changed[storage]
                   : written && (buffers_[storage] != 1 || is_selective(kernel))) {
        obstacles_.push_back(kernel.nodes[0]);
      }
      if (written && !is_boxed) changed[storage] = true;
    });
  }

  [[nodiscard]] bool is_selective(const Kernel& kernel) const {
    return kernel.scatters() || graph_.nodes[kernel.nodes[0]].is(ops::Selective);
  }

  void redirect(Kernel& kernel, const Footprint& early) {
    for (const Access& access : kernel.writes()) {
      const std::int32_t storage = schedule_.storage_of(access);
      if (!schedule_.storages[storage].outside || !early.writes(storage)) continue;
      if (shadows_[access.buffer].buffer == kNone) add_shadow(access.buffer, kernel);
      add_copy_back(access, kernel);
    }
    for (Access& access : kernel.operands) {
      if (access.buffer != kNone && shadows_[access.buffer].buffer != kNone)
        access.buffer = shadows_[access.buffer].buffer;
    }
  }

  [[nodiscard]] Access whole(BufferId buffer) const {
    Access access{buffer};
    access.add_outer({schedule_.buffers[buffer].bytes / kFloatBytes, kFloatBytes});
    return access;
  }

  // Between the same places of two buffers.
  static Kernel copy(BufferId from, const Access& to, const Kernel& writer) {
    Kernel kernel{PointwiseWork(), 1, {to, to}, 1, writer.nodes};
    kernel.operands[0].buffer = from;
    for (const Extent& extent : to.extents) kernel.elements *= extent.size;
    return kernel;
  }

  void add_shadow(BufferId input, const Kernel& writer) {
    const Buffer buffer = schedule_.buffers[input];
    const ir::TensorType& type = graph_[buffer.value].type;
    const bool is_dense =
        buffer.bytes == type.numel() * static_cast<std::int64_t>(c10::elementSize(type.dtype));
    if (!is_dense || buffer.bytes % kFloatBytes != 0 ||
        (type.numel() > runtime::kSmallShadow &&
         type.numel() > kLeastShareWritten * writer.elements)) {
      obstacles_.push_back(writer.nodes[0]);
    }
    const BufferId shadow = shadows_[input].buffer = schedule_.add_buffer(buffer.bytes);
    schedule_.kernels.push_back(copy(input, whole(shadow), writer));
  }

  // Only of what the writer covers: the rest may be another thread's, or another process's.
  void add_copy_back(const Access& written, const Kernel& writer) {
    Shadow& shadow = shadows_[written.buffer];
    if (shadow.is_covered) return;
    const Buffer& buffer = schedule_.buffers[written.buffer];
    const bool is_loop = std::holds_alternative<PointwiseWork>(writer.work);
    const auto item_size = info(written.format).size;
    shadow.is_covered = writer.elements * item_size == buffer.bytes &&
                        !std::holds_alternative<ReduceWork>(writer.work);
    const Access part = shadow.is_covered ? whole(written.buffer) : as_floats(written, item_size);
    if (shadow.is_covered) {
      shadow.copies_back.clear();
    } else if (!is_loop || part.buffer == kNone) {
      return obstacles_.push_back(writer.nodes[0]);
    }
    const auto has_it = [&](const Kernel& kernel) { return kernel.operands[1] == part; };
    if (std::ranges::none_of(shadow.copies_back, has_it))
      shadow.copies_back.push_back(copy(shadow.buffer, part, writer));
  }

  Schedule& schedule_;
  const ir::Graph& graph_;
  std::vector<int> buffers_;     // for each storage, how many lie in it
  std::vector<Shadow> shadows_;  // for each buffer
  std::vector<std::size_t> obstacles_;
};

}  // namespace

std::vector<ir::Node> defer_writes(Schedule& schedule) {
  std::vector<ir::Node> obstacles;
  for (const std::size_t node : Deferrer(schedule).run())
    obstacles.push_back(schedule.graph.nodes[node]);
  return obstacles;
}

}  // namespace slipstream::compile
