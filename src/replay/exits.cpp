// How a replay leaves the rest of a call to CPython.
#include <c10/core/GradMode.h>

#include "replay/replay.h"

namespace slipstream::replay {

cpython::Ref Replay::evaluate(const trace::Expression& expression) {
  ScriptRun run = script();
  cpython::Ref value;
  if (run.run(expression.script)) run.load(expression.value, value);
  return value;
}

Outcome Replay::leave() {
  if (interrupted) return give_way();
  if (!strayed) cause_ = Cause::Error;
  if (passed_ != nullptr) return resume();
  if (misfit) cause_ = Cause::Sizes;
  Outcome outcome = restart();
  if (!misfit && !recording_.progress.empty()) outcome.waste += recording_.progress[site];
  return outcome;
}

Outcome Replay::restart() const {
  c10::GradMode::set_enabled(call_.state.grad_enabled);
  return {nullptr, Ending::Restart, cause_, site, planning()};
}

Outcome Replay::fail() const {
  c10::GradMode::set_enabled(call_.state.grad_enabled);
  return {nullptr, Ending::Resumed, Cause::Error};
}

bool Replay::rebuild(std::vector<cpython::WaitingFrame>& frames, bool to_run) {
  ScriptRun run = script();
  if (!to_run) run.end_generators();
  if (!run.run(passed_->locals)) return false;
  for (const trace::FrameRecipe& recipe : passed_->frames) {
    frames.push_back({.code = recipe.code,
                      .first_unit = recipe.first_unit,
                      .unit = recipe.unit,
                      .next_unit = recipe.next_unit,
                      .wants_result = recipe.wants_result,
                      .role = recipe.role,
                      .is_hidden = !started_tool_});
    cpython::WaitingFrame& frame = frames.back();
    if (!run.load(recipe.function, frame.function)) return false;
    if (!run.load(recipe.substitute, frame.substitute)) return false;
    if (!run.load(recipe.generator, frame.generator)) return false;
    for (const Operand& slot : recipe.slots) {
      if (!run.load(slot, frame.slots.emplace_back())) return false;
    }
  }
  return true;
}

Outcome Replay::resume() {
  end_events();
  std::optional<cpython::SavedError> error;
  cpython::Ref result;
  if (PyErr_Occurred() != nullptr) {
    error.emplace();
  } else if (result = evaluate(passed_->result); !result) {
    return fail();
  }
  std::vector<cpython::WaitingFrame> frames;
  if (!rebuild(frames, true)) return fail();
  for (const cpython::Edit& edit : std::exchange(edits_, {})) edit.apply(frames);
  c10::GradMode::set_enabled(passed_->call ? grad_after_call_ : passed_->grad_enabled);
  drop_objects();  // from here on, the frames decide how long each object lives
  if (call_.frame != nullptr) call_.frame->resize(0);
  const auto innermost = [&] {
    error.reset();
    return result.release();
  };
  return {cpython::resume(frames, innermost), Ending::Resumed, cause_, site, planning()};
}

}  // namespace slipstream::replay
