// Products of matrices in fp32, on pointers and strides. Strides count elements.
#pragma once

#include <cstdint>

#include "kernels/format.h"
#include "kernels/isa.h"
#include "kernels/packing.h"

namespace slipstream::kernels {

struct MatrixStrides {
  std::int64_t row = 0;
  std::int64_t column = 0;
};

// A dimension along which a product repeats. A stride of zero broadcasts A or B.
struct BatchDimension {
  std::int64_t size = 1;
  std::int64_t a_stride = 0;
  std::int64_t b_stride = 0;
  std::int64_t c_stride = 0;
};

// C[m, n] = A[m, k] @ B[k, n]. Any size may be zero. A and B may have any strides: a weight of
// nn.Linear, stored as [n, k], has b = {1, k}. The elements of a row of C are adjacent.
struct MatmulShape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  MatrixStrides a;
  MatrixStrides b;
  std::int64_t c_row_stride = 0;
  BatchDimension outer;
  BatchDimension inner;
  // B may be BFloat16, Half or Int8 instead, and is widened as it is read. A's columns must then be
  // adjacent, and B's rows or columns.
  Format b_format = Format::Float;
  // Whether the caller can keep a packed copy of B, and pass that in its place.
  bool b_is_frozen = false;
};

// C overlaps none of the others, and its old contents are ignored.
struct MatmulOperands {
  const float* a = nullptr;
  const void* b = nullptr;
  const float* bias = nullptr;  // Null, or n adjacent elements that are added to each row.
  float* c = nullptr;
};

// A finished, non-empty rectangle of C.
struct MatmulBlock {
  std::int64_t batch = 0;  // outer index * inner.size + inner index
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

// Work to do on each block of C while it is still in cache. The blocks cover C exactly once, and
// the product never touches a block again, so `run` may overwrite it. Other blocks may still be
// reading A, B and the bias. Calls may come from several threads at once. `run` must not throw
// or start another product.
struct MatmulEpilogue {
  void (*run)(void* context, const MatmulBlock& block) = nullptr;
  void* context = nullptr;
};

// One way to multiply. Threads share out C in cells of the given size, and `run` computes a row of
// neighbouring cells from the operands of one batch.
struct MatmulMethod {
  void (*run)(const MatmulShape& shape, const MatmulOperands& operands, const MatmulBlock& part,
              const MatmulEpilogue& epilogue) = nullptr;
  std::int64_t cell_rows = 0;
  std::int64_t cell_columns = 0;
  Packing packing;
};

// A product whose method is chosen once, for any number of calls from any number of threads.
// Making one allocates nothing. The result depends on the shape, the instruction set and the
// values alone: not on addresses, nor on the number of threads. Nothing read is kept after a call.
class Matmul {
 public:
  Matmul(Isa isa, const MatmulShape& shape);

  void operator()(const MatmulOperands& operands, const MatmulEpilogue& epilogue = {}) const;

  const MatmulShape& shape() const { return shape_; }
  const Packing& packing() const { return method_.packing; }

 private:
  void run_cells(const MatmulOperands& operands, const MatmulEpilogue& epilogue, std::int64_t begin,
                 std::int64_t end) const;

  MatmulShape shape_;
  MatmulMethod method_;
  std::int64_t cells_down_ = 0;
  std::int64_t cells_across_ = 0;
  std::int64_t cells_ = 0;  // Over all batches.
  std::int64_t grain_ = 0;  // The fewest cells that are worth a thread.
};

}  // namespace slipstream::kernels
