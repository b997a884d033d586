// One run of a trace, and the ways to leave it midway.
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "bridge/exceptions.h"
#include "bridge/numbers.h"
#include "bridge/torch_objects.h"
#include "cpython/interruptions.h"
#include "cpython/resume.h"
#include "exec/handlers.h"
#include "exec/tensor/autograd.h"
#include "exec/tensor/program.h"
#include "exec/trace.h"
#include "exec/warnings.h"
#include "exec/witness.h"

namespace slipstream::exec {

using cpython::Ref;

namespace {

// After so many failures of a leap in a row, each doubles the pause before the next attempt.
constexpr int kFreeFailures = 3;
constexpr int kMaxPauseShift = 10;

// CPython goes on from where the replay can leave, which may lie before a `try` that eager would be
// in by now. It gets so long to enter that, before a signal handler's exception is raised.
constexpr std::chrono::milliseconds kTimeToEnterTry{10};

}  // namespace

class Replay final : private Host {
 public:
  Replay(const Trace& trace, const guards::Call& call, guards::Changes& changes)
      : trace_(trace),
        recording_(trace.recording_),
        call_(call),
        changes_(changes),
        held_(recording_.held),
        tensors_(trace.tensor_of_register_.size()) {
    numbers_.resize_for_overwrite(recording_.numbers);
    numbers = numbers_.data();
    alarm = Handlers::flag();
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    // At shutdown, a daemon thread that asks for the GIL is unwound without it.
    if (released_ == nullptr) {
      drop_objects();
    } else {
      witness_.abandon();
    }
    for (std::unique_ptr<Replay>& spare : spares_) spare->released_ = released_;
  }

  // Takes what the trace needs of the objects that an epoch's guards have just found.
  [[gnu::always_inline]] bool take(const Epoch& epoch, PyObject* const* slots) {
    for (const auto& [held, slot] : epoch.taken) held_[held] = Py_NewRef(slots[slot]);
    const bool fits = std::ranges::all_of(epoch.numbers, [&](const auto& input) {
      PyObject* object = slots[input.second];
      const std::optional<ir::Number> number =
          PyList_Check(object) ? ir::Number::of(std::int64_t{PyList_GET_SIZE(object)})
                               : bridge::to_number(object);
      numbers_[input.first] = number.value_or(ir::Number());
      return number.has_value();
    });
    epoch_ = &epoch;
    witness_.begin(epoch, held_.data());
    return fits;
  }

  void gather(Kin& kin) {
    for (Kin::Match match = kin.next(); match.trace != nullptr; match = kin.next()) {
      auto spare = std::make_unique<Replay>(*match.trace, call_, changes_);
      if (spare->take(spare->recording_.epochs[0], match.slots))
        spares_.push_back(std::move(spare));
    }
  }

  Outcome run_profiled(std::size_t first_stage) {
    open_events_.resize(recording_.outline.spans->size());
    events = open_events_;
    profiled = true;
    const Outcome outcome = run(first_stage);
    end_events();
    return outcome;
  }

  Outcome run(std::size_t first_stage) {
    if (first_stage == 0 && trace_.prelude_ && !trace_.prelude_->run(nullptr, nullptr, *this))
      return interrupted ? give_way() : restart();
    for (std::size_t next = first_stage; next < trace_.stages_.size(); ++next) {
      const Stage& stage = trace_.stages_[next];
      if (stage.leap) {
        if (take_leap(*stage.leap, next)) {
          next = stage.leap->end_stage - 1;
          continue;
        }
        if (interrupted) return give_way();
        if (PyErr_Occurred() != nullptr) return fail();
      }
      if (stage.barrier == nullptr) {
        if (run_stretch(stage)) continue;
        if (interrupted) return give_way();
        return passed_ != nullptr ? branch() : restart();
      }
      if (stage.barrier->stores && !may_store()) return give_way();
      if (!make_commit(*stage.barrier)) return fail();
      retire_before(next);
      if (!cross(stage)) return resume();
      if (passed_->epoch == 0 && !goes_on()) return give_way();
      if (passed_->epoch != 0 && !follow_epoch()) return branch();
      retire_before(next + 1);
    }
    return finish();
  }

 private:
  [[gnu::always_inline]] Outcome finish() {
    if (recording_.stores_last && !may_store()) return give_way();
    if (called_operators_ || passed_ != nullptr ||
        recording_.grad_enabled != call_.state.grad_enabled)
      c10::GradMode::set_enabled(recording_.grad_enabled);
    const Expression& result = recording_.result;
    if (result.script.empty() && result.value.kind == Operand::Kind::Tensor) {
      return {Ending::Returned, bridge::wrap(std::move(tensors_[result.value.index])), &trace_};
    }
    const auto undisturbed = pause_collector();
    return {Ending::Returned, evaluate(result).release(), &trace_};
  }

  // Until the next commit is made, the replay may still have to resume at the barrier before.
  void retire_before(std::size_t stage) {
    for (; retired_ < stage; ++retired_) {
      for (const std::int32_t index : trace_.stages_[retired_].retired) tensors_[index].reset();
    }
  }

  // ---- Other threads, and signals.

  // Whether no other thread has changed what the stores that are next were computed from.
  bool may_store() {
    if (cleared_) return true;
    check_spares();
    if (!overtaken_ && witness_.holds()) return true;
    cause_ = Cause::Thread;
    return false;
  }

  void check_spares() {
    for (std::unique_ptr<Replay>& spare : spares_)
      spare->lost_ = spare->lost_ || !spare->witness_.holds();
  }

  // A finaliser would let other threads run between two stores.
  [[nodiscard]] std::optional<cpython::PausedCollector> pause_collector() const {
    if (!witness_.has_company()) return std::nullopt;
    return std::optional<cpython::PausedCollector>(std::in_place);
  }

  bool make_commit(const Barrier& barrier) {
    const bool has_stored = std::exchange(cleared_, false) || barrier.stores;
    overtaken_ = false;
    if (const auto undisturbed = pause_collector(); !script().run(barrier.commit)) return false;
    if (!has_stored) return true;
    for (std::unique_ptr<Replay>& spare : spares_) spare->witness_.refresh();
    witness_.refresh();
    return true;
  }

  [[nodiscard]] std::uint64_t stamp(const std::vector<Operand>& inputs) const {
    std::uint64_t sum = 0;
    for (const Operand& input : inputs) sum += witness_.stamp(tensor(input));
    return sum;
  }

  // A leap that stores keeps the GIL from here until its stores, and the next, have been made.
  bool commit() override {
    if (leap_ == nullptr || !leap_->stores || !witness_.is_needed()) return true;
    regain_interpreter();
    if (witness_.has_company()) {
      overtaken_ |= stamp(leap_->inputs) != stamp_;
      const auto locks = [&](const Operand& leaf) { return locks_->try_lock(tensor(leaf)); };
      if (!std::ranges::all_of(leap_->leaves, locks)) return false;
    }
    interrupted = !may_store();
    return !interrupted;
  }

  bool attend() override {
    if (interrupted || !handlers_.are_due()) return !interrupted;
    const bool was_released = released_ != nullptr;
    regain_interpreter();
    spares_.clear();  // the handlers may change what only those have read
    interrupted = !handlers_.run(*epoch_, call_, held_.data());
    if (interrupted) {
      cause_ = Cause::Signal;
      if (PyErr_Occurred() != nullptr) signal_error_ = std::make_unique<cpython::SavedError>();
    } else if (was_released) {
      release_interpreter();
    }
    return !interrupted;
  }

  // Leaves the rest of the call to CPython, because of another thread or of a signal.
  [[gnu::noinline]] Outcome give_way() {
    if (!signal_error_) return passed_ != nullptr ? resume() : restart();
    signal_error_.reset();
    std::optional<cpython::DelayedError> delayed;
    if (recording_.catches) delayed.emplace(kTimeToEnterTry);
    if (passed_ != nullptr) return resume();
    Outcome outcome = restart();
    outcome.ending = Ending::Resumed;
    end_events();
    drop_objects();
    if (PyErr_Occurred() == nullptr) outcome.result = call_.run();
    return outcome;
  }

  void release_interpreter() override {
    handlers_.note_start();
    if (released_ == nullptr) released_ = PyEval_SaveThread();
  }

  void regain_interpreter() override {
    if (released_ != nullptr) PyEval_RestoreThread(released_);
    released_ = nullptr;
  }

  // Those that an exit leaves open, innermost first.
  void end_events() {
    while (!open_events_.empty()) open_events_.pop_back();
  }

  ScriptRun script() { return {held_.data(), tensors_.data(), numbers_.data()}; }

  [[nodiscard]] const at::Tensor& tensor(const Operand& operand) const {
    return operand.kind == Operand::Kind::Held ? bridge::unwrap(held_[operand.index])
                                               : tensors_[operand.index];
  }

  // Whether all went as recorded. An operator's exception is left in `thrown`.
  bool run_program(const Stage& stage, std::exception_ptr& thrown) {
    return run_program(stage, tensors_.data() + stage.first_output, thrown);
  }

  template <class StageOrLeap>
  bool run_program(const StageOrLeap& stage, at::Tensor* outputs, std::exception_ptr& thrown) {
    c10::SmallVector<const at::Tensor*, 32> inputs;
    for (const Operand& input : stage.inputs) inputs.push_back(&tensor(input));
    for (std::size_t i = 0; i < stage.input_types.size(); ++i) {
      if (!stage.input_types[i].matches(*inputs[i])) return false;
    }
    bool as_recorded = false;
    try {
      std::optional<c10::WarningUtils::WarningHandlerGuard> collect;
      if (stage.program->calls_operators) collect.emplace(&warnings_);
      called_operators_ |= stage.program->calls_operators;
      as_recorded = stage.program->run(inputs.data(), outputs, *this);
    } catch (const std::exception&) {
      thrown = std::current_exception();
      ++exceptions;
    }
    regain_interpreter();
    if (as_recorded) return true;
    bridge::count_exceptions(std::exchange(exceptions, 0));
    changes_.sizes |= mistyped;
    return false;
  }

  // If a stretch fails in any way, CPython runs it again, and so raises or warns as it always does.
  bool run_stretch(const Stage& stage) {
    std::exception_ptr thrown;
    if (witness_.has_company()) stamp_ = stamp(stage.inputs);
    if (run_program(stage, thrown) && warnings_.issue(recording_.sites)) {
      if (witness_.has_company()) overtaken_ = stamp(stage.inputs) != stamp_;
      return true;
    }
    PyErr_Clear();
    return false;
  }

  // Views of one base share a version, so eager raises if one is written while another is saved.
  [[nodiscard]] bool writes_sibling_of_saved(const Leap& leap) const {
    return std::ranges::any_of(leap.written_early, [&](std::size_t position) {
      const at::Tensor& written = tensor(leap.inputs[position]);
      return !written.unsafeGetTensorImpl()->version_counter().unique() &&
             std::ranges::any_of(leap.saved, [&](std::size_t other) {
               return other != position && written.is_alias_of(tensor(leap.inputs[other]));
             });
    });
  }

  // If it fails with no error set, nothing has happened, and the stages are still to be run.
  [[gnu::noinline]] bool take_leap(Leap& leap, std::size_t first_stage) {
    if ((profiled && leap.has_marks) || writes_sibling_of_saved(leap)) return false;
    if (leap.pause > 0) {
      --leap.pause;
      return false;
    }
    c10::SmallVector<at::Tensor, 16> outputs(leap.outputs.size());
    std::exception_ptr thrown;
    if (witness_.has_company()) stamp_ = stamp(leap.inputs);
    leap_ = &leap;
    GradientLocks locks;
    locks_ = &locks;
    const bool has_run = run_program(leap, outputs.data(), thrown);
    leap_ = nullptr;
    locks_ = nullptr;
    if (!has_run) {
      if (thrown) bridge::raise_in_python(thrown);
      if (interrupted) return false;
      leap.failures = std::min(leap.failures + 1, kFreeFailures + kMaxPauseShift);
      if (leap.failures > kFreeFailures) leap.pause = 1 << (leap.failures - kFreeFailures);
      return false;
    }
    leap.failures = 0;
    ++leap.taken;
    cleared_ = leap.stores;
    for (std::size_t i = 0; i < outputs.size(); ++i)
      tensors_[leap.outputs[i]] = std::move(outputs[i]);
    for (const Leap::Spent& spent : leap.spent) {
      c10::SmallVector<const at::Tensor*, 32> ancestors;
      for (const Operand& ancestor : spent.ancestors) ancestors.push_back(&tensor(ancestor));
      give_spent_history(tensors_[spent.output], spent.name, ancestors);
    }
    const auto stages =
        std::span(trace_.stages_).subspan(first_stage, leap.end_stage - first_stage);
    const auto undisturbed = pause_collector();
    return std::ranges::all_of(stages, [&](const Stage& stage) {
      if (stage.barrier == nullptr) return true;
      passed_ = stage.barrier;
      return (passed_->commit.empty() || script().run(passed_->commit)) &&
             (passed_->gradients.empty() || script().run(passed_->gradients));
    });
  }

  // A barrier runs exactly once. False if the trace cannot go on, with an error set if it failed.
  bool cross(const Stage& stage) {
    passed_ = stage.barrier;
    site = passed_->site;
    if (passed_->call) return call_out(*passed_->call);
    std::exception_ptr thrown;
    const bool as_recorded = run_program(stage, thrown);
    if (passed_->differentiates) {
      for (std::unique_ptr<Replay>& spare : spares_) spare->witness_.refresh_gradients();
      witness_.refresh_gradients();
    }
    const bool warned = warnings_.issue(recording_.sites);
    if (thrown) {
      PyErr_Clear();
      bridge::raise_in_python(thrown);
    }
    return as_recorded && warned;
  }

  bool call_out(const OpaqueCall& call) {
    c10::GradMode::set_enabled(passed_->grad_enabled);
    const auto perform = [&] { return script().call(call.operands, call.keyword_names).release(); };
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

  [[nodiscard]] bool is_watched() const {
    PyThreadState* thread = PyThreadState_Get();
    return cpython::tool_is_watching(thread) || trace_.is_watched_locally(thread);
  }

  [[nodiscard]] std::size_t barriers_passed() const {
    return passed_ - recording_.barriers.data() + 1;
  }

  // ---- Epochs, and the traces that ran the same way so far.

  guards::Tree& guards_of_epoch() {
    guards::Tree& tree = trace_.guards_of(passed_->epoch);
    for (const auto& [held, slot] : recording_.epochs[passed_->epoch].given) {
      tree.slots()[slot] = held_[held];
    }
    return tree;
  }

  bool enter_epoch() {
    const Epoch& epoch = recording_.epochs[passed_->epoch];
    if (bridge::ThreadState::current() != epoch.state) return false;
    guards::Tree& tree = guards_of_epoch();
    return tree.find(call_, {}) != guards::Tree::kNoLeaf && take(epoch, tree.slots());
  }

  // Each spare looks at the new state now, before the next store changes it.
  bool follow_epoch() {
    for (std::unique_ptr<Replay>& spare : spares_) {
      spare->lost_ = spare->lost_ || !spare->catch_up(*this) || !spare->enter_epoch();
    }
    if (enter_epoch()) return true;
    const Epoch& epoch = recording_.epochs[passed_->epoch];
    if (std::ranges::all_of(spares_, [](const auto& spare) { return spare->lost_; })) {
      changes_.learn(epoch.guards, call_, guards_of_epoch().slots(), epoch.routes);
    }
    return false;
  }

  // Takes the objects that the leader's barriers have made, if it has the same barriers.
  bool catch_up(const Replay& leader) {
    const std::size_t count = leader.barriers_passed();
    if (recording_.barriers.size() < count ||
        recording_.barriers[count - 1].digest != leader.passed_->digest) {
      return false;
    }
    for (std::size_t index = passed_ != nullptr ? barriers_passed() : 0; index < count; ++index) {
      const std::vector<std::int32_t>& own = recording_.barriers[index].kept;
      const std::vector<std::int32_t>& theirs = leader.recording_.barriers[index].kept;
      for (std::size_t i = 0; i < own.size(); ++i)
        held_[own[i]] = Py_NewRef(leader.held_[theirs[i]]);
    }
    passed_ = &recording_.barriers[count - 1];
    return true;
  }

  // Takes the tensors and numbers too. False if the leader has already let go of one.
  bool take_over(const Replay& leader) {
    if (lost_ || !catch_up(leader)) return false;
    const Stage& stage = trace_.stages_[passed_->stage];
    for (const auto& [index, tensor] : trace_.live_after(stage)) {
      const std::int32_t source = leader.trace_.register_of_[tensor];
      if (source < 0 || !leader.tensors_[source].defined()) return false;
      tensors_[index] = leader.tensors_[source];
    }
    grad_after_call_ = leader.grad_after_call_;
    retired_ = passed_->stage + 1;
    std::copy_n(leader.numbers_.begin(), passed_->numbers, numbers_.begin());
    return true;
  }

  // ---- Leaving.

  // Continues after the last barrier: in another trace, or else in CPython.
  Outcome branch() {
    for (auto spare = spares_.begin(); spare != spares_.end(); ++spare) {
      if (!(*spare)->take_over(*this)) continue;
      const std::unique_ptr<Replay> heir = std::move(*spare);
      spares_.erase(spare);
      heir->spares_ = std::exchange(spares_, {});
      end_events();
      drop_objects();
      const std::size_t next = heir->passed_->stage + 1;
      return profiled ? heir->run_profiled(next) : heir->run(next);
    }
    return resume();
  }

  Ref evaluate(const Expression& expression) {
    ScriptRun run = script();
    Ref value;
    if (run.run(expression.script)) run.load(expression.value, value);
    return value;
  }

  [[nodiscard]] const Site* last_site() const {
    return recording_.sites.empty() ? nullptr : &recording_.sites[site];
  }

  [[nodiscard]] Outcome restart() const {
    c10::GradMode::set_enabled(call_.state.grad_enabled);
    return {Ending::Restart, nullptr, &trace_, last_site(), cause_};
  }

  // Only a lack of memory gets here.
  [[nodiscard]] Outcome fail() const {
    c10::GradMode::set_enabled(call_.state.grad_enabled);
    return {Ending::Resumed, nullptr, &trace_};
  }

  bool rebuild(std::vector<cpython::WaitingFrame>& frames, bool to_run) {
    ScriptRun run = script();
    if (!to_run) run.end_generators();
    if (!run.run(passed_->locals)) return false;
    for (const FrameRecipe& recipe : passed_->frames) {
      frames.push_back({.code = recipe.code,
                        .first_unit = recipe.first_unit,
                        .unit = recipe.unit,
                        .next_unit = recipe.next_unit,
                        .wants_result = recipe.wants_result,
                        .role = recipe.role,
                        .is_hidden = !started_tool_});
      cpython::WaitingFrame& frame = frames.back();
      if (!run.load(recipe.function, frame.function)) return false;
      if (!run.load(recipe.substitute, frame.substitute)) return false;
      if (!run.load(recipe.generator, frame.generator)) return false;
      for (const Operand& slot : recipe.slots) {
        if (!run.load(slot, frame.slots.emplace_back())) return false;
      }
    }
    return true;
  }

  // Continues in CPython after the last barrier, or raises the pending error at it.
  Outcome resume() {
    end_events();
    std::optional<cpython::SavedError> error;
    Ref result;
    if (PyErr_Occurred() != nullptr) {
      error.emplace();
    } else if (result = evaluate(passed_->result); !result) {
      return fail();
    }
    std::vector<cpython::WaitingFrame> frames;
    if (!rebuild(frames, true)) return fail();
    for (const cpython::Edit& edit : std::exchange(edits_, {})) edit.apply(frames);
    c10::GradMode::set_enabled(passed_->call ? grad_after_call_ : passed_->grad_enabled);
    drop_objects();  // from here on, the frames decide how long each object lives
    const auto innermost = [&] {
      error.reset();
      return result.release();
    };
    return {Ending::Resumed, cpython::resume(frames, innermost), &trace_, last_site(), cause_};
  }

  void drop_objects() {
    witness_.end();
    for (PyObject* object : held_) Py_XDECREF(object);
    held_.clear();
    tensors_.clear();
    spares_.clear();
  }

  const Trace& trace_;
  const Recording& recording_;
  const guards::Call& call_;
  guards::Changes& changes_;
  c10::SmallVector<PyObject*, 32> held_;
  c10::SmallVector<at::Tensor, 8> tensors_;
  c10::SmallVector<ir::Number, 16> numbers_;
  Warnings warnings_{*this};
  std::vector<Event> open_events_;
  std::vector<std::unique_ptr<Replay>> spares_;
  const Epoch* epoch_ = nullptr;
  const Barrier* passed_ = nullptr;
  const Leap* leap_ = nullptr;  // the one that is running
  std::size_t retired_ = 0;     // a stage
  Witness witness_;
  GradientLocks* locks_ = nullptr;  // its own
  std::uint64_t stamp_ = 0;         // of the inputs of the program that is running
  bool overtaken_ = false;          // another thread has written to one since the last commit
  bool cleared_ = false;            // a leap has made the check for the next commit
  Handlers handlers_;
  std::unique_ptr<cpython::SavedError> signal_error_;
  std::vector<cpython::Edit> edits_;
  bool started_tool_ = false;
  bool called_operators_ = false;
  Cause cause_ = Cause::Check;
  PyThreadState* released_ = nullptr;
  bool grad_after_call_ = false;
  bool lost_ = false;  // as a spare, it has parted from its leader
};

Outcome Trace::replay(const guards::Call& call, PyObject* const* slots, guards::Changes& changes,
                      Kin* kin, bool profiled) const {
  Replay replay(*this, call, changes);
  if (!replay.take(recording_.epochs[0], slots)) return {Ending::Restart, nullptr, this};
  if (kin != nullptr) replay.gather(*kin);
  return profiled ? replay.run_profiled(0) : replay.run(0);
}

}  // namespace slipstream::exec
