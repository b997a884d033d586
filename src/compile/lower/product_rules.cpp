// Matrix products, attention and small linear systems.
#include <algorithm>
#include <cmath>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

// From this size in every dimension on, ATen is faster if the left operand is transposed.
constexpr std::int64_t kLargestTransposed = 256;
// ATen is faster at float64 unless the second matrix, or else the result, is within a square of
// this side.
constexpr std::int64_t kLargestWideSide = 64;

// With more rows, arithmetic is the limit, and ATen is faster where it can do that in fewer bits.
void leave_tall_to_the_processor(Builder& b, std::int64_t rows,
                                 std::optional<c10::ScalarType> narrow) {
  constexpr std::int64_t kMostRows = 16;
  b.require(rows <= kMostRows || !narrow || !has_native_products(*narrow));
}

bool is_float_tensor(const Array& x) { return !x.is_number() && x.dtype == at::kFloat; }

bool is_real_matrix(const Builder& b, const Array& x) {
  return !x.is_number() && x.dtype == b.domain() && x.dtype == b.result().dtype && b.is_real();
}

// The dimensions before the last two, innermost first, merged wherever all operands allow.
std::vector<kernels::BatchDimension> batch_dimensions(const Array& a, const Array& b,
                                                      const Array& c) {
  std::vector<kernels::BatchDimension> dims;
  for (std::int64_t dim = c.rank() - 2; dim-- > 0;) {
    const kernels::BatchDimension next{c.sizes[dim], a.strides[dim] / c.item_size(),
                                       b.strides[dim] / c.item_size(),
                                       c.strides[dim] / c.item_size()};
    if (next.size == 1) continue;
    if (!dims.empty() && dims.back().size * dims.back().a_stride == next.a_stride &&
        dims.back().size * dims.back().b_stride == next.b_stride &&
        dims.back().size * dims.back().c_stride == next.c_stride) {
      dims.back().size *= next.size;
    } else {
      dims.push_back(next);
    }
  }
  return dims;
}

// As torch.matmul, plus the argument called `addend` if there is one.
void finish_product(Builder& b, Array left, Array right, std::string_view addend) {
  b.require(b.number("alpha", 1) == 1 && b.number("beta", 1) == 1);
  if (!b.require(is_real_matrix(b, left) && is_real_matrix(b, right))) return;
  if (!b.require(left.rank() > 0 && right.rank() > 0)) return;
  // In place, ATen would read what it has begun to overwrite.
  b.require(left.buffer != b.result().buffer && right.buffer != b.result().buffer);
  const bool left_is_vector = left.rank() == 1;
  const bool right_is_vector = right.rank() == 1;
  if (left_is_vector) left = left.unsqueeze(0);
  if (right_is_vector) right = right.unsqueeze(-1);
  const Array bias = b.has(addend) ? b.input(addend) : Array();
  const bool is_row = is_float_tensor(bias) && bias.buffer != b.result().buffer &&
                      bias.rank() == 1 && bias.sizes[0] == right.sizes.back() &&
                      bias.access().is_adjacent_floats();
  Array c = multiply_matrices(b, left, right, is_row ? bias : Array());
  if (left_is_vector) c = c.squeeze(-2);
  if (right_is_vector) c = c.squeeze(-1);
  b.finish(b.has(addend) && !is_row ? b.map(kernels::Op::Add, {c, bias}) : c);
}

void product(Builder& b) { finish_product(b, b.input(0), b.input(1), ""); }
void product_added(Builder& b) { finish_product(b, b.input(1), b.input(2), "self"); }

void outer(Builder& b) {
  b.finish(b.map(kernels::Op::Mul, {b.input(0).unsqueeze(-1), b.input(1)}));
}

void linear(Builder& b) {
  const Array weight = b.input("weight");
  if (!b.require(weight.rank() == 2)) return;
  finish_product(b, b.input("input"), weight.transposed(), "bias");
}

Array as_floats(Builder& b, const Array& x) { return b.arranged(x, x.order(), at::kFloat); }

void int8_linear(Builder& b) {
  const Array x = b.input(0);
  const Array scales = b.input("scales");
  if (!b.require(is_float_tensor(x) && is_float_tensor(scales))) return;
  const Array sums = multiply_matrices(b, x, as_floats(b, b.input(1)).transposed(), {});
  b.finish(b.map(kernels::Op::Mul, {sums, scales}));
}

// A float holds every integer up to 2^24, so a sum of few enough products of bytes is exact.
void integer_product(Builder& b) {
  const Array bytes = b.input(0);
  const std::int64_t most_terms = bytes.dtype == at::kChar ? 1024 : 512;
  const std::int64_t terms = bytes.sizes[1];
  leave_tall_to_the_processor(b, bytes.sizes[0], at::kChar);
  const Array left = b.arranged(bytes, row_major_order(2), at::kFloat);
  const Array right = as_floats(b, b.input(1));
  Array total;
  for (std::int64_t first = 0; first < terms && b.accepted(); first += most_terms) {
    const std::int64_t count = std::min(most_terms, terms - first);
    b.compute_in(at::kFloat);
    const Array sums =
        multiply_matrices(b, left.narrow(1, first, count), right.narrow(0, first, count), {});
    b.compute_in(at::kInt);
    const Array part = b.arranged(sums, sums.order(), at::kInt);
    total = first == 0 ? part : b.map(kernels::Op::Add, {total, part});
  }
  b.finish(total);
}

// `x` is where the solution goes.
void finish_solution(Builder& b, const Array& square, const Array& right, const Array& x) {
  const std::int64_t rank = x.rank();
  const std::int64_t size = x.sizes[rank - 2];
  if (!b.require(size <= kernels::Solve::kLargest && square.rank() <= rank)) return;
  c10::DimVector sizes = x.sizes;
  sizes.back() = size;
  const Array a = square.expand(sizes);
  const Array given = right.expand(x.sizes);
  const auto strides_of = [&](const Array& m) {
    return kernels::MatrixStrides{m.strides[rank - 2] / m.item_size(),
                                  m.strides[rank - 1] / m.item_size()};
  };
  kernels::Solve solve{
      .format = *format_of(x.dtype),
      .shape = {size, x.sizes.back(), size, strides_of(a), strides_of(given), strides_of(x).row},
      .x_column_stride = strides_of(x).column};
  const std::vector<kernels::BatchDimension> batch = batch_dimensions(a, given, x);
  b.require(batch.size() <= 1);
  if (!batch.empty()) solve.shape.inner = batch[0];
  b.add(kernels::Routine(solve), x.elements(), {a.access(), given.access(), x.access()});
}

void solve(Builder& b) {
  const Array a = b.input("A");
  const Array right = b.input("B");
  if (!b.require(is_real_matrix(b, a) && is_real_matrix(b, right))) return;
  if (b.number("left", 1) == 0) {
    if (!b.require(right.rank() >= a.rank())) return;
    return finish_solution(b, a.transposed(), right.transposed(), b.result().transposed());
  }
  const bool has_vectors =
      right.rank() == 1 || c10::IntArrayRef(a.sizes).slice(0, a.rank() - 1).equals(right.sizes);
  if (has_vectors) return finish_solution(b, a, right.unsqueeze(-1), b.result().unsqueeze(-1));
  finish_solution(b, a, right, b.result());
}

void inverse(Builder& b) {
  const Array a = b.input(0);
  if (!b.require(is_real_matrix(b, a))) return;
  // Each row of the identity starts one element earlier in a line with a single 1.
  const std::int64_t size = a.sizes.back();
  const Array line = b.temporary({2 * size - 1});
  b.copy(0.0, line);
  b.copy(1.0, line.narrow(0, size - 1, 1));
  Array identity = line.narrow(0, size - 1, size).expand({size, size});
  identity.strides[0] = -line.item_size();
  finish_solution(b, a, identity, b.result());
}

void attention(Builder& b) {
  Array q = b.input("query");
  Array k = b.input("key");
  Array v = b.input("value");
  Array out = b.result();
  b.require(b.number("dropout_p", 0) == 0);
  for (Array* x : {&q, &k, &v, &out}) {
    if (!b.require(is_float_tensor(*x) && x->rank() <= 4)) return;
    while (x->rank() < 4) *x = x->unsqueeze(0);
  }
  b.require(q.sizes[0] == out.sizes[0] && k.sizes[0] == out.sizes[0] && v.sizes[0] == out.sizes[0]);
  b.require(q.sizes[1] == out.sizes[1] && k.sizes[1] == v.sizes[1] && q.sizes[1] % k.sizes[1] == 0);
  b.require(k.sizes[2] == v.sizes[2] && q.sizes[3] == k.sizes[3] && q.sizes[2] == out.sizes[2]);
  const auto strides_of = [](const Array& x) {
    const auto item = static_cast<std::int64_t>(c10::elementSize(x.dtype));
    return kernels::HeadStrides{x.strides[0] / item, x.strides[1] / item, x.strides[2] / item,
                                x.strides[3] / item};
  };
  kernels::AttentionShape shape{
      .batch = q.sizes[0],
      .heads = q.sizes[1],
      .key_heads = k.sizes[1],
      .queries = q.sizes[2],
      .keys = k.sizes[2],
      .key_width = q.sizes[3],
      .value_width = v.sizes[3],
      .query = strides_of(q),
      .key = strides_of(k),
      .value = strides_of(v),
      .out = strides_of(out),
      .causal = b.number("is_causal", 0) != 0,
      .scale = static_cast<float>(b.number("scale", 1 / std::sqrt(q.sizes[3]))),
  };
  leave_tall_to_the_processor(b, shape.queries, b.widened_from());
  Array mask;
  if (b.has("attn_mask")) {
    mask = b.input("attn_mask").expand({shape.batch, shape.heads, shape.queries, shape.keys});
    b.require(mask.dtype == at::kBool || is_float_tensor(mask));
    shape.mask = strides_of(mask);
    shape.mask_kind = mask.dtype == at::kBool ? kernels::MaskKind::Bool : kernels::MaskKind::Float;
  }
  b.add(shape, out.elements(), {q.access(), k.access(), v.access(), mask.access(), out.access()});
}

constexpr Rule kProductRules[] = {
    {"matmul", product},
    {"mm", product},
    {"bmm", product},
    {"mv", product},
    {"dot", product},
    {"addmm", product_added},
    {"addmv", product_added},
    {"baddbmm", product_added},
    {"linear", linear},
    {"scaled_dot_product_attention", attention},
    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"linalg_solve", solve},
    {"linalg_inv", inverse},
    {"inverse", inverse},
    {"einsum", einsum},
    {"outer", outer},
    {"_int_mm", integer_product},
    {"_weight_int8pack_mm", int8_linear},
};

}  // namespace

Array multiply_matrices(Builder& builder, const Array& left, const Array& right,
                        const Array& bias) {
  if (!builder.require(left.rank() >= 2 && right.rank() >= 2)) return left;
  builder.require(left.sizes.back() == right.sizes[right.rank() - 2] &&
                  (bias.is_number() || bias.has_sizes(right.sizes.back())));
  const std::int64_t rank = std::max(left.rank(), right.rank());
  c10::DimVector sizes = left.rank() == rank ? left.sizes : right.sizes;
  for (const Array* x : {&left, &right}) {
    for (std::int64_t back = 3; back <= x->rank(); ++back) {
      sizes[rank - back] = std::max(sizes[rank - back], x->sizes[x->rank() - back]);
    }
  }
  const auto with_matrix = [&](std::int64_t rows, std::int64_t columns) {
    sizes[rank - 2] = rows;
    sizes[rank - 1] = columns;
    return c10::IntArrayRef(sizes);
  };
  kernels::MatmulShape shape{
      .m = left.sizes[left.rank() - 2], .n = right.sizes.back(), .k = left.sizes.back()};
  const Array a = left.expand(with_matrix(shape.m, shape.k));
  const Array b = right.expand(with_matrix(shape.k, shape.n));
  Array c = builder.temporary(with_matrix(shape.m, shape.n));
  // Kernels choose their method by which strides are 1, and any will do along a size of 1.
  const auto strides_of = [&](const Array& x) {
    const std::int64_t column = x.sizes[rank - 1] == 1 ? 1 : x.strides[rank - 1] / c.item_size();
    return kernels::MatrixStrides{
        x.sizes[rank - 2] == 1 ? column * x.sizes[rank - 1] : x.strides[rank - 2] / c.item_size(),
        column};
  };
  shape.a = strides_of(a);
  shape.b = strides_of(b);
  shape.c_row_stride = shape.n;

  std::vector<kernels::BatchDimension> batch = batch_dimensions(a, b, c);
  // Matrices that follow each other, and meet the same B, are one taller matrix.
  if (!batch.empty() && batch[0].b_stride == 0 &&
      (shape.m == 1 || batch[0].a_stride == shape.m * shape.a.row)) {
    if (shape.m == 1) shape.a.row = batch[0].a_stride;
    shape.m *= batch[0].size;
    batch.erase(batch.begin());
  }
  builder.require(batch.size() <= 2);
  leave_tall_to_the_processor(builder, shape.m, builder.widened_from());
  builder.require(shape.a.column == 1 ||
                  std::min({shape.m, shape.n, shape.k}) < kLargestTransposed);
  batch.resize(2);
  shape.inner = batch[0];
  shape.outer = batch[1];
  if (c.dtype == at::kFloat) {
    builder.add(shape, c.elements(), {a.access(), b.access(), bias.access(), c.access()});
    return c;
  }
  builder.require(shape.k * shape.n <= kLargestWideSide * kLargestWideSide ||
                  std::max(shape.m, shape.n) <= kLargestWideSide);
  builder.add(kernels::Routine(kernels::WideProduct{shape}), c.elements(),
              {a.access(), b.access(), c.access()});
  return bias.is_number() ? c : builder.map(kernels::Op::Add, {c, bias});
}

std::span<const Rule> product_rules() { return kProductRules; }

}  // namespace slipstream::compile
