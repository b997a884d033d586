#include "backends/export.h"

#include <algorithm>
#include <unordered_map>

#include "bridge/torch_objects.h"
#include "cpython/lists.h"

namespace slipstream::backends {
namespace {

using cpython::list_of;
using cpython::Ref;
using ir::ValueId;
using ir::ValueKind;

// Each method gives null, or false, with an error set.
class FxWriter {
 public:
  FxWriter(const ir::Graph& graph, PyObject* fx) : graph_(graph), fx_(fx) {}

  bool write(std::span<const ValueId> inputs, std::span<const ir::Node> nodes,
             std::span<const ValueId> outputs) {
    for (const ValueId id : inputs) {
      if (!(nodes_[id] = Ref::steal(PyObject_CallMethod(fx_, "add_input", nullptr)))) return false;
    }
    if (!std::ranges::all_of(nodes, [&](const ir::Node& node) { return add(node); })) return false;
    const Ref results = list_of(outputs, [&](ValueId id) { return nodes_.at(id); });
    return results && Ref::steal(PyObject_CallMethod(fx_, "finish", "O", results.get()));
  }

 private:
  Ref operand(ValueId id, const c10::Argument& argument) {
    const ir::Value& value = graph_[id];
    if (value.kind == ValueKind::Tensor) return nodes_.at(id);
    if (value.kind == ValueKind::Constant)
      return Ref::steal(bridge::to_object(value.constant, argument));
    return list_of(value.items, [&](ValueId item) { return operand(item, argument); });
  }

  bool add(const ir::Node& node) {
    const c10::FunctionSchema& schema = node.op->schema();
    std::size_t position = 0;
    const Ref arguments = list_of(
        node.inputs, [&](ValueId id) { return operand(id, schema.arguments()[position++]); });
    const Ref call =
        Ref::steal(arguments ? PyObject_CallMethod(fx_, "add_call", "ssO", schema.name().c_str(),
                                                   schema.overload_name().c_str(), arguments.get())
                             : nullptr);
    return call && (node.outputs.size() == 1 ? define(node.outputs[0], call)
                                             : define_each(node.outputs, call));
  }

  bool define(ValueId id, const Ref& node) {
    nodes_[id] = node;
    return define_each(graph_[id].items, node);
  }

  bool define_each(std::span<const ValueId> ids, const Ref& sequence) {
    for (Py_ssize_t index = 0; index < std::ssize(ids); ++index) {
      const Ref item =
          Ref::steal(PyObject_CallMethod(fx_, "add_item", "On", sequence.get(), index));
      if (!item || !define(ids[index], item)) return false;
    }
    return true;
  }

  const ir::Graph& graph_;
  PyObject* fx_;
  std::unordered_map<ValueId, Ref> nodes_;
};

}  // namespace

bool export_nodes(const ir::Graph& graph, std::span<const ValueId> inputs,
                  std::span<const ir::Node> nodes, std::span<const ValueId> outputs, PyObject* fx) {
  return FxWriter(graph, fx).write(inputs, nodes, outputs);
}

}  // namespace slipstream::backends
