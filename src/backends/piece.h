// Has a back end compile one FX graph, and runs what it gives.
#pragma once

#include <span>
#include <vector>

#include "backends/backend.h"
#include "ir/tensor_work.h"
#include "runtime/boxed.h"

namespace slipstream::backends {

// Neighbouring nodes that make one FX graph. All but its constructor needs the GIL.
class FxPiece {
 public:
  FxPiece(Backend& backend, const ir::Graph& graph, std::span<const ir::Node> nodes,
          const bridge::ThreadState& state)
      : backend_(backend), graph_(graph), nodes_(nodes), state_(state) {
    state_.grad_enabled = nodes[0].grad_enabled;
  }

  void compile_ahead(const ir::TensorWork& work);
  bool run(runtime::Registers registers, torch::jit::Stack& stack, runtime::Host& host);

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }

  std::vector<ir::ValueId> inputs;
  std::vector<ir::ValueId> outputs;

 private:
  void compile(const cpython::Ref& examples);
  bool call(const cpython::Ref& arguments, runtime::Registers registers);
  void find_lone_outputs();

  Backend& backend_;
  const ir::Graph& graph_;
  std::span<const ir::Node> nodes_;
  bridge::ThreadState state_;
  PyObject* fx_ = nullptr;
  PyObject* callable_ = nullptr;
  std::vector<bool> stands_alone_;  // for each output: a copy could take its place
  bool failed_ = false;
};

}  // namespace slipstream::backends
