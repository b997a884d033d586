#include "compile/dynamic/specialise.h"

#include <algorithm>
#include <utility>

#include "compile/schedule.h"
#include "ir/compute.h"
#include "ir/typing.h"

namespace slipstream::compile {
namespace {

using ir::Number;
using ir::ValueId;
using ir::ValueKind;

constexpr std::size_t kMovingIndex = 2;  // its position among the operands

Number one_of(Number::Kind kind) {
  return kind == Number::Kind::Float ? Number::of(1.0) : Number{1, kind};
}

c10::ScalarType dtype_of(Number::Kind kind) {
  if (kind == Number::Kind::Float) return at::kDouble;
  return kind == Number::Kind::Int ? at::kLong : at::kBool;
}

// It builds the new graph as it goes, so that an early misfit costs little.
class Specialiser {
 public:
  Specialiser(const ir::Graph& dynamic, const runtime::Given& given)
      : dynamic_(dynamic), given_(given), fates_(dynamic.values.size()) {}

  Specialised run() && {
    graph_.intercepted = dynamic_.intercepted;
    graph_.values.reserve(dynamic_.values.size());
    graph_.nodes.reserve(dynamic_.nodes.size());
    for (const ValueId id : dynamic_.outputs) fates_[id].is_output = true;
    for (std::size_t position = 0; position < dynamic_.inputs.size(); ++position)
      add_input(position);
    for (const ir::Node& node : dynamic_.nodes) {
      const Progress progress = node.op                            ? add_call(node)
                                : node.kind == ir::NodeKind::Check ? add_check(node)
                                                                   : add_compute(node);
      if (progress == Progress::Misfit) return {{.misfit = node.site}};
      if (progress == Progress::InDoubt) return {};
    }
    for (const ValueId id : dynamic_.outputs) {
      graph_.outputs.push_back(fates_[id].id);
      result_.outputs.push_back(graph_[fates_[id].id].type);
    }
    result_.graph = std::move(graph_);
    return std::move(result_);
  }

 private:
  enum class Progress : std::uint8_t { GoesOn, Misfit, InDoubt };

  // What has become of a value of the dynamic graph.
  struct Fate {
    ValueId id = kNone;
    bool is_defined = false;  // by a node
    bool is_output = false;
    std::optional<Number> number;      // if it is known
    std::optional<Number::Kind> kind;  // of a number
    // For a tensor: the first value of that very object, if that is known.
    ValueId object = kNone;
  };

  ValueId define(ValueId id, ir::Value value) {
    fates_[id].is_defined = true;
    return fates_[id].id = graph_.add(std::move(value));
  }

  void add_input(std::size_t position) {
    const ValueId id = dynamic_.inputs[position];
    ir::Value value = dynamic_[id];
    if (std::exchange(value.type.dynamic, false)) {
      const runtime::Shape& shape = given_.inputs[position];
      value.type.sizes.assign(shape.sizes.begin(), shape.sizes.end());
      value.type.strides.assign(shape.strides.begin(), shape.strides.end());
    }
    if (given_.seen != nullptr) value.offset = (*given_.seen)[id].offset;
    next_storage_ = std::max(next_storage_, value.storage + 1);
    graph_.inputs.push_back(fates_[id].id = graph_.add(std::move(value)));
    fates_[id].object = id;
  }

  const Fate& number_fate(ValueId id) {
    Fate& fate = fates_[id];
    const ir::Value& value = dynamic_[id];
    if (fate.is_defined || fate.kind) return fate;
    if (value.kind == ValueKind::Constant) {
      fate.number = ir::to_number(value.constant);
      if (fate.number) fate.kind = fate.number->kind;
    } else if (value.number != ir::kNoNumber) {
      fate.kind = given_.numbers[value.number].kind;
      if (!given_.free[value.number]) fate.number = given_.numbers[value.number];
    }
    return fate;
  }

  ValueId list(const ir::Value& value) {
    const auto is_known = [&](ValueId item) { return number_fate(item).number.has_value(); };
    if (value.items.empty() || !std::ranges::all_of(value.items, is_known)) {
      ir::Value own = value;
      for (ValueId& item : own.items) item = operand(item);
      return graph_.add(std::move(own));
    }
    c10::impl::GenericList numbers(value.constant.toList().elementType());
    numbers.reserve(value.items.size());
    for (const ValueId item : value.items)
      numbers.push_back(ir::to_ivalue(fates_[item].number.value_or(Number())));
    return graph_.add_constant(numbers);
  }

  ValueId operand(ValueId id) {
    const ir::Value& value = dynamic_[id];
    if (value.kind == ValueKind::List) return list(value);
    if (fates_[id].id != kNone) return fates_[id].id;
    if (value.kind == ValueKind::Constant) return fates_[id].id = graph_.add(value);
    const Fate& fate = number_fate(id);
    if (fate.number) return fates_[id].id = graph_.add_constant(ir::to_ivalue(*fate.number));
    fates_[id].id = graph_.add(value);
    note_kind(id, fate.kind);
    return fate.id;
  }

  void note_kind(ValueId id, std::optional<Number::Kind> kind) {
    fates_[id].kind = kind;
    if (kind) typing_.take_for_number(fates_[id].id, dtype_of(*kind));
  }

  ir::Node with_operands(const ir::Node& node) {
    ir::Node own = node;
    for (ValueId& id : own.inputs) id = operand(id);
    for (ValueId& id : own.writes) id = fates_[id].id;
    return own;
  }

  Progress add_check(const ir::Node& node) {
    if (const std::optional<Number> number = number_fate(node.inputs[0]).number)
      return number == number_fate(node.inputs[1]).number ? Progress::GoesOn : Progress::Misfit;
    graph_.nodes.push_back(with_operands(node));
    return Progress::GoesOn;
  }

  // Two inputs may be one object, but what a node makes is no other.
  [[nodiscard]] std::optional<Number> are_same(ValueId a, ValueId b) const {
    const ValueId first = fates_[a].object;
    const ValueId second = fates_[b].object;
    if (first == kNone || second == kNone) return std::nullopt;
    if (first != second && !fates_[first].is_defined && !fates_[second].is_defined)
      return std::nullopt;
    return Number::of(first == second);
  }

  std::optional<Number> measure(const ir::Node& node) {
    if (node.compute == ir::Compute::Same) return are_same(node.inputs[0], node.inputs[1]);
    const ir::TensorType& type = graph_[fates_[node.inputs[0]].id].type;
    if (type.dynamic) return std::nullopt;
    return ir::measure(node.compute, type, dynamic_[node.inputs[1]].constant);
  }

  Progress add_wrap(const ir::Node& node) {
    const ValueId id = node.outputs[0];
    const Fate& number = number_fate(node.inputs[0]);
    if (number.number && !fates_[id].is_output) {
      const c10::ScalarType dtype = number.number->is_float() ? at::kDouble : at::kLong;
      define(id, {.constant = ir::wrap(*number.number, dtype)});
      return Progress::GoesOn;
    }
    ir::Node own = with_operands(node);
    own.outputs = {define(id, dynamic_[id])};
    graph_.values[own.outputs[0]].storage = next_storage_++;
    note_kind(id, number.kind);
    graph_.nodes.push_back(std::move(own));
    return Progress::GoesOn;
  }

  Progress add_compute(const ir::Node& node) {
    if (node.compute == ir::Compute::Wrap) return add_wrap(node);
    const ValueId id = node.outputs[0];
    std::optional<Number> known;
    std::optional<Number> example;
    if (node.compute < ir::Compute::Wrap) {
      known = measure(node);
    } else {
      const Fate& a = number_fate(node.inputs[0]);
      const Fate& b = number_fate(node.inputs[1]);
      if (a.number && b.number) {
        known = ir::evaluate(node.compute, *a.number, *b.number);
        if (!known) return Progress::Misfit;
      } else if (a.kind && b.kind) {
        example = ir::evaluate(node.compute, one_of(*a.kind), one_of(*b.kind));
      }
    }
    if (known) {
      fates_[id] = {.is_defined = true, .number = known, .kind = known->kind};
      result_.presets.emplace_back(dynamic_[id].number, *known);
      return Progress::GoesOn;
    }
    ir::Node own = with_operands(node);
    own.outputs = {define(id, dynamic_[id])};
    if (example) note_kind(id, example->kind);
    graph_.nodes.push_back(std::move(own));
    return Progress::GoesOn;
  }

  // A view that moves has the type that it has there.
  ir::Node at_start(ir::Node view) {
    view.inputs[kMovingIndex] = graph_.add_constant(0);
    if (view.window != 0) view.inputs[kMovingIndex + 1] = graph_.add_constant(view.window);
    return view;
  }

  Progress add_call(const ir::Node& node) {
    ir::Node own = with_operands(node);
    leaves_.clear();
    ir::for_each_result(dynamic_, node, [&](ValueId id) { leaves_.push_back(id); });
    bool has_shapes = true;
    own.for_each_read(graph_, [&](ValueId id) { has_shapes &= !graph_[id].type.dynamic; });
    ops::Verdict verdict = ops::Verdict::Unknown;
    own.varies = has_moving_index(graph_, own);
    if (has_shapes && node.derivable && given_.seen == nullptr) {
      modes_.grad_enabled = node.grad_enabled;
      verdict = own.varies ? typing_.derive(graph_, at_start(own), modes_)
                           : typing_.derive(graph_, own, modes_);
    }
    if (verdict == ops::Verdict::Raises) return Progress::InDoubt;
    if (verdict == ops::Verdict::Known) {
      if (const Progress progress = judge_derived(node); progress != Progress::GoesOn)
        return progress;
      if (gives_back_operand(node)) return Progress::GoesOn;
      define_derived(node, own);
    } else if (has_shapes && given_.seen != nullptr && !node.reads_data) {
      define_observed(*given_.seen);
    } else {
      own.varies = true;
      define_as_recorded(node);
    }
    for (ValueId& id : own.outputs) {
      if (dynamic_[id].kind != ValueKind::List) {
        id = fates_[id].id;
        continue;
      }
      ir::Value list = dynamic_[id];
      for (ValueId& item : list.items) item = fates_[item].id;
      id = graph_.add(std::move(list));
    }
    graph_.nodes.push_back(std::move(own));
    return Progress::GoesOn;
  }

  // Whether the results are such as the rest of the trace was recorded for.
  [[nodiscard]] Progress judge_derived(const ir::Node& node) const {
    using Kind = ops::Result::Kind;
    const ops::Results& results = typing_.results();
    if (results.size() != leaves_.size()) return Progress::Misfit;
    for (std::size_t index = 0; index < results.size(); ++index) {
      const ops::Result& result = results[index];
      const ir::Value& recorded = dynamic_[leaves_[index]];
      const bool is_tensor = result.kind != Kind::Number && result.kind != Kind::Undefined;
      if (is_tensor != (recorded.kind == ValueKind::Tensor)) return Progress::InDoubt;
      if (!is_tensor) continue;
      if (result.type.sizes.size() != recorded.type.sizes.size()) return Progress::Misfit;
      if (!recorded.type.admits(result.type)) return Progress::InDoubt;
      if (result.kind != Kind::Fresh &&
          dynamic_[ir::base_of(dynamic_, node, result)].storage != recorded.storage)
        return Progress::InDoubt;
    }
    return Progress::GoesOn;
  }

  // As `contiguous` may. Such a node is left out.
  bool gives_back_operand(const ir::Node& node) {
    const ops::Results& results = typing_.results();
    if (node.effect != ir::Effect::Pure || results.size() != 1 ||
        results[0].kind != ops::Result::Kind::Same || fates_[leaves_[0]].is_output)
      return false;
    const Fate& base = fates_[ir::base_of(dynamic_, node, results[0])];
    fates_[leaves_[0]] = {.id = base.id, .is_defined = true, .object = base.object};
    return true;
  }

  void define_derived(const ir::Node& node, const ir::Node& own) {
    using Kind = ops::Result::Kind;
    for (std::size_t index = 0; index < leaves_.size(); ++index) {
      const ValueId id = leaves_[index];
      const ops::Result& result = typing_.results()[index];
      if (dynamic_[id].kind != ValueKind::Tensor) {
        define(id, dynamic_[id]);
        if (result.type.dtype == at::kDouble) note_kind(id, Number::Kind::Float);
        if (result.type.dtype == at::kLong) note_kind(id, Number::Kind::Int);
        continue;
      }
      const bool is_fresh = result.kind == Kind::Fresh;
      define(id, {.kind = ValueKind::Tensor,
                  .lineage = result.lineage != ops::Lineage::Unknown ? result.lineage
                                                                     : dynamic_[id].lineage,
                  .type = result.type,
                  .storage =
                      is_fresh ? next_storage_++ : graph_[ir::base_of(graph_, own, result)].storage,
                  .offset = result.offset});
      fates_[id].object =
          result.kind == Kind::Same ? fates_[ir::base_of(dynamic_, node, result)].object : id;
    }
  }

  void define_observed(const runtime::Observations& seen) {
    for (const ValueId id : leaves_) {
      ir::Value value = dynamic_[id];
      if (value.kind == ValueKind::Tensor) {
        value.type = seen[id].type;
        value.offset = seen[id].offset;
        value.storage =
            seen[id].alias >= 0 ? graph_[fates_[seen[id].alias].id].storage : next_storage_++;
        fates_[id].object = seen[id].is_same ? fates_[seen[id].alias].object : id;
      }
      define(id, std::move(value));
    }
  }

  // The dynamic graph's guess at which memory a result shares errs towards sharing, and is checked.
  void define_as_recorded(const ir::Node& node) {
    for (const ValueId id : leaves_) {
      ir::Value value = dynamic_[id];
      ValueId base = kNone;
      const auto consider = [&](ValueId other) {
        if (fates_[other].id != kNone && dynamic_[other].storage == value.storage) base = other;
      };
      if (value.kind == ValueKind::Tensor) {
        node.for_each_read(dynamic_, consider);
        std::ranges::for_each(leaves_, consider);
        value.storage = base == kNone ? next_storage_++ : graph_[fates_[base].id].storage;
        if (base != kNone) value.offset += graph_[fates_[base].id].offset - dynamic_[base].offset;
      }
      if (keeps_shape(node)) {
        const ir::Value& self = graph_[fates_[node.inputs[0]].id];
        const bool requires_grad = value.type.requires_grad;
        value.type = self.type;
        value.type.requires_grad = requires_grad;
        value.offset = self.offset;
        fates_[id].object = fates_[node.inputs[0]].object;
      }
      define(id, std::move(value));
    }
  }

  const ir::Graph& dynamic_;
  const runtime::Given& given_;
  std::vector<Fate> fates_;
  ir::Graph graph_;
  Specialised result_;
  ir::Typing typing_;
  ops::Modes modes_ = ops::Modes::current();
  std::vector<ValueId> leaves_;  // the results of the node in hand
  std::int32_t next_storage_ = 0;
};

}  // namespace

Specialised specialise(const ir::Graph& dynamic, const runtime::Given& given) {
  return Specialiser(dynamic, given).run();
}

bool has_moving_index(const ir::Graph& graph, const ir::Node& node) {
  const auto is_fixed = [&](ValueId id) { return graph[id].number == ir::kNoNumber; };
  return (node.op == ops::known().select || node.window != 0) && is_fixed(node.inputs[1]) &&
         !is_fixed(node.inputs[kMovingIndex]);
}

bool keeps_shape(const ir::Node& node) {
  return node.is(ops::InPlace) && !node.is(ops::Reshapes) && !node.is(ops::Rebinds) &&
         node.effect == ir::Effect::Writes && node.outputs.size() == 1 &&
         node.writes == std::vector{node.inputs[0]};
}

}  // namespace slipstream::compile
