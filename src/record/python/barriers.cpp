// Steps that cannot be undone, and what a replay needs to leave the trace after one.
#include <algorithm>

#include "record/models/models.h"
#include "record/python/recorder.h"
#include "record/python/script_writer.h"

namespace slipstream::record {
namespace {

constexpr std::size_t kLargeContainer = 64;

}  // namespace

void Recorder::absorb(const Work& work, const Tail& tail, Value* result) {
  if (work.has_unknown_operand) refuse(Reason::UnsupportedTensor, "an operand of unknown origin");
  if (work.uses_current_device) {
    static PyObject* const getter = resolve("torch._C:_accelerator_getDeviceIndex");
    if (getter == nullptr || query(getter, {}) == nullptr)
      refuse(Reason::UnsupportedTensor, "a device that has no index");
  }
  if (tape().taken_nodes() > kMaxOperators) {
    refuse(Reason::TooLong, "over " + std::to_string(kMaxOperators) + " operators");
  }
  if (!work.first_irreversible || refused()) return;
  if (options_.recomputes) {
    if (work.custom) refuse(Reason::Hooked);
    return;  // the planner sees to its other effects
  }
  const bool can_commit = outliner.in_task() || work.custom ||
                          !(stores_iterator() || (transforms && holds_wrapper({result})));
  trace::Barrier barrier{.first_node = *work.first_irreversible,
                         .site = site(),
                         .resumes = can_commit && can_resume(tail)};
  if (!barrier.resumes) {
    // No transaction has these.
    if (work.custom || tape().is_dynamic())
      refuse(work.custom ? Reason::CustomOperator : Reason::CannotResume);
    return close(std::move(barrier), std::nullopt);
  }
  ScriptWriter commit(*this, ScriptWriter::Mode::Escapes);
  barrier.stores = commit.make_stores();
  const std::optional<Values> exposed = prepare(barrier, commit, tail, result, work.custom);
  close(std::move(barrier), exposed);
}

void Recorder::credit_stores_to_engine() {
  ScriptWriter writer(*this, ScriptWriter::Mode::Escapes);
  writer.make_stores();
  recording_.barriers.back().gradients = writer.finish();
  recording_.barriers.back().differentiates = true;
}

bool Recorder::can_resume(const Tail& tail) {
  // A generator goes on by being sent the result of its instruction, which a store lacks.
  const auto is_direct = [](const Frame* frame) {
    return frame->tail.direct && !(frame->generator != nullptr && frame->is_storing());
  };
  const Tail& outermost = frames_.empty() ? tail : frames_.front()->tail;
  return tail.direct && handled == nullptr && shields == 0 && outermost.substitute == nullptr &&
         std::ranges::all_of(frames_, is_direct) && !is_transforming();
}

bool Recorder::is_transforming() {
  if (!open_transforms.empty()) return true;
  // Garbage may hold a wrapper for any time, so only the model can tell that none is in use.
  if (!tape().has_live_wrappers() || outliner.in_task()) return tape().has_live_wrappers();
  Values all = roots();
  if (frame() != nullptr && frame()->offer.instruction == frame()->current) {
    const Offer& offer = frame()->offer;
    all.push_back(offer.callee);
    all.insert(all.end(), offer.arguments.positional.begin(), offer.arguments.positional.end());
    for (const Args::Keyword& keyword : offer.arguments.keywords) all.push_back(keyword.value);
  }
  if (!holds_wrapper(std::move(all))) tape().drop_wrappers();
  return tape().has_live_wrappers();
}

Values Recorder::roots(const Tail& tail, Value* result) const {
  Values roots{tail.substitute, result};
  for (const Frame* frame : frames_) frame->add_values(roots);
  for (const auto& [variable, tokens] : context_tokens) {
    roots.insert(roots.end(), tokens.begin(), tokens.end());
  }
  return roots;
}

std::optional<Values> Recorder::prepare(trace::Barrier& barrier, ScriptWriter& commit,
                                        const Tail& tail, Value* result, bool begins_epoch) {
  // Once it is kept, a large container need not be built anew for each barrier's frames.
  for (Value* container : std::exchange(large_containers_, {})) {
    if (!container->is_shared()) commit.build(container);
  }
  // The call may change any setting, so the task's end must restore them for real.
  for (Value* settings : task_settings) {
    if (begins_epoch && !settings->is_shared()) commit.build(settings);
  }
  commit.keep_all(begins_epoch);
  std::optional<Values> exposed;
  if (begins_epoch) {
    exposed = exposed_from(roots(tail, result));
    for (Value* value : *exposed) {
      if (value->form == Form::Tensor) commit.keep(value);
    }
  }
  barrier.commit = commit.finish();
  barrier.grad_enabled = grad_enabled;

  const Outliner::Reopening ranges(outliner);
  ScriptWriter locals(*this);
  for (std::size_t index = 0; index < frames_.size(); ++index) {
    const Frame& frame = *frames_[index];
    const Frame* inner = index + 1 < frames_.size() ? frames_[index + 1] : nullptr;
    const bool advances = inner != nullptr && inner->generator != nullptr;
    Value* substitute = (inner != nullptr ? inner->tail : tail).substitute;
    trace::FrameRecipe& recipe = barrier.frames.emplace_back();
    recipe = {
        .function = locals.build(frame.function),
        .code = frame.code->code(),
        .first_unit = frame.current->first_unit,
        .unit = frame.current->unit,
        .next_unit = frame.is_unpacking() ? frame.current->first_unit : frame.current->next_unit,
        .wants_result = !frame.is_storing(),
        .substitute = locals.build(substitute),
        .role = !advances                                   ? cpython::Role::Calls
                : frame.current->op == cpython::Op::ForIter ? cpython::Role::Loops
                : substitute != nullptr                     ? cpython::Role::Sums
                                                            : cpython::Role::Calls,
        .generator = locals.build(frame.generator)};
    if (frame.generator != nullptr) continue;
    for (Value* local : frame.locals) recipe.slots.push_back(locals.build(local));
    for (Value* entry : frame.stack) recipe.slots.push_back(locals.build(entry));
  }
  barrier.locals = locals.finish();
  large_containers_ = locals.containers_of(kLargeContainer);

  ScriptWriter outcome(*this);
  barrier.result.value = outcome.build(result);
  barrier.result.script = outcome.finish();
  return exposed;
}

void Recorder::close(trace::Barrier barrier, const std::optional<Values>& exposed) {
  barrier.end_node = tape().taken_nodes();
  tape().close_barrier(exposed.has_value());
  if (exposed && !refused()) {
    barrier.epoch = recording_.epochs.size();
    barrier.sequel = sequel_site();
    begin_epoch(*exposed);
    grad_enabled = epoch().state.grad_enabled;
  }
  recording_.barriers.push_back(std::move(barrier));
}

}  // namespace slipstream::record
