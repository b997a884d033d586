// Every reason why a call is not captured.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cpython/ref.h"

namespace slipstream::trace {

enum class Reason : std::uint8_t {
  NoModel,
  Unrecorded,
  Disabled,
  UnsupportedInstruction,
  UnsupportedObject,
  UnsupportedTensor,
  Hooked,
  ReplacedKernel,
  CannotRebuild,
  CannotResume,
  OperatorRaised,
  DataLoop,
  TooLong,
  TooDeep,
  Diverged,
  Malformed,
  CustomOperator,
  Raised,
  Import,
  FirstUse,
  Interrupted,
  Finaliser,
  NewLoop,
  // Notes on a trace.
  RealCall,
  Cut,
  UnfusedBackward,
  Deterministic,
  TaskHasEffects,
  TaskDraws,
  TaskWrites,
  TaskReadsData,
  TaskOnDevice,
  // The cache's own.
  SideExit,
  Contended,
  Signalled,
  TooManyExits,
  TooManyRecordings,
  PinnedSizes,
  Erratic,
  Unsettled,
  NoGain,
  WarmUpOver,
  ToolActive,
  InsideTool,
  SkippedCallback,
};

enum class Permanence : std::uint8_t {
  Lasting,  // the same reads lead to the same refusal, and `fullgraph` raises
  Excused,  // it lasts, but `fullgraph` does not raise
  Unsure,   // the guards do not tell whether it will recur; `fullgraph` raises if it does
  OneOff,   // the call itself may remove the cause, so the next one is recorded again
};

struct ReasonInfo {
  Reason reason;
  std::string_view name;  // users see it in reports, so it never changes
  Permanence permanence;
  std::string_view what;
  std::string_view advice;
};

inline constexpr std::array kReasons = std::to_array<ReasonInfo>({
    {Reason::NoModel, "opaque-call", Permanence::Lasting,
     "it calls a C function where a replay could not, or would gain nothing",
     "Move the call out of the generator, handler or loop, or out of the compiled function."},
    {Reason::Unrecorded, "opaque-python", Permanence::Lasting,
     "it calls Python code that is not recorded, such as that of logging",
     "Leave out fullgraph=True, and a replay will run that code."},
    {Reason::Disabled, "disabled", Permanence::Lasting,
     "it calls a disabled function, under fullgraph=True or for all its tensor work",
     "Leave out fullgraph=True, or compile the code before and after that call separately."},
    {Reason::UnsupportedInstruction, "unsupported-instruction", Permanence::Lasting,
     "it uses syntax that is not recorded", "Move the statement out of the compiled function."},
    {Reason::UnsupportedObject, "unsupported-object", Permanence::Lasting,
     "it uses an object in a way that is not recorded",
     "Do that outside the compiled function, and pass in tensors, numbers or containers of them."},
    {Reason::UnsupportedTensor, "unsupported-tensor", Permanence::Lasting,
     "it uses a tensor in a way that is not recorded",
     "Use plain strided tensors, and operators that go through PyTorch's dispatcher."},
    {Reason::Hooked, "hooked", Permanence::Lasting,
     "a mode, transform, tracer or saved-tensor hook is active, and must see each operator",
     "Call the compiled function outside that context."},
    {Reason::ReplacedKernel, "replaced-kernel", Permanence::Excused,
     "an operator that a replay might need, or might skip, has a kernel that is not PyTorch's own",
     "Register a custom operator instead of replacing the kernel of one of ATen's."},
    {Reason::CannotRebuild, "cannot-rebuild", Permanence::Lasting,
     "an object that cannot be rebuilt outlives the trace",
     "Return or store a list instead of a generator, an iterator or an exception."},
    {Reason::CannotResume, "cannot-resume", Permanence::Lasting,
     "it draws random numbers or writes to an older tensor where the call could not be resumed",
     "Move that operator out of the handler or callback, or use a list in place of the generator."},
    {Reason::OperatorRaised, "operator-raised", Permanence::Unsure,
     "an operator raised an exception", "Test the condition instead of catching the error."},
    {Reason::DataLoop, "data-loop", Permanence::Excused,
     "it has a while loop with a large body, whose end may depend on a tensor's data, in a place "
     "where no trace can end",
     "None needed: the functions that the loop calls are captured. fullgraph=True unrolls it."},
    {Reason::TooLong, "too-long", Permanence::Lasting, "the trace is too long",
     "Compile the body of the loop instead of the loop."},
    {Reason::TooDeep, "too-deep", Permanence::Lasting, "calls or objects are nested too deeply",
     "Compile a part of the recursion."},
    {Reason::Diverged, "diverged", Permanence::Unsure,
     "the interpreter did not do what the recorder expected",
     "Unless a debugger or another thread changed what the call uses, please report this."},
    {Reason::Malformed, "malformed", Permanence::Lasting,
     "Slipstream could not make a sound program of the operators that it recorded",
     "Please report this. The call runs in CPython, and gives eager's result."},
    {Reason::CustomOperator, "custom-operator", Permanence::Excused,
     "a custom operator runs where the call could not be resumed",
     "Call it outside generators and handlers."},
    {Reason::Raised, "raised", Permanence::Excused, "it raised an exception", "None needed."},
    {Reason::Import, "import", Permanence::Lasting, "it imports a module that is not loaded",
     "If the import always fails, try it once outside the compiled function."},
    {Reason::FirstUse, "first-use", Permanence::OneOff, "it fills a cache", "Call it again."},
    {Reason::Interrupted, "interrupted", Permanence::OneOff, "the recording was interrupted",
     "Call it again."},
    {Reason::Finaliser, "finaliser", Permanence::OneOff,
     "it set off a finaliser, and only a second recording can show that this changes nothing it "
     "reads",
     "Call it again."},
    {Reason::NewLoop, "new-loop", Permanence::OneOff,
     "it met a loop that is not to be unrolled, and whose function now gets traces of its own",
     "Call it again."},
    {Reason::RealCall, "real-call", Permanence::Excused,
     "a replay makes this call for real, so it cannot fuse across it, and checks again what it "
     "reads after it",
     "None needed, unless it lies in a hot loop."},
    {Reason::Cut, "cut", Permanence::Excused,
     "the path keeps changing here, so the trace is cut and nothing is fused across this point",
     "None needed. To keep one trace, choose with torch.where, or pad to a fixed length."},
    {Reason::UnfusedBackward, "unfused-backward", Permanence::Excused,
     "a replay builds autograd's graph and runs its engine, since an operator cannot be planned "
     "together with the backward pass",
     "Look for a Python number that changes between calls, or a write that has no kernel."},
    {Reason::Deterministic, "deterministic", Permanence::Excused,
     "deterministic algorithms are asked for, so a replay runs eager's kernels in eager's order, "
     "and fuses nothing",
     "None needed. Without torch.use_deterministic_algorithms(True), results agree to rounding."},
    {Reason::TaskHasEffects, "task-has-effects", Permanence::Excused,
     "a task runs in program order, as it stores into Python state or calls a custom operator",
     "Return the value from the task, and do that after the wait."},
    {Reason::TaskDraws, "task-draws", Permanence::Excused,
     "a task runs in program order, as it draws random numbers",
     "Draw them before the fork, and pass them in."},
    {Reason::TaskWrites, "task-writes", Permanence::Excused,
     "a task runs in program order, as it writes to a tensor that it did not make",
     "Return a new tensor, and write it after the wait."},
    {Reason::TaskReadsData, "task-reads-data", Permanence::Excused,
     "a task runs in program order, as its path depends on a tensor's data",
     "Choose with torch.where, or branch before the fork."},
    {Reason::TaskOnDevice, "task-on-device", Permanence::Excused,
     "a task runs in program order, as it uses a tensor that is not on the CPU",
     "None needed. Its operators stay on the caller's stream."},
    {Reason::SideExit, "side-exit", Permanence::Excused,
     "it left its trace after a step that cannot be undone, and CPython finished the call",
     "None needed if it is rare. A branch that keeps being taken gets a trace of its own."},
    {Reason::Contended, "contended", Permanence::Excused,
     "another thread changed an object that it was about to store into, so CPython ran the call",
     "Compile the part that does the tensor work, and update shared objects outside it."},
    {Reason::Signalled, "signalled", Permanence::Excused,
     "a signal handler raised, or changed what the call reads, and CPython finished the call",
     "None needed."},
    {Reason::TooManyExits, "too-many-exits", Permanence::Excused,
     "its tensors' data led it out of each of the traces that one call may try",
     "Choose with torch.where instead of branching on a tensor."},
    {Reason::TooManyRecordings, "too-many-recordings", Permanence::Excused,
     "it has reached the limit on recordings, as shapes or Python values keep changing",
     "See what each recording was for, or raise config.recompile_limit."},
    {Reason::PinnedSizes, "pinned-sizes", Permanence::Excused,
     "it needs a trace for each size, and more are made only as the others are replayed",
     "Do not use a size as a key or an index, or pad inputs to a few sizes."},
    {Reason::Erratic, "erratic", Permanence::Excused,
     "a tensor's data leads it another way on nearly every call, so it is recorded only now and "
     "then",
     "Choose with torch.where, or move this part into a function of its own."},
    {Reason::Unsettled, "unsettled", Permanence::Excused,
     "something that it reads is new on nearly every call, so it is recorded only now and then",
     "Pass the value in as a tensor or a number, or read it outside the compiled function."},
    {Reason::NoGain, "no-gain", Permanence::Excused,
     "trying its traces has cost more than replaying them has saved, so they are tried only now "
     "and then",
     "Compile a part that does more tensor work, and whose sizes and path recur."},
    {Reason::WarmUpOver, "warm-up-over", Permanence::Excused,
     "no trace fits, and the stance is eager_on_recompile",
     "Make such a call during warm-up, if it is to replay."},
    {Reason::ToolActive, "tool-active", Permanence::Excused,
     "a debugger, tracer, profiler or coverage tool is watching",
     "Set slipstream.config.yield_to_tracers = False to replay beside the tool."},
    {Reason::InsideTool, "inside-tool", Permanence::Excused,
     "it was called from a callback of sys.monitoring, sys.settrace or sys.setprofile",
     "None needed. The same callable is compiled when it is called normally."},
    {Reason::SkippedCallback, "skipped-callback", Permanence::Excused,
     "it is a callback of sys.monitoring, sys.settrace or sys.setprofile, so it is never recorded",
     "None needed. It runs in CPython, and a replay does not call it."},
});

constexpr const ReasonInfo& info(Reason reason) {
  return kReasons[static_cast<std::size_t>(reason)];
}

// Whether `fullgraph` raises for it.
constexpr bool is_error(Reason reason) {
  const Permanence permanence = info(reason).permanence;
  return permanence == Permanence::Lasting || permanence == Permanence::Unsure;
}

static_assert([] {
  for (std::size_t index = 0; index < kReasons.size(); ++index) {
    if (static_cast<std::size_t>(kReasons[index].reason) != index) return false;
  }
  return true;
}());

// Code objects and their line numbers, outermost first.
using Place = std::vector<std::pair<cpython::Ref, int>>;

struct Refusal {
  Reason reason = Reason::Diverged;
  std::string culprit;  // such as the name of the function that was called
  Place place;

  // Runs Python code, to read the source lines.
  [[nodiscard]] std::string message() const;
};

}  // namespace slipstream::trace
