// A cheap stand-in for steps that have just passed. For as long as it holds, they would find the
// same objects and pass again.
//
// Dicts and classes are vouched for by their tags or watchers. What those cannot see (`__class__`,
// `__dict__`, slots, cells, lists) becomes a flat array of words to compare. Tensors' types, and
// whatever is left, are checked as the steps would.
//
// The words are in the order of the steps, so each address lies in an object whose owner has just
// been shown to be alive and unchanged. If no dict in the whole process has changed since the
// proof last held, its tags need not be read.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cpython/watchers.h"
#include "guards/step.h"

namespace slipstream::guards {

// Something that a proof assumes to stay as it is: the object in a slot, a class, or what one step
// finds.
using Subject = std::intptr_t;

class Proof {
 public:
  enum class Verdict : std::uint8_t { Passes, Fails, Stale };

  // `slots` must be as the steps left them, and must not move while the proof lives. It fills only
  // those that are `wanted`, and assumes nothing of the subjects in `restless`.
  Proof(std::span<const Step> steps, PyObject** slots, std::span<const Slot> wanted,
        const std::unordered_set<Subject>& restless);

  [[nodiscard]] Verdict check(const Call& call, PyObject** slots) const;

  // The subjects that were otherwise when `earlier` was made, for the same steps.
  [[nodiscard]] std::vector<Subject> changed_since(const Proof& earlier) const;

  [[nodiscard]] std::size_t steps_left() const { return steps_.size() + tensors_.size(); }

 private:
  friend class Prover;

  struct Word {
    const void* address;
    std::uintptr_t value;
  };
  // Words up to the one, then steps up to the other.
  struct Leg {
    std::size_t words_end;
    std::size_t steps_end;
  };

  struct Walk {
    std::vector<Word> words;
    std::vector<Leg> legs;
  };

  [[nodiscard]] Verdict follow(const Walk& walk, const Call& call, PyObject** slots) const;

  std::vector<std::pair<Slot, PyObject*>> fills_;
  Walk whole_;
  Walk untagged_;                      // it has no legs unless it is much shorter
  mutable std::uint64_t held_at_ = 0;  // as `dict_changes` counts
  std::vector<Step> steps_;
  std::vector<bridge::TensorCheck> tensors_;
  cpython::DictWatch watch_;

  std::vector<std::pair<Subject, std::uintptr_t>> digests_;  // of each subject's words; sorted
  std::vector<Subject> watched_;                             // in the order of `watch_`
};

}  // namespace slipstream::guards
