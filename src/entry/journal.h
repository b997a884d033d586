// Why the calls of one compiled callable did not replay.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "trace/reasons.h"

namespace slipstream::entry {

class Journal {
 public:
  // Past this many causes, further ones are listed by their reason alone.
  static constexpr std::size_t kMaxCauses = 128;

  struct Line {
    trace::Refusal cause;
    std::uint64_t calls = 0;
  };

  // The line for this reason at this place. A new one has no calls yet.
  std::size_t line_for(const trace::Refusal& cause);
  // Whether it is the line's first call.
  bool count(std::size_t line) { return ++lines_[line].calls == 1; }

  [[nodiscard]] const std::vector<Line>& lines() const { return lines_; }

 private:
  std::vector<Line> lines_;
};

}  // namespace slipstream::entry
