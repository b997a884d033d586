// Reads of built-in objects that have no public API, or a different one in each version. None of
// them runs Python code, and the results are borrowed.
#pragma once

#include <Python.h>

#include <cstddef>

namespace slipstream::cpython {

// Changes whenever the type or one of its bases does. Zero promises nothing.
inline unsigned type_version(PyTypeObject* type) {
  constexpr bool kTagIsAlwaysValid = PY_VERSION_HEX >= 0x030D0000;
  const bool valid = kTagIsAlwaysValid || PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG);
  return valid ? type->tp_version_tag : 0;
}

#if PY_VERSION_HEX >= 0x030C0000
inline constexpr std::size_t kTypeParametersOffset = offsetof(PyFunctionObject, func_typeparams);
#else
inline constexpr std::size_t kTypeParametersOffset = 0;  // functions have no `__type_params__`
#endif

// From Python 3.14 a function's annotations are computed when first read, by its `__annotate__`.
#if PY_VERSION_HEX >= 0x030E0000
inline constexpr std::size_t kAnnotateOffset = offsetof(PyFunctionObject, func_annotate);
#else
inline constexpr std::size_t kAnnotateOffset = 0;
#endif

// Whether a `functools.partial` that is read from a class binds as a function does.
inline constexpr bool kPartialsBind = PY_VERSION_HEX >= 0x030E0000;
// Whether making a tuple of an iterable asks for its length.
inline constexpr bool kTuplesAskLength = PY_VERSION_HEX < 0x030E0000;

// What a new function of this code has as its `__doc__`.
PyObject* docstring(PyCodeObject* code);

// Whether it is the type of `int | str`.
bool is_union_type(PyTypeObject* type);

PyObject* type_dict(PyTypeObject* type);

// Finds `name` along the MRO of `type`; if `after` is given, only past that class, as super does.
PyObject* type_lookup(PyTypeObject* type, PyTypeObject* after, PyObject* name);

inline bool has_instance_dict(PyTypeObject* type) {
  return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
}

// The object's `__dict__`, or null if it has none yet.
PyObject* existing_instance_dict(PyObject* object);
// The same, made if need be. Null only if memory runs out.
PyObject* instance_dict(PyObject* object);

// The object pointer that lies `offset` bytes into an object.
inline PyObject*& field_at(PyObject* object, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

struct ObjectMember {
  Py_ssize_t offset = 0;
  bool null_is_none = false;  // otherwise a null is an AttributeError
  bool writable = false;
};
// False if the member descriptor is for a C number or string.
bool object_member(PyObject* descriptor, ObjectMember& member);

// Writes the keys and values of a dict in turn, in iteration order, or the members of a set.
// False if that cannot be done without running Python code.
bool list_entries(PyObject* container, PyObject** out);

// The parts of a `functools.lru_cache` wrapper.
struct LruCache {
  static constexpr Py_ssize_t kResultOffset = sizeof(PyObject) + (4 * sizeof(void*));

  PyObject* entries = nullptr;       // a dict; null if the wrapper is not laid out as expected
  PyObject* keyword_mark = nullptr;  // in a key, it stands before the keywords
  bool typed = false;

  static LruCache of(PyObject* wrapper);
  // A bounded cache holds links, with the result at kResultOffset. An unbounded one holds results.
  static bool is_link(PyObject* entry);
  // Does to the cache what so many hits would: counts them, and makes the entry the most recent.
  static void note_hits(PyObject* wrapper, PyObject* key, Py_ssize_t hits);
};

}  // namespace slipstream::cpython
