// How a tape listens to the dispatcher, and to its warnings.
#include <exception>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/observer.h"
#include "record/tape/state.h"

namespace slipstream::record {

void Tape::State::process(const c10::Warning& warning) {
  warned = true;
  ++warnings_known;
  outer_handler->process(warning);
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
  if (!self->in_backward() && !cpython::Observer::sees_current_frame()) {
    self->note_unobserved(op, call.inputs());
    return nullptr;
  }
  if (++self->depth == 1) {
    self->outer_handler = c10::WarningUtils::get_warning_handler();
    self->note_binding_warnings();
    c10::WarningUtils::set_warning_handler(self);
  }
  self->trimmer.trim();
  auto counted = std::make_unique<Counted>();
  self->muted = true;
  if (call.inputs().size() != op.schema().arguments().size()) {
    self->give_up();
  } else if (self->depth == 1) {
    self->begin(op, call.inputs());
    self->descended = counted->descends = self->has_parts(op, call.inputs());
  } else {
    ++self->inner_operators;
    self->note_effects(op, call.inputs());
    self->begin_inner(*counted, op, call.inputs());
  }
  self->muted = false;
  self->open.push_back(counted.get());
  return counted;
}

void Tape::State::on_end(const at::RecordFunction& call, at::ObserverContext* counted) {
  State* self = active;
  if (self == nullptr || counted == nullptr) return;
  self->open.pop_back();
  if (--self->depth != 0) return self->end_inner(static_cast<Counted&>(*counted), call.outputs());
  c10::WarningUtils::set_warning_handler(self->outer_handler);
  if (std::uncaught_exceptions() > self->exceptions_at_start) {
    self->trouble = Trouble::OperatorThrew;
    bridge::count_exceptions();
  } else if (self->trouble == Trouble::None) {
    self->end(call.outputs());
  }
}

void Tape::State::remove_callbacks() {
  const at::RecordFunctionCallbacks all = at::get_record_function_tls_().sorted_tls_callbacks_;
  for (const at::RecordFunctionCallbacksEntry& entry : all) {
    if (entry.callback_.start() == on_start) at::removeCallback(entry.handle_);
  }
}

}  // namespace slipstream::record
