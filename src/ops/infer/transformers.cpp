// The operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in eval mode.
// They are known only for operands such as those modules give.
#include "ops/infer/call.h"

namespace slipstream::ops::infer {
namespace {

void expect_like(Call& call, std::size_t position, Ints sizes) {
  if (call[position].dtype != call[0].dtype || !same_dims(call[position].sizes, sizes))
    call.unknown();
}

// The width and the heads are at `first`, and the weights follow them. The mask's type is last.
bool check_attention(Call& call, std::size_t first, std::size_t mask) {
  const Operand& x = call[0];
  const std::int64_t width = call.integer(first);
  const std::int64_t heads = call.integer(first + 1);
  call.expect(x.dtype, kWideFloats);
  if (x.rank() != 3 || x.numel() == 0 || x.sizes[2] != width || heads <= 0 || width % heads != 0 ||
      call.is_differentiated())
    call.unknown();
  if (call.failed()) return false;
  expect_like(call, first + 2, {3 * width, width});
  expect_like(call, first + 3, {3 * width});
  expect_like(call, first + 4, {width, width});
  expect_like(call, first + 5, {width});
  if (!call.has(mask)) return !call.failed();
  const std::int64_t kind = call.integer(call.size() - 1, -1);
  const Dims of_keys{x.sizes[0], x.sizes[1]};
  const Dims of_scores{x.sizes[0], heads, x.sizes[1], x.sizes[1]};
  if ((kind != 1 && kind != 2) || !same_dims(call[mask].sizes, kind == 1 ? of_keys : of_scores))
    call.unknown();
  call.expect(call[mask].dtype, kBools | set_of(x.dtype));
  return !call.failed();
}

}  // namespace

void multi_head_attention(Call& call) {
  const Operand& x = call[0];
  if (!check_attention(call, 3, 9)) return;
  expect_like(call, 1, x.sizes);
  expect_like(call, 2, x.sizes);
  call.fresh(x.dtype, x.sizes);
  if (!call.flag(10)) return call.undefined();
  Dims sizes{x.sizes[0], call.integer(4), x.sizes[1], x.sizes[1]};
  if (call.flag(11)) sizes.erase(sizes.begin() + 1);
  call.fresh(x.dtype, sizes);
}

void encoder_layer(Call& call) {
  const Operand& x = call[0];
  if (!check_attention(call, 1, 18)) return;
  const std::int64_t width = x.sizes[2];
  const std::int64_t hidden = call[15].numel();
  if (hidden == 0) return call.unknown();
  for (const std::size_t position : {10, 11, 12, 13, 17}) expect_like(call, position, {width});
  expect_like(call, 14, {hidden, width});
  expect_like(call, 15, {hidden});
  expect_like(call, 16, {width, hidden});
  call.fresh(x.dtype, x.sizes);
}

}  // namespace slipstream::ops::infer
