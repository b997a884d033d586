// An owned reference to a Python object. It must be destroyed with the GIL held.
#pragma once

#include <Python.h>

#include <string>
#include <utility>

namespace slipstream::cpython {

class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref steal(PyObject* object) { return Ref(object); }
  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }

  [[nodiscard]] PyObject* get() const { return object_; }
  [[nodiscard]] PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject* object) : object_(object) {}

  PyObject* object_ = nullptr;
};

// Keeps the collector, and so every finaliser, from running in a scope that allocates.
class PausedCollector {
 public:
  PausedCollector() : was_enabled_(PyGC_Disable() != 0) {}
  PausedCollector(const PausedCollector&) = delete;
  PausedCollector& operator=(const PausedCollector&) = delete;
  ~PausedCollector() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_;
};

template <class Struct>
PyObject* as_object(Struct* object) {
  return reinterpret_cast<PyObject*>(object);
}

template <class Struct>
Struct* as(PyObject* object) {
  return reinterpret_cast<Struct*>(object);
}

// A str as UTF-8, for messages. It never fails.
inline std::string text(PyObject* string) {
  const char* utf8 = string != nullptr ? PyUnicode_AsUTF8(string) : nullptr;
  if (utf8 != nullptr) return utf8;
  PyErr_Clear();
  return "?";
}

}  // namespace slipstream::cpython

// An interned str that lives as long as the process.
#define SLIPSTREAM_NAME(literal)                                           \
  ([] {                                                                    \
    static PyObject* const interned = PyUnicode_InternFromString(literal); \
    return interned;                                                       \
  }())
