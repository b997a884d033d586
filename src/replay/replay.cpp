#include "replay/replay.h"

#include <c10/core/GradMode.h>

#include "bridge/exceptions.h"
#include "runtime/autocast.h"

namespace slipstream::replay {
namespace {

// After so many failures of a transaction in a row, each doubles the pause before the next attempt.
constexpr int kFreeFailures = 3;
constexpr int kMaxPauseShift = 10;

}  // namespace

template <class SegmentOrTransaction>
bool Replay::run_program(const SegmentOrTransaction& part, at::Tensor* outputs,
                         std::exception_ptr& thrown) {
  c10::SmallVector<const at::Tensor*, 32> inputs;
  for (const Operand& input : part.inputs) inputs.push_back(&tensor(input));
  for (std::size_t i = 0; i < part.input_types.size(); ++i) {
    if (part.input_types[i].matches(*inputs[i])) continue;
    strayed = true;
    return false;
  }
  return run_on(*part.program, inputs.data(), outputs, thrown);
}

bool Replay::run_on(const runtime::Program& program, const at::Tensor* const* inputs,
                    at::Tensor* outputs, std::exception_ptr& thrown) {
  bool as_recorded = false;
  try {
    std::optional<c10::WarningUtils::WarningHandlerGuard> collect;
    if (program.calls_operators) collect.emplace(&warnings_);
    std::optional<runtime::WithoutAutocast> as_nodes;
    if (recording_.autocasts) as_nodes.emplace();
    called_operators_ |= program.calls_operators;
    as_recorded = program.run(inputs, outputs, *this);
  } catch (const std::exception&) {
    thrown = std::current_exception();
    ++exceptions;
  }
  regain_interpreter();
  if (as_recorded) return true;
  bridge::count_exceptions(std::exchange(exceptions, 0));
  owner_.changes.sizes |= mistyped;
  owner_.changes.sizes_from_data |= mistyped;
  return false;
}

Replay::Replay(const Trace& trace, const guards::Call& call, Owner& owner)
    : trace_(trace),
      recording_(trace.recording_),
      call_(call),
      owner_(owner),
      held_(recording_.held),
      tensors_(trace.tensor_of_register_.size()) {
  numbers_.resize_for_overwrite(recording_.numbers);
  numbers = numbers_.data();
  alarm = Handlers::flag();
  is_thrifty = owner.is_thrifty;
}

Replay::~Replay() {
  // At shutdown, a daemon thread that asks for the GIL is unwound without it.
  if (released_ == nullptr) {
    drop_objects();
  } else {
    witness_.abandon();
  }
}

Outcome Replay::run_profiled() {
  open_events_.resize(recording_.outline.spans->size());
  events = open_events_;
  profiled = true;
  const Outcome outcome = run();
  end_events();
  return outcome;
}

Outcome Replay::run() {
  if (trace_.prelude_ && !trace_.prelude_->run(nullptr, nullptr, *this))
    return interrupted ? give_way() : restart();
  for (std::size_t next = 0; next < trace_.segments_.size(); ++next) {
    const Segment& segment = trace_.segments_[next];
    if (segment.transaction) {
      if (take_transaction(*segment.transaction, next)) {
        next = segment.transaction->end_segment - 1;
        continue;
      }
      if (PyErr_Occurred() != nullptr && !interrupted) return fail();
      if (interrupted || can_choose_again()) return leave();
      strayed = false;
    }
    if (segment.barrier == nullptr) {
      if (run_stretch(segment)) continue;
      return leave();
    }
    if (!segment.barrier->resumes) return leave();
    if (segment.barrier->stores && !may_store()) return give_way();
    if (!make_commit(*segment.barrier)) return fail();
    retire_before(next);
    if (!cross(segment)) return leave();
    if (passed_->epoch == 0 && !goes_on()) return give_way();
    if (passed_->epoch != 0 && !enter_epoch()) return leave();
    retire_before(next + 1);
  }
  return finish();
}

bool Replay::enter_epoch() {
  const Epoch& epoch = recording_.epochs[passed_->epoch];
  guards::Tree& tree = trace_.guards_of(passed_->epoch);
  for (const auto& [held, slot] : epoch.given) tree.slots()[slot] = held_[held];
  const guards::Step* failed = nullptr;
  if (bridge::ThreadState::current() == epoch.state) {
    if (tree.find(call_, {}) != guards::Tree::kNoLeaf && take(epoch, tree.slots())) return true;
    failed = owner_.changes.learn(epoch.guards, call_, tree.slots(), epoch.routes);
  }
  site = failed != nullptr && failed->pins ? failed->site - 1 : passed_->sequel;
  strayed = true;
  return false;
}

Outcome Replay::finish() {
  if (recording_.stores_last && !may_store()) return give_way();
  if (called_operators_ || passed_ != nullptr ||
      recording_.grad_enabled != call_.state.grad_enabled)
    c10::GradMode::set_enabled(recording_.grad_enabled);
  const trace::Expression& result = recording_.result;
  if (result.script.empty() && result.value.kind == Operand::Kind::Tensor) {
    PyObject* tensor = bridge::wrap(std::move(tensors_[result.value.index]));
    return {.result = tensor, .ending = Ending::Returned, .waste = planning()};
  }
  const auto undisturbed = pause_collector();
  return {.result = evaluate(result).release(), .ending = Ending::Returned, .waste = planning()};
}

void Replay::retire_before(std::size_t segment) {
  for (; retired_ < segment; ++retired_) {
    for (const std::int32_t index : trace_.segments_[retired_].retired) tensors_[index].reset();
  }
}

bool Replay::run_stretch(const Segment& segment) {
  std::exception_ptr thrown;
  if (witness_.has_company()) stamp_ = stamp(segment.inputs);
  if (run_program(segment, thrown) && warnings_.issue(recording_.sites)) {
    if (witness_.has_company()) overtaken_ = stamp(segment.inputs) != stamp_;
    return true;
  }
  PyErr_Clear();
  return false;
}

bool Replay::writes_sibling_of_saved(const Transaction& transaction) const {
  return std::ranges::any_of(transaction.autograd.written_early, [&](std::size_t position) {
    const at::Tensor& written = tensor(transaction.inputs[position]);
    return !written.unsafeGetTensorImpl()->version_counter().unique() &&
           std::ranges::any_of(transaction.autograd.saved, [&](std::size_t other) {
             return other != position && written.is_alias_of(tensor(transaction.inputs[other]));
           });
  });
}

bool Replay::take_transaction(Transaction& transaction, std::size_t first_segment) {
  if ((profiled && transaction.has_marks) || writes_sibling_of_saved(transaction)) return false;
  if (transaction.pause > 0) {
    --transaction.pause;
    return false;
  }
  c10::SmallVector<at::Tensor, 16> outputs(transaction.outputs.size());
  std::exception_ptr thrown;
  if (witness_.has_company()) stamp_ = stamp(transaction.inputs);
  transaction_ = &transaction;
  runtime::GradientLocks locks;
  locks_ = &locks;
  const bool has_run = run_program(transaction, outputs.data(), thrown);
  transaction_ = nullptr;
  locks_ = nullptr;
  if (!has_run) {
    if (thrown) bridge::raise_in_python(thrown);
    if (interrupted || can_choose_again()) return false;
    transaction.failures = std::min(transaction.failures + 1, kFreeFailures + kMaxPauseShift);
    if (transaction.failures > kFreeFailures)
      transaction.pause = 1 << (transaction.failures - kFreeFailures);
    return false;
  }
  transaction.failures = 0;
  ++transaction.taken;
  cleared_ = transaction.stores;
  for (std::size_t i = 0; i < outputs.size(); ++i)
    tensors_[transaction.outputs[i]] = std::move(outputs[i]);
  for (const compile::AutogradDuties::Spent& spent : transaction.autograd.spent) {
    c10::SmallVector<const at::Tensor*, 32> ancestors;
    for (const std::size_t input : spent.input_ancestors)
      ancestors.push_back(&tensor(transaction.inputs[input]));
    for (const std::size_t output : spent.output_ancestors)
      ancestors.push_back(&tensors_[transaction.outputs[output]]);
    runtime::give_spent_history(tensors_[transaction.outputs[spent.output]], spent.name, ancestors);
  }
  const auto segments =
      std::span(trace_.segments_).subspan(first_segment, transaction.end_segment - first_segment);
  const auto undisturbed = pause_collector();
  return std::ranges::all_of(segments, [&](const Segment& segment) {
    if (segment.barrier == nullptr) return true;
    passed_ = segment.barrier;
    return (passed_->commit.empty() || script().run(passed_->commit)) &&
           (passed_->gradients.empty() || script().run(passed_->gradients));
  });
}

bool Replay::cross(const Segment& segment) {
  passed_ = segment.barrier;
  site = passed_->site;
  if (passed_->call) return call_out(*passed_->call);
  std::exception_ptr thrown;
  const bool as_recorded = run_program(segment, thrown);
  if (passed_->differentiates) witness_.refresh_gradients();
  const bool warned = warnings_.issue(recording_.sites);
  if (thrown) {
    PyErr_Clear();
    bridge::raise_in_python(thrown);
  }
  return as_recorded && warned;
}

bool Replay::call_out(const trace::RealCall& call) {
  c10::GradMode::set_enabled(passed_->grad_enabled);
  const auto perform = [&] { return script().call(call, owner_); };
  witness_.end();
  const bool was_watched = is_watched();
  std::vector<cpython::WaitingFrame> frames;
  if (!call.needs_frames) {
    held_[call.result] = perform();
  } else if (rebuild(frames, false)) {
    held_[call.result] = cpython::call_within(frames, perform, edits_);
  }
  grad_after_call_ = c10::GradMode::is_enabled();
  started_tool_ = !was_watched && is_watched();
  return held_[call.result] != nullptr && !started_tool_ && edits_.empty();
}

bool Replay::is_watched() const {
  PyThreadState* thread = PyThreadState_Get();
  return cpython::tool_is_watching(thread) || trace_.is_watched_locally(thread);
}

Outcome Trace::replay(const guards::Call& call, PyObject* const* slots, Owner& owner,
                      bool profiled) const {
  if (cycle_ && !profiled && owner.runs_turns) [[unlikely]] {
    Replay turns(*this, call, owner);
    if (!turns.take(recording_.epochs[0], slots)) return {.cause = Cause::Error};
    if (const std::optional<Outcome> outcome = turns.run_turns(*cycle_)) return *outcome;
    owner.runs_turns = false;
    return {.cause = Cause::Turns};
  }
  Replay replay(*this, call, owner);
  if (!replay.take(recording_.epochs[0], slots)) return {.cause = Cause::Error};
  return profiled ? replay.run_profiled() : replay.run();
}

}  // namespace slipstream::replay
