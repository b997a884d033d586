// The autograd node of a Derivative. It keeps eager's checks for each operator within it: saved
// tensors must be unchanged, and a pass frees those of the operators that it goes through.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/autocast.h"
#include "runtime/boxed.h"
#include "runtime/derivative.h"

namespace slipstream::runtime {
namespace {

using torch::autograd::variable_list;

// Whether something must see each operator of the pass, or changes what they do.
bool is_pass_watched() {
  return c10::GradMode::is_enabled() || ops::Modes::current().intercepted ||
         current_autocast().is_on() || at::globalContext().deterministicAlgorithms();
}

variable_list gradients_of(const Derivative::Pass& pass, const at::Tensor& given,
                           const variable_list& outputs) {
  variable_list gradients(pass.gradients.size());
  for (std::size_t edge = 0; edge < gradients.size(); ++edge) {
    const int output = pass.gradients[edge];
    if (output != Derivative::Pass::kUnwanted)
      gradients[edge] = output >= 0 ? outputs[output] : given;
  }
  return gradients;
}

at::Tensor zeros_of(const ir::TensorType& type) {
  const auto item = static_cast<std::int64_t>(c10::elementSize(type.dtype));
  return at::zeros({type.span_in_bytes() / item}, type.dtype)
      .as_strided(type.sizes, type.strides)
      .variable_data();
}

class FusedBackward final : public torch::autograd::Node {
 public:
  explicit FusedBackward(c10::intrusive_ptr<Derivative> derivative)
      : derivative_(std::move(derivative)), spent_(derivative_->forward.nodes.size()) {}

  // Once the result has this node.
  void save(c10::ArrayRef<c10::IValue> tensors) {
    saved_.reserve(tensors.size());
    for (const Derivative::Saved& each : derivative_->saved) {
      saved_.emplace_back(tensors[saved_.size()].toTensor(),
                          each.value == derivative_->forward.outputs[0]);
    }
  }

  [[nodiscard]] std::string name() const override { return "SlipstreamBackward"; }

 protected:
  variable_list apply(variable_list&& gradients) override {
    std::vector<bool> wanted(num_outputs());
    for (std::size_t edge = 0; edge < wanted.size(); ++edge)
      wanted[edge] = task_should_compute_output(edge);
    const std::vector<bool> passed = derivative_->values_on_the_way(wanted);
    const variable_list saved = unpack(passed);
    std::optional<variable_list> results;
    if (!gradients[0].defined() || std::ranges::count(wanted, true) == 0) {
      results.emplace(wanted.size());
    } else if (!is_pass_watched()) {
      results = run_fused(gradients[0], wanted, saved);
    }
    if (!results) results = run_unfused(gradients[0], wanted, saved);
    if (!torch::autograd::get_current_graph_task_keep_graph()) spend(passed);
    return *std::move(results);
  }

 private:
  [[nodiscard]] bool runs(std::size_t node, const std::vector<bool>& passed) const {
    return passed[derivative_->forward.nodes[node].outputs[0]];
  }

  variable_list unpack(const std::vector<bool>& passed) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t node = 0; node < spent_.size(); ++node) {
      TORCH_CHECK(!spent_[node] || !runs(node, passed) || !derivative_->keeps_number[node],
                  torch::autograd::ERR_BACKWARD_TWICE);
    }
    variable_list tensors(saved_.size());
    for (std::size_t index = 0; index < saved_.size(); ++index) {
      if (runs(derivative_->saved[index].node, passed))
        tensors[index] = saved_[index].unpack(getptr());
    }
    return tensors;
  }

  void spend(const std::vector<bool>& passed) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t node = 0; node < spent_.size(); ++node)
      spent_[node] = spent_[node] || runs(node, passed);
    for (std::size_t index = 0; index < saved_.size(); ++index) {
      if (spent_[derivative_->saved[index].node]) saved_[index].reset_data();
    }
  }

  [[nodiscard]] std::optional<variable_list> run_fused(const at::Tensor& gradient,
                                                       const std::vector<bool>& wanted,
                                                       const variable_list& saved) const {
    const ir::Graph& forward = derivative_->forward;
    const ir::TensorType& result = forward[forward.outputs[0]].type;
    if (gradient.key_set() != result.keys || gradient.scalar_type() != result.dtype ||
        gradient._fw_grad(0).defined())
      return std::nullopt;
    const auto pass = derivative_->pass_for(wanted, ir::TensorType::of(gradient));
    if (!pass || !pass->kernels.hold()) return std::nullopt;
    c10::SmallVector<const at::Tensor*, 16> inputs{&gradient};
    for (const std::size_t index : pass->saved) {
      // `data` may have been assigned.
      if (!forward[derivative_->saved[index].value].type.fits(*saved[index].unsafeGetTensorImpl()))
        return std::nullopt;
      inputs.push_back(&saved[index]);
    }
    EngineHost host;
    variable_list outputs(pass->outputs);
    if (!pass->program->run(inputs.data(), outputs.data(), host)) return std::nullopt;
    return gradients_of(*pass, gradient, outputs);
  }

  variable_list run_unfused(const at::Tensor& gradient, const std::vector<bool>& wanted,
                            const variable_list& saved) {
    Derivative::Pass pass = derivative_->unplanned_pass(wanted);
    const bool creates_graph = c10::GradMode::is_enabled();
    const variable_list operands = creates_graph ? with_histories(saved) : saved;
    std::vector<c10::IValue> values(pass.graph.values.size());
    values[pass.graph.inputs[0]] = gradient;
    for (std::size_t index = 0; index < pass.saved.size(); ++index)
      values[pass.graph.inputs[1 + index]] = operands[pass.saved[index]];
    torch::jit::Stack stack;
    EngineHost host;
    for (ir::Node& node : pass.graph.nodes) {
      node.bare = false;
      node.grad_enabled = creates_graph;
      run_boxed(pass.graph, node, values, stack, host);
    }
    variable_list outputs;
    for (const ir::ValueId id : pass.graph.outputs) outputs.push_back(values[id].toTensor());
    return gradients_of(pass, gradient, outputs);
  }

  // The saved tensors from within have no history, so the operators run again, under autograd. An
  // operator's gradient depends only on what it saved, so zeros can stand for every other input.
  variable_list with_histories(variable_list saved) {
    const ir::Graph& forward = derivative_->forward;
    const WithoutAutocast as_recorded;
    const variable_list known = by_value(saved);
    std::vector<c10::IValue> values(forward.values.size());
    for (std::size_t position = 0; position < forward.inputs.size(); ++position) {
      const ir::ValueId id = forward.inputs[position];
      const at::Tensor input = known[id].defined() ? known[id] : zeros_of(forward[id].type);
      if (!known[id].defined() && position < derivative_->edges)
        torch::autograd::impl::set_gradient_edge(input, next_edge(position));
      values[id] = input;
    }
    torch::jit::Stack stack;
    EngineHost host;
    const auto restore = [&](ir::ValueId id, const at::Tensor& data) {
      const at::AutoDispatchBelowADInplaceOrView unseen;
      if (data.defined()) values[id].toTensor().copy_(data);
    };
    for (const ir::Node& node : forward.nodes) {
      // Its node now saves the operand, where eager's saved the result that took its place.
      if (node.was_in_place && !known[node.inputs[0]].defined())
        restore(node.inputs[0], known[node.outputs[0]]);
      run_boxed(forward, node, values, stack, host);
      for (const ir::ValueId id : node.outputs) restore(id, known[id]);
    }
    for (std::size_t index = 0; index < saved.size(); ++index) {
      const ir::ValueId id = derivative_->saved[index].value;
      if (saved[index].defined() && id != forward.outputs[0]) saved[index] = values[id].toTensor();
    }
    return saved;
  }

  // It adds those of the operators that only a later pass will go through.
  variable_list by_value(const variable_list& saved) {
    const std::scoped_lock lock(mutex_);
    variable_list known(derivative_->forward.values.size());
    for (std::size_t index = 0; index < saved.size(); ++index) {
      const Derivative::Saved& each = derivative_->saved[index];
      if (saved[index].defined() || !spent_[each.node])
        known[each.value] = saved[index].defined() ? saved[index] : saved_[index].unpack(getptr());
    }
    return known;
  }

  c10::intrusive_ptr<Derivative> derivative_;
  std::vector<torch::autograd::SavedVariable> saved_;
  std::vector<bool> spent_;  // for each operator
};

void give_history(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, 4);
  const at::Tensor& result = arguments[0].toTensor();
  const auto node = c10::make_intrusive<FusedBackward>(
      c10::static_intrusive_pointer_cast<Derivative>(arguments[3].toCapsule()));
  for (const c10::IValue& input : arguments[1].toListRef())
    node->add_next_edge(torch::autograd::impl::gradient_edge(input.toTensor()));
  const std::uint32_t number = node->add_input_metadata(result);
  torch::autograd::impl::set_gradient_edge(result, {node, number});
  node->save(arguments[2].toListRef());
  torch::jit::drop(*stack, 3);
}

TORCH_LIBRARY_FRAGMENT(slipstream, library) {
  library.def(
      "give_history(Tensor result, Tensor[] edges, Tensor[] saved, Any derivative) -> Tensor",
      torch::CppFunction::makeFromBoxedFunction<&give_history>());
}

}  // namespace

std::vector<bool> Derivative::values_on_the_way(const std::vector<bool>& wanted) const {
  std::vector<bool> passed(forward.values.size());
  for (std::size_t edge = 0; edge < edges; ++edge) passed[forward.inputs[edge]] = wanted[edge];
  for (const ir::Node& node : forward.nodes) {
    bool is_passed = false;
    node.for_each_read(forward, [&](ir::ValueId id) { is_passed |= passed[id]; });
    passed[node.outputs[0]] = is_passed;
  }
  return passed;
}

ops::Operator give_history_operator() {
  static const ops::Operator op(
      c10::Dispatcher::singleton().findSchemaOrThrow("slipstream::give_history", ""));
  return op;
}

}  // namespace slipstream::runtime
