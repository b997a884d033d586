// What the recorder hands over. It owns all its data, and nothing in it has been compiled.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cpython/ref.h"
#include "cpython/resume.h"
#include "guards/changes.h"
#include "guards/step.h"
#include "ir/ids.h"
#include "ir/number.h"
#include "ir/outline.h"
#include "trace/costs.h"
#include "trace/cuts.h"
#include "trace/reasons.h"
#include "trace/script.h"

namespace slipstream::ir {
struct TensorWork;
}

namespace slipstream::trace {

struct Site {
  PyCodeObject* code = nullptr;  // null if the compiled callable is not Python
  int unit = 0;
  PyObject* globals = nullptr;
  // The innermost frame that is not PyTorch's own, or else the same one.
  PyCodeObject* user_code = nullptr;
  int user_unit = 0;
  Cut cut;               // what would keep a check that fails here from costing the whole trace
  bool repeats = false;  // the check decides how often something is done

  [[nodiscard]] int line() const { return PyCode_Addr2Line(code, 2 * unit); }
  auto operator<=>(const Site&) const = default;
};

// The operands of a cpython::WaitingFrame.
struct FrameRecipe {
  Operand function;
  PyCodeObject* code = nullptr;
  std::vector<Operand> slots;
  int first_unit = 0;
  int unit = 0;
  int next_unit = 0;
  bool wants_result = true;
  Operand substitute;
  cpython::Role role = cpython::Role::Calls;
  Operand generator;
};

// A script, and the object that it stands for.
struct Expression {
  Script script;
  Operand value;
};

// A call that a replay makes for real. Its operands need no script.
struct RealCall {
  std::vector<Operand> operands;  // the callee first
  PyObject* keyword_names = nullptr;
  std::int32_t result = 0;  // a held object
  bool needs_frames = false;
  bool is_cut = false;  // it could be recorded, so what it runs has traces of its own
};

// A real call, or a run of operators from one instruction that cannot be undone. Once it has
// begun, the call can leave the trace only by resuming at that instruction.
struct Barrier {
  std::size_t first_node = 0;
  std::size_t end_node = 0;
  ir::SiteId site = 0;
  std::optional<RealCall> call;
  std::size_t epoch = 0;  // if not zero, it may change anything, and this one follows it
  ir::SiteId sequel = 0;  // of that epoch's guards
  Script commit;          // the stores that precede it
  bool stores = false;    // whether there are any; `commit` also builds objects
  Script gradients;  // the stores that the engine makes, for a transaction that does without it
  Script locals;     // builds what `frames` refer to
  std::vector<FrameRecipe> frames;
  Expression result;  // of the instruction
  bool grad_enabled = false;
  bool differentiates = false;  // it is a backward pass
  // If not, it has no frames and no scripts, and only a transaction may pass it.
  bool resumes = true;
};

// An older object that the call stores into, and what it reads of it.
struct Target {
  std::int32_t held = 0;
  std::vector<guards::Step> reads;  // each from slot 0
};

// What is read from the start of the call, or from a barrier that may have changed anything, up to
// the next such barrier. It is all checked at the epoch's start.
struct Epoch {
  using Link = std::pair<std::int32_t, guards::Slot>;

  bridge::ThreadState state;
  guards::Program guards;
  std::vector<Link> given;    // held objects, which fill slots before the guards run
  guards::Routes routes;      // to those slots
  std::vector<Link> taken;    // held objects, which the guards find
  std::vector<Link> numbers;  // ints, floats and the lengths of lists, which go into registers
  std::vector<Target> targets;
  bool removes = false;  // it takes an item out of one of them
};

// Something that the user may want to know of a trace, such as why a task keeps program order.
struct Note {
  Reason reason;
  std::string culprit;
  ir::SiteId site = 0;
};

// Where a trace ends without returning. Its result is then a tuple: the function, and the new
// contents of the slots in `assigned`.
struct Junction {
  PyCodeObject* code = nullptr;
  int unit = 0;
  // If it is the head of a `for` loop, where that leads.
  int body_unit = 0;
  int end_unit = 0;
  std::size_t slots = 0;
  std::vector<std::size_t> assigned;
  std::vector<std::size_t> cleared;

  [[nodiscard]] bool heads_loop() const { return body_unit != 0; }
};

struct Recording {
  // A list that owns each object that the rest borrows, so that the collector can see them all.
  cpython::Ref constants;
  std::shared_ptr<ir::TensorWork> work;  // a trace takes it away
  std::vector<Epoch> epochs;             // at least one
  std::int32_t held = 0;                 // how many objects a replay keeps
  ir::NumberId numbers = 0;
  std::vector<Barrier> barriers;
  Expression result;   // also makes the last stores
  int start_unit = 0;  // if it begins after a junction
  std::optional<Junction> junction;
  bool stores_last = false;
  bool grad_enabled = false;
  bool catches = false;         // an operator runs within a `try` or a `with` of the user's
  bool differentiates = false;  // it runs a backward pass, as an operator or as a real call
  bool autocasts = false;       // autocast is on at some time
  bool recomputes = false;      // it is of a checkpointed function, and has no barrier
  bool transforms = false;      // it uses `torch.func`, and so holds only for its own sizes
  bool read_data = false;       // what no guard at its start sees may have chosen its path
  // Numbers that it replaces with numbers, which are likely to differ on the next call.
  std::vector<guards::Route> rewritten;
  ir::Outline outline;
  std::vector<Note> notes;
  Costs costs;
  bool has_operators = false;
  std::vector<Site> sites;
  std::vector<Time> progress;        // for each site, how long a replay takes to get there
  std::vector<PyCodeObject*> codes;  // every function that it stands for

  [[nodiscard]] const guards::Program& guards() const { return epochs[0].guards; }
  // If so, its graph has a handle that must not be used. No replay gets as far as that operator.
  [[nodiscard]] bool lost_an_operator() const {
    return std::ranges::any_of(epochs,
                               [](const Epoch& each) { return each.guards.lost_an_operator(); });
  }
};

// The slots that a replay reads once the epoch's guards have passed.
inline std::vector<guards::Slot> wanted_slots(const Epoch& epoch) {
  std::vector<guards::Slot> slots;
  for (const auto* links : {&epoch.taken, &epoch.numbers}) {
    for (const Epoch::Link& link : *links) slots.push_back(link.second);
  }
  return slots;
}

}  // namespace slipstream::trace
