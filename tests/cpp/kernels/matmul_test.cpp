#include "kernels/matmul.h"

#include <ATen/ops/randn.h>

#include <array>
#include <cmath>
#include <thread>

#include "numeric.h"
#include "testing.h"

namespace slipstream::kernels {
namespace {

using at::Tensor;
using std::int64_t;
using testing::fenced;

enum class Layout : std::uint8_t { Rows, Columns, PaddedRows, PaddedColumns, Scattered, Broadcast };

Tensor matrix(int64_t rows, int64_t columns, Layout layout) {
  switch (layout) {
    case Layout::Rows: return at::randn({rows, columns});
    case Layout::Columns: return at::randn({columns, rows}).t();
    case Layout::PaddedRows: return at::randn({rows, columns + 3}).slice(1, 0, columns);
    case Layout::PaddedColumns: return matrix(columns, rows, Layout::PaddedRows).t();
    case Layout::Scattered: return at::randn({rows, columns, 2}).select(2, 0);
    case Layout::Broadcast: break;
  }
  return at::randn({1, columns}).expand({rows, columns});
}

// Operands of two or four dimensions, in fenced memory. The rows of C have gaps between them.
struct Product {
  Product(const Tensor& left, const Tensor& right, bool with_bias)
      : a(fenced(left)), b(fenced(right)) {
    std::vector<int64_t> sizes = a.sizes().vec();
    const int64_t n = b.size(-1);
    sizes.back() = n + 1;
    c = fenced(at::randn(sizes).slice(-1, 0, n).fill_(NAN));
    if (with_bias) bias = fenced(at::randn({n}));
  }

  MatmulShape shape() const {
    MatmulShape shape{a.size(-2),
                      b.size(-1),
                      a.size(-1),
                      {a.stride(-2), a.stride(-1)},
                      {b.stride(-2), b.stride(-1)},
                      c.stride(-2)};
    if (a.dim() == 4) {
      shape.outer = {a.size(0), a.stride(0), b.stride(0), c.stride(0)};
      shape.inner = {a.size(1), a.stride(1), b.stride(1), c.stride(1)};
    }
    return shape;
  }

  Tensor run(Isa isa, const MatmulEpilogue& epilogue = {}) const {
    const float* bias_data = bias.defined() ? bias.data_ptr<float>() : nullptr;
    Matmul(isa, shape())({a.data_ptr<float>(), b.data_ptr<float>(), bias_data, c.data_ptr<float>()},
                         epilogue);
    return c.clone();
  }

  Tensor by_aten(at::ScalarType type) const {
    const Tensor product = a.to(type).matmul(b.to(type));
    return bias.defined() ? product.add(bias.to(type)) : product;
  }

  void check(Isa isa) const {
    const testing::Note note("A ", a.sizes(), a.strides(), ", B ", b.sizes(), b.strides());
    testing::expect_accurate(run(isa), by_aten(at::kFloat), by_aten(at::kDouble),
                             std::sqrt(a.size(-1)));
    if (c.dim() == 2 && c.numel() > 0 && !c.is_contiguous()) {
      const Tensor gaps = c.as_strided({c.size(0) - 1}, {c.stride(0)}, c.size(1));
      EXPECT(gaps.isnan().all().item<bool>());
    }
  }

  Tensor a, b, bias, c;
};

using Sizes = std::array<int64_t, 3>;  // m, n, k

Product make(Sizes sizes, Layout a, Layout b, bool with_bias = true) {
  const auto [m, n, k] = sizes;
  return {matrix(m, k, a), matrix(k, n, b), with_bias};
}

constexpr Layout kWeightLayouts[] = {Layout::Rows, Layout::Columns};

// Between them these cross every boundary at which a method splits its work.
constexpr Sizes kLarge[] = {{1, 2301, 1100}, {3, 1030, 530},  {8, 353, 2100},
                            {16, 1100, 384}, {33, 601, 1601}, {300, 277, 790},
                            {700, 2, 300},   {1201, 270, 70}, {109, 90, 1700}};

TEST_EACH_ISA(matmul_handles_every_ragged_edge) {
  for (const Layout b : kWeightLayouts) {
    for (const int64_t m : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 31, 49, 70}) {
      for (const int64_t n : {1, 2, 3, 5, 7, 8, 12, 16, 27, 32, 49, 64, 125, 150}) {
        for (const int64_t k : {1, 3, 17, 70}) {
          make({m, n, k}, Layout::Rows, b, (m + n + k) % 2 == 0).check(isa);
        }
      }
    }
  }
}

TEST_EACH_ISA(matmul_takes_any_strides) {
  for (const Sizes sizes : {Sizes{1, 37, 45}, {6, 6, 6}, {45, 1, 37}, {35, 131, 150}}) {
    for (int a = 0; a <= static_cast<int>(Layout::Broadcast); ++a) {
      for (int b = 0; b <= static_cast<int>(Layout::Broadcast); ++b) {
        make(sizes, static_cast<Layout>(a), static_cast<Layout>(b)).check(isa);
      }
    }
  }
}

TEST_EACH_ISA(matmul_multiplies_a_matrix_by_a_vector) {
  const testing::Threads threads(2);
  for (const Layout a : {Layout::Rows, Layout::Columns, Layout::Scattered}) {
    for (const Layout b : {Layout::Rows, Layout::PaddedRows}) {
      for (const Sizes sizes : {Sizes{1, 1, 9}, {6, 1, 6}, {5, 1, 1}, {1301, 1, 277}}) {
        Product product = make(sizes, a, b);
        product.c = fenced(product.c.clone(at::MemoryFormat::Contiguous));
        product.check(isa);
      }
    }
  }
}

TEST_EACH_ISA(matmul_takes_empty_operands) {
  for (const Layout b : kWeightLayouts) {
    for (const Sizes sizes : {Sizes{0, 5, 5}, {5, 0, 5}, {1, 5, 0}, {40, 70, 0}, {0, 0, 0}}) {
      for (const bool with_bias : {false, true}) make(sizes, Layout::Rows, b, with_bias).check(isa);
    }
  }
  Product(at::randn({2, 0, 3, 4}), at::randn({2, 0, 4, 5}), true).check(isa);
}

TEST_EACH_ISA(matmul_is_accurate_on_large_operands) {
  for (const Layout b : kWeightLayouts) {
    for (const Sizes sizes : kLarge) make(sizes, Layout::Rows, b).check(isa);
    make({300, 277, 200}, Layout::Columns, b).check(isa);
  }
}

TEST_EACH_ISA(matmul_is_accurate_on_long_sums) {
  for (const Layout b : kWeightLayouts) {
    for (const int64_t m : {1, 2, 5, 8, 20, 32, 70}) {
      for (const int64_t k : {3072, 40001}) {
        make({m, 75, k}, Layout::Rows, b).check(isa);
        // Terms of one sign, whose errors grow fastest.
        Product(at::randn({m, k}).abs(), matrix(k, 75, b).abs(), false).check(isa);
      }
    }
  }
}

TEST_EACH_ISA(matmul_keeps_nan_and_infinity_to_their_rows_and_columns) {
  for (const Layout b : kWeightLayouts) {
    for (const Sizes sizes : {Sizes{3, 7, 5}, {3, 70, 131}, {19, 70, 131}}) {
      const Product product = make(sizes, Layout::Rows, b);
      product.a[0][1].fill_(NAN);
      product.a[-1][-1].fill_(INFINITY);
      product.b[-1][2].fill_(0);
      product.b[0][-1].fill_(-INFINITY);
      product.check(isa);
    }
  }
}

TEST_EACH_ISA(matmul_repeats_over_batches) {
  for (const int count : {1, 3}) {
    const testing::Threads threads(count);
    const Tensor heads = at::randn({2, 40, 5, 64}).transpose(1, 2);
    Product(heads, heads.transpose(2, 3), false).check(isa);
    Product(heads, at::randn({2, 1, 64, 90}).expand({2, 5, 64, 90}), true).check(isa);
    Product(at::randn({3, 3}).expand({4, 7, 3, 3}), at::randn({4, 7, 3, 2}), true).check(isa);
  }
}

TEST_EACH_ISA(matmul_gives_the_same_bits_on_any_threads) {
  for (const Layout b : kWeightLayouts) {
    for (const Sizes sizes : kLarge) {
      const Product product = make(sizes, Layout::Rows, b);
      const Tensor serial = product.run(isa);
      Product other = product;
      other.a = product.a.clone();
      other.c = product.c.clone().fill_(NAN);
      Tensor concurrent;
      std::thread caller([&] { concurrent = other.run(isa); });
      const testing::Threads threads(3);
      product.c.fill_(NAN);
      const Tensor threaded = product.run(isa);
      caller.join();
      EXPECT(threaded.equal(serial));
      EXPECT(concurrent.equal(serial));
    }
  }
}

// An epilogue that doubles C. A block that is early, missed or repeated leaves other values.
void double_block(void* context, const MatmulBlock& block) {
  const Tensor& c = *static_cast<const Tensor*>(context);
  float* batch = c.data_ptr<float>() + block.batch * c.stride(1);
  for (int64_t row = block.row; row < block.row + block.rows; ++row) {
    float* out = batch + row * c.stride(2) + block.column;
    for (int64_t i = 0; i < block.columns; ++i) out[i] *= 2;
  }
}

TEST_EACH_ISA(matmul_hands_each_finished_element_to_the_epilogue_once) {
  for (const Layout b : kWeightLayouts) {
    for (const auto [m, n, k] :
         {Sizes{2, 3, 0}, {1, 2301, 40}, {33, 300, 800}, {140, 300, 800}, {400, 77, 9}}) {
      Product product(at::randn({2, 2, m, k}), matrix(k, n, b).expand({2, 2, k, n}), true);
      const Tensor doubled = product.run(isa).mul(2);
      for (const int count : {1, 3}) {
        const testing::Threads threads(count);
        EXPECT(product.run(isa, {double_block, &product.c}).equal(doubled));
      }
    }
  }
}

}  // namespace
}  // namespace slipstream::kernels
