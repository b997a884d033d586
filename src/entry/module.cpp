// The extension module `slipstream._core`. python/slipstream/_core.pyi describes it.
#include "bridge/torch_objects.h"
#include "cpython/bytecode.h"
#include "entry/wrappers.h"

namespace slipstream::entry {
namespace {

bool expect_compiled(PyObject* object) {
  if (Py_IS_TYPE(object, &compiled_type)) return true;
  PyErr_Format(PyExc_TypeError, "expected a compiled callable, not %s", Py_TYPE(object)->tp_name);
  return false;
}

PyObject* counts(PyObject* /*module*/, PyObject* compiled) {
  if (compiled != Py_None && !expect_compiled(compiled)) return nullptr;
  const Counts found = compiled == Py_None ? process.counts : cache_of(compiled)->counts();
  return Py_BuildValue("KKK", found.replays, found.recordings, found.fallbacks);
}

PyObject* describe(PyObject* /*module*/, PyObject* compiled) {
  if (!expect_compiled(compiled)) return nullptr;
  return PyUnicode_FromString(cache_of(compiled)->describe().c_str());
}

PyObject* reset(PyObject* /*module*/, PyObject* /*unused*/) {
  reset_caches();
  process.counts = {};
  process.warned_of_tracer = false;
  Py_RETURN_NONE;
}

PyObject* set_yield_to_tracers(PyObject* /*module*/, PyObject* value) {
  process.yield_to_tracers = value == Py_True;
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"counts", counts, METH_O, nullptr},
                           {"describe", describe, METH_O, nullptr},
                           {"reset", reset, METH_NOARGS, nullptr},
                           {"set_yield_to_tracers", set_yield_to_tracers, METH_O, nullptr},
                           {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "slipstream._core", nullptr, -1, functions};

PyObject* create_module() {
  record::Wrappers wrappers;
  if (!bridge::load_torch_types() || !cpython::load_opcode_names() || !load_wrappers(wrappers) ||
      !record::load_models(wrappers)) {
    return nullptr;
  }
  process.not_captured = PyErr_NewExceptionWithDoc(
      "slipstream.NotCaptured",
      "Raised under fullgraph=True, after a call that could not be captured as one trace.",
      PyExc_RuntimeError, nullptr);
  cpython::Ref module = cpython::Ref::steal(PyModule_Create(&definition));
  if (!module || PyModule_AddObjectRef(module.get(), "NotCaptured", process.not_captured) < 0 ||
      PyModule_AddType(module.get(), &compiled_type) < 0 ||
      PyModule_AddType(module.get(), &disabled_type) < 0) {
    return nullptr;
  }
  return module.release();
}

}  // namespace
}  // namespace slipstream::entry

// NOLINTNEXTLINE(bugprone-reserved-identifier): the interpreter looks for this name
PyMODINIT_FUNC PyInit__core() { return slipstream::entry::create_module(); }
