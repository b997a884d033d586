// A guard program: steps that walk from a call's arguments to everything the recording read, and
// check what they find. Slots hold borrowed references, which stay valid because no step runs
// Python code, and each follows a pointer only from an object whose type was just checked.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bridge/thread_state.h"
#include "bridge/torch_objects.h"
#include "cpython/paused_frame.h"
#include "runtime/registrations.h"

namespace slipstream::guards {

using Slot = std::int32_t;
inline constexpr Slot kNoSlot = -1;

// One call of a compiled callable, in vectorcall form, or the rest of one.
struct Call {
  PyObject* target = nullptr;
  PyObject* const* args = nullptr;
  Py_ssize_t positional = 0;
  PyObject* keyword_names = nullptr;
  bridge::ThreadState state;
  // For the rest of a call. The target is then its function, and the arguments are its slots.
  cpython::PausedFrame* frame = nullptr;

  [[nodiscard]] Py_ssize_t size() const {
    return positional + (keyword_names != nullptr ? PyTuple_GET_SIZE(keyword_names) : 0);
  }
  [[nodiscard]] PyObject* run() const {
    return frame != nullptr ? frame->finish()
                            : PyObject_Vectorcall(target, args, positional, keyword_names);
  }
};

// Where a step finds its object.
enum class Source : std::uint8_t {
  Slot,           // `from` itself
  Constant,       // `key`
  Field,          // the pointer `number` bytes into `from`
  Item,           // item `number` of the list or tuple `from`; if negative, of a list of any length
  DictItem,       // from[key]
  InstanceDict,   // from.__dict__
  OwnAttribute,   // from.__dict__[key], without making the dict
  TypeAttribute,  // `key` along the MRO of `type`, past `after`
  ContextValue,   // the value of the ContextVar `from`; with `number`, its default counts too
  FunctionMode,   // the thread's one `__torch_function__` mode
  Gradient,       // `from.grad`, if `from` is a leaf
  PlainLeaf,      // None, if the tensor `from` is a leaf without hooks
  History,        // None, if the tensor `from` has a `grad_fn`
};

// What must hold of it. Unless it says otherwise, there must be such an object.
enum class Test : std::uint8_t {
  Absent,
  Inert,      // it has no finaliser, or there is no such object
  HasType,    // its type is `expected`
  Is,         // it is `expected`
  Equals,     // it is the same literal as `expected`
  SameAs,     // it is the object in slot `count`
  NotSameAs,  // it is not
  Tensor,     // it has the type in `detail`
  Length,     // this list, tuple, dict or set has `count` items
  Entries,    // the same, and the slots from `into` on take its keys and values
  Layout,     // the table of this set has the layout `expected`, which decides its copies' order
  Contains,   // this set contains `key` if `count` is 1, and does not if it is 0
  Returns,    // this C function, given the tuple `key`, returns the same literal as `expected`
  // These three have no object.
  Signature,  // `count` positional arguments, the keywords `key`, and the state in `detail`.
              // Slot 0 takes the target, and the next ones the arguments. `number` is 1 for a frame
  Distinct,   // no two of the slots in `detail` hold one object
  Registered,  // the dispatcher still has the operators and kernels in `detail`
};

struct Detail {
  std::shared_ptr<const ir::TensorType> tensor;
  bridge::ThreadState state;
  std::vector<Slot> slots;
  runtime::Registrations registrations;
};

// Its Python objects are borrowed from the recording's list of constants.
struct Step {
  Source source = Source::Slot;
  Test test = Test::Absent;
  Slot from = kNoSlot;
  Slot into = kNoSlot;  // where the object is kept for later steps, if they need it
  std::int32_t number = 0;
  std::int32_t count = 0;
  std::int32_t site = 0;  // how many the recording had by then
  bool pins = false;      // it fixes what is known to change, at the last of those sites
  // TypeAttribute: `found` is still the answer while the type has this version.
  mutable unsigned version = 0;
  mutable PyObject* found = nullptr;
  PyObject* key = nullptr;
  PyObject* expected = nullptr;
  PyTypeObject* type = nullptr;
  PyTypeObject* after = nullptr;
  std::shared_ptr<const Detail> detail;

  bool operator==(const Step& other) const;
};

template <class Visit>
void for_each_read(const Step& step, Visit visit) {
  if (step.from != kNoSlot) visit(step.from);
  if (step.test == Test::SameAs || step.test == Test::NotSameAs) visit(step.count);
  if (step.test != Test::Distinct) return;
  for (const Slot slot : step.detail->slots) visit(slot);
}

struct Program {
  std::vector<Step> steps;
  Slot slots = 0;
  std::vector<std::string> names;  // of the target and the arguments; empty where unknown

  [[nodiscard]] bool passes(const Call& call) const;
  // Whether an operator that it speaks of may have been deregistered.
  [[nodiscard]] bool lost_an_operator() const;
};

// The object that a step looks at, or null.
PyObject* fetch(const Step& step, PyObject* const* slots);

// Of a list, a tuple, a dict or a set.
Py_ssize_t length(PyObject* container);

bool run(std::span<const Step> steps, const Call& call, PyObject** slots);

}  // namespace slipstream::guards
