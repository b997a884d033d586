// One run of a trace, and the two ways to leave it midway.
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>

#include <exception>
#include <utility>
#include <vector>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/resume.h"
#include "exec/tensor/program.h"
#include "exec/trace.h"
#include "exec/warnings.h"

namespace slipstream::exec {

using cpython::Ref;

class Replay final : private Host {
 public:
  Replay(const Trace& trace, const guards::Call& call, PyObject* const* slots)
      : trace_(trace), recording_(trace.recording_), call_(call), tensors_(trace.registers_) {
    held_.reserve(recording_.held.size());
    for (const guards::Slot slot : recording_.held) {
      held_.push_back(slot == guards::kNoSlot ? nullptr : Py_NewRef(slots[slot]));
    }
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    // At shutdown, a daemon thread that asks for the GIL is unwound without it.
    if (released_ == nullptr) drop_objects();
  }

  Outcome run_profiled() {
    open_events_.resize(recording_.outline.spans->size());
    events = open_events_;
    profiled = true;
    const Outcome outcome = run();
    end_events();
    return outcome;
  }

  Outcome run() {
    for (const Stage& stage : trace_.stages_) {
      if (stage.barrier != nullptr) {
        if (!ScriptRun(held_.data(), tensors_.data()).run(stage.barrier->commit)) return fail();
        if (!cross(stage)) return resume();
      } else if (!run_stretch(stage)) {
        return passed_ != nullptr ? resume() : restart();
      }
      for (const std::int32_t index : stage.retired) tensors_[index].reset();
    }
    c10::GradMode::set_enabled(recording_.grad_enabled);
    const Expression& result = recording_.result;
    if (result.script.empty() && result.value.kind == Operand::Kind::Tensor) {
      return {Ending::Returned, bridge::wrap(std::move(tensors_[result.value.index]))};
    }
    return {Ending::Returned, evaluate(result).release()};
  }

 private:
  void release_interpreter() override {
    if (released_ == nullptr) released_ = PyEval_SaveThread();
  }

  void regain_interpreter() override {
    if (released_ != nullptr) PyEval_RestoreThread(released_);
    released_ = nullptr;
  }

  // Those that an exit leaves open, innermost first.
  void end_events() {
    while (!open_events_.empty()) open_events_.pop_back();
  }

  [[nodiscard]] const at::Tensor& tensor(const Operand& operand) const {
    return operand.kind == Operand::Kind::Held ? bridge::unwrap(held_[operand.index])
                                               : tensors_[operand.index];
  }

  // Whether all went as recorded. An operator's exception is left in `thrown`.
  bool run_program(const Stage& stage, std::exception_ptr& thrown) {
    c10::SmallVector<const at::Tensor*, 32> inputs;
    for (const Operand& input : stage.inputs) inputs.push_back(&tensor(input));
    for (std::size_t i = 0; i < stage.input_types.size(); ++i) {
      if (!stage.input_types[i].matches(*inputs[i])) return false;
    }
    bool as_recorded = false;
    try {
      const c10::WarningUtils::WarningHandlerGuard collect(&warnings_);
      as_recorded = stage.program->run(inputs.data(), tensors_.data() + stage.first_output, *this);
    } catch (const std::exception&) {
      thrown = std::current_exception();
      ++exceptions;
    }
    regain_interpreter();
    if (!as_recorded) bridge::count_exceptions(std::exchange(exceptions, 0));
    return as_recorded;
  }

  // If a stretch fails in any way, CPython runs it again, and so raises or warns as it always does.
  bool run_stretch(const Stage& stage) {
    std::exception_ptr thrown;
    if (run_program(stage, thrown) && warnings_.issue(recording_.sites)) return true;
    PyErr_Clear();
    return false;
  }

  // A barrier runs exactly once. False if the trace cannot go on, with an error set if it failed.
  bool cross(const Stage& stage) {
    passed_ = stage.barrier;
    std::exception_ptr thrown;
    const bool as_recorded = run_program(stage, thrown);
    const bool warned = warnings_.issue(recording_.sites);
    if (thrown) {
      PyErr_Clear();
      bridge::raise_in_python(thrown);
    }
    return as_recorded && warned && (!passed_->opaque || guards_still_hold());
  }

  [[nodiscard]] bool guards_still_hold() const {
    std::vector<PyObject*> slots(recording_.guards.slots);
    if (!guards::run(recording_.guards.steps, call_, slots.data())) return false;
    for (std::size_t index = 0; index < held_.size(); ++index) {
      const guards::Slot slot = recording_.held[index];
      if (slot != guards::kNoSlot && slots[slot] != held_[index]) return false;
    }
    return true;
  }

  Ref evaluate(const Expression& expression) {
    ScriptRun script(held_.data(), tensors_.data());
    Ref value;
    if (script.run(expression.script)) script.load(expression.value, value);
    return value;
  }

  [[nodiscard]] const Site* last_site() const {
    return recording_.sites.empty() ? nullptr : &recording_.sites[site];
  }

  [[nodiscard]] Outcome restart() const {
    c10::GradMode::set_enabled(call_.state.grad_enabled);
    return {Ending::Restart, nullptr, last_site()};
  }

  // Only a lack of memory gets here.
  [[nodiscard]] Outcome fail() const {
    c10::GradMode::set_enabled(call_.state.grad_enabled);
    return {Ending::Resumed};
  }

  bool rebuild(std::vector<cpython::WaitingFrame>& frames) {
    ScriptRun script(held_.data(), tensors_.data());
    if (!script.run(passed_->locals)) return false;
    for (const FrameRecipe& recipe : passed_->frames) {
      frames.push_back({.code = recipe.code,
                        .unit = recipe.unit,
                        .next_unit = recipe.next_unit,
                        .wants_result = recipe.wants_result});
      cpython::WaitingFrame& frame = frames.back();
      if (!script.load(recipe.function, frame.function)) return false;
      if (!script.load(recipe.substitute, frame.substitute)) return false;
      for (const Operand& slot : recipe.slots) {
        if (!script.load(slot, frame.slots.emplace_back())) return false;
      }
    }
    return true;
  }

  // Continues in CPython after the last barrier, or raises the pending error at it.
  Outcome resume() {
    end_events();
    std::optional<cpython::SavedError> error;
    Ref result;
    if (PyErr_Occurred() != nullptr) {
      error.emplace();
    } else if (result = evaluate(passed_->result); !result) {
      return fail();
    }
    std::vector<cpython::WaitingFrame> frames;
    if (!rebuild(frames)) return fail();
    c10::GradMode::set_enabled(passed_->grad_enabled);
    drop_objects();  // from here on, the frames decide how long each object lives
    const auto innermost = [&] {
      error.reset();
      return result.release();
    };
    return {Ending::Resumed, cpython::resume(frames, innermost), last_site()};
  }

  void drop_objects() {
    for (PyObject* object : held_) Py_XDECREF(object);
    held_.clear();
    tensors_.clear();
  }

  const Trace& trace_;
  const Recording& recording_;
  const guards::Call& call_;
  c10::SmallVector<PyObject*, 32> held_;
  c10::SmallVector<at::Tensor, 8> tensors_;
  Warnings warnings_{*this};
  std::vector<Event> open_events_;
  const Barrier* passed_ = nullptr;
  PyThreadState* released_ = nullptr;
};

Outcome Trace::replay(const guards::Call& call, PyObject* const* slots, bool profiled) const {
  Replay replay(*this, call, slots);
  return profiled ? replay.run_profiled() : replay.run();
}

}  // namespace slipstream::exec
