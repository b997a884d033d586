// What a callable has spent on its traces, and what they have saved. This alone decides how often
// one that does not settle is tried and recorded, and so bounds what it can lose.
#pragma once

#include <algorithm>

#include "trace/costs.h"

namespace slipstream::entry {

using trace::Time;

// Time that may be spent on one thing. It starts full. Savings pay into it, and so does a small
// share of each call that runs in CPython, so that it never stays empty.
template <Time kMost, Time kShareOfEager>
class Fund {
 public:
  [[nodiscard]] bool has(Time amount = 1) const { return balance_ >= amount; }

  void add(Time amount) { balance_ = std::min(balance_ + amount, kMost); }
  void spend(Time amount) { balance_ -= amount; }
  void spend_at_most(Time amount) { balance_ -= std::clamp<Time>(balance_, 0, amount); }
  void note_fallback(Time eager) { add((eager / kShareOfEager) + 1); }

 private:
  Time balance_ = kMost;
};

inline constexpr Time kMillisecond = 1'000'000;

// So much of what replays save may go into further recordings.
inline constexpr Time kShareReinvested = 2;

// Of one compiled callable, with all its callees.
struct Account {
  Fund<64 * kMillisecond, 128> recording;
  Fund<6 * kMillisecond, 512> hook;  // for the frame hook that finds its callees
};

// One function's part of that, so that an erratic one cannot spend what the others need.
struct Allowance {
  Fund<40 * kMillisecond, 128> recording;
  Fund<10 * kMillisecond, 512> trying;  // for guards, planning and replays that fail
};

// Nothing can be saved before the first recording, and a large model needs a few before it settles.
inline constexpr int kWarmUpRecordings = 8;

constexpr Time price_of_recording(Time cost, int earlier) {
  constexpr Time kMostInWarmUp = 4 * kMillisecond;
  return earlier == 0 ? 0 : earlier < kWarmUpRecordings ? std::min(cost, kMostInWarmUp) : cost;
}

}  // namespace slipstream::entry
