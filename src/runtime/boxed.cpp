#include "runtime/boxed.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>

#include <optional>
#include <utility>

#include "ir/compute.h"
#include "runtime/autocast.h"
#include "runtime/categories.h"
#include "runtime/masks.h"

namespace slipstream::runtime {
namespace {

// Below this many elements in all, a graph ends sooner than another thread could use the GIL.
constexpr std::int64_t kLongRunElements = std::int64_t{1} << 16;

void dispatch(const ops::Operator& op, torch::jit::Stack& stack) {
  std::optional<AutocastScope> autocast;
  if (op.autocast().is_on()) autocast.emplace(op.autocast());
  op.handle().callBoxed(stack);
}

class NodeRun {
 public:
  NodeRun(const ir::Graph& graph, const ir::Node& node, Registers registers, Host& host)
      : graph_(graph), node_(node), registers_(registers), host_(host) {}

  bool call(torch::jit::Stack& stack) {
    c10::GradMode::set_enabled(node_.grad_enabled);
    const bool draws_privately = node_.effect == ir::Effect::Draws && host_.generator != nullptr;
    const std::optional<int> generator =
        draws_privately ? node_.op->schema().argumentIndexWithName("generator") : std::nullopt;
    // A dropout takes none. It is still one call only where sizes have gone without a plan.
    if (draws_privately && !generator) return false;
    for (const ir::ValueId id : node_.inputs) stack.push_back(load(id));
    if (generator) stack[*generator] = *host_.generator;
    // Autograd notes nothing of a view that needs no gradient, but must know that it is one.
    const bool is_view = node_.bare && gives_views();
    const bool is_bare = node_.bare && (!is_view || stack[0].toTensor().requires_grad());
    if (node_.effect != ir::Effect::Draws || host_.profiled || !draw(stack)) {
      std::optional<at::AutoDispatchBelowADInplaceOrView> beneath_autograd;
      if (is_bare) beneath_autograd.emplace();
      dispatch(*node_.op, stack);
    }
    bool fits = true;
    for (std::size_t i = 0; i < node_.outputs.size(); ++i) {
      fits &= store(node_.outputs[i], std::move(stack[i]));
    }
    stack.clear();
    if (is_bare && is_view && fits) share_versions();
    return fits;
  }

  [[nodiscard]] bool check() const {
    if (const std::optional<ir::Number> found = number(node_.inputs[0]))
      return found == number(node_.inputs[1]);
    return ir::same_scalar(load(node_.inputs[0]), graph_[node_.inputs[1]].constant);
  }

  bool compute() {
    const ir::Value& result = graph_[node_.outputs[0]];
    if (node_.compute == ir::Compute::Wrap) {
      registers_[node_.outputs[0]] =
          ir::wrap(number(node_.inputs[0]).value_or(ir::Number()), result.type.dtype);
      return true;
    }
    const std::optional<ir::Number> a = number(node_.inputs[0]);
    const std::optional<ir::Number> b = number(node_.inputs[1]);
    const std::optional<ir::Number> value =
        a && b ? ir::evaluate(node_.compute, *a, *b)
               : ir::compute(node_.compute, load(node_.inputs[0]), load(node_.inputs[1]));
    host_.numbers[result.number] = value.value_or(ir::Number());
    return value.has_value();
  }

  // An operand whose memory the tensor shares, or -1.
  [[nodiscard]] ir::ValueId base_of(const at::Tensor& tensor) const {
    ir::ValueId base = -1;
    node_.for_each_read(graph_, [&](ir::ValueId id) {
      const bool is_constant = graph_[id].kind == ir::ValueKind::Constant;
      if (graph_[id].kind != ir::ValueKind::Tensor && !is_constant) return;
      const c10::IValue& operand = is_constant ? graph_[id].constant : registers_[id];
      if (operand.isTensor() && operand.toTensor().defined() &&
          tensor.is_alias_of(operand.toTensor())) {
        base = id;
      }
    });
    return base;
  }

 private:
  // False if that is left to ATen.
  bool draw(torch::jit::Stack& stack) const {
    static const ops::Operator multinomial = ops::Operator::named("multinomial");
    static const ops::Operator new_mask = ops::Operator::named("bernoulli.p");
    static const ops::Operator old_mask = ops::Operator::named("bernoulli_.float");
    if (node_.op == multinomial) return draw_categories(stack);
    return (node_.op == new_mask || node_.op == old_mask) && draw_mask(stack, node_.op == old_mask);
  }

  // Of its first operand.
  [[nodiscard]] bool gives_views() const {
    if (!node_.writes.empty() || node_.inputs.empty() || node_.outputs.empty()) return false;
    const ir::Value& base = graph_[node_.inputs[0]];
    bool all = base.kind == ir::ValueKind::Tensor;
    ir::for_each_result(graph_, node_,
                        [&](ir::ValueId id) { all &= graph_[id].storage == base.storage; });
    return all;
  }

  // Beneath autograd a view gets a version of its own, so autograd would miss a write through it.
  void share_versions() const {
    const at::Tensor& base = registers_[node_.inputs[0]].toTensor();
    if (base.is_inference()) return;
    ir::for_each_result(graph_, node_, [&](ir::ValueId id) {
      registers_[id].toTensor().unsafeGetTensorImpl()->set_version_counter(
          base.unsafeGetTensorImpl()->version_counter());
    });
  }

  // Nothing unless it is a constant, or in a register of numbers.
  [[nodiscard]] std::optional<ir::Number> number(ir::ValueId id) const {
    const ir::Value& value = graph_[id];
    return value.number != ir::kNoNumber ? host_.numbers[value.number]
                                         : ir::to_number(value.constant);
  }

  [[nodiscard]] c10::IValue load(ir::ValueId id) const {
    const ir::Value& value = graph_[id];
    if (value.kind == ir::ValueKind::Constant) return value.constant;
    if (value.number != ir::kNoNumber) return ir::to_ivalue(host_.numbers[value.number]);
    if (value.kind != ir::ValueKind::List) return registers_[id];
    c10::impl::GenericList list(value.constant.toList().elementType());
    list.reserve(value.items.size());
    for (const ir::ValueId item : value.items) list.push_back(load(item));
    return list;
  }

  [[nodiscard]] bool is_unforeseen_view(const ir::Value& value, const at::Tensor& tensor) const {
    bool foreseen = false;
    node_.for_each_read(graph_,
                        [&](ir::ValueId id) { foreseen |= graph_[id].storage == value.storage; });
    return !foreseen && base_of(tensor) >= 0;
  }

  bool store(ir::ValueId id, c10::IValue result) {
    const ir::Value& value = graph_[id];
    if (value.kind == ir::ValueKind::List) {
      const c10::ArrayRef<c10::IValue> items = result.toListRef();
      if (items.size() != value.items.size()) return false;
      bool fits = true;
      for (std::size_t i = 0; i < items.size(); ++i) fits &= store(value.items[i], items[i]);
      return fits;
    }
    if (value.number != ir::kNoNumber) {
      const std::optional<ir::Number> number = ir::to_number(result);
      host_.numbers[value.number] = number.value_or(ir::Number());
      return number.has_value();
    }
    const bool is_tensor = result.isTensor() && result.toTensor().defined();
    bool fits = is_tensor == (value.kind == ir::ValueKind::Tensor);
    if (fits && is_tensor) {
      fits = value.type.matches(result.toTensor());
      host_.mistyped |= !fits;
      fits = fits && !(node_.varies && is_unforeseen_view(value, result.toTensor()));
    }
    if (value.kind != ir::ValueKind::Constant) registers_[id] = std::move(result);
    return fits;
  }

  const ir::Graph& graph_;
  const ir::Node& node_;
  Registers registers_;
  Host& host_;
};

Observation observed(const at::Tensor& tensor) {
  return {ir::TensorType::of(tensor), tensor.storage_offset()};
}

void observe_results(const ir::Graph& graph, const ir::Node& node, Registers registers, Host& host,
                     Observations& observations) {
  std::vector<ir::ValueId> earlier;
  for (const ir::ValueId output : node.outputs) {
    graph.for_each_leaf(output, [&](ir::ValueId id) {
      if (graph[id].kind != ir::ValueKind::Tensor) return;
      const at::Tensor& tensor = registers[id].toTensor();
      observations[id] = observed(tensor);
      observations[id].alias = NodeRun(graph, node, registers, host).base_of(tensor);
      if (const ir::ValueId base = observations[id].alias; base >= 0) {
        observations[id].is_same =
            registers[base].isTensor() && tensor.is_same(registers[base].toTensor());
        return;
      }
      for (const ir::ValueId other : earlier) {
        if (tensor.is_alias_of(registers[other].toTensor())) observations[id].alias = other;
      }
      if (observations[id].alias < 0) earlier.push_back(id);
    });
  }
}

}  // namespace

bool run_boxed(const ir::Graph& graph, const ir::Node& node, Registers registers,
               torch::jit::Stack& stack, Host& host) {
  host.site = node.site;
  NodeRun run(graph, node, registers, host);
  const bool as_recorded = node.op                            ? run.call(stack)
                           : node.kind == ir::NodeKind::Check ? run.check()
                                                              : run.compute();
  host.strayed |= !as_recorded;
  return as_recorded;
}

BoxedProgram::BoxedProgram(ir::Graph graph, bool run_to_end)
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
    ir::for_each_result(graph_, node, note);
    node.for_each_read(graph_, note);
    // A custom operator may wait for a thread that needs the GIL, and the engine refuses it.
    is_long_ |= node.effect >= ir::Effect::Backward;
  }
  is_long_ |= elements >= kLongRunElements;
}

bool BoxedProgram::observe(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host,
                           Observations* observations) const {
  std::vector<c10::IValue> registers(graph_.values.size());
  std::int64_t dynamic_elements = 0;
  for (std::size_t i = 0; i < graph_.inputs.size(); ++i) {
    registers[graph_.inputs[i]] = *inputs[i];
    if (graph_[graph_.inputs[i]].type.dynamic) dynamic_elements += inputs[i]->numel();
    if (observations != nullptr) (*observations)[graph_.inputs[i]] = observed(*inputs[i]);
  }
  if (is_long_ || dynamic_elements >= kLongRunElements) host.release_interpreter();
  torch::jit::Stack stack;
  bool as_recorded = true;
  for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
    if (!run_to_end_ && !host.goes_on()) return false;
    as_recorded &= run_boxed(graph_, graph_.nodes[index], registers, stack, host);
    if (!as_recorded && !run_to_end_) return false;
    if (observations != nullptr)
      observe_results(graph_, graph_.nodes[index], registers, host, *observations);
    for (const ir::ValueId id : last_uses_[index]) registers[id] = c10::IValue();
  }
  for (std::size_t i = 0; i < graph_.outputs.size(); ++i) {
    outputs[i] = std::move(registers[graph_.outputs[i]]).toTensor();
  }
  return as_recorded;
}

std::vector<KernelText> BoxedProgram::kernels() const {
  std::vector<KernelText> calls;
  for (const ir::Node& node : graph_.nodes) {
    if (node.op) calls.push_back({node.op->name(), {node.site}, true});
  }
  return calls;
}

std::unique_ptr<Program> make_boxed(ir::Graph graph, bool run_to_end) {
  return std::make_unique<BoxedProgram>(std::move(graph), run_to_end);
}

}  // namespace slipstream::runtime
