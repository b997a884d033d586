// One run of a trace, and the ways to leave it midway.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "bridge/numbers.h"
#include "bridge/torch_objects.h"
#include "cpython/errors.h"
#include "cpython/resume.h"
#include "replay/handlers.h"
#include "replay/segments.h"
#include "replay/warnings.h"
#include "replay/witness.h"
#include "runtime/autograd.h"

namespace slipstream::replay {

class Replay final : private runtime::Host {
 public:
  Replay(const Trace& trace, const guards::Call& call, Owner& owner);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();
  // Takes what the trace needs of the objects that an epoch's guards have just found.
  [[gnu::always_inline]] bool take(const Epoch& epoch, PyObject* const* slots) {
    for (const auto& [held, slot] : epoch.taken) held_[held] = Py_XNewRef(slots[slot]);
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

  Outcome run_profiled();
  Outcome run();
  // As many as it may. Nothing if one failed, and then none has had any effect.
  std::optional<Outcome> run_turns(const Cycle& cycle);

 private:
  // The turns of a loop before the last that one replay runs.
  struct EarlyTurns {
    cpython::RangeRest range;
    std::int64_t count = 0;
    std::vector<cpython::Ref> items;  // that they append
  };
  // It leaves the replay as if it had begun after them.
  bool run_early_turns(const Cycle& cycle, EarlyTurns& early);
  Outcome finish();
  // Until the next commit is made, the replay may still have to resume at the barrier before.
  void retire_before(std::size_t segment);

  // ---- Other threads, and signals (interference.cpp).

  // Whether no other thread has changed what the stores that are next were computed from.
  bool may_store();
  // A finaliser would let other threads run between two stores.
  [[nodiscard]] std::optional<cpython::PausedCollector> pause_collector() const;
  bool make_commit(const Barrier& barrier);
  [[nodiscard]] std::uint64_t stamp(const std::vector<Operand>& inputs) const;
  // A transaction that stores keeps the GIL from here until its stores, and the next, have been
  // made.
  bool commit() override;
  bool attend() override;
  // Leaves the rest of the call to CPython, because of another thread or of a signal.
  [[gnu::noinline]] Outcome give_way();
  void release_interpreter() override {
    handlers_.note_start();
    if (released_ == nullptr) released_ = PyEval_SaveThread();
    released = true;
  }

  void regain_interpreter() override {
    if (released_ != nullptr) PyEval_RestoreThread(released_);
    released_ = nullptr;
    released = false;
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
  bool run_program(const Segment& segment, std::exception_ptr& thrown) {
    return run_program(segment, tensors_.data() + segment.first_output, thrown);
  }

  template <class SegmentOrTransaction>
  bool run_program(const SegmentOrTransaction& part, at::Tensor* outputs,
                   std::exception_ptr& thrown);
  bool run_on(const runtime::Program& program, const at::Tensor* const* inputs, at::Tensor* outputs,
              std::exception_ptr& thrown);
  // If a stretch fails in any way, CPython runs it again, and so raises or warns as it always does.
  bool run_stretch(const Segment& segment);
  // Views of one base share a version, so eager raises if one is written while another is saved.
  [[nodiscard]] bool writes_sibling_of_saved(const Transaction& transaction) const;
  // If it fails with no error set, nothing has happened, and the segments are still to be run.
  [[gnu::noinline]] bool take_transaction(Transaction& transaction, std::size_t first_segment);
  // After one has failed a check. Its segments would too, but past steps that cannot be undone.
  [[nodiscard]] bool can_choose_again() const { return strayed && passed_ == nullptr; }
  // A barrier runs exactly once. False if the trace cannot go on, with an error set if it failed.
  bool cross(const Segment& segment);
  bool call_out(const trace::RealCall& call);
  [[nodiscard]] bool is_watched() const;
  // Runs the guards of the epoch that follows the last barrier.
  bool enter_epoch();

  // ---- Leaving (exits.cpp).

  cpython::Ref evaluate(const trace::Expression& expression);
  [[nodiscard]] trace::Time planning() const {
    return (planned * trace::cost::kPlannedOperator) + (unplanned * trace::cost::kBoxedOperator);
  }
  // After a program has failed.
  Outcome leave();
  [[nodiscard]] Outcome restart() const;
  // Only a lack of memory gets here.
  [[nodiscard]] Outcome fail() const;
  bool rebuild(std::vector<cpython::WaitingFrame>& frames, bool to_run);
  // Continues in CPython after the last barrier, or raises the pending error at it.
  Outcome resume();
  void drop_objects() {
    witness_.end();
    for (PyObject* object : held_) Py_XDECREF(object);
    held_.clear();
    tensors_.clear();
  }

  const Trace& trace_;
  const Recording& recording_;
  const guards::Call& call_;
  Owner& owner_;
  c10::SmallVector<PyObject*, 32> held_;
  c10::SmallVector<at::Tensor, 8> tensors_;
  c10::SmallVector<ir::Number, 16> numbers_;
  Warnings warnings_{*this};
  std::vector<runtime::Event> open_events_;
  const Epoch* epoch_ = nullptr;
  const Barrier* passed_ = nullptr;
  const Transaction* transaction_ = nullptr;  // the one that is running
  std::size_t retired_ = 0;                   // a segment
  Witness witness_;
  runtime::GradientLocks* locks_ = nullptr;  // its own
  std::uint64_t stamp_ = 0;                  // of the inputs of the program that is running
  bool overtaken_ = false;  // another thread has written to one since the last commit
  bool cleared_ = false;    // a transaction has made the check for the next commit
  Handlers handlers_;
  std::unique_ptr<cpython::SavedError> signal_error_;
  std::vector<cpython::Edit> edits_;
  bool started_tool_ = false;
  bool called_operators_ = false;
  Cause cause_ = Cause::Check;
  PyThreadState* released_ = nullptr;
  bool grad_after_call_ = false;
};

}  // namespace slipstream::replay
