#include "compile/split.h"

#include <unordered_map>
#include <utility>

#include "compile/schedule.h"

namespace slipstream::compile {
namespace {

class Splitter {
 public:
  Splitter(const ir::Graph& graph, std::span<const std::size_t> starts)
      : graph_(graph),
        starts_(starts),
        piece_of_(graph.values.size(), kNone),
        register_of_(graph.values.size(), kNone),
        exports_(starts.size()) {}

  Split run() && {
    find_exports();
    for (const ir::ValueId id : graph_.inputs) add_register(id, 1);
    for (const std::vector<ir::ValueId>& ids : exports_) {
      result_.pieces.push_back({.first_output = static_cast<std::int32_t>(result_.readers.size())});
      for (const ir::ValueId id : ids) add_register(id, 0);
    }
    for (const ir::ValueId id : graph_.outputs) {
      result_.outputs.push_back(register_of_[id]);
      ++result_.readers[register_of_[id]];
    }
    for (std::size_t piece = 0; piece < starts_.size(); ++piece) extract(piece);
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::span<const ir::Node> nodes_of(std::size_t piece) const {
    const std::size_t end = piece + 1 < starts_.size() ? starts_[piece + 1] : graph_.nodes.size();
    return std::span(graph_.nodes).subspan(starts_[piece], end - starts_[piece]);
  }

  void find_exports() {
    std::vector<bool> exported(graph_.values.size());
    const auto need = [&](ir::ValueId id, std::int32_t reader) {
      if (graph_[id].kind == ir::ValueKind::Tensor && piece_of_[id] != reader) exported[id] = true;
    };
    for (std::int32_t piece = 0; piece < std::ssize(starts_); ++piece) {
      for (const ir::Node& node : nodes_of(piece)) {
        node.for_each_read(graph_, [&](ir::ValueId id) { need(id, piece); });
        ir::for_each_result(graph_, node, [&](ir::ValueId id) { piece_of_[id] = piece; });
      }
    }
    for (const ir::ValueId id : graph_.outputs) need(id, kNone);
    for (const ir::Node& node : graph_.nodes) {
      ir::for_each_result(graph_, node, [&](ir::ValueId id) {
        if (exported[id]) exports_[piece_of_[id]].push_back(id);
      });
    }
  }

  void add_register(ir::ValueId id, std::int32_t readers) {
    register_of_[id] = static_cast<std::int32_t>(result_.readers.size());
    result_.readers.push_back(readers);
  }

  ir::ValueId copy(ir::ValueId original, std::size_t index) {
    if (const auto known = copies_.find(original); known != copies_.end()) return known->second;
    ir::Value value = graph_[original];
    for (ir::ValueId& item : value.items) item = copy(item, index);
    if (value.storage >= 0)
      value.storage = storages_.try_emplace(value.storage, storages_.size()).first->second;
    Split::Piece& piece = result_.pieces[index];
    const ir::ValueId id = copies_[original] = piece.graph.add(std::move(value));
    if (piece.graph[id].kind == ir::ValueKind::Tensor &&
        std::cmp_not_equal(piece_of_[original], index)) {
      piece.graph.inputs.push_back(id);
      piece.inputs.push_back(register_of_[original]);
      ++result_.readers[register_of_[original]];
    }
    return id;
  }

  void extract(std::size_t index) {
    copies_ = {};
    storages_ = {};
    ir::Graph& part = result_.pieces[index].graph;
    part.intercepted = graph_.intercepted;
    for (ir::Node node : nodes_of(index)) {
      for (auto* ids : {&node.inputs, &node.writes, &node.outputs}) {
        for (ir::ValueId& id : *ids) id = copy(id, index);
      }
      part.nodes.push_back(std::move(node));
    }
    for (const ir::ValueId id : exports_[index]) part.outputs.push_back(copies_.at(id));
    ir::insist_on_soundness(part);
  }

  const ir::Graph& graph_;
  std::span<const std::size_t> starts_;
  Split result_;
  std::vector<std::int32_t> piece_of_;             // for each value that a node makes
  std::vector<std::int32_t> register_of_;          // for each value
  std::vector<std::vector<ir::ValueId>> exports_;  // for each piece
  // These two are of the piece that is being extracted.
  std::unordered_map<ir::ValueId, ir::ValueId> copies_;
  std::unordered_map<std::int32_t, std::int32_t> storages_;
};

}  // namespace

Split split(const ir::Graph& graph, std::span<const std::size_t> starts) {
  return Splitter(graph, starts).run();
}

}  // namespace slipstream::compile
