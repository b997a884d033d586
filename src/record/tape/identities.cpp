#include "record/tape/identities.h"

namespace slipstream::record {

std::int32_t Identities::storage_number(const at::Tensor& tensor, bool is_result) {
  const auto [entry, is_new] = storage_of_impl.try_emplace(
      tensor.storage().unsafeGetStorageImpl(), static_cast<std::int32_t>(storages.size()));
  if (is_new) {
    storages.push_back({tensor.storage().getWeakStorageImpl(),
                        is_result ? std::optional(graph.nodes.size()) : std::nullopt});
    if (is_result) trimmer.note(tensor.storage());
  }
  return entry->second;
}

ValueId Identities::define(const at::Tensor& tensor, bool is_result) {
  if (!is_strided(tensor)) return give_up();
  const ValueId value = graph.add({.kind = ValueKind::Tensor,
                                   .lineage = ops::lineage_of(tensor),
                                   .type = ir::TensorType::of(tensor),
                                   .storage = storage_number(tensor, is_result),
                                   .offset = tensor.storage_offset()});
  const auto [entry, is_new] = tensor_of_impl.try_emplace(tensor.unsafeGetTensorImpl(),
                                                          static_cast<TensorId>(tensors.size()));
  if (is_new) {
    tensors.push_back(
        {ir::WeakTensor(tensor.getIntrusivePtr()), value, value, is_result && depth != 0});
    held_of_tensor.push_back(is_result ? kMadeInCall : kUnclaimed);
    storages[graph[value].storage].tensors.push_back(entry->second);
  }
  graph.values[value].type.dynamic = is_new ? dynamic && !(is_result && is_settled)
                                            : graph[tensors[entry->second].latest].type.dynamic;
  tensors[entry->second].latest = value;
  tensor_of_value.resize(graph.values.size(), kNoTensor);
  tensor_of_value[value] = entry->second;
  return value;
}

ValueId Identities::give_up() {
  trouble = Tape::Trouble::Unrepresentable;
  return graph.add_constant({});
}

ValueId Identities::argument(const c10::IValue& value) {
  if (holds_tensors(value))
    return list(value, [&](const c10::IValue& item) { return argument(item); });
  if (value.isStorage() || value.isObject() || value.isPyObject()) return give_up();
  if (!value.isTensor() || !value.toTensor().defined() ||
      value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    return graph.add_constant(value);
  }
  const auto known = tensor_of_impl.find(value.toTensor().unsafeGetTensorImpl());
  if (known == tensor_of_impl.end()) return define(value.toTensor(), false);
  return tensors[known->second].is_wrapper ? give_up() : tensors[known->second].latest;
}

void Identities::forget(const at::Tensor& tensor) {
  tensor_of_impl.erase(tensor.unsafeGetTensorImpl());
  storage_of_impl.erase(tensor.storage().unsafeGetStorageImpl());
}

}  // namespace slipstream::record
