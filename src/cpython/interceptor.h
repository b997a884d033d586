// Takes over the calls of Python functions on one thread, through the frame evaluation hook
// (PEP 523). The hook slows every call in the process, so it is installed only while it is needed.
#pragma once

#include <Python.h>

namespace slipstream::cpython {

class Interceptor {
 public:
  // While it lives, this thread's calls are offered to `interceptor`, or with null, to nobody.
  class Scope {
   public:
    // The first call is not offered, if it is one of the function `exempt`.
    explicit Scope(Interceptor* interceptor, PyObject* exempt = nullptr);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    PyInterpreterState* interpreter_;
    Interceptor* outer_;
  };

  // On any thread.
  static bool is_in_use() { return threads != 0; }
  static bool is_in_use_here();

  // Ends every Scope early. For the child of a fork, which may never leave them.
  static void after_fork();

  // It must run no Python code. Generators, coroutines and class bodies are not offered.
  virtual bool wants(PyFunctionObject* function) = 0;
  // Stands for that call. Nothing is offered meanwhile, unless it opens a Scope.
  virtual PyObject* call(PyObject* function, PyObject* const* args, Py_ssize_t positional,
                         PyObject* keyword_names) = 0;

 protected:
  ~Interceptor() = default;

  // Ends this thread's innermost Scope early.
  static void stand_down();

 private:
  friend struct FrameHook;

  static inline int threads = 0;  // the GIL guards it
};

}  // namespace slipstream::cpython
