#include "cpython/objects.h"

#include <structmember.h>

#include <string_view>

#include "cpython/ref.h"

#if PY_VERSION_HEX >= 0x030D0000
// Still exported, but declared only in the private headers.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" PyAPI_FUNC(int) _PySet_NextEntry(PyObject*, Py_ssize_t*, PyObject**, Py_hash_t*);
#endif

namespace slipstream::cpython {
namespace {

// An OrderedDict keeps its own order, and its iterator hashes each key.
bool list_ordered_entries(PyObject* dict, PyObject** out) {
  PyObject* key = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, nullptr) != 0;) {
    if (!PyUnicode_CheckExact(key) && !PyLong_CheckExact(key)) return false;
  }
  const PausedCollector no_finalisers;
  const Ref keys = Ref::steal(PyODict_Type.tp_iter(dict));
  for (Py_ssize_t left = PyDict_GET_SIZE(dict); left > 0; --left) {
    const Ref next = Ref::steal(keys ? PyIter_Next(keys.get()) : nullptr);
    PyObject* value = next ? PyDict_GetItemWithError(dict, next.get()) : nullptr;
    if (value == nullptr) {
      PyErr_Clear();
      return false;
    }
    *out++ = next.get();
    *out++ = value;
  }
  return true;
}

// The entries of a bounded `lru_cache` form a ring, from the least recent to the most.
struct CacheLink {
  PyObject head;
  CacheLink* previous;
  CacheLink* next;
  Py_hash_t hash;
  PyObject* key;
  PyObject* result;
};
static_assert(offsetof(CacheLink, result) == LruCache::kResultOffset);

struct CacheLayout {
  CacheLink root;
  void* call;
  int typed;
  PyObject* entries;
  Py_ssize_t hits;
  PyObject* function;
  Py_ssize_t limit_and_misses[2];
  PyObject* keyword_mark;
  PyObject* types[2];
  PyObject* dict;
};

}  // namespace

PyObject* docstring(PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030E0000
  if ((code->co_flags & CO_HAS_DOCSTRING) == 0) return Py_None;
#endif
  if (PyTuple_GET_SIZE(code->co_consts) == 0) return Py_None;
  PyObject* first = PyTuple_GET_ITEM(code->co_consts, 0);
  return PyUnicode_Check(first) ? first : Py_None;
}

bool is_union_type(PyTypeObject* type) {
  constexpr std::string_view kName =
      PY_VERSION_HEX >= 0x030E0000 ? "typing.Union" : "types.UnionType";
  return !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && type->tp_name == kName;
}

PyObject* type_dict(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return Ref::steal(PyType_GetDict(type)).get();
#else
  return type->tp_dict;
#endif
}

PyObject* type_lookup(PyTypeObject* type, PyTypeObject* after, PyObject* name) {
  PyObject* first = _PyType_Lookup(type, name);  // also gives the type a version
  if (after == nullptr) return first;
  bool passed = false;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(type->tp_mro); ++index) {
    auto* base = as<PyTypeObject>(PyTuple_GET_ITEM(type->tp_mro, index));
    if (PyObject* found = passed ? PyDict_GetItem(type_dict(base), name) : nullptr) return found;
    passed |= base == after;
  }
  return nullptr;
}

PyObject* existing_instance_dict(PyObject* object) {
  const PausedCollector no_finalisers;  // inline values become a dict here
  PyObject** dict = _PyObject_GetDictPtr(object);
  return dict != nullptr ? *dict : nullptr;
}

PyObject* instance_dict(PyObject* object) {
  if (PyObject* dict = existing_instance_dict(object)) return dict;
  const PausedCollector no_finalisers;
  const Ref dict = Ref::steal(PyObject_GenericGetDict(object, nullptr));
  if (!dict) PyErr_Clear();
  return dict.get();
}

bool object_member(PyObject* descriptor, ObjectMember& member) {
  const PyMemberDef& definition = *as<PyMemberDescrObject>(descriptor)->d_member;
  member = {.offset = definition.offset,
            .null_is_none = definition.type == T_OBJECT,
            .writable = (definition.flags & READONLY) == 0};
  return definition.type == T_OBJECT || definition.type == T_OBJECT_EX;
}

bool list_entries(PyObject* container, PyObject** out) {
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  if (!PyDict_Check(container)) {
    Py_hash_t hash = 0;
    while (_PySet_NextEntry(container, &position, &key, &hash) != 0) *out++ = key;
    return true;
  }
  if (!PyDict_CheckExact(container) && PyODict_Check(container)) {
    return list_ordered_entries(container, out);
  }
  for (PyObject* value = nullptr; PyDict_Next(container, &position, &key, &value) != 0;) {
    *out++ = key;
    *out++ = value;
  }
  return true;
}

LruCache LruCache::of(PyObject* wrapper) {
  if (Py_TYPE(wrapper)->tp_dictoffset != offsetof(CacheLayout, dict)) return {};
  const CacheLayout& cache = *as<CacheLayout>(wrapper);
  return {.entries = cache.entries, .keyword_mark = cache.keyword_mark, .typed = cache.typed != 0};
}

void LruCache::note_hits(PyObject* wrapper, PyObject* key, Py_ssize_t hits) {
  CacheLayout& cache = *as<CacheLayout>(wrapper);
  cache.hits += hits;
  if (cache.root.next == &cache.root) return;  // it is unbounded, or has been cleared
  // Another thread may have evicted the entry since the guards found it.
  auto* link = as<CacheLink>(PyDict_GetItem(cache.entries, key));
  if (link == nullptr) return;
  link->previous->next = link->next;
  link->next->previous = link->previous;
  link->previous = cache.root.previous;
  link->next = &cache.root;
  link->previous->next = cache.root.previous = link;
}

bool LruCache::is_link(PyObject* entry) {
  return std::string_view(Py_TYPE(entry)->tp_name) == "functools._lru_list_elem";
}

}  // namespace slipstream::cpython
