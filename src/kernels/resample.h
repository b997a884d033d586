// Picks or interpolates the rows and columns of planes of floats, at positions known ahead.
#pragma once

#include <cstdint>
#include <vector>

namespace slipstream::kernels {

// Where each position along a dimension of the result comes from.
struct Samples {
  std::int64_t length = 1;  // of that dimension in the input
  std::vector<std::int32_t> first;
  // These are empty unless the result blends two positions. The share is that of the second.
  std::vector<std::int32_t> second;
  std::vector<float> share;
};

// A dense input [planes, rows, columns, inner], and the same with a row and a column for each
// sample. Columns are blended before rows.
struct Resample {
  std::int64_t planes = 1;
  Samples rows;
  Samples columns;
  std::int64_t inner = 1;
};

// The same two on plain pointers, for the code in simd/.
struct SampleTable {
  std::int64_t length;
  std::int64_t count;
  const std::int32_t* first;
  const std::int32_t* second;  // may be null, as may the next
  const float* share;
};

struct ResampleWork {
  SampleTable rows;
  SampleTable columns;
  std::int64_t inner;
  const float* from;
  float* to;
};

}  // namespace slipstream::kernels
