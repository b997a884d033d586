#include "compile/dynamic/repeats.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "ir/compute.h"
#include "ir/hash.h"

namespace slipstream::compile {
namespace {

// In calls. A shorter piece would cost more to start, on every run, than it saves in planning.
constexpr std::size_t kShortestRepeat = 24;
// A node may occur several times within one repeat, as `linear` does.
constexpr int kOccurrencesTried = 24;
constexpr std::uint64_t kHashBase = 0x9E3779B97F4A7C15;

std::uint64_t hash_of(const ir::Graph& graph, const ir::Node& node) {
  std::uint64_t hash = node.op ? reinterpret_cast<std::uintptr_t>(&node.op->schema())
                               : static_cast<std::uintptr_t>(node.compute);
  hash = ir::mix(hash, node.site);
  node.for_each_read(graph, [&](ir::ValueId id) {
    const ir::Value& value = graph[id];
    hash = ir::mix(hash, ir::to_number(value.constant).value_or(ir::Number()).bits);
    if (!value.type.dynamic) hash = ir::mix(hash, value.type.numel());
  });
  return hash;
}

class RepeatFinder {
 public:
  explicit RepeatFinder(const ir::Graph& graph) : graph_(graph) {
    std::unordered_map<std::uint64_t, std::size_t> latest;
    for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
      if (!graph.nodes[node].op) continue;
      const std::uint64_t hash = hash_of(graph, graph.nodes[node]);
      const auto [entry, is_new] = latest.try_emplace(hash, calls_.size());
      if (!is_new) calls_[std::exchange(entry->second, calls_.size())].next_alike = calls_.size();
      calls_.push_back({node, hash});
      prefixes_.push_back((prefixes_.back() * kHashBase) + hash);
      powers_.push_back(powers_.back() * kHashBase);
    }
  }

  std::vector<std::size_t> run() {
    std::vector<std::size_t> bounds;
    for (std::size_t first = 0; first < calls_.size();) {
      const std::size_t period = period_at(first);
      std::size_t end = first + period;
      while (period != 0 && end < calls_.size() && calls_[end].hash == calls_[end - period].hash)
        ++end;
      first = period == 0 ? first + 1 : cut(first, end, period, bounds);
    }
    return bounds;
  }

 private:
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  static constexpr std::int64_t kForbidden = std::int64_t{1} << 32;

  struct Call {
    std::size_t node;
    std::uint64_t hash;
    std::size_t next_alike = kNever;
  };

  [[nodiscard]] std::uint64_t hash_between(std::size_t first, std::size_t end) const {
    return prefixes_[end] - (prefixes_[first] * powers_[end - first]);
  }

  // The length of the calls from here on that are at once repeated, or zero.
  [[nodiscard]] std::size_t period_at(std::size_t first) const {
    std::size_t again = calls_[first].next_alike;
    for (int tries = 0; tries < kOccurrencesTried && again != kNever; ++tries) {
      const std::size_t period = again - first;
      if (again + period > calls_.size()) break;
      if (period >= kShortestRepeat &&
          hash_between(first, again) == hash_between(again, again + period))
        return period;
      again = calls_[again].next_alike;
    }
    return 0;
  }

  // For a cut before each call: two for each tensor that would have to be handed over, and one more
  // unless the call reads a weight, with which nothing before it would have fused. No cut may part
  // a write from the making of its memory.
  void find_costs() {
    std::vector<std::size_t> made(graph_.values.size(), kNever);
    std::vector<std::size_t> last_read(graph_.values.size());
    std::unordered_map<std::int32_t, std::size_t> memories;
    costs_.resize(calls_.size() + 2);
    const auto charge = [&](std::size_t after, std::size_t until, std::int64_t cost) {
      costs_[after + 1] += cost;
      costs_[until + 1] -= cost;
    };
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      const ir::Node& node = graph_.nodes[calls_[call].node];
      bool reads_weight = false;
      node.for_each_read(graph_, [&](ir::ValueId id) {
        last_read[id] = call;
        reads_weight |= !graph_[id].type.dynamic && graph_[id].type.sizes.size() > 1;
      });
      if (!reads_weight && call > 0) charge(call - 1, call, 1);
      for (const ir::ValueId id : node.writes)
        charge(memories.try_emplace(graph_[id].storage, call).first->second, call, kForbidden);
      ir::for_each_result(graph_, node, [&](ir::ValueId id) {
        made[id] = call;
        memories.try_emplace(graph_[id].storage, call);
      });
    }
    for (std::size_t id = 0; id < made.size(); ++id) {
      if (made[id] < last_read[id]) charge(made[id], last_read[id], 2);
    }
    std::partial_sum(costs_.begin(), costs_.end(), costs_.begin());
  }

  // Chooses where in its period to cut a run of repeats. Gives the call to go on from.
  std::size_t cut(std::size_t first, std::size_t end, std::size_t period,
                  std::vector<std::size_t>& bounds) {
    if (costs_.empty()) find_costs();
    std::size_t start = first;
    for (std::size_t other = first; other < first + period && other + (2 * period) <= end;
         ++other) {
      if (costs_[other + period] < costs_[start + period]) start = other;
    }
    for (; start <= end; start += period) {
      if (start < calls_.size() && costs_[start] < kForbidden) bounds.push_back(calls_[start].node);
    }
    return start - period;
  }

  const ir::Graph& graph_;
  std::vector<Call> calls_;
  std::vector<std::uint64_t> prefixes_{0};  // a polynomial hash of the calls before each
  std::vector<std::uint64_t> powers_{1};
  std::vector<std::int64_t> costs_;
};

bool same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isScalar()) return ir::same_scalar(a, b);
  if (a.isList()) {
    return b.isList() && *a.toList().elementType() == *b.toList().elementType() &&
           std::ranges::equal(a.toListRef(), b.toListRef(), same_constant);
  }
  if (!a.isTensor() || !b.isTensor()) return !a.isTensor() && !b.isTensor() && a == b;
  const auto is_number = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number();
  };
  if (!is_number(a.toTensor()) || !is_number(b.toTensor()))
    return a.toTensor().is_same(b.toTensor());
  return a.toTensor().dtype() == b.toTensor().dtype() &&
         ir::same_scalar(ir::number_in(a.toTensor()), ir::number_in(b.toTensor()));
}

bool same_value(const ir::Value& a, const ir::Value& b) {
  return a.kind == b.kind && a.lineage == b.lineage && a.is_weight == b.is_weight &&
         a.type.dynamic == b.type.dynamic && a.type.admits(b.type) && a.storage == b.storage &&
         a.items == b.items && a.number == b.number && same_constant(a.constant, b.constant);
}

// The results of a call that does not vary lie at offsets that were recorded, so it is like none.
bool same_node(const ir::Node& a, const ir::Node& b) {
  return a.kind == b.kind && a.op == b.op && a.inputs == b.inputs && a.outputs == b.outputs &&
         a.writes == b.writes && a.effect == b.effect && a.grad_enabled == b.grad_enabled &&
         a.site == b.site && a.compute == b.compute && (!a.op || (a.varies && b.varies)) &&
         a.bare == b.bare && a.reads_data == b.reads_data && a.derivable == b.derivable &&
         a.window == b.window;
}

}  // namespace

std::vector<std::size_t> bounds_of_repeats(const ir::Graph& graph) {
  return RepeatFinder(graph).run();
}

bool are_alike(const ir::Graph& a, const ir::Graph& b) {
  return a.inputs == b.inputs && a.outputs == b.outputs &&
         std::ranges::equal(a.nodes, b.nodes, same_node) &&
         std::ranges::equal(a.values, b.values, same_value);
}

std::uint64_t hash_of_nodes(const ir::Graph& graph) {
  std::uint64_t hash = graph.outputs.size();
  for (const ir::Node& node : graph.nodes) hash = ir::mix(hash, hash_of(graph, node));
  return hash;
}

}  // namespace slipstream::compile
