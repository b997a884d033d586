// Runs operators eagerly and writes them down as a graph, for tests of plans.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "exec/tensor/plan.h"
#include "ir/graph.h"
#include "testing.h"

namespace slipstream::testing {

// Finds an operator such as "add.Tensor", and gives the arguments left off the end their defaults.
inline c10::OperatorHandle resolve(const std::string& name, std::vector<c10::IValue>& arguments) {
  const std::size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), overload.c_str());
  const std::vector<c10::Argument>& formal = op.schema().arguments();
  while (arguments.size() < formal.size()) {
    arguments.push_back(formal[arguments.size()].default_value().value_or(c10::IValue()));
  }
  return op;
}

inline at::Tensor eager(const std::string& name, std::vector<c10::IValue> arguments) {
  resolve(name, arguments).callBoxed(arguments);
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
    const c10::OperatorHandle op = resolve(name, arguments);
    ir::Node node{.op = op};
    for (const c10::IValue& argument : arguments) node.inputs.push_back(operand(argument));
    if (op.schema().is_mutable()) {
      node.effect = ir::Effect::Writes;
      node.writes = {node.inputs[0]};
    }
    op.callBoxed(arguments);
    node.outputs = {define(arguments[0].toTensor())};
    graph_.nodes.push_back(std::move(node));
    return seen_.back();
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
    ir::Graph graph = graph_;
    for (const at::Tensor& tensor : expected) {
      graph.outputs.push_back(values_.at(tensor.unsafeGetTensorImpl()));
    }
    EXPECT_EQ(ir::verify(graph).value_or(""), "");
    const auto plan = exec::make_plan(std::move(graph), isa);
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
  struct IdleHost final : exec::Host {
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
