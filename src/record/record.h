// Runs a call in CPython, and watches it.
#pragma once

#include <Python.h>

#include <functional>
#include <optional>

#include "guards/step.h"
#include "trace/recording.h"

namespace slipstream::record {

using trace::Permanence;
using trace::Place;
using trace::Reason;
using trace::Refusal;

// A call that left no recording.
struct Failure {
  Refusal refusal;
  guards::Program guards;          // what it had read by then
  cpython::Ref constants;          // owns what the guards borrow
  bool in_function = false;        // it was in the Python code of one of those
  bool in_backward = false;        // it was in a backward pass
  bool wants_fixed_sizes = false;  // it began a transform, with dynamic ones
  bool read_data = false;          // tensor data, which no guard sees, may have chosen its path
  trace::Costs costs;
  trace::Cut remedy;  // a real call that would leave the cause to CPython, and the rest to a trace
};

struct Watched {
  PyObject* result = nullptr;  // the call's own: owned, or null with an error set
  std::optional<trace::Recording> recording;
  std::optional<Failure> failure;  // if there is no recording
  // If the call has been stopped at one. `result` is then as a trace that ends there gives it.
  std::optional<trace::Junction> junction;
};

struct Options {
  bool fullgraph = false;  // no Python function may be a real call, and slowness is no objection
  bool inlines_functions = true;  // else each `autograd.Function` or subclass makes a real call
  bool records_backward = true;   // else each backward pass is one
  bool compiles_checkpoints = true;
  // The call is the first run of a checkpointed function. It may have no effect but its draws.
  bool recomputes = false;

  guards::Changes changes;
  trace::Cuts* cuts = nullptr;  // the recorder adds to them; with none, it cuts nothing
  // The guards of the callable's last failure for Reason::Finaliser, if it has one.
  const guards::Program* doubted = nullptr;
  // Is told if the recording is given up while the call goes on. It must run no Python code.
  std::function<void(Reason)> on_refusal;
};

Watched watch(const guards::Call& call, Options options);

// How the recorder knows Slipstream's own callables.
struct Wrappers {
  PyTypeObject* compiled = nullptr;
  PyTypeObject* disabled = nullptr;
  Py_ssize_t target_offset = 0;
  PyObject* module = nullptr;  // the extension, with its functions
};

// Call it once, before `watch`; false with an error set.
bool load_models(const Wrappers& wrappers);

}  // namespace slipstream::record
