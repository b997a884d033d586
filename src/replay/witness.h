// A replay reads all at once, lets other threads run, and stores later. Where eager reads and
// stores with no switch of threads in between, as in `usage.calls += 1`, that would lose their
// updates. So before it stores, a replay shows that what it read of those objects is unchanged.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>

#include "guards/reading.h"
#include "trace/recording.h"

namespace slipstream::replay {

// It needs the GIL.
class Witness {
 public:
  // Right after the epoch's guards. `held` must stay where it is.
  void begin(const trace::Epoch& epoch, PyObject* const* held) {
    if (epoch.targets.empty()) return end();
    epoch_ = &epoch;
    held_ = held;
    refresh();
  }
  void end() {
    if (epoch_ != nullptr) *this = {};
  }

  // Leaks what it holds, for a thread that will never have the GIL again.
  void abandon() { [[maybe_unused]] const Readings* leaked = readings_.release(); }

  [[nodiscard]] bool is_needed() const { return epoch_ != nullptr; }
  // Whether it is, and there are other threads.
  [[nodiscard]] bool has_company() const { return readings_ != nullptr; }
  [[nodiscard]] bool holds() const { return epoch_ == nullptr || compare(); }

  // After the replay's own stores. It keeps the old values alive until then, so that the stores
  // free nothing, which might run other threads between two of them.
  void refresh();
  // After its own run of autograd's engine.
  void refresh_gradients();

  // A number that changes if another thread writes to the tensor. The stores may be what makes a
  // tensor the call's own, as when it is taken from a pool and put back.
  [[nodiscard]] std::uint64_t stamp(const at::Tensor& tensor) const;

 private:
  struct Readings {
    guards::Reading objects;
    guards::Reading gradients;
  };

  [[nodiscard]] bool compare() const;
  [[nodiscard]] guards::Reading read(bool gradients) const;

  const trace::Epoch* epoch_ = nullptr;
  PyObject* const* held_ = nullptr;
  // Alone, it reads nothing, and only makes sure that no thread has come from outside Python.
  unsigned long switches_ = 0;
  std::unique_ptr<Readings> readings_;  // only in company
};

}  // namespace slipstream::replay
