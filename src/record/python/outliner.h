// Notes where tasks, Python frames and profiler ranges begin and end among a recording's operators,
// and decides which tasks may leave program order.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/outline.h"
#include "record/python/frame.h"
#include "record/python/heap.h"
#include "trace/recording.h"

namespace slipstream::record {

class Outliner {
 public:
  explicit Outliner(Heap& heap) : heap_(heap) {}

  void enter(const Frame& frame);
  void leave();

  // `site` is the user's line that forks.
  void begin_task(Value* future, Value* callee, ir::SiteId site);
  // Ends the innermost one.
  void end_task();
  [[nodiscard]] bool in_task() const { return !tasks_.empty(); }
  [[nodiscard]] bool has_open_span() const { return in_task() || !ranges_.empty(); }
  void wait(Value* future);
  // A store that has this operand is PyTorch's own bookkeeping, and no effect of a task.
  void excuse(Value* operand) { excused_.insert(operand); }

  // `opener(*arguments)` began it, and gave `handle`.
  void begin_range(Value* handle, PyObject* opener, Values arguments);
  void end_range(Value* handle);

  // While it lives, building the handle of an open range begins that range anew.
  class Reopening {
   public:
    explicit Reopening(Outliner& outliner) : outliner_(outliner) { outliner_.swap_makers(); }
    Reopening(const Reopening&) = delete;
    Reopening& operator=(const Reopening&) = delete;
    ~Reopening() { outliner_.swap_makers(); }

   private:
    Outliner& outliner_;
  };

  // Gives the outline and the notes to the recording.
  void finish(trace::Recording& recording);

 private:
  // A callable object is told from others of its class by `receiver`.
  struct Callee {
    Value* function = nullptr;
    Value* receiver = nullptr;
  };

  struct Entry {
    ir::Span span;
    Callee callee;
    bool is_call = false;  // it is dropped unless its callee is also forked
  };

  struct OpenTask {
    ir::SpanId span;
    Value* callee;
    ir::SiteId site;
    std::size_t first_node;
    std::size_t first_store;
    std::size_t epochs;
  };

  struct OpenRange {
    ir::SpanId span;
    std::optional<ir::SpanId> task;
    PyObject* maker;
    Values parts;
  };

  ir::SpanId begin(Entry entry);
  void mark(ir::Mark::Kind kind, ir::SpanId span);
  [[nodiscard]] std::optional<ir::SpanId> current_task() const;
  bool take_for_task(const Frame& frame);
  std::optional<trace::Note> reason_for_order(const OpenTask& task);
  void swap_makers();

  Heap& heap_;
  std::vector<Entry> entries_;
  std::vector<ir::Mark> marks_;
  std::vector<std::optional<ir::SpanId>> calls_;  // for each running frame
  std::vector<OpenTask> tasks_;
  std::unordered_map<Value*, ir::SpanId> futures_;
  std::unordered_map<Value*, OpenRange> ranges_;
  std::unordered_set<Value*> excused_;
  std::vector<trace::Note> notes_;
};

}  // namespace slipstream::record
