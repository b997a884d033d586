#include "kernels/attention.h"

#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cfloat>
#include <cmath>

#include "numeric.h"
#include "testing.h"

namespace slipstream::kernels {
namespace {

using at::Tensor;
using std::int64_t;
using testing::fenced;

HeadStrides strides_of(const Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)};
}

// Laid out as models have them, with the heads of one position side by side.
Tensor heads(int64_t count, int64_t length, int64_t width) {
  return at::randn({2, length, count, width}).transpose(1, 2);
}

// A batch of two, with four query heads.
struct Problem {
  Problem(int64_t queries, int64_t keys, int64_t width, int64_t key_heads = 4)
      : query(heads(4, queries, width)),
        key(heads(key_heads, keys, width)),
        value(heads(key_heads, keys, width)),
        out(heads(4, queries, width)),
        scale(1 / std::sqrt(static_cast<float>(width))) {}

  Tensor run(Isa isa) const {
    const Tensor q = fenced(query), k = fenced(key), v = fenced(value);
    const Tensor result = fenced(out).fill_(NAN);
    AttentionShape shape{q.size(0),      q.size(1),     k.size(1), q.size(2),
                         k.size(2),      q.size(3),     v.size(3), strides_of(q),
                         strides_of(k),  strides_of(v), {},        strides_of(result),
                         MaskKind::None, causal,        scale};
    Tensor m;
    if (mask.defined()) {
      m = fenced(mask.expand({shape.batch, shape.heads, shape.queries, shape.keys}));
      shape.mask = strides_of(m);
      shape.mask_kind = m.is_floating_point() ? MaskKind::Float : MaskKind::Bool;
    }
    attention(isa, shape,
              {q.data_ptr<float>(), k.data_ptr<float>(), v.data_ptr<float>(),
               m.defined() ? m.data_ptr() : nullptr, result.data_ptr<float>()});
    return result;
  }

  Tensor by_aten(at::ScalarType type) const {
    std::optional<Tensor> m;
    if (mask.defined()) m = mask.is_floating_point() ? mask.to(type) : mask;
    return at::scaled_dot_product_attention(query.to(type), key.to(type), value.to(type), m, 0,
                                            causal, scale, /*enable_gqa=*/true);
  }

  void check(Isa isa) const {
    const testing::Note note("query ", query.sizes(), query.strides(), ", key ", key.sizes(),
                             ", causal ", causal, ", mask ", mask.defined());
    testing::expect_accurate(run(isa), by_aten(at::kFloat), by_aten(at::kDouble));
  }

  Tensor query, key, value, out, mask;
  bool causal = false;
  float scale;
};

TEST_EACH_ISA(attention_handles_every_ragged_edge) {
  for (const int64_t queries : {1, 2, 3, 4, 7, 8, 17, 33, 66, 131}) {
    for (const int64_t keys : {1, 5, 16, 35, 129, 300}) {
      Problem problem(queries, keys, (queries + keys) % 2 == 0 ? 19 : 32);
      for (const bool causal : {false, true}) {
        problem.causal = causal;
        problem.check(isa);
      }
    }
  }
}

TEST_EACH_ISA(attention_shares_keys_between_grouped_heads) {
  for (const int64_t key_heads : {1, 2}) {
    for (const int64_t queries : {1, 3, 20}) {
      Problem problem(queries, 150, 64, key_heads);
      problem.causal = true;
      problem.check(isa);
      problem.causal = false;
      problem.mask = at::randn({2, 4, queries, 150});
      problem.check(isa);
    }
  }
}

TEST_EACH_ISA(attention_applies_broadcast_masks) {
  constexpr int64_t kKeys = 171;
  for (const int64_t queries : {1, 3, 67}) {
    Problem problem(queries, kKeys, 16);
    for (const Tensor& mask : {at::randn({2, 4, queries, kKeys}), at::randn({2, 1, 1, kKeys}),
                               at::randn({1, 4, queries, 1}), at::randn({kKeys, queries}).t()}) {
      for (const Tensor& kind : {mask, mask.gt(0), mask.masked_fill(mask.lt(0), -INFINITY),
                                 mask.masked_fill(mask.lt(0), -FLT_MAX)}) {
        problem.mask = kind;
        problem.check(isa);
      }
    }
  }
}

TEST_EACH_ISA(attention_gives_zeros_to_a_query_that_sees_no_key) {
  for (const int64_t queries : {3, 40}) {
    Problem problem(queries, 300, 16);
    problem.mask = at::randn({queries, 300}).gt(0);
    problem.mask[0].fill_(false);
    problem.mask[1].slice(0, 0, 280).fill_(false);
    problem.mask[2].slice(0, 20).fill_(false);
    problem.check(isa);
    EXPECT(problem.run(isa).select(2, 0).eq(0).all().item<bool>());
  }
}

TEST_EACH_ISA(attention_spreads_nan_and_infinity_as_aten_does) {
  for (const int64_t queries : {1, 3, 40}) {
    Problem problem(queries, 150, 16);
    problem.mask = at::randn({queries, 150}).gt(-1);
    problem.mask.select(1, 7).fill_(false);
    problem.mask.select(1, 9).fill_(true);
    problem.query[0][0][-1][3].fill_(NAN);
    problem.key[0][1][140][0].fill_(INFINITY);
    problem.key[0][2][7][0].fill_(NAN);
    problem.value[0][3][7][5].fill_(NAN);
    problem.value[1][0][9][5].fill_(INFINITY);
    problem.check(isa);
  }
  // A causal mask hides a bad key entirely.
  Problem problem(40, 40, 16);
  problem.causal = true;
  problem.key.select(2, 21).fill_(NAN);
  problem.check(isa);
}

TEST_EACH_ISA(attention_takes_any_strides_and_widths) {
  for (const int64_t queries : {1, 37}) {
    for (const auto operand : {&Problem::query, &Problem::key, &Problem::value, &Problem::out}) {
      Problem problem(queries, 140, 24);
      problem.value = heads(4, 140, 41);
      problem.out = heads(4, queries, 41);
      problem.*operand = (problem.*operand).transpose(0, 3).contiguous().transpose(0, 3);
      problem.check(isa);
    }
  }
}

TEST_EACH_ISA(attention_takes_empty_operands) {
  for (const int64_t queries : {0, 1, 20}) {
    Problem(queries, 0, 8).check(isa);
    Problem(queries, 5, 0).check(isa);
    Problem problem(queries, 5, 8);
    problem.query = heads(4, queries, 0);
    problem.key = heads(4, 5, 0);
    const Tensor mean = problem.value.mean(2, /*keepdim=*/true).expand_as(problem.out);
    EXPECT(problem.run(isa).allclose(mean, 1e-6, 1e-6));
  }
}

TEST_EACH_ISA(attention_is_accurate_on_long_sequences_and_large_scores) {
  for (const int64_t queries : {1, 35}) {
    Problem problem(queries, 3000, 128);
    problem.check(isa);
    // Whole numbers, so that the scores are exact and chance does not decide whose error is less.
    problem.query.round_();
    problem.key.round_();
    problem.scale = -4;
    problem.check(isa);
  }
}

TEST_EACH_ISA(attention_gives_the_same_bits_on_any_threads) {
  Problem problem(200, 200, 32, 2);
  problem.causal = true;
  const Tensor serial = problem.run(isa);
  const testing::Threads threads(3);
  EXPECT(problem.run(isa).equal(serial));
}

}  // namespace
}  // namespace slipstream::kernels
