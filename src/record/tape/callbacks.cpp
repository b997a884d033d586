// How a tape listens to the dispatcher, and to its warnings.
#include <algorithm>
#include <exception>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/observer.h"
#include "record/tape/state.h"

namespace slipstream::record {

namespace {

template <class Value>
c10::ArrayRef<Value> last(c10::ArrayRef<Value> values, std::size_t count) {
  return values.slice(values.size() - std::min(count, values.size()));
}

// They answer a question about dtypes, which the recorder asks for itself.
bool only_answers(const ops::Operator& op) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is_dtype = [](const c10::Argument& each) {
    return each.real_type()->kind() == c10::TypeKind::ScalarTypeType;
  };
  return op.is(ops::Builtin) && schema.returns().size() == 1 && !schema.arguments().empty() &&
         (is_dtype(schema.returns()[0]) || std::ranges::all_of(schema.arguments(), is_dtype));
}

}  // namespace

void Tape::State::process(const c10::Warning& warning) {
  warned = true;
  ++warnings_known;
  if (depth == 0) binding_warnings.push_back(warning);  // a replay runs no transform either
  outer_handler->process(warning);
}

void Tape::State::take_warnings(Counted& call) {
  c10::WarningHandler* present = c10::WarningUtils::get_warning_handler();
  if (present == this) return;
  call.earlier_handler = std::exchange(outer_handler, present);
  note_binding_warnings();
  c10::WarningUtils::set_warning_handler(this);
}

void Tape::State::leave_warnings(const Counted& call) {
  if (call.earlier_handler)
    c10::WarningUtils::set_warning_handler(std::exchange(outer_handler, *call.earlier_handler));
}

void Tape::State::note_binding_warnings() {
  const std::span<const c10::Warning> pending = bridge::pending_warnings(*outer_handler);
  for (std::size_t index = warnings_known; index < pending.size(); ++index) {
    binding_warnings.push_back(pending[index]);
    warned = true;
  }
  warnings_known = pending.size();
}

void Tape::State::note_unobserved(const ops::Operator& op, Arguments arguments) {
  if (!notes_unobserved_writes || arguments.size() != op.schema().arguments().size()) return;
  for (const std::size_t position : op.written(arguments)) {
    arguments[position].visit([&](const c10::IValue& part) {
      if (part.isTensor() && part.toTensor().has_storage()) {
        unobserved_writes.push_back(part.toTensor().storage().getWeakStorageImpl());
      }
      return false;
    });
  }
}

std::unique_ptr<at::ObserverContext> Tape::State::on_start(const at::RecordFunction& call) {
  State* self = active;
  if (self == nullptr || self->muted) return nullptr;
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) return nullptr;  // a scope that is not an operator
  self->ran_while_suspended |= self->suspended;
  if (self->suspended) return nullptr;
  const ops::Operator op(*handle);
  // A boxed call shows the whole stack, and a transform keeps more on that.
  const Arguments arguments = last(call.inputs(), op.schema().arguments().size());
  if (!self->in_backward() && !self->listens_to_all && !self->in_transformed_operator() &&
      !cpython::Observer::sees_current_frame()) {
    self->note_unobserved(op, arguments);
    return nullptr;
  }
  if (only_answers(op)) return nullptr;
  self->trimmer.trim();
  auto counted = std::make_unique<Counted>();
  counted->returns = op.schema().returns().size();
  self->muted = true;
  const bool is_whole = arguments.size() == op.schema().arguments().size();
  if (self->depth == 0 && is_whole) {
    if (!self->changed.empty()) self->declare_operands(op, arguments);
    counted->changer = self->changer_of(op, arguments);
    if (counted->changer == Counted::Changer::None && self->opens_composite(op, arguments))
      counted->changer = Counted::Changer::Composite;
  }
  if (self->depth == 0 && !counted->is_followed()) self->take_warnings(*counted);
  if (counted->changer != Counted::Changer::None) {
    self->begin_changed(*counted, op, arguments);
    self->muted = false;
    return counted;
  }
  ++self->depth;
  if (!is_whole) {
    self->give_up();
  } else if (self->depth == 1) {
    self->begin(op, arguments);
    self->route_through_cache(arguments);
    self->reshape_as_view(arguments);
    self->running.bare = self->is_beneath_subclass(arguments);
    self->descended = counted->descends = self->has_parts(*self->running.op, arguments);
  } else {
    ++self->inner_operators;
    self->note_effects(op, arguments);
    self->note_inner_autocast(*counted, op, arguments);
    self->begin_inner(*counted, op, arguments);
  }
  self->muted = false;
  self->open.push_back(counted.get());
  return counted;
}

void Tape::State::on_end(const at::RecordFunction& call, at::ObserverContext* context) {
  State* self = active;
  if (self == nullptr || context == nullptr) return;
  auto& counted = static_cast<Counted&>(*context);
  const c10::ArrayRef<c10::IValue> outputs = last<c10::IValue>(call.outputs(), counted.returns);
  self->leave_warnings(counted);
  if (counted.changer != Counted::Changer::None) return self->end_changed(counted, outputs);
  self->open.pop_back();
  if (--self->depth != 0) return self->end_inner(counted, outputs);
  if (std::uncaught_exceptions() > self->exceptions_at_start) {
    self->trouble = Trouble::OperatorThrew;
    bridge::count_exceptions();
  } else if (self->trouble == Trouble::None) {
    self->end(outputs);
  }
}

void Tape::State::remove_callbacks() {
  const at::RecordFunctionCallbacks all = at::get_record_function_tls_().sorted_tls_callbacks_;
  for (const at::RecordFunctionCallbacksEntry& entry : all) {
    if (entry.callback_.start() == on_start) at::removeCallback(entry.handle_);
  }
}

}  // namespace slipstream::record
