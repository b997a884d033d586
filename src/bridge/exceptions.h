// Counts C++ exceptions. Each costs microseconds, or seconds where stack traces are symbolised, so
// a program that succeeds should cause none.
#pragma once

#include <atomic>
#include <cstdint>

namespace slipstream::bridge {

inline std::atomic<std::uint64_t> cpp_exceptions = 0;

// Those of this thread's calls that no compiled callable has added to its own count yet.
inline thread_local std::uint64_t unclaimed_exceptions = 0;

// Call it where one is caught, on the thread that made the call.
inline void count_exceptions(std::uint64_t count = 1) {
  cpp_exceptions += count;
  unclaimed_exceptions += count;
}

}  // namespace slipstream::bridge
