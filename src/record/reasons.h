// Every reason why a call is not captured.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cpython/ref.h"

namespace slipstream::record {

enum class Reason : std::uint8_t {
  OpaqueCall,
  Disabled,
  UnsupportedInstruction,
  UnsupportedObject,
  UnsupportedTensor,
  Hooked,
  CannotRebuild,
  CannotResume,
  OperatorRaised,
  TooLong,
  TooDeep,
  Diverged,
  CustomOperator,
  Raised,
  Import,
  FirstUse,
  Interrupted,
};

enum class Permanence : std::uint8_t {
  Lasting,  // the same reads lead to the same refusal, and `fullgraph` raises
  Excused,  // it lasts, but `fullgraph` does not raise
  Unsure,   // the guards do not tell whether it will recur; `fullgraph` raises if it does
  OneOff,   // the call itself may remove the cause, so the next one is recorded again
};

struct ReasonInfo {
  Reason reason;
  Permanence permanence;
  std::string_view what;
  std::string_view advice;
};

inline constexpr std::array kReasons = std::to_array<ReasonInfo>({
    {Reason::OpaqueCall, Permanence::Lasting, "it calls a C function whose effects are unknown",
     "Move the call out of the compiled function."},
    {Reason::Disabled, Permanence::Lasting, "it calls a function under slipstream.disable",
     "Compile the code before and after that call separately."},
    {Reason::UnsupportedInstruction, Permanence::Lasting, "it uses syntax that is not recorded",
     "Move the statement out of the compiled function."},
    {Reason::UnsupportedObject, Permanence::Lasting,
     "it uses an object in a way that is not recorded",
     "Do that outside the compiled function, and pass in tensors, numbers or containers of them."},
    {Reason::UnsupportedTensor, Permanence::Lasting,
     "it uses a tensor in a way that is not recorded",
     "Use plain strided tensors, and operators that go through PyTorch's dispatcher."},
    {Reason::Hooked, Permanence::Lasting,
     "a mode, transform, tracer or saved-tensor hook is active, and must see each operator",
     "Call the compiled function outside that context."},
    {Reason::CannotRebuild, Permanence::Lasting,
     "an object that cannot be rebuilt outlives the trace",
     "Return or store a list instead of a generator, an iterator or an exception."},
    {Reason::CannotResume, Permanence::Lasting,
     "it draws random numbers or writes to an older tensor where the call could not be resumed",
     "Move that operator out of the generator, handler or callback."},
    {Reason::OperatorRaised, Permanence::Unsure, "an operator raised an exception",
     "Test the condition instead of catching the error."},
    {Reason::TooLong, Permanence::Lasting, "the trace is too long",
     "Compile the body of the loop instead of the loop."},
    {Reason::TooDeep, Permanence::Lasting, "calls or objects are nested too deeply",
     "Compile a part of the recursion."},
    {Reason::Diverged, Permanence::Unsure, "the interpreter did not do what the recorder expected",
     "If no finaliser or signal handler ran there, please report this."},
    {Reason::CustomOperator, Permanence::Excused,
     "a custom operator runs after a store to Python state, or where the call could not be resumed",
     "Make the store after the operator, and call it outside generators and handlers."},
    {Reason::Raised, Permanence::Excused, "it raised an exception", "None needed."},
    {Reason::Import, Permanence::Lasting, "it imports a module that is not loaded",
     "If the import always fails, try it once outside the compiled function."},
    {Reason::FirstUse, Permanence::OneOff, "it fills a cache", "Call it again."},
    {Reason::Interrupted, Permanence::OneOff, "the recording was interrupted", "Call it again."},
});

constexpr const ReasonInfo& info(Reason reason) {
  return kReasons[static_cast<std::size_t>(reason)];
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

}  // namespace slipstream::record
