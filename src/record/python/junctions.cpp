// How a recording is cut: it may begin and end in the middle of its outermost frame, and it leaves
// an inner frame that has junctions to a real call.
#include <algorithm>

#include "bridge/origins.h"
#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/python/script_writer.h"

namespace slipstream::record {

using trace::Cut;
using trace::Cuts;

namespace {

// A `while` loop that data may end is rolled at once if a turn has so many operators.
constexpr std::size_t kLargeLoopBody = 64;
// A loop that only counts is rolled at once if it has so many turns and operators. Only an unrolled
// one can be fused with its backward pass, which is worth more.
constexpr std::int64_t kManyTurns = 256;
constexpr std::int64_t kManyOperators = 1024;
constexpr std::int64_t kManyDifferentiated = 50'000;

// Whether only the real object can tell what it gives next.
bool is_opaque_iterator(Recorder& r, Value* iterator) {
  const Value* method = iterator->origin == Origin::Outside
                            ? r.lookup(iterator->type, SLIPSTREAM_NAME("__next__"))
                            : nullptr;
  return method != nullptr && method->origin == Origin::Constant;
}

// How often a `for` loop over it goes round. Zero for a loop over objects, such as layers or
// parameters, whose turns differ.
std::int64_t turns_of(const Value* iterator) {
  const bool counts = iterator->form == Form::Forward && iterator->parts[0]->type == &PyRange_Type;
  return counts ? PySequence_Size(iterator->parts[0]->real) : 0;
}

}  // namespace

// ---- Beginning.

std::shared_ptr<Frame> Recorder::load_frame() {
  const cpython::PausedFrame& paused = *call_.frame;
  auto frame = std::make_shared<Frame>();
  frame->function = arguments_[0];
  frame->code = &decode(paused.code);
  frame->globals = field(frame->function, offsetof(PyFunctionObject, func_globals));
  if (frame->globals->type != &PyDict_Type) unsupported("as globals", frame->globals);
  frame->next = frame->code->index_of(paused.unit);
  recording_.start_unit = frame->pause = paused.unit;
  for (guards::Slot index = 0; index < std::ssize(paused.slots); ++index) {
    const bool is_local = index < paused.code->co_nlocalsplus;
    epoch().guards.names[index + 1] =
        is_local ? cpython::text(PyTuple_GET_ITEM(paused.code->co_localsplusnames, index))
                 : "<operand>";
    PyObject* real = paused.slots[index];
    const bool can_wait = is_local && (real == nullptr || !PyCell_Check(real));
    first_slots_.push_back(can_wait ? unread(index + 1) : load({.from = index + 1}));
    (is_local ? frame->locals : frame->stack).push_back(first_slots_.back());
  }
  return frame;
}

Value* Recorder::local(Frame& frame, int index) {
  Value*& value = frame.locals[index];
  if (value != nullptr && value->form == Form::Unread) first_slots_[index] = value = read(value);
  return value;
}

// ---- Choosing the place.

bool Recorder::is_barred(const Cut& cut) const {
  return options_.cuts->state_of(cut) == Cuts::State::Barred;
}

bool Recorder::can_stand_alone(Value* function, PyCodeObject* code) {
  if (options_.cuts == nullptr || (code->co_flags & CO_GENERATOR) != 0 || open_functions != 0 ||
      !has_offer())
    return false;
  const Value* callee = frame()->offer.callee;
  const bool is_direct =
      callee == function || (callee->type == &PyMethod_Type &&
                             std::ranges::count(callee->fields, function, &Field::value) != 0);
  return is_direct &&
         std::ranges::none_of(frames_, [](const Frame* each) { return each->generator; }) &&
         !is_barred({frame()->code->code(), frame()->current->unit, Cut::Kind::RealCall});
}

Cut Recorder::cut_here(int unit, bool by_real_call) const {
  const auto is_open = [&](const Cut& cut) {
    return options_.cuts->state_of(cut) == Cuts::State::Proposed;
  };
  if (options_.cuts == nullptr) return {};
  // A call could not be resumed in the frames from this one on.
  const auto lost =
      std::ranges::find_if(frames_, [](const Frame* each) { return !each->tail.direct; });
  for (std::size_t depth = lost - frames_.begin(); depth-- > 0;) {
    const Frame& each = *frames_[depth];
    PyCodeObject* code = each.code->code();
    if (depth + 1 != frames_.size()) {
      by_real_call = true;
      unit = each.current->op == cpython::Op::ForIter ? each.current->first_unit : each.pause;
    }
    const Cut call{code, each.current->unit, Cut::Kind::RealCall};
    if (by_real_call && each.offer.instruction == each.current && is_open(call)) return call;
    if (!each.stands_alone) continue;
    const bool is_start = unit == 0 || (call_.frame != nullptr && unit == call_.frame->unit);
    if (depth == 0 && is_start) break;
    if (const Cut junction{code, unit, Cut::Kind::Junction}; is_open(junction)) return junction;
    if (depth != 0) return {code, 0, Cut::Kind::Junction};
  }
  return {};
}

ir::SiteId Recorder::site_for(Purpose purpose) {
  const ir::SiteId id = site();
  if (purpose == Purpose::Check || frame() == nullptr) return id;
  trace::Site& own = recording_.sites[id];
  const bool heads_loop = frame()->current->op == cpython::Op::ForIter;
  if (!heads_loop) own.cut = cut_here(frame()->pause, true);
  own.repeats = heads_loop || purpose == Purpose::PinLength;
  return id;
}

ir::SiteId Recorder::sequel_site() {
  const ir::SiteId id = site();
  if (frame() != nullptr)
    recording_.sites[id].cut =
        cut_here(frame()->code->announced_from(frame()->next).first_unit, false);
  return id;
}

// A check in a loop that has gone round a few times is taken to decide how often it does.
void Recorder::mark_repeats() {
  for (trace::Site& site : recording_.sites)
    site.repeats |=
        site.cut.kind == Cut::Kind::Junction && repeated_.contains({site.code, site.unit});
}

// ---- Making it.

void Recorder::refuse_for_cut(std::string culprit) {
  tried_ = {frame()->code->code(), frame()->current->unit, Cut::Kind::RealCall};
  refuse(Reason::Cut, std::move(culprit));
}

bool Recorder::sets_apart(PyCodeObject* code) {
  if (!options_.cuts->has_any(code, Cut::Kind::Junction)) return false;
  refuse_for_cut(cpython::text(code->co_qualname));
  return true;
}

Cut Recorder::cut_for_call(const PyCodeObject* code) {
  if (options_.cuts == nullptr || frame() == nullptr || (code->co_flags & CO_GENERATOR) != 0)
    return {};
  const Cut call{frame()->code->code(), frame()->current->unit, Cut::Kind::RealCall};
  // Many unlike calls pass through each place in PyTorch's own code.
  const bool is_open =
      !is_barred(call) && has_offer() && !bridge::is_part_of_pytorch(frame()->globals->real) &&
      std::ranges::none_of(frames_, [](const Frame* each) { return each->generator; });
  return is_open ? call : Cut();
}

bool Recorder::roll(Frame& frame, int unit) {
  const Cut cut{frame.code->code(), unit, Cut::Kind::Junction};
  if (!frame.stands_alone || is_barred(cut)) return false;
  (*options_.cuts)[cut].state = Cuts::State::Made;
  frame.has_cuts = true;
  if (frames_.size() > 1) refuse(Reason::NewLoop);
  return true;
}

void Recorder::note_data_read() {
  ++data_reads_;
  if (frame() != nullptr) frame()->pause_at_read = frame()->pause;
}

void Recorder::note_turn(Frame& frame, int target) {
  const cpython::Instruction& head = frame.code->announced_from(target);
  frame.work_at_pause = 0;
  Frame::Loop& loop = frame.loops[target];
  const std::size_t body = tape().operators() - std::exchange(loop.operators, tape().operators());
  const bool reads_data = std::exchange(loop.data_reads, data_reads_) != data_reads_;
  if (++loop.turns == 1) return;
  frame.has_looped = true;
  if (head.op != cpython::Op::ForIter && body >= kLargeLoopBody && reads_data) {
    // The traces that begin at its test need not run the body to find that it is the last turn.
    if (roll(frame, std::max(head.first_unit, frame.pause_at_read)) || options_.fullgraph) return;
    refuse(Reason::DataLoop);
    steps_at_refusal_ = 1;  // it holds for any shapes, so only the signature is kept
    return;
  }
  const std::int64_t turns = head.op == cpython::Op::ForIter ? turns_of(frame.peek(1)) : loop.turns;
  const bool awaits_backward = tape().has_history() && !differentiates;
  if (turns >= kManyTurns && body != 0 &&
      turns >= (awaits_backward ? kManyDifferentiated : kManyOperators) /
                   static_cast<std::int64_t>(body))
    roll(frame, head.first_unit);
  PyErr_Clear();  // a range may be too long to have a length
}

// ---- Ending.

bool Recorder::can_pause() {
  return handled == nullptr && shields == 0 && open_functions == 0 && !is_transforming() &&
         !outliner.has_open_span() && !cpython::tool_is_watching(frame()->code->code());
}

bool Recorder::ends_next() {
  if (frames_.size() != 1 || !frame()->has_cuts || !frame()->stands_alone) return false;
  const cpython::Instruction& next = (*frame()->code)[frame()->next];
  return next.announced && can_pause() &&
         options_.cuts->has({frame()->code->code(), next.first_unit, Cut::Kind::Junction});
}

bool Recorder::ends_before(Frame& frame) {
  const cpython::Instruction& next = *frame.current;
  const std::size_t work = tape().operators() + epochs();
  if (std::exchange(frame.work_at_pause, work) != work) frame.pause = next.first_unit;
  if (!frame.stands_alone) return false;
  if (next.op == cpython::Op::ForIter && is_opaque_iterator(*this, frame.peek(1)))
    roll(frame, next.first_unit);
  const Cut cut{frame.code->code(), next.first_unit, Cut::Kind::Junction};
  const bool is_start = call_.frame != nullptr && events_ == 1 && next.op != cpython::Op::ForIter;
  if (!frame.has_cuts || frames_.size() != 1 || is_start || !options_.cuts->has(cut)) return false;
  if (can_pause()) {
    tried_ = cut;
    pause(frame);
    return true;
  }
  (*options_.cuts)[cut].state = Cuts::State::Barred;
  return false;
}

// Where the model has a null and a bound method, the interpreter may have the function and its
// receiver. The traces that follow must find the same after either.
Values Recorder::slots_for_pause(const Frame& frame) {
  Values slots = frame.locals;
  slots.insert(slots.end(), frame.stack.begin(), frame.stack.end());
  for (std::size_t index = frame.locals.size(); index < slots.size(); ++index) {
    if (slots[index] != nullptr ||
        slipstream_frame_get(frame.real, static_cast<int>(index)) == nullptr)
      continue;
    const std::size_t lower = cpython::kNullAboveCallable ? index - 1 : index;
    const Value* method = slots[cpython::kNullAboveCallable ? lower : lower + 1];
    if (method->parts.size() == 2) std::ranges::copy(method->parts, &slots[lower]);
  }
  return slots;
}

void Recorder::pause(Frame& frame) {
  const cpython::Instruction& next = *frame.current;
  const Values slots = slots_for_pause(frame);
  trace::Junction junction{
      .code = frame.code->code(), .unit = next.first_unit, .slots = slots.size()};
  if (next.op == cpython::Op::ForIter) {
    junction.body_unit = next.next_unit;
    junction.end_unit = (*frame.code)[next.arg].first_unit;
  }
  Values changed{frame.function};
  std::vector<PyObject*> reals{slipstream_frame_function(frame.real)};
  for (std::size_t index = 0; index < slots.size(); ++index) {
    Value* value = slots[index];
    PyObject* real = slipstream_frame_get(frame.real, static_cast<int>(index));
    const bool is_new = index >= first_slots_.size() || value != first_slots_[index];
    const bool is_number =
        value != nullptr && (value->type == &PyLong_Type || value->type == &PyFloat_Type);
    if (real != nullptr && (PyList_CheckExact(real) || PyTuple_CheckExact(real) ||
                            (is_number && (value->variable || (is_new && call_.frame != nullptr)))))
      recording_.rewritten.push_back(guards::Routes::to_frame_slot(index));
    if (!is_new) continue;
    if (value != nullptr ? !agrees(value, real, false) : real != nullptr) refuse(Reason::Diverged);
    (value != nullptr ? junction.assigned : junction.cleared).push_back(index);
    if (value == nullptr) continue;
    changed.push_back(value);
    reals.push_back(real);
  }
  if (junction.heads_loop())
    recording_.rewritten.push_back(guards::Routes::to_frame_slot(slots.size()));
  ScriptWriter writer(*this);
  recording_.stores_last = writer.make_stores();
  recording_.result.value = writer.build(make_tuple(std::move(changed)));
  writer.fill_pending();
  // A real generator would be closed when the trace that drops it ends, which is later than in
  // eager.
  if (writer.has_built_generator() || (refused() && refusal_->reason != Reason::Interrupted)) {
    forgive();
    refuse(Reason::Cut);
  }
  if (!refused()) complete(writer);
  if (refused()) return;
  recording_.notes.push_back(
      {Reason::Cut, junction.heads_loop() ? "a loop" : "a junction", site()});
  recording_.junction = std::move(junction);
  paused_ = cpython::Ref::steal(PyTuple_New(std::ssize(reals)));
  if (!paused_) throw std::bad_alloc();
  for (std::size_t index = 0; index < reals.size(); ++index)
    PyTuple_SET_ITEM(paused_.get(), index, Py_NewRef(reals[index]));
}

}  // namespace slipstream::record
