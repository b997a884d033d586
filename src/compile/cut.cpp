// From a graph and its marks to tasks and their pieces. A task waits where the program says, and
// also before any node that touches what an unfinished task makes, writes or reads. So whatever the
// schedule, each node sees what it would in program order.
#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "compile/pipeline.h"
#include "compile/schedule.h"
#include "compile/split.h"
#include "runtime/fork/tasks.h"

namespace slipstream::compile {
namespace {

using Op = runtime::Instruction::Op;

// The nodes of one piece, up to the next.
struct NodeRange {
  std::size_t first = 0;
  std::int32_t task = 0;
  bool writes_older = false;  // each of its nodes writes to what an earlier piece made
};

class Cutter {
 public:
  Cutter(const ir::Graph& graph, const ir::Outline& outline, bool profiled)
      : graph_(graph),
        outline_(outline),
        profiled_(profiled),
        piece_of_(graph.values.size(), kNone) {}

  runtime::Tasks cut(const Planner& planner) && {
    result_.spans = outline_.spans;
    open_task("");
    auto mark = outline_.marks.begin();
    for (std::size_t node = 0; node <= graph_.nodes.size(); ++node) {
      for (; mark != outline_.marks.end() && mark->node == node; ++mark) add_mark(*mark);
      if (node < graph_.nodes.size()) add_node(node);
    }
    plan_pieces(planner);
    return std::move(result_);
  }

 private:
  struct Progress {
    bool open = true;  // it is the current task, or one that the current task descends from
    std::int32_t joined_by = kNone;
  };

  struct Memory {
    std::int32_t made_by = kNone;  // a piece
    std::int32_t writer = kNone;   // a task, as the readers since that write are
    std::vector<std::int32_t> readers;
  };

  void open_task(const std::string& name) {
    stack_.push_back(static_cast<std::int32_t>(progress_.size()));
    progress_.emplace_back();
    result_.tasks.push_back({name});
  }

  void emit(Op op, std::int32_t operand) {
    result_.tasks[stack_.back()].instructions.push_back({op, operand});
    in_piece_ = op == Op::Run;
  }

  void add_mark(const ir::Mark& mark) {
    const ir::Span& span = (*outline_.spans)[mark.span];
    const bool is_task = span.kind == ir::Span::Kind::Task;
    if (mark.kind == ir::Mark::Kind::Wait) {
      // A task from an earlier stretch has ended.
      const auto task = task_of_span_.find(mark.span);
      if (task != task_of_span_.end()) wait_for(task->second);
    } else if (mark.kind == ir::Mark::Kind::Begin) {
      if (is_task) {
        emit(Op::Fork, task_of_span_[mark.span] = static_cast<std::int32_t>(progress_.size()));
        open_task(span.name);
      }
      if (profiled_) emit(Op::Begin, mark.span);
    } else {
      if (profiled_) emit(Op::End, mark.span);
      if (!is_task) return;
      progress_[stack_.back()].open = false;
      stack_.pop_back();
      in_piece_ = false;
    }
  }

  // Does nothing if all that the task has done so far is known to precede this point.
  void wait_for(std::int32_t task) {
    if (task == kNone) return;
    for (std::int32_t link = task; link != kNone; link = progress_[link].joined_by) {
      if (progress_[link].open) return;
    }
    progress_[task].joined_by = stack_.back();
    emit(Op::Wait, task);
  }

  void wait_for_operands(const ir::Node& node) {
    node.for_each_read(graph_, [&](ir::ValueId id) {
      if (piece_of_[id] != kNone) wait_for(ranges_[piece_of_[id]].task);
      if (graph_[id].kind == ir::ValueKind::Tensor) wait_for(memories_[graph_[id].storage].writer);
    });
    for (const ir::ValueId id : node.writes) {
      for (const std::int32_t reader : memories_[graph_[id].storage].readers) wait_for(reader);
    }
  }

  void add_node(std::size_t index) {
    const ir::Node& node = graph_.nodes[index];
    const std::int32_t task = stack_.back();
    wait_for_operands(node);
    // A plan writes only to memory that it made, so any other write is a piece apart.
    const bool writes_older = std::ranges::any_of(node.writes, [&](ir::ValueId id) {
      return !in_piece_ || ranges_.back().writes_older ||
             memories_[graph_[id].storage].made_by != std::ssize(ranges_) - 1;
    });
    const bool is_check = node.kind == ir::NodeKind::Check;  // it stays with its operator
    if (!in_piece_ || (!is_check && writes_older != ranges_.back().writes_older)) {
      emit(Op::Run, static_cast<std::int32_t>(ranges_.size()));
      ranges_.push_back({index, task, writes_older});
    }

    const auto piece = static_cast<std::int32_t>(ranges_.size() - 1);
    node.for_each_read(graph_, [&](ir::ValueId id) {
      if (graph_[id].kind != ir::ValueKind::Tensor) return;
      std::vector<std::int32_t>& readers = memories_[graph_[id].storage].readers;
      if (readers.empty() || readers.back() != task) readers.push_back(task);
    });
    for (const ir::ValueId id : node.writes) {
      Memory& memory = memories_[graph_[id].storage];
      memory.writer = task;
      memory.readers.clear();
    }
    for (const ir::ValueId output : node.outputs) {
      graph_.for_each_leaf(output, [&](ir::ValueId id) {
        if (graph_[id].kind != ir::ValueKind::Constant) piece_of_[id] = piece;
        if (graph_[id].kind != ir::ValueKind::Tensor) return;
        memories_.try_emplace(graph_[id].storage, Memory{.made_by = piece});
      });
    }
  }

  void plan_pieces(const Planner& planner) {
    std::vector<std::size_t> starts;
    std::ranges::transform(ranges_, std::back_inserter(starts), &NodeRange::first);
    Split parts = split(graph_, starts);
    result_.inputs = graph_.inputs.size();
    result_.outputs = std::move(parts.outputs);
    result_.readers = std::move(parts.readers);
    for (std::size_t index = 0; index < ranges_.size(); ++index) {
      auto& [graph, inputs, first_output] = parts.pieces[index];
      result_.pieces.push_back({ranges_[index].writes_older
                                    ? runtime::make_boxed(std::move(graph), false)
                                    : planner(std::move(graph)),
                                std::move(inputs), first_output});
    }
  }

  const ir::Graph& graph_;
  const ir::Outline& outline_;
  bool profiled_;
  runtime::Tasks result_;
  std::vector<NodeRange> ranges_;
  bool in_piece_ = false;            // whether the next node may join the last range
  std::vector<std::int32_t> stack_;  // the open tasks
  std::vector<Progress> progress_;   // for each task
  std::unordered_map<ir::SpanId, std::int32_t> task_of_span_;
  std::unordered_map<std::int32_t, Memory> memories_;  // for each storage
  std::vector<std::int32_t> piece_of_;                 // for each tensor that a node makes
};

}  // namespace

std::unique_ptr<runtime::Program> plan_tasks(ir::Graph graph, const ir::Outline& outline,
                                             const Planner& planner) {
  const auto is_of_task = [&](const ir::Mark& mark) {
    return (*outline.spans)[mark.span].kind == ir::Span::Kind::Task;
  };
  const auto forks = [&](const ir::Mark& mark) {
    return mark.kind == ir::Mark::Kind::Begin && is_of_task(mark);
  };
  runtime::Tasks profiled = Cutter(graph, outline, true).cut(planner);
  if (std::ranges::all_of(outline.marks, is_of_task)) {
    return runtime::make_program(std::move(profiled));
  }
  std::unique_ptr<runtime::Program> plain;
  if (std::ranges::any_of(outline.marks, forks)) {
    plain = runtime::make_program(Cutter(graph, outline, false).cut(planner));
  } else {
    plain = planner(std::move(graph));
  }
  return runtime::make_alternatives(std::move(plain), std::move(profiled));
}

}  // namespace slipstream::compile
