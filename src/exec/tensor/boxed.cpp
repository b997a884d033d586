#include "exec/tensor/boxed.h"

#include <c10/core/GradMode.h>

#include <utility>

namespace slipstream::exec {
namespace {

// Below this many elements in all, a graph ends sooner than another thread could use the GIL.
constexpr std::int64_t kLongRunElements = std::int64_t{1} << 16;

c10::IValue load(const ir::Graph& graph, ir::ValueId id, Registers registers) {
  const ir::Value& value = graph[id];
  if (value.kind == ir::ValueKind::Constant) return value.constant;
  if (value.kind != ir::ValueKind::List) return registers[id];
  c10::impl::GenericList list(value.constant.toList().elementType());
  list.reserve(value.items.size());
  for (const ir::ValueId item : value.items) list.push_back(load(graph, item, registers));
  return list;
}

bool store(const ir::Graph& graph, ir::ValueId id, c10::IValue result, Registers registers) {
  const ir::Value& value = graph[id];
  if (value.kind == ir::ValueKind::List) {
    const c10::ArrayRef<c10::IValue> items = result.toListRef();
    if (items.size() != value.items.size()) return false;
    bool fits = true;
    for (std::size_t i = 0; i < items.size(); ++i) {
      fits &= store(graph, value.items[i], items[i], registers);
    }
    return fits;
  }
  const bool is_tensor = result.isTensor() && result.toTensor().defined();
  const bool fits = value.kind == ir::ValueKind::Tensor
                        ? is_tensor && value.type.matches(result.toTensor())
                        : !is_tensor;
  if (value.kind != ir::ValueKind::Constant) registers[id] = std::move(result);
  return fits;
}

class BoxedProgram final : public Program {
 public:
  BoxedProgram(ir::Graph graph, bool run_to_end)
      : graph_(std::move(graph)), last_uses_(graph_.nodes.size()), run_to_end_(run_to_end) {
    std::vector<bool> needed_later(graph_.values.size());
    for (const ir::ValueId id : graph_.outputs) needed_later[id] = true;
    std::int64_t elements = 0;
    for (std::size_t index = graph_.nodes.size(); index-- > 0;) {
      const ir::Node& node = graph_.nodes[index];
      const auto note = [&](ir::ValueId id) {
        if (graph_[id].kind != ir::ValueKind::Tensor) return;
        elements += graph_[id].type.numel();
        if (!needed_later[id]) last_uses_[index].push_back(id);
        needed_later[id] = true;
      };
      for (const ir::ValueId id : node.outputs) graph_.for_each_leaf(id, note);
      node.for_each_read(graph_, note);
      // A custom operator may wait for a thread that needs the GIL.
      is_long_ |= node.effect == ir::Effect::Opaque;
    }
    is_long_ |= elements >= kLongRunElements;
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    std::vector<c10::IValue> registers(graph_.values.size());
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i) registers[graph_.inputs[i]] = *inputs[i];
    if (is_long_) host.release_interpreter();
    torch::jit::Stack stack;
    bool as_recorded = true;
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      as_recorded &= run_boxed(graph_, graph_.nodes[index], registers, stack, host);
      if (!as_recorded && !run_to_end_) return false;
      for (const ir::ValueId id : last_uses_[index]) registers[id] = c10::IValue();
    }
    for (std::size_t i = 0; i < graph_.outputs.size(); ++i) {
      outputs[i] = std::move(registers[graph_.outputs[i]]).toTensor();
    }
    return as_recorded;
  }

  [[nodiscard]] std::string describe() const override { return ir::to_string(graph_); }

 private:
  ir::Graph graph_;
  std::vector<std::vector<ir::ValueId>> last_uses_;  // per node, the tensors to free after it
  bool run_to_end_;
  bool is_long_ = false;
};

}  // namespace

bool run_boxed(const ir::Graph& graph, const ir::Node& node, Registers registers,
               torch::jit::Stack& stack, Host& host) {
  if (!node.op) {
    return ir::same_scalar(load(graph, node.inputs[0], registers), graph[node.inputs[1]].constant);
  }
  host.site = node.site;
  c10::GradMode::set_enabled(node.grad_enabled);
  for (const ir::ValueId id : node.inputs) stack.push_back(load(graph, id, registers));
  node.op->callBoxed(stack);
  bool fits = true;
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    fits &= store(graph, node.outputs[i], std::move(stack[i]), registers);
  }
  stack.clear();
  return fits;
}

std::unique_ptr<Program> make_boxed(ir::Graph graph, bool run_to_end) {
  return std::make_unique<BoxedProgram>(std::move(graph), run_to_end);
}

}  // namespace slipstream::exec
