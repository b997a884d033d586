// The dispatcher's side of a recording: a graph of the outermost operators that this thread runs.
// It holds tensors weakly, and keeps PyTorch's headers out of the rest of the recorder.
#pragma once

#include <Python.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cpython/ref.h"
#include "ir/ids.h"
#include "ir/number.h"
#include "ir/outline.h"
#include "record/tape/given.h"
#include "runtime/registrations.h"

namespace slipstream::ir {
struct TensorWork;
}

namespace slipstream::record {

using ir::TensorId;
inline constexpr TensorId kNoTensor = -1;

// What the operators of one Python call did.
struct Work {
  std::size_t operators = 0;
  bool has_unknown_operand = false;  // a tensor that neither the caller nor an operator supplied
  bool custom = false;
  bool reshapes_outside = false;     // it changed the metadata of a tensor older than the call
  bool reads_data = false;           // a check stands for a number that it took from a tensor
  bool uses_current_device = false;  // it names an accelerator, and not which one
  std::optional<std::size_t> first_irreversible;  // a node
};

// One that a binding gave before its operators ran.
struct BindingWarning {
  std::string text;
  bool is_deprecation = false;
  bool repeats = false;  // else PyTorch may give it only once
};

class Tape {
 public:
  enum class Trouble : std::uint8_t { None, OperatorThrew, Unrepresentable };

  // A dynamic tape assumes only the rank of each tensor, unless that is a parameter.
  Tape(bool dynamic, std::function<ir::SiteId()> current_site);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  static bool can_listen();
  void stop();
  // While muted, operators are not recorded: the recorder itself is running.
  void mute(bool muted);
  // Nor are those of a real call. `carry_on` tells whether there were any.
  void suspend();
  bool carry_on();
  [[nodiscard]] Trouble trouble() const;
  // Whether an operator that is not yet taken has warned.
  [[nodiscard]] bool warned() const;
  std::vector<BindingWarning> take_binding_warnings();

  // What the dispatcher had for the operators since this was last called.
  struct Kernels {
    runtime::Registrations registrations;
    std::string replaced;  // an operator that a replay may run or skip unlike the recorded call
  };
  Kernels take_kernels();

  // Whether an operator is running. If so, notes that it runs Python code.
  bool claim_python_code();

  // Whether an operator is running, declared or not.
  [[nodiscard]] bool in_operator() const;

  // Operators of code that the observer does not see are left out. From now on, what they write is
  // noted.
  void note_unobserved_writes();
  // Whether they wrote to memory that a recorded operator uses.
  [[nodiscard]] bool uses_unobserved_write() const;

  // Declares a tensor that is older than the call. kNoTensor if its layout is not strided.
  TensorId add_input(PyObject* tensor, std::int32_t held);
  [[nodiscard]] std::shared_ptr<const ir::TensorType> input_type(TensorId input) const;

  // Other code may change the tensor, so it must be declared anew. The tape lets go of it, since
  // `swap_tensors` refuses a tensor that has even a weak reference.
  void forget(TensorId tensor);
  // The same for every tensor, once the recording is given up.
  void forget_all();

  // kNoTensor unless the tape knows this tensor, and its metadata is as the tape last saw it.
  [[nodiscard]] TensorId find(PyObject* tensor) const;
  [[nodiscard]] bool is_result(TensorId tensor) const;
  // Null if the tensor has died.
  [[nodiscard]] cpython::Ref object(TensorId tensor) const;

  // Records `result = input.data`, which the dispatcher does not see.
  void add_data_alias(TensorId input, PyObject* result);

  // Records a call of the custom operator with this qualified name, which bypasses the dispatcher.
  // Operators that run in between are part of it.
  void begin_unseen(const std::string& name, PyObject* positional, PyObject* keywords);
  void end_unseen(PyObject* result);
  [[nodiscard]] bool in_unseen() const;

  [[nodiscard]] bool has_untaken() const;
  // Whether one of those gives a list of tensors, or a number.
  [[nodiscard]] bool gives_list() const;
  [[nodiscard]] bool gives_number() const;
  // Accounts for every operator so far, or for the next one only.
  Work take_all(ir::SiteId site);
  Work take_one(ir::SiteId site);
  // The results of the last operator taken, if it has one and that is a tensor or a number.
  [[nodiscard]] TensorId last_tensor() const;
  [[nodiscard]] cpython::Ref last_number() const;

  // ---- Numbers. These nodes go before those of the operators that are not yet taken.

  [[nodiscard]] bool is_dynamic() const;
  // What follows is most likely an update of the weights, whose sizes are fixed.
  void note_real_backward();
  [[nodiscard]] bool is_dynamic(TensorId tensor) const;
  // One that no node computes.
  ir::NumberId add_number();
  ir::NumberId compute(ir::Compute op, const Term& a, const Term& b);
  // `which` is a dimension, a memory format or another tensor.
  ir::NumberId measure(ir::Compute op, TensorId tensor, std::int64_t which);
  void check(const Term& term);
  void pin_layout(TensorId tensor);
  // Whether one of them gave back an operand that it did not write, and no check can follow it.
  // For other numbers or sizes it might not.
  [[nodiscard]] bool gave_back_operand() const;
  // Puts the numbers among a call's arguments into the operators that are not yet taken. If it
  // fails, those must be pinned, and for a subscript the tensors' layouts too.
  bool bind(std::span<const Given> arguments);
  // The same for numbers, nested or not, from which the binding has filled a tensor.
  bool bind_data(const Given& data);
  bool bind_subscript(TensorId self, const Given& index, bool stores);
  // Gives a register, in place of a check, to the number from the one operator that is not taken.
  ir::NumberId free_number();

  // ---- Transforms and autocast (beneath.cpp). They turn an operator into others, on plain
  // tensors, and only those become nodes.

  // `torch.func` wraps tensors. Such a wrapper has an id, but no node reads or gives it.
  [[nodiscard]] bool is_wrapper(TensorId tensor) const;
  [[nodiscard]] bool has_live_wrappers() const;
  // The program can no longer reach any of those that it has had.
  void drop_wrappers();
  // A shell is a tensor whose class has a `__torch_dispatch__`, and counts as a wrapper.
  [[nodiscard]] static bool is_shell(PyObject* tensor);
  // kNoTensor if that method also decides its sizes. `input_type` gives its type.
  TensorId add_shell(PyObject* tensor);
  // Whether the next operator is to be seen through, if Python code defines it as a composite.
  void may_open_composite(bool may);
  [[nodiscard]] std::size_t opened_composites() const;
  // How many operators are under way in such code, or in a `__torch_dispatch__`.
  [[nodiscard]] std::size_t followed_operators() const;
  // As `find`, but a wrapper becomes known.
  TensorId claim(PyObject* tensor);
  // Whether a transform is at work on an operator, outside those that it turns it into.
  [[nodiscard]] bool in_transformed_operator() const;
  // Whether a transform or autocast has changed an operator that is not yet taken.
  [[nodiscard]] bool has_transformed() const;
  // While set, operators count even if the observer looks away from the code that runs them.
  void listen_to_all(bool listens);
  // Whether the casts that autocast keeps will be dropped before other code can use them.
  void own_casts(bool owns);
  [[nodiscard]] bool owns_casts() const;

  // ---- Autograd (autograd.cpp).

  [[nodiscard]] bool requires_grad(TensorId tensor) const;
  // When the tape first met it.
  [[nodiscard]] bool required_grad(TensorId tensor) const;
  // It gets a hook at the next commit. So no backward pass of this epoch can be recorded, and nor
  // can a write to it, which would leave the hook with another history.
  void note_hook(TensorId tensor);
  [[nodiscard]] bool has_hooks() const;
  // The next commit compares its sizes with another's, so they must not change until then.
  void note_comparison(TensorId tensor);
  // Records `tensor.requires_grad_()`, which the dispatcher does not see.
  void add_requires_grad(TensorId tensor);

  // The arguments of runtime::backward_operator.
  struct Backward {
    std::vector<TensorId> roots;
    std::vector<TensorId> seeds;
    std::vector<TensorId> targets;
    bool retain = false;
    bool create = false;
    bool accumulate = false;
    std::vector<TensorId> leaves;
    std::vector<TensorId> sums;
  };
  // Where a gradient of the roots may end: tensors that the present epoch found, or made into
  // leaves. Nothing if it would pass through another device, or a result of an earlier epoch.
  [[nodiscard]] std::optional<std::vector<TensorId>> leaves_under(
      std::span<const TensorId> roots) const;
  // Operators that run in between are its parts. None stands for a gradient that is missing.
  void begin_backward(const Backward& backward);
  void end_backward(std::span<PyObject* const> gradients);

  // ---- The whole.

  [[nodiscard]] ir::NumberId numbers() const;
  [[nodiscard]] std::size_t operators() const;
  [[nodiscard]] std::int64_t inner_operators() const;
  // Roughly how many the operators have read and written.
  [[nodiscard]] std::int64_t elements() const;
  // Whether autograd has noted one of them.
  [[nodiscard]] bool has_history() const;
  // Whether anything but the guards has had a say in the call's path.
  [[nodiscard]] bool has_checks() const;
  [[nodiscard]] std::size_t taken_nodes() const;
  // Among those that are taken, from this one on.
  [[nodiscard]] std::optional<ir::Hazard> first_hazard(std::size_t first_node) const;
  // From here on, a write to any tensor that now exists is irreversible.
  void close_barrier(bool begins_epoch);

  // The tape is of no further use afterwards.
  [[nodiscard]] std::shared_ptr<ir::TensorWork> take_work();

  // Whether ATen has an operator of that name.
  static bool is_operator_name(std::string_view name);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace slipstream::record
