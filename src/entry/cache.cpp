#include "entry/cache.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "cpython/observer.h"

namespace slipstream::entry {

using exec::Ending;
using record::Permanence;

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

bool is_error(const record::Refusal& refusal) {
  const Permanence permanence = info(refusal.reason).permanence;
  return permanence == Permanence::Lasting || permanence == Permanence::Unsure;
}

bool same_cause(const record::Refusal& a, const record::Refusal& b) {
  return a.reason == b.reason &&
         std::ranges::equal(a.place, b.place, [](const auto& x, const auto& y) {
           return x.first.get() == y.first.get() && x.second == y.second;
         });
}

}  // namespace

PyObject* Cache::call(const guards::Call& call) {
  PyThreadState* thread = PyThreadState_Get();
  if (cpython::inside_tool(thread)) return fall_back(call);
  if (process.yield_to_tracers && cpython::tool_is_watching(thread)) return yield_to_tool(call);
  if (resumes_ >= resumes_before_recording_) {
    // Calls keep taking a branch that lies past a barrier, and only a whole recording can follow
    // it.
    resumes_ = 0;
    resumes_before_recording_ *= 2;
    return miss(call, 0);
  }
  c10::SmallVector<Leaf, kMaxExitsPerCall> left;
  c10::SmallVector<PyObject*, 256> slots;
  while (left.size() < kMaxExitsPerCall) {
    slots.resize_for_overwrite(tree_.slots());
    const Leaf leaf = tree_.find(call, slots.data(), {left.data(), left.size()});
    if (leaf == guards::Tree::kNoLeaf) break;
    if (const std::optional<record::Failure>& failure = entries_[leaf].failure) {
      if (!options_.fullgraph) return fall_back(call);
      const record::Refusal refusal = failure->refusal;
      return complain(refusal, fall_back(call));
    }
    const exec::Trace& trace = *entries_[leaf].trace;
    if (process.yield_to_tracers && is_watched_locally(thread, trace)) return yield_to_tool(call);
    const exec::Outcome outcome = trace.replay(call, slots.data());
    if (outcome.ending == Ending::Returned) {
      count(&Counts::replays);
      ++entries_[leaf].replays;
      resumes_ = 0;
      if (!left.empty()) tree_.prefer(leaf);
      return outcome.result;
    }
    note_exit(leaf, outcome.ending);
    if (outcome.ending == Ending::Resumed) return outcome.result;
    left.push_back(leaf);
  }
  return miss(call, left.size());
}

void Cache::note_exit(Leaf leaf, Ending ending) {
  if (ending == Ending::Resumed) {
    count(&Counts::fallbacks);
    ++resumes_;
  }
  Entry& entry = entries_[leaf];
  if (++entry.exits <= kFreeExits + (kExitsPerReplay * entry.replays)) return;
  tree_.remove(leaf);
  if (entry.replays == 0) ++never_replayed_;
}

PyObject* Cache::fall_back(const guards::Call& call) {
  count(&Counts::fallbacks);
  return call.run();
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
  return fall_back(call);
}

PyObject* Cache::miss(const guards::Call& call, std::size_t exits) {
  const bool erratic = never_replayed_ >= kMaxNeverReplayed;
  if (entries_.size() >= kMaxEntries || erratic) {
    const char* cause = erratic ? "it takes another value out of a tensor on nearly every call"
                                : "it has reached the limit on recordings, as shapes or Python "
                                  "values keep changing";
    if (!std::exchange(warned_of_limit_, true) &&
        PyErr_WarnFormat(PyExc_UserWarning, 1,
                         "slipstream has stopped recording a callable after %zu recordings: %s. "
                         "Calls that match no recording run in CPython.",
                         entries_.size(), cause) < 0) {
      return nullptr;
    }
    return fall_back(call);
  }
  if (exits >= kMaxExitsPerCall) return fall_back(call);
  // Under fullgraph, a call that may have to raise must be watched.
  const bool owes_error = options_.fullgraph && last_refusal_ && is_error(*last_refusal_);
  if (pause_ == 0 || owes_error) return record(call);
  --pause_;
  return fall_back(call);
}

PyObject* Cache::record(const guards::Call& call) {
  record::Watched watched = record::watch(call, options_.planned);
  if (watched.failure) return failed(call, *std::move(watched.failure), watched.result);
  count(&Counts::recordings);
  refused_last_time_ = false;
  const guards::Program& guards = watched.trace->recording().guards;
  add({.trace = std::move(watched.trace)}, guards);
  return watched.result;
}

PyObject* Cache::failed(const guards::Call& call, record::Failure failure, PyObject* result) {
  count(&Counts::fallbacks);
  const record::Refusal refusal = failure.refusal;
  const Permanence permanence = info(refusal.reason).permanence;
  bool lasts = false;
  bool repeats = false;
  {
    const cpython::SavedError pending;
    repeats = std::exchange(refused_last_time_, result != nullptr) && last_refusal_ &&
              same_cause(*last_refusal_, refusal);
    last_refusal_ = refusal;
    // If the call changed what it had read, as an import or a lazy initialiser does, the next one
    // may well take another path.
    lasts = (permanence == Permanence::Lasting || permanence == Permanence::Excused) &&
            failure.guards.passes(call);
    if (lasts && (!failure.read_data || fruitless_ >= kFreeFailures)) {
      const guards::Program guards = std::move(failure.guards);
      add({.failure = std::move(failure)}, guards);
    } else if (++fruitless_ > kFreeFailures) {
      pause_ = 1 << std::min(fruitless_ - kFreeFailures, kMaxPauseShift);
    }
  }
  return lasts || repeats ? complain(refusal, result) : result;
}

PyObject* Cache::complain(const record::Refusal& refusal, PyObject* result) const {
  if (!options_.fullgraph || result == nullptr || !is_error(refusal)) return result;
  Py_DECREF(result);
  const std::string message = "the call ran, but could not be captured whole: " + refusal.message();
  PyErr_SetString(process.not_captured, message.c_str());
  return nullptr;
}

void Cache::add(Entry entry, const guards::Program& guards) {
  fruitless_ = 0;
  tree_.insert(guards, static_cast<Leaf>(entries_.size()), entry.trace != nullptr);
  entries_.push_back(std::move(entry));
}

std::string Cache::describe() const {
  std::string text;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry entry = entries_[index];
    text += "entry " + std::to_string(index) + ": ";
    text += entry.failure ? "refused: " + entry.failure->refusal.message() + "\n"
                          : std::to_string(entry.replays) + " replays, " +
                                std::to_string(entry.exits) + " exits\n" + entry.trace->describe();
  }
  if (const std::optional<record::Refusal> last = last_refusal_) {
    text += "last refusal: " + last->message() + "\n";
  }
  return text;
}

int Cache::traverse(visitproc visit, void* arg) const {
  for (const Entry& entry : entries_) {
    Py_VISIT((entry.failure ? entry.failure->constants : entry.trace->recording().constants).get());
  }
  return 0;
}

}  // namespace slipstream::entry
