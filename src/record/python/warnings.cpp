#include "record/python/warnings.h"

#include <string_view>

namespace slipstream::record {

using cpython::as;
using cpython::Ref;

namespace {

// What is not understood counts as a match, and then as an error. So no Python code runs here.
enum class Match : std::uint8_t { No, Yes, Unknown };

Match matches(PyObject* pattern, PyObject* text) {
  if (pattern == Py_None) return Match::Yes;
  if (PyUnicode_CheckExact(pattern)) {
    return PyUnicode_Compare(pattern, text) == 0 ? Match::Yes : Match::No;
  }
  if (std::string_view(Py_TYPE(pattern)->tp_name) != "re.Pattern") return Match::Unknown;
  const Ref found = Ref::steal(PyObject_CallMethodOneArg(pattern, SLIPSTREAM_NAME("match"), text));
  PyErr_Clear();
  return !found ? Match::Unknown : found.get() == Py_None ? Match::No : Match::Yes;
}

// `warning` is the message, the category, the module's name and the line.
Match applies(PyObject* filter, PyObject* const* warning) {
  if (!PyTuple_CheckExact(filter) || PyTuple_GET_SIZE(filter) != 5) return Match::Unknown;
  PyObject* category = PyTuple_GET_ITEM(filter, 2);
  PyObject* line = PyTuple_GET_ITEM(filter, 4);
  if (!PyType_CheckExact(category) || !PyLong_CheckExact(line)) return Match::Unknown;
  if (PyType_IsSubtype(as<PyTypeObject>(warning[1]), as<PyTypeObject>(category)) == 0 ||
      (PyObject_IsTrue(line) == 1 && PyObject_RichCompareBool(line, warning[3], Py_NE) == 1)) {
    return Match::No;
  }
  const Match module = matches(PyTuple_GET_ITEM(filter, 3), warning[2]);
  return module == Match::Yes ? matches(PyTuple_GET_ITEM(filter, 1), warning[0]) : module;
}

bool is_harmless(PyObject* action) {
  return action != nullptr && PyUnicode_CheckExact(action) &&
         PyUnicode_CompareWithASCIIString(action, "error") != 0;
}

PyObject* warning_is_error(PyObject* /*self*/, PyObject* const* warning, Py_ssize_t /*count*/) {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), SLIPSTREAM_NAME("warnings"));
  if (module == nullptr || !PyModule_Check(module)) Py_RETURN_TRUE;
  PyObject* globals = PyModule_GetDict(module);
  PyObject* filters = PyDict_GetItem(globals, SLIPSTREAM_NAME("filters"));
  // Under -X context_aware_warnings, the filters may be elsewhere.
  PyObject* elsewhere = PyDict_GetItem(globals, SLIPSTREAM_NAME("_use_context"));
  if (filters == nullptr || !PyList_CheckExact(filters) ||
      (elsewhere != nullptr && (!PyLong_Check(elsewhere) || PyLong_AsLong(elsewhere) != 0))) {
    Py_RETURN_TRUE;
  }
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(filters); ++index) {
    PyObject* filter = PyList_GET_ITEM(filters, index);
    const Match match = applies(filter, warning);
    if (match == Match::No) continue;
    return PyBool_FromLong(match == Match::Unknown || !is_harmless(PyTuple_GET_ITEM(filter, 0)));
  }
  return PyBool_FromLong(!is_harmless(PyDict_GetItem(globals, SLIPSTREAM_NAME("defaultaction"))));
}

// After those four, it takes the file's name and the module's globals.
PyObject* give_warning(PyObject* /*self*/, PyObject* const* warning, Py_ssize_t /*count*/) {
  const Ref empty = Ref::steal(PyDict_New());
  const Ref registry = Ref::borrow(
      empty ? PyDict_SetDefault(warning[5], SLIPSTREAM_NAME("__warningregistry__"), empty.get())
            : nullptr);
  const auto line = static_cast<int>(PyLong_AsLong(warning[3]));
  if (!registry || PyErr_WarnExplicitObject(warning[1], warning[0], warning[4], line, warning[2],
                                            registry.get()) < 0) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

}  // namespace

Value* buffer_warning(Recorder& r, Value* message, Value* category) {
  static PyMethodDef definitions[] = {
      {"warning_is_error", _PyCFunction_CAST(warning_is_error), METH_FASTCALL, nullptr},
      {"give_warning", _PyCFunction_CAST(give_warning), METH_FASTCALL, nullptr}};
  static PyObject* const is_error = PyCFunction_New(&definitions[0], nullptr);
  static PyObject* const give = PyCFunction_New(&definitions[1], nullptr);

  const Frame& frame = *r.frame();
  PyCodeObject* code = frame.code->code();
  Value* module = r.find(frame.globals, SLIPSTREAM_NAME("__name__"));
  if (r.name(message) == nullptr || !category->is_class() || module == nullptr ||
      r.name(module) == nullptr) {
    return r.unsupported("warning", category);
  }
  Value* line = r.integer(PyCode_Addr2Line(code, 2 * frame.current->unit));
  Value* answer = r.query(is_error, {message, category, module, line});
  if (answer == nullptr || answer->is_true()) return r.refuse(Reason::Raised, "a warning");
  Value* giver = r.constant(give);
  // No read of the program's can depend on it, so it is not counted as a store that was made.
  r.stores().push_back({.operands = {giver, message, category, module, line,
                                     r.constant(code->co_filename), frame.globals}});
  return giver;
}

}  // namespace slipstream::record
