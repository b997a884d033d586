// The extension module `slipstream._core`. python/slipstream/_core.pyi describes it.
#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/bytecode.h"
#include "cpython/inspect.h"
#include "cpython/interceptor.h"
#include "cpython/observer.h"
#include "cpython/watchers.h"
#include "entry/export.h"
#include "entry/loaded.h"
#include "entry/report.h"
#include "entry/tasks.h"
#include "entry/wrappers.h"

namespace slipstream::entry {
namespace {

bool expect_compiled(PyObject* object) {
  if (PyObject_TypeCheck(object, &compiled_type)) return true;
  PyErr_Format(PyExc_TypeError, "expected a compiled callable, not %s", Py_TYPE(object)->tp_name);
  return false;
}

PyObject* after_fork(PyObject* /*module*/, PyObject* /*unused*/) {
  cpython::Observer::after_fork();
  cpython::Interceptor::after_fork();
  Py_RETURN_NONE;
}

PyObject* counts(PyObject* /*module*/, PyObject* compiled) {
  if (compiled != Py_None && !expect_compiled(compiled)) return nullptr;
  Counts found = compiled == Py_None ? process.counts : cache_of(compiled)->counts_for_user();
  if (compiled == Py_None) found.cpp_exceptions = bridge::cpp_exceptions;
  return counts_data(found).release();
}

PyObject* contents(PyObject* /*module*/, PyObject* compiled) {
  return expect_compiled(compiled) ? cache_data(*cache_of(compiled)).release() : nullptr;
}

PyObject* export_traces(PyObject* /*module*/, PyObject* args) {
  PyObject* compiled = nullptr;
  PyObject* callee = nullptr;
  PyObject* code = nullptr;
  int unit = 0;
  if (PyArg_ParseTuple(args, "OOOi:export_traces", &compiled, &callee, &code, &unit) == 0 ||
      !expect_compiled(compiled))
    return nullptr;
  const auto or_null = [](PyObject* each) { return each != Py_None ? each : nullptr; };
  const cpython::Ref traces =
      traces_to_save(*cache_of(compiled), or_null(callee), or_null(code), unit);
  return traces ? PyTuple_Pack(2, target_of(compiled), traces.get()) : nullptr;
}

PyObject* describe(PyObject* /*module*/, PyObject* compiled) {
  if (!expect_compiled(compiled)) return nullptr;
  std::string text;
  for (const Entry* entry : cache_of(compiled)->entries()) {
    if (entry->trace) text += entry->trace->describe();
  }
  return PyUnicode_FromString(text.c_str());
}

PyObject* guard_coverage(PyObject* /*module*/, PyObject* compiled) {
  if (!expect_compiled(compiled)) return nullptr;
  const guards::Coverage found = cache_of(compiled)->coverage();
  return Py_BuildValue("{sn sn sn sK}", "sections", found.sections, "steps", found.steps,
                       "steps_left", found.steps_left, "full_runs", found.full_runs);
}

PyObject* inspect(PyObject* /*module*/, PyObject* args) {
  PyObject* subject = nullptr;
  PyObject* error = nullptr;
  if (PyArg_ParseTuple(args, "OO:inspect", &subject, &error) == 0) return nullptr;
  if (PyExceptionInstance_Check(error)) PyErr_SetObject(PyExceptionInstance_Class(error), error);
  INSPECT(subject, error);
  return PyErr_Occurred() != nullptr ? nullptr : Py_NewRef(Py_None);
}

PyObject* reasons(PyObject* /*module*/, PyObject* /*unused*/) { return reasons_data().release(); }

PyObject* watch_support(PyObject* /*module*/, PyObject* /*unused*/) {
  const cpython::WatchSupport found = cpython::watch_support();
  return PyTuple_Pack(2, found.items ? Py_True : Py_False, found.attributes ? Py_True : Py_False);
}

PyObject* reset(PyObject* /*module*/, PyObject* /*unused*/) {
  reset_caches();
  process.counts = {};
  bridge::cpp_exceptions = 0;
  process.warned_of_tracer = false;
  Py_RETURN_NONE;
}

PyObject* set_listener(PyObject* /*module*/, PyObject* listener) {
  Py_XSETREF(process.listener, listener != Py_None ? Py_NewRef(listener) : nullptr);
  Py_RETURN_NONE;
}

PyObject* set_max_tags(PyObject* /*module*/, PyObject* value) {
  const std::size_t count = PyLong_AsSize_t(value);
  if (PyErr_Occurred() != nullptr) return nullptr;
  guards::settings.max_tags = count;
  Py_RETURN_NONE;
}

PyObject* set_recompile_limit(PyObject* /*module*/, PyObject* value) {
  const std::size_t count = PyLong_AsSize_t(value);
  if (PyErr_Occurred() != nullptr) return nullptr;
  process.recompile_limit = count;
  Py_RETURN_NONE;
}

PyObject* set_shortcut(PyObject* /*module*/, PyObject* value) {
  guards::settings.shortcut = value == Py_True;
  Py_RETURN_NONE;
}

PyObject* set_warm_up_over(PyObject* /*module*/, PyObject* value) {
  return PyBool_FromLong(std::exchange(process.warm_up_is_over, value == Py_True) ? 1 : 0);
}

PyObject* set_yield_to_tracers(PyObject* /*module*/, PyObject* value) {
  process.yield_to_tracers = value == Py_True;
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"after_fork", after_fork, METH_NOARGS, nullptr},
    {"contents", contents, METH_O, nullptr},
    {"counts", counts, METH_O, nullptr},
    {"describe", describe, METH_O, nullptr},
    {"export_traces", export_traces, METH_VARARGS, nullptr},
    {"guard_coverage", guard_coverage, METH_O, nullptr},
    {"inspect", inspect, METH_VARARGS, nullptr},
    {"reasons", reasons, METH_NOARGS, nullptr},
    {"reset", reset, METH_NOARGS, nullptr},
    {"set_listener", set_listener, METH_O, nullptr},
    {"set_max_tags", set_max_tags, METH_O, nullptr},
    {"set_recompile_limit", set_recompile_limit, METH_O, nullptr},
    {"set_shortcut", set_shortcut, METH_O, nullptr},
    {"set_warm_up_over", set_warm_up_over, METH_O, nullptr},
    {"set_yield_to_tracers", set_yield_to_tracers, METH_O, nullptr},
    {"walk_guards", walk_guards, METH_VARARGS, nullptr},
    {"watch_support", watch_support, METH_NOARGS, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "slipstream._core", nullptr, -1, functions};

PyObject* create_module() {
  cpython::Ref module = cpython::Ref::steal(PyModule_Create(&definition));
  if (!module || PyModule_AddFunctions(module.get(), task_functions) < 0 ||
      PyModule_AddFunctions(module.get(), loading_functions) < 0)
    return nullptr;
  record::Wrappers wrappers{.module = module.get()};
  if (!bridge::load_torch_types() || !cpython::load_opcode_names() || !load_wrappers(wrappers) ||
      !record::load_models(wrappers)) {
    return nullptr;
  }
  cpython::load_watchers();
  process.not_captured = PyErr_NewExceptionWithDoc(
      "slipstream.NotCaptured",
      "Raised under fullgraph=True, after a call that could not be captured as one trace.",
      PyExc_RuntimeError, nullptr);
  if (PyModule_AddObjectRef(module.get(), "NotCaptured", process.not_captured) < 0 ||
      PyModule_AddType(module.get(), &compiled_type) < 0 ||
      PyModule_AddType(module.get(), &disabled_type) < 0 ||
      PyModule_AddType(module.get(), &compiled_function_type) < 0 ||
      PyModule_AddType(module.get(), &disabled_function_type) < 0) {
    return nullptr;
  }
  return module.release();
}

}  // namespace
}  // namespace slipstream::entry

// NOLINTNEXTLINE(bugprone-reserved-identifier): the interpreter looks for this name
PyMODINIT_FUNC PyInit__core() { return slipstream::entry::create_module(); }
