#include "exec/tensor/draws.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

#include "passes/overloads.h"

namespace slipstream::exec {
namespace {

at::CPUGeneratorImpl& impl_of(const at::Generator& generator) {
  return *static_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
}

}  // namespace

bool admit_generator(ir::Graph& graph, ir::Node& node) {
  bool on_cpu = true;
  ir::for_each_result(graph, node,
                      [&](ir::ValueId id) { on_cpu &= graph[id].type.device.is_cpu(); });
  if (!on_cpu || !node.op) return false;
  const c10::FunctionSchema& schema = node.op->schema();
  if (const std::optional<int> given = schema.argumentIndexWithName("generator")) {
    const ir::Value& generator = graph[node.inputs[*given]];
    return generator.kind == ir::ValueKind::Constant && generator.constant.isNone();
  }
  for (const c10::OperatorHandle& other : passes::overloads_of(schema.name())) {
    std::vector<c10::Argument> arguments = other.schema().arguments();
    const std::optional<int> position = other.schema().argumentIndexWithName("generator");
    if (!position) continue;
    arguments.erase(arguments.begin() + *position);
    if (arguments != schema.arguments()) continue;
    node.op = other;
    node.inputs.insert(node.inputs.begin() + *position, graph.add_constant({}));
    return true;
  }
  return false;
}

Draws::State Draws::State::of(const at::Generator& generator) {
  at::CPUGeneratorImpl& impl = impl_of(generator);
  return {impl.engine(), impl.next_float_normal_sample(), impl.next_double_normal_sample()};
}

void Draws::State::give_to(const at::Generator& generator) const {
  at::CPUGeneratorImpl& impl = impl_of(generator);
  impl.set_engine(engine);
  impl.set_next_float_normal_sample(next_float);
  impl.set_next_double_normal_sample(next_double);
}

Draws::Draws() {
  const at::Generator& shared = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(impl_of(shared).mutex_);
  copy_ = shared.clone();
  before_ = State::of(shared);
}

bool Draws::commit() {
  const at::Generator& shared = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(impl_of(shared).mutex_);
  const State now = State::of(shared);
  const at::mt19937_data_pod is = now.engine.data();
  const at::mt19937_data_pod was = before_.engine.data();
  if (is.seed_ != was.seed_ || is.left_ != was.left_ || is.state_ != was.state_ ||
      now.next_float != before_.next_float || now.next_double != before_.next_double) {
    return false;
  }
  State::of(copy_).give_to(shared);
  return true;
}

}  // namespace slipstream::exec
