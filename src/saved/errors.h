// How loading and calling a saved program fail.
#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace slipstream::saved {

// The file is not one that this release can run.
struct BadFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// No saved trace is for such a call.
struct NotCovered : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Words>
[[noreturn]] void refuse(const Words&... words) {
  throw BadFile(c10::str(words...));
}

template <class... Words>
void insist(bool holds, const Words&... words) {
  if (!holds) refuse(words...);
}

}  // namespace slipstream::saved
