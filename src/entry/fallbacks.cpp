// How a call, or the rest of one, runs in CPython.
#include "bridge/exceptions.h"
#include "cpython/errors.h"
#include "cpython/observer.h"
#include "entry/callees.h"
#include "entry/report.h"

namespace slipstream::entry {

using trace::Reason;

void Cache::claim_exceptions() {
  counts_.cpp_exceptions += std::exchange(bridge::unclaimed_exceptions, 0);
}

void Cache::count_fallback(const guards::Call& call, Visit& visit, std::size_t line) {
  visit.note(Visit::Way::FellBack);
  last_fallback_ = line;
  if (journal_.count(line)) announce_fallback(call.target, journal_.lines()[line]);
}

bool Cache::watches_callees(Reason reason) const {
  return !options_.fullgraph && Callees::may_help(reason) && family_.affords_hook();
}

PyObject* Cache::run_watching_callees(const guards::Call& call, Visit& visit, Reason reason) {
  allowance_.trying.note_fallback(usual_eager_);
  allowance_.recording.note_fallback(usual_eager_);
  if (!visit.is_under_hook) {
    family_.account.recording.note_fallback(usual_eager_);
    family_.account.hook.note_fallback(usual_eager_);
  }
  if (!watches_callees(reason)) return call.run();
  const Time before = family_.eager_of_callees;
  const Callees::Watch watch(family_, call.frame == nullptr ? call.target : nullptr);
  PyObject* result = call.run();
  usual_eager_ = std::max(usual_eager_, family_.eager_of_callees - before);
  return result;
}

PyObject* Cache::fall_back(const guards::Call& call, Visit& visit, std::size_t line) {
  count_fallback(call, visit, line);
  return run_watching_callees(call, visit, journal_.lines()[line].cause.reason);
}

PyObject* Cache::fall_back(const guards::Call& call, Visit& visit, Reason reason) {
  return fall_back(call, visit, journal_.line_for({reason}));
}

PyObject* Cache::yield_to_tool(const guards::Call& call, Visit& visit,
                               std::span<PyCodeObject* const> codes) {
  if (!std::exchange(process.warned_of_tracer, true) &&
      PyErr_WarnEx(PyExc_UserWarning,
                   "a debugger, tracer, profiler or coverage tool is active, so code under "
                   "slipstream.compile runs in CPython; set slipstream.config.yield_to_tracers = "
                   "False to replay anyway",
                   1) < 0) {
    visit.note(Visit::Way::FellBack);
    return call.frame != nullptr ? call.run() : nullptr;
  }
  const std::string culprit = cpython::tool_callbacks(PyThreadState_Get(), codes);
  return fall_back(call, visit, journal_.line_for({Reason::ToolActive, culprit}));
}

// The trace is not at fault, so this neither retires it nor sets off a recording.
PyObject* Cache::give_way(Search& search, const Entry& entry, const replay::Outcome& outcome) {
  const bool clashed = outcome.cause == replay::Cause::Thread;
  const trace::Costs& costs = entry.trace->recording().costs;
  if (clashed) allowance_.trying.spend(costs.eager - costs.saving);
  const std::size_t line = journal_.line_for({clashed ? Reason::Contended : Reason::Signalled});
  if (outcome.ending == replay::Ending::Restart) return fall_back(search.call, search.visit, line);
  count_fallback(search.call, search.visit, line);
  return outcome.result;
}

void Cache::complain(Visit& visit, std::size_t line) const {
  const trace::Refusal& refusal = journal_.lines()[line].cause;
  if (options_.fullgraph && is_error(refusal.reason))
    visit.complaint = std::make_unique<trace::Refusal>(refusal);
}

PyObject* Cache::raise_complaint(const Visit& visit, PyObject* result) {
  if (result == nullptr) return nullptr;
  Py_DECREF(result);
  const std::string message =
      "the call ran, but could not be captured whole: " + visit.complaint->message();
  PyErr_SetString(process.not_captured, message.c_str());
  return nullptr;
}

}  // namespace slipstream::entry
