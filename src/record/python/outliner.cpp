#include "record/python/outliner.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "cpython/names.h"

namespace slipstream::record {
namespace {

using ir::Mark;
using ir::Span;

constexpr ir::SpanId kDropped = -1;

Reason reason_for(ir::Hazard::Kind hazard) {
  switch (hazard) {
    case ir::Hazard::Kind::Custom: return Reason::TaskHasEffects;
    case ir::Hazard::Kind::Draws: return Reason::TaskDraws;
    case ir::Hazard::Kind::WritesOlder: return Reason::TaskWrites;
    case ir::Hazard::Kind::Checks: return Reason::TaskReadsData;
    case ir::Hazard::Kind::OtherDevice: break;
  }
  return Reason::TaskOnDevice;
}

bool is_instance_of_python_class(const Value* value) {
  return value->has_flag(Py_TPFLAGS_HEAPTYPE) && !value->has_flag(Py_TPFLAGS_IMMUTABLETYPE);
}

// A name only labels an event, so it needs no guard.
std::string span_name(const Value* callee) {
  if (callee->real != nullptr) return cpython::event_name(callee->real);
  const auto name =
      std::ranges::find(callee->fields, offsetof(PyFunctionObject, func_name), &Field::offset);
  const bool is_named = callee->form == Form::Function && name != callee->fields.end();
  if (is_named && name->value != nullptr) return cpython::text(name->value->real);
  return callee->form == Form::Bound ? span_name(callee->parts[0])
                                     : cpython::event_name(callee->type);
}

}  // namespace

ir::SpanId Outliner::begin(Entry entry) {
  const auto span = static_cast<ir::SpanId>(entries_.size());
  entries_.push_back(std::move(entry));
  mark(Mark::Kind::Begin, span);
  return span;
}

void Outliner::mark(Mark::Kind kind, ir::SpanId span) {
  marks_.push_back({kind, span, heap_.tape().taken_nodes()});
}

std::optional<ir::SpanId> Outliner::current_task() const {
  return tasks_.empty() ? std::nullopt : std::optional(tasks_.back().span);
}

// The first frame that a task enters is its function.
bool Outliner::take_for_task(const Frame& frame) {
  if (tasks_.empty()) return false;
  Entry& task = entries_[tasks_.back().span];
  if (task.callee.function != nullptr) return false;
  task.callee.function = frame.function;
  if (is_instance_of_python_class(tasks_.back().callee) && !frame.locals.empty()) {
    task.callee.receiver = frame.locals[0];
  } else {
    task.span.name = span_name(frame.function);
  }
  return true;
}

void Outliner::enter(const Frame& frame) {
  const bool is_generator = (frame.code->code()->co_flags & CO_GENERATOR) != 0;
  // The outermost frame has the event of the compiled call.
  if (take_for_task(frame) || is_generator || calls_.empty()) {
    calls_.emplace_back();
    return;
  }
  Value* first = frame.locals.empty() ? nullptr : frame.locals[0];
  calls_.emplace_back(begin({.callee = {frame.function, first}, .is_call = true}));
}

void Outliner::leave() {
  const std::optional<ir::SpanId> span = calls_.back();
  calls_.pop_back();
  if (!span) return;
  const Mark& last = marks_.back();
  if (last.span == *span && last.node == heap_.tape().taken_nodes()) {  // nothing happened in it
    marks_.pop_back();
    entries_.pop_back();
  } else {
    mark(Mark::Kind::End, *span);
  }
}

void Outliner::begin_task(Value* future, Value* callee, ir::SiteId site) {
  const ir::SpanId span = futures_[future] = begin({.span = {.name = span_name(callee)}});
  tasks_.push_back(
      {span, callee, site, heap_.tape().taken_nodes(), heap_.stores().size(), heap_.epochs()});
}

std::optional<trace::Note> Outliner::reason_for_order(const OpenTask& task) {
  const std::string& name = entries_[task.span].span.name;
  if (const std::optional<ir::Hazard> hazard = heap_.tape().first_hazard(task.first_node)) {
    return trace::Note{reason_for(hazard->kind), hazard->op + " in " + name, task.site};
  }
  if (heap_.epochs() != task.epochs) {
    return trace::Note{Reason::TaskHasEffects, "a real call in " + name, task.site};
  }
  // Autograd's order, and so the rounding of a sum of gradients, depends on the threads.
  if (bridge::ThreadState::current().deterministic)
    return trace::Note{Reason::Deterministic, name, task.site};
  const auto is_excused = [&](Value* operand) { return excused_.contains(operand); };
  const std::vector<Store>& stores = heap_.stores();
  for (std::size_t index = task.first_store; index < stores.size(); ++index) {
    const Store& store = stores[index];
    if (std::ranges::any_of(store.operands, is_excused)) {
      // As a decorator, `record_function` keeps the handle, and more, in an older object.
      if (store.action == trace::Action::SetItem) excuse(store.operands[0]);
      continue;
    }
    return trace::Note{Reason::TaskHasEffects, "a store in " + name, task.site};
  }
  return std::nullopt;
}

void Outliner::end_task() {
  if (tasks_.empty()) {
    heap_.refuse(Reason::Diverged, "a task ended that had not begun");
    return;
  }
  const OpenTask task = tasks_.back();
  tasks_.pop_back();
  mark(Mark::Kind::End, task.span);
  if (std::optional<trace::Note> note = reason_for_order(task)) {
    notes_.push_back(*std::move(note));
  } else if (heap_.tape().taken_nodes() != task.first_node) {
    entries_[task.span].span.kind = Span::Kind::Task;
  }
}

void Outliner::wait(Value* future) {
  const auto found = futures_.find(future);
  if (found != futures_.end() && entries_[found->second].span.kind == Span::Kind::Task) {
    mark(Mark::Kind::Wait, found->second);
  }
}

void Outliner::begin_range(Value* handle, PyObject* opener, Values arguments) {
  Span span{Span::Kind::Range, cpython::text(heap_.pin(arguments[0]))};
  if (!arguments[1]->is_none()) span.arguments = cpython::text(heap_.pin(arguments[1]));
  ranges_[handle] = {begin({std::move(span)}), current_task(), opener, std::move(arguments)};
  excuse(handle);
}

void Outliner::end_range(Value* handle) {
  const auto found = ranges_.find(handle);
  if (found == ranges_.end() || found->second.task != current_task()) {
    heap_.unsupported("ending a profiler range that another call or task began", handle);
    return;
  }
  mark(Mark::Kind::End, found->second.span);
  ranges_.erase(found);
}

void Outliner::swap_makers() {
  for (auto& [handle, range] : ranges_) {
    std::swap(handle->maker, range.maker);
    std::swap(handle->parts, range.parts);
  }
}

void Outliner::finish(trace::Recording& recording) {
  if (!ranges_.empty() || !tasks_.empty()) {
    heap_.refuse(Reason::UnsupportedObject, "a profiler range or a task that outlasts the call");
  }
  std::map<std::pair<Value*, Value*>, const std::string*> forked;
  for (const Entry& entry : entries_) {
    if (entry.is_call || entry.callee.function == nullptr) continue;
    forked[{entry.callee.function, entry.callee.receiver}] = &entry.span.name;
  }
  std::vector<Span> spans;
  std::vector<ir::SpanId> renumbered;
  for (const Entry& entry : entries_) {
    auto found = forked.find({entry.callee.function, entry.callee.receiver});
    if (found == forked.end()) found = forked.find({entry.callee.function, nullptr});
    const bool stays = !entry.is_call || found != forked.end();
    renumbered.push_back(stays ? static_cast<ir::SpanId>(spans.size()) : kDropped);
    if (stays) spans.push_back(entry.is_call ? Span{.name = *found->second} : entry.span);
  }
  for (const Mark& mark : marks_) {
    if (renumbered[mark.span] == kDropped) continue;
    recording.outline.marks.push_back({mark.kind, renumbered[mark.span], mark.node});
  }
  recording.outline.spans = std::make_shared<const std::vector<Span>>(std::move(spans));
  recording.notes.insert(recording.notes.end(), notes_.begin(), notes_.end());
}

}  // namespace slipstream::record
