#include "entry/loaded.h"

#include <cerrno>
#include <exception>
#include <memory>
#include <system_error>
#include <vector>

#include "bridge/numbers.h"
#include "bridge/torch_objects.h"
#include "cpython/lists.h"
#include "ir/compute.h"
#include "saved/errors.h"
#include "saved/program.h"

namespace slipstream::entry {
namespace {

using cpython::Ref;

constexpr const char* kCapsule = "slipstream.program";

// What no trace could have read stands as a device, which fits only an argument that is ignored.
c10::IValue given_from(PyObject* object, int depth) {
  const c10::Device other(c10::kCPU);
  if (bridge::is_plain_tensor(Py_TYPE(object))) return bridge::unwrap(object);
  if (object == Py_None) return {};
  if (const std::optional<ir::Number> number = bridge::to_number(object))
    return ir::to_ivalue(*number);
  if (PyUnicode_CheckExact(object)) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text == nullptr) PyErr_Clear();
    return text != nullptr ? c10::IValue(std::string(text, size)) : other;
  }
  if (depth == saved::Json::kMaxDepth) return other;
  if (PyDict_CheckExact(object)) {
    c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &item) != 0;) {
      const c10::IValue name = given_from(key, saved::Json::kMaxDepth);
      if (!name.isString()) return other;
      dict.insert(name, given_from(item, depth + 1));
    }
    return dict;
  }
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) return other;
  c10::impl::GenericList items(c10::AnyType::get());
  for (Py_ssize_t index = 0; index < Py_SIZE(object); ++index)
    items.push_back(given_from(PySequence_Fast_GET_ITEM(object, index), depth + 1));
  return PyList_Check(object) ? c10::IValue(items) : c10::ivalue::Tuple::create(items.vec());
}

Ref string_from(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size
  return Ref::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

Ref object_from(const c10::IValue& value) {
  if (value.isTensor()) return Ref::steal(bridge::wrap(value.toTensor()));
  if (const std::optional<ir::Number> number = ir::to_number(value))
    return Ref::steal(bridge::to_object(*number));
  if (value.isComplexDouble())
    return Ref::steal(
        PyComplex_FromDoubles(value.toComplexDouble().real(), value.toComplexDouble().imag()));
  if (value.isString()) return string_from(value.toStringRef());
  if (value.isList()) return cpython::list_of(value.toListRef(), object_from);
  if (value.isTuple()) {
    const Ref items = cpython::list_of(value.toTupleRef().elements(), object_from);
    return items ? Ref::steal(PyList_AsTuple(items.get())) : Ref();
  }
  if (!value.isGenericDict()) return Ref::borrow(Py_None);
  Ref dict = Ref::steal(PyDict_New());
  for (const auto& entry : value.toGenericDict()) {
    const Ref key = object_from(entry.key());
    const Ref item = object_from(entry.value());
    if (!dict || !key || !item || PyDict_SetItem(dict.get(), key.get(), item.get()) < 0) return {};
  }
  return dict;
}

// False with an error set.
template <class Work>
bool run_without_gil(PyObject* not_covered, const Work& work) {
  std::exception_ptr thrown;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    thrown = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (!thrown) return true;
  try {
    std::rethrow_exception(thrown);
  } catch (const saved::BadFile& error) {
    PyErr_SetObject(PyExc_ValueError, string_from(error.what()).get());
  } catch (const saved::NotCovered& error) {
    PyErr_SetObject(not_covered, string_from(error.what()).get());
  } catch (const std::system_error& error) {
    const Ref cause =
        Ref::steal(Py_BuildValue("iO", error.code().value(), string_from(error.what()).get()));
    if (cause) PyErr_SetObject(PyExc_OSError, cause.get());
  } catch (const std::exception&) {
    bridge::raise_in_python(thrown);
  }
  return false;
}

void free_program(PyObject* capsule) {
  delete static_cast<saved::Program*>(PyCapsule_GetPointer(capsule, kCapsule));
}

PyObject* load_program(PyObject* /*module*/, PyObject* args) {
  const char* path = nullptr;
  if (PyArg_ParseTuple(args, "y:load_program", &path) == 0) return nullptr;
  saved::Program* program = nullptr;
  if (!run_without_gil(nullptr, [&] { program = new saved::Program(path); })) return nullptr;
  PyObject* capsule = PyCapsule_New(program, kCapsule, free_program);
  if (capsule == nullptr) delete program;
  return capsule;
}

PyObject* call_program(PyObject* /*module*/, PyObject* args) {
  PyObject* capsule = nullptr;
  PyObject* arguments = nullptr;
  PyObject* not_covered = nullptr;
  if (PyArg_UnpackTuple(args, "call_program", 3, 3, &capsule, &arguments, &not_covered) == 0)
    return nullptr;
  auto* program = static_cast<saved::Program*>(PyCapsule_GetPointer(capsule, kCapsule));
  if (program == nullptr) return nullptr;
  const c10::IValue given = given_from(arguments, 0);
  c10::IValue result;
  return run_without_gil(not_covered, [&] { result = program->call(given); })
             ? object_from(result).release()
             : nullptr;
}

}  // namespace

PyMethodDef loading_functions[] = {
    {"load_program", load_program, METH_VARARGS, nullptr},
    {"call_program", call_program, METH_VARARGS, nullptr},
    {},
};

}  // namespace slipstream::entry
