// The functions of one compiled callable that have caches of their own: those at which its traces
// are cut, and those that a call makes while it stays in CPython, as a generation loop does.
#pragma once

#include <Python.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <vector>

#include "cpython/interceptor.h"
#include "entry/cache.h"
#include "entry/orphans.h"

namespace slipstream::entry {

class Callees final : private cpython::Interceptor {
 public:
  struct Callee {
    cpython::Ref code;
    std::unique_ptr<Cache> cache;
  };

  // While it lives, the calls of Python functions are captured, but for the first of `target`.
  class Watch {
   public:
    Watch(Callees& callees, PyObject* target);

   private:
    Scope scope_;
  };

  // The options must outlive it.
  explicit Callees(const Options& options);

  // Whether a callee could be captured, where its caller was not for this reason.
  static bool may_help(trace::Reason reason);
  [[nodiscard]] bool affords_hook() const;

  // The cache of a function or a method. Null for any other callable, or if there is no room.
  Cache* part_for(PyObject* callee);
  static PyObject* call_part(const guards::Call& call, Visit& visit);

  // Forgets the functions that have this code. It may run Python code.
  void drop(const Objects& orphans);

  // In the order of their first calls.
  [[nodiscard]] const std::vector<Callee>& all() const { return callees_; }
  int traverse(visitproc visit, void* arg) const;

  Account account;
  trace::Cuts cuts;
  std::shared_ptr<runtime::Freezer> freezer;
  Time eager_of_callees = 0;  // of all the calls that the hook has found

 private:
  bool wants(PyFunctionObject* function) override;
  PyObject* call(PyObject* function, PyObject* const* args, Py_ssize_t positional,
                 PyObject* keyword_names) override;

  struct Known {
    Cache* cache = nullptr;
    bool is_idle = false;  // the hook leaves it alone
  };

  const Options& options_;
  std::vector<Callee> callees_;
  ska::flat_hash_map<PyObject*, Known> known_;  // by code
};

}  // namespace slipstream::entry
