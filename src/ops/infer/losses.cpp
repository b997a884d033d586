// Losses, and their gradients.
#include <ATen/core/Reduction.h>

#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

bool is_reduced(Call& call, std::size_t position) {
  const std::int64_t reduction = call.integer(position);
  if (reduction < 0 || reduction >= at::Reduction::END) call.unknown();
  return reduction != at::Reduction::None;
}

void give_loss(Call& call, std::size_t reduction, const Strided& elements) {
  call.fresh(is_reduced(call, reduction) ? Strided{.dtype = elements.dtype} : elements);
}

// Whether the target has the input's dtype and sizes. The functions of `torch.nn` broadcast first.
bool check_pair(Call& call, const Operand& input, const Operand& target) {
  call.expect(input.dtype, kFloats);
  if (target.dtype != input.dtype || !same_dims(input.sizes, target.sizes) || input.numel() == 0)
    call.unknown();
  return !call.failed();
}

// A weight that is applied in place.
void check_weight(Call& call, std::size_t position) {
  const Operand& weight = call[position];
  if (!weight.is_none() && (weight.dtype != call[0].dtype || weight.requires_grad ||
                            !broadcasts_to(weight.sizes, call[0].sizes)))
    call.unknown();
}

// Scores of [batch, classes, ...] or [classes] at `first`, then the right classes, then weights.
bool check_classes(Call& call, std::size_t first, std::int64_t most_dims) {
  const Operand& scores = call[first];
  const Operand& target = call[first + 1];
  const Operand& weight = call[first + 2];
  call.expect(scores.dtype, kFloats);
  if (target.dtype != c10::kLong || scores.numel() == 0 || scores.rank() == 0 ||
      scores.rank() > most_dims || weight.requires_grad) {
    call.unknown();
    return false;
  }
  Dims sizes = dims_of(scores.sizes);
  auto* classes = sizes.begin() + (scores.rank() == 1 ? 0 : 1);
  if (!weight.is_none() && (weight.dtype != scores.dtype || !same_dims(weight.sizes, {*classes})))
    call.unknown();
  sizes.erase(classes);
  if (!same_dims(target.sizes, sizes)) scores.rank() == 2 ? call.raises() : call.unknown();
  return !call.failed();
}

void give_class_loss(Call& call, std::int64_t most_dims) {
  if (check_classes(call, 0, most_dims)) give_loss(call, 3, laid_out(call[0].dtype, call[1].sizes));
}

constexpr std::int64_t kAnyRank = INT64_MAX;

}  // namespace

void mse_loss(Call& call) {
  if (check_pair(call, call[0], call[1]))
    give_loss(call, 2, iterated(call[0].dtype, {call[0], call[1]}));
}

void smooth_l1_loss(Call& call) {
  if (!(call.real(3) >= 0)) return call.raises();
  mse_loss(call);
}

void l1_loss(Call& call) {
  const Dtype dtype = call[0].dtype;
  if (check_pair(call, call[0], call[1]))
    give_loss(call, 2, iterated(dtype, {iterated(dtype, {call[0], call[1]})}));
}

void huber_loss(Call& call) {
  if (!(call.real(3) > 0)) return call.raises();
  if (check_pair(call, call[0], call[1])) give_loss(call, 2, copied(call[0], call[0].dtype));
}

void binary_cross_entropy(Call& call) {
  check_weight(call, 2);
  if (check_pair(call, call[0], call[1])) give_loss(call, 3, copied(call[0], call[0].dtype));
}

// It computes in place, in `1 - target`.
void binary_cross_entropy_with_logits(Call& call) {
  check_weight(call, 2);
  check_weight(call, 3);
  // A single element that is not reduced may keep the strides of its target.
  if (call[0].numel() == 1 && call.integer(4) == 0) return call.unknown();
  if (check_pair(call, call[0], call[1]))
    give_loss(call, 4, iterated(call[0].dtype, {Strided{}, call[1]}));
}

void mse_loss_backward(Call& call) {
  const Operand& input = call[1];
  is_reduced(call, 3);
  if (call[0].dtype != input.dtype || !broadcasts_to(call[0].sizes, input.sizes)) call.unknown();
  if (check_pair(call, input, call[2])) call.fresh(input.dtype, input.sizes);
}

void nll_loss(Call& call) { give_class_loss(call, 2); }
void nll_loss_nd(Call& call) { give_class_loss(call, kAnyRank); }

void nll_loss_forward(Call& call) {
  nll_loss(call);
  call.cut_history();
  call.fresh(call[0].dtype, {});
}

void nll_loss_backward(Call& call) {
  const Operand& scores = call[1];
  if (!check_classes(call, 1, 2)) return;
  if (call[0].dtype != scores.dtype || call[6].dtype != scores.dtype || call[6].rank() != 0 ||
      !same_dims(call[0].sizes, is_reduced(call, 4) ? Ints() : call[2].sizes) ||
      call[6].requires_grad)
    return call.unknown();
  call.fresh(scores.dtype, scores.sizes);
}

void cross_entropy(Call& call) {
  const Operand& scores = call[0];
  const double smoothing = call.real(5);
  if (!(smoothing >= 0 && smoothing <= 1)) return call.unknown();
  if (!same_dims(scores.sizes, call[1].sizes)) {
    if (smoothing != 0 && !is_reduced(call, 3)) return call.unknown();
    return nll_loss_nd(call);
  }
  // The target holds probabilities.
  if (call.has(2) || call.integer(4) >= 0 || scores.rank() == 0 || !is_reduced(call, 3))
    return call.unknown();
  if (check_pair(call, scores, call[1])) call.fresh(scores.dtype, {});
}

}  // namespace slipstream::ops::infer
