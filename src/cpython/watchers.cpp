#include "cpython/watchers.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "cpython/ref.h"

namespace slipstream::cpython {
namespace {

WatchSupport support;

}  // namespace

#if PY_VERSION_HEX >= 0x030C0000

struct Watcher {
  struct Link {
    DictWatch* watch;
    std::size_t index;
  };

  static inline int id = -1;

  // Never destroyed, since dicts may die until the process ends. The GIL guards it.
  static std::unordered_multimap<PyObject*, Link>& links() {
    static auto* const all = new std::unordered_multimap<PyObject*, Link>;
    return *all;
  }

  // The interpreter calls this just before the change.
  static int on_event(PyDict_WatchEvent event, PyObject* dict, PyObject* /*key*/,
                      PyObject* /*value*/) {
    const auto [first, end] = links().equal_range(dict);
    if (first == end) return 0;
    for (auto entry = first; entry != end; ++entry) {
      entry->second.watch->fired_ = true;
      entry->second.watch->dicts_[entry->second.index] = nullptr;
    }
    links().erase(first, end);
    if (event != PyDict_EVENT_DEALLOCATED) PyDict_Unwatch(id, dict);
    return 0;
  }

  static bool claim() {
    id = PyDict_AddWatcher(on_event);
    return id >= 0;
  }
};

std::uint64_t dict_changes() { return 0; }

bool watchers_are_alive() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() == 0;
#else
  return _Py_IsFinalizing() == 0;
#endif
}

const void* DictWatch::add(PyObject* dict) {
  Watcher::links().emplace(dict, Watcher::Link{this, dicts_.size()});
  dicts_.push_back(dict);
  PyDict_Watch(Watcher::id, dict);
  return nullptr;
}

void DictWatch::clear() {
  for (PyObject* dict : dicts_) {
    if (dict == nullptr) continue;
    const auto [first, end] = Watcher::links().equal_range(dict);
    Watcher::links().erase(
        std::find_if(first, end, [&](const auto& entry) { return entry.second.watch == this; }));
    if (!Watcher::links().contains(dict) && watchers_are_alive()) PyDict_Unwatch(Watcher::id, dict);
  }
  dicts_.clear();
  fired_ = false;
}

#else

struct Watcher {
  static bool claim() { return true; }
};

bool watchers_are_alive() { return true; }

// All tags come from one private counter, which a change to a dict of our own shows.
std::uint64_t dict_changes() {
  static PyObject* const probe = PyDict_New();
  static std::uint64_t own_changes = 0;
  PyObject* other_value = ++own_changes % 2 != 0 ? Py_True : Py_False;
  if (probe == nullptr || PyDict_SetItem(probe, SLIPSTREAM_NAME("probe"), other_value) < 0) {
    PyErr_Clear();
    return ~own_changes;
  }
  return as<PyDictObject>(probe)->ma_version_tag - own_changes;
}

const void* DictWatch::add(PyObject* dict) {
  dicts_.push_back(dict);
  return &as<PyDictObject>(dict)->ma_version_tag;
}

void DictWatch::clear() { dicts_.clear(); }

#endif

namespace {

// Each probe is a dict, and a function that changes it. Several rounds let the interpreter
// specialise the function's store.
constexpr int kRounds = 24;
constexpr const char* kProbes = R"(
class Thing:
    pass

def attribute_probes(own_dict):
    thing = Thing()
    if own_dict:
        thing.__dict__ = {}
    thing.value = None
    def assign(n):
        Thing().value = n
        thing.value = n
    def add_or_delete(n):
        delattr(thing, "extra") if n % 2 else setattr(thing, "extra", n)
    return [(vars(thing), assign), (vars(thing), add_or_delete)]

def set_item(n):
    plain["value"] = n

def set_global(n):
    global value
    value = n

plain = {}
items = [(plain, set_item), (globals(), set_global), *attribute_probes(True)]
attributes = attribute_probes(False)
)";

std::uint64_t tag_at(const void* address) {
  std::uint64_t tag = 0;
  if (address != nullptr) std::memcpy(&tag, address, sizeof tag);
  return tag;
}

bool notices(PyObject* dict, PyObject* change) {
  for (int round = 0; round < kRounds; ++round) {
    DictWatch watch;
    const void* tag = watch.add(dict);
    const std::uint64_t before = tag_at(tag);
    if (!Ref::steal(PyObject_CallFunction(change, "i", round))) return false;
    if (!watch.fired() && tag_at(tag) == before) return false;
  }
  return true;
}

bool notices_all(PyObject* scope, const char* name) {
  PyObject* probes = PyDict_GetItemString(scope, name);
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(probes); ++index) {
    PyObject* probe = PyList_GET_ITEM(probes, index);
    if (!notices(PyTuple_GET_ITEM(probe, 0), PyTuple_GET_ITEM(probe, 1))) return false;
  }
  return true;
}

}  // namespace

void load_watchers() {
  const Ref scope = Ref::steal(Py_BuildValue("{ss}", "__name__", "slipstream"));
  if (scope && Watcher::claim() &&
      Ref::steal(PyRun_String(kProbes, Py_file_input, scope.get(), scope.get()))) {
    support.items = notices_all(scope.get(), "items");
    support.attributes = support.items && notices_all(scope.get(), "attributes");
  }
  PyErr_Clear();
}

PyObject** instance_dict_pointer(PyObject* object) {
  const PausedCollector no_finalisers;
  return _PyObject_GetDictPtr(object);
}

WatchSupport watch_support() { return support; }

bool can_watch(PyObject* dict) {
  return as<PyDictObject>(dict)->ma_values != nullptr ? support.attributes : support.items;
}

}  // namespace slipstream::cpython
