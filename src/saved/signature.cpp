#include "saved/signature.h"

#include <algorithm>
#include <utility>

#include "ir/compute.h"
#include "saved/errors.h"
#include "saved/read_graph.h"

namespace slipstream::saved {
namespace {

using Kind = Tree::Kind;

const Tree* take_dict_apart(const Tree& pattern, const c10::impl::GenericDict& dict,
                            c10::SmallVectorImpl<c10::IValue>& leaves) {
  if (pattern.kind == Kind::Dict) {
    auto key = pattern.keys.begin();
    if (dict.size() != pattern.keys.size()) return &pattern;
    for (const auto& entry : dict) {
      if (!is_same_literal(entry.key(), *key++)) return &pattern;
    }
  }
  for (std::size_t index = 0; index < pattern.keys.size(); ++index) {
    const Tree& item = pattern.items[index];
    const auto found = dict.find(pattern.keys[index]);
    if ((found == dict.end()) != (item.kind == Kind::Absent)) return &item;
    if (found == dict.end()) continue;
    if (const Tree* misfit = take_apart(item, found->value(), leaves)) return misfit;
  }
  return nullptr;
}

}  // namespace

Tree Tree::read(const Json& json, std::size_t values, std::size_t sites) {
  constexpr std::string_view kKinds[] = {"value", "literal", "any",  "absent",
                                         "tuple", "list",    "dict", "open dict"};
  const auto* found = std::ranges::find(kKinds, json["kind"].text());
  insist(found != std::end(kKinds), "an argument or a result is of an unknown kind");
  Tree tree{.kind = static_cast<Kind>(found - std::begin(kKinds))};
  if (const Json* literal = json.find("literal")) tree.literal = read_literal(*literal);
  if (const Json* name = json.find("name")) tree.name = name->text();
  if (const Json* site = json.find("site")) tree.site = site->index(sites);
  if (const Json* leaf = json.find("leaf")) tree.leaf = leaf->index(INT32_MAX);
  if (tree.kind == Kind::Value) tree.value = json["value"].index(values);
  if (tree.kind < Kind::Tuple) return tree;
  for (const Json& item : json["items"].items()) tree.items.push_back(read(item, values, sites));
  if (tree.kind < Kind::Dict) return tree;
  for (const Json& key : json["keys"].items()) tree.keys.push_back(key.text());
  insist(tree.keys.size() == tree.items.size(), "a dict has not one key for each item");
  return tree;
}

const Tree* take_apart(const Tree& pattern, const c10::IValue& argument,
                       c10::SmallVectorImpl<c10::IValue>& leaves) {
  if (pattern.kind < Kind::Absent) {
    leaves.push_back(argument);
    return nullptr;
  }
  if (pattern.kind >= Kind::Dict)
    return argument.isGenericDict() ? take_dict_apart(pattern, argument.toGenericDict(), leaves)
                                    : &pattern;
  if (pattern.kind == Kind::Absent ||
      !(pattern.kind == Kind::Tuple ? argument.isTuple() : argument.isList()))
    return &pattern;
  const c10::ArrayRef<c10::IValue> items =
      argument.isTuple() ? argument.toTupleRef().elements().asArrayRef() : argument.toListRef();
  if (items.size() != pattern.items.size()) return &pattern;
  for (std::size_t index = 0; index < items.size(); ++index) {
    if (const Tree* misfit = take_apart(pattern.items[index], items[index], leaves)) return misfit;
  }
  return nullptr;
}

bool is_same_literal(const c10::IValue& a, const c10::IValue& b) {
  if (a.isString() && b.isString()) return a.toStringRef() == b.toStringRef();
  return a.isScalar() && b.isScalar() ? ir::same_scalar(a, b) : a.isNone() && b.isNone();
}

std::string requirement_of(const Tree& pattern, const ir::Graph& graph) {
  switch (pattern.kind) {
    case Kind::Literal: return c10::str(pattern.literal);
    case Kind::Any: return "a CPU tensor";
    case Kind::Absent: return "absent";
    case Kind::Tuple: return c10::str("a tuple of ", pattern.items.size());
    case Kind::List: return c10::str("a list of ", pattern.items.size());
    case Kind::Dict: return c10::str("just [", c10::Join(", ", pattern.keys), "], in that order");
    case Kind::OpenDict: return "a dict";
    case Kind::Value: break;
  }
  const ir::Value& value = graph[pattern.value];
  if (value.kind == ir::ValueKind::Scalar) return "of type " + pattern.literal.type()->str();
  const std::string tensor = c10::str("a CPU tensor of ", value.type.dtype, " with ");
  return value.type.dynamic ? c10::str(tensor, value.type.sizes.size(), " dimensions")
                            : c10::str(tensor, "sizes ", c10::IntArrayRef(value.type.sizes));
}

}  // namespace slipstream::saved
