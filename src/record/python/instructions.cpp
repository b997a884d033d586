// What each instruction does to a frame.
#include <ranges>

#include "record/python/protocols.h"

namespace slipstream::record {

using cpython::Instruction;
using cpython::Op;

namespace {

constexpr Py_ssize_t kCellContent = offsetof(PyCellObject, ob_ref);

Value* bound_or(Recorder& r, Value* value, PyObject* error) {
  return value != nullptr ? value : r.raise(error);
}

Value* load_global(Recorder& r, Frame& frame, PyObject* name) {
  if (Value* value = r.find(frame.globals, name)) return value;
  Value* builtins = r.field(frame.function, offsetof(PyFunctionObject, func_builtins));
  if (builtins->type != &PyDict_Type) return r.unsupported("as builtins", builtins);
  return bound_or(r, r.find(builtins, name), PyExc_NameError);
}

void copy_free_variables(Recorder& r, Frame& frame, int count) {
  Value* closure = r.field(frame.function, offsetof(PyFunctionObject, func_closure));
  std::ranges::copy(r.items(closure), frame.locals.end() - count);
}

Value* set_function_attribute(Recorder& r, Frame& frame, int offset) {
  Value* function = frame.pop();
  r.set_field(function, offset, frame.pop());
  return function;
}

// The two slots under a call's arguments hold the callable and a null, or a function and `self`.
Coroutine finish_call(Recorder& r, Frame& frame, Args arguments) {
  Value* upper = frame.pop();
  Value* lower = frame.pop();
  if (lower != nullptr && upper != nullptr) arguments = std::move(arguments).after(upper);
  Value* callee = lower != nullptr ? lower : upper;
  r.offer(callee, arguments);
  return call(r, callee, std::move(arguments));
}

Coroutine plain_call(Recorder& r, Frame& frame, int count) {
  Args arguments;
  if (PyObject* names = std::exchange(frame.keyword_names, nullptr)) {
    const int keywords = static_cast<int>(PyTuple_GET_SIZE(names));
    for (Value* value : frame.pop(keywords)) {
      Value* name = r.constant(PyTuple_GET_ITEM(names, arguments.keywords.size()));
      arguments.keywords.push_back({r.name(name), value});
    }
    count -= keywords;
  }
  arguments.positional = frame.pop(count);
  return finish_call(r, frame, std::move(arguments));
}

Coroutine unpacked_call(Recorder& r, Frame& frame, bool has_keywords) {
  Value* keywords = has_keywords ? frame.pop() : nullptr;
  if (keywords == nullptr) keywords = r.make_dict();
  Value* positional = frame.pop();
  if (keywords->type != &PyDict_Type) {
    Value* mapping = std::exchange(keywords, r.make_dict());
    co_await update_dict(r, keywords, mapping);
  }
  if (positional->type != &PyTuple_Type) positional = co_await collect_for_tuple(r, positional);
  Args arguments;
  arguments.positional = r.items(positional);
  for (const Table::Entry& entry : r.entries(keywords)) {
    PyObject* name = r.name(entry.key);
    if (name == nullptr) co_return r.unsupported("naming an argument", entry.key);
    arguments.keywords.push_back({name, entry.value});
  }
  co_return co_await tail(finish_call(r, frame, std::move(arguments)));
}

Coroutine enter_with(Recorder& r, Frame& frame) {
  Value* manager = frame.pop();
  Value* enter = r.lookup(manager->type, SLIPSTREAM_NAME("__enter__"));
  Value* exit = r.lookup(manager->type, SLIPSTREAM_NAME("__exit__"));
  if (enter == nullptr || exit == nullptr) co_return r.raise(PyExc_TypeError);
  enter = co_await bind(r, enter, manager, manager->type);
  exit = co_await bind(r, exit, manager, manager->type);
  frame.push(exit);
  r.offer(enter, {});
  co_return co_await tail(call(r, enter, args()));
}

Coroutine load_special(Recorder& r, Value* object, PyObject* name) {
  Value* found = r.lookup(object->type, name);
  return found != nullptr ? bind(r, found, object, object->type) : r.raise(PyExc_TypeError);
}

Coroutine load_super_attribute(Recorder& r, Frame& frame, PyObject* name) {
  const Values operands = frame.pop(3);
  if (!operands[0]->is(cpython::as_object(&PySuper_Type))) {
    return r.unsupported("replacing super", operands[0]);
  }
  Value* proxy = make_super(r, operands[1], operands[2]);
  return proxy != nullptr ? get_attribute(r, proxy, name) : nullptr;
}

Coroutine build_map(Recorder& r, Values keys, Values items) {
  Value* dict = r.make_dict();
  for (std::size_t i = 0; i < keys.size(); ++i) co_await put_item(r, dict, keys[i], items[i]);
  co_return dict;
}

Coroutine build_map_from_pairs(Recorder& r, const Values& pairs) {
  Values halves[2];
  for (std::size_t i = 0; i < pairs.size(); ++i) halves[i % 2].push_back(pairs[i]);
  return build_map(r, std::move(halves[0]), std::move(halves[1]));
}

Coroutine build_set(Recorder& r, Values members) {
  Value* set = r.make_set();
  for (Value* member : members) co_await put_item(r, set, member, member);
  co_return set;
}

Coroutine build_string(Recorder& r, Values pieces) {
  return call_special(r, r.constant(SLIPSTREAM_NAME("")), SLIPSTREAM_NAME("join"),
                      args(r.make_tuple(std::move(pieces))));
}

Coroutine without_result(Recorder& r, Coroutine task) {
  co_await task;
  co_return r.nothing();
}

Coroutine negated_if(Recorder& r, bool negate, Coroutine task) {
  Value* answer = co_await task;
  co_return r.boolean(answer->is_true() != negate);
}

// `before` targets, and with `after` not negative, a starred one and that many more.
Coroutine unpack(Recorder& r, Frame& frame, int before, int after) {
  Value* iterator = co_await get_iterator(r, frame.pop());
  Values items;
  while (after >= 0 || std::ssize(items) <= before) {
    Value* item = co_await next_item(r, iterator);
    if (item == r.nothing()) break;
    items.push_back(item);
  }
  const bool fits = after < 0 ? std::ssize(items) == before : std::ssize(items) >= before + after;
  if (!fits) co_return r.raise(PyExc_ValueError);
  if (after >= 0) {
    Value* starred = r.make_list(Values(items.begin() + before, items.end() - after));
    items.insert(items.erase(items.begin() + before, items.end() - after), starred);
  }
  for (Value* item : std::views::reverse(items)) frame.push(item);
  frame.top_is_comparable = !items.empty();
  co_return r.nothing();
}

Value* jump_if(Recorder& r, Frame& frame, bool taken) {
  if (!taken) return r.nothing();
  const int target = frame.current->arg;
  if (target < frame.next && (*frame.code)[target].op != Op::Send) r.note_turn(frame, target);
  frame.next = target;
  return r.nothing();
}

Coroutine jump_on_truth(Recorder& r, Frame& frame, Value* value, bool wanted) {
  Value* answer = co_await truth(r, value);
  co_return jump_if(r, frame, answer->is_true() == wanted);
}

Coroutine branch(Recorder& r, Frame& frame, bool wanted) {
  Value* value = frame.pop();
  if (value->type != &PyBool_Type) return jump_on_truth(r, frame, value, wanted);
  return jump_if(r, frame, value->is_true() == wanted);
}

Coroutine for_iter(Recorder& r, Frame& frame) {
  Value* item = co_await next_directly(r, frame.peek(1));
  if (item != r.nothing()) co_return item;
  frame.pop();
  co_return jump_if(r, frame, true);
}

Coroutine send(Recorder& r, Frame& frame) {
  Value* sent = frame.pop();
  Value* delegate = frame.peek(1);
  const bool is_generator = delegate->form == Form::Generator;
  if (!is_generator && !(sent->is_none() && delegate->is_iterator())) {
    co_return r.unsupported("yield from", delegate);
  }
  Coroutine step = is_generator ? resume_generator(r, delegate, sent) : next_item(r, delegate);
  Value* item = co_await step;
  if (item != r.nothing()) co_return item;
  jump_if(r, frame, true);
  co_return is_generator ? delegate->frame->returned : r.none();
}

Coroutine instantiate(Recorder& r, Value* exception) {
  return exception->is_class() ? call(r, exception, args()) : Coroutine(exception);
}

Coroutine raise(Recorder& r, Frame& frame, int operands) {
  if (operands == 0) {
    co_return r.handled != nullptr ? r.raise(r.handled) : r.refuse(Reason::Raised);
  }
  const Values given = frame.pop(operands);
  Value* exception = co_await instantiate(r, given[0]);
  if (operands == 2) co_await instantiate(r, given[1]);
  // Raising gives it a traceback, which a replay would not.
  if (exception->origin != Origin::Made) co_return r.unsupported("raising it again", exception);
  co_return r.raise(exception);
}

Value* matches_exception(Recorder& r, Value* exception, Value* classes) {
  for (Value* type : classes->is_tuple() ? r.items(classes) : values(classes)) {
    if (!type->is_class()) return r.unsupported("catching", type);
    if (r.is_subtype(exception->type, type->as_class())) return r.boolean(true);
  }
  return r.boolean(false);
}

Coroutine with_two_operands(Recorder& r, Frame& frame, const Instruction& instruction) {
  Value* right = frame.pop();
  Value* left = frame.pop();
  const int arg = instruction.arg;
  switch (instruction.op) {
    case Op::Binary: return binary(r, arg, left, right);
    case Op::Compare: return compare(r, arg, left, right);
    case Op::Is: return r.boolean(r.same(left, right) != (arg != 0));
    case Op::Contains: return negated_if(r, arg != 0, contains(r, right, left));
    case Op::LoadItem: return get_item(r, left, right);
    case Op::StoreItem:
      return call_special(r, left, SLIPSTREAM_NAME("__setitem__"), args(right, frame.pop()));
    case Op::DeleteItem: return call_special(r, left, SLIPSTREAM_NAME("__delitem__"), args(right));
    case Op::StoreAttr: return set_attribute(r, right, instruction.object, left);
    case Op::MapAdd: return without_result(r, put_item(r, frame.peek(arg), left, right));
    case Op::ImportName: return import_name(r, frame, instruction.object, left, right);
    case Op::Format: return format(r, left, right);
    default: return r.refuse(Reason::Diverged);
  }
}

Coroutine with_one_operand(Recorder& r, Frame& frame, const Instruction& instruction) {
  Value* top = frame.pop();
  const int arg = instruction.arg;
  switch (instruction.op) {
    case Op::Pop: break;
    case Op::StoreFast: frame.locals[arg] = top; break;
    case Op::StoreCell: r.set_field(frame.locals[arg], kCellContent, top); break;
    case Op::StoreGlobal: r.assign(frame.globals, r.constant(instruction.object), top); break;
    case Op::SetKeywordNames: frame.keyword_names = top->real; break;
    case Op::ListAppend: r.append(frame.peek(arg), top); break;
    case Op::PopHandled: r.handled = top->is_none() ? nullptr : top; break;
    case Op::LoadAttr: return get_attribute(r, top, instruction.object);
    case Op::LoadSpecial: return load_special(r, top, instruction.object);
    case Op::DeleteAttr: return set_attribute(r, top, instruction.object, nullptr);
    case Op::Negative: return call_special(r, top, SLIPSTREAM_NAME("__neg__"), args());
    case Op::Positive: return call_special(r, top, SLIPSTREAM_NAME("__pos__"), args());
    case Op::Invert: return call_special(r, top, SLIPSTREAM_NAME("__invert__"), args());
    case Op::Not: return negated_if(r, true, truth(r, top));
    case Op::ToBool: return truth(r, top);
    case Op::ListExtend: return without_result(r, extend_list(r, frame.peek(arg), top));
    case Op::ListToTuple: return r.make_tuple(r.items(top));
    case Op::SetAdd: return without_result(r, put_item(r, frame.peek(arg), top, top));
    case Op::SetUpdate: return without_result(r, update_set(r, frame.peek(arg), top));
    case Op::DictUpdate: return without_result(r, update_dict(r, frame.peek(arg), top));
    case Op::DictMerge: return without_result(r, update_dict(r, frame.peek(arg), top, true));
    case Op::BuildConstKeyMap: return build_map(r, r.items(top), frame.pop(arg));
    case Op::Convert: return to_text(r, top, arg);
    case Op::Format: return format(r, top, r.constant(SLIPSTREAM_NAME("")));
    case Op::MakeFunction: return make_function(r, top, frame.globals);
    case Op::JumpIfNone: return jump_if(r, frame, top->is_none());
    case Op::JumpIfNotNone: return jump_if(r, frame, !top->is_none());
    case Op::GetIter:
    case Op::GetDelegate: return get_iterator(r, top);
    case Op::Reraise: return r.raise(top);
    case Op::MatchException: return matches_exception(r, frame.peek(1), top);
    case Op::PushHandled:
      frame.push(r.handled != nullptr ? r.handled : r.none());
      return r.handled = top;
    default: return r.refuse(Reason::Diverged);
  }
  return r.nothing();
}

}  // namespace

Coroutine perform(Recorder& r, Frame& frame, const Instruction& instruction) {
  offer_equivalent(r, frame, instruction);
  const int arg = instruction.arg;
  switch (instruction.op) {
    case Op::Nop: break;
    case Op::PushNull: frame.push(nullptr); break;
    case Op::Copy: frame.push(frame.peek(arg)); break;
    case Op::Swap: std::swap(frame.stack.back(), *(frame.stack.end() - arg)); break;
    case Op::TakeFast: frame.push(r.local(frame, arg)); [[fallthrough]];
    case Op::DeleteFast: frame.locals[arg] = nullptr; break;
    case Op::MakeCell: frame.locals[arg] = r.make_cell(r.local(frame, arg)); break;
    case Op::CopyFreeVars: copy_free_variables(r, frame, arg); break;
    case Op::LoadConst: return r.constant(instruction.object);
    case Op::LoadFast: return bound_or(r, r.local(frame, arg), PyExc_UnboundLocalError);
    case Op::LoadCell:
      return bound_or(r, r.field(frame.locals[arg], kCellContent), PyExc_NameError);
    case Op::LoadGlobal: return load_global(r, frame, instruction.object);
    case Op::LoadSuperAttr: return load_super_attribute(r, frame, instruction.object);
    case Op::BuildTuple: return r.make_tuple(frame.pop(arg));
    case Op::BuildList: return r.make_list(frame.pop(arg));
    case Op::BuildSet: return build_set(r, frame.pop(arg));
    case Op::BuildMap: return build_map_from_pairs(r, frame.pop(2 * arg));
    case Op::BuildSlice: return r.make_slice(frame.pop(arg));
    case Op::BuildString: return build_string(r, frame.pop(arg));
    case Op::Unpack: return unpack(r, frame, arg, -1);
    case Op::UnpackStar: return unpack(r, frame, arg & 0xFF, arg >> 8);
    case Op::Call: return plain_call(r, frame, arg);
    case Op::CallUnpacked: return unpacked_call(r, frame, arg != 0);
    case Op::SetFunctionAttribute: return set_function_attribute(r, frame, arg);
    case Op::EnterWith: return enter_with(r, frame);
    case Op::ImportFrom: return import_from(r, frame.peek(1), instruction.object);
    case Op::Jump: return jump_if(r, frame, true);
    case Op::JumpIfTrue: return branch(r, frame, true);
    case Op::JumpIfFalse: return branch(r, frame, false);
    case Op::ForIter: return for_iter(r, frame);
    case Op::Send: return send(r, frame);
    case Op::MatchClass: return match_class(r, frame.pop(3), arg);
    case Op::MatchMapping: return has_pattern_flag(r, frame.peek(1), Py_TPFLAGS_MAPPING);
    case Op::MatchSequence: return has_pattern_flag(r, frame.peek(1), Py_TPFLAGS_SEQUENCE);
    case Op::MatchKeys: return match_keys(r, frame.peek(2), frame.peek(1));
    case Op::GetLength: return length(r, frame.peek(1));
    case Op::Raise: return raise(r, frame, arg);
    case Op::ExitWith:
      return call(r, frame.peek(arg),
                  args(r.constant(frame.peek(1)->type), frame.peek(1), r.make(&PyTraceBack_Type)));
    case Op::Unsupported:
      return r.refuse(Reason::UnsupportedInstruction, cpython::text(instruction.object));
    case Op::Format:
      if (arg == 0) return with_one_operand(r, frame, instruction);
      [[fallthrough]];
    case Op::Binary:
    case Op::Compare:
    case Op::Is:
    case Op::Contains:
    case Op::LoadItem:
    case Op::StoreItem:
    case Op::DeleteItem:
    case Op::StoreAttr:
    case Op::MapAdd:
    case Op::ImportName: return with_two_operands(r, frame, instruction);
    default: return with_one_operand(r, frame, instruction);
  }
  return r.nothing();
}

}  // namespace slipstream::record
