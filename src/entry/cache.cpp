#include "entry/cache.h"

#include <algorithm>

#include "backends/backend.h"
#include "bridge/exceptions.h"
#include "cpython/errors.h"
#include "cpython/names.h"
#include "cpython/observer.h"
#include "entry/callees.h"
#include "entry/report.h"
#include "guards/wording.h"
#include "runtime/events.h"

namespace slipstream::entry {

using replay::Ending;
using trace::Permanence;
using trace::Reason;

Process process;

constexpr std::size_t kMostHints = 4096;

trace::Place place_of(const trace::Site* site) {
  if (site == nullptr || site->code == nullptr) return {};
  return {{cpython::Ref::borrow(cpython::as_object(site->code)), site->line()}};
}

class Cache::Kin final : public replay::Kin {
 public:
  Kin(Cache& cache, const guards::Call& call, std::span<const Leaf> left, Leaf first)
      : cache_(cache), call_(call), given_(left.begin(), left.end()) {
    given_.push_back(first);
  }

  Match next() override {
    while (true) {
      const Leaf leaf = cache_.tree_.find(call_, {given_.data(), given_.size()});
      if (leaf == guards::Tree::kNoLeaf) return {};
      given_.push_back(leaf);
      if (cache_.entries_[leaf].has_kin)
        return {cache_.entries_[leaf].trace.get(), cache_.tree_.slots()};
    }
  }

  [[nodiscard]] Leaf leaf_of(const replay::Trace* trace) const {
    return *std::ranges::find(given_, trace,
                              [&](Leaf leaf) { return cache_.entries_[leaf].trace.get(); });
  }

 private:
  Cache& cache_;
  const guards::Call& call_;
  c10::SmallVector<Leaf, 8> given_;
};

Cache::Cache(Options options, Callees* family)
    : options_(std::move(options)),
      family_(family),
      is_plain_(!options_.backend && (family != nullptr || !options_.only_forwards)) {
  if (options_.backend) backend_ = std::make_shared<backends::Backend>(options_.backend);
}

Cache::~Cache() = default;

PyObject* Cache::call(const guards::Call& call) {
  return is_plain_ && !runtime::is_profiling() ? dispatch(call, false) : call_with_care(call);
}

PyObject* Cache::call_with_care(const guards::Call& call) {
  if (family_ == nullptr && options_.only_forwards)
    return run_watching_callees(call, Reason::NoModel);
  const bool profiled = runtime::is_profiling();
  const runtime::Event event =
      profiled ? runtime::Event(cpython::event_name(call.target)) : runtime::Event();
  PyObject* result = dispatch(call, profiled);
  if (result == nullptr || !backend_ || !backend_->has_failed()) return result;
  Py_DECREF(result);
  backend_->raise_error();
  return nullptr;
}

// Each caller gets its own copy, in which `profiled` costs nothing.
[[gnu::always_inline]] inline PyObject* Cache::dispatch(const guards::Call& call, bool profiled) {
  PyThreadState* thread = PyThreadState_Get();
  if (cpython::inside_tool(thread)) return fall_back(call, Reason::InsideTool);
  if (process.yield_to_tracers && cpython::tool_is_watching(thread)) return yield_to_tool(call, {});
  if (policy_.searches() && !why_not_record(false)) return record(call, false);
  Leaves left;
  while (left.size() < kMaxExitsPerCall) {
    const Leaf leaf = [&] {
      const runtime::Event event =
          profiled ? runtime::Event("slipstream::guards") : runtime::Event();
      return tree_.find(call, {left.data(), left.size()});
    }();
    if (leaf == guards::Tree::kNoLeaf) break;
    if (entries_[leaf].pins_sizes) return dispatch_by_sizes(call, leaf, left, profiled);
    const Attempt attempt = try_entry(call, leaf, left, profiled);
    if (attempt.is_over) return attempt.result;
  }
  return miss(call, left.size(), false);
}

// If the call is not over, the leaf is added to `left`, or else marked as one that pins sizes.
[[gnu::always_inline]] inline Cache::Attempt Cache::try_entry(const guards::Call& call, Leaf leaf,
                                                              Leaves& left, bool profiled) {
  if (entries_[leaf].failure) {
    const std::size_t line = entries_[leaf].line;
    return {true, complain(line, fall_back(call, line))};
  }
  const replay::Trace& trace = *entries_[leaf].trace;
  if (process.yield_to_tracers && trace.is_watched_locally(PyThreadState_Get()))
    return {true, yield_to_tool(call, trace.recording().codes)};
  if (entries_[leaf].standing.sits_out()) return {true, fall_back(call, Reason::Contended)};
  std::optional<Kin> kin;
  if (entries_[leaf].has_kin) kin.emplace(*this, call, std::span(left.data(), left.size()), leaf);
  const replay::Outcome outcome =
      trace.replay(call, tree_.slots(), changes_, kin ? &*kin : nullptr, profiled);
  if (kin) leaf = kin->leaf_of(outcome.trace);
  if (outcome.ending == Ending::Returned) {
    count(&Counts::replays);
    entries_[leaf].standing.note_replay();
    if (!left.empty() || outcome.trace != &trace) tree_.prefer(leaf);
    return {true, outcome.result, true};
  }
  if (outcome.cause == replay::Cause::Sizes) {
    entries_[leaf].pins_sizes = true;
    last_exit_ = outcome.site;
    return {};
  }
  if (outcome.cause != replay::Cause::Check) return {true, give_way(call, leaf, outcome)};
  note_exit(call, leaf, outcome);
  left.push_back(leaf);
  return {outcome.ending == Ending::Resumed, outcome.result};
}

// Traces that differ only in the sizes that they pin all pass their guards. So the one that has
// served these sizes before is tried first, and then each of the others.
PyObject* Cache::dispatch_by_sizes(const guards::Call& call, Leaf first, Leaves& left,
                                   bool profiled) {
  const std::uint64_t sizes = entries_[first].trace->hash_sizes(tree_.slots());
  if (by_sizes_.size() >= kMostHints) by_sizes_.clear();
  const Hint hint = by_sizes_[sizes];
  const auto try_leaf = [&](Leaf leaf, Leaf passed) -> Attempt {
    if (left.size() >= kMaxExitsPerCall || std::ranges::find(left, leaf) != left.end() ||
        !tree_.passes(call, leaf, passed))
      return {};
    const Attempt attempt = try_entry(call, leaf, left, profiled);
    if (attempt.replayed) policy_.note_replay_by_sizes(entries_[leaf].trace->operators().size());
    if (attempt.replayed && leaf != hint.leaf) by_sizes_[sizes] = {leaf};
    return attempt;
  };
  if (hint.leaf != guards::Tree::kNoLeaf) {
    if (const Attempt attempt = try_leaf(hint.leaf, first); attempt.is_over) return attempt.result;
  }
  // Before a recording all are tried, since more than its sizes may have kept one from that call.
  const Leaf oldest = policy_.affords_sizes() ? 0 : hint.tried;
  const auto end = static_cast<Leaf>(entries_.size());
  for (const bool wants_trace : {true, false}) {
    for (Leaf leaf = end; leaf-- > oldest;) {
      if (leaf == hint.leaf || (entries_[leaf].trace != nullptr) != wants_trace) continue;
      if (const Attempt attempt = try_leaf(leaf, guards::Tree::kNoLeaf); attempt.is_over)
        return attempt.result;
    }
  }
  if (left.empty()) by_sizes_[sizes] = {.tried = end};
  return miss(call, left.size(), left.empty());
}

Counts Cache::counts_for_user() const {
  Counts sum = counts_;
  if (!options_.only_forwards || !callees_) return sum;
  for (const Callees::Callee& callee : callees_->all()) {
    for (const auto which : {&Counts::replays, &Counts::recordings, &Counts::fallbacks,
                             &Counts::side_exits, &Counts::cpp_exceptions})
      sum.*which += callee.cache->counts().*which;
  }
  return sum;
}

void Cache::claim_exceptions() {
  counts_.cpp_exceptions += std::exchange(bridge::unclaimed_exceptions, 0);
}

void Cache::note_exit(const guards::Call& call, Leaf leaf, const replay::Outcome& outcome) {
  claim_exceptions();
  last_exit_ = outcome.site;
  if (Standing& standing = entries_[leaf].standing; standing.note_exit()) {
    tree_.remove(leaf);
    policy_.note_retired(standing);
  }
  if (outcome.ending != Ending::Resumed) return;
  count(&Counts::side_exits);
  if (outcome.result != nullptr)
    policy_.note_resume(counts_.replays + counts_.recordings + counts_.fallbacks);
  count_fallback(call, journal_.line_for({Reason::SideExit, "", place_of(outcome.site)}));
}

// The trace is not at fault, so this neither retires it nor sets off a recording.
PyObject* Cache::give_way(const guards::Call& call, Leaf leaf, const replay::Outcome& outcome) {
  claim_exceptions();
  count(&Counts::side_exits);
  const bool clashed = outcome.cause == replay::Cause::Thread;
  if (clashed) entries_[leaf].standing.note_clash();
  const std::size_t line = journal_.line_for({clashed ? Reason::Contended : Reason::Signalled});
  if (outcome.ending == Ending::Restart) return fall_back(call, line);
  count_fallback(call, line);
  return outcome.result;
}

void Cache::count_fallback(const guards::Call& call, std::size_t line) {
  count(&Counts::fallbacks);
  if (journal_.count(line)) announce_fallback(call.target, journal_.lines()[line]);
}

Callees* Cache::callees_for(Reason reason) {
  if (options_.fullgraph || !Callees::may_help(reason)) return nullptr;
  if (family_ == nullptr && !callees_) callees_ = std::make_unique<Callees>(options_);
  Callees* callees = family_ != nullptr ? family_ : callees_.get();
  return callees->pays() ? callees : nullptr;
}

PyObject* Cache::fall_back(const guards::Call& call, std::size_t line) {
  count_fallback(call, line);
  return run_watching_callees(call, journal_.lines()[line].cause.reason);
}

PyObject* Cache::run_watching_callees(const guards::Call& call, Reason reason) {
  Callees* callees = callees_for(reason);
  if (callees == nullptr) return call.run();
  const Callees::Watch watch(*callees, call.target, family_ == nullptr);
  return call.run();
}

PyObject* Cache::fall_back(const guards::Call& call, Reason reason) {
  return fall_back(call, journal_.line_for({reason}));
}

PyObject* Cache::yield_to_tool(const guards::Call& call, std::span<PyCodeObject* const> codes) {
  if (!std::exchange(process.warned_of_tracer, true) &&
      PyErr_WarnEx(PyExc_UserWarning,
                   "a debugger, tracer, profiler or coverage tool is active, so code under "
                   "slipstream.compile runs in CPython; set slipstream.config.yield_to_tracers = "
                   "False to replay anyway",
                   1) < 0) {
    return nullptr;
  }
  const std::string culprit = cpython::tool_callbacks(PyThreadState_Get(), codes);
  return fall_back(call, journal_.line_for({Reason::ToolActive, culprit}));
}

std::optional<Reason> Cache::why_not_record(bool by_sizes) const {
  if (policy_.is_erratic()) return Reason::Erratic;
  const std::size_t sized = policy_.traces_by_sizes();
  if ((by_sizes ? sized / kSizesPerRecording : entries_.size() - sized) >= process.recompile_limit)
    return Reason::TooManyRecordings;
  return std::nullopt;
}

PyObject* Cache::miss(const guards::Call& call, std::size_t exits, bool by_sizes) {
  if (exits != 0) count(&Counts::side_exits);
  if (const std::optional<Reason> reason = why_not_record(by_sizes)) {
    if (family_ == nullptr && !std::exchange(warned_of_limit_, true) &&
        PyErr_WarnFormat(PyExc_UserWarning, 1,
                         "slipstream has stopped recording a callable after %zu recordings: %s. "
                         "Calls that match no recording run in CPython.",
                         entries_.size(), std::string(info(*reason).what).c_str()) < 0) {
      return nullptr;
    }
    return fall_back(call, *reason);
  }
  if (exits >= kMaxExitsPerCall) return fall_back(call, Reason::TooManyExits);
  if (by_sizes && !policy_.affords_sizes()) {
    policy_.note_miss_by_sizes();
    return fall_back(call, journal_.line_for({Reason::PinnedSizes, "", place_of(last_exit_)}));
  }
  if (!last_refusal_) return record(call, by_sizes);
  // Under fullgraph, a call that may have to raise must be watched.
  if (options_.fullgraph && is_error(journal_.lines()[*last_refusal_].cause.reason)) {
    return record(call, by_sizes);
  }
  return policy_.sits_out() ? fall_back(call, *last_refusal_) : record(call, by_sizes);
}

Cache::Entry Cache::explain_last_exit() const {
  return {.cause = "a check failed", .place = place_of(last_exit_)};
}

Cache::Entry Cache::explain_miss(const guards::Call& call) const {
  std::vector<const guards::Program*> programs;
  for (const Entry& entry : entries_) {
    if (entry.trace) programs.push_back(&entry.trace->recording().guards());
  }
  if (programs.empty()) return {};
  Entry entry{.cause = guards::describe_miss(programs, call)};
  if (!entry.cause.empty()) return entry;
  return explain_last_exit();
}

void Cache::learn_changes(const guards::Call& call) {
  if (options_.dynamic == true) changes_.expect(call);
  std::vector<PyObject*> slots;
  const auto learn = [&](const guards::Program& guards) {
    slots.resize(guards.slots);
    changes_.learn(guards, call, slots.data(), {});
  };
  for (const Entry& entry : entries_) {
    if (entry.trace) learn(entry.trace->recording().guards());
  }
  if (doubted_) learn(doubted_->guards);
}

guards::Changes Cache::changes_to_allow() const {
  guards::Changes allowed = options_.dynamic == false ? guards::Changes() : changes_;
  const auto training = std::ranges::count_if(entries_, [](const Entry& entry) {
    return entry.trace && entry.trace->recording().differentiates;
  });
  if (options_.dynamic != true && Policy::keeps_sizes_fixed(training)) allowed.sizes = false;
  return allowed;
}

bool Cache::has_twin(const replay::Trace& trace) const {
  const trace::Recording& own = trace.recording();
  const auto same_guards = [](const trace::Epoch& a, const trace::Epoch& b) {
    return a.state == b.state && a.guards.steps == b.guards.steps;
  };
  return own.digest != 0 && std::ranges::any_of(entries_, [&](const Entry& entry) {
           return entry.trace && !entry.standing.is_retired() &&
                  entry.trace->recording().digest == own.digest &&
                  std::ranges::equal(entry.trace->recording().epochs, own.epochs, same_guards);
         });
}

PyObject* Cache::record(const guards::Call& call, bool by_sizes) {
  const runtime::Event event("slipstream::record");
  // Now, since the call may change what it has read.
  Entry entry = by_sizes ? explain_last_exit() : explain_miss(call);
  const std::shared_ptr<const record::Failure> doubted = doubted_;
  const std::vector<Leaf> passing = possible_kin(call);
  if (!by_sizes) learn_changes(call);
  std::optional<Callees::Watch> rest_of_call;
  const auto watch_callees = [&](Reason reason) {
    if (Callees* callees = callees_for(reason))
      rest_of_call.emplace(*callees, call.target, family_ == nullptr);
  };
  record::Watched watched = record::watch(call, {.fullgraph = options_.fullgraph,
                                                 .inlines_functions = inlines_functions_,
                                                 .records_backward = records_backward_,
                                                 .changes = changes_to_allow(),
                                                 .doubted = doubted ? &doubted->guards : nullptr,
                                                 .on_refusal = watch_callees});
  rest_of_call.reset();
  std::shared_ptr<replay::Trace> trace;
  if (watched.recording) {
    const cpython::SavedError pending;
    trace = std::make_shared<replay::Trace>(*std::move(watched.recording));
    watched.failure = compile(*trace);
  }
  claim_exceptions();
  if (watched.failure) return failed(call, *std::move(watched.failure), watched.result);
  count(&Counts::recordings);
  refused_last_time_ = false;
  const std::vector<guards::Route>& rewritten = trace->recording().rewritten;
  changes_.numbers.insert(rewritten.begin(), rewritten.end());
  if (has_twin(*trace)) {
    const cpython::SavedError pending;
    trace.reset();
    return watched.result;
  }
  policy_.note_new_trace();
  if (by_sizes) policy_.note_trace_by_sizes(trace->operators().size());
  entry.pins_sizes = by_sizes;
  entry.trace = std::move(trace);
  add(std::move(entry));
  link_kin(passing);
  announce_trace(call.target, entries_.back());
  return watched.result;
}

std::optional<record::Failure> Cache::compile(replay::Trace& trace) const {
  const trace::Recording& recording = trace.recording();
  trace::Refusal refusal{Reason::Interrupted, "an operator that it had called was deregistered"};
  if (!recording.lost_an_operator()) {
    try {
      trace.compile(backend_.get());
      return std::nullopt;
    } catch (const std::exception& error) {
      bridge::count_exceptions();
      refusal = {Reason::Malformed, error.what()};
    }
  }
  return record::Failure{.refusal = std::move(refusal),
                         .guards = recording.guards(),
                         .constants = recording.constants,
                         .read_data = recording.read_data};
}

PyObject* Cache::failed(const guards::Call& call, record::Failure failure, PyObject* result) {
  const std::size_t line = journal_.line_for(failure.refusal);
  const Permanence permanence = info(failure.refusal.reason).permanence;
  const bool repeats =
      std::exchange(refused_last_time_, result != nullptr) && last_refusal_ == line;
  last_refusal_ = line;
  inlines_functions_ &= !failure.in_function;
  records_backward_ &= !failure.in_backward;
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
    if (lasts && (!failure.read_data || policy_.has_lost_hope())) {
      policy_.note_new_refusal();
      add({.failure = std::move(failure), .line = line});
    } else {
      policy_.note_fruitless_recording();
    }
  }
  count_fallback(call, line);
  return lasts || repeats ? complain(line, result) : result;
}

PyObject* Cache::complain(std::size_t line, PyObject* result) const {
  if (!options_.fullgraph || result == nullptr) return result;
  const trace::Refusal refusal = journal_.lines()[line].cause;
  if (!is_error(refusal.reason)) return result;
  Py_DECREF(result);
  const std::string message = "the call ran, but could not be captured whole: " + refusal.message();
  PyErr_SetString(process.not_captured, message.c_str());
  return nullptr;
}

void Cache::add(Entry entry) {
  const auto leaf = static_cast<Leaf>(entries_.size());
  if (entry.failure) {
    tree_.insert(std::exchange(entry.failure->guards, {}), {}, leaf, false);
  } else {
    const trace::Recording& own = entry.trace->recording();
    tree_.insert(own.guards(), wanted_slots(own.epochs[0]), leaf, true);
  }
  entries_.push_back(std::move(entry));
}

std::vector<Cache::Leaf> Cache::possible_kin(const guards::Call& call) const {
  std::vector<Leaf> found;
  for (Leaf leaf = 0; leaf < std::ssize(entries_); ++leaf) {
    const Entry& entry = entries_[leaf];
    if (entry.trace && !entry.standing.is_retired() && !entry.trace->recording().barriers.empty() &&
        entry.trace->recording().guards().passes(call))
      found.push_back(leaf);
  }
  return found;
}

void Cache::link_kin(std::span<const Leaf> candidates) {
  const auto first_digest = [](const Entry& entry) {
    const bool has_one = entry.trace && !entry.trace->recording().barriers.empty();
    return has_one ? std::optional(entry.trace->recording().barriers[0].digest) : std::nullopt;
  };
  const std::optional<std::uint64_t> own = first_digest(entries_.back());
  for (const Leaf leaf : candidates) {
    if (own && own == first_digest(entries_[leaf]))
      entries_.back().has_kin = entries_[leaf].has_kin = true;
  }
}

int Cache::traverse(visitproc visit, void* arg) const {
  for (const Entry& entry : entries_) {
    Py_VISIT((entry.failure ? entry.failure->constants : entry.trace->recording().constants).get());
  }
  if (doubted_) Py_VISIT(doubted_->constants.get());
  Py_VISIT(options_.backend.get());
  Py_VISIT(options_.reduce.get());
  if (const int status = backend_ ? backend_->traverse(visit, arg) : 0) return status;
  if (!callees_) return 0;
  for (const Callees::Callee& callee : callees_->all()) {
    if (const int status = callee.cache->traverse(visit, arg)) return status;
  }
  return 0;
}

}  // namespace slipstream::entry
