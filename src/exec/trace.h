// A recording made ready to replay.
#pragma once

#include <Python.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cpython/observer.h"
#include "exec/recording.h"
#include "guards/tree.h"
#include "ir/ids.h"
#include "passes/kernel_text.h"

namespace at {
class Tensor;
}

namespace slipstream::ir {
struct Graph;
struct TensorType;
struct Value;
}  // namespace slipstream::ir

namespace slipstream::exec {

class Backend;
class Program;
class Trace;

struct TensorWork {
  const ir::Graph& graph;
  const std::vector<TensorId>& tensor_of_value;
  const std::vector<std::int32_t>& held_of_tensor;  // negative for an operator's result
  const std::unordered_map<ir::ValueId, std::string>& grad_fns;  // the names of those that have one
  // A tensor of the recorded call that is still alive, and is like the value. Else undefined.
  std::function<at::Tensor(const ir::Value&)> example;
};

// What runs a trace's stretches.
struct Tier {
  bool planned = true;               // else all of it is boxed calls
  std::shared_ptr<Backend> backend;  // null for our own kernels
};

// Several stages as one program, barriers and all. It takes effect whole, or fails with no effect.
struct Leap {
  // A tensor that leaves with an autograd graph that would have been used up.
  struct Spent {
    std::int32_t output = 0;  // a register
    std::string name;         // of its `grad_fn`
    std::vector<Operand> ancestors;
  };

  std::unique_ptr<Program> program;
  std::size_t end_stage = 0;
  std::vector<Operand> inputs;
  std::vector<ir::TensorType> input_types;
  std::vector<std::int32_t> outputs;  // registers
  std::vector<Spent> spent;
  // Positions of inputs. Were one of each kind views of the same base, autograd would object.
  std::vector<std::size_t> written_early;
  std::vector<std::size_t> saved;
  std::vector<Operand> leaves;  // whose `grad` it sets or adds to
  bool stores = false;          // into objects, or into a `grad`
  bool has_marks = false;
  bool builds_graph = false;
  // The GIL guards these.
  std::uint64_t taken = 0;
  int failures = 0;  // in a row
  int pause = 0;     // calls to let pass before it is tried again
};

// Either the operators of one barrier, or the stretch between two.
struct Stage {
  std::unique_ptr<Program> program;
  std::vector<Operand> inputs;
  // Other code has run since the guards, so a stretch that follows a barrier checks its inputs.
  std::vector<ir::TensorType> input_types;
  std::int32_t first_output = 0;      // its outputs are consecutive registers
  std::vector<std::int32_t> retired;  // registers that nothing reads after it
  const Barrier* barrier = nullptr;
  std::unique_ptr<Leap> leap;  // one that begins here
  std::size_t first_node = 0;
  std::size_t end_node = 0;
  bool has_marks = false;
  bool has_tasks = false;
};

enum class Ending : std::uint8_t {
  Returned,  // it ran natively to its end
  Restart,   // it left before any effect, so the call is still to be made
  Resumed,   // it left midway, and CPython finished the call
};

// Why a replay left its trace.
enum class Cause : std::uint8_t {
  Check,   // the call went another way than the recorded one
  Thread,  // another thread changed an object that it was about to store into
  Signal,  // a handler raised, or changed what the call reads
};

struct Outcome {
  Ending ending = Ending::Restart;
  PyObject* result = nullptr;    // owned; null with an error set, or for Restart
  const Trace* trace = nullptr;  // the one that it ended in
  const Site* site = nullptr;    // where it left, if any operator had run
  Cause cause = Cause::Check;
};

// Gives the other traces whose guards pass, one at a time. A replay that fails a check after a
// barrier goes on in one of them, if that has run the same way so far.
class Kin {
 public:
  struct Match {
    const Trace* trace = nullptr;  // null after the last
    PyObject* const* slots = nullptr;
  };
  virtual Match next() = 0;

 protected:
  ~Kin() = default;
};

// What keeps a run of stages from being a leap.
struct Obstacle {
  std::string what;
  ir::SiteId site = 0;
};

// One that the recorded call ran.
struct Operator {
  std::string name;
  const Site* site = nullptr;
  bool differentiated = false;  // autograd must see it
};

class Trace {
 public:
  Trace(Recording recording, const TensorWork& work, const Tier& tier);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  // `slots` must be as the guards left them, with no Python code run since.
  // What makes it leave is noted in `changes`.
  Outcome replay(const guards::Call& call, PyObject* const* slots, guards::Changes& changes,
                 Kin* kin, bool profiled) const;

  [[nodiscard]] const Recording& recording() const { return recording_; }
  // Whether a monitoring tool watches one of the functions that it stands for.
  [[nodiscard]] bool is_watched_locally(PyThreadState* thread) const {
    return cpython::tool_is_registered(thread) &&
           std::ranges::any_of(recording_.codes,
                               [](PyCodeObject* code) { return cpython::tool_is_watching(code); });
  }
  [[nodiscard]] std::vector<Operator> operators() const;
  // One text for each kernel, which may stand for several operators.
  [[nodiscard]] std::vector<passes::KernelText> kernels() const;
  [[nodiscard]] std::string describe() const;
  // For the first backward pass that is an operator, and lies in no leap.
  [[nodiscard]] const std::optional<Obstacle>& unfused_backward() const {
    return unfused_backward_;
  }

 private:
  friend class LeapFinder;
  friend class Replay;
  friend class StageBuilder;

  guards::Tree& guards_of(std::size_t epoch) const;
  // The registers that are filled by the end of the stage, and read after it.
  [[nodiscard]] std::vector<std::pair<std::int32_t, TensorId>> live_after(const Stage& stage) const;

  struct Recorded {
    std::string name;
    ir::SiteId site;
    bool differentiated;
  };

  Recording recording_;               // its Tensor operands are registers, no longer TensorIds
  std::unique_ptr<Program> prelude_;  // checks of numbers; may be null
  std::vector<Stage> stages_;
  std::vector<TensorId> tensor_of_register_;
  std::vector<std::int32_t> register_of_;  // for each tensor; negative if it has none
  mutable std::vector<std::unique_ptr<guards::Tree>>
      trees_;  // for each later epoch, once it is met
  std::vector<Recorded> operators_;
  std::optional<Obstacle> unfused_backward_;
};

}  // namespace slipstream::exec
