// Hands the stretches of a trace to one of torch.compile's back ends, as FX graphs.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bridge/thread_state.h"
#include "cpython/ref.h"

namespace slipstream::ir {
struct Graph;
struct TensorWork;
}  // namespace slipstream::ir
namespace slipstream::runtime {
class Program;
}

namespace slipstream::backends {

class FxPiece;

// The back end of one compiled callable. The GIL guards it.
class Backend : public std::enable_shared_from_this<Backend> {
 public:
  // `new_graph()` gives an empty `slipstream._backend.Graph`.
  explicit Backend(cpython::Ref new_graph) : new_graph_(std::move(new_graph)) {}

  // For the stretches of a trace that run in that state.
  std::function<std::unique_ptr<runtime::Program>(ir::Graph)> planner(
      const bridge::ThreadState& state);
  // Compiles the new graphs that can be compiled in the present state. Any other waits for its
  // first run.
  void compile_waiting(const ir::TensorWork& work);

  // A graph on which the back end fails runs as boxed calls. The error is kept until the call ends.
  [[nodiscard]] bool has_failed() const { return static_cast<bool>(error_); }
  void raise_error();

  int traverse(visitproc visit, void* arg) const;

 private:
  friend class FxPiece;

  PyObject* keep(cpython::Ref object) { return kept_.emplace_back(std::move(object)).get(); }
  // Takes the pending error, and has the graph name itself in it.
  void blame(PyObject* graph);

  cpython::Ref new_graph_;
  std::vector<cpython::Ref> kept_;  // programs only borrow, so they can die without the GIL
  std::vector<std::weak_ptr<FxPiece>> waiting_;
  cpython::Ref error_;
};

}  // namespace slipstream::backends
