#include "exec/tensor/transaction.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "exec/tensor/draws.h"
#include "exec/tensor/plan.h"
#include "passes/passes.h"

namespace slipstream::exec {
namespace {

struct Input {
  std::int64_t bytes = 0;  // from its first element to the end of its last
  bool written = false;
  int versions = 0;  // by how many the writes raise its version
};

std::vector<Input> study_inputs(const ir::Graph& graph) {
  std::vector<Input> inputs;
  struct Origin {
    std::size_t input;
    bool shares_version;
  };
  std::vector<std::optional<Origin>> origins(graph.values.size());
  for (const ir::ValueId id : graph.inputs) {
    origins[id] = {inputs.size(), true};
    inputs.push_back({.bytes = passes::span_in_bytes(graph[id].type)});
  }
  for (const ir::Node& node : graph.nodes) {
    if (!node.op) continue;
    for (const ir::ValueId id : node.writes) {
      const std::optional<Origin>& origin = origins[id];
      if (!origin) continue;
      inputs[origin->input].written = true;
      if (origin->shares_version && !passes::updates_statistics(node))
        ++inputs[origin->input].versions;
    }
    ir::for_each_result(graph, node, [&](ir::ValueId result) {
      node.for_each_read(graph, [&](ir::ValueId operand) {
        const std::optional<Origin> origin = origins[operand];
        if (origins[result] || !origin || graph[operand].storage != graph[result].storage) return;
        origins[result] = {origin->input,
                           origin->shares_version && node.op->schema().name() != "aten::data"};
      });
    });
  }
  return inputs;
}

// The host of one run.
class Attempt final : public Host, public c10::WarningHandler {
 public:
  Attempt(Host& outer, bool draws) : outer_(outer) {
    numbers = outer.numbers;
    profiled = outer.profiled;
    alarm = outer.alarm;
    if (draws) generator = &draws_.emplace().generator();
  }

  void process(const c10::Warning& /*warning*/) override { warned_ = true; }
  void release_interpreter() override { outer_.release_interpreter(); }
  bool attend() override { return committed || outer_.attend(); }
  bool commit() override {
    return committed = committed || (!warned_ && outer_.commit() && (!draws_ || draws_->commit()));
  }

  bool committed = false;

 private:
  Host& outer_;
  std::optional<Draws> draws_;
  bool warned_ = false;
};

class TransactionProgram final : public Program {
 public:
  TransactionProgram(std::unique_ptr<Program> plan, std::vector<Input> inputs, bool draws)
      : plan_(std::move(plan)), inputs_(std::move(inputs)), draws_(draws) {}

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    if (overlap(inputs)) return false;
    Attempt attempt(host, draws_);
    try {
      const c10::WarningUtils::WarningHandlerGuard listen(&attempt);
      if (!plan_->run(inputs, outputs, attempt) || !attempt.commit()) return false;
    } catch (const std::exception&) {
      if (attempt.committed) throw;
      ++host.exceptions;
      return false;
    }
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].versions == 0 || inputs[i]->is_inference()) continue;
      for (int count = 0; count < inputs_[i].versions; ++count)
        inputs[i]->unsafeGetTensorImpl()->bump_version();
    }
    return true;
  }

  [[nodiscard]] std::string describe() const override { return plan_->describe(); }
  [[nodiscard]] std::vector<passes::KernelText> kernels() const override {
    return plan_->kernels();
  }

 private:
  bool overlap(const at::Tensor* const* inputs) const {
    struct Span {
      std::uintptr_t begin;
      const Input* input;
    };
    c10::SmallVector<Span, 64> spans;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].bytes == 0) continue;
      const c10::TensorImpl& impl = *inputs[i]->unsafeGetTensorImpl();
      const auto data = reinterpret_cast<std::uintptr_t>(impl.storage().data());
      spans.push_back({data + (impl.storage_offset() * impl.dtype().itemsize()), &inputs_[i]});
    }
    std::ranges::sort(spans, {}, &Span::begin);
    std::uintptr_t end_of_any = 0;
    std::uintptr_t end_of_written = 0;
    for (const auto& [begin, input] : spans) {
      if (begin < (input->written ? end_of_any : end_of_written)) return true;
      end_of_any = std::max<std::uintptr_t>(end_of_any, begin + input->bytes);
      if (input->written) end_of_written = end_of_any;
    }
    return false;
  }

  std::unique_ptr<Program> plan_;
  std::vector<Input> inputs_;
  bool draws_;
};

}  // namespace

Transaction make_transaction(ir::Graph graph) {
  Transaction transaction;
  bool draws = false;
  for (ir::Node& node : graph.nodes) {
    if (node.effect != ir::Effect::Draws) continue;
    draws = true;
    if (!admit_generator(graph, node)) transaction.obstacles.push_back(node);
  }
  passes::unroll_foreach(graph);
  std::vector<Input> inputs = study_inputs(graph);
  passes::Schedule schedule = make_tasks(std::move(graph));
  for (const std::size_t node : passes::defer_writes(schedule)) {
    transaction.obstacles.push_back(schedule.graph.nodes[node]);
  }
  if (!transaction.obstacles.empty()) return transaction;
  transaction.program = std::make_unique<TransactionProgram>(
      plan_tasks(std::move(schedule), kernels::best_isa()), std::move(inputs), draws);
  return transaction;
}

}  // namespace slipstream::exec
