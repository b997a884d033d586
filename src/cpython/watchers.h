// Tells whether dicts have changed without reading them: by watchers from Python 3.12, and by
// version tags before.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace slipstream::cpython {

// What the self-test found that this interpreter reports.
struct WatchSupport {
  bool items = false;       // changes to ordinary dicts
  bool attributes = false;  // changes to the dicts that share their keys with a class
};

// Claims a watcher, if one is free, and tests it. Call it once. It leaves no error set.
void load_watchers();
WatchSupport watch_support();

// Whether changes to this dict are reported.
bool can_watch(PyObject* dict);

// False once the interpreter is shutting down, when it may drop its watchers unannounced.
bool watchers_are_alive();

// With version tags, a count that moves whenever any dict in the process is made or changed. With
// watchers, zero.
std::uint64_t dict_changes();

// Where the object keeps its `__dict__`, whose replacement no watcher sees. Null if it has none.
PyObject** instance_dict_pointer(PyObject* object);

// A set of dicts, which it does not keep alive.
class DictWatch {
 public:
  DictWatch() = default;
  DictWatch(const DictWatch&) = delete;
  DictWatch& operator=(const DictWatch&) = delete;
  ~DictWatch() { clear(); }

  // With version tags, gives the address of a word that changes whenever the dict does, and that
  // no later dict at this address will repeat. With watchers gives null, and `fired` tells.
  const void* add(PyObject* dict);
  void clear();

  // Whether any of them, or the one that was added as number `index`, has changed or died.
  [[nodiscard]] bool fired() const { return fired_; }
  [[nodiscard]] bool fired(std::size_t index) const { return dicts_[index] == nullptr; }

 private:
  friend struct Watcher;

  std::vector<PyObject*> dicts_;
  bool fired_ = false;
};

}  // namespace slipstream::cpython
