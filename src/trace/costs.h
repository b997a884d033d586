// What things take, in nanoseconds. All are estimated from the work done and none is measured, so
// that a program is treated alike on every run.
#pragma once

#include <cstdint>

namespace slipstream::trace {

using Time = std::int64_t;

namespace cost {

// In eager.
inline constexpr Time kInstruction = 25;
inline constexpr Time kOperator = 1500;
inline constexpr Time kInnerOperator = 500;  // one that another calls
inline constexpr std::int64_t kElementsPerNanosecond = 8;
inline constexpr std::int64_t kShareThatKernelsSave = 4;  // a quarter of the time on elements

// In a replay.
inline constexpr Time kReplay = 150;
inline constexpr Time kFusedOperator = 100;
inline constexpr Time kGuard = 6;
inline constexpr Time kRealCall = 250;
inline constexpr Time kExposedObject = 8;
inline constexpr Time kRebuiltFrame = 700;
inline constexpr Time kPlannedOperator = 5000;
inline constexpr Time kBoxedOperator = 2000;
inline constexpr Time kCut = 3000;  // what a junction or a real call adds to a call

// In a recording, beyond eager's time.
inline constexpr Time kRecording = 80'000;
inline constexpr Time kRecordedInstruction = 300;
inline constexpr Time kRecordedGuard = 800;
inline constexpr Time kRecordedOperator = 18'000;
inline constexpr Time kRecordedInnerOperator = 1000;

// Under the frame hook.
inline constexpr Time kHookedFrame = 60;
inline constexpr Time kOfferedCall = 500;

}  // namespace cost

// Of one recorded call.
struct Costs {
  Time eager = 0;
  Time saving = 0;  // of a replay; it may be negative
  Time recording = 0;
};

}  // namespace slipstream::trace
