#include "cpython/bytecode.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "cpython/internals.h"
#include "cpython/objects.h"

namespace slipstream::cpython {
namespace {

constexpr int kMinor = PY_MINOR_VERSION;
constexpr bool kAttrCarriesMethodFlag = kMinor >= 12;
constexpr bool kSendPopsDelegate = kMinor < 12;
constexpr int kCompareShift = kMinor >= 13 ? 5 : kMinor == 12 ? 4 : 0;
constexpr int kCompareToBool = kMinor >= 13 ? 16 : 0;
// An exhausted FOR_ITER skips the opcodes at its target that clean up after a generator.
constexpr int kLoopEndUnits = std::min(kMinor - 11, 2);
constexpr bool kUnpackedCallHasKeywordSlot = kMinor >= 14;
constexpr int kExitDepth = kMinor >= 14 ? 5 : 4;
constexpr int kSubscriptOperator = 26;  // from Python 3.14, it follows the arithmetic operators

// How an opcode's argument is read.
// clang-format off
enum class Form : std::uint8_t {
  Plain, Quiet, Const, Name, Forward, Backward, Prefix,
  // Each of these has its own expansion.
  Global, Attr, Method, SuperAttr, Compare, Slice, LocalPair, StoreThenLoad, ReturnConst,
  AssertionError, KeepingJump, Loop, Send, EndSend, KeywordNames, KeywordCall, Function, Intrinsic,
  FormatValue, FormatPlain, FormatSpec, Binary, SmallInt, CommonConstant, Special, UnpackedCall,
  FunctionAttribute, ExitWith,
};
// clang-format on

struct Row {
  std::string_view name;
  Op op = Op::Unsupported;
  Form form = Form::Plain;
};

constexpr Row kRows[] = {
    {"BEFORE_WITH", Op::EnterWith},
    {"BINARY_OP", Op::Binary, Form::Binary},
    {"BINARY_SLICE", Op::LoadItem, Form::Slice},
    {"BINARY_SUBSCR", Op::LoadItem},
    {"BUILD_CONST_KEY_MAP", Op::BuildConstKeyMap},
    {"BUILD_LIST", Op::BuildList},
    {"BUILD_MAP", Op::BuildMap},
    {"BUILD_SET", Op::BuildSet},
    {"BUILD_SLICE", Op::BuildSlice},
    {"BUILD_STRING", Op::BuildString},
    {"BUILD_TUPLE", Op::BuildTuple},
    {"CALL", Op::Call},
    {"CALL_FUNCTION_EX", Op::CallUnpacked, Form::UnpackedCall},
    {"CALL_INTRINSIC_1", Op::Unsupported, Form::Intrinsic},
    {"CALL_KW", Op::Call, Form::KeywordCall},
    {"CHECK_EXC_MATCH", Op::MatchException},
    {"CLEANUP_THROW", Op::Reraise, Form::Quiet},  // only GeneratorExit is ever thrown in
    {"COMPARE_OP", Op::Compare, Form::Compare},
    {"CONTAINS_OP", Op::Contains},
    {"CONVERT_VALUE", Op::Convert},
    {"COPY", Op::Copy},
    {"COPY_FREE_VARS", Op::CopyFreeVars, Form::Quiet},
    {"DELETE_ATTR", Op::DeleteAttr, Form::Name},
    {"DELETE_FAST", Op::DeleteFast},
    {"DELETE_SUBSCR", Op::DeleteItem},
    {"DICT_MERGE", Op::DictMerge},
    {"DICT_UPDATE", Op::DictUpdate},
    {"END_FOR", Op::Nop, Form::Quiet},
    {"END_SEND", Op::Pop, Form::EndSend},
    {"EXTENDED_ARG", Op::Nop, Form::Prefix},
    {"FORMAT_SIMPLE", Op::Format, Form::FormatPlain},
    {"FORMAT_VALUE", Op::Format, Form::FormatValue},
    {"FORMAT_WITH_SPEC", Op::Format, Form::FormatSpec},
    {"FOR_ITER", Op::ForIter, Form::Loop},
    {"GET_ITER", Op::GetIter},
    {"GET_LEN", Op::GetLength},
    {"GET_YIELD_FROM_ITER", Op::GetDelegate},
    {"IMPORT_FROM", Op::ImportFrom, Form::Name},
    {"IMPORT_NAME", Op::ImportName, Form::Name},
    {"IS_OP", Op::Is},
    {"JUMP_BACKWARD", Op::Jump, Form::Backward},
    {"JUMP_BACKWARD_NO_INTERRUPT", Op::Jump, Form::Backward},
    {"JUMP_FORWARD", Op::Jump, Form::Forward},
    {"JUMP_IF_FALSE_OR_POP", Op::JumpIfFalse, Form::KeepingJump},
    {"JUMP_IF_TRUE_OR_POP", Op::JumpIfTrue, Form::KeepingJump},
    {"KW_NAMES", Op::SetKeywordNames, Form::KeywordNames},
    {"LIST_APPEND", Op::ListAppend},
    {"LIST_EXTEND", Op::ListExtend},
    {"LIST_TO_TUPLE", Op::ListToTuple},
    {"LOAD_ASSERTION_ERROR", Op::LoadConst, Form::AssertionError},
    {"LOAD_ATTR", Op::LoadAttr, Form::Attr},
    {"LOAD_CLOSURE", Op::LoadFast},
    {"LOAD_COMMON_CONSTANT", Op::LoadConst, Form::CommonConstant},
    {"LOAD_CONST", Op::LoadConst, Form::Const},
    {"LOAD_DEREF", Op::LoadCell},
    {"LOAD_FAST", Op::LoadFast},
    {"LOAD_FAST_AND_CLEAR", Op::TakeFast},
    {"LOAD_FAST_BORROW", Op::LoadFast},
    {"LOAD_FAST_BORROW_LOAD_FAST_BORROW", Op::LoadFast, Form::LocalPair},
    {"LOAD_FAST_CHECK", Op::LoadFast},
    {"LOAD_FAST_LOAD_FAST", Op::LoadFast, Form::LocalPair},
    {"LOAD_GLOBAL", Op::LoadGlobal, Form::Global},
    {"LOAD_METHOD", Op::LoadAttr, Form::Method},
    {"LOAD_SMALL_INT", Op::LoadConst, Form::SmallInt},
    {"LOAD_SPECIAL", Op::LoadSpecial, Form::Special},
    {"LOAD_SUPER_ATTR", Op::LoadSuperAttr, Form::SuperAttr},
    {"MAKE_CELL", Op::MakeCell, Form::Quiet},
    {"MAKE_FUNCTION", Op::MakeFunction, Form::Function},
    {"MAP_ADD", Op::MapAdd},
    {"MATCH_CLASS", Op::MatchClass},
    {"MATCH_KEYS", Op::MatchKeys},
    {"MATCH_MAPPING", Op::MatchMapping},
    {"MATCH_SEQUENCE", Op::MatchSequence},
    {"NOP", Op::Nop},
    {"NOT_TAKEN", Op::Nop, Form::Quiet},
    {"POP_EXCEPT", Op::PopHandled},
    {"POP_ITER", Op::Pop},
    {"POP_JUMP_BACKWARD_IF_FALSE", Op::JumpIfFalse, Form::Backward},
    {"POP_JUMP_BACKWARD_IF_NONE", Op::JumpIfNone, Form::Backward},
    {"POP_JUMP_BACKWARD_IF_NOT_NONE", Op::JumpIfNotNone, Form::Backward},
    {"POP_JUMP_BACKWARD_IF_TRUE", Op::JumpIfTrue, Form::Backward},
    {"POP_JUMP_FORWARD_IF_FALSE", Op::JumpIfFalse, Form::Forward},
    {"POP_JUMP_FORWARD_IF_NONE", Op::JumpIfNone, Form::Forward},
    {"POP_JUMP_FORWARD_IF_NOT_NONE", Op::JumpIfNotNone, Form::Forward},
    {"POP_JUMP_FORWARD_IF_TRUE", Op::JumpIfTrue, Form::Forward},
    {"POP_JUMP_IF_FALSE", Op::JumpIfFalse, Form::Forward},
    {"POP_JUMP_IF_NONE", Op::JumpIfNone, Form::Forward},
    {"POP_JUMP_IF_NOT_NONE", Op::JumpIfNotNone, Form::Forward},
    {"POP_JUMP_IF_TRUE", Op::JumpIfTrue, Form::Forward},
    {"POP_TOP", Op::Pop},
    {"PRECALL", Op::Nop},
    {"PUSH_EXC_INFO", Op::PushHandled},
    {"PUSH_NULL", Op::PushNull},
    {"RAISE_VARARGS", Op::Raise},
    {"RERAISE", Op::Reraise, Form::Quiet},  // also runs when an unfinished generator is dropped
    {"RESUME", Op::Nop, Form::Quiet},
    {"RETURN_CONST", Op::Return, Form::ReturnConst},
    {"RETURN_GENERATOR", Op::MakeGenerator, Form::Quiet},
    {"RETURN_VALUE", Op::Return},
    {"SEND", Op::Send, Form::Send},
    {"SET_ADD", Op::SetAdd},
    {"SET_FUNCTION_ATTRIBUTE", Op::SetFunctionAttribute, Form::FunctionAttribute},
    {"SET_UPDATE", Op::SetUpdate},
    {"STORE_ATTR", Op::StoreAttr, Form::Name},
    {"STORE_DEREF", Op::StoreCell},
    {"STORE_FAST", Op::StoreFast},
    {"STORE_FAST_LOAD_FAST", Op::StoreFast, Form::StoreThenLoad},
    {"STORE_FAST_STORE_FAST", Op::StoreFast, Form::LocalPair},
    {"STORE_GLOBAL", Op::StoreGlobal, Form::Name},
    {"STORE_SLICE", Op::StoreItem, Form::Slice},
    {"STORE_SUBSCR", Op::StoreItem},
    {"SWAP", Op::Swap},
    {"TO_BOOL", Op::ToBool},
    {"UNARY_INVERT", Op::Invert},
    {"UNARY_NEGATIVE", Op::Negative},
    {"UNARY_NOT", Op::Not},
    {"UNARY_POSITIVE", Op::Positive},
    {"UNPACK_EX", Op::UnpackStar},
    {"UNPACK_SEQUENCE", Op::Unpack},
    {"WITH_EXCEPT_START", Op::ExitWith, Form::ExitWith},
    {"YIELD_VALUE", Op::Yield},
};

struct Opcode {
  Row row;
  PyObject* name = nullptr;
};
std::array<Opcode, 256> opcodes;

bool is_jump(Op op) {
  return (op >= Op::Jump && op <= Op::JumpIfNotNone) || op == Op::ForIter || op == Op::Send;
}

int function_field(int flag) {
  switch (flag) {
    case 1: return offsetof(PyFunctionObject, func_defaults);
    case 2: return offsetof(PyFunctionObject, func_kwdefaults);
    case 4: return offsetof(PyFunctionObject, func_annotations);
    case 8: return offsetof(PyFunctionObject, func_closure);
    default: return kAnnotateOffset;
  }
}

// Appends the instructions of one opcode. Jump targets are still code units.
class Expander {
 public:
  Expander(PyCodeObject* code, const Instruction& place, std::vector<Instruction>& out)
      : code_(code), place_(place), out_(out) {}

  void expand(const Opcode& opcode, int arg) {
    const Op op = opcode.row.op;
    const int after = place_.next_unit;
    switch (opcode.row.form) {
      case Form::Quiet: place_.announced = false; [[fallthrough]];
      case Form::Prefix:
      case Form::Plain: return finish(op, arg, opcode.name);
      case Form::Const: return finish(op, 0, constant(arg));
      case Form::Name: return finish(op, 0, name(arg));
      case Form::Forward: return finish(op, after + arg);
      case Form::Backward: return finish(op, after - arg);
      case Form::Loop: return finish(op, after + arg + kLoopEndUnits);
      case Form::AssertionError: return finish(op, 0, PyExc_AssertionError);
      case Form::FormatPlain: return finish(op, 0);
      case Form::FormatSpec: return finish(op, 1);
      case Form::Global: return global(arg);
      case Form::Method: return attribute(op, arg, true);
      case Form::SuperAttr: return attribute(op, arg >> 2, (arg & 1) != 0);
      case Form::Attr:
        if (!kAttrCarriesMethodFlag) return attribute(op, arg, false);
        return attribute(op, arg >> 1, (arg & 1) != 0);
      case Form::Compare:
        if ((arg & kCompareToBool) == 0) return finish(op, arg >> kCompareShift);
        emit(op, arg >> kCompareShift);
        return finish(Op::ToBool);
      case Form::Slice: emit(Op::BuildSlice, 2); return finish(op);
      case Form::LocalPair: emit(op, arg >> 4); return finish(op, arg & 15);
      case Form::StoreThenLoad: emit(op, arg >> 4); return finish(Op::LoadFast, arg & 15);
      case Form::ReturnConst: emit(Op::LoadConst, 0, constant(arg)); return finish(op);
      case Form::KeywordNames: emit(Op::LoadConst, 0, constant(arg)); return finish(op);
      case Form::KeywordCall: emit(Op::SetKeywordNames); return finish(op, arg);
      case Form::KeepingJump:
        emit(Op::Copy, 1);
        emit(op, after + arg);
        return finish(Op::Pop);
      case Form::Send: return send(after + arg);
      case Form::EndSend:
        place_.announced = false;
        emit(Op::Swap, 2);
        return finish(Op::Pop);
      case Form::Function: return function(arg);
      case Form::Intrinsic: return intrinsic(arg, opcode.name);
      case Form::FormatValue: return format(arg & 3, (arg & 4) != 0);
      case Form::Binary: return finish(arg == kSubscriptOperator ? Op::LoadItem : op, arg);
      // The interpreter keeps the small integers for ever.
      case Form::SmallInt: return finish(op, 0, Ref::steal(PyLong_FromLong(arg)).get());
      case Form::CommonConstant: return finish(op, 0, slipstream_common_constant(arg));
      case Form::Special: return special(arg, opcode.name);
      case Form::UnpackedCall: return finish(op, kUnpackedCallHasKeywordSlot ? 1 : arg & 1);
      case Form::FunctionAttribute: return finish(op, function_field(arg));
      case Form::ExitWith: return finish(op, kExitDepth);
    }
  }

 private:
  [[nodiscard]] PyObject* constant(int index) const {
    return PyTuple_GET_ITEM(code_->co_consts, index);
  }
  [[nodiscard]] PyObject* name(int index) const { return PyTuple_GET_ITEM(code_->co_names, index); }

  void emit(Op op, int arg = 0, PyObject* object = nullptr) {
    Instruction& instruction = out_.emplace_back(place_);
    instruction.op = op;
    instruction.arg = arg;
    instruction.object = object;
    place_.announced = false;
  }

  void finish(Op op, int arg = 0, PyObject* object = nullptr) {
    place_.last = true;
    emit(op, arg, object);
  }

  void global(int arg) {
    const bool with_null = (arg & 1) != 0;
    if (with_null && !kNullAboveCallable) emit(Op::PushNull);
    if (!with_null || !kNullAboveCallable) return finish(Op::LoadGlobal, 0, name(arg >> 1));
    emit(Op::LoadGlobal, 0, name(arg >> 1));
    emit(Op::PushNull);
  }

  // For a method, the interpreter may push the function and its receiver. A null and the bound
  // method mean the same to the call that follows.
  void attribute(Op op, int index, bool for_call) {
    if (!for_call) return finish(op, 0, name(index));
    emit(op, 0, name(index));
    emit(Op::PushNull);
    if (!kNullAboveCallable) emit(Op::Swap, 2);
  }

  void special(int which, PyObject* opcode_name) {
    if (which > 1) return finish(Op::Unsupported, 0, opcode_name);  // those of `async with`
    emit(Op::LoadSpecial, 0,
         which == 0 ? SLIPSTREAM_NAME("__enter__") : SLIPSTREAM_NAME("__exit__"));
    emit(Op::PushNull);
  }

  void send(int target) {
    if (!kSendPopsDelegate) return finish(Op::Send, target);
    emit(Op::Send, kToNextButOne);
    emit(Op::Jump, place_.next_unit);
    emit(Op::Swap, 2);
    emit(Op::Pop);
    emit(Op::Jump, target);
  }

  void function(int attributes) {
    emit(Op::MakeFunction);
    if (kMinor >= 13) return;
    for (int flag = 8; flag != 0; flag >>= 1) {
      if ((attributes & flag) != 0) emit(Op::SetFunctionAttribute, function_field(flag));
    }
  }

  void intrinsic(int which, PyObject* opcode_name) {
    constexpr int kStopIterationError = 3;
    constexpr int kUnaryPositive = 5;
    constexpr int kListToTuple = 6;
    if (which == kUnaryPositive) return finish(Op::Positive);
    if (which == kListToTuple) return finish(Op::ListToTuple);
    if (which != kStopIterationError) return finish(Op::Unsupported, 0, opcode_name);
    place_.announced = false;
    finish(Op::Nop);
  }

  void format(int conversion, bool has_spec) {
    if (conversion != 0) {
      if (has_spec) emit(Op::Swap, 2);
      emit(Op::Convert, conversion);
      if (has_spec) emit(Op::Swap, 2);
    }
    finish(Op::Format, has_spec ? 1 : 0);
  }

 public:
  static constexpr int kToNextButOne = -1;  // a jump target within one opcode's expansion

 private:
  PyCodeObject* code_;
  Instruction place_;
  std::vector<Instruction>& out_;
};

std::span<const unsigned char> bytes_of(PyObject* bytes) {
  return {reinterpret_cast<const unsigned char*>(PyBytes_AS_STRING(bytes)),
          static_cast<std::size_t>(PyBytes_GET_SIZE(bytes))};
}

}  // namespace

Bytecode::Bytecode(PyCodeObject* code) : code_(Ref::borrow(as_object(code))) {
  const Ref plain = Ref::steal(PyCode_GetCode(code));  // unspecialised, with its caches zeroed
  if (!plain) {
    PyErr_Clear();
    instructions_.push_back({.op = Op::Unsupported});
    announced_.assign(Py_SIZE(code), true);
    return;
  }
  const std::span<const unsigned char> bytes = bytes_of(plain.get());
  const int units = static_cast<int>(bytes.size() / 2);
  const auto opcode_at = [&](int unit) { return bytes[2 * static_cast<std::size_t>(unit)]; };
  const auto arg_at = [&](int unit) { return bytes[(2 * static_cast<std::size_t>(unit)) + 1]; };
  index_of_unit_.resize(units + 1);
  announced_.resize(units);
  for (int first = 0; first < units;) {
    int unit = first;
    int arg = arg_at(unit);
    while (opcodes[opcode_at(unit)].row.form == Form::Prefix) arg = (arg << 8) | arg_at(++unit);
    int next = unit + 1;
    while (next < units && opcode_at(next) == 0) ++next;
    const auto index = static_cast<int>(instructions_.size());
    index_of_unit_[first] = index_of_unit_[unit] = index;
    const Instruction place{.announced = first > code->_co_firsttraceable,
                            .first_unit = first,
                            .unit = unit,
                            .next_unit = next};
    Expander(code, place, instructions_).expand(opcodes[opcode_at(unit)], arg);
    announced_[first] = instructions_[index].announced;
    first = next;
  }
  resolve_jumps();
}

void Bytecode::resolve_jumps() {
  for (std::size_t index = 0; index < instructions_.size(); ++index) {
    Instruction& jump = instructions_[index];
    if (!is_jump(jump.op)) continue;
    if (jump.op == Op::ForIter) {
      for (int skipped = 1; skipped <= kLoopEndUnits; ++skipped) {
        announced_[jump.arg - skipped] = false;
      }
    }
    const bool local = jump.arg == Expander::kToNextButOne;
    jump.arg = local ? static_cast<int>(index) + 2 : index_of_unit_[jump.arg];
    for (std::size_t inner = jump.arg; inner <= index; ++inner) instructions_[inner].in_loop = true;
  }
}

const Instruction& Bytecode::announced_from(int index) const {
  return *std::find_if(instructions_.begin() + index, instructions_.end() - 1,
                       [](const Instruction& each) { return each.announced; });
}

std::optional<Handler> Bytecode::handler_at(int unit) const {
  const std::span<const unsigned char> table = bytes_of(code()->co_exceptiontable);
  std::size_t position = 0;
  const auto read = [&] {  // six bits a byte, most significant first; bit 6 says that more follow
    int number = 0;
    for (bool more = true; more; ++position) {
      number = (number << 6) | (table[position] & 63);
      more = (table[position] & 64) != 0;
    }
    return number;
  };
  while (position < table.size()) {
    const int start = read();
    const int length = read();
    const int target = read();
    const int depth = read();
    if (start <= unit && unit < start + length) {
      return Handler{index_of_unit_[target], depth >> 1, (depth & 1) != 0};
    }
  }
  return std::nullopt;
}

bool load_opcode_names() {
  const Ref module = Ref::steal(PyImport_ImportModule("opcode"));
  const Ref names = Ref::steal(module ? PyObject_GetAttrString(module.get(), "opname") : nullptr);
  if (!names) return false;
  for (std::size_t number = 0; number < opcodes.size(); ++number) {
    Opcode& opcode = opcodes[number];
    opcode.name = PySequence_GetItem(names.get(), static_cast<Py_ssize_t>(number));
    if (opcode.name == nullptr) return false;
    const std::string name = text(opcode.name);
    for (const Row& row : kRows) {
      if (row.name == name) opcode.row = row;
    }
  }
  return true;
}

}  // namespace slipstream::cpython
