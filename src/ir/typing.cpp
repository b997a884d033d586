#include "ir/typing.h"

#include <span>

namespace slipstream::ir {
namespace {

bool is_result(const Graph& graph, const Node& node, const Value& value,
               const ops::Result& result) {
  using Kind = ops::Result::Kind;
  if (result.kind == Kind::Number) return value.kind == ValueKind::Scalar;
  if (result.kind == Kind::Undefined) return value.kind == ValueKind::Constant;
  if (value.kind != ValueKind::Tensor || value.offset != result.offset) return false;
  if (!result.type.admits(value.type)) return false;
  if (result.kind != Kind::Fresh)
    return graph[base_of(graph, node, result)].storage == value.storage;
  bool is_apart = true;
  node.for_each_read(graph, [&](ValueId id) { is_apart &= graph[id].storage != value.storage; });
  return is_apart;
}

}  // namespace

void Typing::take_for_number(ValueId id, c10::ScalarType kind) {
  if (id >= std::ssize(kinds_)) kinds_.resize(id + 1, c10::ScalarType::Undefined);
  kinds_[id] = kind;
}

ops::Operand Typing::operand_for(const Graph& graph, ValueId id) const {
  const Value& value = graph[id];
  if (value.kind == ValueKind::Constant) return ops::Operand::constant(value.constant);
  if (id < std::ssize(kinds_) && kinds_[id] != c10::ScalarType::Undefined)
    return ops::Operand::unknown_number(kinds_[id]);
  if (value.kind == ValueKind::Tensor)
    return ops::Operand::tensor(value.type, value.offset, value.storage, value.lineage);
  ops::Operand unknown;
  unknown.is_ordinary = false;
  return unknown;
}

ops::Verdict Typing::derive(const Graph& graph, const Node& node, const ops::Modes& modes) {
  items_.clear();
  for (const ValueId id : node.inputs) {
    for (const ValueId item : graph[id].items) items_.push_back(operand_for(graph, item));
  }
  operands_.clear();
  std::span<const ops::Operand> items = items_;
  for (const ValueId id : node.inputs) {
    const Value& value = graph[id];
    const std::size_t count = value.items.size();
    operands_.push_back(value.kind == ValueKind::List ? ops::Operand::list(items.first(count))
                                                      : operand_for(graph, id));
    items = items.subspan(count);
  }
  return ops::infer_types(node.op.value(), operands_, modes, results_);
}

bool Typing::confirms(const Graph& graph, const Node& node, const ops::Modes& modes) {
  if (derive(graph, node, modes) != ops::Verdict::Known) return false;
  std::size_t index = 0;
  bool agrees = true;
  for_each_result(graph, node, [&](ValueId id) {
    agrees =
        agrees && index < results_.size() && is_result(graph, node, graph[id], results_[index]);
    ++index;
  });
  return agrees && index == results_.size();
}

ValueId base_of(const Graph& graph, const Node& node, const ops::Result& result) {
  const ValueId operand = node.inputs[result.operand];
  return graph[operand].kind == ValueKind::List ? graph[operand].items[result.item] : operand;
}

}  // namespace slipstream::ir
