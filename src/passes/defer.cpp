// Puts the writes to a graph's inputs after all that may fail. A write that such a task depends on
// goes to a shadow of the input instead, which is copied back at the end.
#include <algorithm>
#include <iterator>
#include <ranges>

#include "passes/passes.h"

namespace slipstream::passes {
namespace {

constexpr std::int64_t kFloat = sizeof(float);
// A larger input gets a shadow only if the write covers a good part of it.
constexpr std::int64_t kSmallShadow = 4096;
constexpr std::int64_t kLeastShareWritten = 4;

bool may_fail(const Task& task) {
  if (const auto* boxed = std::get_if<BoxedWork>(&task.work)) return !boxed->is_view;
  const auto* routine = std::get_if<kernels::Routine>(&task.work);
  return std::holds_alternative<NumberWork>(task.work) ||
         (routine != nullptr && kernels::may_fail(*routine));
}

// The storages that a set of tasks touches.
class Footprint {
 public:
  explicit Footprint(const Schedule& schedule)
      : schedule_(schedule), read_(schedule.storages.size()), written_(schedule.storages.size()) {}

  void add(const Task& task) {
    schedule_.for_each_storage(task, [&](std::int32_t storage, bool written) {
      (written ? written_ : read_)[storage] = true;
    });
  }

  // Whether the task must keep its order with any of them.
  [[nodiscard]] bool meets(const Task& task) const {
    bool any = false;
    schedule_.for_each_storage(task, [&](std::int32_t storage, bool written) {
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
        shadows_(schedule.buffers.size(), kNone) {
    for (const ir::ValueId id : graph_.inputs) {
      StorageFacts& facts = schedule_.storages[graph_[id].storage];
      facts.outside = facts.written;
      facts.escapes |= facts.outside;
    }
    for (const Buffer& buffer : schedule_.buffers) ++buffers_[buffer.storage];
  }

  std::vector<std::size_t> run() && {
    Footprint early(schedule_);
    for (const Task& task : std::views::reverse(schedule_.tasks)) {
      if (may_fail(task) || early.meets(task)) early.add(task);
    }
    std::vector<bool> changed(schedule_.storages.size());
    for (Task& task : std::exchange(schedule_.tasks, {})) {
      check(task, changed);
      redirect(task, early);
      schedule_.tasks.push_back(std::move(task));
    }
    if (!obstacles_.empty()) return std::move(obstacles_);

    Footprint late(schedule_);
    std::vector<Task> tail;
    for (Task& task : std::exchange(schedule_.tasks, {})) {
      const bool is_late = schedule_.writes_outside(task) || late.meets(task);
      TORCH_INTERNAL_ASSERT(!is_late || !may_fail(task), "a task that may fail follows a write");
      if (is_late) late.add(task);
      (is_late ? tail : schedule_.tasks).push_back(std::move(task));
    }
    std::ranges::move(tail, std::back_inserter(schedule_.tasks));
    std::ranges::move(copies_back_, std::back_inserter(schedule_.tasks));
    return {};
  }

 private:
  // Only a kernel can be put off, or be given a shadow. It needs the input to be the only buffer in
  // its memory.
  void check(const Task& task, std::vector<bool>& changed) {
    const bool is_boxed = std::holds_alternative<BoxedWork>(task.work);
    schedule_.for_each_storage(task, [&](std::int32_t storage, bool written) {
      if (!schedule_.storages[storage].outside) return;
      if (is_boxed ? written || changed[storage] : written && buffers_[storage] != 1) {
        obstacles_.push_back(task.nodes[0]);
      }
      if (written && !is_boxed) changed[storage] = true;
    });
  }

  void redirect(Task& task, const Footprint& early) {
    for (const Access& access : task.writes()) {
      const std::int32_t storage = schedule_.storage_of(access);
      if (schedule_.storages[storage].outside && early.writes(storage) &&
          shadows_[access.buffer] == kNone) {
        add_shadow(access.buffer, task);
      }
    }
    for (Access& access : task.operands) {
      if (access.buffer != kNone && shadows_[access.buffer] != kNone)
        access.buffer = shadows_[access.buffer];
    }
  }

  void add_shadow(BufferId input, const Task& writer) {
    const Buffer buffer = schedule_.buffers[input];
    const ir::TensorType& type = graph_[buffer.value].type;
    const bool is_dense =
        buffer.bytes == type.numel() * static_cast<std::int64_t>(c10::elementSize(type.dtype));
    if (!is_dense || buffer.bytes % kFloat != 0 ||
        (type.numel() > kSmallShadow && type.numel() > kLeastShareWritten * writer.elements)) {
      obstacles_.push_back(writer.nodes[0]);
    }
    const auto shadow = shadows_[input] = static_cast<BufferId>(schedule_.buffers.size());
    schedule_.buffers.push_back(
        {kNone, static_cast<std::int32_t>(schedule_.storages.size()), buffer.bytes});
    schedule_.storages.emplace_back();
    const auto copy = [&](BufferId from, BufferId to) {
      Task task{PointwiseWork(), buffer.bytes / kFloat, {{from}, {to}}, 1, writer.nodes};
      for (Access& access : task.operands) access.add_outer({task.elements, kFloat});
      return task;
    };
    schedule_.tasks.push_back(copy(input, shadow));
    copies_back_.push_back(copy(shadow, input));
  }

  Schedule& schedule_;
  const ir::Graph& graph_;
  std::vector<int> buffers_;       // for each storage, how many lie in it
  std::vector<BufferId> shadows_;  // for each buffer
  std::vector<Task> copies_back_;
  std::vector<std::size_t> obstacles_;
};

}  // namespace

std::vector<std::size_t> defer_writes(Schedule& schedule) { return Deferrer(schedule).run(); }

}  // namespace slipstream::passes
