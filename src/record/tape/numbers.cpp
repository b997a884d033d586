// The nodes that compute and check numbers, and the operands that take them.
#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/compute.h"
#include "record/tape/state.h"

namespace slipstream::record {

using ir::Compute;
using ir::Number;

void Tape::State::insert(ir::Node node, std::size_t& at) {
  node.site = current_site();
  graph.nodes.insert(graph.nodes.begin() + static_cast<std::ptrdiff_t>(at), std::move(node));
  for (std::size_t op = taken; op < ends.size(); ++op) ends[op] += ends[op] >= at ? 1 : 0;
  if (at++ == taken_end) ++taken_end;
}

ValueId Tape::State::as_taken(TensorId tensor) const {
  std::optional<ValueId> read;
  for (std::size_t at = taken_end; !read && at < graph.nodes.size(); ++at) {
    graph.nodes[at].for_each_read(graph, [&](ValueId id) {
      if (graph[id].kind == ValueKind::Tensor && tensor_of_value[id] == tensor) read = id;
    });
  }
  return read.value_or(tensors[tensor].latest);
}

ValueId Tape::State::add_number() {
  const auto id = static_cast<ir::NumberId>(value_of_number.size());
  return value_of_number.emplace_back(graph.add({.kind = ValueKind::Scalar, .number = id}));
}

ir::NumberId Tape::State::free_number(std::size_t check) {
  const ir::Node& node = graph.nodes[check];
  if (node.kind != ir::NodeKind::Check) return ir::kNoNumber;
  const c10::IValue& seen = graph[node.inputs[1]].constant;
  if (!seen.isInt() && !seen.isDouble()) return ir::kNoNumber;
  const auto id = static_cast<ir::NumberId>(value_of_number.size());
  graph.values[value_of_number.emplace_back(node.inputs[0])].number = id;
  graph.nodes.erase(graph.nodes.begin() + static_cast<std::ptrdiff_t>(check));
  for (std::size_t op = taken; op < ends.size(); ++op) ends[op] -= ends[op] > check ? 1 : 0;
  has_checks = true;
  return id;
}

ValueId Tape::State::value_of(const Term& term) {
  return term.varies() ? value_of_number[term.id] : graph.add_constant(ir::to_ivalue(term.now));
}

ValueId Tape::State::compute(Compute op, ValueId a, ValueId b, std::size_t& at) {
  const ValueId result = add_number();
  insert({.kind = ir::NodeKind::Compute, .inputs = {a, b}, .outputs = {result}, .compute = op}, at);
  return result;
}

void Tape::State::check(ValueId number, Number expected, std::size_t& at) {
  has_checks = true;
  insert({ir::NodeKind::Check, {}, {number, graph.add_constant(ir::to_ivalue(expected))}}, at);
}

ValueId Tape::State::size_of(ValueId tensor, std::int64_t dim, std::size_t& at) {
  if (!graph[tensor].type.dynamic) return graph.add_constant(graph[tensor].type.sizes[dim]);
  return compute(Compute::Size, tensor, graph.add_constant(dim), at);
}

void Tape::State::pin_layout(ValueId tensor, std::size_t& at) {
  const ir::TensorType type = graph[tensor].type;
  for (std::int64_t dim = 0; type.dynamic && dim < std::ssize(type.sizes); ++dim) {
    check(size_of(tensor, dim, at), Number::of(type.sizes[dim]), at);
    check(compute(Compute::Stride, tensor, graph.add_constant(dim), at),
          Number::of(type.strides[dim]), at);
  }
}

ValueId Tape::State::list_of(c10::TypePtr type, std::vector<ValueId> items) {
  return graph.add({.kind = ValueKind::List,
                    .constant = c10::impl::GenericList(std::move(type)),
                    .items = std::move(items)});
}

namespace {

constexpr std::ptrdiff_t kMaxNumbersInData = 16;

// False unless it is a number, or nested sequences of numbers.
bool flatten(const Given& data, std::vector<Term>& terms) {
  if (data.kind == Given::Kind::Number) terms.push_back(data.term);
  return data.kind == Given::Kind::Number ||
         (data.is_sequence() &&
          std::ranges::all_of(data.items, [&](const Given& item) { return flatten(item, terms); }));
}

// Puts the registers among a call's Python arguments into the one operator that it ran. They go by
// position and by name. Equal values only confirm that.
class Binder {
 public:
  Binder(Tape::State& tape, ir::Node node)
      : tape_(tape), graph_(tape.graph), node_(std::move(node)) {}

  bool bind(std::span<const Given> arguments) {
    const c10::FunctionSchema& schema = node_.op->schema();
    for (std::size_t position = 0; position < arguments.size(); ++position) {
      const Given& given = arguments[position];
      if (!given.keyword.empty()) {
        const std::optional<int> index = schema.argumentIndexWithName(given.keyword);
        if (given.varies() && !(index && bind(given, *index))) return false;
        continue;
      }
      if (position >= node_.inputs.size() || schema.arguments()[position].kwarg_only())
        return false;
      const auto rest = arguments.subspan(position);
      const auto numbers = std::ranges::find_if(rest, [](const Given& each) {
        return each.kind != Given::Kind::Number || !each.keyword.empty();
      });
      const bool is_last =
          position + 1 == node_.inputs.size() || schema.arguments()[position + 1].kwarg_only();
      if (is_last && numbers - rest.begin() > 1) {  // as in `view(a, b)`
        if (!bind({.kind = Given::Kind::Tuple, .items = {rest.begin(), numbers}}, position)) {
          return false;
        }
        position += numbers - rest.begin() - 1;
      } else if (!bind(given, position)) {
        return false;
      }
    }
    graph_.nodes[tape_.taken_end].inputs = std::move(node_.inputs);
    return true;
  }

 private:
  static constexpr ValueId kMisfit = -1;

  bool bind(const Given& given, std::size_t position) {
    ValueId& input = node_.inputs[position];
    if (given.kind == Given::Kind::Tensor) {
      return graph_[input].kind == ValueKind::Tensor &&
             tape_.tensor_of_value[input] == given.tensor;
    }
    if (!given.varies()) return given.kind != Given::Kind::Number || is_constant(input);
    if (!is_constant(input)) return false;
    const c10::IValue seen = graph_[input].constant;
    input = seen.isList()     ? list(given, seen.toList())
            : seen.isTensor() ? wrapped(given, seen.toTensor(), position)
                              : number(given, seen);
    return input != kMisfit;
  }

  [[nodiscard]] bool is_constant(ValueId id) const {
    return graph_[id].kind == ValueKind::Constant;
  }

  ValueId number(const Given& given, const c10::IValue& seen) {
    if (given.kind != Given::Kind::Number) return kMisfit;
    const std::optional<Number> recorded = ir::to_number(seen);
    if (recorded == given.term.now) return tape_.value_of(given.term);
    if (!recorded || recorded != ir::evaluate(Compute::ToFloat, given.term.now, {})) return kMisfit;
    std::size_t at = tape_.taken_end;
    const ValueId whole = tape_.value_of(given.term);
    return tape_.compute(Compute::ToFloat, whole, whole, at);
  }

  // One number may stand for all the items.
  ValueId list(const Given& given, const c10::impl::GenericList& seen) {
    if (given.is_sequence() ? given.items.size() != seen.size() : seen.empty()) return kMisfit;
    std::vector<ValueId> items;
    for (std::size_t index = 0; index < seen.size(); ++index) {
      items.push_back(number(given.is_sequence() ? given.items[index] : given, seen.get(index)));
      if (items.back() == kMisfit) return kMisfit;
    }
    return tape_.list_of(seen.elementType(), std::move(items));
  }

  ValueId wrapped(const Given& given, const at::Tensor& seen, std::size_t position) {
    if (given.kind != Given::Kind::Number || !seen.defined() ||
        !seen.unsafeGetTensorImpl()->is_wrapped_number() ||
        ir::to_number(ir::number_in(seen)) != given.term.now) {
      return kMisfit;
    }
    // These would convert it to float32 first, and in that type a kernel can read it.
    ir::TensorType self = graph_[node_.inputs[0]].type;
    self.dynamic = false;
    const bool narrow =
        position == 1 && self.dtype == at::kFloat && self.is_plain() && node_.op->converts_number();
    const ValueId result =
        tape_.define(ir::wrap(given.term.now, narrow ? at::kFloat : seen.scalar_type()), true);
    tape_.wrapped[seen.unsafeGetTensorImpl()] = result;
    graph_.values[result].type.dynamic = false;
    std::size_t at = tape_.taken_end;
    tape_.insert({.kind = ir::NodeKind::Compute,
                  .inputs = {tape_.value_of(given.term)},
                  .outputs = {result},
                  .compute = Compute::Wrap},
                 at);
    return result;
  }

  Tape::State& tape_;
  ir::Graph& graph_;
  ir::Node node_;
};

}  // namespace

bool Tape::gave_back_operand() const {
  const State& tape = *state_;
  bool found = false;
  for (const ir::Node& node : std::span(tape.graph.nodes).subspan(tape.taken_end)) {
    if (tape.dynamic && (node.varies || !node.op) && node.effect == ir::Effect::Pure) continue;
    ir::for_each_result(tape.graph, node, [&](ValueId result) {
      if (tape.graph[result].kind != ValueKind::Tensor) return;
      node.for_each_read(tape.graph, [&](ValueId operand) {
        found |= tape.graph[operand].kind == ValueKind::Tensor &&
                 tape.tensor_of_value[operand] == tape.tensor_of_value[result] &&
                 std::ranges::count(node.writes, operand) == 0 && node.op != ops::known().identity;
      });
    });
  }
  return found;
}

bool Tape::bind(std::span<const Given> arguments) {
  State& tape = *state_;
  if (tape.ends.size() != tape.taken + 1 || tape.ends.back() == tape.taken_end) return false;
  const ir::Node& node = tape.graph.nodes[tape.taken_end];
  if (tape.ends.back() > tape.taken_end + 1 &&
      tape.graph.nodes[tape.taken_end + 1].op == ops::known().copy)
    return false;  // it had an `out`
  // A probability of zero may be why it does not draw.
  if (!node.op || (node.is(ops::Seeded) && node.effect < ir::Effect::Draws)) {
    return false;
  }
  return Binder(tape, node).bind(arguments);
}

// The tape has a copy of a constant for that tensor. Each number that varies is written into it.
bool Tape::bind_data(const Given& data) {
  State& tape = *state_;
  std::vector<Term> terms;
  const auto is_copy = [&](const ir::Node& node) {
    return node.op == ops::known().clone && tape.graph[node.inputs[0]].constant.isTensor();
  };
  const auto find_copy = [&] {
    return std::ranges::find_if(tape.graph.nodes | std::views::drop(tape.taken_end), is_copy);
  };
  if (!flatten(data, terms) || find_copy() == tape.graph.nodes.end() ||
      std::ranges::count_if(terms, &Term::varies) > kMaxNumbersInData) {
    return false;
  }
  ValueId filled = find_copy()->inputs[0];
  const at::Tensor seen = tape.graph[filled].constant.toTensor();
  const c10::ScalarType dtype = seen.scalar_type();
  if (!seen.is_cpu() || seen.numel() != std::ssize(terms) ||
      (dtype != at::kFloat && dtype != at::kDouble && dtype != at::kLong && dtype != at::kInt)) {
    return false;
  }
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (!terms[index].varies()) continue;
    const at::Tensor mask = at::detail::empty_cpu(seen.sizes(), at::kBool);
    std::fill_n(mask.mutable_data_ptr<bool>(), terms.size(), false);
    mask.mutable_data_ptr<bool>()[index] = true;
    const ValueId result = tape.define(seen.clone(), true);
    tape.graph.values[result].type.dynamic = false;
    std::size_t at = tape.taken_end;
    tape.insert({.op = ops::known().masked_fill,
                 .inputs = {std::exchange(filled, result), tape.graph.add_constant(mask),
                            tape.value_of(terms[index])},
                 .outputs = {result},
                 .derivable = true},
                at);
  }
  find_copy()->inputs[0] = filled;
  return true;
}

ir::NumberId Tape::add_number() { return state_->graph[state_->add_number()].number; }

ir::NumberId Tape::compute(Compute op, const Term& a, const Term& b) {
  std::size_t at = state_->taken_end;
  return state_->graph[state_->compute(op, state_->value_of(a), state_->value_of(b), at)].number;
}

ir::NumberId Tape::measure(Compute op, TensorId tensor, std::int64_t which) {
  State& tape = *state_;
  const ValueId value = tape.as_taken(tensor);
  const auto [entry, is_new] = tape.measures.try_emplace({op, value, which});
  if (is_new) {
    std::size_t at = tape.taken_end;
    const ValueId other =
        op == Compute::Same ? tape.as_taken(which) : tape.graph.add_constant(which);
    entry->second = tape.graph[tape.compute(op, value, other, at)].number;
  }
  return entry->second;
}

void Tape::check(const Term& term) {
  if (!state_->checked.insert(term.id).second) return;
  std::size_t at = state_->taken_end;
  state_->check(state_->value_of(term), term.now, at);
}

bool Tape::is_dynamic(TensorId tensor) const {
  return tensor != kNoTensor && state_->graph[state_->tensors[tensor].latest].type.dynamic;
}

void Tape::pin_layout(TensorId tensor) {
  std::size_t at = state_->taken_end;
  state_->pin_layout(state_->as_taken(tensor), at);
}

ir::NumberId Tape::free_number() {
  State& tape = *state_;
  if (tape.ends.size() != tape.taken + 1 || tape.ends.back() != tape.taken_end + 2)
    return ir::kNoNumber;
  return tape.free_number(tape.graph.nodes.size() - 1);
}

}  // namespace slipstream::record
