#include "runtime/draws.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

namespace slipstream::runtime {
namespace {

at::CPUGeneratorImpl& impl_of(const at::Generator& generator) {
  return *static_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
}

}  // namespace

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

}  // namespace slipstream::runtime
