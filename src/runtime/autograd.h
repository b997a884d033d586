// All that touches PyTorch's autograd graph. Its headers are slow to compile, so they stay in
// autograd.cpp.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace at {
class Tensor;
}
namespace c10 {
class OperatorHandle;
}

namespace slipstream::runtime {

// A run of the engine as an operator, which needs the GIL released:
//
//   backward(roots, seeds, targets, retain, create, accumulate, leaves, sums) -> gradients
//
// Without `accumulate` it gives a gradient for each target. With it, it gives the `grad` of each
// leaf that had none, and adds to `sums`, which are those of the others.
c10::OperatorHandle backward_operator();

enum BackwardArgument : std::uint8_t {
  kRoots,
  kSeeds,
  kTargets,
  kRetain,
  kCreate,
  kAccumulate,
  kLeaves,
  kSums,
};

bool is_leaf(const at::Tensor& tensor);
// Whether it is a leaf, and giving it a gradient runs no hook and converts nothing.
bool is_plain_leaf(const at::Tensor& tensor);

// Empty if it has none.
std::string grad_fn_name(const at::Tensor& tensor);
// The sequence number of the autograd node that this thread is running, or the largest number.
std::uint64_t running_sequence_number();

// Gives the tensor a `grad_fn` of that name, for a graph that a backward pass has used up. Another
// pass through it, to any of its ancestors, raises the usual error.
void give_spent_history(const at::Tensor& tensor, const std::string& name,
                        std::span<const at::Tensor* const> ancestors);

// Keeps the engine, which other threads run without the GIL, from some leaves' gradients for a
// scope.
class GradientLocks {
 public:
  // False if the engine is at this leaf's gradient just now.
  bool try_lock(const at::Tensor& leaf);

 private:
  struct Lock {
    std::shared_ptr<void> owner;  // of the mutex
    std::unique_lock<std::mutex> lock;
  };
  std::vector<Lock> locks_;
};

}  // namespace slipstream::runtime
