#include "ops/relatives.h"

#include <algorithm>
#include <string>
#include <unordered_map>

namespace slipstream::ops {
namespace {

std::string_view base_name(const Operator& op) {
  const std::string_view name = op.schema().name();
  return name.substr(name.rfind(':') + 1);
}

c10::TypePtr item_type(const c10::Argument& argument) {
  const auto list = argument.real_type()->cast<c10::ListType>();
  return list ? list->getElementType() : argument.real_type();
}

std::vector<Operator> overloads_of(std::string_view name) {
  static const auto all = [] {
    std::unordered_multimap<std::string, c10::OperatorName> names;
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames())
      names.emplace(op.name, op);
    return names;
  }();
  std::vector<Operator> found;
  for (auto [entry, end] = all.equal_range("aten::" + std::string(name)); entry != end; ++entry) {
    if (const auto op = c10::Dispatcher::singleton().findSchema(entry->second))
      found.emplace_back(*op);
  }
  return found;
}

}  // namespace

bool exists(std::string_view name) { return !overloads_of(name).empty(); }

std::optional<Substitute> for_one_tensor(const Operator& op) {
  std::string_view name = base_name(op).substr(std::string_view("_foreach_").size());
  if (name == "norm") name = "linalg_vector_norm";
  const std::vector<c10::Argument>& given = op.schema().arguments();
  for (const Operator& other : overloads_of(name)) {
    Substitute single{other};
    std::size_t next = 0;
    bool fits = other.schema().returns().size() == 1;
    for (const c10::Argument& argument : other.schema().arguments()) {
      const bool takes = next < given.size() && *item_type(given[next]) == *argument.real_type();
      fits &= !argument.is_out() && (takes || argument.default_value().has_value());
      single.positions.push_back(takes ? std::optional(next++) : std::nullopt);
    }
    if (fits && next == given.size()) return single;
  }
  return std::nullopt;
}

std::optional<Substitute> with_generator(const Operator& op) {
  for (const Operator& other : overloads_of(base_name(op))) {
    std::vector<c10::Argument> arguments = other.schema().arguments();
    const std::optional<int> generator = other.schema().argumentIndexWithName("generator");
    if (!generator) continue;
    arguments.erase(arguments.begin() + *generator);
    if (arguments != op.schema().arguments()) continue;
    Substitute seeded{other};
    for (std::size_t position = 0; position < arguments.size(); ++position)
      seeded.positions.emplace_back(position);
    seeded.positions.insert(seeded.positions.begin() + *generator, std::nullopt);
    return seeded;
  }
  return std::nullopt;
}

std::optional<Operator> without_out(const Operator& op) {
  std::vector<c10::Argument> arguments = op.schema().arguments();
  if (arguments.empty() || !arguments.back().is_out()) return std::nullopt;
  arguments.pop_back();
  for (const Operator& other : overloads_of(base_name(op))) {
    if (other.schema().arguments() == arguments) return other;
  }
  return std::nullopt;
}

std::optional<Operator> out_of_place(const Operator& op) {
  const std::string_view name = base_name(op);
  const auto same_name = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.real_type() == *b.real_type();
  };
  for (const Operator& other : overloads_of(name.substr(0, name.size() - 1))) {
    if (op.is(InPlace) &&
        std::ranges::equal(other.schema().arguments(), op.schema().arguments(), same_name))
      return other;
  }
  return std::nullopt;
}

std::span<const Operator> chosen_by_size() {
  static const auto operators = [] {
    std::vector<Operator> found;
    for (const char* name :
         {"_adaptive_avg_pool2d", "_nnpack_spatial_convolution", "_reshape_alias",
          "_slow_conv2d_forward", "_unsafe_view", "add_.Tensor", "addmm", "bmm", "clone", "copy_",
          "mean.dim", "mkldnn_convolution", "mm", "mul.Tensor", "sum.dim_IntList", "view"})
      found.push_back(Operator::named(name));
    return found;
  }();
  return operators;
}

}  // namespace slipstream::ops
