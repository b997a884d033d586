// A run of steps that is checked as one: by its proof while that holds, and otherwise in full.
// Steps are in the order of the program's reads, so a section covers a subtree of modules.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "guards/proof.h"
#include "guards/step.h"

namespace slipstream::guards {

// How many sections there are, and what their checks now cost.
struct Coverage {
  std::size_t sections = 0;
  std::size_t steps = 0;
  std::size_t steps_left = 0;  // that a call runs while nothing changes
  std::uint64_t full_runs = 0;
};

class Section {
 public:
  // The longest start of `steps`, but at least one, that reads at most `cap` dicts and classes.
  static std::size_t measure(std::span<const Step> steps, std::size_t cap);

  // `wanted` are the slots that it fills and that something later reads.
  Section(std::span<const Step> steps, std::vector<Slot> wanted)
      : steps_(steps), wanted_(std::move(wanted)) {}

  // `slots` must be the same array on each call.
  bool passes(const Call& call, PyObject** slots) {
    const Proof::Verdict verdict = proof_ ? proof_->check(call, slots) : Proof::Verdict::Stale;
    if (verdict == Proof::Verdict::Fails) return false;
    return (verdict == Proof::Verdict::Passes && ++hits_ < patience_) || renew(call, slots);
  }

  void add_to(Coverage& coverage) const;

 private:
  bool renew(const Call& call, PyObject** slots);
  // Whether any of them has now changed too often.
  bool blame(const std::vector<Subject>& changed);

  static constexpr std::uint64_t kForever = UINT64_MAX;

  std::span<const Step> steps_;
  std::vector<Slot> wanted_;
  std::unique_ptr<Proof> proof_;
  std::uint64_t hits_ = 0;             // of this proof
  std::uint64_t patience_ = kForever;  // hits, before the restless get another chance
  std::uint64_t full_runs_ = 0;
  int pardons_ = 0;
  std::unordered_set<Subject> suspects_;  // they have cut a proof short since the last long one
  std::unordered_set<Subject> restless_;  // they have done it again
};

}  // namespace slipstream::guards
