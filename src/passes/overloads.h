// Finds operators by name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace slipstream::passes {

// Of one of ATen's operators, such as "aten::add".
inline std::vector<c10::OperatorHandle> overloads_of(const std::string& name) {
  static const auto all = [] {
    std::unordered_multimap<std::string, c10::OperatorName> names;
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      names.emplace(op.name, op);
    }
    return names;
  }();
  std::vector<c10::OperatorHandle> found;
  for (auto [entry, end] = all.equal_range(name); entry != end; ++entry) {
    if (const auto op = c10::Dispatcher::singleton().findSchema(entry->second))
      found.push_back(*op);
  }
  return found;
}

}  // namespace slipstream::passes
