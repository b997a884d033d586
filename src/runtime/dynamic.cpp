#include "runtime/dynamic.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace slipstream::runtime {
namespace {

// The state of one call. It chooses plans as far ahead as sizes are known, so that a check of a
// size fails before any work is done.
class ChainRun {
 public:
  ChainRun(const Chain& chain, const at::Tensor* const* inputs, Host& host)
      : chain_(chain),
        inputs_(inputs),
        host_(host),
        tensors_(chain.registers - chain.inputs),
        types_(tensors_.size()) {}

  bool run(at::Tensor* outputs) {
    for (std::size_t next = 0; next < chain_.links.size(); ++next) {
      if (next == variants_.size() && !look_ahead()) {
        host_.misfit = next == 0;
        host_.strayed = true;
        return false;
      }
      if (!run_link(chain_.links[next], *variants_[next])) return false;
    }
    for (const std::int32_t index : chain_.outputs) *outputs++ = std::move(made(index));
    return true;
  }

 private:
  at::Tensor& made(std::int32_t index) { return tensors_[index - chain_.inputs]; }
  const at::Tensor& tensor(std::int32_t index) {
    return std::cmp_less(index, chain_.inputs) ? *inputs_[index] : made(index);
  }

  // Fills `shapes_` and `numbers_`. Only the shapes of dynamic inputs are read.
  void gather(const Chain::Link& link) {
    gathered_ = &link;
    const Variants& variants = *chain_.graphs[link.graph];
    const ir::Graph& graph = variants.graph();
    shapes_.resize(link.inputs.size());
    for (std::size_t position = 0; position < link.inputs.size(); ++position) {
      if (!graph[graph.inputs[position]].type.dynamic) continue;
      const std::int32_t index = link.inputs[position];
      if (const at::Tensor& real = tensor(index); real.defined()) {
        shapes_[position] = {real.sizes(), real.strides()};
      } else {
        const ir::TensorType& foreseen = *types_[index - chain_.inputs];
        shapes_[position] = {foreseen.sizes, foreseen.strides};
      }
    }
    numbers_.resize(link.numbers.size());
    for (const ir::NumberId own : variants.older_numbers())
      numbers_[own] = host_.numbers[link.numbers[own]];
  }

  // False if the call is sure to leave its trace.
  bool look_ahead() {
    std::int64_t work = 0;
    for (bool is_settled = true; is_settled && variants_.size() < chain_.links.size();) {
      const Chain::Link& link = chain_.links[variants_.size()];
      gather(link);
      const Variant& variant =
          *variants_.emplace_back(chain_.graphs[link.graph]->choose(shapes_, numbers_, host_));
      if (variant.misfit) {
        host_.site = *variant.misfit;
        return false;
      }
      for (const auto& [own, value] : variant.presets) host_.numbers[link.numbers[own]] = value;
      for (std::size_t index = 0; index < variant.outputs.size(); ++index)
        types_[link.first_output - chain_.inputs + index] = &variant.outputs[index];
      work += variant.plan ? variant.plan->work : 0;
      is_settled = variant.is_settled;
    }
    if (work >= kLongWork) host_.release_interpreter();
    return true;
  }

  bool run_link(const Chain::Link& link, const Variant& variant) {
    if (gathered_ != &link) gather(link);
    c10::SmallVector<const at::Tensor*, 32> inputs;
    for (const std::int32_t index : link.inputs) inputs.push_back(&tensor(index));
    ir::Number* const numbers = std::exchange(host_.numbers, numbers_.data());
    const auto restore = c10::make_scope_exit([&] { host_.numbers = numbers; });
    at::Tensor* const outputs = tensors_.data() + (link.first_output - chain_.inputs);
    if (!chain_.graphs[link.graph]->run(variant, shapes_, inputs.data(), outputs, host_))
      return false;
    for (const ir::NumberId own : variant.computed) numbers[link.numbers[own]] = numbers_[own];
    for (const std::int32_t index : link.retired) made(index).reset();
    return true;
  }

  const Chain& chain_;
  const at::Tensor* const* inputs_;
  Host& host_;
  // For each register past the inputs.
  c10::SmallVector<at::Tensor, 16> tensors_;
  c10::SmallVector<const ir::TensorType*, 16> types_;
  c10::SmallVector<std::shared_ptr<const Variant>, 8> variants_;  // for the links so far
  c10::SmallVector<Shape, 16> shapes_;
  c10::SmallVector<ir::Number, 32> numbers_;
  const Chain::Link* gathered_ = nullptr;  // the link that those two are of
};

class ChainProgram final : public Program {
 public:
  explicit ChainProgram(Chain chain) : chain_(std::move(chain)) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    return ChainRun(chain_, inputs, host).run(outputs);
  }

  [[nodiscard]] std::string describe() const override {
    std::string text;
    for (std::size_t index = 0; index < chain_.graphs.size(); ++index) {
      const auto uses = std::ranges::count(chain_.links, index, &Chain::Link::graph);
      if (chain_.links.size() > 1) text += c10::str("piece ", index, ", run ", uses, " times:\n");
      text += ir::to_string(chain_.graphs[index]->graph());
      for (const auto& variant : chain_.graphs[index]->all()) {
        if (variant->plan) text += variant->plan->describe();
      }
    }
    return text;
  }

  // Those of the plans that ran last.
  [[nodiscard]] std::vector<KernelText> kernels() const override {
    std::vector<std::vector<KernelText>> latest;
    for (const std::unique_ptr<Variants>& graph : chain_.graphs) {
      const auto variants = graph->all();
      const bool is_planned = !variants.empty() && variants[0]->plan;
      latest.push_back(is_planned ? variants[0]->plan->kernels() : graph->boxed().kernels());
    }
    std::vector<KernelText> all;
    for (const Chain::Link& link : chain_.links)
      std::ranges::copy(latest[link.graph], std::back_inserter(all));
    return all;
  }

 private:
  Chain chain_;
};

}  // namespace

std::unique_ptr<Program> make_program(Chain chain) {
  return std::make_unique<ChainProgram>(std::move(chain));
}

}  // namespace slipstream::runtime
