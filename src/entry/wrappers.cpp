#include "entry/wrappers.h"

#include <structmember.h>

#include <exception>
#include <optional>
#include <unordered_set>

#include "bridge/exceptions.h"
#include "bridge/torch_objects.h"
#include "cpython/interceptor.h"
#include "cpython/observer.h"

namespace slipstream::entry {

using cpython::as;
using cpython::as_object;
using cpython::Ref;

namespace {

struct Wrapper {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* target;  // never changes, so a recording may read through it
  // For a method, its function with the same treatment. In the dict, `wraps` would copy it.
  PyObject* function;
  PyObject* dict;
  PyObject* weak_references;
  std::shared_ptr<Cache>* cache;  // null for a disabled callable
};

// Never destroyed, since callables may die during the interpreter's shutdown.
std::unordered_set<Wrapper*>& all_compiled() {
  static auto* const all = new std::unordered_set<Wrapper*>;
  return *all;
}

PyObject* call_disabled(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names) {
  if (Py_EnterRecursiveCall(" in a slipstream callable") != 0) return nullptr;
  std::optional<cpython::Interceptor::Scope> unhooked;
  if (cpython::Interceptor::is_in_use()) unhooked.emplace(nullptr);
  PyObject* result = PyObject_Vectorcall(as<Wrapper>(self)->target, args, count, names);
  Py_LeaveRecursiveCall();
  return result;
}

PyObject* call_compiled(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names) {
  // The recording in progress takes this call in.
  if (cpython::Observer::current() != nullptr) return call_disabled(self, args, count, names);
  if (Py_EnterRecursiveCall(" in a slipstream callable") != 0) return nullptr;
  std::optional<cpython::Interceptor::Scope> unhooked;
  if (cpython::Interceptor::is_in_use()) unhooked.emplace(nullptr);
  PyObject* result = nullptr;
  try {
    const std::shared_ptr<Cache> cache = *as<Wrapper>(self)->cache;
    result = cache->call({.target = as<Wrapper>(self)->target,
                          .args = args,
                          .positional = PyVectorcall_NARGS(count),
                          .keyword_names = names,
                          .state = bridge::ThreadState::current()});
  } catch (const std::exception&) {
    ++bridge::cpp_exceptions;
    bridge::raise_in_python(std::current_exception());
  }
  Py_LeaveRecursiveCall();
  return result;
}

// A caller whose callees are being captured may take in all of the method.
PyObject* call_method(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names) {
  return cpython::Interceptor::is_in_use_here()
             ? PyObject_Vectorcall(as<Wrapper>(self)->target, args, count, names)
             : call_compiled(self, args, count, names);
}

Wrapper* allocate(PyTypeObject* type, PyObject* target, vectorcallfunc vectorcall) {
  if (PyCallable_Check(target) == 0) {
    PyErr_Format(PyExc_TypeError, "expected a callable, not %s", Py_TYPE(target)->tp_name);
    return nullptr;
  }
  auto* self = as<Wrapper>(type->tp_alloc(type, 0));
  if (self == nullptr) return nullptr;
  self->vectorcall = vectorcall;
  self->target = Py_NewRef(target);
  return self;
}

PyObject* new_compiled(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"",         "",           "fullgraph",
                                "dynamic",  "backend",    "only_forwards",
                                "freezing", "recomputes", nullptr};
  PyObject* target = nullptr;
  PyObject* reduce = nullptr;
  int fullgraph = 0;
  int only_forwards = 0;
  int freezing = 0;
  int recomputes = 0;
  PyObject* dynamic = Py_None;
  PyObject* backend = Py_None;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "OO|$pOOppp:Compiled", const_cast<char**>(names),
                                  &target, &reduce, &fullgraph, &dynamic, &backend, &only_forwards,
                                  &freezing, &recomputes) == 0) {
    return nullptr;
  }
  Wrapper* self = allocate(type, target, only_forwards != 0 ? call_method : call_compiled);
  if (self == nullptr) return nullptr;
  Options options{.fullgraph = fullgraph != 0,
                  .only_forwards = only_forwards != 0,
                  .freezing = freezing != 0,
                  .recomputes = recomputes != 0,
                  .reduce = Ref::borrow(reduce)};
  if (dynamic != Py_None) options.dynamic = dynamic == Py_True;
  if (backend != Py_None) options.backend = Ref::borrow(backend);
  self->cache = new std::shared_ptr(std::make_shared<Cache>(options));
  all_compiled().insert(self);
  return as_object(self);
}

PyObject* new_disabled(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"", nullptr};
  PyObject* target = nullptr;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "O:Disabled", const_cast<char**>(names),
                                  &target) == 0) {
    return nullptr;
  }
  return as_object(allocate(type, target, call_disabled));
}

// The old cache is the caller's to drop: that may run finalisers, which may call this callable.
std::shared_ptr<Cache> renew(Wrapper* self) {
  return std::exchange(*self->cache, std::make_shared<Cache>((*self->cache)->options()));
}

int traverse(PyObject* object, visitproc visit, void* arg) {
  const Wrapper* self = as<Wrapper>(object);
  Py_VISIT(self->target);
  Py_VISIT(self->function);
  Py_VISIT(self->dict);
  return self->cache != nullptr ? (*self->cache)->traverse(visit, arg) : 0;
}

// The target stays: it is older than the wrapper, so any cycle also runs through something mutable.
int clear(PyObject* object) {
  auto* self = as<Wrapper>(object);
  Py_CLEAR(self->function);
  Py_CLEAR(self->dict);
  if (self->cache != nullptr) renew(self);
  return 0;
}

void deallocate(PyObject* object) {
  auto* self = as<Wrapper>(object);
  PyObject_GC_UnTrack(object);
  all_compiled().erase(self);
  if (self->weak_references != nullptr) PyObject_ClearWeakRefs(object);
  delete self->cache;
  Py_XDECREF(self->function);
  Py_XDECREF(self->dict);
  Py_XDECREF(self->target);
  Py_TYPE(object)->tp_free(object);
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject* /*owner*/) {
  return instance == nullptr || instance == Py_None ? Py_NewRef(self)
                                                    : PyMethod_New(self, instance);
}

// What it lacks is the target's: a function's `__code__`, or the state of a callable object.
PyObject* get_attribute(PyObject* self, PyObject* name) {
  PyObject* own = PyObject_GenericGetAttr(self, name);
  if (own != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return own;
  PyErr_Clear();
  return PyObject_GetAttr(as<Wrapper>(self)->target, name);
}

// A function's attributes are labels, apart from those that decide how it runs.
bool is_targets(const Wrapper* self, PyObject* name) {
  if (_PyType_Lookup(Py_TYPE(self), name) != nullptr ||
      (self->dict != nullptr && PyDict_GetItem(self->dict, name) != nullptr)) {
    return false;
  }
  if (!PyFunction_Check(self->target) && !PyMethod_Check(self->target)) return true;
  return name == SLIPSTREAM_NAME("__code__") || name == SLIPSTREAM_NAME("__defaults__") ||
         name == SLIPSTREAM_NAME("__kwdefaults__");
}

int set_attribute(PyObject* self, PyObject* name, PyObject* value) {
  return is_targets(as<Wrapper>(self), name)
             ? PyObject_SetAttr(as<Wrapper>(self)->target, name, value)
             : PyObject_GenericSetAttr(self, name, value);
}

PyObject* represent(PyObject* object) {
  const Wrapper* self = as<Wrapper>(object);
  return PyUnicode_FromFormat("<%s %R>", self->cache != nullptr ? "compiled" : "disabled",
                              self->target);
}

// The name under which a decorator left it in its module, or null.
Ref global_name(PyObject* self) {
  const Ref module = Ref::steal(PyObject_GetAttrString(self, "__module__"));
  Ref name = Ref::steal(module ? PyObject_GetAttrString(self, "__qualname__") : nullptr);
  const Ref path = Ref::steal(name ? PyObject_CallMethod(name.get(), "split", "s", ".") : nullptr);
  Ref found =
      Ref::steal(path && PyList_Check(path.get()) ? PyImport_GetModule(module.get()) : nullptr);
  for (Py_ssize_t i = 0; found && i < PyList_GET_SIZE(path.get()); ++i) {
    found = Ref::steal(PyObject_GetAttr(found.get(), PyList_GET_ITEM(path.get(), i)));
  }
  PyErr_Clear();
  return found.get() == self ? name : Ref();
}

PyObject* reduce(PyObject* object, PyObject* /*unused*/) {
  if (Ref name = global_name(object)) return name.release();
  const Wrapper* self = as<Wrapper>(object);
  if (self->cache != nullptr)
    return PyObject_CallOneArg((*self->cache)->options().reduce.get(), self->target);
  const Ref package = Ref::steal(PyImport_ImportModule("slipstream"));
  if (!package) return nullptr;
  return Py_BuildValue("N(O)", PyObject_GetAttrString(package.get(), "disable"), self->target);
}

PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS, nullptr}, {}};
PyMemberDef members[] = {{"__func__", T_OBJECT_EX, offsetof(Wrapper, function)}, {}};
PyGetSetDef attributes[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict}, {}};

bool ready(PyTypeObject& type, const char* name, newfunc make) {
  type.tp_name = name;
  type.tp_basicsize = sizeof(Wrapper);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(Wrapper, vectorcall);
  type.tp_dictoffset = offsetof(Wrapper, dict);
  type.tp_weaklistoffset = offsetof(Wrapper, weak_references);
  type.tp_new = make;
  type.tp_call = PyVectorcall_Call;
  type.tp_getattro = get_attribute;
  type.tp_setattro = set_attribute;
  type.tp_repr = represent;
  type.tp_traverse = traverse;
  type.tp_clear = clear;
  type.tp_dealloc = deallocate;
  type.tp_methods = methods;
  type.tp_members = members;
  type.tp_getset = attributes;
  return PyType_Ready(&type) == 0;
}

bool ready_to_bind(PyTypeObject& type, const char* name, PyTypeObject& base) {
  type.tp_name = name;
  type.tp_base = &base;
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR;
  type.tp_descr_get = bind;
  return PyType_Ready(&type) == 0;
}

}  // namespace

PyTypeObject compiled_type = {PyVarObject_HEAD_INIT(nullptr, 0)};
PyTypeObject disabled_type = {PyVarObject_HEAD_INIT(nullptr, 0)};
PyTypeObject compiled_function_type = {PyVarObject_HEAD_INIT(nullptr, 0)};
PyTypeObject disabled_function_type = {PyVarObject_HEAD_INIT(nullptr, 0)};

bool load_wrappers(record::Wrappers& wrappers) {
  wrappers = {&compiled_type, &disabled_type, offsetof(Wrapper, target), wrappers.module};
  return ready(compiled_type, "slipstream._core.Compiled", new_compiled) &&
         ready(disabled_type, "slipstream._core.Disabled", new_disabled) &&
         ready_to_bind(compiled_function_type, "slipstream._core.CompiledFunction",
                       compiled_type) &&
         ready_to_bind(disabled_function_type, "slipstream._core.DisabledFunction", disabled_type);
}

std::shared_ptr<Cache> cache_of(PyObject* compiled) { return *as<Wrapper>(compiled)->cache; }

void traverse_caches(visitproc visit, void* arg) {
  for (const Wrapper* compiled : all_compiled()) (*compiled->cache)->traverse(visit, arg);
}

PyObject* target_of(PyObject* compiled) { return as<Wrapper>(compiled)->target; }

void reset_caches() {
  std::vector<std::shared_ptr<Cache>> retired;
  for (Wrapper* compiled : all_compiled()) retired.push_back(renew(compiled));
}

}  // namespace slipstream::entry
