// The text form of a graph.
#include <c10/util/strides.h>

#include <sstream>
#include <utility>

#include "ir/graph.h"

namespace slipstream::ir {
namespace {

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph) {}

  std::string print() {
    out_ << "graph(";
    list(graph_.inputs, &Printer::definition);
    out_ << "):\n";
    for (const Node& node : graph_.nodes) line(node);
    out_ << "  return (";
    list(graph_.outputs, &Printer::use);
    out_ << ")\n";
    return out_.str();
  }

 private:
  void list(const std::vector<ValueId>& ids, void (Printer::*each)(ValueId)) {
    const char* separator = "";
    for (const ValueId id : ids) {
      out_ << std::exchange(separator, ", ");
      (this->*each)(id);
    }
  }

  void type(const TensorType& type) {
    out_ << c10::toString(type.dtype) << c10::IntArrayRef(type.sizes);
    if (type.dynamic) {
      out_ << " or other sizes";
    } else if (c10::contiguous_strides(type.sizes) != type.strides) {
      out_ << " strides" << c10::IntArrayRef(type.strides);
    }
    if (!type.device.is_cpu()) out_ << ' ' << type.device;
    if (type.requires_grad) out_ << " grad";
  }

  void constant(const c10::IValue& value) {
    if (!value.isTensor()) {
      out_ << value;
    } else if (const at::Tensor& tensor = value.toTensor(); !tensor.defined()) {
      out_ << "None";
    } else if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      out_ << c10::IValue(tensor.item());
    } else {
      out_ << "literal ";
      type(TensorType::of(tensor));
    }
  }

  void use(ValueId id) {
    const Value& value = graph_[id];
    if (value.kind == ValueKind::Constant) return constant(value.constant);
    if (value.kind != ValueKind::List) return static_cast<void>(out_ << '%' << id);
    out_ << '[';
    list(value.items, &Printer::use);
    out_ << ']';
  }

  void definition(ValueId id) {
    const Value& value = graph_[id];
    if (value.kind == ValueKind::List) {
      out_ << '[';
      list(value.items, &Printer::definition);
      out_ << ']';
      return;
    }
    use(id);
    if (value.kind != ValueKind::Tensor) return;
    out_ << ": ";
    type(value.type);
  }

  void line(const Node& node) {
    out_ << "  ";
    list(node.outputs, &Printer::definition);
    if (!node.outputs.empty()) out_ << " = ";
    out_ << name_of(node) << '(';
    list(node.inputs, &Printer::use);
    out_ << ')';
    switch (node.effect) {
      case Effect::Writes: out_ << " writes"; break;
      case Effect::Draws: out_ << " draws"; break;
      case Effect::Backward: out_ << " differentiates"; break;
      case Effect::Custom: out_ << " custom"; break;
      case Effect::Pure: break;
    }
    out_ << '\n';
  }

  const Graph& graph_;
  std::ostringstream out_;
};

}  // namespace

std::string name_of(const Node& node) {
  if (node.op) return node.op->name();
  if (node.kind == NodeKind::Check) return "check";
  return std::string(kComputeNames[static_cast<std::size_t>(node.compute)]);
}

std::string to_string(const Graph& graph) { return Printer(graph).print(); }

}  // namespace slipstream::ir
