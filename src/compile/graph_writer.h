// Makes calls of ATen's operators, whose results have the types that the table derives.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/typing.h"

namespace slipstream::compile {

using Ints = std::vector<std::int64_t>;

// It adds values to the graph, and keeps the nodes. Once a type cannot be derived, it adds no more.
class GraphWriter {
 public:
  GraphWriter(ir::Graph& graph, std::int32_t& next_storage, const ops::Modes& modes)
      : graph_(graph), next_storage_(next_storage), modes_(modes) {}

  ir::ValueId value(c10::IValue constant) { return graph_.add_constant(std::move(constant)); }
  [[nodiscard]] Ints sizes(ir::ValueId id) const {
    return {graph_[id].type.sizes.begin(), graph_[id].type.sizes.end()};
  }

  [[nodiscard]] const ir::TensorType& type_of(ir::ValueId id) const { return graph_[id].type; }
  [[nodiscard]] bool is_tensor(ir::ValueId id) const {
    return graph_[id].kind == ir::ValueKind::Tensor;
  }

  // The arguments that are left out take their defaults. It gives the first result.
  ir::ValueId call(std::string_view name, std::vector<ir::ValueId> inputs) {
    return call(ops::Operator::named(name), std::move(inputs));
  }
  ir::ValueId call(const ops::Operator& op, std::vector<ir::ValueId> inputs);
  // Of the last call.
  [[nodiscard]] ir::ValueId result(std::size_t index) const {
    return failed_ ? 0 : nodes_.back().outputs[index];
  }

  bool require(bool condition) { return !(failed_ = failed_ || !condition); }
  [[nodiscard]] bool failed() const { return failed_; }

 protected:
  ir::Graph& graph_;
  std::int32_t& next_storage_;
  std::vector<ir::Node> nodes_;
  ir::SiteId site_ = 0;

 private:
  ops::Modes modes_;
  ir::Typing typing_;
  bool failed_ = false;
};

// Writes the calls that replace one node.
class Expansion : public GraphWriter {
 public:
  Expansion(ir::Graph& graph, const ir::Node& node, std::int32_t& next_storage,
            bool with_gradients);

  ir::ValueId operator[](std::string_view name) const { return ir::argument(node_, name); }
  [[nodiscard]] const c10::IValue& constant(std::string_view name) const {
    return graph_[(*this)[name]].constant;
  }
  [[nodiscard]] bool has(std::string_view name) const { return is_tensor((*this)[name]); }
  // Of a node that gives a list.
  [[nodiscard]] std::vector<ir::ValueId> results() const { return graph_[node_.outputs[0]].items; }

  // Makes a value that a call has given the node's result.
  void give(std::size_t position, ir::ValueId id) { give_as(node_.outputs[position], id); }
  void give_as(ir::ValueId wanted, ir::ValueId id);
  // The last call makes the writes that the node made.
  void keep_writes();
  // Adds the calls to the graph, or the node itself if they have failed.
  void finish() &&;

 private:
  const ir::Node& node_;
  std::vector<std::pair<ir::ValueId, std::int32_t>> results_;  // each with the storage that it had
};

// The first that no value has.
std::int32_t unused_storage(const ir::Graph& graph);

}  // namespace slipstream::compile
