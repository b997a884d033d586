// The recorder's picture of one Python object.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cpython/ref.h"
#include "guards/changes.h"
#include "guards/step.h"
#include "record/tape/tape.h"

namespace slipstream::record {

struct Frame;
struct Value;
using Values = std::vector<Value*>;

enum class Origin : std::uint8_t {
  Constant,  // the same on every replay: a literal, or an object that is guarded by identity
  Outside,   // older than the call. A guard finds it, and has checked its type
  Made,      // made by the call. It exists on replay only if it escapes
};

// What a Made value is, where its type does not say enough.
enum class Form : std::uint8_t {
  Plain,    // an instance, a container or a cell
  Tensor,   // an operator's result
  Number,   // an int or a float in a register
  Derived,  // a str, a range or a torch.Size, made of literals that vary
  Function,
  Fixed,     // wholly given by its parts, as a slice or a bound method is
  Bound,     // a C method: parts are the descriptor and the receiver
  Identity,  // id(parts[0])
  Keys,
  Items,
  ValuesView,  // of the dict parts[0]
  Token,       // from parts[0].set(...)
  Future,      // TorchScript's: parts[1] is its value
  Unread,      // Outside: a variable of a resumed frame, maybe unbound, that no guard has looked at
  // Iterators, from here on.
  Forward,
  Backward,
  Entries,  // of a view or a set
  ReversedEntries,
  Enumerate,
  Zip,
  ZipLongest,
  Map,
  Filter,
  Chain,
  Accumulate,
  Slice,
  Generator,
};

// The items of a list or a tuple. Those of an outside one are loaded one at a time.
struct Sequence {
  Values items;             // null where not yet loaded
  Py_ssize_t original = 0;  // how many there were before the call
  bool measured = true;     // whether that number is guarded
};

// The entries of a dict or a set. An outside one starts empty and incomplete.
struct Table {
  struct Entry {
    Value* key;
    Value* value;  // null if the key is absent; a set's member is its own value
  };

  std::vector<Entry> entries;
  cpython::Ref positions;  // a dict from each key's stand-in to its entry
  Py_ssize_t size = 0;     // once complete
  bool complete = true;    // it has every key, in order
  bool measured = true;
  // While it is incomplete: the call's writes, and the keys and values from before the first.
  std::vector<Entry> writes;
  std::vector<cpython::Ref> original;

  // Of a Made set: a real one with the same history. Null once a member's address has had a part
  // in its order.
  cpython::Ref twin;
  cpython::Ref layout;  // of an Outside set, from before the first write
  bool layout_is_guarded = false;
};

inline constexpr Py_ssize_t kSliceFields[] = {
    offsetof(PySliceObject, start), offsetof(PySliceObject, stop), offsetof(PySliceObject, step)};

struct Field {
  Py_ssize_t offset;
  Value* value;  // null if the pointer is
};

struct Value {
  PyTypeObject* type = nullptr;
  Origin origin = Origin::Made;
  Form form = Form::Plain;
  bool pinned = false;         // its value is guarded or checked too
  bool distinct = false;       // Outside: it must be none of the other objects that have this mark
  bool written = false;        // Outside: the call stores into it
  bool variable = false;       // it is a literal, or a list's length, that may differ on replay
  bool escaped = false;        // Tensor: other code can reach it
  bool is_plain_leaf = false;  // Outside: a guard says that it is a tensor without hooks or history
  PyObject* real = nullptr;    // Constant and Outside; for a variable, what it is in this call
  PyObject* seen = nullptr;    // Made: the real object, while the program can reach it
  std::size_t serial = 0;      // values are numbered as they are made
  std::size_t epoch = 0;       // to which its slot belongs, or an iterator's cursor
  guards::Route route = 0;
  ir::NumberId number = ir::kNoNumber;
  guards::Slot slot = guards::kNoSlot;
  std::int32_t held = -1;  // where a replay keeps it. A Made value that has this has escaped
  TensorId tensor = kNoTensor;

  Value* dict = nullptr;   // its __dict__
  Value* owner = nullptr;  // of a Made __dict__
  std::vector<Field> fields;
  std::unique_ptr<Sequence> sequence;
  std::unique_ptr<Table> table;

  // Made: `maker(*parts)` gives such an object. With no maker, only the exact built-in containers
  // and functions can be rebuilt.
  PyObject* maker = nullptr;
  Values parts;
  Py_ssize_t position = 0;       // how many items an iterator has given
  Py_ssize_t cursor = 0;         // the next item or entry to look at; negative once there is none
  Py_ssize_t key_changes = 0;    // of a dict or a set, so far; of its iterator, when that was made
  std::shared_ptr<Frame> frame;  // Generator

  [[nodiscard]] bool is(PyObject* constant) const { return real == constant; }
  [[nodiscard]] bool is_true() const { return is(Py_True); }
  [[nodiscard]] bool is_none() const { return is(Py_None); }
  [[nodiscard]] bool has_flag(unsigned long flag) const { return PyType_HasFeature(type, flag); }
  [[nodiscard]] bool is_tuple() const { return has_flag(Py_TPFLAGS_TUPLE_SUBCLASS); }
  [[nodiscard]] bool is_list() const { return has_flag(Py_TPFLAGS_LIST_SUBCLASS); }
  [[nodiscard]] bool is_dict() const { return has_flag(Py_TPFLAGS_DICT_SUBCLASS); }
  [[nodiscard]] bool is_class() const { return has_flag(Py_TPFLAGS_TYPE_SUBCLASS); }
  [[nodiscard]] bool is_exception() const { return has_flag(Py_TPFLAGS_BASE_EXC_SUBCLASS); }
  [[nodiscard]] bool is_set() const {
    return PyType_IsSubtype(type, &PySet_Type) || PyType_IsSubtype(type, &PyFrozenSet_Type);
  }
  [[nodiscard]] bool is_ordered_dict() const { return PyType_IsSubtype(type, &PyODict_Type); }
  [[nodiscard]] bool is_tensor() const { return bridge::is_plain_tensor(type); }
  // Of a subclass too. One that the call makes is an ordinary instance, which also has a `tensor`.
  [[nodiscard]] bool is_any_tensor() const {
    return PyType_IsSubtype(type, bridge::torch_types().tensor_base) != 0;
  }
  [[nodiscard]] bool is_view() const { return form >= Form::Keys && form <= Form::ValuesView; }
  [[nodiscard]] bool is_iterator() const { return form >= Form::Forward; }
  [[nodiscard]] bool walks_table() const {
    return form == Form::Entries || form == Form::ReversedEntries;
  }
  // The dict of a view. Anything else is itself.
  [[nodiscard]] Value* viewed() { return is_view() ? parts[0] : this; }
  // Whether a store into it must happen on replay.
  [[nodiscard]] bool is_shared() const { return origin == Origin::Outside || held >= 0; }
  [[nodiscard]] PyTypeObject* as_class() const { return cpython::as<PyTypeObject>(real); }
};

// The arguments of one call.
struct Args {
  struct Keyword {
    PyObject* name;  // interned
    Value* value;
  };

  Values positional;
  std::vector<Keyword> keywords;
  PyObject* callee = nullptr;  // for a model, the C callable that it stands for

  Value* operator[](std::size_t index) const { return positional[index]; }
  [[nodiscard]] std::size_t size() const { return positional.size(); }
  // The argument at that position or with that name, or null.
  [[nodiscard]] Value* find(std::size_t index, PyObject* name = nullptr) const {
    if (index < size()) return positional[index];
    for (const Keyword& keyword : keywords) {
      if (keyword.name == name) return keyword.value;
    }
    return nullptr;
  }
  [[nodiscard]] Args after(Value* first) && {
    positional.insert(positional.begin(), first);
    return std::move(*this);
  }
  [[nodiscard]] Args rest() && {
    positional.erase(positional.begin());
    return std::move(*this);
  }
};

// GCC 12 cannot compile a braced list inside a co_await expression, hence these two.
template <class... Each>
Values values(Each*... each) {
  return {each...};
}

template <class... Each>
Args args(Each*... each) {
  return {.positional = {each...}};
}

}  // namespace slipstream::record
