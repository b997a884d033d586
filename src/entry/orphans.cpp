// This is the collector's method, on the few objects around the definitions: one that has more
// references than those objects and the traces account for is alive, and so is all that it reaches.
#include "entry/orphans.h"

#include <deque>
#include <unordered_map>
#include <vector>

#include "cpython/ref.h"
#include "entry/wrappers.h"

namespace slipstream::entry {
namespace {

// From a class, that reaches the cell through which its methods refer to it.
constexpr int kDepth = 5;
constexpr Py_ssize_t kReferencesToHub = 32;
constexpr std::size_t kMostObjects = 20'000;

int collect(PyObject* object, void* found) {
  static_cast<std::vector<PyObject*>*>(found)->push_back(object);
  return 0;
}

std::vector<PyObject*> referents(PyObject* object) {
  std::vector<PyObject*> found;
  if (PyObject_IS_GC(object) != 0) Py_TYPE(object)->tp_traverse(object, collect, &found);
  return found;
}

// Whether it is very likely alive, and leads to much else.
bool is_hub(PyObject* object) {
  if (PyType_Check(object)) return !is_definition(object) || Py_REFCNT(object) > kReferencesToHub;
  return PyModule_Check(object) || PyObject_TypeCheck(object, &compiled_type) ||
         (PyDict_CheckExact(object) &&
          PyDict_GetItem(object, SLIPSTREAM_NAME("__spec__")) != nullptr);
}

// With an item for each reference.
std::vector<PyObject*> held_by_traces() {
  std::vector<PyObject*> direct;
  traverse_caches(collect, &direct);
  std::vector<PyObject*> all;
  for (PyObject* object : direct) {
    for (PyObject* item : PyList_CheckExact(object) ? referents(object) : std::vector{object})
      all.push_back(item);
  }
  return all;
}

}  // namespace

Objects find_orphans(const Objects& definitions) {
  struct Met {
    Py_ssize_t unexplained = 0;
    std::vector<PyObject*> referents;
  };
  std::unordered_map<PyObject*, Met> met;
  std::deque<std::pair<PyObject*, int>> pending;
  const auto meet = [&](PyObject* object, int depth) {
    if (met.try_emplace(object, Py_REFCNT(object)).second) pending.emplace_back(object, depth);
  };
  for (PyObject* definition : definitions) meet(definition, 0);
  const std::vector<PyObject*> held = held_by_traces();
  for (PyObject* object : held) {
    if (PyDict_CheckExact(object) && !is_hub(object)) meet(object, 0);  // globals that `exec` had
  }
  for (; !pending.empty() && met.size() < kMostObjects; pending.pop_front()) {
    const auto [object, depth] = pending.front();
    if (depth > kDepth) break;
    met[object].referents = referents(object);
    for (PyObject* next : met[object].referents) {
      if (!met.contains(next) && !is_hub(next)) meet(next, depth + 1);
    }
  }

  const auto explain = [&](PyObject* object) {
    if (const auto found = met.find(object); found != met.end()) --found->second.unexplained;
  };
  for (PyObject* object : held) explain(object);
  // NOLINTBEGIN(bugprone-nondeterministic-pointer-iteration-order): any order gives the same set.
  for (const auto& [object, each] : met) {
    for (PyObject* next : each.referents) explain(next);
  }
  std::vector<PyObject*> alive;
  for (const auto& [object, each] : met) {
    if (each.unexplained != 0) alive.push_back(object);
  }
  // NOLINTEND(bugprone-nondeterministic-pointer-iteration-order)
  while (!alive.empty()) {
    auto node = met.extract(alive.back());
    alive.pop_back();
    if (node)
      alive.insert(alive.end(), node.mapped().referents.begin(), node.mapped().referents.end());
  }
  Objects orphans = definitions;
  std::erase_if(orphans, [&](PyObject* definition) { return !met.contains(definition); });
  return orphans;
}

}  // namespace slipstream::entry
