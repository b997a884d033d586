// The structure that a flat graph has lost: which nodes belong to a task, a call or a named range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace slipstream::ir {

struct Graph;

using SpanId = std::int32_t;

struct Span {
  enum class Kind : std::uint8_t {
    Task,   // it may run beside the nodes that follow it. Tasks nest, and no barrier lies in one
    Call,   // a task that keeps program order, or a direct call of a function that is also forked
    Range,  // the user's `record_function`
  };

  Kind kind = Kind::Call;
  std::string name;
  std::optional<std::string> arguments;  // Range
};

struct Mark {
  enum class Kind : std::uint8_t { Begin, End, Wait };

  Kind kind = Kind::Begin;
  SpanId span = 0;
  std::size_t node = 0;  // the one that it precedes
};

struct Outline {
  std::shared_ptr<const std::vector<Span>> spans;
  std::vector<Mark> marks;  // in program order
};

// Why some nodes must keep their place in program order.
struct Hazard {
  enum class Kind : std::uint8_t { Custom, Draws, WritesOlder, Checks, OtherDevice };

  Kind kind;
  std::string op;
};

std::optional<Hazard> first_hazard(const Graph& graph, std::size_t first_node,
                                   std::size_t end_node);

}  // namespace slipstream::ir
