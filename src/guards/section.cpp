#include "guards/section.h"

#include <algorithm>
#include <utility>

namespace slipstream::guards {
namespace {

// A proof costs several full runs to make, and has not paid for that with fewer hits than this.
constexpr std::uint64_t kWorthwhileHits = 16;
constexpr std::uint64_t kFirstPatience = 1024;
constexpr int kMaxPardons = 32;

}  // namespace

std::size_t Section::measure(std::span<const Step> steps, std::size_t cap) {
  std::unordered_set<Subject> tagged;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    const Step& step = steps[index];
    if (step.source == Source::TypeAttribute) tagged.insert(reinterpret_cast<Subject>(step.type));
    if (step.source == Source::DictItem || step.test == Test::Length ||
        step.test == Test::Entries) {
      tagged.insert(step.from);
    }
    if (tagged.size() > cap) return std::max<std::size_t>(index, 1);
  }
  return steps.size();
}

bool Section::renew(const Call& call, PyObject** slots) {
  ++full_runs_;
  if (!run(steps_, call, slots)) return false;
  if (hits_ >= patience_) {
    restless_.clear();
    pardons_ = std::min(pardons_ + 1, kMaxPardons);
  }
  auto proof = std::make_unique<Proof>(steps_, slots, wanted_, restless_);
  if (hits_ >= kWorthwhileHits) {
    suspects_.clear();
  } else if (proof_ && blame(proof->changed_since(*proof_))) {
    proof = std::make_unique<Proof>(steps_, slots, wanted_, restless_);
  }
  proof_ = std::move(proof);
  hits_ = 0;
  patience_ = restless_.empty() ? kForever : kFirstPatience << pardons_;
  return true;
}

bool Section::blame(const std::vector<Subject>& changed) {
  const std::size_t before = restless_.size();
  for (const Subject subject : changed) {
    if (!suspects_.insert(subject).second) restless_.insert(subject);
  }
  return restless_.size() != before;
}

void Section::add_to(Coverage& coverage) const {
  ++coverage.sections;
  coverage.steps += steps_.size();
  coverage.steps_left += proof_ ? proof_->steps_left() : steps_.size();
  coverage.full_runs += full_runs_;
}

}  // namespace slipstream::guards
