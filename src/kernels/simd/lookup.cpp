// Gathers and scatters.
#include "kernels/lookup.h"

#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// A `Bytes` other than zero is the known size of a piece.
template <int64_t Bytes>
SLIPSTREAM_INLINE void copy_piece(std::byte* to, const std::byte* from, int64_t bytes) {
  // Beyond this the C library is faster.
  constexpr int64_t kLongPiece = 1024;
  constexpr int64_t kWord = 8;
  if (Bytes != 0 || bytes < kWord || bytes > kLongPiece) {
    __builtin_memcpy(to, from, Bytes != 0 ? Bytes : bytes);
    return;
  }
  // The last move overlaps the one before it.
  if (bytes < kVectorBytes) {
    for (int64_t i = 0; i < bytes - kWord; i += kWord) write(to + i, read<float, 2>(from + i));
    return write(to + bytes - kWord, read<float, 2>(from + bytes - kWord));
  }
  const auto copy = [&](int64_t at) { write(to + at, read<float>(from + at)); };
  int64_t i = 0;
  for (; i + 2 * kVectorBytes <= bytes; i += 2 * kVectorBytes) {
    copy(i);
    copy(i + kVectorBytes);
  }
  if (i + kVectorBytes < bytes) copy(i);
  if (i < bytes) copy(bytes - kVectorBytes);
}

template <class T>
SLIPSTREAM_INLINE void add_piece(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t i = 0;
  for (; i + 2 * kVectorBytes <= bytes; i += 2 * kVectorBytes) {
    const Vector<T> second = read<T>(to + i + kVectorBytes) + read<T>(from + i + kVectorBytes);
    write(to + i, read<T>(to + i) + read<T>(from + i));
    write(to + i + kVectorBytes, second);
  }
  for (; i + kVectorBytes <= bytes; i += kVectorBytes)
    write(to + i, read<T>(to + i) + read<T>(from + i));
  for (; i < bytes; i += sizeof(T))
    *reinterpret_cast<T*>(to + i) += *reinterpret_cast<const T*>(from + i);
}

// Calls `move(in the table, in the dense array)` for each piece.
template <int MostIndices, class Move>
[[gnu::noinline]] bool walk(const Lookup& shape, LookupOperands at, int64_t begin, int64_t end,
                            Move move) {
  const int indices = MostIndices == 1 ? 1 : shape.indices;
  const int64_t bytes = shape.bytes;
  const bool wraps = shape.wraps;
  Lookup::Picked picked[MostIndices];
  for (int i = 0; i < MostIndices; ++i) picked[i] = shape.picked[i];
  std::byte* dense = at.dense + begin * bytes;
  int64_t position[kMaxRank] = {};
  const auto step = [&](int dim, int64_t distance) {
    const Lookup::Dimension& dimension = shape.dimensions[dim];
    position[dim] += distance;
    at.table += distance * dimension.table_stride;
    for (int i = 0; i < indices; ++i) at.indices[i] += distance * dimension.index_strides[i];
  };
  for (int64_t dim = 0, rest = begin; rest != 0; rest /= shape.dimensions[dim++].size) {
    step(dim, rest % shape.dimensions[dim].size);
  }

  const Lookup::Dimension row = shape.dimensions[0];
  for (int64_t left = end - begin;;) {
    const int64_t count = min(left, row.size - position[0]);
    const LookupOperands start = at;
    for (int64_t column = 0; column < count; ++column, dense += bytes) {
      int64_t offset = column * row.table_stride;
      for (int i = 0; i < indices; ++i) {
        int64_t index =
            *reinterpret_cast<const int64_t*>(start.indices[i] + column * row.index_strides[i]);
        if (index < 0 && wraps) index += picked[i].size;
        if (index < 0 || index >= picked[i].size) return false;
        offset += index * picked[i].stride;
      }
      move(start.table + offset, dense, bytes);
    }
    if ((left -= count) == 0) return true;
    step(0, count);
    for (int dim = 0; position[dim] == shape.dimensions[dim].size; ++dim) {
      step(dim, -position[dim]);
      step(dim + 1, 1);
    }
  }
}

// Locates whole vectors of pieces, if they have one list of adjacent indices. It stops before any
// that is negative or too large, and returns where.
int64_t locate_vectors(const Lookup& shape, const LookupOperands& at, int64_t begin, int64_t end) {
  constexpr int64_t kItem = sizeof(int64_t);
  const Lookup::Dimension& line = shape.dimensions[0];
  if (shape.indices != 1 || shape.rank != 1 || line.table_stride != 0 ||
      line.index_strides[0] != kItem)
    return begin;
  const auto [size, stride] = shape.picked[0];
  std::byte* const dense = at.dense;
  const std::byte* const indices = at.indices[0];
  for (; begin + kLanesOf<int64_t> <= end; begin += kLanesOf<int64_t>) {
    const Vector<int64_t> index = read<int64_t>(indices + begin * kItem);
    if (any_of((index < 0) | (index >= size))) break;
    write(dense + begin * kItem, index * stride);
  }
  return begin;
}

}  // namespace

bool look_up(const Lookup& shape, const LookupOperands& operands, int64_t begin, int64_t end) {
  const auto run = [&](auto move) {
    return shape.indices == 1 ? walk<1>(shape, operands, begin, end, move)
                              : walk<Lookup::kMaxIndices>(shape, operands, begin, end, move);
  };
  if (shape.move == Lookup::Move::Locate) {
    begin = locate_vectors(shape, operands, begin, end);
    return begin == end ||
           run([start = operands.table](std::byte* table, std::byte* dense, int64_t /*bytes*/) {
             *reinterpret_cast<int64_t*>(dense) = table - start;
           });
  }
  if (shape.move == Lookup::Move::Add) {
    return with_lane(shape.domain, [&]<class T> {
      using Ring = LaneOf<decltype(ring(Vector<T>{}))>;
      return run([](std::byte* table, std::byte* dense, int64_t bytes) {
        add_piece<Ring>(table, dense, bytes);
      });
    });
  }
  const auto copy = [&]<int64_t Bytes> {
    if (shape.move == Lookup::Move::Gather)
      return run([](std::byte* table, std::byte* dense, int64_t bytes) {
        copy_piece<Bytes>(dense, table, bytes);
      });
    return run([](std::byte* table, std::byte* dense, int64_t bytes) {
      copy_piece<Bytes>(table, dense, bytes);
    });
  };
  return shape.bytes == 4   ? copy.template operator()<4>()
         : shape.bytes == 8 ? copy.template operator()<8>()
                            : copy.template operator()<0>();
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
