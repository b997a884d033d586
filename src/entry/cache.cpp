#include "entry/cache.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "bridge/exceptions.h"
#include "cpython/observer.h"
#include "entry/report.h"
#include "exec/names.h"
#include "exec/tensor/profile.h"
#include "guards/wording.h"

namespace slipstream::entry {

using exec::Ending;
using record::Permanence;
using record::Reason;

Process process;

namespace {

// An exit wastes the work done before it. These bounds keep the waste small.
constexpr std::size_t kMaxExitsPerCall = 6;
constexpr std::uint64_t kFreeExits = 8;
constexpr std::uint64_t kExitsPerReplay = 4;
constexpr int kMaxNeverReplayed = 4;

// After this many recordings in a row that teach nothing, each doubles the pause before the next.
constexpr int kFreeFailures = 4;
constexpr int kMaxPauseShift = 12;

bool is_watched_locally(PyThreadState* thread, const exec::Trace& trace) {
  return cpython::tool_is_registered(thread) &&
         std::ranges::any_of(trace.recording().codes,
                             [](PyCodeObject* code) { return cpython::tool_is_watching(code); });
}

}  // namespace

record::Place place_of(const exec::Site* site) {
  if (site == nullptr || site->code == nullptr) return {};
  return {{cpython::Ref::borrow(cpython::as_object(site->code)), site->line()}};
}

PyObject* Cache::call(const guards::Call& call) {
  if (!exec::is_profiling()) return dispatch(call, false);
  const exec::Event event(exec::event_name(call.target));
  return dispatch(call, true);
}

// Each caller gets its own copy, in which `profiled` costs nothing.
[[gnu::always_inline]] inline PyObject* Cache::dispatch(const guards::Call& call, bool profiled) {
  PyThreadState* thread = PyThreadState_Get();
  if (cpython::inside_tool(thread)) return fall_back(call, Reason::InsideTool);
  if (process.yield_to_tracers && cpython::tool_is_watching(thread)) return yield_to_tool(call);
  if (resumes_ >= resumes_before_recording_) {
    // Calls keep taking a branch that lies past a barrier, and only a whole recording can follow
    // it.
    resumes_ = 0;
    resumes_before_recording_ *= 2;
    return miss(call, 0);
  }
  c10::SmallVector<Leaf, kMaxExitsPerCall> left;
  while (left.size() < kMaxExitsPerCall) {
    const Leaf leaf = [&] {
      const exec::Event event = profiled ? exec::Event("slipstream::guards") : exec::Event();
      return tree_.find(call, {left.data(), left.size()});
    }();
    if (leaf == guards::Tree::kNoLeaf) break;
    if (entries_[leaf].failure) {
      const std::size_t line = entries_[leaf].line;
      return complain(line, fall_back(call, line));
    }
    const exec::Trace& trace = *entries_[leaf].trace;
    if (process.yield_to_tracers && is_watched_locally(thread, trace)) return yield_to_tool(call);
    const exec::Outcome outcome = trace.replay(call, tree_.slots(), profiled);
    if (outcome.ending == Ending::Returned) {
      count(&Counts::replays);
      ++entries_[leaf].replays;
      resumes_ = 0;
      if (!left.empty()) tree_.prefer(leaf);
      return outcome.result;
    }
    note_exit(call, leaf, outcome);
    if (outcome.ending == Ending::Resumed) return outcome.result;
    left.push_back(leaf);
  }
  return miss(call, left.size());
}

void Cache::claim_exceptions() {
  counts_.cpp_exceptions += std::exchange(bridge::unclaimed_exceptions, 0);
}

void Cache::note_exit(const guards::Call& call, Leaf leaf, const exec::Outcome& outcome) {
  claim_exceptions();
  last_exit_ = outcome.site;
  Entry& entry = entries_[leaf];
  if (++entry.exits > kFreeExits + (kExitsPerReplay * entry.replays)) {
    tree_.remove(leaf);
    if (entry.replays == 0) ++never_replayed_;
  }
  if (outcome.ending != Ending::Resumed) return;
  ++resumes_;
  count_fallback(call, journal_.line_for({Reason::SideExit, "", place_of(outcome.site)}));
}

void Cache::count_fallback(const guards::Call& call, std::size_t line) {
  count(&Counts::fallbacks);
  if (journal_.count(line)) announce_fallback(call.target, journal_.lines()[line]);
}

PyObject* Cache::fall_back(const guards::Call& call, std::size_t line) {
  count_fallback(call, line);
  return call.run();
}

PyObject* Cache::fall_back(const guards::Call& call, Reason reason) {
  return fall_back(call, journal_.line_for({reason}));
}

PyObject* Cache::yield_to_tool(const guards::Call& call) {
  if (!std::exchange(process.warned_of_tracer, true) &&
      PyErr_WarnEx(PyExc_UserWarning,
                   "a debugger, tracer, profiler or coverage tool is active, so code under "
                   "slipstream.compile runs in CPython; set slipstream.config.yield_to_tracers = "
                   "False to replay anyway",
                   1) < 0) {
    return nullptr;
  }
  return fall_back(call, Reason::ToolActive);
}

PyObject* Cache::miss(const guards::Call& call, std::size_t exits) {
  const bool erratic = never_replayed_ >= kMaxNeverReplayed;
  if (entries_.size() >= kMaxEntries || erratic) {
    const Reason reason = erratic ? Reason::Erratic : Reason::TooManyRecordings;
    if (!std::exchange(warned_of_limit_, true) &&
        PyErr_WarnFormat(PyExc_UserWarning, 1,
                         "slipstream has stopped recording a callable after %zu recordings: %s. "
                         "Calls that match no recording run in CPython.",
                         entries_.size(), std::string(info(reason).what).c_str()) < 0) {
      return nullptr;
    }
    return fall_back(call, reason);
  }
  if (exits >= kMaxExitsPerCall) return fall_back(call, Reason::TooManyExits);
  if (pause_ == 0 || !last_refusal_) return record(call);
  // Under fullgraph, a call that may have to raise must be watched.
  if (options_.fullgraph && is_error(journal_.lines()[*last_refusal_].cause.reason)) {
    return record(call);
  }
  --pause_;
  return fall_back(call, *last_refusal_);
}

Cache::Entry Cache::explain_miss(const guards::Call& call) const {
  std::vector<const guards::Program*> programs;
  for (const Entry& entry : entries_) {
    if (entry.trace) programs.push_back(&entry.trace->recording().guards);
  }
  if (programs.empty()) return {};
  Entry entry{.cause = guards::describe_miss(programs, call)};
  if (!entry.cause.empty()) return entry;
  return {.cause = "a tensor's data led another way", .place = place_of(last_exit_)};
}

PyObject* Cache::record(const guards::Call& call) {
  const exec::Event event("slipstream::record");
  Entry entry = explain_miss(call);  // now, since the call may change what it has read
  const std::shared_ptr<const record::Failure> doubted = doubted_;
  record::Watched watched =
      record::watch(call, options_.planned, doubted ? &doubted->guards : nullptr);
  claim_exceptions();
  if (watched.failure) return failed(call, *std::move(watched.failure), watched.result);
  count(&Counts::recordings);
  refused_last_time_ = false;
  entry.trace = std::move(watched.trace);
  add(std::move(entry));
  announce_trace(call.target, entries_.back());
  return watched.result;
}

PyObject* Cache::failed(const guards::Call& call, record::Failure failure, PyObject* result) {
  const std::size_t line = journal_.line_for(failure.refusal);
  const Permanence permanence = info(failure.refusal.reason).permanence;
  const bool repeats =
      std::exchange(refused_last_time_, result != nullptr) && last_refusal_ == line;
  last_refusal_ = line;
  bool lasts = false;
  {
    const cpython::SavedError pending;
    // If the call changed what it had read, as an import or a lazy initialiser does, the next one
    // may well take another path.
    lasts = (permanence == Permanence::Lasting || permanence == Permanence::Excused) &&
            failure.guards.passes(call);
    if (failure.refusal.reason == Reason::Finaliser) {
      doubted_ = std::make_shared<record::Failure>(failure);
    }
    if (lasts && (!failure.read_data || fruitless_ >= kFreeFailures)) {
      add({.failure = std::move(failure), .line = line});
    } else if (++fruitless_ > kFreeFailures) {
      pause_ = 1 << std::min(fruitless_ - kFreeFailures, kMaxPauseShift);
    }
  }
  count_fallback(call, line);
  return lasts || repeats ? complain(line, result) : result;
}

PyObject* Cache::complain(std::size_t line, PyObject* result) const {
  if (!options_.fullgraph || result == nullptr) return result;
  const record::Refusal refusal = journal_.lines()[line].cause;
  if (!is_error(refusal.reason)) return result;
  Py_DECREF(result);
  const std::string message = "the call ran, but could not be captured whole: " + refusal.message();
  PyErr_SetString(process.not_captured, message.c_str());
  return nullptr;
}

void Cache::add(Entry entry) {
  fruitless_ = 0;
  const auto leaf = static_cast<Leaf>(entries_.size());
  if (entry.failure) {
    tree_.insert(std::exchange(entry.failure->guards, {}), {}, leaf, false);
  } else {
    tree_.insert(entry.trace->recording().guards, entry.trace->recording().held, leaf, true);
  }
  entries_.push_back(std::move(entry));
}

int Cache::traverse(visitproc visit, void* arg) const {
  for (const Entry& entry : entries_) {
    Py_VISIT((entry.failure ? entry.failure->constants : entry.trace->recording().constants).get());
  }
  if (doubted_) Py_VISIT(doubted_->constants.get());
  return 0;
}

}  // namespace slipstream::entry
