// A call that must stay in CPython, such as a generation loop, still has its callees captured. Each
// function that it calls gets a cache of its own, for as long as that pays.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cpython/interceptor.h"
#include "entry/cache.h"

namespace slipstream::entry {

class Callees final : private cpython::Interceptor {
 public:
  struct Callee {
    cpython::Ref code;
    std::unique_ptr<Cache> cache;
    bool dropped = false;  // it is no longer offered to its cache
  };

  // While it lives, the callees of a call of `target` are captured.
  class Watch {
   public:
    Watch(Callees& callees, PyObject* target, bool is_outermost);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Callees* judged_;
    Scope scope_;
  };

  // The options must outlive it.
  explicit Callees(const Options& options) : options_(options) {}

  // Whether a callee could be captured, where its caller was not for this reason.
  static bool may_help(trace::Reason reason);
  // False for the rest of a call in which the hook has cost too much, and for good after several
  // in which it cost more than it saved.
  [[nodiscard]] bool pays() const;

  // In the order of their first calls.
  [[nodiscard]] const std::vector<Callee>& all() const { return callees_; }

 private:
  bool wants(PyFunctionObject* function) override;
  PyObject* call(PyObject* function, PyObject* const* args, Py_ssize_t positional,
                 PyObject* keyword_names) override;
  void judge(Callee& callee, bool replayed);

  const Options& options_;
  std::vector<Callee> callees_;
  std::unordered_map<PyObject*, std::size_t> index_of_code_;
  std::int64_t balance_ = 0;  // nanoseconds saved in the present outermost call, roughly
  int losing_calls_ = 0;      // in a row
};

}  // namespace slipstream::entry
