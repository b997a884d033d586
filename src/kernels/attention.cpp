#include "kernels/attention.h"

#include <algorithm>

#include "kernels/parallel.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

SLIPSTREAM_DECLARE_PER_ISA(std::int64_t queries_per_band(const AttentionShape& shape));
// Computes one band of queries, from the operands of one head.
SLIPSTREAM_DECLARE_PER_ISA(void attend(const AttentionShape& shape, const AttentionOperands& head,
                                       std::int64_t band));

namespace {

// Fewer multiply-adds than this do not pay for waking a thread.
constexpr std::int64_t kWorkPerThread = 1 << 19;
// Fewer queries than this take about as long.
constexpr std::int64_t kCheapestBand = 4;

// With one query a head, the heads that share keys are as good as the queries of one head, and
// then the keys and values are read once.
AttentionShape heads_as_queries(AttentionShape shape) {
  if (shape.causal) shape.keys = std::min<std::int64_t>(shape.keys, 1);
  shape.causal = false;
  shape.queries = shape.heads / shape.key_heads;
  shape.heads = shape.key_heads;
  for (HeadStrides* strides : {&shape.query, &shape.mask, &shape.out}) {
    strides->row = strides->head;
    strides->head *= shape.queries;
  }
  return shape;
}

AttentionOperands head_operands(const AttentionShape& shape, const AttentionOperands& operands,
                                std::int64_t batch, std::int64_t head) {
  const auto start = [batch](const HeadStrides& strides, std::int64_t index) {
    return batch * strides.batch + index * strides.head;
  };
  const std::int64_t key_head = head / (shape.heads / shape.key_heads);
  const std::int64_t mask_bytes = shape.mask_kind == MaskKind::Float  ? sizeof(float)
                                  : shape.mask_kind == MaskKind::Bool ? 1
                                                                      : 0;
  return {operands.query + start(shape.query, head), operands.key + start(shape.key, key_head),
          operands.value + start(shape.value, key_head),
          static_cast<const char*>(operands.mask) + start(shape.mask, head) * mask_bytes,
          operands.out + start(shape.out, head)};
}

void attend_all(Isa isa, const AttentionShape& shape, const AttentionOperands& operands) {
  const std::int64_t band_queries = SLIPSTREAM_FOR_ISA(isa, queries_per_band)(shape);
  const std::int64_t bands = (shape.queries + band_queries - 1) / band_queries;
  const std::int64_t band_work = std::clamp(shape.queries, kCheapestBand, band_queries) *
                                 (shape.keys + 1) * (shape.key_width + shape.value_width);
  const auto attend = SLIPSTREAM_FOR_ISA(isa, attend);
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t head = task / bands;
      // Late bands of a causal head cost more, so early and late ones take turns.
      const std::int64_t turn = task % bands;
      const std::int64_t band = turn % 2 == 0 ? turn / 2 : bands - 1 - turn / 2;
      attend(shape, head_operands(shape, operands, head / shape.heads, head % shape.heads), band);
    }
  };
  parallel_for(shape.batch * shape.heads * bands, kWorkPerThread / band_work + 1, run);
}

}  // namespace

void attention(Isa isa, const AttentionShape& shape, const AttentionOperands& operands) {
  if (shape.batch == 0 || shape.heads == 0 || shape.queries == 0 || shape.value_width == 0) return;
  attend_all(isa, shape.queries == 1 ? heads_as_queries(shape) : shape, operands);
}

}  // namespace slipstream::kernels
