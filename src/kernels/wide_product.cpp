// Shares a batch of products in float64 among threads, by rows.
#include "kernels/wide_product.h"

#include <algorithm>

#include "kernels/parallel.h"
#include "kernels/routine.h"

namespace slipstream::kernels {

bool run(Isa isa, const WideProduct& product, std::byte* const* operands) {
  constexpr std::int64_t kMultiplyAddsForAThread = 1 << 18;
  const MatmulShape& shape = product.shape;
  const std::int64_t grain = 1 + kMultiplyAddsForAThread / (shape.n * shape.k);
  parallel_for(shape.outer.size * shape.inner.size * shape.m, grain,
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t batch = begin / shape.m, row = begin % shape.m; begin < end;
                      ++batch, row = 0) {
                   const auto at = [&](int operand, std::int64_t BatchDimension::* stride) {
                     return reinterpret_cast<double*>(operands[operand]) +
                            batch / shape.inner.size * shape.outer.*stride +
                            batch % shape.inner.size * shape.inner.*stride;
                   };
                   const std::int64_t rows = std::min(shape.m - row, end - begin);
                   const WideMatrices part{
                       rows,
                       shape.n,
                       shape.k,
                       at(0, &BatchDimension::a_stride) + row * shape.a.row,
                       at(1, &BatchDimension::b_stride),
                       at(2, &BatchDimension::c_stride) + row * shape.c_row_stride,
                       shape.a,
                       shape.b,
                       {shape.c_row_stride, 1}};
                   SLIPSTREAM_FOR_ISA(isa, multiply_wide)(part, shape.m);
                   begin += rows;
                 }
               });
  return true;
}

}  // namespace slipstream::kernels
