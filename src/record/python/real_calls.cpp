// An instruction that has no model becomes a real call: a replay makes it for real, in order.
#include <algorithm>
#include <ranges>
#include <string_view>

#include "bridge/origins.h"
#include "record/models/models.h"
#include "record/python/script_writer.h"

namespace slipstream::record {

namespace {

// They use their caller's variables, or change how it runs, and a replay has no such caller.
constexpr std::string_view kIntrusive[] = {
    "_current_frames", "_getframe",  "breakpoint", "dir",   "eval", "exec",
    "locals",          "setprofile", "settrace",   "super", "vars"};

// They count the references to a tensor, of which a replay has more, or need it to have no other.
constexpr std::string_view kCountsUses[] = {"_storage_Use_Count", "_swap_tensor_impl",
                                            "_use_count"};

// They look at the stack, if only to warn, and run no Python code that would show it.
constexpr std::string_view kLooksAtStack[] = {
    "__import__", "_getframemodulename", "globals", "new_tensor", "range", "tensor", "warn"};

// A trace may lose so much to its real calls.
constexpr trace::Time kTolerableLoss = 3000;

// One call of a function that makes so many is cheaper.
constexpr std::size_t kManyRealCalls = 8;

// Whether it is about one place in the program.
bool is_local(Reason reason) {
  constexpr Reason kLocal[] = {Reason::NoModel,           Reason::UnsupportedInstruction,
                               Reason::UnsupportedObject, Reason::UnsupportedTensor,
                               Reason::Unrecorded,        Reason::Hooked,
                               Reason::CannotRebuild,     Reason::CannotResume,
                               Reason::CustomOperator};
  return std::ranges::count(kLocal, reason) != 0;
}

bool is_one_of(const Value* callee, std::span<const std::string_view> names) {
  return callee->real != nullptr && std::ranges::count(names, name_of(callee->real)) != 0;
}

// The recorder and the replay both hold objects for longer than eager would.
bool is_intrusive(const Value* callee) {
  if (callee->form == Form::Bound) callee = callee->parts[0];
  return is_one_of(callee, kIntrusive) || is_one_of(callee, kCountsUses) ||
         PyType_IsSubtype(callee->type, &_PyWeakref_RefType) != 0;
}

bool can_be_real_call(Reason reason) {
  return reason == Reason::Cut || reason == Reason::NoModel || reason == Reason::Disabled ||
         reason == Reason::Unrecorded || reason == Reason::UnsupportedObject ||
         reason == Reason::UnsupportedTensor;
}

}  // namespace

void Recorder::offer(Value* callee, const Args& arguments) {
  Offer& offer = frame()->offer;
  offer.instruction = frame()->current;
  offer.callee = callee;
  offer.arguments = arguments;
  offer.events = events_;
  offer.first_new_value = begin_attempt();
  const trace::Cut cut{frame()->code->code(), offer.instruction->unit, trace::Cut::Kind::RealCall};
  if (frame()->has_cuts && options_.cuts->has(cut)) refuse_for_cut("a real call");
}

bool Recorder::has_offer() {
  if (frame() == nullptr) return false;
  const Offer& offer = frame()->offer;
  return offer.instruction == frame()->current &&
         (offer.instruction->last || offer.instruction->op == cpython::Op::Compare) &&
         offer.events == events_ && event_ == nullptr && left_alone(offer.first_new_value) &&
         !is_intrusive(offer.callee) && can_resume({.direct = true});
}

bool Recorder::can_call_for_real() {
  return refusal_ && !options_.recomputes && can_be_real_call(refusal_->reason) && has_offer();
}

Coroutine Recorder::look_away_until_return(bool listens) {
  unwatched_.emplace();
  if (!listens) tape().suspend();
  co_await next_event();
  last_unwatched_ = {unwatched_->ran_python, tape().carry_on()};
  unwatched_.reset();
  co_return none();
}

Coroutine Recorder::call_for_real() {
  const Refusal cause = forgive();
  check_settings();
  if (refused()) co_return nullptr;
  // The user can do something about the first cause, and nothing about the second.
  const auto give_up = [&] { return (refusal_ = cause), nullptr; };
  Offer offer = frame()->offer;
  if (offer.callee->form == Form::Bound) {
    offer.arguments = std::move(offer.arguments).after(offer.callee->parts[1]);
    offer.callee = offer.callee->parts[0];
  }
  Values operands = std::move(offer.arguments).after(offer.callee).positional;
  if (std::exchange(calls_checkpoint, false) && options_.compiles_checkpoints)
    operands.insert(operands.begin(), checkpointer());
  if (refused() || operands[0] == nullptr) co_return give_up();
  Values names;
  for (const auto& [name, value] : frame()->offer.arguments.keywords) {
    operands.push_back(value);
    names.push_back(constant(name));
  }
  trace::Barrier barrier{.first_node = tape().taken_nodes(), .site = site()};
  ScriptWriter commit(*this, ScriptWriter::Mode::Escapes);
  barrier.stores = commit.make_stores();
  for (Value* operand : operands) commit.build(operand);
  const std::optional<Values> exposed = prepare(barrier, commit, {.direct = true}, nullptr, true);
  if (refused()) co_return give_up();
  trace::RealCall& call = barrier.call.emplace();
  for (Value* operand : operands) call.operands.push_back(ScriptWriter(*this).build(operand));
  if (!names.empty()) call.keyword_names = keep(concrete(make_tuple(names)).get());
  const std::int32_t held = call.result = add_held();
  barrier.result.value = {trace::Operand::Kind::Held, held};

  std::vector<std::pair<PyObject*, const void*>> impls;
  for (const Value* value : *exposed) {
    if (value->form == Form::Tensor)
      impls.emplace_back(value->seen, bridge::impl_address(value->seen));
  }
  forget_tensors();
  co_await look_away_until_return();
  const Unwatched inside = last_unwatched_;
  PyObject* real = real_result();
  if (real == nullptr) co_return nullptr;
  for (const auto& [tensor, impl] : impls) {
    if (bridge::impl_address(tensor) != impl)
      co_return refuse(Reason::UnsupportedTensor, "swapping a tensor that the call made");
  }
  const bool is_cut = cause.reason == Reason::Cut;
  if (inside.ran_python && options_.fullgraph && cause.reason != Reason::NoModel && !is_cut) {
    co_return give_up();
  }
  const bool is_function =
      offer.callee->type == &PyFunction_Type || offer.callee->type == &PyMethod_Type;
  call.is_cut = is_cut && !(*options_.cuts)[tried_].is_idle &&
                (is_function || (inside.ran_python && inside.ran_operators));
  call.needs_frames = inside.ran_python || is_one_of(offer.callee, kLooksAtStack);
  const auto is_generator = [](const Frame* each) { return each->generator != nullptr; };
  if (call.needs_frames && std::ranges::any_of(frames_, is_generator)) co_return give_up();
  const bool hides_work = inside.ran_python && inside.ran_operators && !is_cut;
  if (!first_real_call_ || (hides_work && !hides_work_)) first_real_call_ = cause;
  hides_work_ |= hides_work;
  has_cut_ |= is_cut;
  namespace cost = trace::cost;
  real_call_cost_ += cost::kRealCall + (cost::kExposedObject * std::ssize(*exposed)) +
                     (call.needs_frames ? cost::kRebuiltFrame * std::ssize(frames_) : 0);
  recording_.notes.push_back(
      {is_cut ? Reason::Cut : Reason::RealCall, cause.culprit, barrier.site});
  close(std::move(barrier), exposed);
  if (refused()) co_return nullptr;
  if (frame()->is_storing()) co_return none();
  if (frame()->is_unpacking()) co_return push_unpacked(held);
  // The traces after the junction guard it, each in its own way.
  co_return ends_next() ? unread_result(real, held) : load_result(real, held);
}

Value* Recorder::checkpointer() {
  static PyObject* const type = resolve("slipstream._recompute:Checkpointer");
  if (checkpointer_ != nullptr) return checkpointer_;
  const cpython::Ref made = cpython::Ref::steal(PyObject_CallNoArgs(type));
  return checkpointer_ = made ? constant(made.get()) : adopt(made);
}

Value* Recorder::push_unpacked(std::int32_t held) {
  const int count = frame()->current->arg;
  const cpython::Ref tuple = cpython::Ref::steal(PyTuple_New(count));
  if (!tuple) return adopt(tuple);
  for (int index = 0; index < count; ++index) {
    PyObject* item = event_->stack(frame()->stack.size() + count - 1 - index);
    PyTuple_SET_ITEM(tuple.get(), index, Py_NewRef(item));
  }
  Value* all = load_result(tuple.get(), held);
  for (Value* item : std::views::reverse(items(all))) frame()->push(item);
  return refused() ? nullptr : nothing();
}

// A function with something in it that cannot be recorded need not cost its callers their trace.
// Nor is it worth recording one that runs no operator, and makes many real calls.
void Recorder::consider_leaving(const Frame& frame) {
  if (!frame.call_site || remedy_ || options_.recomputes || options_.fullgraph ||
      open_functions != 0)
    return;
  if (refused() && is_local(refusal_->reason) && frame.operators_at_entry != 0) {
    const bool is_own = frame.stands_alone && !bridge::is_part_of_pytorch(frame.globals->real);
    remedy_ =
        is_own ? trace::Cut{frame.code->code(), 0, trace::Cut::Kind::Junction} : frame.call_site;
  }
  if (refused() || tape().operators() != frame.operators_at_entry ||
      epochs() < frame.epochs_at_entry + kManyRealCalls)
    return;
  // Its call covers those inside it.
  idle_calls_.erase(idle_calls_.lower_bound(frame.epochs_at_entry), idle_calls_.end());
  idle_calls_.emplace(frame.epochs_at_entry, frame.call_site);
}

void Recorder::weigh_real_calls() {
  // A recording that has stopped at a junction must be kept.
  for (const auto& [epoch, call] : recording_.junction ? decltype(idle_calls_)() : idle_calls_) {
    trace::Cuts::Entry& cut = (*options_.cuts)[call];
    cut.state = trace::Cuts::State::Made;
    cut.is_idle = true;
    refuse(Reason::FirstUse, "which functions to leave to CPython");
  }
  // Other traces then do a part of the call, and the callable's account weighs them together.
  if (!first_real_call_ || refused() || has_cut_ || call_.frame != nullptr || recording_.junction)
    return;
  const bool loses = !options_.fullgraph && costs().saving < -kTolerableLoss;
  if (loses || (hides_work_ && tape().operators() == 0)) refusal_ = first_real_call_;
}

}  // namespace slipstream::record
