#include "record/python/recorder.h"

#include <algorithm>
#include <ranges>

#include "bridge/exceptions.h"
#include "bridge/origins.h"
#include "cpython/errors.h"
#include "cpython/interruptions.h"
#include "cpython/sets.h"
#include "guards/literal.h"
#include "record/python/protocols.h"
#include "record/python/script_writer.h"

namespace slipstream::record {

using cpython::as_object;
using cpython::Ref;

namespace {

constexpr std::size_t kFramesShown = 8;
constexpr Py_ssize_t kItemsCompared = 16;
constexpr Py_ssize_t kSlotsCompared = 128;

bool is_pytorchs(const Frame* frame) { return bridge::is_part_of_pytorch(frame->globals->real); }

bool may_catch(const Frame* frame) {
  return frame->current != nullptr && frame->code->handler_at(frame->current->unit) &&
         !is_pytorchs(frame);
}

}  // namespace

Recorder::Recorder(const guards::Call& call, Options options)
    : Heap(call, options.changes),
      grad_enabled(call.state.grad_enabled),
      call_(call),
      options_(std::move(options)),
      began_in_collector_(cpython::is_collecting()) {}

Recorder::~Recorder() { stop(); }

Watched Recorder::watch() {
  const guards::Program* doubted = options_.doubted;
  if (doubted != nullptr && !doubted->passes(call_)) doubted = nullptr;
  root_.emplace(run_call());
  waiter_ = root_->handle();
  {
    const cpython::PausedCollector no_finalisers;
    const cpython::Unobserved own_work;
    advance();
  }
  if (!refused() && !start()) refuse(Reason::Interrupted, "no sys.monitoring tool id is free");
  if (refused()) abandon();
  Watched watched{.result = call_.frame != nullptr ? call_.frame->run_watched() : call_.run()};
  if (paused_) {
    end_unwinding();
    watched.result = paused_.release();
    watched.junction = recording_.junction;
  }

  const cpython::SavedError pending;
  stop();
  call_result_ = watched.result;
  if (!refused() && !complete_) {
    const cpython::Unobserved own_work;
    deliver({});
  }
  tape().stop();
  if (!complete_) refuse(Reason::Diverged);
  if (!refused()) check_finalisers(doubted);
  weigh_real_calls();
  const std::string skipped = cpython::tool_callbacks(PyThreadState_Get(), recording_.codes);
  if (!skipped.empty()) recording_.notes.push_back({Reason::SkippedCallback, skipped, site()});
  recording_.numbers = tape().numbers();
  recording_.differentiates = differentiates;
  recording_.recomputes = options_.recomputes;
  recording_.transforms = transforms;
  recording_.autocasts =
      autocasts || std::ranges::any_of(recording_.epochs, [](const trace::Epoch& each) {
        return each.state.autocast;
      });
  recording_.read_data = tape().has_checks() || epochs() > 1;
  recording_.has_operators = tape().operators() != 0;
  recording_.costs = costs();
  if (!refused()) {
    recording_.work = tape().take_work();
    watched.recording = std::move(recording_);
    return watched;
  }
  const bool in_function = (open_functions != 0 || tape().has_hooks()) &&
                           info(refusal_->reason).permanence != Permanence::OneOff;
  if (in_function)
    refusal_ = {Reason::FirstUse, "how to call an autograd.Function, a subclass or a hook",
                refusal_->place};
  const bool in_pass = in_backward && watched.result != nullptr;
  if (in_pass) refusal_ = {Reason::FirstUse, "how to run a backward pass", refusal_->place};
  if (refusal_->reason == Reason::Cut) {
    (*options_.cuts)[tried_].state = trace::Cuts::State::Barred;
    refusal_ = {Reason::FirstUse, "where its traces can be cut", refusal_->place};
  }
  guards::Program& guards = recording_.epochs[0].guards;
  guards.steps.resize(steps_at_refusal_.value_or(guards.steps.size()));
  watched.failure = {refusal_.value_or(Refusal()),
                     std::move(guards),
                     std::move(recording_.constants),
                     in_function,
                     in_pass,
                     recording_.transforms && tape().is_dynamic(),
                     recording_.read_data && refusal_->reason != Reason::DataLoop,
                     recording_.costs,
                     remedy_};
  return watched;
}

trace::Costs Recorder::costs() {
  namespace cost = trace::cost;
  const auto operators = static_cast<std::int64_t>(tape().operators());
  const trace::Time overhead = (cost::kInstruction * events_) + (cost::kOperator * operators) +
                               (cost::kInnerOperator * tape().inner_operators());
  const trace::Time work = tape().elements() / cost::kElementsPerNanosecond;
  std::int64_t guards = 0;
  for (const trace::Epoch& each : recording_.epochs) guards += std::ssize(each.guards.steps);
  return {.eager = overhead + work,
          .saving = overhead + (work / cost::kShareThatKernelsSave) - cost::kReplay -
                    (cost::kFusedOperator * operators) - real_call_cost_,
          .recording = cost::kRecording + (cost::kRecordedInstruction * events_) +
                       (cost::kRecordedGuard * guards) + (cost::kRecordedOperator * operators) +
                       (cost::kRecordedInnerOperator * tape().inner_operators())};
}

Args Recorder::load_arguments() {
  Args all;
  emit({.test = guards::Test::Signature,
        .number = call_.frame != nullptr ? 1 : 0,
        .count = static_cast<int>(call_.positional),
        .key = call_.size() > call_.positional ? call_.keyword_names : nullptr,
        .detail = std::make_shared<guards::Detail>(guards::Detail{.state = call_.state})});
  new_slot(call_.target);
  for (Py_ssize_t i = 0; i < call_.size(); ++i) new_slot(call_.args[i]);
  std::vector<std::string>& names = recording_.epochs[0].guards.names;
  names.resize(call_.size() + 1);
  PyObject* function =
      PyMethod_Check(call_.target) ? PyMethod_GET_FUNCTION(call_.target) : call_.target;
  names[0] = PyFunction_Check(function)
                 ? cpython::text(cpython::as<PyFunctionObject>(function)->func_name)
                 : "self";
  check_thread(options_.recomputes && !call_.state.autocast);
  load_device_mode();
  for (guards::Slot slot = 0; slot <= (call_.frame != nullptr ? 0 : call_.size()); ++slot) {
    Value* value = arguments_.emplace_back(load({.from = slot}));
    if (slot <= call_.positional) {
      all.positional.push_back(value);
      continue;
    }
    Value* keyword = constant(PyTuple_GET_ITEM(call_.keyword_names, slot - call_.positional - 1));
    if (name(keyword) == nullptr) unsupported("naming an argument", keyword);
    all.keywords.push_back({name(keyword), value});
    names[slot] = cpython::text(keyword->real);
  }
  return all;
}

Coroutine Recorder::run_call() {
  Args all = load_arguments();
  if (refused()) co_return nullptr;
  Value* target = all[0];
  Coroutine whole = call_.frame != nullptr ? run_frame(*this, load_frame())
                                           : call(*this, target, std::move(all).rest());
  Value* result = co_await attempt(as_instruction(std::move(whole)));
  if (result == nullptr) co_return refuse(Reason::Raised);
  while (!refused()) {  // dropping the last frame may close a generator
    const cpython::Event* event = co_await next_event();
    if (event->code == nullptr) break;
    if (Value* generator = closing_generator()) {
      co_await close_generator(*this, generator);
      continue;
    }
    if (!decode(event->code).is_quiet(event->unit)) diverged();
    consume();
  }
  if (refused()) co_return nullptr;
  if (call_result_ == nullptr || tape().has_untaken() || !agrees(result, call_result_, true)) {
    co_return diverged();
  }
  if (!open_transforms.empty()) refuse(Reason::Hooked);
  if (shields != 0) refuse(Reason::UnsupportedObject, "leaving __torch_function__ switched off");
  ScriptWriter writer(*this);
  recording_.stores_last = writer.make_stores();
  if (options_.recomputes && (recording_.stores_last || autocasts || transforms || differentiates))
    refuse(Reason::Hooked);
  recording_.result.value = writer.build(result);
  complete(writer);
  co_return result;
}

void Recorder::complete(ScriptWriter& writer) {
  outliner.finish(recording_);
  mark_repeats();
  recording_.result.script = writer.finish();
  recording_.grad_enabled = grad_enabled;
  guard_aliases();
  list_targets();
  guard_kernels();
  check_settings();
  complete_ = true;
}

void Recorder::on_instruction(const cpython::Event& event) {
  const auto runs_it = [&](const Frame* each) { return each->real == event.frame; };
  if (unwatched_ && std::ranges::none_of(frames_, runs_it)) {
    unwatched_->ran_python = true;
    return look_away(event);
  }
  if (!set_aside(event) && !is_hook_of_checkpoint(event) && !tape().claim_python_code() &&
      !is_rule_of_transform(event) && !is_device_handler(event))
    deliver(event);
  if (paused_) return unwind(event);
  if (refused()) abandon();
}

// It is told of each tensor that an operator saves.
bool Recorder::is_hook_of_checkpoint(const cpython::Event& event) {
  if (!options_.recomputes || !tape().in_operator()) return false;
  const auto* function = cpython::as<PyFunctionObject>(slipstream_frame_function(event.frame));
  if (cpython::text(function->func_qualname) != "_checkpoint_hook.__init__.<locals>.pack_hook")
    return false;
  look_away(event);
  return true;
}

// PyTorch has some of `vmap`'s rules in Python. Their operators count, as those of any other rule.
bool Recorder::is_rule_of_transform(const cpython::Event& event) {
  if (!tape().in_transformed_operator()) return false;
  const auto* function = cpython::as<PyFunctionObject>(slipstream_frame_function(event.frame));
  if (!bridge::is_part_of_pytorch(function->func_globals)) return false;
  look_away(event);
  return true;
}

// A binding hands its call to the default device's mode, which adds a device and calls it again.
bool Recorder::is_device_handler(const cpython::Event& event) {
  if (!is_device_mode_on() || event.code != device_handler() || !event.starts_frame()) return false;
  look_away(event, true);
  return true;
}

// It releases nothing, since a finaliser would then run in both processes.
void Recorder::on_fork() {
  refuse(Reason::Interrupted, "the process was forked");
  stop();
  tape().stop();
}

void Recorder::abandon() {
  stop();
  tape().stop();
  root_.reset();
  forget();
  if (options_.on_refusal) options_.on_refusal(refusal_->reason);
}

void Recorder::deliver(const cpython::Event& event) {
  const cpython::PausedCollector no_finalisers;
  event_ = &event;
  if (before_interruption_) check_interruptions();
  if (tape().trouble() == Tape::Trouble::OperatorThrew) refuse(Reason::OperatorRaised);
  if (tape().trouble() == Tape::Trouble::Unrepresentable) {
    refuse(Reason::UnsupportedTensor, "an operand that is not strided, or not a plain value");
  }
  if (!refused()) advance();
  event_ = nullptr;
}

void Recorder::advance() {
  tape().mute(true);
  try {
    Coroutine::run(std::exchange(waiter_, nullptr));
  } catch (const std::exception& error) {
    bridge::count_exceptions();
    refuse(Reason::Interrupted, error.what());
  }
  tape().mute(false);
}

bool Recorder::arrive(Frame& frame) {
  const cpython::Event& event = *event_;
  if (event.code != frame.code->code() || event.unit != frame.current->first_unit) {
    if (event.code == nullptr || !decode(event.code).is_quiet(event.unit)) diverged();
    consume();
    return false;
  }
  if (tape().has_untaken()) refuse(Reason::UnsupportedTensor, "an operator that a builtin ran");
  if (std::exchange(frame.top_is_comparable, false) &&
      !agrees(frame.peek(1), event.stack(frame.stack.size() - 1), true)) {
    refuse(Reason::Diverged, "another value than the expected one");
  }
  // The first of two loads in one opcode is never the top. A debugger may have changed it.
  const cpython::Instruction& load = *frame.current;
  if (load.op == cpython::Op::LoadFast && !load.last &&
      !agrees(frame.locals[load.arg], event.local(load.arg), true)) {
    refuse(Reason::Diverged, "another value than the expected one");
  }
  for (std::size_t local = 0; frame.real == nullptr && local < frame.locals.size(); ++local) {
    if (frame.locals[local] != nullptr)
      frame.locals[local]->seen = event.local(static_cast<int>(local));
  }
  frame.real = event.frame;
  just_interrupted_ = false;
  consume();
  return true;
}

Value* Recorder::closing_generator() {
  if (suspended.empty() || event_->code == nullptr) return nullptr;
  const auto found = suspended.find(event_->frame);
  if (found == suspended.end()) return nullptr;
  // A generator with no handler is closed unseen, and another frame may then take its address.
  const Frame& frame = *found->second->frame;
  const bool matches = frame.code->code() == event_->code && !frame.code->is_quiet(event_->unit) &&
                       frame.code->starts_handler(event_->unit);
  return matches ? found->second : nullptr;
}

PyObject* Recorder::real_result() {
  const Frame* top = frame();
  PyObject* result = nullptr;
  if (top == nullptr) {
    result = event_->code == nullptr ? call_result_ : nullptr;
  } else if (event_->frame == top->real && event_->code == top->code->code() &&
             event_->unit == top->current->next_unit) {
    result = top->is_storing() ? Py_None : event_->stack(top->stack.size());
  }
  if (result == nullptr) diverged();
  return result;
}

Value* Recorder::diverged() {
  if (just_interrupted_) {
    return refuse(Reason::Interrupted, "a signal handler or a finaliser raised, or started a tool");
  }
  if (event_->code == nullptr) {
    return call_result_ == nullptr ? refuse(Reason::OperatorRaised)
                                   : refuse(Reason::Diverged, "the call ended");
  }
  const std::string name = cpython::text(event_->code->co_qualname);
  // A warning that PyTorch gives only once must not count against the function.
  const bool warns = cpython::text(event_->code->co_filename).ends_with("warnings.py");
  return refuse(warns ? Reason::FirstUse : Reason::Diverged, "it went on in " + name);
}

bool Recorder::agrees(Value* value, PyObject* real, bool look_inside) {
  if (real == nullptr) return false;
  value->seen = real;
  if (value->is(real)) return true;
  // The exact types of these are left out of the model.
  if (value->is_iterator() || value->form == Form::Bound) return true;
  if (value->type != Py_TYPE(real)) return false;
  if (value->form == Form::Tensor) return tape().find(real) == value->tensor;
  if (value->real != nullptr) {
    if (guards::same_literal(value->real, real)) return true;
    // The recorder makes its own copy of such objects as torch.finfo(...).
    return value->origin == Origin::Constant && !guards::is_value_type(value->type) &&
           !PyBool_Check(real) && !PyType_Check(real);
  }
  if (value->is_dict()) {
    return size(value) == PyDict_GET_SIZE(real) && (!look_inside || entries_agree(value, real));
  }
  if (value->is_set()) {
    if (size(value) != PySet_GET_SIZE(real)) return false;
    const Ref& twin = value->table->twin;
    return !twin || cpython::as<PySetObject>(real)->mask > kSlotsCompared ||
           cpython::same_table(twin.get(), real);
  }
  if (!value->is_list() && !value->is_tuple()) return true;
  if (size(value) != Py_SIZE(real)) return false;
  for (Py_ssize_t i = 0; look_inside && i < std::min(Py_SIZE(real), kItemsCompared); ++i) {
    if (!agrees(item(value, i), PySequence_Fast_GET_ITEM(real, i), false)) return false;
  }
  return true;
}

bool Recorder::entries_agree(const Value* dict, PyObject* real) {
  Py_ssize_t position = 0;
  for (const Table::Entry& entry : dict->table->entries | std::views::take(kItemsCompared)) {
    if (entry.value == nullptr) continue;
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    PyDict_Next(real, &position, &key, &item);
    if (!agrees(entry.key, key, false) || !agrees(entry.value, item, false)) return false;
  }
  return true;
}

const cpython::Bytecode& Recorder::decode(PyCodeObject* code) {
  return decoded_.try_emplace(code, code).first->second;
}

void Recorder::enter(Frame& frame) {
  frames_.push_back(&frame);
  if (frame.serial == 0) frame.serial = ++frames_begun_;
  outliner.enter(frame);
  if (frames_.size() > kMaxFrames) {
    refuse(Reason::TooDeep, "over " + std::to_string(kMaxFrames) + " frames");
  }
  PyCodeObject* code = frame.code->code();
  if (frames_.size() == 1) {
    frame.stands_alone = options_.cuts != nullptr && frame.tail.direct &&
                         frame.tail.substitute == nullptr && (code->co_flags & CO_GENERATOR) == 0;
  }
  frame.operators_at_entry = tape().operators();
  frame.epochs_at_entry = epochs();
  frame.work_at_pause = tape().operators() + epochs();
  frame.has_cuts = options_.cuts != nullptr && options_.cuts->has_any(code);
  if (!entered_.insert(code).second) return;
  recording_.codes.push_back(cpython::as<PyCodeObject>(keep(as_object(code))));
  if (call_.frame == nullptr) name_arguments(frame);
}

// An argument is known by the first parameter that takes it, which for a module is `forward`'s.
void Recorder::name_arguments(const Frame& frame) {
  const PyCodeObject* code = frame.code->code();
  std::vector<std::string>& names = recording_.epochs[0].guards.names;
  for (int parameter = 0; parameter < code->co_argcount; ++parameter) {
    const Value* value = frame.locals[parameter];
    std::size_t slot = 1;
    while (slot < names.size() && !(arguments_[slot] == value && names[slot].empty())) ++slot;
    if (slot == names.size()) continue;
    names[slot] = cpython::text(PyTuple_GET_ITEM(code->co_localsplusnames, parameter));
  }
}

void Recorder::leave() {
  consider_leaving(*frames_.back());
  outliner.leave();
  frames_.pop_back();
}

Place Recorder::place() {
  Place lines;
  for (const Frame* frame : frames_) {
    PyCodeObject* code = frame->code->code();
    const int unit = frame->current != nullptr ? frame->current->unit : 0;
    const int line = PyCode_Addr2Line(code, 2 * unit);  // negative for the compiler's own code
    lines.emplace_back(Ref::borrow(as_object(code)), line > 0 ? line : code->co_firstlineno);
  }
  // The first frame is where the user's code starts; the last ones are where it went wrong.
  if (lines.size() > kFramesShown) lines.erase(lines.begin() + 1, lines.end() - kFramesShown + 1);
  return lines;
}

ir::SiteId Recorder::site(std::size_t outward) {
  recording_.progress.push_back(
      (trace::cost::kFusedOperator * static_cast<std::int64_t>(tape().operators())) +
      (tape().elements() / trace::cost::kElementsPerNanosecond));
  trace::Site& site = recording_.sites.emplace_back();
  if (outward < frames_.size()) {
    const Frame* top = frames_[frames_.size() - 1 - outward];
    const auto found = std::find_if_not(frames_.rbegin() + static_cast<std::ptrdiff_t>(outward),
                                        frames_.rend(), is_pytorchs);
    const Frame* user = found != frames_.rend() ? *found : top;
    site = {top->code->code(), top->current->unit, keep(top->globals->real), user->code->code(),
            user->current->unit};
    const bool heads_loop = frame()->current->op == cpython::Op::ForIter;
    site.cut = cut_here(heads_loop ? frame()->current->first_unit : frame()->pause, false);
    if (frame()->current->in_loop && frame()->has_looped) repeated_.emplace(site.code, site.unit);
    recording_.catches = recording_.catches || std::ranges::any_of(frames_, may_catch);
  }
  return static_cast<ir::SiteId>(recording_.sites.size() - 1);
}

Watched watch(const guards::Call& call, Options options) {
  std::optional<Recorder> recorder(std::in_place, call, std::move(options));
  Watched watched = recorder->watch();
  const cpython::SavedError pending;  // what the recorder releases may have finalisers
  recorder.reset();
  return watched;
}

}  // namespace slipstream::record
