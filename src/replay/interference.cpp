// How a replay gets along with other threads, and with signal handlers.
#include "cpython/interruptions.h"
#include "replay/replay.h"

namespace slipstream::replay {
namespace {

// CPython goes on from where the replay can leave, which may lie before a `try` that eager would be
// in by now. It gets so long to enter that, before a signal handler's exception is raised.
constexpr std::chrono::milliseconds kTimeToEnterTry{10};

}  // namespace

bool Replay::may_store() {
  if (cleared_) return true;
  if (!overtaken_ && witness_.holds()) return true;
  cause_ = Cause::Thread;
  return false;
}

std::optional<cpython::PausedCollector> Replay::pause_collector() const {
  if (!witness_.has_company()) return std::nullopt;
  return std::optional<cpython::PausedCollector>(std::in_place);
}

bool Replay::make_commit(const Barrier& barrier) {
  const bool has_stored = std::exchange(cleared_, false) || barrier.stores;
  overtaken_ = false;
  if (const auto undisturbed = pause_collector(); !script().run(barrier.commit)) return false;
  if (has_stored) witness_.refresh();
  return true;
}

std::uint64_t Replay::stamp(const std::vector<Operand>& inputs) const {
  std::uint64_t sum = 0;
  for (const Operand& input : inputs) sum += witness_.stamp(tensor(input));
  return sum;
}

bool Replay::commit() {
  if (transaction_ == nullptr || !transaction_->stores || !witness_.is_needed()) return true;
  regain_interpreter();
  if (witness_.has_company()) {
    overtaken_ |= stamp(transaction_->inputs) != stamp_;
    const auto locks = [&](const Operand& leaf) { return locks_->try_lock(tensor(leaf)); };
    if (!std::ranges::all_of(transaction_->leaves, locks)) return false;
  }
  interrupted = !may_store();
  return !interrupted;
}

bool Replay::attend() {
  if (interrupted || !handlers_.are_due()) return !interrupted;
  const bool was_released = released_ != nullptr;
  regain_interpreter();
  interrupted = !handlers_.run(*epoch_, call_, held_.data());
  if (interrupted) {
    cause_ = Cause::Signal;
    if (PyErr_Occurred() != nullptr) signal_error_ = std::make_unique<cpython::SavedError>();
  } else if (was_released) {
    release_interpreter();
  }
  return !interrupted;
}

Outcome Replay::give_way() {
  if (!signal_error_) return passed_ != nullptr ? resume() : restart();
  signal_error_.reset();
  std::optional<cpython::DelayedError> delayed;
  if (recording_.catches) delayed.emplace(kTimeToEnterTry);
  if (passed_ != nullptr) return resume();
  Outcome outcome = restart();
  outcome.ending = Ending::Resumed;
  end_events();
  drop_objects();
  if (PyErr_Occurred() == nullptr || call_.frame != nullptr) outcome.result = call_.run();
  return outcome;
}

}  // namespace slipstream::replay
