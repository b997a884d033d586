#include "backends/backend.h"

#include "backends/piece.h"
#include "cpython/errors.h"

namespace slipstream::backends {

using cpython::Ref;

void Backend::compile_waiting(const ir::TensorWork& work) {
  for (const std::weak_ptr<FxPiece>& waiting : std::exchange(waiting_, {})) {
    if (const std::shared_ptr<FxPiece> piece = waiting.lock()) piece->compile_ahead(work);
  }
}

void Backend::blame(PyObject* graph) {
  Ref error = cpython::take_error();
  if (graph != nullptr && PyErr_GivenExceptionMatches(error.get(), PyExc_Exception) != 0) {
    error = Ref::steal(PyObject_CallMethod(graph, "blame", "(O)", error.get()));
    if (!error) error = cpython::take_error();
  }
  if (!error_) error_ = std::move(error);
}

void Backend::raise_error() { cpython::restore_error(std::exchange(error_, {})); }

int Backend::traverse(visitproc visit, void* arg) const {
  Py_VISIT(new_graph_.get());
  Py_VISIT(error_.get());
  for (const Ref& object : kept_) Py_VISIT(object.get());
  return 0;
}

}  // namespace slipstream::backends
