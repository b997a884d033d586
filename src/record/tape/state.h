// The inside of a tape: its state, and the functions of each of its files. Only
// the tape's own files include this.
#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/typing.h"
#include "record/tape/identities.h"

namespace slipstream::record {

using ops::Arguments;

// The RecordFunction callbacks run without the GIL, so nothing that they reach runs Python code.
struct Tape::State final : Identities, c10::WarningHandler {
  ir::Node running;  // the outermost operator in progress
  int exceptions_at_start = 0;
  bool unseen = false;  // it is one that the recorder declared
  bool muted = false;
  bool suspended = false;
  bool ran_while_suspended = false;

  // Where each operator's nodes end: it may have none, or checks after its call.
  std::vector<std::size_t> ends;
  std::vector<std::vector<ValueId>> results;
  std::size_t taken = 0;
  std::size_t taken_end = 0;  // a node
  std::size_t barrier_end = 0;
  // Whether an operator that is not yet taken has one result, of this kind.
  [[nodiscard]] bool gives(ValueKind kind) const;

  bool notes_unobserved_writes = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> unobserved_writes;

  bool has_checks = false;
  std::size_t operators = 0;
  std::int64_t inner_operators = 0;
  std::int64_t elements = 0;
  std::function<ir::SiteId()> current_site;
  std::vector<ValueId> value_of_number;
  std::map<std::tuple<ir::Compute, ValueId, std::int64_t>, ir::NumberId> measures;
  std::unordered_set<ir::NumberId> checked;

  // These are in numbers.cpp. Each puts its nodes at `at`, which no taken node may follow, and
  // moves `at` past them.
  void insert(ir::Node node, std::size_t& at);
  ValueId compute(ir::Compute op, ValueId a, ValueId b, std::size_t& at);
  void check(ValueId number, ir::Number expected, std::size_t& at);
  ValueId size_of(ValueId tensor, std::int64_t dim, std::size_t& at);
  void pin_layout(ValueId tensor, std::size_t& at);
  ValueId add_number();
  // Gives a register to the number that the check at this node looks at, and removes the check.
  ir::NumberId free_number(std::size_t check);
  ValueId value_of(const Term& term);
  ValueId list_of(c10::TypePtr type, std::vector<ValueId> items);
  // The tensor's value before the operators that are not yet taken.
  [[nodiscard]] ValueId as_taken(TensorId tensor) const;

  c10::WarningHandler* outer_handler = nullptr;
  bool warned = false;

  std::size_t warnings_known = 0;  // of those that the binding is yet to give
  std::vector<c10::Warning> binding_warnings;

  // These are in kernels.cpp.
  // False unless the call runs only PyTorch's own kernels.
  bool note_kernels(const ops::Operator& op, Arguments arguments);
  bool note_kernels(const ops::Operator& op, c10::DispatchKeySet keys);
  // Whether it is a custom operator that is defined by Python code, and is to be seen through.
  bool opens_composite(const ops::Operator& op, Arguments arguments);

  bool follows_backward = false;
  [[nodiscard]] bool has_sizes_of_a_weight(ValueId id) const;

  runtime::Registrations registrations;  // of the present epoch, as are the next two
  // For each operator, the dispatch keys that it ran with, and whether the kernels were its own.
  std::unordered_map<c10::OperatorHandle, std::vector<std::pair<c10::DispatchKeySet, bool>>>
      kernels;
  std::size_t kernels_start = 0;  // a node
  bool uses_current_device = false;

  // A call that is in progress.
  struct Counted : at::ObserverContext {
    // What turns it into other operators, if it is not inside a node. `depth` then leaves it out.
    enum class Changer : std::uint8_t { None, Transform, Autocast, Subclass, Composite };

    // Whether Python code does that, which the recorder follows.
    [[nodiscard]] bool is_followed() const { return changer >= Changer::Subclass; }

    Changer changer = Changer::None;
    std::size_t returns = 0;
    bool descends = false;         // the operators just inside it are parts
    std::optional<ir::Node> part;  // if it is one itself
    // If it has put the tape in place of a warning handler, what `outer_handler` was before.
    std::optional<c10::WarningHandler*> earlier_handler;
    // If autocast or a transform has a kernel for it.
    std::optional<ops::Operator> op;
    std::vector<c10::IValue> arguments;
    std::size_t first_operator = 0;
    std::size_t first_node = 0;
    TensorId first_tensor = 0;
    int exceptions = 0;
  };
  std::vector<Counted*> open;  // those that `depth` includes, outermost first

  // These are in beneath.cpp.
  [[nodiscard]] Counted::Changer changer_of(const ops::Operator& op, Arguments arguments) const;
  void begin_changed(Counted& call, const ops::Operator& op, Arguments arguments);
  void end_changed(Counted& call, c10::ArrayRef<c10::IValue> outputs);
  // Before an operator that a changed one has called.
  void declare_operands(const ops::Operator& op, Arguments arguments);
  // For the node that has just begun.
  void reshape_as_view(Arguments arguments);
  [[nodiscard]] bool reads_integers_above(const Counted& call) const;
  TensorId claim(const at::Tensor& tensor);
  TensorId add_wrapper(const at::Tensor& tensor);
  [[nodiscard]] bool is_changed_by(Counted::Changer changer) const {
    return !changed.empty() && changed.back()->changer == changer;
  }
  [[nodiscard]] bool in_transformed_operator() const {
    return is_changed_by(Counted::Changer::Transform);
  }
  // Whether the recorder is next to learn of an operator that begins now.
  [[nodiscard]] bool is_outermost() const {
    return changed.empty() || changed.back()->is_followed();
  }
  // Whether autograd would have had a part in an operator that a `__torch_dispatch__` calls.
  [[nodiscard]] bool is_beneath_subclass(Arguments arguments) const;

  std::vector<Counted*> changed;                              // outermost first
  std::size_t changed_end = 0;                                // an operator
  std::unordered_map<std::size_t, TensorId> wrapper_results;  // of operators that give just one
  mutable std::vector<TensorId> wrappers;                     // those that may be alive
  std::unordered_set<std::int32_t> unfilled;  // storages that the outermost has made, and left so
  bool has_wrappers = false;                  // or has had, as with the next
  bool has_shells = false;
  bool listens_to_all = false;
  bool may_open_composite = false;
  std::size_t opened_composites = 0;

  // These are in autocast.cpp.
  static bool is_autocast(const ops::Operator& op, Arguments arguments);
  void declare_cached_casts(const Counted& caller, Arguments arguments);
  [[nodiscard]] bool shares_cast_of(const at::Tensor& weight) const;
  // For the node that has just begun.
  void route_through_cache(Arguments arguments);
  void note_inner_autocast(Counted& call, const ops::Operator& op, Arguments arguments);
  // Once the node has run.
  void keep_autocast();

  bool owns_casts = false;
  bool casts_within = false;  // the outermost operator

  // These are in autograd.cpp.
  [[nodiscard]] bool has_parts(const ops::Operator& op, Arguments arguments) const;
  void begin_inner(Counted& call, const ops::Operator& op, Arguments arguments);
  void end_inner(Counted& call, c10::ArrayRef<c10::IValue> outputs);
  ValueId part_argument(const c10::IValue& value);
  // ATen makes a tensor of a number without the dispatcher.
  [[nodiscard]] bool is_unseen_number(const at::Tensor& tensor) const;
  [[nodiscard]] TensorId saved_from(const at::Tensor& tensor) const;
  // Once the results of the outermost operator are defined.
  void close_parts();
  void note_history(c10::ArrayRef<c10::IValue> outputs);
  // The value for a result of the outermost operator, which its parts must give too.
  ValueId outer_result(const at::Tensor& tensor);
  [[nodiscard]] bool in_backward() const {
    return unseen && running.effect == ir::Effect::Backward;
  }

  TensorId first_new_tensor = 0;  // of the outermost operator, as is the next
  ValueId first_new_value = 0;
  std::size_t epoch_start = 0;  // a node
  bool descended = false;
  std::unordered_set<std::int32_t> compared;  // storages, since the last barrier
  std::unordered_set<std::int32_t> hooked;    // storages, in this epoch
  std::vector<std::pair<TensorId, ValueId>> overwritten_by_parts;
  std::unordered_set<ValueId> outer_results;
  // For each differentiated node, the sequence number that follows its own, and a result.
  std::vector<std::pair<std::uint64_t, ValueId>> sequence;
  // What stands for each wrapped number that varies.
  std::unordered_map<const c10::TensorImpl*, ValueId> wrapped;

  static inline thread_local State* active = nullptr;

  // These are in nodes.cpp.
  ir::Typing typing;
  // Once the results are defined, and before the operands take registers.
  void compare_types(ir::Node& node);
  ValueId result(const c10::IValue& value);
  void note_writes(ir::Node& node, Arguments arguments) const;
  void start(ir::Node node);
  void begin(const ops::Operator& op, Arguments arguments);
  void note_effects(const ops::Operator& op, Arguments arguments);
  // Such as `to` with nothing to convert, where the guards fix all that this depends on.
  [[nodiscard]] bool returned_its_argument(c10::ArrayRef<c10::IValue> outputs) const;
  // For other sizes, an operator that gave back its argument may not, and a copy may be a view.
  void allow_for_other_sizes(ValueId result, std::vector<ir::Node>& checks);
  // A write that makes a view require grad does so to its base and the other views. For each, an
  // operator that gives back its argument gives it the new type.
  void spread_requires_grad(ValueId written);
  // `div(a, b, out=older)` becomes `older.copy_(div(a, b))`, which a transaction can put off.
  void split_off_write(c10::ArrayRef<c10::IValue> outputs);
  void end(c10::ArrayRef<c10::IValue> outputs);

  // These are in callbacks.cpp.
  void process(const c10::Warning& warning) override;
  void note_binding_warnings();
  void take_warnings(Counted& call);
  void leave_warnings(const Counted& call);
  void note_unobserved(const ops::Operator& op, Arguments arguments);
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call);
  static void on_end(const at::RecordFunction& call, at::ObserverContext* counted);
  // A task's end restores the callbacks from before it, and so brings back one that it removed.
  static void remove_callbacks();

  // These are in barriers.cpp.
  [[nodiscard]] bool is_irreversible(const ir::Node& node) const;
  void account_for(std::size_t index, Work& work) const;
  Work take(std::size_t count, ir::SiteId site);
  [[nodiscard]] const ir::Value* sole_result() const;
};
}  // namespace slipstream::record
