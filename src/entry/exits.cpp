// What a cache learns when a call leaves a trace. A cut costs every later call a little, so it is
// made once the exits at its place have cost more than that.
#include <algorithm>

#include "entry/callees.h"

namespace slipstream::entry {

using replay::Cause;
using trace::Cuts;

namespace {

// A cut is taken to be worth its cost over so many calls more than its trace has replayed.
constexpr std::int64_t kCallsAhead = 4;
// A real call costs next to nothing in a call that takes so many times as long.
constexpr Time kCutsInCall = 200;
// Work that is so small a part of its call is repeated, since a cut may spread to the callers.
constexpr Time kShareWorthRepeating = 32;
// The recordings that one place may cause: a loop or such a real call, a backward pass that a cut
// would part from its forward, and anything else.
constexpr int kRecordingsForLoop = 1;
constexpr int kRecordingsForTraining = 8;
constexpr int kRecordingsForBranch = 3;
constexpr Time kWasteOfChoice = 2 * trace::cost::kFusedOperator;
// A trace that cannot be cut where calls resume is recorded anew once those are the rule.
constexpr std::uint64_t kFreeExits = 8;
constexpr std::uint64_t kExitsPerReplay = 4;

}  // namespace

void Cache::note_place(Search& search, const Entry& entry, ir::SiteId site) {
  const trace::Recording& recording = entry.trace->recording();
  if (site >= std::ssize(recording.sites)) return;
  const auto is_later_pass = [&](const trace::Barrier& barrier) {
    return barrier.differentiates && barrier.site > site;
  };
  search.exit = {site, recording.sites[site], recording.constants,
                 std::ranges::any_of(recording.barriers, is_later_pass)};
}

Cache::Attempt Cache::note_exit(Search& search, Leaf leaf, Entry& entry,
                                const replay::Outcome& outcome, std::size_t known) {
  claim_exceptions();
  if (outcome.cause == Cause::Turns) return {};
  allowance_.trying.spend(outcome.waste + search.anchor.cost_of_miss() + trace::cost::kReplay);
  const bool resumed = outcome.ending == replay::Ending::Resumed;
  // The traces of a junction are told apart by the check that they begin with.
  const bool is_choice = search.anchor.code && !resumed && outcome.cause == Cause::Check &&
                         outcome.waste <= kWasteOfChoice;
  if (outcome.cause != Cause::Sizes && !is_choice) count(&Counts::side_exits);
  if (outcome.cause == Cause::Thread || outcome.cause == Cause::Signal)
    return {true, give_way(search, entry, outcome)};
  const bool has_learnt = changes_.count() != known && options_.dynamic != false;
  const bool is_branch = outcome.cause != Cause::Error && !has_learnt;
  if (resumed || !search.exit || outcome.site > search.exit->site) {
    note_place(search, entry, outcome.site);
    if (search.exit && !is_branch) search.exit->place.cut = {};
  }
  if (outcome.cause == Cause::Sizes) {
    entry.pins_sizes = true;
    return {};
  }
  entry.exits += is_choice ? 0 : 1;
  search.left.push_back(leaf);
  if (is_branch && search.exit && search.exit->site == outcome.site && search.exit->place.cut)
    weigh_waste(search, entry, outcome);
  if (!resumed) return {};
  const bool is_stale = has_learnt || entry.exits > kFreeExits + (kExitsPerReplay * entry.replays);
  if (is_stale && affords_recording(search.anchor)) search.anchor.retire(entry);
  count_fallback(search.call, search.visit,
                 journal_.line_for({trace::Reason::SideExit, "", search.place_of_exit()}));
  return {true, outcome.result};
}

// Each way of a branch then has a whole trace, which can be saved.
bool Cache::keeps_whole(const Exit& exit) const {
  return options_.fullgraph && !exit.place.repeats &&
         exit.place.cut.kind == trace::Cut::Kind::Junction;
}

void Cache::weigh_waste(Search& search, const Entry& entry, const replay::Outcome& outcome) {
  const Exit& exit = *search.exit;
  const bool resumed = outcome.ending == replay::Ending::Resumed;
  const Time saving = entry.trace->recording().costs.saving;
  const Time price = trace::cost::kCut + (exit.splits_training ? saving : 0);
  Cuts::Entry& cut = family_.cuts[exit.place.cut];
  // The rest of the waste is planning, which a cut would not save.
  const std::vector<Time>& progress = entry.trace->recording().progress;
  const Time repeated = progress.empty() ? 0 : std::min(outcome.waste, progress[outcome.site]);
  if (repeated * kShareWorthRepeating > usual_eager_)
    cut.waste += std::max<Time>(repeated - price, 0);
  const auto calls = static_cast<std::int64_t>(entry.replays) + kCallsAhead;
  // Only a cut can give a call that resumed a trace for its way.
  if ((resumed && !exit.splits_training) || cut.state == Cuts::State::Made ||
      (cut.waste / calls > price && !keeps_whole(exit)))
    make_cut(search.anchor, exit.place.cut);
}

void Cache::weigh_recording(Search& search) {
  if (!search.exit || !search.exit->place.cut || keeps_whole(*search.exit)) return;
  const bool is_cheap = search.exit->place.cut.kind == trace::Cut::Kind::RealCall &&
                        usual_eager_ >= kCutsInCall * trace::cost::kCut;
  const int allowed = search.exit->splits_training             ? kRecordingsForTraining
                      : search.exit->place.repeats || is_cheap ? kRecordingsForLoop
                                                               : kRecordingsForBranch;
  if (++family_.cuts[search.exit->place.cut].recordings >= allowed)
    make_cut(search.anchor, search.exit->place.cut);
}

void Cache::make_cut(Anchor& anchor, const trace::Cut& cut) {
  Cuts::State& state = family_.cuts[cut].state;
  if (state == Cuts::State::Barred || !affords_recording(anchor)) return;
  state = Cuts::State::Made;
  for (const std::unique_ptr<Entry>& entry : anchor.entries()) {
    if (entry->trace && !entry->is_retired &&
        std::ranges::count(entry->trace->recording().sites, cut, &trace::Site::cut) != 0)
      anchor.retire(*entry);
  }
}

}  // namespace slipstream::entry
