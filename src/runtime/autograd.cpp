#include "runtime/autograd.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <limits>
#include <utility>
#include <vector>

#include "runtime/private_member.h"

namespace slipstream::runtime {

SLIPSTREAM_PRIVATE_MEMBER(node_mutex, torch::autograd::Node::mutex_);

namespace {

using torch::autograd::AutogradMeta;
using torch::autograd::variable_list;

variable_list backward(const variable_list& roots, const variable_list& seeds,
                       const variable_list& targets, bool retain, bool create, bool accumulate,
                       const variable_list& leaves, const variable_list& /*sums*/) {
  if (!accumulate) return torch::autograd::grad(roots, targets, seeds, retain, create, true);
  std::vector<bool> had_one;
  had_one.reserve(leaves.size());
  for (const at::Tensor& leaf : leaves) had_one.push_back(leaf.grad().defined());
  torch::autograd::backward(roots, seeds, retain, create, targets);
  variable_list gradients(leaves.size());
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (!had_one[i]) gradients[i] = leaves[i].grad();
  }
  return gradients;
}

TORCH_LIBRARY_FRAGMENT(slipstream, library) {
  library.def(
      "backward(Tensor[] roots, Tensor[] seeds, Tensor[] targets, bool retain, bool create, "
      "bool accumulate, Tensor[] leaves, Tensor[] sums) -> Tensor[]",
      &backward);
}

class Spent final : public torch::autograd::Node {
 public:
  explicit Spent(std::string name) : name_(std::move(name)) {}
  [[nodiscard]] std::string name() const override { return name_; }

 protected:
  variable_list apply(variable_list&& /*gradients*/) override {
    TORCH_CHECK(false, torch::autograd::ERR_BACKWARD_TWICE);
  }

 private:
  std::string name_;
};

const AutogradMeta* meta_of(const at::Tensor& tensor) {
  return static_cast<const AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
}

}  // namespace

c10::OperatorHandle backward_operator() {
  return c10::Dispatcher::singleton().findSchemaOrThrow("slipstream::backward", "");
}

// Tensor::is_leaf would bring the history of a view up to date, and may throw.
bool is_leaf(const at::Tensor& tensor) {
  const AutogradMeta* meta = meta_of(tensor);
  return meta == nullptr ||
         (meta->grad_fn_ == nullptr && !(tensor.is_view() && tensor._base().requires_grad()));
}

bool is_plain_leaf(const at::Tensor& tensor) {
  const AutogradMeta* meta = meta_of(tensor);
  if (meta == nullptr) return true;
  if (!is_leaf(tensor) || !meta->hooks_.empty() || meta->cpp_hooks_list_ ||
      meta->post_acc_grad_hooks_ || meta->grad_dtype_ || meta->allow_grad_dtype_mismatch_) {
    return false;
  }
  const auto accumulator = meta->grad_accumulator_.lock();
  return !accumulator || (accumulator->pre_hooks().empty() && accumulator->post_hooks().empty());
}

std::string grad_fn_name(const at::Tensor& tensor) {
  const AutogradMeta* meta = meta_of(tensor);
  return meta != nullptr && meta->grad_fn_ ? meta->grad_fn_->name() : "";
}

std::uint64_t running_sequence_number() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->sequence_nr() : std::numeric_limits<std::uint64_t>::max();
}

bool GradientLocks::try_lock(const at::Tensor& leaf) {
  auto accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (!accumulator) return true;  // so no graph leads to it
  std::unique_lock lock((*accumulator).*node_mutex(), std::try_to_lock);
  if (!lock) return false;
  locks_.push_back(
      {std::make_shared<decltype(accumulator)>(std::move(accumulator)), std::move(lock)});
  return true;
}

void give_spent_history(const at::Tensor& tensor, const std::string& name,
                        std::span<const at::Tensor* const> ancestors) {
  auto node = c10::make_intrusive<Spent>(name);
  for (const at::Tensor* ancestor : ancestors)
    node->add_next_edge(torch::autograd::impl::gradient_edge(*ancestor));
  const std::uint32_t input = node->add_input_metadata(tensor);
  torch::autograd::impl::set_gradient_edge(tensor, {std::move(node), input});
}

}  // namespace slipstream::runtime
