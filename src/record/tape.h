// The dispatcher's side of a recording: a graph of the outermost operators that this thread runs.
// It holds tensors weakly, and keeps PyTorch's headers out of the rest of the recorder.
#pragma once

#include <Python.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cpython/ref.h"
#include "exec/trace.h"
#include "ir/ids.h"

namespace slipstream::record {

using exec::TensorId;
inline constexpr TensorId kNoTensor = -1;

// What the operators of one Python call did.
struct Work {
  std::size_t operators = 0;
  bool has_unknown_operand = false;  // a tensor that neither the caller nor an operator supplied
  bool opaque = false;
  bool reshapes_outside = false;  // it changed the metadata of a tensor older than the call
  bool reads_data = false;        // a check stands for a number that it took from a tensor
  std::optional<std::size_t> first_irreversible;  // a node
};

class Tape {
 public:
  enum class Trouble : std::uint8_t { None, OperatorThrew, Unrepresentable };

  explicit Tape(bool intercepted);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  void stop();
  // While muted, operators are not recorded: the recorder itself is running.
  void mute(bool muted);
  [[nodiscard]] Trouble trouble() const;
  // Whether an operator that is not yet taken has warned.
  [[nodiscard]] bool warned() const;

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
  // Accounts for every operator so far, or for the next one only.
  Work take_all(ir::SiteId site);
  Work take_one(ir::SiteId site);
  // The results of the last operator taken, if it has one and that is a tensor or a number.
  [[nodiscard]] TensorId last_tensor() const;
  [[nodiscard]] cpython::Ref last_number() const;

  [[nodiscard]] std::size_t taken_nodes() const;
  // From here on, a write to any tensor that now exists is irreversible.
  void close_barrier();

  [[nodiscard]] exec::TensorWork work() const;

  // Whether `aten::<name>` is an operator.
  static bool is_operator_name(std::string_view name);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace slipstream::record
