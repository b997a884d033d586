#include "compile/passes/specialise.h"

#include <algorithm>
#include <numeric>

#include "ir/compute.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;
using ir::ValueKind;

class Specialiser {
 public:
  Specialiser(const ir::Graph& dynamic, const runtime::Observations& seen)
      : dynamic_(dynamic),
        seen_(seen),
        graph_(result_.graph),
        renamed_(dynamic.values.size()),
        defined_(dynamic.values.size()),
        settled_(dynamic.values.size()) {
    graph_ = {dynamic.values, {}, dynamic.inputs, dynamic.outputs, dynamic.intercepted};
    std::iota(renamed_.begin(), renamed_.end(), 0);
    for (const ir::Value& value : dynamic.values) {
      next_storage_ = std::max(next_storage_, value.storage + 1);
    }
  }

  Specialised run() && {
    for (const ValueId id : dynamic_.inputs) {
      give_type(id);
      settled_[id] = true;
    }
    for (ir::Node node : dynamic_.nodes) {
      for (ValueId& id : node.inputs) id = operand(id);
      if (node.kind == ir::NodeKind::Check && is_constant(node.inputs[0])) continue;
      node.varies = false;
      node.for_each_read(graph_, [&](ValueId id) { node.varies |= !is_fixed(id); });
      if (node.kind != ir::NodeKind::Compute || !fold(node)) add(std::move(node));
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool is_constant(ValueId id) const {
    return graph_[id].kind == ValueKind::Constant;
  }
  [[nodiscard]] bool is_fixed(ValueId id) const {
    return graph_[id].kind == ValueKind::Tensor ? !graph_[id].type.dynamic : is_constant(id);
  }
  [[nodiscard]] bool is_steady_number(ValueId id) const {
    return dynamic_[id].number != ir::kNoNumber && !seen_[id].varies;
  }

  void give_type(ValueId id) {
    ir::Value& value = graph_.values[id];
    value.type = seen_[id].type;
    value.type.dynamic = seen_[id].varies;
    value.offset = seen_[id].offset;
  }

  void make_constant(ValueId id) {
    renamed_[id] = graph_.add_constant(ir::to_ivalue(seen_[id].number));
  }

  ValueId operand(ValueId id) {
    if (renamed_[id] == id && !defined_[id] && is_steady_number(id)) make_constant(id);
    if (dynamic_[id].kind != ValueKind::List) return renamed_[id];
    ir::Value list = dynamic_[id];
    for (ValueId& item : list.items) item = operand(item);
    const auto is_number = [&](ValueId item) { return graph_[item].constant.isScalar(); };
    if (list.items.empty() || !std::ranges::all_of(list.items, is_number)) {
      return graph_.add(std::move(list));
    }
    c10::impl::GenericList numbers(list.constant.toList().elementType());
    for (const ValueId item : list.items) numbers.push_back(graph_[item].constant);
    return graph_.add_constant(numbers);
  }

  bool fold(const ir::Node& node) {
    const ValueId id = node.outputs[0];
    if (node.varies) return false;
    if (node.compute == ir::Compute::Wrap) {
      if (std::ranges::count(dynamic_.outputs, id) != 0) return false;
      const ir::Number number =
          ir::to_number(graph_[node.inputs[0]].constant).value_or(ir::Number());
      renamed_[id] =
          graph_.add_constant(ir::wrap(number, number.is_float() ? at::kDouble : at::kLong));
      return true;
    }
    // Types alone do not tell whether an operator gave back its argument.
    if (node.compute == ir::Compute::Same &&
        !(settled_[node.inputs[0]] && settled_[node.inputs[1]])) {
      return false;
    }
    make_constant(id);
    result_.presets.emplace_back(dynamic_[id].number, seen_[id].number);
    return true;
  }

  // Fixed operands decide which memory a result shares. Otherwise the dynamic graph's guess stands,
  // which errs towards sharing and is checked.
  void give_storage(const ir::Node& node, ValueId id, const std::vector<ValueId>& earlier) {
    ValueId alias = node.varies ? -1 : seen_[id].alias;
    const auto consider = [&](ValueId other) {
      if (node.varies && graph_[other].kind == ValueKind::Tensor &&
          dynamic_[other].storage == dynamic_[id].storage) {
        alias = other;
      }
    };
    node.for_each_read(graph_, consider);
    std::ranges::for_each(earlier, consider);
    graph_.values[id].storage = alias >= 0 ? graph_[alias].storage : next_storage_++;
  }

  void add(ir::Node node) {
    std::vector<ValueId> tensors;
    std::vector<ValueId> guesses;
    bool settled = !node.varies;
    for (const ValueId output : node.outputs) {
      dynamic_.for_each_leaf(output, [&](ValueId id) {
        defined_[id] = true;
        if (is_steady_number(id)) guesses.push_back(id);
        if (dynamic_[id].kind != ValueKind::Tensor) return;
        give_type(id);
        give_storage(node, id, tensors);
        tensors.push_back(id);
        settled &= !seen_[id].varies;
      });
    }
    for (const ValueId id : tensors) settled_[id] = settled;
    const ir::SiteId site = node.site;
    graph_.nodes.push_back(std::move(node));
    for (const ValueId id : guesses) {
      make_constant(id);
      graph_.nodes.push_back(
          {.kind = ir::NodeKind::Check, .inputs = {id, renamed_[id]}, .site = site});
    }
  }

  const ir::Graph& dynamic_;
  const runtime::Observations& seen_;
  Specialised result_;
  ir::Graph& graph_;
  std::vector<ValueId> renamed_;
  std::vector<bool> defined_;
  std::vector<bool> settled_;  // it is an input, or the result of a node that does not vary
  std::int32_t next_storage_ = 0;
};

}  // namespace

Specialised specialise(const ir::Graph& dynamic, const runtime::Observations& seen) {
  return Specialiser(dynamic, seen).run();
}

}  // namespace slipstream::compile
