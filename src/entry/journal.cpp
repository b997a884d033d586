#include "entry/journal.h"

#include <algorithm>

namespace slipstream::entry {
namespace {

bool same_cause(const trace::Refusal& a, const trace::Refusal& b) {
  return a.reason == b.reason && a.culprit == b.culprit &&
         std::ranges::equal(a.place, b.place, [](const auto& x, const auto& y) {
           return x.first.get() == y.first.get() && x.second == y.second;
         });
}

}  // namespace

std::size_t Journal::line_for(const trace::Refusal& cause) {
  const auto known =
      std::ranges::find_if(lines_, [&](const Line& line) { return same_cause(line.cause, cause); });
  if (known != lines_.end()) return known - lines_.begin();
  if (lines_.size() >= kMaxCauses && !(cause.place.empty() && cause.culprit.empty())) {
    return line_for({cause.reason});
  }
  lines_.push_back({cause});
  return lines_.size() - 1;
}

}  // namespace slipstream::entry
