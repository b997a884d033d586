// What a saved trace asks of a call's arguments, and how it builds its result.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "saved/json.h"

namespace slipstream::saved {

// Arguments and results are made of tensors, numbers, strings, None, tuples, lists and dicts with
// strings for keys.
struct Tree {
  enum class Kind : std::uint8_t {
    Value,  // of the graph
    Literal,
    Any,     // an argument that the trace does not read; in a result, such a tensor handed back
    Absent,  // a key that a dict must lack
    Tuple,
    List,
    Dict,      // with just these keys, in this order
    OpenDict,  // with any others too
  };

  Kind kind = Kind::Any;
  ir::ValueId value = 0;
  std::size_t leaf = 0;  // Any, in a result: its position among the leaves of the arguments
  c10::IValue literal;   // for a number of the graph, an example of its kind
  std::vector<Tree> items;
  std::vector<std::string> keys;
  // Of an argument.
  std::string name;
  ir::SiteId site = 0;

  static Tree read(const Json& json, std::size_t values, std::size_t sites);

  template <class Visit>
  void for_each_leaf(const Visit& visit) const {
    if (kind < Kind::Absent) visit(*this);
    for (const Tree& item : items) item.for_each_leaf(visit);
  }

  // Whether the C interface, which has only tensors and numbers, must be given something for it.
  [[nodiscard]] bool is_flat_argument() const {
    return kind != Kind::Literal || literal.isScalar();
  }
};

// The first part of `pattern` that the argument does not have the structure of, or null. It adds
// what the argument has for each leaf.
const Tree* take_apart(const Tree& pattern, const c10::IValue& argument,
                       c10::SmallVectorImpl<c10::IValue>& leaves);

bool is_same_literal(const c10::IValue& a, const c10::IValue& b);

// Such as "a tuple of 2", to go after "must be".
std::string requirement_of(const Tree& pattern, const ir::Graph& graph);

}  // namespace slipstream::saved
