// Scaled dot-product attention in fp32, on pointers and strides. Strides count elements.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace slipstream::kernels {

// The strides of a [batch, head, row, column] operand. Zero broadcasts.
struct HeadStrides {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;
};

enum class MaskKind : std::uint8_t {
  None,
  Bool,   // One byte an element. Zero hides the key.
  Float,  // Added to the scaled scores.
};

// Any size may be zero, and any strides are allowed, except that those of `out` must not overlap.
struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t key_heads = 0;  // Divides `heads`. Each serves a run of neighbouring query heads.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
  HeadStrides query;  // [batch, heads, queries, key_width]
  HeadStrides key;    // [batch, key_heads, keys, key_width]
  HeadStrides value;  // [batch, key_heads, keys, value_width]
  HeadStrides mask;   // [batch, heads, queries, keys]
  HeadStrides out;    // [batch, heads, queries, value_width]
  MaskKind mask_kind = MaskKind::None;
  bool causal = false;  // Query i sees keys 0 to i.
  float scale = 1;
  bool nan_if_blind = false;  // A query that sees no key gets NaN, as from a plain softmax.
};

// `out` overlaps none of the others.
struct AttentionOperands {
  const float* query = nullptr;
  const float* key = nullptr;
  const float* value = nullptr;
  const void* mask = nullptr;
  float* out = nullptr;
};

// out = softmax(scale * query @ key^T + mask) @ value. As in ATen, a query that sees no key gets
// zeros, and one with a score of NaN or +inf gets NaN. A value that is NaN or infinite reaches even
// the queries from which it is hidden; under `causal` only some of them, and not the same ones as
// in ATen. The result does not depend on the number of threads.
void attention(Isa isa, const AttentionShape& shape, const AttentionOperands& operands);

}  // namespace slipstream::kernels
