#include "runtime/recompute.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <mutex>
#include <optional>
#include <utility>

#include "runtime/autocast.h"
#include "runtime/derivative.h"
#include "runtime/draws.h"

namespace slipstream::runtime {
namespace {

using torch::autograd::variable_list;

// Gives the default generator a state, and gives back the one that it had.
at::Tensor exchange_random_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  at::Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

class RecomputingBackward final : public torch::autograd::Node {
 public:
  struct Input {
    at::Tensor tensor;
    ops::TensorType type;
    std::optional<std::int64_t> version;  // as in eager, a weight may change
  };
  struct Kept {
    std::vector<Input> inputs;
    std::vector<ir::Number> numbers;
    at::Tensor random_state;
  };

  RecomputingBackward(std::shared_ptr<const Recomputation> programs, Kept kept)
      : programs_(std::move(programs)), kept_(std::make_shared<Kept>(std::move(kept))) {}

  [[nodiscard]] std::string name() const override { return "SlipstreamRecomputeBackward"; }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const std::shared_ptr<const Kept> kept = take();
    variable_list results(num_outputs());
    if (!gradients[0].defined()) return results;
    const bool creates_graph = c10::GradMode::is_enabled();
    const variable_list inputs = stand_ins(*kept, creates_graph);
    variable_list targets;
    for (std::size_t edge = 0; edge < results.size(); ++edge) {
      if (task_should_compute_output(edge)) targets.push_back(inputs[programs_->edges[edge]]);
    }
    if (targets.empty()) return results;
    const variable_list found = torch::autograd::grad(
        {run_again(*kept, inputs)}, targets, gradients, creates_graph, creates_graph, true);
    for (std::size_t edge = 0, next = 0; edge < results.size(); ++edge) {
      if (task_should_compute_output(edge)) results[edge] = found[next++];
    }
    return results;
  }

 private:
  std::shared_ptr<const Kept> take() {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(kept_, torch::autograd::ERR_BACKWARD_TWICE);
    return torch::autograd::get_current_graph_task_keep_graph() ? kept_ : std::move(kept_);
  }

  // The inner pass ends at these, so that no hook of an input runs twice.
  static variable_list stand_ins(const Kept& kept, bool creates_graph) {
    variable_list inputs;
    for (const auto& [tensor, type, version] : kept.inputs) {
      TORCH_CHECK(
          (!version || tensor._version() == version) && type.fits(*tensor.unsafeGetTensorImpl()),
          "one of the variables needed for gradient computation has been modified by an "
          "inplace operation: an input of a checkpointed function");
      if (!type.requires_grad) {
        inputs.push_back(tensor.requires_grad() ? tensor.detach() : tensor);
      } else if (creates_graph && tensor.requires_grad()) {
        inputs.push_back(tensor.alias());
      } else {
        inputs.push_back(tensor.detach().requires_grad_());
      }
    }
    return inputs;
  }

  [[nodiscard]] at::Tensor run_again(const Kept& kept, const variable_list& inputs) const {
    const c10::AutoGradMode as_it_was(c10::GradMode::is_enabled());
    const WithoutAutocast as_recorded;
    std::vector<const at::Tensor*> pointers;
    for (const at::Tensor& input : inputs) pointers.push_back(&input);
    at::Tensor result;
    const auto run = [&](const Program& program) {
      const at::Tensor later =
          programs_->draws ? exchange_random_state(kept.random_state) : at::Tensor();
      const auto restore = c10::make_scope_exit([&] {
        if (later.defined()) exchange_random_state(later);
      });
      std::vector<ir::Number> numbers = kept.numbers;
      EngineHost host;
      host.numbers = numbers.data();
      result.reset();
      return program.run(pointers.data(), &result, host);
    };
    TORCH_CHECK((!ops::Modes::current().intercepted && run(*programs_->again)) ||
                    run(*programs_->again_boxed),
                "a checkpointed function gave other types when it was run again");
    return result;
  }

  std::shared_ptr<const Recomputation> programs_;
  std::shared_ptr<const Kept> kept_;
};

class RecomputedProgram final : public Program {
 public:
  explicit RecomputedProgram(Recomputation programs)
      : programs_(std::make_shared<Recomputation>(std::move(programs))) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    RecomputingBackward::Kept kept{.numbers = {host.numbers, host.numbers + programs_->numbers}};
    for (const bool is_weight : programs_->is_weight) {
      const at::Tensor& input = *inputs[kept.inputs.size()];
      kept.inputs.push_back(
          {input, ops::TensorType::of(input),
           is_weight || input.is_inference() ? std::nullopt : std::optional(input._version())});
    }
    std::optional<Draws> draws;
    if (programs_->draws) {
      host.generator = &draws.emplace().generator();
      kept.random_state = host.generator->get_state();
    }
    const auto forget = c10::make_scope_exit([&] { host.generator = nullptr; });
    if (!programs_->forward->run(inputs, outputs, host) || (draws && !draws->commit()))
      return false;

    const auto node = c10::make_intrusive<RecomputingBackward>(programs_, std::move(kept));
    for (const std::size_t input : programs_->edges)
      node->add_next_edge(torch::autograd::impl::gradient_edge(*inputs[input]));
    at::Tensor& result = outputs[programs_->output];
    if (result.is_view()) result = result.variable_data();
    const std::uint32_t number = node->add_input_metadata(result);
    torch::autograd::impl::set_gradient_edge(result, {node, number});
    return true;
  }

  [[nodiscard]] std::string describe() const override {
    return programs_->forward->describe() + "and in the backward pass:\n" +
           programs_->again->describe();
  }
  [[nodiscard]] std::vector<KernelText> kernels() const override {
    return programs_->forward->kernels();
  }

 private:
  std::shared_ptr<const Recomputation> programs_;
};

}  // namespace

std::unique_ptr<Program> make_program(Recomputation recomputation) {
  return std::make_unique<RecomputedProgram>(std::move(recomputation));
}

}  // namespace slipstream::runtime
