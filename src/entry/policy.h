// When to replay, to record or to stand aside. It bounds what a callable that does not settle can
// cost.
#pragma once

#include <cstddef>
#include <cstdint>

namespace slipstream::entry {

// An exit wastes the work done before it.
inline constexpr std::size_t kMaxExitsPerCall = 6;

// So many traces that differ only in their sizes count as one, against the limit on recordings.
inline constexpr std::size_t kSizesPerRecording = 4;

// False once it has reached zero.
template <class Count>
bool count_down(Count& count) {
  if (count == 0) return false;
  --count;
  return true;
}

// How one trace has fared.
class Standing {
 public:
  [[nodiscard]] std::uint64_t replays() const { return replays_; }
  [[nodiscard]] std::uint64_t exits() const { return exits_; }
  [[nodiscard]] bool is_retired() const { return retired_; }

  // Whether to leave this call to CPython, because of clashes with other threads.
  bool sits_out() { return count_down(pause_); }

  void note_replay() {
    ++replays_;
    if (contention_ > 0) --contention_;
  }
  // True if that retires it.
  bool note_exit();
  void note_clash();

 private:
  std::uint64_t replays_ = 0;
  std::uint64_t exits_ = 0;
  int contention_ = 0;  // how far its clashes outnumber its replays
  int pause_ = 0;       // in calls
  bool retired_ = false;
};

// Of one callable.
class Policy {
 public:
  // Only a whole recording can follow a branch that lies past a barrier. So after some resumes, the
  // calls that are likely to take it are recorded, until one does. This tells whether a call is
  // one.
  bool searches() {
    return searches_left_ != 0 && !count_down(calls_before_search_) && count_down(searches_left_);
  }
  // Whether to let a miss pass, since the last recordings taught nothing.
  bool sits_out() { return count_down(pause_); }
  // Whether so many traces have been retired without one replay that no more are worth making.
  [[nodiscard]] bool is_erratic() const;
  // Whether a refusal is to be kept, although tensors' data may have led to it.
  [[nodiscard]] bool has_lost_hope() const;
  // A backward pass is fused only for fixed sizes, which is worth a few more recordings.
  static bool keeps_sizes_fixed(std::ptrdiff_t training_traces);

  // A trace for one more set of sizes is paid for by the replays of the others, since those sizes
  // may never come again.
  [[nodiscard]] bool affords_sizes() const { return credit_ > 0; }
  [[nodiscard]] std::size_t traces_by_sizes() const { return traces_by_sizes_; }

  void note_trace_by_sizes(std::size_t operators);
  void note_replay_by_sizes(std::size_t operators);
  void note_miss_by_sizes();
  void note_resume(std::uint64_t calls_so_far);
  void note_retired(const Standing& standing);
  void note_new_trace();
  void note_new_refusal() { fruitless_ = 0; }
  void note_fruitless_recording();

 private:
  static constexpr double kMostCredit = 4096;

  double credit_ = kMostCredit;  // in operators that may be recorded
  double last_price_ = 0;
  std::size_t traces_by_sizes_ = 0;
  int fruitless_ = 0;  // recordings in a row
  int pause_ = 0;      // in misses
  int never_replayed_ = 0;
  std::uint64_t resumes_ = 0;
  std::uint64_t resumes_before_search_ = 1;
  std::uint64_t searches_left_ = 0;
  std::uint64_t calls_before_search_ = 0;
  // These count calls.
  std::uint64_t last_resume_ = 0;
  std::uint64_t last_gap_ = 0;  // between two resumes
  std::uint64_t last_search_ = 0;
  std::uint64_t searched_ = 0;  // since the last new trace
};

}  // namespace slipstream::entry
