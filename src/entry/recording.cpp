// What becomes of a call that no trace fits.
#include <algorithm>

#include "bridge/exceptions.h"
#include "cpython/errors.h"
#include "cpython/observer.h"
#include "entry/callees.h"
#include "entry/orphans.h"
#include "entry/report.h"
#include "guards/wording.h"
#include "runtime/events.h"

namespace slipstream::entry {

using trace::Permanence;
using trace::Reason;

namespace {

// So many traces that differ only in their sizes count as one, against the limit on recordings.
constexpr std::size_t kSizesPerRecording = 4;
// At that limit, one that has never replayed makes room after misses of so many times its cost.
constexpr Time kMissesPerReplacement = 128;
constexpr int kDoubts = 4;  // recordings
// Fixed sizes make a whole step one plan. The first step makes the optimiser's state, and the
// second is the usual one.
constexpr std::ptrdiff_t kFixedSteps = 2;

std::span<PyObject* const> constants_of(const Entry& entry) {
  PyObject* list = entry.constants();
  return {PySequence_Fast_ITEMS(list), static_cast<std::size_t>(PyList_GET_SIZE(list))};
}

}  // namespace

bool Cache::affords_recording(const Anchor& anchor) const {
  return !process.warm_up_is_over && (anchor.recordings == 0 || (allowance_.recording.has() &&
                                                                 family_.account.recording.has()));
}

PyObject* Cache::miss(Search& search) {
  const guards::Call& call = search.call;
  Visit& visit = search.visit;
  allowance_.trying.spend(search.anchor.cost_of_miss());
  if (process.warm_up_is_over) {
    search.anchor.reinstate();
    return fall_back(call, visit, Reason::WarmUpOver);
  }
  if (call.frame != nullptr && cpython::tool_is_watching(PyThreadState_Get()))
    return fall_back(call, visit, Reason::ToolActive);
  // Under fullgraph, a call that may have to raise must be watched.
  const bool may_raise = options_.fullgraph && last_refusal_ &&
                         is_error(journal_.lines()[*last_refusal_].cause.reason);
  if (!may_raise && !affords_recording(search.anchor)) {
    if (last_refusal_) return fall_back(call, visit, *last_refusal_);
    if (search.by_sizes || !search.left.empty()) {
      const Reason reason = search.by_sizes ? Reason::PinnedSizes : Reason::Erratic;
      return fall_back(call, visit, journal_.line_for({reason, "", search.place_of_exit()}));
    }
    if (!unsettled_) unsettled_ = journal_.line_for({Reason::Unsettled, last_cause_});
    return fall_back(call, visit, *unsettled_);
  }
  if (!make_room(search)) {
    if (!is_callee() && !std::exchange(warned_of_limit_, true) &&
        PyErr_WarnFormat(PyExc_UserWarning, 1,
                         "slipstream has stopped recording a callable after %zu recordings: %s. "
                         "Calls that match no recording run in CPython.",
                         search.anchor.entries().size(),
                         std::string(info(Reason::TooManyRecordings).what).c_str()) < 0) {
      visit.note(Visit::Way::FellBack);
      return call.frame != nullptr ? call.run() : nullptr;
    }
    return fall_back(call, visit, Reason::TooManyRecordings);
  }
  if (search.left.size() < kMaxExits) return record(search);
  weigh_recording(search);
  return fall_back(call, visit, Reason::TooManyExits);
}

bool Cache::make_room(Search& search) {
  const auto is_full = [&] {
    const auto alike = std::ranges::count_if(search.anchor.entries(), [&](const auto& entry) {
      return entry->pins_sizes == search.by_sizes;
    });
    return alike / (search.by_sizes ? kSizesPerRecording : 1) >= process.recompile_limit;
  };
  if (!is_full()) return true;
  missed_at_limit_ += usual_eager_;
  bool may_replace = missed_at_limit_ >= kMissesPerReplacement * last_recording_;
  const Entries removed = search.anchor.remove_if([&](const Entry& entry) {
    return entry.is_retired ||
           (entry.trace && entry.replays == 0 && std::exchange(may_replace, false));
  });
  return !is_full();
}

Entry Cache::explain_miss(Search& search) const {
  std::vector<const Entry*> entries;
  std::vector<const guards::Program*> programs;
  bool was_retired = false;
  for (const std::unique_ptr<Entry>& entry : search.anchor.entries()) {
    if (!entry->trace) continue;
    if (entry->is_retired && entry->guards().passes(search.call)) was_retired = true;
    if (entry->is_retired) continue;
    entries.push_back(entry.get());
    programs.push_back(&entry->guards());
  }
  guards::Miss miss = guards::describe_miss(programs, search.call);
  if (search.exit && (miss.step == nullptr || miss.step->site <= search.exit->site))
    return {.cause = "a check failed", .place = search.place_of_exit()};
  if (was_retired) return {.cause = "calls left an older trace, which is now cut or more general"};
  if (miss.step == nullptr && search.anchor.code) {
    const trace::Site start{cpython::as<PyCodeObject>(search.anchor.code.get()),
                            search.anchor.unit};
    return {.cause = "another trace ends at a junction", .place = place_of(&start)};
  }
  if (miss.step == nullptr) return {};
  search.exit.reset();
  search.by_sizes = false;
  if (miss.step->pins) note_place(search, *entries[miss.program], miss.step->site - 1);
  return {.cause = std::move(miss.text)};
}

void Cache::learn_changes(const Anchor& anchor, const guards::Call& call) {
  if (options_.dynamic == true) changes_.expect(call);
  std::vector<PyObject*> slots;
  const auto learn = [&](const guards::Program& guards) {
    slots.resize(guards.slots);
    changes_.learn(guards, call, slots.data(), {});
  };
  for (const std::unique_ptr<Entry>& entry : anchor.entries()) {
    if (entry->trace) learn(entry->guards());
  }
  if (anchor.doubted) learn(anchor.doubted->guards);
}

guards::Changes Cache::changes_to_allow(const Anchor& anchor) const {
  // What a loop counts with must be free, or each turn would need a trace.
  if (options_.dynamic == false)
    return anchor.code ? guards::Changes{.numbers = changes_.numbers} : guards::Changes();
  guards::Changes allowed = changes_;
  allowed.sizes &= !uses_transforms_;
  const auto training = std::ranges::count_if(anchor.entries(), [](const auto& entry) {
    return entry->trace && entry->trace->recording().differentiates;
  });
  // The last recording that it can afford must serve all sizes.
  const Time price = price_of_recording(last_recording_, anchor.recordings);
  if (options_.dynamic != true && !changes_.sizes_from_data && training > 0 &&
      training < kFixedSteps && allowance_.recording.has((2 * price) + 1))
    allowed.sizes = false;
  return allowed;
}

PyObject* Cache::record(Search& search) {
  const runtime::Event event("slipstream::record");
  Anchor& anchor = search.anchor;
  const guards::Call& call = search.call;
  // Now, since the call may change what it has read.
  Entry entry = explain_miss(search);
  last_cause_ = entry.cause;
  if (!search.by_sizes) learn_changes(anchor, call);
  weigh_recording(search);
  const std::shared_ptr<const record::Failure> doubted = anchor.doubted;
  const bool recomputes = options_.recomputes && call.state.only_saves_are_hooked;
  const bool can_cut = !recomputes && !cpython::tool_is_watching(PyThreadState_Get());
  std::optional<Callees::Watch> rest_of_call;
  const auto watch_callees = [&](Reason reason) {
    if (!recomputes && watches_callees(reason))
      rest_of_call.emplace(family_, call.frame == nullptr ? call.target : nullptr);
  };
  record::Watched watched =
      record::watch(call, {.fullgraph = options_.fullgraph,
                           .inlines_functions = inlines_functions_,
                           .records_backward = records_backward_ && !recomputes,
                           .compiles_checkpoints = !backend_,
                           .recomputes = recomputes,
                           .changes = changes_to_allow(anchor),
                           .cuts = can_cut ? &family_.cuts : nullptr,
                           .doubted = doubted ? &doubted->guards : nullptr,
                           .on_refusal = watch_callees});
  rest_of_call.reset();
  pay_for_recording(search, watched.recording ? watched.recording->costs : watched.failure->costs);
  {
    const cpython::SavedError pending;
    if (watched.recording) {
      entry.trace = std::make_unique<replay::Trace>(*std::move(watched.recording));
      watched.failure = compile(*entry.trace);
    }
    claim_exceptions();
    if (watched.failure) {
      entry.trace.reset();
      note_failure(search, *std::move(watched.failure), watched.result != nullptr);
    } else {
      search.visit.note(Visit::Way::Recorded);
      last_refusal_.reset();
      refused_last_time_ = false;
      uses_transforms_ |= entry.trace->recording().transforms;
      const std::vector<guards::Route>& rewritten = entry.trace->recording().rewritten;
      changes_.numbers.insert(rewritten.begin(), rewritten.end());
      entry.pins_sizes =
          search.by_sizes && !(search.exit && family_.cuts.has(search.exit->place.cut));
      Entry& added = anchor.add(std::move(entry));
      ++added.running;
      announce_trace(call.target, added);
      drop_dead_traces(added);
      --added.running;
    }
  }
  if (!watched.junction) return watched.result;
  search.visit.pause(*watched.junction, watched.result);
  return nullptr;
}

void Cache::pay_for_recording(Search& search, const trace::Costs& costs) {
  const Time price = price_of_recording(costs.recording, search.anchor.recordings++);
  allowance_.recording.spend(price);
  // What it starts with goes twice as fast while nothing replays.
  if (std::exchange(replays_at_recording_, counts_.replays) == counts_.replays &&
      search.anchor.recordings > kWarmUpRecordings)
    allowance_.recording.spend_at_most(price);
  family_.account.recording.spend(price);
  search.visit.eager += costs.eager;
  last_recording_ = costs.recording;
  missed_at_limit_ = 0;
}

std::optional<record::Failure> Cache::compile(replay::Trace& trace) const {
  const trace::Recording& recording = trace.recording();
  trace::Refusal refusal{Reason::Interrupted, "an operator that it had called was deregistered"};
  if (!recording.lost_an_operator()) {
    try {
      if (!trace.compile(backend_.get(), family_.freezer)) {
        refusal = {Reason::Hooked};
      } else if (const trace::Barrier* barrier = trace.impassable_barrier()) {
        refusal = {Reason::CannotResume, "", place_of(&recording.sites[barrier->site])};
      } else {
        return std::nullopt;
      }
    } catch (const std::exception& error) {
      bridge::count_exceptions();
      refusal = {Reason::Malformed, error.what()};
    }
  }
  return record::Failure{.refusal = std::move(refusal),
                         .guards = recording.guards(),
                         .constants = recording.constants,
                         .read_data = recording.read_data,
                         .costs = recording.costs};
}

// Only a definition that the newest trace does without can have been replaced.
void Cache::drop_dead_traces(const Entry& newest) {
  const std::vector<const Entry*> all = entries();
  Objects suspects;
  for (const Entry* entry : all) {
    if (entry != &newest)
      std::ranges::copy_if(constants_of(*entry), std::inserter(suspects, suspects.end()),
                           is_definition);
  }
  if (!is_callee()) {
    for (const Callees::Callee& callee : callees_->all()) suspects.insert(callee.code.get());
  }
  for (PyObject* object : constants_of(newest)) suspects.erase(object);
  if (suspects.empty()) return;
  const Objects orphans = find_orphans(suspects);
  if (orphans.empty()) return;
  const auto is_dead = [&](const Entry& entry) {
    if (std::ranges::none_of(constants_of(entry),
                             [&](PyObject* each) { return orphans.contains(each); }))
      return false;
    // The program was edited, which is no sign that it is erratic.
    const Time refund = entry.replays != 0 ? entry.trace->recording().costs.recording : 0;
    allowance_.recording.add(refund);
    family_.account.recording.add(refund);
    return true;
  };
  Entries dead = start_.remove_if(is_dead);
  for (const std::unique_ptr<Anchor>& anchor : junctions_)
    std::ranges::move(anchor->remove_if(is_dead), std::back_inserter(dead));
  if (!is_callee()) callees_->drop(orphans);
}

void Cache::note_failure(Search& search, record::Failure failure, bool returned) {
  const std::size_t line = journal_.line_for(failure.refusal);
  const Permanence permanence = info(failure.refusal.reason).permanence;
  const bool repeats = std::exchange(refused_last_time_, returned) && last_refusal_ == line;
  last_refusal_ = line;
  inlines_functions_ &= !failure.in_function || (!repeats && !failure.guards.passes(search.call));
  records_backward_ &= !failure.in_backward;
  uses_transforms_ |= failure.wants_fixed_sizes;
  // If the call changed what it had read, as an import or a lazy initialiser does, the next one may
  // well take another path.
  const bool lasts = (permanence == Permanence::Lasting || permanence == Permanence::Excused) &&
                     failure.guards.passes(search.call);
  if (failure.refusal.reason == Reason::Finaliser)
    search.anchor.doubted = std::make_shared<record::Failure>(failure);
  // Data may have led to it, but calls keep meeting it.
  const bool is_sure = !failure.read_data || (repeats && search.anchor.recordings >= kDoubts);
  const bool has_remedy = failure.remedy && (lasts || repeats);
  if (has_remedy) family_.cuts[failure.remedy].state = trace::Cuts::State::Made;
  if (lasts && is_sure && !has_remedy)
    search.anchor.add({.failure = std::move(failure), .line = line});
  count_fallback(search.call, search.visit, line);
  if (lasts || repeats) complain(search.visit, line);
}

}  // namespace slipstream::entry
