// How a call finds its traces, and goes from each to the next.
#include "entry/cache.h"

#include <algorithm>

#include "backends/backend.h"
#include "cpython/names.h"
#include "cpython/observer.h"
#include "entry/callees.h"
#include "runtime/events.h"

namespace slipstream::entry {

using replay::Ending;
using trace::Reason;

Process process;

namespace {

constexpr std::size_t kMostHints = 4096;
constexpr Time kLeastForPlanning = 4 * kMillisecond;
constexpr std::uint64_t kRefusalsOfIdle = 8;
// Other threads get their turn after so many junctions.
constexpr std::uint64_t kJunctionsPerSwitch = 32;

}  // namespace

trace::Place place_of(const trace::Site* site) {
  if (site == nullptr || site->code == nullptr) return {};
  return {{cpython::Ref::borrow(cpython::as_object(site->code)), site->line()}};
}

Visit::Visit(Cache& own_cache, bool is_profiled)
    : Owner(own_cache.changes_), cache(own_cache), profiled(is_profiled) {}

PyObject* Visit::call_part(PyObject* callee, PyObject* const* args, Py_ssize_t positional,
                           PyObject* keyword_names) {
  const guards::Call call{callee, args, positional, keyword_names, bridge::ThreadState::current()};
  Cache* part = cache.family_.part_for(callee);
  if (part == nullptr) return cache.run_watching_callees(call, *this, Reason::Cut);
  part->changes_.sizes |= changes.sizes;
  Visit inner(*part, profiled);
  inner.is_under_hook = is_under_hook;
  const std::uint64_t exits = part->counts_.side_exits;
  PyObject* result = Callees::call_part(call, inner);
  if (inner.way == Way::Recorded) note(Way::Recorded);
  for (std::uint64_t exit = exits; exit < part->counts_.side_exits && !cache.options_.only_forwards;
       ++exit)
    cache.count(&Counts::side_exits);
  if (inner.complaint) complaint = std::move(inner.complaint);
  eager += inner.eager;
  saved += inner.saved;
  cache.allowance_.trying.add(inner.saved);
  return result;
}

void Visit::pause(const trace::Junction& junction, PyObject* result) {
  frame.move_to(PyTuple_GET_ITEM(result, 0), junction.code, junction.unit);
  frame.resize(junction.slots);
  Py_ssize_t next = 1;
  for (const std::size_t slot : junction.assigned)
    frame.set(slot, Py_NewRef(PyTuple_GET_ITEM(result, next++)));
  for (const std::size_t slot : junction.cleared) frame.set(slot, nullptr);
  Py_DECREF(result);
  is_paused = true;
  if (!junction.heads_loop()) return;
  std::optional<Callees::Watch> watch;
  if (PyGen_Check(frame.slots.back()) && cache.watches_callees(Reason::Cut))
    watch.emplace(cache.family_, nullptr);
  frame.turn(junction.body_unit, junction.end_unit);
}

Cache::Cache(Options options, Callees* family)
    : options_(std::move(options)),
      callees_(family == nullptr ? std::make_unique<Callees>(options_) : nullptr),
      family_(family != nullptr ? *family : *callees_),
      is_plain_(!options_.backend && (family != nullptr || !options_.only_forwards)) {
  if (options_.backend) backend_ = std::make_shared<backends::Backend>(options_.backend);
}

Cache::~Cache() = default;

// If the call is not over, the leaf has been added to `left`, is marked as one that pins sizes, or
// is to be tried again.
[[gnu::always_inline]] inline Cache::Attempt Cache::try_entry(Search& search, Leaf leaf) {
  Entry& entry = search.anchor[leaf];
  Visit& visit = search.visit;
  if (entry.failure) {
    const std::size_t line = entry.line;
    allowance_.trying.spend(search.anchor.cost_of_miss());
    complain(visit, line);
    return {true, fall_back(search.call, visit, line)};
  }
  const trace::Recording& recording = entry.trace->recording();
  if (process.yield_to_tracers && entry.trace->is_watched_locally(PyThreadState_Get()))
    return {true, yield_to_tool(search.call, visit, recording.codes)};
  const std::size_t known = changes_.count();
  visit.is_thrifty = !allowance_.trying.has(kLeastForPlanning);
  ++entry.running;
  const replay::Outcome outcome =
      entry.trace->replay(search.call, search.anchor.tree.slots(), visit, visit.profiled);
  Attempt attempt{true, outcome.result};
  if (outcome.ending == Ending::Returned) [[likely]] {
    entry.replays += outcome.turns;
    visit.eager += recording.costs.eager * outcome.turns;
    note_saving(visit, (recording.costs.saving * outcome.turns) - outcome.waste);
    if (!search.left.empty()) search.anchor.tree.prefer(leaf);
    if (recording.junction && outcome.result != nullptr)
      visit.pause(*recording.junction, std::exchange(attempt.result, nullptr));
  } else {
    attempt = note_exit(search, leaf, entry, outcome, known);
  }
  --entry.running;
  return attempt;
}

[[gnu::always_inline]] inline void Cache::note_saving(Visit& visit, Time saving) {
  visit.saved += saving;
  allowance_.trying.add(saving);
  if (saving > 0) [[likely]] {
    allowance_.recording.add(saving / kShareReinvested);
    family_.account.recording.add(saving / kShareReinvested);
  } else if (!allowance_.trying.has()) {
    last_fallback_ = journal_.line_for({Reason::NoGain});
  }
}

[[gnu::always_inline]] inline PyObject* Cache::dispatch(Anchor& anchor, const guards::Call& call,
                                                        Visit& visit) {
  PyThreadState* thread = PyThreadState_Get();
  if (cpython::inside_tool(thread)) return fall_back(call, visit, Reason::InsideTool);
  if (process.yield_to_tracers && cpython::tool_is_watching(thread))
    return yield_to_tool(call, visit, {});
  if (!allowance_.trying.has() && !options_.fullgraph) [[unlikely]] {
    return journal_.lines().empty() ? fall_back(call, visit, Reason::NoGain)
                                    : fall_back(call, visit, last_fallback_);
  }
  Search search{anchor, call, visit};
  while (search.left.size() < kMaxExits) {
    const Leaf leaf = [&] {
      const runtime::Event event =
          visit.profiled ? runtime::Event("slipstream::guards") : runtime::Event();
      return anchor.tree.find(call, {search.left.data(), search.left.size()});
    }();
    if (leaf == kNoLeaf) break;
    if (anchor[leaf].pins_sizes) return dispatch_by_sizes(search, leaf);
    const Attempt attempt = try_entry(search, leaf);
    if (attempt.is_over) return attempt.result;
  }
  return miss(search);
}

[[gnu::always_inline]] inline PyObject* Cache::run(const guards::Call& call, Visit& visit) {
  PyObject* result = dispatch(start_, call, visit);
  if (visit.is_paused) [[unlikely]] {
    result = go_on(visit);
  }
  if (visit.way != Visit::Way::FellBack || visit.eager > usual_eager_) usual_eager_ = visit.eager;
  count(visit.way == Visit::Way::Replayed   ? &Counts::replays
        : visit.way == Visit::Way::Recorded ? &Counts::recordings
                                            : &Counts::fallbacks);
  return result;
}

PyObject* Cache::call(const guards::Call& call) {
  Visit visit(*this, runtime::is_profiling());
  PyObject* result = is_plain_ && !visit.profiled ? run(call, visit) : this->call(call, visit);
  return visit.complaint ? raise_complaint(visit, result) : result;
}

PyObject* Cache::call(const guards::Call& call, Visit& visit) {
  if (!is_callee() && options_.only_forwards)
    return run_watching_callees(call, visit, Reason::NoModel);
  const runtime::Event event =
      visit.profiled ? runtime::Event(cpython::event_name(call.target)) : runtime::Event();
  PyObject* result = run(call, visit);
  if (result == nullptr || !backend_ || !backend_->has_failed()) return result;
  Py_DECREF(result);
  backend_->raise_error();
  return nullptr;
}

PyObject* Cache::go_on(Visit& visit) {
  cpython::PausedFrame& frame = visit.frame;
  PyObject* result = nullptr;
  for (std::uint64_t passed = 1; std::exchange(visit.is_paused, false); ++passed) {
    const bool has_raised = PyErr_Occurred() != nullptr;
    const bool goes_on = !has_raised && PyErr_CheckSignals() == 0 &&
                         (passed % kJunctionsPerSwitch != 0 || cpython::let_interpreter_attend());
    const guards::Call rest{.target = frame.function,
                            .args = frame.slots.data(),
                            .positional = std::ssize(frame.slots),
                            .state = bridge::ThreadState::current(),
                            .frame = &frame};
    result = goes_on ? dispatch(anchor_at(frame.code, frame.unit), rest, visit)
                     : fall_back(rest, visit, has_raised ? Reason::Raised : Reason::Signalled);
  }
  frame.release();
  return result;
}

Anchor& Cache::anchor_at(PyCodeObject* code, int unit) {
  for (const std::unique_ptr<Anchor>& anchor : junctions_) {
    if (anchor->unit == unit && anchor->code.get() == cpython::as_object(code)) return *anchor;
  }
  return *junctions_.emplace_back(std::make_unique<Anchor>(code, unit));
}

// Traces that differ only in the sizes that they pin all pass their guards. So the one that has
// served these sizes before is tried first, and then each of the others.
PyObject* Cache::dispatch_by_sizes(Search& search, Leaf first) {
  Anchor& anchor = search.anchor;
  const std::uint64_t sizes = anchor[first].trace->hash_sizes(anchor.tree.slots());
  if (anchor.by_sizes.size() >= kMostHints) anchor.by_sizes.clear();
  const Anchor::Hint hint = anchor.by_sizes[sizes];
  const auto try_leaf = [&](Leaf leaf, Leaf passed) -> Attempt {
    if (search.left.size() >= kMaxExits || std::ranges::count(search.left, leaf) != 0 ||
        !anchor.tree.passes(search.call, leaf, passed))
      return {};
    // It is one of several, so the next turn may need another.
    const bool ran_turns = std::exchange(search.visit.runs_turns, false);
    const Attempt attempt = try_entry(search, leaf);
    search.visit.runs_turns = ran_turns;
    if (attempt.is_over && leaf != hint.leaf && search.visit.way != Visit::Way::FellBack)
      anchor.by_sizes[sizes] = {leaf};
    return attempt;
  };
  if (hint.leaf != kNoLeaf) {
    if (const Attempt attempt = try_leaf(hint.leaf, first); attempt.is_over) return attempt.result;
  }
  // Before a recording all are tried, since more than its sizes may have kept one from that call.
  const Leaf oldest = affords_recording(anchor) ? 0 : hint.tried;
  const auto end = static_cast<Leaf>(anchor.entries().size());
  for (const bool wants_trace : {true, false}) {
    for (Leaf leaf = end; leaf-- > oldest;) {
      if (leaf == hint.leaf || leaf >= std::ssize(anchor.entries()) ||
          (anchor[leaf].trace != nullptr) != wants_trace)
        continue;
      if (const Attempt attempt = try_leaf(leaf, kNoLeaf); attempt.is_over) return attempt.result;
    }
  }
  search.by_sizes = search.left.empty();
  if (search.by_sizes) anchor.by_sizes[sizes] = {.tried = end};
  return miss(search);
}

Counts Cache::counts_for_user() const {
  Counts sum = counts_;
  if (!options_.only_forwards || is_callee()) return sum;
  for (const Callees::Callee& callee : callees_->all()) {
    for (const auto which : {&Counts::replays, &Counts::recordings, &Counts::fallbacks,
                             &Counts::side_exits, &Counts::cpp_exceptions})
      sum.*which += callee.cache->counts().*which;
  }
  return sum;
}

std::vector<const Entry*> Cache::entries() const {
  std::vector<const Entry*> all;
  const auto add = [&](const Anchor& anchor) {
    for (const std::unique_ptr<Entry>& entry : anchor.entries()) all.push_back(entry.get());
  };
  add(start_);
  for (const std::unique_ptr<Anchor>& anchor : junctions_) add(*anchor);
  return all;
}

const Anchor* Cache::find_anchor(PyObject* code, int unit) const {
  if (code == nullptr) return &start_;
  const auto found = std::ranges::find_if(junctions_, [&](const std::unique_ptr<Anchor>& anchor) {
    return anchor->unit == unit && anchor->code.get() == code;
  });
  return found != junctions_.end() ? found->get() : nullptr;
}

bool Cache::is_idle() const {
  if (counts_.replays != 0) return false;
  if (last_refusal_) return counts_.fallbacks >= kRefusalsOfIdle;
  const auto may_gain = [](const Entry* entry) {
    const trace::Recording* recording = entry->trace ? &entry->trace->recording() : nullptr;
    const auto has_part = [](const trace::Barrier& each) { return each.call && each.call->is_cut; };
    return recording != nullptr &&
           (std::ranges::any_of(recording->barriers, has_part) ||
            (recording->has_operators && recording->costs.saving > trace::cost::kOfferedCall));
  };
  return counts_.recordings != 0 && std::ranges::none_of(entries(), may_gain);
}

int Cache::traverse(visitproc visit, void* arg) const {
  const auto visit_place = [&](const trace::Place& place) {
    for (const auto& [code, line] : place) Py_VISIT(code.get());
    return 0;
  };
  const auto visit_anchor = [&](const Anchor& anchor) {
    Py_VISIT(anchor.code.get());
    if (anchor.doubted) Py_VISIT(anchor.doubted->constants.get());
    for (const std::unique_ptr<Entry>& entry : anchor.entries()) {
      Py_VISIT(entry->constants());
      if (const int status =
              visit_place(entry->failure ? entry->failure->refusal.place : entry->place))
        return status;
    }
    return 0;
  };
  if (const int status = visit_anchor(start_)) return status;
  for (const std::unique_ptr<Anchor>& anchor : junctions_) {
    if (const int status = visit_anchor(*anchor)) return status;
  }
  for (const Journal::Line& line : journal_.lines()) {
    if (const int status = visit_place(line.cause.place)) return status;
  }
  Py_VISIT(options_.backend.get());
  Py_VISIT(options_.reduce.get());
  if (const int status = backend_ ? backend_->traverse(visit, arg) : 0) return status;
  return callees_ ? callees_->traverse(visit, arg) : 0;
}

}  // namespace slipstream::entry
