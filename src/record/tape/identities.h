// Tells which of a graph's values stands for a real tensor, without keeping that tensor alive.
#pragma once

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/tensor_work.h"
#include "record/tape/tape.h"
#include "record/tape/trimmer.h"

namespace slipstream::record {

using ir::ValueId;
using ir::ValueKind;

struct Identities : ir::TensorWork {
  static constexpr std::int32_t kMadeInCall = -1;
  static constexpr std::int32_t kUnclaimed = -2;

  static bool is_strided(const at::Tensor& tensor) {
    return !is_wrapper(tensor) && tensor.layout() == c10::kStrided && tensor.has_storage() &&
           !tensor.is_nested() && !tensor.is_quantized() &&
           !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  }

  static bool is_wrapper(const at::Tensor& tensor) {
    return tensor.key_set().has_any(c10::DispatchKeySet(
        {c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched}));
  }

  static bool holds_tensors(const c10::IValue& list) {
    return list.isTensorList() || list.isOptionalTensorList();
  }

  template <class Visit>
  static void for_each_tensor(const c10::IValue& value, const Visit& visit) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (!holds_tensors(value)) return;
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }

  // A weak reference also keeps the address from being reused.
  struct Tensor {
    ir::WeakTensor impl;
    ValueId first;
    ValueId latest;
    bool is_inner = false;    // only a part has given it, so no node of the graph may read it
    bool is_wrapper = false;  // its value is only a placeholder
  };
  struct Storage {
    c10::weak_intrusive_ptr<c10::StorageImpl> impl;
    std::optional<std::size_t> made_by;  // a node
    std::vector<TensorId> tensors;
  };

  std::vector<Tensor> tensors;
  std::unordered_map<const c10::TensorImpl*, TensorId> tensor_of_impl;
  std::vector<Storage> storages;
  std::unordered_map<const c10::StorageImpl*, std::int32_t> storage_of_impl;

  Trimmer trimmer;

  int depth = 0;         // of the operator that is running
  bool dynamic = false;  // new tensors get dynamic types
  // But not the results of the operator that is running, which come from fixed sizes alone.
  bool is_settled = false;
  Tape::Trouble trouble = Tape::Trouble::None;

  // A new value for the tensor, as it is now.
  ValueId define(const at::Tensor& tensor, bool is_result);
  // The value that an operator reads. A tensor that is not known yet is defined.
  ValueId argument(const c10::IValue& value);
  ValueId give_up();
  void forget(const at::Tensor& tensor);

  template <class Each>
  ValueId list(const c10::IValue& value, Each each) {
    ir::Value list{.kind = ValueKind::List,
                   .constant = c10::impl::GenericList(value.toList().elementType())};
    for (const c10::IValue& item : value.toListRef()) list.items.push_back(each(item));
    return graph.add(std::move(list));
  }

 private:
  std::int32_t storage_number(const at::Tensor& tensor, bool is_result);
};

}  // namespace slipstream::record
