// Takes operators away from autograd, so that they can be fused. A *region* is some operators whose
// gradients all come through one tensor, its root. That gets one node, with a fused pass.
//
// Only a root can be seen from outside. So whatever a program may do with a tensor's history, such
// as to hook it or to ask for its gradient, meets the end of a region, as it would meet a node.
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "compile/backward/pass_writer.h"
#include "compile/passes.h"
#include "compile/pipeline.h"

namespace slipstream::compile {
namespace {

// A pass frees a region's saved tensors together, and hands on its gradients together.
constexpr std::int64_t kRegionBytes = std::int64_t{16} << 20;
// One operator on fewer elements gains nothing over its own node.
constexpr std::int64_t kLargeOperator = 1 << 14;
constexpr std::size_t kMostPasses = 8;

std::mutex planning_passes;
[[maybe_unused]] const int passes_over_forks =
    pthread_atfork([] { planning_passes.lock(); }, [] { planning_passes.unlock(); },
                   [] { planning_passes.unlock(); });

class PlannedDerivative final : public runtime::Derivative {
 public:
  explicit PlannedDerivative(kernels::Isa isa) : isa_(isa) {
    modes_.grad_enabled = false;
    modes_.bare = true;
  }

  // Finds what is to be saved. Gives the node whose rule has refused, if one has.
  std::optional<std::size_t> study() {
    keeps_number.resize(forward.nodes.size());
    Pass pass;
    return write(pass, std::vector(edges, true), forward[forward.outputs[0]].type, Use::Any, this);
  }

  [[nodiscard]] Pass unplanned_pass(const std::vector<bool>& wanted) const override {
    Pass pass;
    TORCH_INTERNAL_ASSERT(!write(pass, wanted, forward[forward.outputs[0]].type, Use::Any));
    return pass;
  }

  [[nodiscard]] std::shared_ptr<const Pass> pass_for(
      const std::vector<bool>& wanted, const ir::TensorType& gradient) const override {
    {
      const std::scoped_lock lock(planning_passes);
      for (const Known& each : known_) {
        if (each.wanted == wanted && each.strides == gradient.strides) return each.pass;
      }
      if (known_.size() == kMostPasses) return nullptr;
    }
    auto pass = std::make_shared<Pass>();
    const auto is_pytorchs = [&](const ir::Node& node) {
      return pass->kernels.add(node.op.value().handle(), gradient.keys);
    };
    if (write(*pass, wanted, gradient, Use::Fused) ||
        !std::ranges::all_of(pass->graph.nodes, is_pytorchs)) {
      pass = nullptr;
    } else {
      pass->program = plan_stretch(std::move(pass->graph), {.isa = isa_});
    }
    const std::scoped_lock lock(planning_passes);
    return known_.emplace_back(Known{wanted, gradient.strides, std::move(pass)}).pass;
  }

 private:
  enum class Use : std::uint8_t { Any, Fused };

  std::optional<std::size_t> write(Pass& pass, const std::vector<bool>& wanted,
                                   const ir::TensorType& gradient, Use use,
                                   Derivative* unfinished = nullptr) const {
    std::int32_t storages = 0;
    PassWriter writer(pass.graph, storages, *this, modes_, unfinished, wanted);
    writer.may_create_graph = use == Use::Any;
    return writer.write(gradient, pass);
  }

  struct Known {
    std::vector<bool> wanted;
    c10::DimVector strides;
    std::shared_ptr<const Pass> pass;
  };

  kernels::Isa isa_;
  ops::Modes modes_ = ops::Modes::current();
  mutable std::vector<Known> known_;
};

class RegionFinder {
 public:
  RegionFinder(ir::Graph& graph, kernels::Isa isa)
      : graph_(graph), isa_(isa), none_(graph.add_constant({})) {
    for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
      for (const ir::ValueId id : graph.nodes[index].writes)
        last_writes_[graph[id].storage] = index;
    }
    for (std::size_t index = 0; index < graph.nodes.size(); ++index)
      can_join_.push_back(is_free(index) && suits_its_rule(graph.nodes[index]));
  }

  void run() && {
    do {
      partition();
    } while (!study_regions());
    rewrite();
  }

 private:
  // What else may own a node, or the gradient of a value.
  static constexpr int kNobody = -1;
  static constexpr int kAutograd = -2;

  struct Region {
    std::vector<std::size_t> nodes;  // last first
    std::int64_t bytes = 0;
    c10::intrusive_ptr<PlannedDerivative> derivative;
    std::vector<ir::ValueId> originals;  // of the derivative's values
  };

  // Whether it can run beneath autograd, with its operands as they are until the graph ends.
  [[nodiscard]] bool is_free(std::size_t index) const {
    const ir::Node& node = graph_.nodes[index];
    bool free = node.op && is_pure_but_for_statistics(node) && !node.varies &&
                node.is(ops::Builtin) && ir::is_differentiated(graph_, node);
    node.for_each_read(graph_, [&](ir::ValueId id) {
      const auto write = last_writes_.find(graph_[id].storage);
      free &=
          write == last_writes_.end() || write->second < index ||
          (std::ranges::count(node.writes, id) != 0 && std::ranges::count(node.inputs, id) == 1);
    });
    return free;
  }

  [[nodiscard]] bool suits_its_rule(const ir::Node& node) const {
    if (derivative_of(node) == nullptr) return false;
    const ir::TensorType& result = graph_[node.outputs[0]].type;
    const auto is_real = [](c10::ScalarType dtype) {
      return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 ||
             dtype == at::kHalf;
    };
    bool suits =
        result.requires_grad && result.is_plain() && result.numel() != 0 && is_real(result.dtype);
    node.for_each_read(graph_, [&](ir::ValueId id) {
      const ir::Value& value = graph_[id];
      suits &= value.kind == ir::ValueKind::Constant ||
               (value.kind == ir::ValueKind::Tensor && value.type.is_plain() &&
                value.type.numel() != 0 && !wraps_number(id) &&
                (!value.type.requires_grad || is_real(value.type.dtype)));
    });
    return suits;
  }

  [[nodiscard]] bool wraps_number(ir::ValueId id) const {
    return graph_[id].type.sizes.empty() &&
           std::ranges::any_of(graph_.nodes, [&](const ir::Node& node) {
             return node.kind == ir::NodeKind::Compute && node.outputs[0] == id;
           });
  }

  // Whether a node that is left to autograd needs the history of its operands.
  [[nodiscard]] bool needs_history(const ir::Node& node) const {
    bool needs = !node.writes.empty() || node.effect == ir::Effect::Custom;
    ir::for_each_result(graph_, node,
                        [&](ir::ValueId id) { needs |= graph_[id].type.requires_grad; });
    return needs || (node.op && ir::gives_view(graph_, node) && !node.is(ops::CutsHistory));
  }

  int owner_for(std::size_t index, const std::vector<int>& claims) {
    const ir::Node& node = graph_.nodes[index];
    bool is_claimed = false;
    bool is_only_first = true;
    ir::for_each_result(graph_, node, [&](ir::ValueId id) {
      is_claimed |= claims[id] != kNobody;
      is_only_first &= claims[id] == kNobody || id == node.outputs[0];
    });
    if (!is_claimed && is_free(index) && node.derivable) return kNobody;
    if (!is_claimed || !can_join_[index] || !is_only_first) return kAutograd;
    const int claim = claims[node.outputs[0]];
    if (ir::gives_view(graph_, node) || (claim >= 0 && regions_[claim].bytes < kRegionBytes))
      return claim;
    regions_.emplace_back();
    return static_cast<int>(regions_.size()) - 1;
  }

  void partition() {
    regions_.clear();
    owners_.assign(graph_.nodes.size(), kAutograd);
    std::vector<int> claims(graph_.values.size(), kNobody);
    for (const ir::ValueId id : graph_.outputs) claims[id] = kAutograd;
    for (std::size_t index = graph_.nodes.size(); index-- > 0;) {
      const ir::Node& node = graph_.nodes[index];
      const int owner = owners_[index] = owner_for(index, claims);
      if (owner == kNobody || (owner == kAutograd && !needs_history(node))) continue;
      node.for_each_read(graph_, [&](ir::ValueId id) {
        if (!graph_[id].type.requires_grad) return;
        claims[id] = claims[id] == kNobody || claims[id] == owner ? owner : kAutograd;
        if (owner >= 0 && !ir::gives_view(graph_, node))
          regions_[owner].bytes += graph_[id].type.span_in_bytes();
      });
      if (owner >= 0) regions_[owner].nodes.push_back(index);
    }
  }

  [[nodiscard]] bool gains(const Region& region) const {
    const auto computes = [&](std::size_t index) {
      return !ir::gives_view(graph_, graph_.nodes[index]);
    };
    return std::ranges::count_if(region.nodes, computes) > 1 ||
           graph_[graph_.nodes[region.nodes[0]].outputs[0]].type.numel() >= kLargeOperator;
  }

  void extract(Region& region) const {
    region.derivative = c10::make_intrusive<PlannedDerivative>(isa_);
    ir::Graph& own = region.derivative->forward;
    std::unordered_map<ir::ValueId, ir::ValueId> copies;
    const auto copy = [&](const auto& self, ir::ValueId id, bool is_result) -> ir::ValueId {
      if (const auto known = copies.find(id); known != copies.end()) return known->second;
      ir::Value value = graph_[id];
      for (ir::ValueId& item : value.items) item = self(self, item, false);
      region.originals.push_back(id);
      const ir::ValueId made = copies[id] = own.add(std::move(value));
      if (!is_result && own[made].kind == ir::ValueKind::Tensor) own.inputs.push_back(made);
      return made;
    };
    for (const std::size_t index : std::views::reverse(region.nodes)) {
      ir::Node& node = own.nodes.emplace_back(graph_.nodes[index]);
      // It may run again, and must then leave the statistics of a batch norm alone.
      const std::vector<ir::ValueId> written = std::exchange(node.writes, {});
      node.effect = ir::Effect::Pure;
      for (ir::ValueId& id : node.inputs) {
        const bool is_written = std::ranges::count(written, id) != 0;
        id = copy(copy, is_written ? none_ : id, false);
      }
      for (ir::ValueId& id : node.outputs) id = copy(copy, id, true);
    }
    own.outputs = {own.nodes.back().outputs[0]};
    const auto rest = std::ranges::stable_partition(
        own.inputs, [&](ir::ValueId id) { return own[id].type.requires_grad; });
    region.derivative->edges = rest.begin() - own.inputs.begin();
  }

  // False if a rule has refused. Its node is then left to autograd.
  bool study_regions() {
    bool stands = true;
    for (Region& region : regions_) {
      if (!gains(region)) continue;
      extract(region);
      if (const std::optional<std::size_t> refused = region.derivative->study())
        stands = can_join_[region.nodes.rbegin()[static_cast<std::ptrdiff_t>(*refused)]] = false;
    }
    return stands;
  }

  ir::ValueId list_of(std::vector<ir::ValueId> items) {
    return graph_.add({.kind = ir::ValueKind::List,
                       .constant = c10::impl::GenericList(c10::TensorType::get()),
                       .items = std::move(items)});
  }

  // The root keeps its value, which this node now gives.
  ir::Node give_history(const Region& region, ir::Node& last) {
    const runtime::Derivative& derivative = *region.derivative;
    const ir::ValueId root = std::exchange(last.outputs[0], graph_.add(graph_[last.outputs[0]]));
    std::vector<ir::ValueId> edges;
    edges.reserve(derivative.edges);
    for (std::size_t edge = 0; edge < derivative.edges; ++edge)
      edges.push_back(region.originals[derivative.forward.inputs[edge]]);
    std::vector<ir::ValueId> saved;
    saved.reserve(derivative.saved.size());
    for (const runtime::Derivative::Saved& each : derivative.saved)
      saved.push_back(region.originals[each.value] == root ? last.outputs[0]
                                                           : region.originals[each.value]);
    return {.op = runtime::give_history_operator(),
            .inputs = {last.outputs[0], list_of(std::move(edges)), list_of(std::move(saved)),
                       graph_.add_constant(c10::IValue::make_capsule(region.derivative))},
            .outputs = {root},
            .grad_enabled = true,
            .site = last.site};
  }

  void rewrite() {
    std::vector<ir::Node> nodes = std::exchange(graph_.nodes, {});
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      ir::Node& node = nodes[index];
      const Region* region = owners_[index] >= 0 ? &regions_[owners_[index]] : nullptr;
      std::optional<ir::Node> history;
      if (region != nullptr ? region->derivative.defined() : owners_[index] == kNobody) {
        if (region != nullptr && region->nodes[0] == index) history = give_history(*region, node);
        node.bare = true;
        node.grad_enabled = false;
        ir::for_each_result(graph_, node,
                            [&](ir::ValueId id) { graph_.values[id].type.requires_grad = false; });
      }
      graph_.nodes.push_back(std::move(node));
      if (history) graph_.nodes.push_back(*std::move(history));
    }
  }

  ir::Graph& graph_;
  kernels::Isa isa_;
  ir::ValueId none_;
  std::unordered_map<std::int32_t, std::size_t> last_writes_;  // for some storages, a node
  std::vector<bool> can_join_;                                 // for each node, as is the next
  std::vector<int> owners_;
  std::vector<Region> regions_;
};

}  // namespace

void fuse_histories(ir::Graph& graph, kernels::Isa isa) {
  const auto is_differentiated = [&](const ir::Node& node) {
    return ir::is_differentiated(graph, node);
  };
  if (std::ranges::none_of(graph.nodes, is_differentiated)) return;
  prepare_for_derivatives(graph);
  RegionFinder(graph, isa).run();
}

}  // namespace slipstream::compile
