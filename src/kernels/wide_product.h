// One matrix product in float64.
#pragma once

#include <cstdint>

#include "kernels/matmul.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

// C[m, n] = A[m, k] @ B[k, n]. No size is zero, and strides count elements.
struct WideMatrices {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  const double* a;
  const double* b;
  double* c;
  MatrixStrides a_strides;
  MatrixStrides b_strides;
  MatrixStrides c_strides;
};

// On this thread. The product may be some rows of one that has `all_rows`, which decide the method.
SLIPSTREAM_DECLARE_PER_ISA(void multiply_wide(const WideMatrices& product, std::int64_t all_rows));

}  // namespace slipstream::kernels
