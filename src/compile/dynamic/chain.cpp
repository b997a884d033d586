// From a dynamic graph to a chain of pieces. It is cut where sizes depend on data, so that what
// follows can be planned once they are known, and between repeats, which then share their plans.
#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "compile/dynamic/repeats.h"
#include "compile/dynamic/specialise.h"
#include "compile/pipeline.h"
#include "compile/split.h"
#include "ir/typing.h"
#include "runtime/dynamic.h"

namespace slipstream::compile {
namespace {

using runtime::Foresight;

// For each value, whether it is a number on whose value the sizes of some result may depend.
std::vector<bool> find_deciders(const ir::Graph& graph) {
  ir::Typing typing;
  std::vector<bool> is_number(graph.values.size());
  const auto note = [&](ir::ValueId id) {
    is_number[id] = true;
    typing.take_for_number(id, at::kLong);
  };
  for (ir::ValueId id = 0; id < std::ssize(graph.values); ++id) {
    if (graph[id].number != ir::kNoNumber) note(id);
  }
  for (const ir::Node& node : graph.nodes) {
    if (node.kind == ir::NodeKind::Compute && node.compute == ir::Compute::Wrap)
      note(node.outputs[0]);
  }
  std::vector<bool> decides(graph.values.size());
  for (const ir::Node& node : std::views::reverse(graph.nodes)) {
    bool reads_number = false;
    node.for_each_read(graph, [&](ir::ValueId id) { reads_number |= is_number[id]; });
    if (!reads_number || node.outputs.empty() || has_moving_index(graph, node)) continue;
    if (node.op ? typing.derive(graph, node, {}) != ops::Verdict::Known : decides[node.outputs[0]])
      node.for_each_read(graph, [&](ir::ValueId id) { decides[id] = is_number[id]; });
  }
  return decides;
}

class ChainCutter {
 public:
  ChainCutter(const ir::Graph& graph, Foresight foresight)
      : graph_(graph),
        foresight_(foresight),
        decides_(find_deciders(graph)),
        late_in_(graph.values.size()) {
    for (const ir::ValueId id : graph.inputs) made_in_[graph[id].storage] = 0;
  }

  std::vector<std::size_t> starts{0};
  std::vector<bool> writes_older{false};  // for each piece

  void run() {
    const std::vector<std::size_t> repeats =
        foresight_ == Foresight::Derive ? bounds_of_repeats(graph_) : std::vector<std::size_t>();
    std::size_t first = 0;  // of the nodes that compute and check the next call's numbers
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      const ir::Node& node = graph_.nodes[index];
      if (node.op) {
        const bool is_due = first == 0 || std::ranges::binary_search(repeats, index) ||
                            (is_foreseeable(node) && reads_late(node));
        // A plan writes only to memory that it made, so any other write is a piece apart.
        const bool is_apart = std::ranges::any_of(node.writes, [&](ir::ValueId id) {
          return is_due || writes_older.back() || made_in_[graph_[id].storage] != starts.size();
        });
        if (first != 0 && (is_due || is_apart != writes_older.back())) {
          starts.push_back(first);
          writes_older.push_back(is_apart);
        }
        writes_older.back() = is_apart;
      }
      // A number that has no register is checked where it is given.
      if (node.op ||
          (node.kind == ir::NodeKind::Check && graph_[node.inputs[0]].number == ir::kNoNumber))
        first = index + 1;
      note_results(node);
    }
  }

 private:
  // Whether the sizes of its results are known once those of its operands are.
  [[nodiscard]] bool is_foreseeable(const ir::Node& node) const {
    return foresight_ == Foresight::Derive ? node.derivable : !node.reads_data;
  }

  // Whether it needs a size that is known only once an earlier node of this piece has run.
  [[nodiscard]] bool reads_late(const ir::Node& node) const {
    bool late = false;
    node.for_each_read(graph_, [&](ir::ValueId id) {
      late |= late_in_[id] == starts.size() && (graph_[id].type.dynamic || decides_[id]);
    });
    return late;
  }

  void note_results(const ir::Node& node) {
    bool late = node.op && !is_foreseeable(node);
    node.for_each_read(graph_,
                       [&](ir::ValueId id) { late |= !node.op && late_in_[id] == starts.size(); });
    if (keeps_shape(node)) late = late_in_[node.inputs[0]] == starts.size();
    ir::for_each_result(graph_, node, [&](ir::ValueId id) {
      const bool is_item = node.op && graph_[id].kind == ir::ValueKind::Scalar;
      if (late || is_item) late_in_[id] = starts.size();
      made_in_.try_emplace(graph_[id].storage, starts.size());
    });
  }

  const ir::Graph& graph_;
  Foresight foresight_;
  std::vector<bool> decides_;
  // Pieces count from one here.
  std::vector<std::size_t> late_in_;                       // for each value
  std::unordered_map<std::int32_t, std::size_t> made_in_;  // for each storage
};

// Makes a graph's numbers count from zero, and gives what each was.
std::vector<ir::NumberId> renumber(ir::Graph& graph) {
  std::vector<ir::NumberId> before;
  for (ir::Value& value : graph.values) {
    if (value.number == ir::kNoNumber) continue;
    before.push_back(std::exchange(value.number, static_cast<ir::NumberId>(before.size())));
  }
  return before;
}

std::unique_ptr<runtime::Variants> variants_of(ir::Graph graph, const Planner& planner,
                                               Foresight foresight) {
  const std::vector<bool> deciders = find_deciders(graph);
  std::vector<bool> decides_sizes;
  for (std::size_t id = 0; id < deciders.size(); ++id) {
    if (graph.values[id].number != ir::kNoNumber) decides_sizes.push_back(deciders[id]);
  }
  const auto specialiser = [planner](const ir::Graph& dynamic, const runtime::Given& given) {
    Specialised special = specialise(dynamic, given);
    if (special.graph) special.plan = planner(*std::move(special.graph));
    return static_cast<runtime::Specialisation&&>(special);
  };
  return std::make_unique<runtime::Variants>(std::move(graph), std::move(decides_sizes),
                                             planner ? specialiser : runtime::Specialiser(),
                                             foresight);
}

}  // namespace

std::unique_ptr<runtime::Program> plan_dynamic(const ir::Graph& graph, const Planner& planner,
                                               Foresight foresight) {
  ChainCutter cutter(graph, foresight);
  cutter.run();
  Split parts = split(graph, cutter.starts);
  runtime::Chain chain{
      .inputs = graph.inputs.size(), .registers = parts.readers.size(), .outputs = parts.outputs};
  std::unordered_map<std::uint64_t, std::size_t> latest_with_hash;
  for (std::size_t index = 0; index < parts.pieces.size(); ++index) {
    Split::Piece& piece = parts.pieces[index];
    runtime::Chain::Link link{.inputs = std::move(piece.inputs),
                              .first_output = piece.first_output,
                              .numbers = renumber(piece.graph)};
    for (const std::int32_t input : link.inputs) {
      if (--parts.readers[input] == 0) link.retired.push_back(input);
    }
    std::size_t& latest =
        latest_with_hash.try_emplace(hash_of_nodes(piece.graph), chain.graphs.size()).first->second;
    if (latest == chain.graphs.size() || !are_alike(chain.graphs[latest]->graph(), piece.graph)) {
      latest = chain.graphs.size();
      chain.graphs.push_back(variants_of(
          std::move(piece.graph), cutter.writes_older[index] ? Planner() : planner, foresight));
    }
    link.graph = latest;
    chain.links.push_back(std::move(link));
  }
  return runtime::make_program(std::move(chain));
}

}  // namespace slipstream::compile
