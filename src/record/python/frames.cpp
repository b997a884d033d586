// Python functions and generators: binding arguments, and running frames.
#include <algorithm>

#include "cpython/objects.h"
#include "record/models/models.h"
#include "record/python/protocols.h"

namespace slipstream::record {

using cpython::Instruction;
using cpython::Op;

namespace {

PyObject* local_name(PyCodeObject* code, int index) {
  return PyTuple_GET_ITEM(code->co_localsplusnames, index);
}

bool bind_keywords(Recorder& r, Frame& frame, const Args& arguments, Value* extra) {
  PyCodeObject* code = frame.code->code();
  const int parameters = code->co_argcount + code->co_kwonlyargcount;
  for (const auto& [name, value] : arguments.keywords) {
    int index = code->co_posonlyargcount;
    while (index < parameters && local_name(code, index) != name) ++index;
    if (index < parameters) {
      if (std::exchange(frame.locals[index], value) != nullptr) return false;
    } else if (extra != nullptr) {
      r.assign(extra, r.constant(name), value);
    } else {
      return false;
    }
  }
  return true;
}

Value* default_of(Recorder& r, Frame& frame, int parameter) {
  PyCodeObject* code = frame.code->code();
  if (parameter >= code->co_argcount) {
    Value* defaults = r.field(frame.function, offsetof(PyFunctionObject, func_kwdefaults));
    return defaults != nullptr ? r.find(defaults, local_name(code, parameter)) : nullptr;
  }
  Value* defaults = r.field(frame.function, offsetof(PyFunctionObject, func_defaults));
  if (defaults == nullptr) return nullptr;
  const Py_ssize_t index = parameter - (code->co_argcount - r.size(defaults));
  return index >= 0 ? r.item(defaults, index) : nullptr;
}

bool bind_arguments(Recorder& r, Frame& frame, const Args& arguments) {
  PyCodeObject* code = frame.code->code();
  const int parameters = code->co_argcount + code->co_kwonlyargcount;
  const Values& given = arguments.positional;
  const auto named_end = given.begin() + std::min<Py_ssize_t>(code->co_argcount, std::ssize(given));
  std::copy(given.begin(), named_end, frame.locals.begin());
  int next = parameters;
  if ((code->co_flags & CO_VARARGS) != 0) {
    frame.locals[next++] = r.make_tuple({named_end, given.end()});
  } else if (named_end != given.end()) {
    return false;
  }
  Value* extra = nullptr;
  if ((code->co_flags & CO_VARKEYWORDS) != 0) frame.locals[next] = extra = r.make_dict();
  if (!bind_keywords(r, frame, arguments, extra)) return false;
  for (int parameter = 0; parameter < parameters; ++parameter) {
    Value*& local = frame.locals[parameter];
    if (local == nullptr) local = default_of(r, frame, parameter);
    if (local == nullptr) return false;
  }
  return true;
}

// Goes to the handler for the exception that is being raised, if the frame has one.
bool unwind(Recorder& r, Frame& frame) {
  const std::optional<cpython::Handler> handler = frame.code->handler_at(frame.current->unit);
  if (!handler) return false;
  frame.stack.resize(handler->depth);
  if (handler->pushes_offset) frame.push(r.integer(frame.current->unit));
  frame.push(r.take_raised());
  frame.next = handler->target;
  return true;
}

}  // namespace

Coroutine run_frame(Recorder& r, std::shared_ptr<Frame> shared) {
  Frame& frame = *shared;
  frame.tail = co_await OwnTail{};
  frame.state = Frame::State::Running;
  r.enter(frame);
  Value* result = nullptr;
  while (result == nullptr && r.spend()) {
    const Instruction& instruction = (*frame.code)[frame.next++];
    frame.current = &instruction;
    for (bool arrived = !instruction.announced; !arrived && !r.refused();) {
      co_await r.next_event();
      if (Value* generator = r.closing_generator()) {
        co_await attempt(close_generator(r, generator));
      } else {
        arrived = r.arrive(frame);
      }
    }
    if (instruction.announced && !r.refused() && r.ends_before(frame) && !r.refused())
      co_await r.next_event();  // none comes
    if (r.refused()) break;
    frame.top_is_comparable = false;
    if (instruction.op == Op::Return) {
      result = frame.returned = frame.pop();
    } else if (instruction.op == Op::Yield) {
      result = frame.pop();
      frame.state = Frame::State::Suspended;
    } else if (instruction.op == Op::MakeGenerator) {
      result = r.make(&PyGen_Type, Form::Generator);
      result->frame = shared;
      frame.generator = result;
      frame.state = Frame::State::Suspended;
    } else {
      Coroutine task = perform(r, frame, instruction);
      Coroutine linked = instruction.last ? as_instruction(std::move(task)) : std::move(task);
      Value* value = co_await attempt(std::move(linked));
      if (r.can_call_for_real()) value = co_await attempt(r.call_for_real());
      if (value == nullptr && (r.refused() || !unwind(r, frame))) break;
      if (value == nullptr || value == r.nothing() || frame.is_storing()) continue;
      frame.push(value);
      frame.top_is_comparable = instruction.last;
    }
  }
  if (frame.state == Frame::State::Running) frame.state = Frame::State::Finished;
  r.leave();
  co_return r.refused() ? nullptr : result;
}

Coroutine call_function(Recorder& r, Value* function, Args arguments) {
  if (std::optional<Coroutine> model = python_model(r, function, arguments))
    return *std::move(model);
  Value* code_value = r.field(function, offsetof(PyFunctionObject, func_code));
  auto* code = cpython::as<PyCodeObject>(code_value->real);
  if ((code->co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR | CO_ITERABLE_COROUTINE)) != 0 ||
      (code->co_flags & CO_OPTIMIZED) == 0) {
    return r.refuse(Reason::UnsupportedInstruction, "an async function, or a class body");
  }
  const bool stands_alone = r.can_stand_alone(function, code);
  if (stands_alone && r.sets_apart(code)) return nullptr;
  auto frame = std::make_shared<Frame>();
  frame->stands_alone = stands_alone;
  frame->function = function;
  frame->code = &r.decode(code);
  frame->globals = r.field(function, offsetof(PyFunctionObject, func_globals));
  frame->locals.resize(code->co_nlocalsplus);
  frame->stack.reserve(code->co_stacksize);
  if (frame->globals->type != &PyDict_Type) return r.unsupported("as globals", frame->globals);
  frame->call_site = r.cut_for_call(code);
  if (!bind_arguments(r, *frame, arguments)) return r.raise(PyExc_TypeError);
  return run_frame(r, std::move(frame));
}

Value* make_function(Recorder& r, Value* code, Value* globals) {
  auto* real = cpython::as<PyCodeObject>(code->real);
  Value* function = r.make(&PyFunction_Type, Form::Function);
  const auto builtins = static_cast<Py_ssize_t>(offsetof(PyFunctionObject, func_builtins));
  function->fields = {
      {offsetof(PyFunctionObject, func_code), code},
      {offsetof(PyFunctionObject, func_globals), globals},
      {builtins, r.field(r.frame()->function, builtins)},
      {offsetof(PyFunctionObject, func_name), r.constant(real->co_name)},
      {offsetof(PyFunctionObject, func_qualname), r.constant(real->co_qualname)},
      {offsetof(PyFunctionObject, func_doc), r.constant(cpython::docstring(real))},
      {offsetof(PyFunctionObject, func_module), r.find(globals, SLIPSTREAM_NAME("__name__"))}};
  return function;
}

Coroutine resume_generator(Recorder& r, Value* generator, Value* sent) {
  Frame& frame = *generator->frame;
  if (frame.state == Frame::State::Running) co_return r.raise(PyExc_ValueError);
  if (frame.state == Frame::State::Finished) {
    frame.returned = r.none();
    co_return r.nothing();
  }
  r.suspended.erase(frame.real);
  frame.push(sent);
  Value* const handled = r.handled;
  Value* result = co_await attempt(tail(run_frame(r, generator->frame)));
  if (r.handled != handled) co_return r.unsupported("yielding inside a handler", generator);
  if (result == nullptr) {
    co_return r.caught(PyExc_StopIteration) ? r.raise(PyExc_RuntimeError) : nullptr;
  }
  if (frame.state == Frame::State::Finished) co_return r.nothing();
  r.suspended[frame.real] = generator;
  co_return result;
}

Coroutine close_generator(Recorder& r, Value* generator) {
  Frame& frame = *generator->frame;
  r.suspended.erase(frame.real);
  r.raise(PyExc_GeneratorExit);
  if (!unwind(r, frame)) co_return r.diverged();
  Value* result = co_await attempt(run_frame(r, generator->frame));
  const bool closed =
      result != nullptr ? frame.state == Frame::State::Finished : r.caught(PyExc_GeneratorExit);
  co_return closed ? r.none() : r.unsupported("refusing to close", generator);
}

}  // namespace slipstream::record
