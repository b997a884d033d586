// A graph in runnable form, boxed or fused. Nothing here touches Python.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "runtime/events.h"
#include "runtime/kernel_text.h"

namespace slipstream::runtime {

// Work is counted as in kernels::OpInfo::cost: about ten units to the nanosecond. This much is
// worth letting other Python threads run.
inline constexpr std::int64_t kLongWork = std::int64_t{1} << 20;

// What a running program needs from its caller.
class Host {
 public:
  // The source line of the operator that is running, to which its warnings belong.
  ir::SiteId site = 0;
  ir::Number* numbers = nullptr;
  bool mistyped = false;    // a result has had other sizes than the recorded ones
  bool misfit = false;      // sizes alone have made a program fail, before it did any work
  bool strayed = false;     // a check has failed, or a result was not of the recorded kind
  bool is_thrifty = false;  // only sizes that recur are to be planned
  // Operators of dynamic graphs that have been planned, and that have run without a plan.
  std::int64_t planned = 0;
  std::int64_t unplanned = 0;
  bool released = false;  // other Python threads may be running
  // Those that a program caught itself, and turned into a failure.
  int exceptions = 0;
  bool profiled = false;
  Events events;  // if it is

  // If it is set, random operators draw from it instead of from the default generator.
  const at::Generator* generator = nullptr;

  // If it points to other than zero, the host may have something to attend to.
  const volatile int* alarm = &kQuiet;
  bool interrupted = false;  // it has, and the program must fail

  // A program that is safe to abandon asks this between its steps, and fails if not.
  bool goes_on() { return *alarm == 0 || attend(); }
  virtual bool attend() { return true; }

  // A plan is about to write to its inputs, and can no longer fail. False makes it fail first.
  virtual bool commit() { return true; }

  // Lets other Python threads run until the program returns. They may then swap the storage of an
  // input, so a program first takes a reference to each storage that it keeps a pointer into.
  virtual void release_interpreter() = 0;
  // Ends that before the program returns.
  virtual void regain_interpreter() {}

 protected:
  static constexpr int kQuiet = 0;

  ~Host() = default;
};

class Program {
 public:
  virtual ~Program() = default;

  // `inputs` have the types that the graph records, and `outputs` start undefined. Returns false
  // if a check fails or an operator's result is not of the recorded type; an operator's exception
  // passes through. Many threads may run one program at once. It may leave grad mode changed.
  virtual bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const = 0;

  [[nodiscard]] virtual std::string describe() const = 0;
  // One text for each of our own kernels in it, and for each boxed call.
  [[nodiscard]] virtual std::vector<KernelText> kernels() const { return {}; }

  // If not, it gives no warning and leaves grad mode alone.
  bool calls_operators = true;
  // Roughly, for a plan: what one run takes, and the memory that the program itself holds.
  std::int64_t work = 0;
  std::size_t bytes = 0;
};

// One boxed dispatcher call per node, right for any graph. If the graph has an
// irreversible node, give `run_to_end`: a wrong result type then stops nothing, `outputs` are all
// set, and `run` still returns false.
std::unique_ptr<Program> make_boxed(ir::Graph graph, bool run_to_end);

}  // namespace slipstream::runtime
