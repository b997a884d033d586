#include "saved/read_graph.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "ir/compute.h"
#include "ir/typing.h"
#include "saved/errors.h"
#include "saved/file.h"

namespace slipstream::saved {
namespace {

using c10::TypeKind;
using ir::ValueId;
using ir::ValueKind;

constexpr std::size_t kMaxValues = 200'000;

class GraphReader {
 public:
  GraphReader(std::span<const at::Tensor> weights, std::size_t sites)
      : weights_(weights), sites_(sites) {}

  ir::Graph read(const Json& trace) && {
    declared_ = trace["values"].items().size();
    insist(declared_ <= kMaxValues, "a trace has more than ", kMaxValues, " values");
    for (const Json& each : trace["values"].items()) declare(each);
    for (const Json& each : trace["nodes"].items()) {
      ir::Node node = each.find("call") != nullptr    ? call(each)
                      : each.find("check") != nullptr ? check(each)
                                                      : compute(each);
      node.site = each["site"].index(sites_);
      graph_.nodes.push_back(std::move(node));
    }
    return std::move(graph_);
  }

 private:
  void declare(const Json& json) {
    if (json.as<std::string>() != nullptr) {
      insist(json.text() == "number", "a value is neither a tensor nor a number");
      graph_.add({.kind = ValueKind::Scalar, .number = numbers_++});
      return;
    }
    ir::TensorType type = plain_;
    type.dtype = dtype_named(json["dtype"].text());
    type.sizes = read_dims(json["sizes"]);
    type.strides = read_dims(json["strides"]);
    type.dynamic = json["dynamic"].truth();
    checked_span(type.sizes, type.strides);
    graph_.add({.kind = ValueKind::Tensor,
                .type = std::move(type),
                .storage = json["storage"].index(declared_)});
  }

  [[nodiscard]] ValueId value(const Json& position, ValueKind kind) const {
    const ValueId id = position.index(declared_);
    insist(graph_[id].kind == kind, "value ", id, " is of the wrong kind");
    return id;
  }

  ValueId tensor(const Json& json) {
    if (const Json* weight = json.find("weight"))
      return graph_.add_constant(weights_[weight->index(weights_.size())]);
    if (const Json* number = json.find("wrapped")) {
      const c10::IValue literal = read_literal(*number);
      insist(literal.isScalar(), "it wraps what is no number");
      return graph_.add_constant(at::native::wrapped_scalar_tensor(literal.toScalar()));
    }
    return value(json["value"], ValueKind::Tensor);
  }

  ValueId number(const Json& json, TypeKind kind = TypeKind::NumberType) {
    if (const Json* position = json.find("value")) return value(*position, ValueKind::Scalar);
    const c10::IValue literal = read_literal(json);
    insist(kind == TypeKind::NumberType  ? literal.isScalar()
           : kind == TypeKind::FloatType ? literal.isDouble()
           : kind == TypeKind::BoolType  ? literal.isBool()
                                         : literal.isInt(),
           "an operand is not the number that it should be");
    return graph_.add_constant(literal);
  }

  ValueId list(const Json& json, const c10::TypePtr& type, const c10::TypePtr& real_type) {
    c10::impl::GenericList constants(type);
    std::vector<ValueId> items;
    bool is_constant = true;
    for (const Json& item : json.items()) {
      const ir::Value& own = graph_[items.emplace_back(operand(item, type, real_type))];
      insist(own.kind != ValueKind::List, "a list has a list in it");
      is_constant &= own.kind == ValueKind::Constant && !own.constant.isTensor();
    }
    if (!is_constant || type->kind() == TypeKind::TensorType ||
        type->kind() == TypeKind::OptionalType)
      return graph_.add(
          {.kind = ValueKind::List, .constant = constants, .items = std::move(items)});
    for (const ValueId item : items) constants.push_back(graph_[item].constant);
    return graph_.add_constant(constants);
  }

  // A schema calls a dtype or a size an int, and gives its real type apart.
  ValueId operand(const Json& json, const c10::TypePtr& type, const c10::TypePtr& real_type) {
    switch (const TypeKind kind = real_type->kind()) {
      case TypeKind::OptionalType:
        if (json.is_null()) return graph_.add_constant({});
        return operand(json, type->containedType(0), real_type->containedType(0));
      case TypeKind::ListType:
        return list(json, type->containedType(0), real_type->containedType(0));
      case TypeKind::TensorType: return tensor(json);
      case TypeKind::NumberType:
      case TypeKind::FloatType:
      case TypeKind::BoolType:
      case TypeKind::IntType:
      case TypeKind::SymIntType: return number(json, kind);
      case TypeKind::StringType: return graph_.add_constant(json.text());
      case TypeKind::ScalarTypeType: return graph_.add_constant(dtype_named(json.text()));
      case TypeKind::LayoutType: return graph_.add_constant(json.integer(0, 0));
      case TypeKind::MemoryFormatType: return memory_format(json);
      case TypeKind::DeviceObjType:
        insist(json.text() == "cpu", "it names another device than the CPU");
        return graph_.add_constant(c10::Device(c10::kCPU));
      default: refuse("an operand has the type ", real_type->str());
    }
  }

  ValueId memory_format(const Json& json) {
    return graph_.add_constant(json.index(static_cast<int>(c10::MemoryFormat::NumOptions)));
  }

  ValueId result(const Json& json, const c10::TypePtr& type) {
    if (type->kind() == TypeKind::TensorType)
      return json.is_null() ? graph_.add_constant(at::Tensor()) : value(json, ValueKind::Tensor);
    if (*type != *c10::ListType::ofTensors()) {
      insist(type->isSubtypeOf(*c10::NumberType::get()) || type->kind() == TypeKind::BoolType,
             "a result has the type ", type->str());
      return value(json, ValueKind::Scalar);
    }
    ir::Value all{.kind = ValueKind::List,
                  .constant = c10::impl::GenericList(c10::TensorType::get())};
    for (const Json& item : json.items()) all.items.push_back(value(item, ValueKind::Tensor));
    return graph_.add(std::move(all));
  }

  // The file has no say in what an operator does.
  void note_effects(ir::Node& node, const ops::Operator& op) const {
    std::vector<c10::IValue> arguments;
    arguments.reserve(node.inputs.size());
    for (const ValueId id : node.inputs) {
      // Whether it draws or writes may depend on a number, so one that varies counts as true.
      arguments.push_back(graph_[id].kind == ValueKind::Scalar ? c10::IValue(1)
                                                               : graph_[id].constant);
    }
    for (const std::size_t position :
         op.written(ops::Arguments(arguments.data(), arguments.size()))) {
      graph_.for_each_leaf(node.inputs[position], [&](ValueId id) {
        if (graph_[id].kind == ValueKind::Tensor) return node.writes.push_back(id);
        insist(graph_[id].constant.isNone(), "it writes to a constant");
      });
    }
    node.effect = op.draws(ops::Arguments(arguments.data(), arguments.size())) ? ir::Effect::Draws
                  : node.writes.empty()                                        ? ir::Effect::Pure
                                                                               : ir::Effect::Writes;
    node.reads_data = op.is(ops::ReadsData);
  }

  ir::Node call(const Json& json) {
    const std::string& name = json["call"].text();
    const std::optional<ops::Operator> op = ops::Operator::find(name);
    if (!op) refuse("this PyTorch has no operator \"", name, "\"");
    if (const char* objection = objection_to(*op))
      refuse("the operator \"", name, "\" ", objection);
    const c10::FunctionSchema& schema = op->schema();
    const Json::Array& operands = json["operands"].items();
    const Json::Array& results = json["results"].items();
    insist(
        operands.size() <= schema.arguments().size() && results.size() == schema.returns().size(),
        "the operands or the results do not fit ", schema);
    ir::Node node{.op = op, .varies = true, .derivable = json["derivable"].truth()};
    // A later PyTorch may have more arguments.
    for (const c10::Argument& argument : schema.arguments()) {
      const std::size_t position = node.inputs.size();
      insist(position < operands.size() || argument.default_value(), "an operand of ", name,
             " is missing");
      node.inputs.push_back(
          position < operands.size()
              ? operand(operands[position], argument.type(), argument.real_type())
              : graph_.add_constant(argument.default_value().value_or(c10::IValue())));
    }
    for (const c10::Argument& returned : schema.returns())
      node.outputs.push_back(result(results[node.outputs.size()], returned.type()));
    note_effects(node, *op);
    return node;
  }

  ir::Node check(const Json& json) {
    const ValueId expected = number(json["equals"]);
    insist(ir::to_number(graph_[expected].constant).has_value(), "a check is not of a real number");
    return {.kind = ir::NodeKind::Check,
            .inputs = {value(json["check"], ValueKind::Scalar), expected}};
  }

  ir::Node compute(const Json& json) {
    using ir::Compute;
    const std::string& name = json["compute"].text();
    const auto* found = std::ranges::find(ir::kComputeNames, name);
    insist(found != ir::kComputeNames.end(), "it has the unknown computation \"", name, "\"");
    const auto what = static_cast<Compute>(found - ir::kComputeNames.begin());
    const Json::Array& operands = json["operands"].items();
    insist(operands.size() == (what == Compute::Wrap ? 1 : 2), name,
           " has the wrong number of operands");
    const auto given_tensor = [&](const Json& each) {
      return value(each["value"], ValueKind::Tensor);
    };
    const auto real_number = [&](const Json& each) {
      const ValueId id = number(each);
      insist(!graph_[id].constant.isComplexDouble(), name, " is of a complex number");
      return id;
    };
    ir::Node node{.kind = ir::NodeKind::Compute, .compute = what};
    node.outputs = {
        value(json["result"], what == Compute::Wrap ? ValueKind::Tensor : ValueKind::Scalar)};
    if (what >= Compute::Wrap) {
      for (const Json& each : operands) node.inputs.push_back(real_number(each));
    } else {
      node.inputs = {given_tensor(operands[0]), what == Compute::Same ? given_tensor(operands[1])
                                                : what == Compute::IsContiguous
                                                    ? memory_format(operands[1])
                                                    : graph_.add_constant(operands[1].integer())};
    }
    const ir::TensorType& type = graph_[node.outputs[0]].type;
    insist(what != Compute::Wrap ||
               (type.sizes.empty() && !type.dynamic &&
                (type.dtype == at::kFloat || type.dtype == at::kDouble || type.dtype == at::kLong)),
           "a wrapped number has the wrong type");
    return node;
  }

  std::span<const at::Tensor> weights_;
  std::size_t sites_;
  std::size_t declared_ = 0;
  ir::NumberId numbers_ = 0;
  ir::TensorType plain_ = ir::TensorType::of(at::scalar_to_tensor(0));
  ir::Graph graph_;
};

// Its example must be one that the operator could have given. So no constant is far from that.
void verify_sizes(const ir::Graph& graph, const ir::Node& node, ir::Typing& typing) {
  ops::Modes modes = ops::Modes::current();
  modes.grad_enabled = false;
  const ops::Verdict verdict = typing.derive(graph, node, modes);
  bool fits = verdict != ops::Verdict::Raises;
  std::size_t index = 0;
  ir::for_each_result(graph, node, [&](ValueId id) {
    if (verdict != ops::Verdict::Known || !fits) return;
    fits = index < typing.results().size() &&
           typing.results()[index].type.sizes == graph[id].type.sizes;
    ++index;
  });
  insist(fits, "the sizes of a call of ", ir::name_of(node), " are not as it says");
}

}  // namespace

const char* objection_to(const ops::Operator& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().rfind(':') + 1);
  if (!op.is(ops::Builtin) || op.is(ops::Custom)) return "is not one of ATen's own";
  if (op.autocast().is_on()) return "needs autocast";
  if (op.is(ops::Hidden) || op.is(ops::Rebinds) || op.is(ops::Reshapes) ||
      std::ranges::any_of(schema.arguments(), &c10::Argument::is_out))
    return "does more than compute with the elements of tensors";
  // ATen trusts the callers of these.
  const bool is_private = name.starts_with('_') && !name.starts_with("__") &&
                          !name.starts_with("_unique") && name != "_grouped_mm" &&
                          op.row().name.empty();
  const auto has = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (is_private || has("as_strided") || has("_reshape_alias") || has("backward") ||
      has("mkldnn") || has("fbgemm") || has("sparse") || has("quant") || has("pack_mm"))
    return "does not check its arguments";
  return nullptr;
}

c10::IValue read_literal(const Json& json) {
  if (const auto* truth = json.as<bool>()) return *truth;
  if (const auto* integer = json.as<std::int64_t>()) return *integer;
  if (const auto* real = json.as<double>()) return *real;
  if (const auto* text = json.as<std::string>()) return *text;
  if (json.is_null()) return {};
  if (const Json* imaginary = json.find("imaginary")) {
    const c10::IValue parts[] = {read_literal(json["real"]), read_literal(*imaginary)};
    insist(parts[0].isDouble() && parts[1].isDouble(),
           "a complex number has other parts than floats");
    return c10::complex<double>(parts[0].toDouble(), parts[1].toDouble());
  }
  const std::string& name = json["float"].text();
  insist(name == "nan" || name == "inf" || name == "-inf", "it has the unknown float \"", name,
         "\"");
  return std::stod(name);
}

ir::Graph read_graph(const Json& trace, std::span<const at::Tensor> weights, std::size_t sites) {
  return GraphReader(weights, sites).read(trace);
}

void verify_graph(const ir::Graph& graph) {
  if (const std::optional<std::string> problem = ir::verify(graph))
    refuse("in a trace, ", *problem);
  ir::Typing typing;
  for (const ir::Node& node : graph.nodes) {
    if (node.op && node.derivable) verify_sizes(graph, node, typing);
  }
}

}  // namespace slipstream::saved
