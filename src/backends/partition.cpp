// Cuts a stretch into the pieces that a back end can take, and the nodes that it cannot.
#include <algorithm>
#include <unordered_set>

#include "backends/piece.h"
#include "compile/pipeline.h"
#include "ir/compute.h"

namespace slipstream::backends {
namespace {

using ir::ValueId;
using ir::ValueKind;

// A task's program may run on any thread.
class HeldInterpreter {
 public:
  HeldInterpreter() : state_(PyGILState_Ensure()) {}
  HeldInterpreter(const HeldInterpreter&) = delete;
  HeldInterpreter& operator=(const HeldInterpreter&) = delete;
  ~HeldInterpreter() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace

// FX graphs, and between them the checks and whatever else depends on data or on changing numbers.
class BackendProgram final : public runtime::Program {
 public:
  BackendProgram(std::shared_ptr<Backend> backend, ir::Graph graph,
                 const bridge::ThreadState& state)
      : backend_(std::move(backend)), graph_(std::move(graph)), last_read_(graph_.values.size()) {
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      const ir::Node& node = graph_.nodes[index];
      node.for_each_read(graph_, [&](ValueId id) { last_read_[id] = index; });
      if (!node.op && node.compute == ir::Compute::Wrap) wrapped_.insert(node.outputs[0]);
    }
    for (const ValueId id : graph_.outputs) last_read_[id] = graph_.nodes.size();
    for (std::size_t first = 0; first < graph_.nodes.size();) first = add_step(first, state);
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs,
           runtime::Host& host) const override {
    const HeldInterpreter held;
    c10::SmallVector<c10::IValue, 16> registers(graph_.values.size());
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i) registers[graph_.inputs[i]] = *inputs[i];
    torch::jit::Stack stack;
    for (const Step& step : steps_) {
      if (!(step.piece
                ? step.piece->run(registers, stack, host)
                : runtime::run_boxed(graph_, graph_.nodes[step.node], registers, stack, host))) {
        return false;
      }
      for (const ValueId id : step.last_uses) registers[id] = c10::IValue();
    }
    for (const ValueId id : graph_.outputs) *outputs++ = std::move(registers[id]).toTensor();
    return true;
  }

  [[nodiscard]] std::string describe() const override {
    std::string text = ir::to_string(graph_);
    for (const Step& step : steps_) {
      if (step.piece)
        text += c10::str("nodes ", step.node, " to ", step.node + step.piece->size() - 1,
                         " are one FX graph\n");
    }
    return text;
  }

 private:
  struct Step {
    std::size_t node = 0;  // the first
    std::shared_ptr<FxPiece> piece;
    std::vector<ValueId> last_uses;
  };

  // A graph writes only to what it has made, so it can be run again if the back end fails.
  [[nodiscard]] bool suits_fx(const ir::Node& node,
                              const std::unordered_set<std::int32_t>& own) const {
    bool fits = node.is(ops::Builtin) && !node.op->autocast().is_on() && !node.reads_data &&
                !node.varies && std::ranges::all_of(node.writes, [&](ValueId id) {
                  return own.contains(graph_[id].storage);
                });
    const auto check = [&](ValueId id) {
      fits &= graph_[id].kind != ValueKind::Scalar && !graph_[id].type.dynamic &&
              !wrapped_.contains(id);
    };
    node.for_each_read(graph_, check);
    ir::for_each_result(graph_, node, check);
    return fits;
  }

  // Gives the node that follows the step.
  std::size_t add_step(std::size_t first, const bridge::ThreadState& state) {
    std::unordered_set<std::int32_t> given;  // storages, as is the next
    std::unordered_set<std::int32_t> own;
    std::unordered_set<ValueId> met;
    std::vector<ValueId> read;
    std::vector<ValueId> made;
    const auto meet = [&](const ir::Node& node) {
      node.for_each_read(graph_, [&](ValueId id) {
        if (graph_[id].kind != ValueKind::Tensor || !met.insert(id).second) return;
        read.push_back(id);
        given.insert(graph_[id].storage);
      });
      ir::for_each_result(graph_, node, [&](ValueId id) {
        if (graph_[id].kind != ValueKind::Tensor || !met.insert(id).second) return;
        made.push_back(id);
        if (!given.contains(graph_[id].storage)) own.insert(graph_[id].storage);
      });
    };
    const std::span<const ir::Node> nodes = graph_.nodes;
    std::size_t end = first;
    while (end < nodes.size() && suits_fx(nodes[end], own) &&
           nodes[end].grad_enabled == nodes[first].grad_enabled) {
      meet(nodes[end++]);
    }
    Step& step = steps_.emplace_back(Step{first});
    if (end == first) {
      meet(nodes[end++]);
    } else {
      step.piece =
          std::make_shared<FxPiece>(*backend_, graph_, nodes.subspan(first, end - first), state);
      step.piece->inputs = std::move(read);
      std::ranges::copy_if(made, std::back_inserter(step.piece->outputs),
                           [&](ValueId id) { return last_read_[id] >= end; });
    }
    std::ranges::copy_if(met, std::back_inserter(step.last_uses),
                         [&](ValueId id) { return last_read_[id] < end; });
    return end;
  }

  friend class Backend;

  std::shared_ptr<Backend> backend_;
  ir::Graph graph_;
  std::vector<std::size_t> last_read_;  // for each value, a node
  std::unordered_set<ValueId> wrapped_;
  std::vector<Step> steps_;
};

compile::Planner Backend::planner(const bridge::ThreadState& state) {
  return [self = shared_from_this(), state](ir::Graph graph) -> std::unique_ptr<runtime::Program> {
    if (ir::is_dynamic(graph)) {
      const auto planner = [self, state](ir::Graph fixed) {
        return std::make_unique<BackendProgram>(self, std::move(fixed), state);
      };
      return compile::plan_dynamic(graph, planner, runtime::Foresight::Observe);
    }
    auto program = std::make_unique<BackendProgram>(self, std::move(graph), state);
    for (const BackendProgram::Step& step : program->steps_) self->waiting_.push_back(step.piece);
    return program;
  };
}

}  // namespace slipstream::backends
