// Products in float64, of matrices whose narrow sides fit the caches.
#include "kernels/wide_product.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

constexpr int kWide = kLanesOf<double>;
constexpr int kTileRows = 6;
constexpr int64_t kDepth = 128;  // of a panel of B

// A tile of C gains A times a panel: `depth` rows of B, each of which is `Vectors` whole vectors.
struct WideTile {
  const double* a;
  MatrixStrides a_strides;
  const double* panel;
  int64_t panel_row;
  int64_t depth;
  double* c;
  MatrixStrides c_strides;
  int columns;
  bool adds;  // to what C has

  template <int Rows, int Vectors>
  void run() const {
    WideVec sums[Rows][Vectors] = {};
    const double* rows[Rows];
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = a + r * a_strides.row;
    const double* b = panel;
    const int64_t step = a_strides.column;
    for (int64_t k = 0, at = 0; k < depth; ++k, at += step, b += panel_row) {
      SLIPSTREAM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const WideVec x = rows[r][at] - WideVec{};
        SLIPSTREAM_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = fma(x, read<double>(b + v * kWide), sums[r][v]);
      }
    }
    if (c_strides.column == 1 && columns == Vectors * kWide) {
      SLIPSTREAM_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        double* to = c + i / Vectors * c_strides.row + i % Vectors * kWide;
        const WideVec sum = sums[i / Vectors][i % Vectors];
        write(to, adds ? read<double>(to) + sum : sum);
      }
      return;
    }
    double numbers[Rows * Vectors * kWide];
    SLIPSTREAM_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      write(numbers + i * kWide, sums[i / Vectors][i % Vectors]);
    for (int r = 0; r < Rows; ++r) {
      for (int column = 0; column < columns; ++column) {
        double& to = c[r * c_strides.row + column * c_strides.column];
        to = (adds ? to : 0) + numbers[r * Vectors * kWide + column];
      }
    }
  }

  template <int Vectors, int Rows = kTileRows>
  void go_down(int64_t rows) {
    // Two tiles of four rows do better than one of six and one of two.
    for (; rows >= Rows && (Rows != kTileRows || rows != 8); rows -= Rows) {
      run<Rows, Vectors>();
      a += Rows * a_strides.row;
      c += Rows * c_strides.row;
    }
    if constexpr (Rows > 1) go_down<Vectors, Rows == kTileRows ? 4 : Rows / 2>(rows);
  }
};

void multiply_by_panels(const WideMatrices& p) {
  // A block of A's rows stays in cache while the panels go by.
  constexpr int64_t kBlockRows = 32 * kTileRows;
  double packed[kDepth * 2 * kWide];
  for (int64_t row = 0; row < p.m; row += kBlockRows) {
    for (int64_t k = 0; k < p.k; k += kDepth) {
      const int64_t depth = min(kDepth, p.k - k);
      for (int64_t column = 0; column < p.n; column += 2 * kWide) {
        const auto columns = static_cast<int>(min<int64_t>(p.n - column, 2 * kWide));
        const auto width = static_cast<int>(round_up(columns, kWide));
        WideTile tile{p.a + row * p.a_strides.row + k * p.a_strides.column,
                      p.a_strides,
                      p.b + k * p.b_strides.row + column * p.b_strides.column,
                      p.b_strides.row,
                      depth,
                      p.c + row * p.c_strides.row + column * p.c_strides.column,
                      p.c_strides,
                      columns,
                      k != 0};
        if (p.b_strides.column != 1 || columns != width) {
          for (int j = 0; j < width; ++j) {
            const double* from = tile.panel + min(j, columns - 1) * p.b_strides.column;
#pragma GCC unroll 4
            for (int64_t i = 0; i < depth; ++i) packed[i * width + j] = from[i * p.b_strides.row];
          }
          tile.panel = packed;
          tile.panel_row = width;
        }
        const int64_t rows = min(kBlockRows, p.m - row);
        width == kWide ? tile.go_down<1>(rows) : tile.go_down<2>(rows);
      }
    }
  }
}

// For rows of A and columns of B whose elements are adjacent.
void multiply_by_dots(const WideMatrices& p) {
  for (int64_t row = 0; row < p.m; ++row) {
    for (int64_t column = 0; column < p.n; ++column) {
      const double* a = p.a + row * p.a_strides.row;
      const double* b = p.b + column * p.b_strides.column;
      WideVec sums[4] = {};
      int64_t k = 0;
      for (; k + 4 * kWide <= p.k; k += 4 * kWide) {
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i)
          sums[i] = fma(read<double>(a + k + i * kWide), read<double>(b + k + i * kWide), sums[i]);
      }
      for (; k + kWide <= p.k; k += kWide)
        sums[0] = fma(read<double>(a + k), read<double>(b + k), sums[0]);
      const WideVec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      double total = 0;
      for (; k < p.k; ++k) total += a[k] * b[k];
      SLIPSTREAM_UNROLL
      for (int lane = 0; lane < kWide; ++lane) total += sum[lane];
      p.c[row * p.c_strides.row + column * p.c_strides.column] = total;
    }
  }
}

}  // namespace

void multiply_wide(const WideMatrices& p, int64_t all_rows) {
  const auto turned = [](MatrixStrides strides) {
    return MatrixStrides{strides.column, strides.row};
  };
  const bool is_thin = p.n < kWide || all_rows <= 2;
  if (is_thin && p.k >= 2 * kWide && p.a_strides.column == 1 && p.b_strides.row == 1)
    return multiply_by_dots(p);
  if (p.n >= kWide || p.a_strides.row != 1) return multiply_by_panels(p);
  // Vectors run down the columns instead.
  multiply_by_panels({p.n, p.m, p.k, p.b, p.a, p.c, turned(p.b_strides), turned(p.a_strides),
                      turned(p.c_strides)});
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
