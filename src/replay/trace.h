// A recording made ready to replay.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cpython/observer.h"
#include "guards/tree.h"
#include "ir/ids.h"
#include "replay/cycle.h"
#include "runtime/kernel_text.h"
#include "trace/recording.h"

namespace slipstream::runtime {
class Freezer;
}

namespace slipstream::backends {
class Backend;
}

namespace slipstream::runtime {
class Program;
}

namespace slipstream::replay {

using trace::Barrier;
using trace::Epoch;
using trace::Recording;
using trace::Site;

class Trace;
struct Segment;

enum class Ending : std::uint8_t {
  Returned,  // it ran natively to its end, which may be a junction
  Restart,   // it left before any effect, so the call is still to be made
  Resumed,   // it left midway, and CPython finished the call
};

// Why a replay left its trace.
enum class Cause : std::uint8_t {
  Check,   // the call went another way than the recorded one
  Sizes,   // it would have, as its sizes showed before any work was done
  Error,   // an operator raised, or would have
  Turns,   // one of several turns failed, so each is to be run by itself
  Thread,  // another thread changed an object that it was about to store into
  Signal,  // a handler raised, or changed what the call reads
};

struct Outcome {
  PyObject* result = nullptr;  // owned; null with an error set, or for Restart
  Ending ending = Ending::Restart;
  Cause cause = Cause::Check;
  ir::SiteId site = 0;     // where it left
  trace::Time waste = 0;   // on planning, and on work that is to be done again
  std::int64_t turns = 1;  // of a loop, that it ran
};

// What a replay needs from the callable.
class Owner {
 public:
  // Makes a real call that stands for a cut.
  virtual PyObject* call_part(PyObject* callee, PyObject* const* args, Py_ssize_t positional,
                              PyObject* keyword_names) = 0;

  guards::Changes& changes;  // what makes a replay leave is noted here
  bool is_thrifty = false;   // it cannot afford to plan for sizes that may not recur
  bool runs_turns = true;    // several at once

 protected:
  explicit Owner(guards::Changes& own) : changes(own) {}
  ~Owner() = default;
};

// What keeps a run of segments from being a transaction.
struct Obstacle {
  std::string what;
  ir::SiteId site = 0;
};

struct RecordedOperator {
  std::string name;
  ir::SiteId site = 0;
  bool differentiated = false;  // autograd must see it
  bool derivable = false;
  std::int64_t work = 0;  // in elements, with so many for the call itself. A view has none
};

// A trace as it was recorded, if its only real calls are cuts. `slipstream.save` needs that.
struct Original {
  static constexpr std::size_t kMaxNodes = 20'000;

  struct Links {
    std::vector<Epoch::Link> given;
    std::vector<Epoch::Link> taken;
  };
  struct Stop {
    std::size_t first_node = 0;
    ir::SiteId site = 0;
    trace::Script commit;
    std::optional<trace::RealCall> call;
  };

  std::shared_ptr<const ir::TensorWork> work;
  std::vector<Links> epochs;
  std::vector<Stop> barriers;
  trace::Expression result;
};

class Trace {
 public:
  explicit Trace(Recording recording);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  // Call it once, before all else. The back end is null for our own kernels, and the freezer unless
  // weights are frozen. If it throws, only the recording's guards and constants may still be used.
  // False for a checkpointed function that must be left to PyTorch's hooks.
  bool compile(backends::Backend* backend, std::shared_ptr<runtime::Freezer> freezer);

  // One that only a transaction may pass, and that lies in none. The trace is then of no use.
  [[nodiscard]] const Barrier* impassable_barrier() const;

  // `slots` must be as the guards left them, with no Python code run since.
  Outcome replay(const guards::Call& call, PyObject* const* slots, Owner& owner,
                 bool profiled) const;

  // Of the sizes and numbers that it takes as inputs, in the objects that its guards have found.
  [[nodiscard]] std::uint64_t hash_sizes(PyObject* const* slots) const;

  [[nodiscard]] const Recording& recording() const { return recording_; }
  // Null if it is no such call, or is too long.
  [[nodiscard]] const Original* original() const { return original_.get(); }
  // Whether a monitoring tool watches one of the functions that it stands for.
  [[nodiscard]] bool is_watched_locally(PyThreadState* thread) const {
    return cpython::tool_is_registered(thread) &&
           std::ranges::any_of(recording_.codes,
                               [](PyCodeObject* code) { return cpython::tool_is_watching(code); });
  }
  [[nodiscard]] const std::vector<RecordedOperator>& operators() const { return operators_; }
  // One text for each kernel, which may stand for several operators.
  [[nodiscard]] std::vector<runtime::KernelText> kernels() const;
  [[nodiscard]] std::string describe() const;
  // For the first backward pass that is an operator, and lies in no transaction.
  [[nodiscard]] const std::optional<Obstacle>& unfused_backward() const {
    return unfused_backward_;
  }

 private:
  friend class TransactionFinder;
  friend class Replay;
  friend class SegmentBuilder;

  void find_dynamic_slots();
  void list_operators(const ir::TensorWork& work);
  guards::Tree& guards_of(std::size_t epoch) const;

  Recording recording_;  // its Tensor operands are registers, no longer TensorIds
  std::unique_ptr<Original> original_;
  std::unique_ptr<runtime::Program> prelude_;  // checks of numbers; may be null
  std::vector<guards::Slot> dynamic_slots_;    // of the tensors that the first epoch takes
  std::vector<Segment> segments_;
  std::optional<Cycle> cycle_;
  std::vector<ir::TensorId> tensor_of_register_;
  std::vector<std::int32_t> register_of_;  // for each tensor; negative if it has none
  mutable std::vector<std::unique_ptr<guards::Tree>>
      trees_;  // for each later epoch, once it is met
  std::vector<RecordedOperator> operators_;
  std::optional<Obstacle> unfused_backward_;
};

}  // namespace slipstream::replay
