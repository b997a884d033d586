// The stores that wait for the next commit.
#include <algorithm>
#include <map>

#include "guards/literal.h"
#include "record/python/heap.h"

namespace slipstream::record {

void Heap::store(Store store) {
  has_stored_ = true;
  oldest_touched_ = 0;
  stores_.push_back(std::move(store));
}

// `functional_call` puts other tensors into a module and takes them out again. Nothing can see
// those, and a replay may not even have them.
std::vector<Store> Heap::take_stores() {
  std::vector<Store> stores = std::exchange(stores_, {});
  // By the dict and the key, those that have set an item since it was last removed.
  std::map<Value*, std::map<PyObject*, std::vector<Store*>>> setters;
  for (Store& store : stores) {
    if (store.item == Store::Item::None) {
      for (Value* operand : store.operands) setters.erase(operand);
      continue;
    }
    const auto operands = store.operands.rbegin();
    Value* value = operands[0];
    std::vector<Store*>& earlier = setters[operands[2]][name(operands[1])];
    // One that may have added the key has given it its place in the order.
    const bool keeps_first =
        store.item == Store::Item::Set && !earlier.empty() && earlier[0]->replaced == nullptr;
    if (keeps_first) earlier[0]->operands.back() = value;
    if (!keeps_first && !earlier.empty()) store.replaced = earlier[0]->replaced;
    const bool restores = !keeps_first && !earlier.empty() && value == store.replaced;
    for (; earlier.size() > (keeps_first ? 1 : 0); earlier.pop_back())
      earlier.back()->operands.clear();
    if (store.item == Store::Item::Removed) continue;
    if (restores) {
      store.operands.clear();
    } else {
      earlier.push_back(&store);
    }
  }
  std::erase_if(stores, [](const Store& store) { return store.operands.empty(); });
  std::ranges::stable_partition(stores, [](const Store& store) { return !store.runs_python; });
  return stores;
}

Value* Heap::setting(PyObject* getter, const Values& arguments) {
  Value*& now = settings_[getter].now;
  return now != nullptr ? now : now = query(getter, arguments);
}

// A change that is undone before any commit need not happen at all.
void Heap::change_setting(PyObject* getter, const Values& arguments, Value* value, Values change) {
  Value* before = setting(getter, arguments);
  pin(value);
  if (refused()) return;
  Setting& own = settings_[getter];
  if (std::erase_if(stores_, [&](const Store& each) { return each.setting == getter; }) == 0)
    own.committed = before;
  own.now = value;
  oldest_touched_ = 0;
  if (value->real != own.committed->real && !guards::same_literal(value->real, own.committed->real))
    store({.operands = std::move(change), .setting = getter});
}

}  // namespace slipstream::record
