// Under freezing, work on weights alone is done once: a weight norm, a cast, a merged adapter.
#include <algorithm>
#include <bit>
#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compile/passes.h"
#include "ir/compute.h"
#include "runtime/autocast.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;
using ir::ValueKind;

// A larger weight is not widened, since a product reads it faster as it is.
constexpr std::int64_t kLargestWidened = 1 << 14;

// False unless the words can tell it from any other.
bool spell(const c10::IValue& constant, std::vector<std::int64_t>& words) {
  if (constant.isList()) {
    words.insert(words.end(), {'[', std::ssize(constant.toListRef())});
    return std::ranges::all_of(constant.toListRef(),
                               [&](const c10::IValue& item) { return spell(item, words); });
  }
  if (constant.isTensor() && constant.toTensor().defined()) {
    return constant.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
           spell(ir::number_in(constant.toTensor()), words);
  }
  if (const std::optional<ir::Number> number = ir::to_number(constant)) {
    words.insert(words.end(), {'0' + static_cast<int>(number->kind), number->bits});
    return true;
  }
  words.push_back(constant.isDevice() ? 'd' : 'n');
  return constant.isNone() || constant.isTensor() ||
         (constant.isDevice() && constant.toDevice().is_cpu());
}

void spell(const ir::TensorType& type, std::vector<std::int64_t>& words) {
  words.insert(words.end(),
               {static_cast<std::int64_t>(type.dtype),
                std::bit_cast<std::int64_t>(type.keys.raw_repr()), std::ssize(type.sizes)});
  words.insert(words.end(), type.sizes.begin(), type.sizes.end());
  words.insert(words.end(), type.strides.begin(), type.strides.end());
}

// Autocast gives its cast of a weight a history even where no gradient is wanted.
void drop_idle_histories(ir::Graph& graph) {
  std::unordered_set<ValueId> noticed(graph.outputs.begin(), graph.outputs.end());
  for (const ir::Node& node : graph.nodes) {
    if (node.grad_enabled || node.is(ops::View))
      node.for_each_read(graph, [&](ValueId id) { noticed.insert(id); });
  }
  for (ir::Node& node : graph.nodes) {
    if ((node.op != ops::known().to && node.op != runtime::cached_cast_operator()) ||
        noticed.contains(node.outputs[0]) ||
        graph[node.outputs[0]].storage == graph[node.inputs[0]].storage)
      continue;
    node.op = ops::known().to;
    node.grad_enabled = graph.values[node.outputs[0]].type.requires_grad = false;
  }
}

class Folder {
 public:
  explicit Folder(ir::Graph& graph) : graph_(graph) {
    for (const ir::Node& node : graph.nodes) {
      for (const ValueId id : node.writes) shared_.insert(graph[id].storage);
    }
    for (const ValueId id : graph.outputs) shared_.insert(graph[id].storage);
  }

  std::vector<runtime::Fold> run() && {
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      if (is_steady(graph_.nodes[index])) makers_[graph_.nodes[index].outputs[0]] = index;
    }
    std::unordered_set<ValueId> needed;
    std::vector<ir::Node> kept;
    std::vector<runtime::Fold> folds;
    std::vector<ValueId> results;
    for (const ir::Node& node : std::views::reverse(graph_.nodes)) {
      if (!node.outputs.empty() && makers_.contains(node.outputs[0])) {
        if (!needed.contains(node.outputs[0])) continue;
        if (!ir::gives_view(graph_, node)) {
          folds.push_back(fold_of(results.emplace_back(node.outputs[0])));
          continue;
        }
      }
      node.for_each_read(graph_, [&](ValueId id) { needed.insert(id); });
      kept.push_back(node);
    }
    graph_.nodes.assign(kept.rbegin(), kept.rend());
    for (const ValueId id : results) graph_.values[graph_.inputs.emplace_back(id)].is_weight = true;
    return folds;
  }

 private:
  // Whether it gives one tensor, which only weights decide, and which nothing else can change.
  [[nodiscard]] bool is_steady(const ir::Node& node) const {
    if (!node.op || node.effect != ir::Effect::Pure || node.outputs.size() != 1 ||
        node.reads_data || node.is(ops::Unfilled) || node.op->autocast().is_on() ||
        ir::is_differentiated(graph_, node))
      return false;
    const ir::Value& result = graph_[node.outputs[0]];
    if (result.kind != ValueKind::Tensor || !result.type.device.is_cpu() ||
        shared_.contains(result.storage))
      return false;
    bool steady = true;
    bool widens = result.type.numel() > kLargestWidened;
    bool has_weight = false;
    std::vector<std::int64_t> unused;
    node.for_each_read(graph_, [&](ValueId id) {
      const ir::Value& value = graph_[id];
      if (value.kind != ValueKind::Tensor) {
        steady &= value.kind == ValueKind::Constant && spell(value.constant, unused);
        return;
      }
      has_weight = true;
      steady &= (value.is_weight && !shared_.contains(value.storage)) || makers_.contains(id);
      widens &= c10::elementSize(value.type.dtype) < c10::elementSize(result.type.dtype);
    });
    return steady && has_weight && !widens;
  }

  [[nodiscard]] std::set<std::size_t> nodes_behind(ValueId result) const {
    std::set<std::size_t> found;
    for (std::vector<ValueId> waiting{result}; !waiting.empty();) {
      const auto maker = makers_.find(waiting.back());
      waiting.pop_back();
      if (maker == makers_.end() || !found.insert(maker->second).second) continue;
      graph_.nodes[maker->second].for_each_read(graph_, [&](ValueId id) { waiting.push_back(id); });
    }
    return found;
  }

  // The recipe has all that the part does, so that other traces find its result.
  struct Part {
    runtime::Fold fold;
    ir::Graph graph;
    std::unordered_map<ValueId, ValueId> copies;
  };

  ValueId copy(ValueId id, Part& part) const {
    std::vector<std::int64_t>& words = part.fold.recipe;
    if (const auto known = part.copies.find(id); known != part.copies.end()) {
      words.insert(words.end(), {'%', known->second});
      return known->second;
    }
    ir::Value value = graph_[id];
    if (value.kind == ValueKind::Constant) spell(value.constant, words);
    if (value.kind == ValueKind::List) words.insert(words.end(), {'(', std::ssize(value.items)});
    for (ValueId& item : value.items) item = copy(item, part);
    value.type.dynamic = false;
    const ValueId own = part.graph.add(value);
    if (value.kind != ValueKind::Tensor) return own;
    words.push_back('t');
    spell(value.type, words);
    if (value.is_weight) {
      part.graph.inputs.push_back(own);
      part.fold.weights.push_back(std::ranges::find(graph_.inputs, id) - graph_.inputs.begin());
    }
    return part.copies[id] = own;
  }

  [[nodiscard]] runtime::Fold fold_of(ValueId result) const {
    Part part;
    for (const std::size_t index : nodes_behind(result)) {
      ir::Node node = graph_.nodes[index];
      part.fold.recipe.push_back(reinterpret_cast<std::intptr_t>(&node.op.value().schema()));
      for (ValueId& id : node.inputs) id = copy(id, part);
      node.outputs[0] = copy(node.outputs[0], part);
      node.varies = false;
      part.graph.nodes.push_back(std::move(node));
    }
    part.graph.outputs = {part.copies.at(result)};
    part.fold.program = runtime::make_boxed(std::move(part.graph), false);
    return std::move(part.fold);
  }

  ir::Graph& graph_;
  std::unordered_set<std::int32_t> shared_;          // storages that are written or given away
  std::unordered_map<ValueId, std::size_t> makers_;  // the steady nodes, by their results
};

}  // namespace

std::vector<runtime::Fold> fold_weights(ir::Graph& graph) {
  drop_idle_histories(graph);
  return Folder(graph).run();
}

}  // namespace slipstream::compile
