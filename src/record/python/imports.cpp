// Import statements, for modules that are already loaded.
#include "record/python/protocols.h"

namespace slipstream::record {

using cpython::Ref;

namespace {

// That of the frame's module, which says so twice. CPython warns if the two differ.
Coroutine package_of(Recorder& r, Frame& frame) {
  Value* package = r.find(frame.globals, SLIPSTREAM_NAME("__package__"));
  Value* spec = r.find(frame.globals, SLIPSTREAM_NAME("__spec__"));
  if (package == nullptr) package = r.none();
  if (spec == nullptr || spec->is_none()) co_return package;
  Value* parent = co_await get_attribute(r, spec, SLIPSTREAM_NAME("parent"));
  const bool agree = package->is_none() || r.name(package) == r.name(parent);
  co_return agree ? parent : r.refuse(Reason::Import, "a module with two packages");
}

// Null, with the recording refused, if the name cannot be resolved.
PyObject* absolute_name(Recorder& r, Value* package, PyObject* name, Py_ssize_t level) {
  std::string path = r.name(package) != nullptr ? cpython::text(package->real) : "";
  for (; level > 1 && !path.empty(); --level) {
    const std::size_t dot = path.rfind('.');
    path.resize(dot == std::string::npos ? 0 : dot);
  }
  if (path.empty()) {
    r.refuse(Reason::Import, "a relative import outside a package");
    return nullptr;
  }
  if (PyUnicode_GET_LENGTH(name) != 0) path += "." + cpython::text(name);
  Value* text = r.adopt(Ref::steal(PyUnicode_FromString(path.c_str())));
  return text != nullptr ? text->real : nullptr;
}

bool is_standard_import(Value* function) {
  return function != nullptr && function->real != nullptr && PyCFunction_Check(function->real) &&
         std::string_view(cpython::as<PyCFunctionObject>(function->real)->m_ml->ml_name) ==
             "__import__";
}

}  // namespace

Value* loaded_module(Recorder& r, PyObject* name) {
  Value* module = r.find(r.load_global(PyImport_GetModuleDict()), name);
  if (module != nullptr && !module->is_none()) return module;
  return r.refuse(Reason::Import, cpython::text(name));
}

Coroutine import_name(Recorder& r, Frame& frame, PyObject* name, Value* level, Value* from_list) {
  Value* builtins = r.field(frame.function, offsetof(PyFunctionObject, func_builtins));
  Value* importer = r.find(builtins, SLIPSTREAM_NAME("__import__"));
  if (!is_standard_import(importer)) co_return r.refuse(Reason::Import, "__import__ is replaced");
  PyObject* full_name = name;
  if (const Py_ssize_t dots = r.index(level).value_or(0); dots != 0) {
    Value* package = co_await package_of(r, frame);
    full_name = absolute_name(r, package, name, dots);
  }
  Value* module = full_name != nullptr ? loaded_module(r, full_name) : nullptr;
  if (module == nullptr) co_return nullptr;
  if (from_list->is_none()) {  // `import a.b` gives `a`
    const Py_ssize_t dot = PyUnicode_FindChar(name, '.', 0, PyUnicode_GET_LENGTH(name), 1);
    if (dot < 0) co_return module;
    Value* first = co_await Coroutine(r.adopt(Ref::steal(PyUnicode_Substring(name, 0, dot))));
    co_return loaded_module(r, first->real);
  }
  Value* path = co_await find_attribute(r, module, SLIPSTREAM_NAME("__path__"));
  if (path == r.nothing()) co_return module;
  Value* importlib = co_await Coroutine(loaded_module(r, SLIPSTREAM_NAME("_frozen_importlib")));
  co_return co_await call_method(r, importlib, SLIPSTREAM_NAME("_handle_fromlist"),
                                 args(module, from_list, importer));
}

Coroutine import_from(Recorder& r, Value* module, PyObject* name) {
  Value* value = co_await find_attribute(r, module, name);
  co_return value != r.nothing() ? value : r.refuse(Reason::Import, cpython::text(name));
}

}  // namespace slipstream::record
