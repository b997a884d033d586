#include "runtime/masks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/bernoulli_native.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>

#include "kernels/twister.h"
#include "ops/tensor_type.h"

namespace slipstream::runtime {
namespace {

// `mask` is dense, and is filled in the order of its memory.
bool fill_mask(const at::Tensor& mask, double chance, const at::Generator& generator) {
  auto& source = *static_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  const std::scoped_lock lock(source.mutex_);
  at::mt19937 engine = source.engine();
  at::mt19937_data_pod state = engine.data();
  kernels::Twister twister{state.state_, kernels::kTwisterWords + 1 - state.left_};
  if (state.left_ != 1 && std::cmp_not_equal(state.next_, twister.used)) return false;
  const auto bound = static_cast<std::uint64_t>(std::ceil(chance * 0x1p53));
  const auto count = static_cast<std::size_t>(mask.numel());
  if (mask.scalar_type() == at::kBool) {
    kernels::toss(kernels::best_isa(), twister, bound, {mask.mutable_data_ptr<bool>(), count});
  } else {
    kernels::toss(kernels::best_isa(), twister, bound, {mask.mutable_data_ptr<float>(), count});
  }
  state.next_ = twister.used;
  state.left_ = kernels::kTwisterWords + 1 - twister.used;
  engine.set_data(state);
  source.set_engine(engine);
  return true;
}

// Some builds of PyTorch take only a seed from the twister, and leave the tosses to MKL.
bool tosses_as_pytorch_does() {
  constexpr std::int64_t kTosses = 128;
  const at::Tensor ours = at::detail::empty_cpu({kTosses}, at::kBool);
  at::Tensor theirs = at::detail::empty_cpu({kTosses}, at::kBool);
  fill_mask(ours, 0.5, at::detail::createCPUGenerator());
  at::native::bernoulli_(theirs, 0.5, at::detail::createCPUGenerator());
  return std::equal(ours.const_data_ptr<bool>(), ours.const_data_ptr<bool>() + kTosses,
                    theirs.const_data_ptr<bool>());
}

bool can_be_filled(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_inference() &&
         std::cmp_greater_equal(tensor.storage().nbytes(),
                                (tensor.storage_offset() + tensor.numel()) * tensor.element_size());
}

}  // namespace

bool draw_mask(torch::jit::Stack& stack, bool in_place) {
  static const bool is_alike = tosses_as_pytorch_does();
  const at::Tensor& self = stack[0].toTensor();
  const double chance = stack[1].isDouble() ? stack[1].toDouble() : -1;
  const at::Generator generator =
      stack[2].isNone() ? at::detail::getDefaultCPUGenerator() : stack[2].toGenerator();
  const ops::TensorType type = ops::TensorType::of(self);
  if (!is_alike || !(chance >= 0 && chance <= 1) || !generator.device().is_cpu() ||
      !type.is_plain() || type.requires_grad || self.numel() == 0 ||
      (type.dtype != at::kBool && type.dtype != at::kFloat) || (in_place && !can_be_filled(self)))
    return false;
  const at::Tensor mask =
      in_place ? self : at::Tensor(at::detail::empty_cpu(self.sizes(), type.dtype));
  if (!fill_mask(mask, chance, generator)) return false;
  if (in_place) mask.unsafeGetTensorImpl()->bump_version();
  stack = {mask};
  return true;
}

}  // namespace slipstream::runtime
