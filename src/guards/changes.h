// What has been seen to differ between the calls of one callable, and so should not be pinned
// again.
#pragma once

#include <Python.h>

#include <cstdint>
#include <unordered_set>
#include <utility>
#include <vector>

#include "guards/step.h"

namespace slipstream::guards {

// A hash of the way to an object, which is the same in each recording that takes that way.
using Route = std::uint64_t;

// The routes to the slots of a program, worked out step by step.
class Routes {
 public:
  // For a slot that no step fills.
  void start(Slot slot, Route route);
  void follow(const Step& step);
  static Route to_frame_slot(std::size_t slot);
  Route operator[](Slot slot) const {
    return std::cmp_less(slot, routes_.size()) ? routes_[slot] : 0;
  }

 private:
  std::vector<Route> routes_;
};

struct Changes {
  bool sizes = false;                 // of any tensor
  bool sizes_from_data = false;       // of a result, while the guards held
  std::unordered_set<Route> numbers;  // ints, floats, `torch.Size`s and lengths

  // It grows with each thing that is learnt.
  [[nodiscard]] std::size_t count() const {
    return numbers.size() + (sizes ? 1 : 0) + (sizes_from_data ? 1 : 0);
  }

  // Takes every size, and each number that is itself an argument, to be changing.
  void expect(const Call& call);

  // Runs the program for as long as only such things differ, and notes them. Slots that no step
  // fills must be in place, and have their routes in `routes`. Gives the first step that fails.
  const Step* learn(const Program& program, const Call& call, PyObject** slots, Routes routes);
};

}  // namespace slipstream::guards
