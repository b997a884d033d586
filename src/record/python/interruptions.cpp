// Signal handlers and finalisers that run in the middle of a recorded call. They are no part of its
// trace, but the trace is sound only if they leave alone what the call reads.
#include "cpython/interruptions.h"

#include <algorithm>

#include "guards/reading.h"
#include "record/python/recorder.h"

namespace slipstream::record {

namespace {

// Each interruption costs two passes over the guards so far.
constexpr std::size_t kMaxStepsCompared = 4'000'000;

// A module that dies leaves torch.compile's weak table, which a replay never entered it in.
bool untracks_module(const cpython::Event& event) {
  return event.starts_frame() &&
         PyUnicode_CompareWithASCIIString(
             event.code->co_qualname, "ExactWeakKeyDictionary.__setitem__.<locals>.<lambda>") == 0;
}

}  // namespace

Heap::Fingerprint Heap::fingerprint() {
  guards::Reading reading;
  for (const guards::Step& step : epoch().guards.steps) reading.add(step, slots_.data());
  return {bridge::ThreadState::current(), std::move(reading.words)};
}

bool Recorder::closes_older_generator(const cpython::Event& event) {
  const auto runs_it = [&](const Frame* frame) { return frame->real == event.frame; };
  return (event.code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) != 0 &&
         decode(event.code).starts_handler(event.unit) && !suspended.contains(event.frame) &&
         std::ranges::none_of(frames_, runs_it);
}

bool Recorder::set_aside(const cpython::Event& event) {
  if (!cpython::starts_signal_handler(event)) {
    if (frame() != nullptr && frame()->code->code() == event.code) return false;
    if (cpython::words_an_error(event) || untracks_module(event)) {
      look_away(event);
      return true;
    }
    const bool closes = closes_older_generator(event);
    if (!closes && !event.starts_frame()) return false;
    if (began_in_collector_ || !cpython::is_collecting()) {
      // What an operator sets off, it sets off again in a replay.
      if (tape().in_operator() || !(closes || cpython::starts_finaliser(event))) return false;
      if (!finalised_at_) finalised_at_ = place();
      tape().note_unobserved_writes();
    }
  }
  look_away(event);
  just_interrupted_ = true;
  if (!before_interruption_) before_interruption_ = fingerprint();
  return true;
}

void Recorder::check_interruptions() {
  steps_compared_ += epoch().guards.steps.size();
  if (std::exchange(before_interruption_, std::nullopt) != fingerprint()) {
    refuse(Reason::Interrupted, "a signal handler or a finaliser changed what the call had read");
  } else if (steps_compared_ > kMaxStepsCompared) {
    refuse(Reason::Interrupted, "too many signal handlers or finalisers ran");
  }
}

// A replay sets the finaliser off too, but only once it has read everything. The guards describe
// what the finaliser left, so it takes a second recording to show that this is also what it found.
void Recorder::check_finalisers(const guards::Program* doubted) {
  if (!finalised_at_) return;
  const auto reads_numbers = [](const trace::Epoch& each) { return !each.numbers.empty(); };
  if (tape().uses_unobserved_write() || std::ranges::any_of(recording_.epochs, reads_numbers) ||
      (doubted != nullptr && doubted->steps != recording_.guards().steps)) {
    refusal_ = {Reason::UnsupportedObject,
                "dropping an object whose finaliser changes what the call reads", *finalised_at_};
  } else if (doubted == nullptr) {
    refusal_ = {Reason::Finaliser, "", *finalised_at_};
  }
}

}  // namespace slipstream::record
