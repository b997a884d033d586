// How a replay enters a new epoch, and goes on in another trace that has run the same way so far.
#include "replay/replay.h"

namespace slipstream::replay {

void Replay::gather(Kin& kin) {
  for (Kin::Match match = kin.next(); match.trace != nullptr; match = kin.next()) {
    auto spare = std::make_unique<Replay>(*match.trace, call_, changes_);
    if (spare->take(spare->recording_.epochs[0], match.slots)) spares_.push_back(std::move(spare));
  }
}

guards::Tree& Replay::guards_of_epoch() {
  guards::Tree& tree = trace_.guards_of(passed_->epoch);
  for (const auto& [held, slot] : recording_.epochs[passed_->epoch].given) {
    tree.slots()[slot] = held_[held];
  }
  return tree;
}

bool Replay::enter_epoch() {
  const Epoch& epoch = recording_.epochs[passed_->epoch];
  if (bridge::ThreadState::current() != epoch.state) return false;
  guards::Tree& tree = guards_of_epoch();
  return tree.find(call_, {}) != guards::Tree::kNoLeaf && take(epoch, tree.slots());
}

bool Replay::follow_epoch() {
  for (std::unique_ptr<Replay>& spare : spares_) {
    spare->lost_ = spare->lost_ || !spare->catch_up(*this) || !spare->enter_epoch();
  }
  if (enter_epoch()) return true;
  const Epoch& epoch = recording_.epochs[passed_->epoch];
  if (std::ranges::all_of(spares_, [](const auto& spare) { return spare->lost_; })) {
    changes_.learn(epoch.guards, call_, guards_of_epoch().slots(), epoch.routes);
  }
  return false;
}

bool Replay::catch_up(const Replay& leader) {
  const std::size_t count = leader.barriers_passed();
  if (recording_.barriers.size() < count ||
      recording_.barriers[count - 1].digest != leader.passed_->digest) {
    return false;
  }
  for (std::size_t index = passed_ != nullptr ? barriers_passed() : 0; index < count; ++index) {
    const std::vector<std::int32_t>& own = recording_.barriers[index].kept;
    const std::vector<std::int32_t>& theirs = leader.recording_.barriers[index].kept;
    for (std::size_t i = 0; i < own.size(); ++i) held_[own[i]] = Py_NewRef(leader.held_[theirs[i]]);
  }
  passed_ = &recording_.barriers[count - 1];
  return true;
}

bool Replay::take_over(const Replay& leader) {
  if (lost_ || !catch_up(leader)) return false;
  const Segment& segment = trace_.segments_[passed_->segment];
  for (const auto& [index, tensor] : trace_.live_after(segment)) {
    const std::int32_t source = leader.trace_.register_of_[tensor];
    if (source < 0 || !leader.tensors_[source].defined()) return false;
    tensors_[index] = leader.tensors_[source];
  }
  grad_after_call_ = leader.grad_after_call_;
  retired_ = passed_->segment + 1;
  std::copy_n(leader.numbers_.begin(), passed_->numbers, numbers_.begin());
  return true;
}

Outcome Replay::branch() {
  for (auto spare = spares_.begin(); spare != spares_.end(); ++spare) {
    if (!(*spare)->take_over(*this)) continue;
    const std::unique_ptr<Replay> heir = std::move(*spare);
    spares_.erase(spare);
    heir->spares_ = std::exchange(spares_, {});
    end_events();
    drop_objects();
    const std::size_t next = heir->passed_->segment + 1;
    return profiled ? heir->run_profiled(next) : heir->run(next);
  }
  return resume();
}

}  // namespace slipstream::replay
