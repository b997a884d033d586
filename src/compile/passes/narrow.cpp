// A classifier reads only the first position of its last layer, as in `head(hidden[:, 0])`, and a
// language model only the last. So each operator that leads only there, and works on each position
// alone, gets a twin for that one position. The original stays: it still gives its sizes and raises
// at operands that do not fit, and `fuse` drops its work.
#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>
#include <utility>

#include "compile/passes.h"
#include "ir/typing.h"

namespace slipstream::compile {
namespace {

using ir::ValueId;

// With fewer positions than this, there is too little to save.
constexpr std::int64_t kFewestPositions = 4;
constexpr std::int64_t kOpenEnd = std::numeric_limits<std::int64_t>::max();

// What is read of a tensor. The two ends of a dimension are the same place at any size, and in an
// operand that is broadcast along it.
struct Demand {
  enum Kind : std::uint8_t { Nothing, First, Last, All };

  Kind kind = Nothing;
  std::int64_t dim = 0;  // from the end, and never the last

  bool operator==(const Demand&) const = default;
  [[nodiscard]] bool is_narrow() const { return kind == First || kind == Last; }
  void add(Demand other) { *this = kind == Nothing || *this == other ? other : Demand{All}; }
};

class Narrowing {
 public:
  explicit Narrowing(const ir::Graph& graph)
      : graph_(graph), demands_(graph.values.size()), needs_layout_(graph.values.size()) {}

  // Returns whether a product can be narrowed.
  bool find_demands() {
    for (const ValueId id : graph_.outputs) {
      demands_[id] = {Demand::All};
      needs_layout_[id] = true;
    }
    bool gains = false;
    for (const ir::Node& node : std::views::reverse(graph_.nodes)) {
      const Demand demand = passed_on(node);
      gains |= demand.is_narrow() && is(node, linear_);
      for (std::size_t position = 0; position < node.inputs.size(); ++position) {
        graph_.for_each_leaf(node.inputs[position], [&](ValueId id) {
          const bool is_size =
              node.kind == ir::NodeKind::Compute && node.compute == ir::Compute::Size;
          if (!is_size && !(position == 0 && (is(node, linear_) || is(node, layer_norm_)))) {
            needs_layout_[id] = true;
          }
          if (node.kind == ir::NodeKind::Compute) return;
          const bool is_narrow = demand.is_narrow() && has_positions(node, position, demand);
          demands_[id].add(is_narrow ? demand : Demand{Demand::All});
        });
      }
    }
    return gains;
  }

  // None if a type cannot be derived.
  std::optional<ir::Graph> rewrite() && {
    narrowed_ = graph_;
    narrowed_.nodes.clear();
    twins_.assign(graph_.values.size(), kNone);
    next_storage_ = std::ranges::max_element(graph_.values, {}, &ir::Value::storage)->storage + 1;
    for (const ir::Node& node : graph_.nodes) {
      const Demand demand = passed_on(node);
      ir::Node twin = node;
      if (!demand.is_narrow() || (node.is(ops::View) && twins_[node.inputs[0]] == kNone)) {
        narrowed_.nodes.push_back(std::move(twin));
      } else if (node.is(ops::View)) {
        twin.inputs[0] = twins_[node.inputs[0]];
        add(std::move(twin));
      } else {
        narrowed_.nodes.push_back(node);
        for (std::size_t position = 0; position < node.inputs.size(); ++position) {
          if (!has_positions(node, position, demand)) continue;
          twin.inputs[position] = narrow(node.inputs[position], demand, node);
        }
        twin.outputs = {twins_[node.outputs[0]] = narrowed_.add(graph_[node.outputs[0]])};
        add(std::move(twin));
      }
    }
    if (failed_) return std::nullopt;
    return std::move(narrowed_);
  }

 private:
  static bool is(const ir::Node& node, const ops::Row* row) {
    return node.op && &node.op->row() == row;
  }

  [[nodiscard]] const c10::IValue& argument(const ir::Node& node, std::size_t position) const {
    return graph_[node.inputs[position]].constant;
  }

  // The end of its operand that a view picks, if nothing could tell that it has moved.
  [[nodiscard]] Demand picked_by(const ir::Node& node) const {
    const bool selects = node.op == ops::known().select;
    if ((!selects && node.op != slice_) || needs_layout_[node.outputs[0]] ||
        !argument(node, 1).isInt() || !argument(node, 2).isInt()) {
      return {};
    }
    const c10::DimVector& sizes = graph_[node.inputs[0]].type.sizes;
    const std::int64_t given = argument(node, 1).toInt();
    const std::int64_t dim = given < 0 ? given : given - std::ssize(sizes);
    const std::int64_t start = argument(node, 2).toInt();
    if (dim == -1 || *(sizes.end() + dim) < kFewestPositions || (start != 0 && start != -1))
      return {};
    if (!selects) {
      const ir::Value& end = graph_[node.inputs[3]];
      const bool is_open = end.kind == ir::ValueKind::Constant && end.constant.isNone();
      if (!(is_open ? start == -1 : end.constant == (start == 0 ? 1 : kOpenEnd))) return {};
    }
    return {start == 0 ? Demand::First : Demand::Last, dim};
  }

  // How many of the last dimensions it works across. None unless it leaves the others alone.
  [[nodiscard]] std::optional<std::int64_t> dims_worked_across(const ir::Node& node) const {
    if (node.is(ops::Pointwise)) return 0;
    if (is(node, linear_)) {
      return graph_[node.inputs[1]].type.sizes.size() == 2 &&
                     graph_[node.inputs[2]].type.sizes.size() < 2
                 ? std::optional(1)
                 : std::nullopt;
    }
    if (is(node, layer_norm_) || is(node, rms_norm_)) {
      const ir::Value& shape = graph_[node.inputs[1]];
      return shape.kind == ir::ValueKind::List ? shape.items.size()
                                               : shape.constant.toListRef().size();
    }
    if (node.op == mean_ && argument(node, 1).isIntList() && argument(node, 2) == true &&
        argument(node, 1).toIntVector() == std::vector<std::int64_t>{-1}) {
      return 1;
    }
    return std::nullopt;
  }

  // What the node needs of the operands that have positions.
  [[nodiscard]] Demand passed_on(const ir::Node& node) const {
    if (!node.op || !node.derivable || node.effect != ir::Effect::Pure ||
        node.outputs.size() != 1) {
      return {};
    }
    const ir::Value& result = graph_[node.outputs[0]];
    if (result.kind != ir::ValueKind::Tensor || result.type.requires_grad ||
        result.type.dtype != at::kFloat || !result.type.device.is_cpu()) {
      return {};
    }
    if (node.is(ops::View)) return picked_by(node);
    const Demand demand = demands_[node.outputs[0]];
    if (!demand.is_narrow() || dims_worked_across(node).value_or(-demand.dim) >= -demand.dim)
      return {};
    bool is_plain = true;
    node.for_each_read(graph_, [&](ValueId id) {
      const ir::Value& value = graph_[id];
      const bool is_array = value.constant.isTensor() && value.constant.toTensor().dim() > 1;
      is_plain &= value.storage != result.storage && !(is_array && node.is(ops::Pointwise));
    });
    return is_plain && graph_[node.inputs[0]].kind != ir::ValueKind::Constant ? demand : Demand();
  }

  [[nodiscard]] bool has_positions(const ir::Node& node, std::size_t position,
                                   Demand demand) const {
    const ir::Value& operand = graph_[node.inputs[position]];
    return (position == 0 || node.is(ops::Pointwise)) && operand.kind == ir::ValueKind::Tensor &&
           std::ssize(operand.type.sizes) >= -demand.dim;
  }

  ValueId narrow(ValueId id, Demand demand, const ir::Node& reader) {
    if (twins_[id] != kNone) return twins_[id];
    const bool is_first = demand.kind == Demand::First;
    ir::Node view{.op = slice_,
                  .inputs = {id},
                  .outputs = {narrowed_.add(graph_[id])},
                  .grad_enabled = reader.grad_enabled,
                  .site = reader.site,
                  .varies = graph_[id].type.dynamic,
                  .derivable = true};
    for (const std::int64_t number :
         {demand.dim, std::int64_t{is_first ? 0 : -1}, is_first ? 1 : kOpenEnd, std::int64_t{1}}) {
      view.inputs.push_back(narrowed_.add_constant(number));
    }
    return add(std::move(view));
  }

  // Gives the node's result its new type.
  ValueId add(ir::Node node) {
    const ValueId id = node.outputs[0];
    ops::Modes modes = ops::Modes::current();
    modes.grad_enabled = node.grad_enabled;
    failed_ = failed_ || typing_.derive(narrowed_, node, modes) != ops::Verdict::Known;
    if (failed_) return id;
    const ops::Result& result = typing_.results()[0];
    ir::Value& value = narrowed_.values[id];
    const bool is_dynamic = value.type.dynamic;
    value.type = result.type;
    value.type.dynamic = is_dynamic;
    value.lineage = result.lineage;
    value.offset = result.offset;
    value.storage = node.is(ops::View) ? narrowed_[node.inputs[0]].storage : next_storage_++;
    narrowed_.nodes.push_back(std::move(node));
    return id;
  }

  const ops::Row* linear_ = ops::row_named("linear");
  const ops::Row* layer_norm_ = ops::row_named("layer_norm");
  const ops::Row* rms_norm_ = ops::row_named("rms_norm");
  ops::Operator mean_ = ops::Operator::named("mean.dim");
  ops::Operator slice_ = ops::Operator::named("slice.Tensor");

  const ir::Graph& graph_;
  // For each value.
  std::vector<Demand> demands_;
  std::vector<bool> needs_layout_;  // whether its strides or its memory may show
  std::vector<ValueId> twins_;

  ir::Graph narrowed_;
  ir::Typing typing_;
  std::int32_t next_storage_ = 0;
  bool failed_ = false;
};

}  // namespace

void narrow_to_what_is_read(ir::Graph& graph) {
  const auto is_view = [](const ir::Node& node) { return node.is(ops::View); };
  if (std::ranges::none_of(graph.nodes, is_view)) return;
  Narrowing narrowing(graph);
  if (!narrowing.find_demands()) return;
  if (std::optional<ir::Graph> narrowed = std::move(narrowing).rewrite())
    graph = std::move(*narrowed);
}

}  // namespace slipstream::compile
