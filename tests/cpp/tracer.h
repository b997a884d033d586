// Runs operators eagerly and writes them down as a graph, for tests of plans.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "compile/pipeline.h"
#include "ir/graph.h"
#include "testing.h"

namespace slipstream::testing {

// Finds an operator such as "add.Tensor", and gives the arguments left off the end their defaults.
inline ops::Operator resolve(const std::string& name, std::vector<c10::IValue>& arguments) {
  const ops::Operator op = ops::Operator::named(name);
  const std::vector<c10::Argument>& formal = op.schema().arguments();
  while (arguments.size() < formal.size()) {
    arguments.push_back(formal[arguments.size()].default_value().value_or(c10::IValue()));
  }
  return op;
}

inline at::Tensor eager(const std::string& name, std::vector<c10::IValue> arguments) {
  resolve(name, arguments).handle().callBoxed(arguments);
  return arguments[0].toTensor();
}

class Tracer {
 public:
  at::Tensor input(const at::Tensor& tensor) {
    graph_.inputs.push_back(define(tensor));
    inputs_.push_back(tensor);
    return tensor;
  }

  at::Tensor operator()(const std::string& name, std::vector<c10::IValue> arguments) {
    const ops::Operator op = resolve(name, arguments);
    ir::Node node{.op = op};
    if (op.draws(ops::Arguments(arguments.data(), arguments.size())))
      node.effect = ir::Effect::Draws;
    for (const c10::IValue& argument : arguments) node.inputs.push_back(operand(argument));
    if (op.schema().is_mutable()) {
      node.effect = ir::Effect::Writes;
      graph_.for_each_leaf(node.inputs[0], [&](ir::ValueId id) { node.writes.push_back(id); });
    }
    op.handle().callBoxed(arguments);
    for (const c10::IValue& result : arguments) node.outputs.push_back(define(result.toTensor()));
    graph_.nodes.push_back(std::move(node));
    return arguments.empty() ? at::Tensor() : arguments[0].toTensor();
  }

  // All that has run so far, with these outputs.
  [[nodiscard]] ir::Graph graph(const std::vector<at::Tensor>& outputs) const {
    ir::Graph graph = graph_;
    for (const at::Tensor& tensor : outputs) {
      graph.outputs.push_back(values_.at(tensor.unsafeGetTensorImpl()));
    }
    EXPECT_EQ(ir::verify(graph).value_or(""), "");
    return graph;
  }

  struct Replay {
    std::vector<at::Tensor> outputs;
    std::string description;

    [[nodiscard]] bool mentions(const std::string& part) const {
      return description.find(part) != std::string::npos;
    }
  };

  // Plans the graph so far and runs it on the inputs. Fails the test if the plan gives up, or if
  // its outputs differ from eager's in type or in which of them share memory.
  [[nodiscard]] Replay replay(kernels::Isa isa, const std::vector<at::Tensor>& expected) const {
    const auto plan = compile::plan_stretch(graph(expected), {.isa = isa});
    std::vector<const at::Tensor*> inputs;
    inputs.reserve(inputs_.size());
    for (const at::Tensor& tensor : inputs_) inputs.push_back(&tensor);
    Replay replay{std::vector<at::Tensor>(expected.size()), plan->describe()};
    const Note note(replay.description);
    IdleHost host;
    EXPECT(plan->run(inputs.data(), replay.outputs.data(), host));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT(ir::TensorType::of(expected[i]).matches(replay.outputs[i]));
      for (std::size_t j = 0; j < i; ++j) {
        EXPECT_EQ(replay.outputs[i].is_alias_of(replay.outputs[j]),
                  expected[i].is_alias_of(expected[j]));
      }
    }
    return replay;
  }

 private:
  struct IdleHost final : runtime::Host {
    void release_interpreter() override {}
  };

  ir::ValueId define(const at::Tensor& tensor) {
    seen_.push_back(tensor);
    const auto storage = storages_.try_emplace(tensor.storage().unsafeGetStorageImpl(),
                                               static_cast<std::int32_t>(storages_.size()));
    return values_[tensor.unsafeGetTensorImpl()] = graph_.add({.kind = ir::ValueKind::Tensor,
                                                               .type = ir::TensorType::of(tensor),
                                                               .storage = storage.first->second,
                                                               .offset = tensor.storage_offset()});
  }

  ir::ValueId operand(const c10::IValue& argument) {
    if (argument.isTensor()) return values_.at(argument.toTensor().unsafeGetTensorImpl());
    if (!argument.isTensorList()) return graph_.add_constant(argument);
    ir::Value list{.kind = ir::ValueKind::List, .constant = c10::List<at::Tensor>()};
    for (const c10::IValue& item : argument.toListRef()) {
      list.items.push_back(values_.at(item.toTensor().unsafeGetTensorImpl()));
    }
    return graph_.add(std::move(list));
  }

  ir::Graph graph_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> seen_;  // keeps the addresses below from being used again
  std::unordered_map<const void*, ir::ValueId> values_;
  std::unordered_map<const void*, std::int32_t> storages_;
};

}  // namespace slipstream::testing
