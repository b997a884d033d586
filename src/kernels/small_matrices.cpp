// Linear systems, solved in float64, with matrices so small that calling a library would take
// longer.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/routine.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

// Gaussian elimination with partial pivoting.
class Factors {
 public:
  // Fails unless each pivot stands well clear of the rounding errors that it would have in T.
  template <class T>
  bool factor(const T* a, MatrixStrides strides, int64_t size) {
    size_ = size;
    for (int64_t row = 0; row < size; ++row) {
      order_[row] = row;
      for (int64_t column = 0; column < size; ++column) {
        at_[row][column] = a[row * strides.row + column * strides.column];
      }
    }
    for (int64_t k = 0; k < size; ++k) {
      int64_t best = k;
      for (int64_t row = k + 1; row < size; ++row) {
        if (std::abs(at_[row][k]) > std::abs(at_[best][k])) best = row;
      }
      std::swap_ranges(at_[k], at_[k] + size, at_[best]);
      std::swap(order_[k], order_[best]);
      double subtracted = 0;
      for (int64_t j = 0; j < k; ++j) subtracted += std::abs(at_[k][j] * at_[j][k]);
      using Limits = std::numeric_limits<T>;
      const double noise = 64 * Limits::epsilon() * subtracted + Limits::min();
      const double pivot = std::abs(at_[k][k]);
      if (!(pivot > noise && pivot <= Limits::max())) return false;
      for (int64_t row = k + 1; row < size; ++row) {
        const double factor = at_[row][k] /= at_[k][k];
        for (int64_t j = k + 1; j < size; ++j) at_[row][j] -= factor * at_[k][j];
      }
    }
    return true;
  }

  template <class T>
  void solve(const T* b, int64_t b_stride, T* x, int64_t x_stride) const {
    double y[Solve::kLargest];
    for (int64_t row = 0; row < size_; ++row) {
      y[row] = b[order_[row] * b_stride];
      for (int64_t j = 0; j < row; ++j) y[row] -= at_[row][j] * y[j];
    }
    for (int64_t row = size_; row-- > 0;) {
      for (int64_t j = row + 1; j < size_; ++j) y[row] -= at_[row][j] * y[j];
      x[row * x_stride] = static_cast<T>(y[row] /= at_[row][row]);
    }
  }

 private:
  int64_t size_ = 0;
  double at_[Solve::kLargest][Solve::kLargest];
  int64_t order_[Solve::kLargest];
};

template <class T>
bool solve_all(const Solve& solve, std::byte* const* operands) {
  const MatmulShape& shape = solve.shape;
  Factors factors;
  for (int64_t i = 0; i < shape.inner.size; ++i) {
    const T* a = reinterpret_cast<const T*>(operands[0]) + i * shape.inner.a_stride;
    const T* b = reinterpret_cast<const T*>(operands[1]) + i * shape.inner.b_stride;
    T* x = reinterpret_cast<T*>(operands[2]) + i * shape.inner.c_stride;
    if (!factors.factor(a, shape.a, shape.m)) return false;
    for (int64_t column = 0; column < shape.n; ++column) {
      factors.solve(b + column * shape.b.column, shape.b.row, x + column * solve.x_column_stride,
                    shape.c_row_stride);
    }
  }
  return true;
}

}  // namespace

bool run(Isa /*isa*/, const Solve& shape, std::byte* const* operands) {
  return (shape.format == Format::Float ? solve_all<float> : solve_all<double>)(shape, operands);
}

}  // namespace slipstream::kernels
