#include "ir/graph.h"

#include <bit>
#include <utility>

namespace slipstream::ir {
namespace {

bool same_bits(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}

}  // namespace

ValueId Graph::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::add_constant(c10::IValue constant) {
  return add({.kind = ValueKind::Constant, .constant = std::move(constant)});
}

ValueId argument(const Node& node, std::string_view name) {
  return node.inputs[node.op.value().schema().argumentIndexWithName(name).value()];
}

bool gives_view(const Graph& graph, const Node& node) {
  bool shares = false;
  for_each_result(graph, node, [&](ValueId result) {
    node.for_each_read(graph, [&](ValueId id) {
      shares |= graph[id].kind == ValueKind::Tensor && graph[id].storage == graph[result].storage;
    });
  });
  return shares;
}

bool is_differentiated(const Graph& graph, const Node& node) {
  bool any = false;
  for_each_result(graph, node, [&](ValueId id) { any |= graph[id].type.requires_grad; });
  return (any && node.grad_enabled) || gives_unseen_history(graph, node);
}

bool gives_unseen_history(const Graph& graph, const Node& node) {
  if (!node.grad_enabled || !node.outputs.empty() || node.writes.empty()) return false;
  bool any = false;
  node.for_each_read(graph, [&](ValueId id) { any |= graph[id].type.requires_grad; });
  return any;
}

bool same_scalar(const c10::IValue& a, const c10::IValue& b) {
  if (a.isDouble()) return b.isDouble() && same_bits(a.toDouble(), b.toDouble());
  if (a.isBool()) return b.isBool() && a.toBool() == b.toBool();
  if (a.isInt()) return b.isInt() && a.toInt() == b.toInt();
  if (a.isComplexDouble()) {
    return b.isComplexDouble() &&
           same_bits(a.toComplexDouble().real(), b.toComplexDouble().real()) &&
           same_bits(a.toComplexDouble().imag(), b.toComplexDouble().imag());
  }
  return false;
}

}  // namespace slipstream::ir
