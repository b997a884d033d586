#include "replay/cycle.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "replay/replay.h"

namespace slipstream::replay {
namespace {

using Kind = Operand::Kind;

// All are run again if one fails, and no other thread or signal handler is sure to run meanwhile.
constexpr std::int64_t kMostTurns = 64;
constexpr trace::Time kLongestTurn = 100'000;  // in eager

// Notes how the trace reads this slot of the frame. False if a new value might fail a guard that
// `carried` does not stand for.
bool follow(const Epoch& epoch, std::size_t index, Operand from, Cycle& cycle) {
  const auto slot = static_cast<guards::Slot>(index + 1);
  Cycle::Carried carried{from};
  bool is_read = false;
  bool fits = true;
  for (const guards::Step& step : epoch.guards.steps) {
    guards::for_each_read(step, [&](guards::Slot read) {
      if (read != slot) return;
      is_read = true;
      if (step.test == guards::Test::Tensor) {
        carried.type = step.detail->tensor.get();
      } else if (step.source == guards::Source::OwnAttribute) {
        fits &= step.test == guards::Test::Absent;
      } else {
        PyTypeObject* const type = cpython::as<PyTypeObject>(step.expected);
        if (type == &PyLong_Type) carried.kind = ir::Number::Kind::Int;
        if (type == &PyFloat_Type) carried.kind = ir::Number::Kind::Float;
        fits &= step.source == guards::Source::Slot && step.test == guards::Test::HasType &&
                (from.kind == Kind::Tensor ? type == bridge::torch_types().tensor
                                           : carried.kind.has_value());
      }
    });
  }
  for (const auto& [held, found] : epoch.taken) {
    if (found == slot) carried.held = held;
  }
  for (const auto& [number, found] : epoch.numbers) {
    if (found == slot) carried.number = number;
  }
  if (!is_read && carried.held < 0) return true;
  cycle.carried.push_back(carried);
  return fits &&
         (from.kind == Kind::Null || from.kind == Kind::Tensor || from.kind == Kind::Number);
}

}  // namespace

std::optional<Cycle> find_cycle(const Recording& recording) {
  const std::optional<trace::Junction>& end = recording.junction;
  const Epoch& epoch = recording.epochs[0];
  if (!end || !end->heads_loop() || end->body_unit != recording.start_unit ||
      !recording.barriers.empty() || !epoch.targets.empty() || !end->cleared.empty() ||
      recording.grad_enabled != epoch.state.grad_enabled || recording.costs.eager > kLongestTurn)
    return std::nullopt;
  Cycle cycle;
  const std::span<const Statement> script = recording.result.script;
  bool fits = follow(epoch, end->slots, {}, cycle);
  for (std::size_t index = 0; index < end->assigned.size(); ++index) {
    fits &= end->assigned[index] + 1 != end->slots &&
            follow(epoch, end->assigned[index], script.back().operands[index + 1], cycle);
  }
  for (const Statement& store : script.first(script.size() - 1)) {
    if (store.action != trace::Action::Append || store.operands[0].kind != Kind::Held ||
        (store.operands[1].kind != Kind::Tensor && store.operands[1].kind != Kind::Number))
      return std::nullopt;
    cycle.appends.emplace_back(store.operands[0].index, store.operands[1]);
  }
  return fits ? std::optional(std::move(cycle)) : std::nullopt;
}

bool Replay::run_early_turns(const Cycle& cycle, EarlyTurns& early) {
  const Segment& segment = trace_.segments_[0];
  c10::SmallVector<const at::Tensor*, 32> inputs;
  for (const Operand& input : segment.inputs) inputs.push_back(&tensor(input));
  c10::SmallVector<at::Tensor, 8> tensors(cycle.carried.size());
  c10::SmallVector<ir::Number, 8> values(cycle.carried.size());
  for (std::int64_t turn = 0; turn < early.count; ++turn) {
    std::exception_ptr thrown;
    if ((trace_.prelude_ && !trace_.prelude_->run(nullptr, nullptr, *this)) ||
        !run_on(*segment.program, inputs.data(), tensors_.data(), thrown))
      return false;
    for (const auto& [list, item] : cycle.appends) {
      if (!script().load(item, early.items.emplace_back())) return false;
    }
    for (std::size_t index = 0; index < cycle.carried.size(); ++index) {
      const Operand& from = cycle.carried[index].from;
      if (from.kind == Kind::Tensor) tensors[index] = tensors_[from.index];
      if (from.kind == Kind::Number) values[index] = numbers_[from.index];
      if (from.kind == Kind::Null) values[index] = ir::Number::of(early.range.at(turn));
    }
    for (at::Tensor& result : tensors_) result.reset();
    for (std::size_t index = 0; index < cycle.carried.size(); ++index) {
      const Cycle::Carried& carried = cycle.carried[index];
      if (carried.type != nullptr && !carried.type->matches(tensors[index])) return false;
      if (carried.kind && carried.kind != values[index].kind) return false;
      if (carried.number != ir::kNoNumber) numbers_[carried.number] = values[index];
      for (std::size_t input = 0; turn == 0 && input < inputs.size(); ++input) {
        if (segment.inputs[input].index == carried.held) inputs[input] = &tensors[index];
      }
    }
  }
  for (std::size_t index = 0; index < cycle.carried.size(); ++index) {
    const Cycle::Carried& carried = cycle.carried[index];
    if (carried.held < 0) continue;
    PyObject* object = carried.from.kind == Kind::Tensor ? bridge::wrap(std::move(tensors[index]))
                                                         : bridge::to_object(values[index]);
    if (object == nullptr) return false;
    Py_XSETREF(held_[carried.held], object);
  }
  return true;
}

std::optional<Outcome> Replay::run_turns(const Cycle& cycle) {
  PyObject* iterator = call_.frame->slots[recording_.junction->slots - 1];
  const std::optional<cpython::RangeRest> range = cpython::rest_of_range(iterator);
  if (!range || range->count == 0) return run();
  EarlyTurns early{*range, std::min(range->count, kMostTurns - 1)};
  const bool has_run = run_early_turns(cycle, early) &&
                       (!trace_.prelude_ || trace_.prelude_->run(nullptr, nullptr, *this)) &&
                       run_stretch(trace_.segments_[0]);
  if (interrupted) return give_way();
  PyErr_Clear();
  // Another thread may share the iterator.
  if (!has_run || cpython::rest_of_range(iterator) != range) {
    c10::GradMode::set_enabled(call_.state.grad_enabled);
    return std::nullopt;
  }
  cpython::skip_in_range(iterator, early.count);
  for (std::size_t index = 0; index < early.items.size(); ++index) {
    PyObject* list = held_[cycle.appends[index % cycle.appends.size()].first];
    if (PyList_Append(list, early.items[index].get()) < 0) return fail();
  }
  Outcome outcome = finish();
  outcome.turns += early.count;
  return outcome;
}

}  // namespace slipstream::replay
