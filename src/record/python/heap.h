// The objects of a call in progress. Each first read of outside state emits a guard, and each write
// to it a buffered store; later reads are answered from here.
//
// Unless it says otherwise, a function that meets something it cannot model refuses the recording
// and gives a harmless answer, so its caller need not check.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "record/python/value.h"
#include "record/record.h"
#include "trace/recording.h"

namespace slipstream::record {

// A write to outside state that a replay makes at its next commit.
struct Store {
  trace::Action action = trace::Action::Call;
  Py_ssize_t number = 0;
  Values operands;
  Value* result = nullptr;  // the Made value that it gives, if that matters
  // For an item of a dict under a string, the last three operands are those two and the value.
  enum class Item : std::uint8_t { None, Set, Removed };
  Item item = Item::None;
  Value* replaced = nullptr;    // if the item is known to have been there
  PyObject* setting = nullptr;  // it changes what this function gives
  bool runs_python = false;     // so other threads may run, and it must come after the rest
};

class Heap {
 public:
  // Instructions, loop rounds within builtins, and statements of scripts, together.
  static constexpr std::int64_t kMaxSteps = 2'000'000;
  static constexpr int kMaxNesting = 200;

  Heap(const guards::Call& call, guards::Changes changes);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  // ---- Failing. Each gives null, for the caller to return.

  Value* refuse(Reason reason, std::string culprit = "");
  Value* unsupported(const char* use, const Value* value);
  Value* raise(PyObject* type);
  Value* raise(Value* exception);
  [[nodiscard]] bool refused() const { return refusal_.has_value(); }
  // Whether the failure was the program raising `type`. If so, it is now handled.
  bool caught(PyObject* type);
  Value* take_raised() { return std::exchange(raised_, nullptr); }
  // Counts one step. False once the recording is refused, for this or any other reason.
  bool spend();

  // Counts one level of recursion in the recorder, and refuses if there are too many.
  class Nested {
   public:
    explicit Nested(Heap& heap);
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --heap_.nesting_; }

   private:
    Heap& heap_;
  };

  // ---- Constants, and new objects (heap.cpp).

  Value* constant(PyObject* object);
  Value* constant(PyTypeObject* type) { return constant(cpython::as_object(type)); }
  Value* none() { return constant(Py_None); }
  Value* boolean(bool value) { return constant(value ? Py_True : Py_False); }
  Value* not_implemented() { return constant(Py_NotImplemented); }
  Value* integer(Py_ssize_t number) {
    return adopt(cpython::Ref::steal(PyLong_FromSsize_t(number)));
  }
  // Stands for "no value", as when an iterator is exhausted.
  Value* nothing() { return &nothing_; }

  Value* make(PyTypeObject* type, Form form = Form::Plain, PyObject* maker = nullptr,
              Values parts = {});
  Value* make_sequence(PyTypeObject* type, Values items);
  Value* make_tuple(Values items) { return make_sequence(&PyTuple_Type, std::move(items)); }
  Value* make_list(Values items) { return make_sequence(&PyList_Type, std::move(items)); }
  Value* make_dict() { return make(&PyDict_Type); }
  Value* make_set(PyTypeObject* type = &PySet_Type);
  Value* make_cell(Value* content);
  Value* make_slice(Values parts);
  Value* make_method(Value* function, Value* self);

  // ---- Literals (literals.cpp): immutable values that the recorder may compute with.

  static bool is_literal_type(PyTypeObject* type);
  // Whether the object is guarded by its identity, and held by the trace.
  static bool is_static(PyObject* object);
  bool is_literal(Value* value);
  // A NaN equals nothing but itself, so a container tells it from another with the same bits.
  static bool is_nan(PyObject* object);
  // An outside instance of a subclass of int, float or str, such as a member of an IntEnum.
  static bool is_scalar_subclass(const Value* value);
  // Guards the value of a literal, or the identity of any other outside object, and gives it.
  PyObject* pin(Value* value);
  // A real copy of a literal, or of built-in containers of literals. Null for anything else.
  cpython::Ref concrete(Value* value);
  // The Value for a result that the recorder computed. If that is null, raises the pending error.
  Value* adopt(const cpython::Ref& result);
  // An exact str, interned. Null for anything else.
  PyObject* name(Value* value);
  // An int or a bool that fits.
  std::optional<Py_ssize_t> index(Value* value);

  // ---- Literals that vary between replays (numbers.cpp).

  // Whether it is one, and not yet pinned, or is a tuple or a list that has one.
  bool varies(Value* value);
  // Nothing unless it is a bool, a float, or an int of 64 bits.
  std::optional<Term> term(Value* value);
  // A bool is checked, and becomes a constant.
  Value* number(const Term& term);
  // Nothing if the trace cannot compute it as Python does.
  std::optional<Term> compute(ir::Compute op, const Term& a, const Term& b);
  // For `maker(*parts)`, which in this call is `now`.
  Value* derive(const cpython::Ref& now, PyObject* maker, Values parts);
  Value* make_size(Values sizes);
  // As `concrete`, but what varies is left so. It gives a list as a tuple.
  cpython::Ref present(Value* value);
  // These two leave open the length of a list that keeps growing. The second gives null if it
  // cannot.
  Value* length(Value* container);
  Value* item_from_end(Value* list, Py_ssize_t index);

  // ---- Reading and writing objects (outside.cpp). A null Value is an absent one.

  // Performs the step's read now, and emits it with the test that fits what it found.
  Value* load(guards::Step step);
  // What stands for a slot of the frame that the call goes on in, and its first read.
  Value* unread(guards::Slot slot);
  Value* read(Value* unread);
  // An object that is reached through no other, such as `sys.modules`.
  Value* load_global(PyObject* object);
  guards::Slot slot_of(Value* value);
  // Calls a C function that only reads, now and before each replay.
  Value* query(PyObject* function, const Values& arguments);

  // What such a function gives, if it reads a setting that the call may change.
  Value* setting(PyObject* getter, const Values& arguments = {});
  // It gives `value` from now on. On replay, the operands of `change` see to that.
  void change_setting(PyObject* getter, const Values& arguments, Value* value, Values change);

  Value* lookup(PyTypeObject* type, PyObject* name, PyTypeObject* after = nullptr);
  // `name` must be no special name, which would also change the type's slots.
  void set_class_attribute(PyTypeObject* type, PyObject* name, Value* value);
  void guard_bases(PyTypeObject* type);
  bool is_subtype(PyTypeObject* type, PyTypeObject* base);
  bool same(Value* a, Value* b);

  Value* field(Value* object, Py_ssize_t offset);
  void set_field(Value* object, Py_ssize_t offset, Value* value);
  Value* instance_dict(Value* object);
  Value* own_attribute(Value* object, PyObject* name);
  // In the `__dict__` of a plain tensor. Gives None.
  Value* set_tensor_attribute(Value* tensor, PyObject* name, Value* value);

  // The tensor's entry on the tape. For an outside one, this guards its metadata.
  TensorId tensor_id(Value* tensor);
  Value* tensor_value(TensorId id);
  // From now on that gives an instance of this subclass, which `maker(*parts)` builds.
  Value* make_subclass(PyTypeObject* type, TensorId id, PyObject* maker, Values parts);

  // `tensor.grad`. Null unless the tensor is known to be a leaf and, with `plain`, to have no
  // hooks.
  Value* gradient(Value* tensor, bool plain);
  void set_gradient(Value* tensor, Value* gradient);
  // Whether the program still holds the object, by a way that it has taken from one of these.
  bool is_held_from(Values roots, const Value* object);

  // ---- Lists, tuples, dicts and sets (containers.cpp).

  Py_ssize_t size(Value* container);
  Value* item(Value* sequence, Py_ssize_t index);
  const Values& items(Value* sequence);
  void append(Value* list, Value* item);
  void replace_items(Value* list, Values items);

  Value* find(Value* table, Value* key);
  Value* find(Value* table, PyObject* key) { return find(table, constant(key)); }
  // A null value removes the key.
  void assign(Value* table, Value* key, Value* value);
  // With gaps where keys were removed.
  const std::vector<Table::Entry>& all_entries(Value* table);
  std::vector<Table::Entry> entries(Value* table);
  // Whether the keys of the dict or set that it walks are as they were when it was made.
  bool is_current(Value* iterator);

  // ---- The order of sets (set_order.cpp).

  // In the order of iteration. Nothing if that depends on their addresses.
  std::optional<Values> members(Value* set);
  // `set.update` with a set or a dict.
  void merge(Value* set, Value* source);
  void clear_set(Value* set);
  // What `difference_update` does at its end, for a Made set.
  void compact(Value* set);

  // ---- The mode of a default device (default_device.cpp).

  // Null if there is none, or if the program has popped it.
  [[nodiscard]] Value* device_mode() const { return has_popped_mode_ ? nullptr : device_mode_; }
  [[nodiscard]] bool is_device_mode_on() const { return device_mode() != nullptr; }
  [[nodiscard]] PyCodeObject* device_handler() const { return device_handler_; }
  // `pop` and `push` are PyTorch's functions.
  Value* pop_mode(PyObject* pop);
  Value* push_mode(PyObject* push, Value* mode);

  // ---- What the recording will need.

  void emit(guards::Step step);
  // Keeps the object alive as long as the trace.
  PyObject* keep(PyObject* object);
  std::int32_t hold(Value* value);
  void store(Store store);
  std::vector<Store>& stores() { return stores_; }
  // For a commit, without those that later ones undo.
  std::vector<Store> take_stores();
  // Or has made a real call.
  [[nodiscard]] bool has_stored() const { return has_stored_; }
  Tape& tape() { return tape_; }
  void note_escape(Value* tensor);
  // The call is about to change it.
  void touch(const Value* value) { oldest_touched_ = std::min(oldest_touched_, value->serial); }
  [[nodiscard]] bool began_with_autocast() const { return recording_.epochs.back().state.autocast; }
  [[nodiscard]] std::size_t epochs() const { return recording_.epochs.size(); }

 protected:
  ~Heap() = default;

  // Where the program is, for a refusal.
  virtual Place place() = 0;
  // Of a check or a guard. A pin makes a constant of something that changes.
  enum class Purpose : std::uint8_t { Check, Pin, PinLength };
  virtual ir::SiteId site_for(Purpose purpose) = 0;
  trace::Epoch& epoch() { return recording_.epochs.back(); }
  guards::Slot new_slot(PyObject* object);
  std::int32_t add_held() { return recording_.held++; }

  // Gives the serial of the next value. The other tells whether all before it are as they were
  // then.
  std::size_t begin_attempt() { return oldest_touched_ = values_.size(); }
  [[nodiscard]] bool left_alone(std::size_t serial) const { return oldest_touched_ >= serial; }
  // Takes the refusal back.
  Refusal forgive();

  // ---- Real calls (epochs.cpp).

  // Whether a tensor that a transform has wrapped can be reached from these, or is to be stored.
  bool holds_wrapper(Values roots);
  // A commit cannot keep one for the rest of the trace.
  bool stores_iterator();

  // The objects that other code can change, as far as the program can still reach them.
  Values exposed_from(Values roots);
  // Refuses unless the tape will see the operators as they run in eager.
  void check_thread(bool allows_hooks = false);
  // Once the epoch's first slots are in place.
  void load_device_mode();
  // Refuses if a setting has changed in this epoch, though the call did nothing to change it.
  void check_settings();
  // The tape lets go of each tensor that other code can reach.
  void forget_tensors();
  void begin_epoch(const Values& exposed);
  Value* load_result(PyObject* result, std::int32_t held);
  Value* unread_result(PyObject* result, std::int32_t held);
  // Emits the guard that no store is visible under a name that the recording took for another's.
  void guard_aliases();
  // Notes the older objects that this epoch stores into, with the guards that read from them.
  void list_targets();
  // Emits the guard that this epoch's operators have the kernels that they had.
  void guard_kernels();

  // The present state of all that the guards so far look at. Its addresses may only be compared.
  struct Fingerprint {
    bridge::ThreadState settings;
    std::vector<std::uintptr_t> words;

    bool operator==(const Fingerprint&) const = default;
  };
  Fingerprint fingerprint();

  // Releases every Value, so that the rest of a refused call frees objects when eager would.
  void forget();

  trace::Recording recording_;
  std::optional<Refusal> refusal_;
  // What a refused recording reads afterwards must not narrow where the refusal applies.
  std::optional<std::size_t> steps_at_refusal_;

 private:
  Value* loaded(guards::Step step, PyObject* object);
  void adopt_device_mode(Value* mode);
  // It drops the stores that are undone, so no task may be open.
  Values stored_values();
  // Among the objects that a script would build for these.
  static bool reaches(Values roots, c10::function_ref<bool(const Value&)> is_wanted);
  Value* changing_size(Value* size);
  // A store is about to drop this value, or whatever the step finds. A finaliser would run at the
  // commit, too late for the reads that follow the store.
  void check_droppable(Value* old);
  void check_droppable(guards::Step step);
  void note_slotted(Value* value);
  Value* lookup_in_dicts(PyTypeObject* type, PyObject* name, PyTypeObject* after);
  guards::Slot give_slot(PyObject* object, std::int32_t held, guards::Route route);
  Value* make_variable(const cpython::Ref& now, Form form);
  ir::NumberId add_number_input(Value* value);
  bool is_open_ended(Value* list);
  Sequence& sequence(Value* value);
  Table& table(Value* value);
  void complete(Value* value);
  std::vector<cpython::Ref> real_entries(Value* value);
  bool is_plain_key(Value* key);
  bool has_plain_keys(Value* table);
  cpython::Ref twin_of(Value* set);
  cpython::Ref frozen_source(Value* source);
  void begin_set_write(Value* set);
  void write_to_twin(Value* set, Value* member, bool present);
  cpython::Ref stand_in(Value* key);
  PyObject* identity_marker(Value* value, std::unordered_map<Value*, cpython::Ref>& markers);
  Table::Entry* entry(Table& table, PyObject* stand_in);
  // Whether it added or removed a key.
  bool put(Table& table, Value* key, Value* value);
  bool may_see_store(Value* reader, Value* written);

  const guards::Changes changes_;
  Tape tape_;
  std::deque<Value> values_;
  Value nothing_{.type = &PyBaseObject_Type};
  // Constants and outside objects, which stay alive, and so keep their address, until the end.
  ska::flat_hash_map<PyObject*, Value*> known_;
  std::vector<cpython::Ref> alive_;
  std::vector<PyObject*> slots_;
  guards::Routes routes_;
  std::unordered_set<guards::Slot> unsteady_;  // a real call's result, and what lies in it
  Values slotted_;                             // in this epoch
  Values escaped_;                             // tensors, in this epoch
  std::size_t oldest_touched_ = 0;
  std::size_t first_of_epoch_ = 0;  // the serial of a value
  ska::flat_hash_set<PyObject*> kept_;
  using TypeAttribute = std::tuple<PyTypeObject*, PyObject*, PyTypeObject*>;
  ska::flat_hash_map<TypeAttribute, Value*, c10::hash<TypeAttribute>> type_attributes_;
  std::map<std::pair<Value*, PyObject*>, Value*> tensor_attributes_;
  std::unordered_set<PyObject*> stored_in_classes_;  // names, as are the next
  std::unordered_set<PyObject*> stored_in_tensors_;
  std::unordered_set<PyTypeObject*> guarded_bases_;
  std::map<std::pair<PyObject*, Values>, Value*> queries_;
  struct Setting {
    Value* now = nullptr;
    Value* committed = nullptr;  // if a store is waiting
  };
  std::unordered_map<PyObject*, Setting> settings_;  // by their getters
  std::unordered_map<Value*, cpython::Ref> key_markers_;
  std::unordered_map<Value*, cpython::Ref> id_markers_;
  Value* device_mode_ = nullptr;  // in this epoch
  bool has_popped_mode_ = false;
  PyCodeObject* device_handler_ = nullptr;
  Values tensors_;
  std::vector<Store> stores_;
  bool has_stored_ = false;
  Value* raised_ = nullptr;
  std::int64_t steps_ = 0;
  int nesting_ = 0;
  Purpose purpose_ = Purpose::Check;  // of the tape's next node
};

}  // namespace slipstream::record
