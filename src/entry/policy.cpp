#include "entry/policy.h"

#include <algorithm>
#include <utility>

namespace slipstream::entry {
namespace {

constexpr std::uint64_t kFreeExits = 8;
constexpr std::uint64_t kExitsPerReplay = 4;
constexpr int kMaxNeverReplayed = 4;
constexpr std::ptrdiff_t kMaxFixedTraining = 12;  // traces
constexpr std::uint64_t kShortestSearch = 4;
constexpr std::uint64_t kUsualSearch = 32;
// A rarer branch gets a longer one, of at most this share of the calls. That ends once so many of
// its usual gaps have been searched in vain.
constexpr std::uint64_t kCallsPerSearched = 16;
constexpr std::uint64_t kGapsSearched = 8;

// So many replays save about what one recording costs.
constexpr double kReplaysPerRecording = 12;
// So that sizes which settle late are still recorded.
constexpr double kMissesPerRecording = 256;
constexpr double kOperatorsPerCall = 16;  // what the rest of a recording is counted as

// After this many recordings in a row that teach nothing, each doubles the pause before the next.
constexpr int kFreeFailures = 4;
constexpr int kMaxPauseShift = 12;

// Each clash with another thread doubles the pause before the next replay, and each replay halves
// it.
constexpr int kMaxContention = 10;

double price_of(std::size_t operators) {
  return static_cast<double>(operators) + kOperatorsPerCall;
}

}  // namespace

bool Standing::note_exit() {
  return ++exits_ > kFreeExits + (kExitsPerReplay * replays_) && !std::exchange(retired_, true);
}

void Standing::note_clash() {
  pause_ = (1 << contention_) - 1;
  contention_ = std::min(contention_ + 1, kMaxContention);
}

bool Policy::is_erratic() const { return never_replayed_ >= kMaxNeverReplayed; }

bool Policy::has_lost_hope() const { return fruitless_ >= kFreeFailures; }

bool Policy::keeps_sizes_fixed(std::ptrdiff_t training_traces) {
  return training_traces > 0 && training_traces < kMaxFixedTraining;
}

void Policy::note_trace_by_sizes(std::size_t operators) {
  ++traces_by_sizes_;
  last_price_ = price_of(operators);
  credit_ -= last_price_;
}

void Policy::note_replay_by_sizes(std::size_t operators) {
  credit_ = std::min(credit_ + (price_of(operators) / kReplaysPerRecording), kMostCredit);
}

void Policy::note_miss_by_sizes() { credit_ += last_price_ / kMissesPerRecording; }

void Policy::note_resume(std::uint64_t calls_so_far) {
  const std::uint64_t gap = calls_so_far - std::exchange(last_resume_, calls_so_far);
  const bool is_periodic = gap > kShortestSearch && gap == last_gap_;
  last_gap_ = gap;
  if (++resumes_ < resumes_before_search_) return;
  const std::uint64_t calls = calls_so_far - std::exchange(last_search_, calls_so_far);
  const std::uint64_t usual_gap = calls / std::exchange(resumes_, 0);
  calls_before_search_ = is_periodic ? gap - 1 : 0;
  searches_left_ = std::min(kShortestSearch * resumes_before_search_, kUsualSearch);
  if (resumes_before_search_ > 1 && searched_ < kGapsSearched * usual_gap)
    searches_left_ = std::max(searches_left_, calls / kCallsPerSearched);
  searched_ += searches_left_;
  resumes_before_search_ *= 2;
}

void Policy::note_retired(const Standing& standing) {
  if (standing.replays() == 0) ++never_replayed_;
}

void Policy::note_new_trace() {
  fruitless_ = 0;
  searches_left_ = 0;
  searched_ = 0;
  resumes_before_search_ = 1;
}

void Policy::note_fruitless_recording() {
  if (++fruitless_ > kFreeFailures)
    pause_ = 1 << std::min(fruitless_ - kFreeFailures, kMaxPauseShift);
}

}  // namespace slipstream::entry
