// The recorder's picture of one interpreter frame.
#pragma once

#include <map>

#include "cpython/bytecode.h"
#include "cpython/observer.h"
#include "record/python/coroutine.h"
#include "record/python/value.h"
#include "trace/cuts.h"

namespace slipstream::record {

// The call that would do the work of an instruction, should its model give up.
struct Offer {
  const cpython::Instruction* instruction = nullptr;
  Value* callee = nullptr;
  Args arguments;
  std::int64_t events = 0;
  std::size_t first_new_value = 0;
};

struct Frame {
  enum class State : std::uint8_t { Suspended, Running, Finished };

  Value* function = nullptr;
  const cpython::Bytecode* code = nullptr;
  Value* globals = nullptr;
  Values locals;  // null where unbound
  Values stack;   // null where the interpreter has one
  int next = 0;   // an instruction index
  const cpython::Instruction* current = nullptr;
  PyObject* keyword_names = nullptr;  // for the next call
  State state = State::Suspended;
  Value* returned = nullptr;
  Value* generator = nullptr;  // whose frame it is

  Tail tail;                        // how its result reaches the instruction that called it
  bool top_is_comparable = false;   // the real stack's top should be the same object as ours
  cpython::FrameId real = nullptr;  // tells the real frame from others that run this code

  Offer offer;
  std::size_t serial = 0;  // frames are numbered as they first run, from one

  bool stands_alone = false;  // it could have traces of its own, or is the outermost of this one
  bool has_cuts = false;
  trace::Cut call_site;  // what would make a real call of it
  std::size_t operators_at_entry = 0;
  std::size_t epochs_at_entry = 0;
  // The unit at which it last went on after tensor work, a real call or a turn of a loop. Eager may
  // switch threads there, so a trace may end there too.
  int pause = 0;
  std::size_t work_at_pause = 0;
  int pause_at_read = 0;  // as it was when the frame itself last read a number out of a tensor

  struct Loop {
    std::int64_t turns = 0;
    // As they were when it last went round.
    std::size_t operators = 0;
    std::size_t data_reads = 0;
  };
  std::map<int, Loop> loops;  // by the instruction that each goes back to
  bool has_looped = false;    // one has gone round twice

  void add_values(Values& values) const {
    values.insert(values.end(), {function, globals, returned, tail.substitute});
    values.insert(values.end(), locals.begin(), locals.end());
    values.insert(values.end(), stack.begin(), stack.end());
  }

  void push(Value* value) { stack.push_back(value); }
  [[nodiscard]] Value* peek(int depth) const { return stack[stack.size() - depth]; }
  Value* pop() {
    Value* top = stack.back();
    stack.pop_back();
    return top;
  }
  Values pop(int count) {
    Values top(stack.end() - count, stack.end());
    stack.resize(stack.size() - count);
    return top;
  }

  // As a real call, it gives a tuple, which is still to be unpacked.
  [[nodiscard]] bool is_unpacking() const { return current->op == cpython::Op::Unpack; }

  // Whether the current instruction is a store, which pushes nothing.
  [[nodiscard]] bool is_storing() const {
    using cpython::Op;
    const Op op = current->op;
    return op == Op::StoreAttr || op == Op::DeleteAttr || op == Op::StoreItem ||
           op == Op::DeleteItem;
  }
};

}  // namespace slipstream::record
