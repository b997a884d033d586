// From nodes to kernels: decides which nodes are views, which have kernels, and which stay boxed.
#include <algorithm>
#include <exception>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "compile/lower/builder.h"
#include "compile/passes.h"

namespace slipstream::compile {
namespace {

bool works_in_place(const ir::Node& node) {
  return !node.writes.empty() && !node.is(ops::KeepsVersions);
}

using Build = void (*)(Builder&);

using Rules = std::unordered_map<const ops::Row*, Build>;

Rules by_row(std::initializer_list<std::span<const Rule>> tables) {
  Rules found;
  for (const std::span<const Rule> rules : tables) {
    for (const Rule& rule : rules) {
      const ops::Row* row = ops::row_named(rule.row);
      TORCH_INTERNAL_ASSERT(row != nullptr, "the table of operators has no row ", rule.row);
      found.emplace(row, rule.build);
    }
  }
  return found;
}

// Null if there is no rule for the node.
Build rule_for(const ir::Graph& graph, const ir::Node& node) {
  static const Rules usual =
      by_row({pointwise_rules(), arithmetic_rules(), reduction_rules(), norm_rules(), copy_rules(),
              index_rules(), product_rules(), convolution_rules(), resample_rules(),
              recurrent_rules(), fourier_rules(), loss_rules(), gradient_rules()});
  static const Rules complex = by_row({complex_rules()});
  if (works_in_place(node) && !node.is(ops::InPlace)) return nullptr;
  const auto is_complex = [&](ir::ValueId id) {
    return is_tensor(graph[id]) && c10::isComplexType(graph[id].type.dtype);
  };
  const ops::Row* row = &node.op->row();
  if (is_complex(node.outputs[0]) || (!node.inputs.empty() && is_complex(node.inputs[0]))) {
    if (const auto found = complex.find(row); found != complex.end()) return found->second;
  }
  const auto found = usual.find(row);
  return found == usual.end() ? nullptr : found->second;
}

// Whether it does nothing but give its results, and make the writes that it lists.
bool is_transparent(const ir::Node& node) {
  return node.effect == (node.writes.empty() ? ir::Effect::Pure : ir::Effect::Writes);
}

std::int64_t item_size(const ir::TensorType& type) {
  return static_cast<std::int64_t>(c10::elementSize(type.dtype));
}

// Whether the strides alone show that no two elements share an address.
bool is_free_of_overlap(const ir::TensorType& type) {
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, kernels::kMaxRank> dims;
  for (std::size_t dim = 0; dim < type.sizes.size(); ++dim) {
    if (type.sizes[dim] > 1) dims.emplace_back(type.strides[dim], type.sizes[dim]);
  }
  std::ranges::sort(dims);
  std::int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return false;
    span += (size - 1) * stride;
  }
  return true;
}

class Lowering {
 public:
  explicit Lowering(Schedule& schedule)
      : schedule_(schedule),
        graph_(schedule.graph),
        lowered_{std::vector<Place>(graph_.values.size())},
        tensors_(graph_.values.size()),
        used_(graph_.values.size()) {
    for (const ir::Node& node : graph_.nodes) {
      node.for_each_read(graph_, [&](ir::ValueId id) { used_[id] = true; });
    }
    for (const ir::ValueId id : graph_.outputs) used_[id] = true;
    std::iota(tensors_.begin(), tensors_.end(), 0);
  }

  void run() {
    for (const ir::ValueId id : graph_.inputs) give(id);
    for (ir::ValueId id = 0; id < std::ssize(graph_.values); ++id) {
      if (graph_[id].kind == ir::ValueKind::Constant) give(id);
    }
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      const std::size_t first = schedule_.kernels.size();
      lower(index);
      for (Kernel& kernel : std::span(schedule_.kernels).subspan(first)) kernel.nodes = {index};
    }
    for (ir::ValueId& id : graph_.outputs) id = tensors_[id];
  }

 private:
  void lower(std::size_t index) {
    ir::Node& node = graph_.nodes[index];
    for (ir::ValueId& id : node.writes) id = tensors_[id];
    for (ir::ValueId& id : node.inputs) {
      id = tensors_[id];
      for (ir::ValueId& item : graph_.values[id].items) item = tensors_[item];
    }
    if (node.kind == ir::NodeKind::Compute && node.compute == ir::Compute::Wrap) {
      // Kernels take the number itself, so the tensor is made only for a boxed call.
      lowered_.wrapped[node.outputs[0]] = node.inputs[0];
      schedule_.kernels.push_back({BoxedWork{index, true}});
      return give(node.outputs[0]);
    }
    if (takes_number_out(node)) return add_reading(node);
    // Rules take it that the operator would not raise, which nothing has shown of one that varies.
    if (node.op && !node.varies && !node.outputs.empty() && is_transparent(node) &&
        has_known_operands(node)) {
      if (node.is(ops::View) && place_views(node)) {
        schedule_.kernels.push_back({BoxedWork{index, true}});
        return;
      }
      if (const Build rule = rule_for(graph_, node); rule != nullptr && build(node, rule)) return;
    }
    schedule_.kernels.push_back({BoxedWork{index, false}});
    for (const ir::ValueId id : node.outputs) {
      graph_.for_each_leaf(id, [&](ir::ValueId leaf) { give(leaf); });
    }
  }

  [[nodiscard]] bool takes_number_out(const ir::Node& node) const {
    static const ops::Operator is_nonzero = ops::Operator::named("is_nonzero");
    if (node.op != ops::known().item && node.op != is_nonzero) return false;
    const ir::Value& tensor = graph_[node.inputs[0]];
    const c10::ScalarType dtype = tensor.type.dtype;
    return graph_[node.outputs[0]].number != ir::kNoNumber && is_tensor(tensor) &&
           is_known(tensor) && tensor.type.numel() == 1 &&
           (dtype == at::kBool ||
            (node.op != is_nonzero &&
             (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong)));
  }

  void add_reading(const ir::Node& node) {
    const Place& place = places_[node.inputs[0]];
    const kernels::Format format =
        format_of(graph_[node.inputs[0]].type.dtype).value_or(kernels::Format::Float);
    const NumberWork work{.number = graph_[node.outputs[0]].number, .from_memory = true};
    schedule_.kernels.push_back({work, 1, {{place.buffer, format, place.offset}}, 1});
  }

  [[nodiscard]] bool is_known(const ir::Value& value) const {
    if (!is_tensor(value)) return value.kind == ir::ValueKind::Constant;
    return value.type.is_plain() && !schedule_.storages[value.storage].unstable &&
           value.type.sizes.size() < kernels::kMaxRank;
  }

  Place add_buffer(ir::ValueId id, bool given) {
    const ir::Value& value = graph_[id];
    const std::int64_t bytes = value.type.span_in_bytes();
    schedule_.buffers.push_back({id, value.storage, bytes, given});
    return {static_cast<BufferId>(schedule_.buffers.size() - 1), 0};
  }

  void give(ir::ValueId id) {
    if (is_tensor(graph_[id])) places_[id] = add_buffer(id, true);
  }

  // Whether all that the node reads and makes is a constant, or a tensor that kernels can address.
  [[nodiscard]] bool has_known_operands(const ir::Node& node) const {
    bool known = true;
    const auto check = [&](ir::ValueId id) { known &= is_known(graph_[id]); };
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      // Rules read a Scalar argument as an array, so it may come from a register.
      const c10::TypePtr& type = node.op->schema().arguments()[i].type();
      const auto optional = type->cast<c10::OptionalType>();
      const bool is_scalar =
          (optional ? optional->getElementType() : type)->kind() == c10::TypeKind::NumberType;
      if (!is_scalar || graph_[node.inputs[i]].number == ir::kNoNumber)
        graph_.for_each_leaf(node.inputs[i], check);
    }
    ir::for_each_result(graph_, node, check);
    return known;
  }

  bool place_views(const ir::Node& node) {
    if (!node.writes.empty() || node.outputs.size() != 1) return false;
    const std::vector<ir::ValueId>& bases = graph_[node.inputs[0]].items;
    std::size_t position = 0;
    bool shared = true;
    graph_.for_each_leaf(node.outputs[0], [&](ir::ValueId id) {
      const ir::ValueId base_id = bases.empty() ? node.inputs[0] : bases[position++];
      const ir::Value& base = graph_[base_id];
      const ir::Value& view = graph_[id];
      shared &= is_tensor(view) && view.storage == base.storage;
      shared &= c10::toRealValueType(view.type.dtype) == c10::toRealValueType(base.type.dtype);
      if (!shared) return;
      places_[id] = places_[base_id];
      places_[id].offset += view.offset * item_size(view.type) - base.offset * item_size(base.type);
    });
    return shared;
  }

  // Whether a kernel may write a result of the node, as opposed to ATen.
  [[nodiscard]] bool may_write(const ir::Node& node, ir::ValueId output) const {
    const ir::Value& result = graph_[output];
    if (result.kind != ir::ValueKind::Tensor || result.type.requires_grad) return false;
    if (result.type.numel() == 0 || !is_free_of_overlap(result.type)) return false;
    const bool in_place = works_in_place(node);
    if (in_place ? schedule_.storages[result.storage].autograd || node.writes[0] != node.inputs[0]
                 : result.offset != 0 || result.type.span_in_bytes() !=
                                             result.type.numel() * item_size(result.type)) {
      return false;
    }
    // An argument may share memory with the result only by being the very same elements.
    bool apart = true;
    node.for_each_read(graph_, [&](ir::ValueId id) {
      const ir::Value& argument = graph_[id];
      if (argument.storage != result.storage) return;
      const Place& self = places_[node.inputs[0]];
      apart &= in_place && places_[id].buffer == self.buffer && places_[id].offset == self.offset &&
               argument.type == result.type;
    });
    return apart;
  }

  bool build(const ir::Node& node, Build rule) {
    const auto is_ours = [&](ir::ValueId id) { return may_write(node, id); };
    const auto is_absent = [&](ir::ValueId id) {
      return graph_[id].kind == ir::ValueKind::Constant && graph_[id].constant.isTensor() &&
             !is_tensor(graph_[id]);
    };
    const auto fits = [&](ir::ValueId id) {
      const bool is_idle = id != node.outputs[0] && !used_[id] && graph_[id].type.numel() == 0;
      return is_ours(id) || (node.outputs.size() > 1 && (is_absent(id) || is_idle));
    };
    if (!std::ranges::all_of(node.outputs, fits)) return false;
    const std::size_t kernels = schedule_.kernels.size();
    const std::size_t buffers = schedule_.buffers.size();
    const bool in_place = works_in_place(node);
    for (const ir::ValueId id : node.outputs) {
      if (!is_absent(id)) places_[id] = in_place ? places_[node.inputs[0]] : add_buffer(id, false);
    }
    Builder builder(schedule_, lowered_, node, node.op->schema());
    try {
      builder.require(builder.number("pin_memory", 0) == 0);
      builder.apply(rule);
    } catch (const std::exception&) {
      // It met an argument that it did not foresee, and ATen knows what to do with that.
      builder.require(false);
    }
    for (const ir::ValueId id : std::span(node.outputs).subspan(1)) {
      const auto writes_it = [&](const Kernel& kernel) {
        return kernel.operands.back().buffer == places_[id].buffer;
      };
      builder.require(
          !used_[id] || is_absent(id) ||
          std::ranges::any_of(std::span(schedule_.kernels).subspan(kernels), writes_it));
    }
    if (!builder.accepted()) {
      schedule_.kernels.resize(kernels);
      schedule_.buffers.resize(buffers);
    } else if (in_place) {
      tensors_[node.outputs[0]] = node.inputs[0];
    }
    return builder.accepted();
  }

  Schedule& schedule_;
  ir::Graph& graph_;
  Lowered lowered_;
  std::vector<Place>& places_ = lowered_.places;
  // The value that holds each value's at::Tensor. A kernel that works in place makes no new one.
  std::vector<ir::ValueId> tensors_;
  std::vector<bool> used_;  // for each value
};

}  // namespace

Schedule lower(ir::Graph graph, Storages storages) {
  Schedule schedule{std::move(graph), std::move(storages)};
  Lowering(schedule).run();
  return schedule;
}

}  // namespace slipstream::compile
