#include "kernels/matmul.h"

#include <algorithm>

#include "kernels/parallel.h"
#include "kernels/per_isa.h"

namespace slipstream::kernels {

SLIPSTREAM_DECLARE_PER_ISA(MatmulMethod choose_matmul_method(const MatmulShape& shape));

namespace {

// Fewer multiply-adds than this do not pay for waking a thread.
constexpr std::int64_t kWorkPerThread = 1 << 19;
// With fewer rows than this, reading B takes longer than the arithmetic.
constexpr std::int64_t kMemoryBoundRows = 8;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace

Matmul::Matmul(Isa isa, const MatmulShape& shape) : shape_(shape) {
  const std::int64_t batches = shape.outer.size * shape.inner.size;
  if (batches == 0 || shape.m == 0 || shape.n == 0) return;
  method_ = SLIPSTREAM_FOR_ISA(isa, choose_matmul_method)(shape);
  cells_down_ = divide_up(shape.m, method_.cell_rows);
  cells_across_ = divide_up(shape.n, method_.cell_columns);
  cells_ = batches * cells_down_ * cells_across_;
  const std::int64_t cell_work = std::max(std::min(shape.m, method_.cell_rows), kMemoryBoundRows) *
                                 std::min(shape.n, method_.cell_columns) * (shape.k + 1);
  grain_ = divide_up(kWorkPerThread, cell_work);
}

void Matmul::operator()(const MatmulOperands& operands, const MatmulEpilogue& epilogue) const {
  if (cells_ == 0) return;
  if (cells_ == cells_across_ && cells_ <= grain_) {
    method_.run(shape_, operands, {.rows = shape_.m, .columns = shape_.n}, epilogue);
    return;
  }
  parallel_for(cells_, grain_, [&](std::int64_t begin, std::int64_t end) {
    run_cells(operands, epilogue, begin, end);
  });
}

// Cells are numbered by batch, then row, then column. Neighbours in a row are done together.
void Matmul::run_cells(const MatmulOperands& operands, const MatmulEpilogue& epilogue,
                       std::int64_t begin, std::int64_t end) const {
  // A batch may be tiny, so nothing is divided from one to the next.
  std::int64_t across = begin % cells_across_;
  std::int64_t down = begin / cells_across_ % cells_down_;
  std::int64_t batch = begin / cells_across_ / cells_down_;
  std::int64_t outer = batch / shape_.inner.size;
  std::int64_t inner = batch % shape_.inner.size;
  for (; begin < end; across = 0) {
    const std::int64_t count = std::min(cells_across_ - across, end - begin);
    MatmulBlock part;
    part.batch = batch;
    part.row = down * method_.cell_rows;
    part.rows = std::min(method_.cell_rows, shape_.m - part.row);
    part.column = across * method_.cell_columns;
    part.columns = std::min(count * method_.cell_columns, shape_.n - part.column);

    MatmulOperands own = operands;
    own.a += outer * shape_.outer.a_stride + inner * shape_.inner.a_stride;
    own.b = static_cast<const std::byte*>(own.b) +
            info(shape_.b_format).size *
                (outer * shape_.outer.b_stride + inner * shape_.inner.b_stride);
    own.c += outer * shape_.outer.c_stride + inner * shape_.inner.c_stride;
    method_.run(shape_, own, part, epilogue);
    begin += count;
    if (++down < cells_down_) continue;
    down = 0;
    ++batch;
    if (++inner < shape_.inner.size) continue;
    inner = 0;
    ++outer;
  }
}

}  // namespace slipstream::kernels
