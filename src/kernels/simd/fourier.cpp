// Stockham's form of the fast Fourier transform, with a line in each lane. So the butterflies need
// no shuffles, and a real line is one of half as many complex numbers.
#include "kernels/fourier.h"

#include "kernels/scratch.h"
#include "kernels/simd/lanes.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;
using Kind = FourierShape::Kind;

template <class T>
struct Complex {
  Vector<T> re;
  Vector<T> im;

  SLIPSTREAM_INLINE Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  SLIPSTREAM_INLINE Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  SLIPSTREAM_INLINE Complex operator*(double x) const { return {re * T(x), im * T(x)}; }
  SLIPSTREAM_INLINE Complex operator*(Complex z) const {
    return {fma(re, z.re, -(im * z.im)), fma(re, z.im, im * z.re)};
  }
  [[nodiscard]] SLIPSTREAM_INLINE Complex conjugate() const { return {re, -im}; }
  [[nodiscard]] SLIPSTREAM_INLINE Complex over_i() const { return {im, -re}; }
};

template <class T>
SLIPSTREAM_INLINE Complex<T> turn(const double* turns, int64_t index) {
  return {splat(static_cast<T>(turns[2 * index])), splat(static_cast<T>(turns[2 * index + 1]))};
}

// ---- Butterflies: forward transforms of a few points, in place ----

template <class Z>
SLIPSTREAM_INLINE void butterfly(Z (&z)[2]) {
  const Z difference = z[0] - z[1];
  z[0] = z[0] + z[1];
  z[1] = difference;
}

template <class Z>
SLIPSTREAM_INLINE void butterfly(Z (&z)[3]) {
  const Z sum = z[1] + z[2];
  const Z middle = z[0] - sum * 0.5;
  const Z across = (z[1] - z[2]).over_i() * 0.8660254037844386;  // sin 60°
  z[0] = z[0] + sum;
  z[1] = middle + across;
  z[2] = middle - across;
}

template <class Z>
SLIPSTREAM_INLINE void butterfly(Z (&z)[4]) {
  const Z even = z[0] + z[2];
  const Z odd = z[1] + z[3];
  const Z middle = z[0] - z[2];
  const Z across = (z[1] - z[3]).over_i();
  z[0] = even + odd;
  z[1] = middle + across;
  z[2] = even - odd;
  z[3] = middle - across;
}

template <class Z>
SLIPSTREAM_INLINE void butterfly(Z (&z)[5]) {
  constexpr double kCos72 = 0.30901699437494745;
  constexpr double kCos144 = -0.8090169943749475;
  constexpr double kSin72 = 0.9510565162951535;
  constexpr double kSin144 = 0.5877852522924731;
  const Z sums[] = {z[1] + z[4], z[2] + z[3]};
  const Z differences[] = {(z[1] - z[4]).over_i(), (z[2] - z[3]).over_i()};
  const Z middles[] = {z[0] + sums[0] * kCos72 + sums[1] * kCos144,
                       z[0] + sums[0] * kCos144 + sums[1] * kCos72};
  const Z across[] = {differences[0] * kSin72 + differences[1] * kSin144,
                      differences[0] * kSin144 - differences[1] * kSin72};
  z[0] = z[0] + sums[0] + sums[1];
  z[1] = middles[0] + across[0];
  z[2] = middles[1] + across[1];
  z[3] = middles[1] - across[1];
  z[4] = middles[0] - across[0];
}

// ---- Lines in scratch memory, whose real and imaginary parts take turns ----

// Splits each of `done` interleaved transforms of `points` points into `Radix` shorter ones. An
// inverse transform is a forward one with the two parts exchanged.
template <int Radix, class T, bool IsInverse>
void split(const Vector<T>* from, Vector<T>* to, int64_t points, int64_t done, const double* turns,
           int64_t turn_step) {
  constexpr int kRe = IsInverse ? 1 : 0;
  constexpr int kIm = 1 - kRe;
  const int64_t apart = 2 * done * (points / Radix);
  const auto step = [&](auto turned) __attribute__((always_inline)) {
    for (const Vector<T>* end = from + 2 * done; from < end; from += 2, to += 2) {
      Complex<T> z[Radix];
      SLIPSTREAM_UNROLL
      for (int k = 0; k < Radix; ++k) z[k] = {from[k * apart + kRe], from[k * apart + kIm]};
      butterfly(z);
      Vector<T>* out = to;
      SLIPSTREAM_UNROLL
      for (int k = 0; k < Radix; ++k, out += 2 * done) {
        // Left to itself, the compiler keeps more addresses than there are registers.
        asm("" : "+r"(out));
        const Complex<T> result = turned(z[k], k);
        out[kRe] = result.re;
        out[kIm] = result.im;
      }
    }
    to += 2 * done * (Radix - 1);
  };
  step([](Complex<T> z, int /*k*/) { return z; });
  for (int64_t p = 1; p < points / Radix; ++p) {
    Complex<T> factors[Radix];
    SLIPSTREAM_UNROLL
    for (int k = 1; k < Radix; ++k) factors[k] = turn<T>(turns, p * k * done * turn_step);
    step([&](Complex<T> z, int k) { return k == 0 ? z : z * factors[k]; });
  }
}

template <class T, bool IsInverse>
constexpr decltype(&split<2, T, false>) kSplits[] = {
    split<2, T, IsInverse>, split<3, T, IsInverse>, split<4, T, IsInverse>, split<5, T, IsInverse>};

// Takes the transform of a real line's pairs to that of the line, or back. The result is twice too
// large on the way there. It reads and writes `half + 1` points.
template <class T>
void untangle(Vector<T>* line, int64_t half, bool is_inverse, const double* turns) {
  if (is_inverse) {
    line[1] = line[2 * half + 1] = Vector<T>{};
  } else {
    line[2 * half] = line[0];
    line[2 * half + 1] = line[1];
  }
  for (int64_t k = 0; 2 * k <= half; ++k) {
    Vector<T>* const ends[] = {line + 2 * k, line + 2 * (half - k)};
    const Complex<T> low{ends[0][0], ends[0][1]};
    const Complex<T> high = Complex<T>{ends[1][0], ends[1][1]}.conjugate();
    const Complex<T> factor = turn<T>(turns, k).over_i();
    const Complex<T> even = low + high;
    const Complex<T> odd = (low - high) * (is_inverse ? factor.conjugate() : factor);
    ends[0][0] = even.re + odd.re;
    ends[0][1] = even.im + odd.im;
    ends[1][0] = even.re - odd.re;
    ends[1][1] = odd.im - even.im;
  }
}

// ---- Between an array and scratch memory ----

template <class T, int Distance = kLanesOf<T> / 2>
SLIPSTREAM_INLINE void transpose_square(Vector<T> (&rows)[kLanesOf<T>]) {
  constexpr int kCount = kLanesOf<T>;
  constexpr auto kUpper = [](int i) { return (i & Distance) != 0 ? kCount + i - Distance : i; };
  constexpr auto kLower = [](int i) { return (i & Distance) != 0 ? kCount + i : i + Distance; };
  SLIPSTREAM_UNROLL
  for (int row = 0; row < kCount; ++row) {
    if ((row & Distance) != 0) continue;
    const Vector<T> upper = shuffled<kUpper>(rows[row], rows[row + Distance]);
    rows[row + Distance] = shuffled<kLower>(rows[row], rows[row + Distance]);
    rows[row] = upper;
  }
  if constexpr (Distance > 1) transpose_square<T, Distance / 2>(rows);
}

// Up to a vector of lines in an array. A point has one part or two.
template <class T>
struct Strip {
  static constexpr int kCount = kLanesOf<T>;

  T* data;
  int64_t lines;
  int64_t line_stride;
  int64_t points;
  int64_t point_stride;
  int64_t parts;

  // Lanes that have no line repeat the last.
  [[nodiscard]] SLIPSTREAM_INLINE T* line(int64_t lane) const {
    return data + min(lane, lines - 1) * line_stride;
  }

  // Calls the fastest of the three that can move each stretch of the lines' numbers.
  SLIPSTREAM_INLINE void cover(auto square, auto across, auto single) const {
    int64_t at = 0;
    if (point_stride == parts) {
      for (; at + kCount <= points * parts; at += kCount) square(at);
    } else if (line_stride == parts && lines == kCount) {
      for (int64_t point = 0; point < points; ++point, at += parts)
        across(at, data + point * point_stride);
    }
    for (; at < points * parts; ++at)
      single(at, parts == 1 ? at * point_stride : at / 2 * point_stride + at % 2);
  }

  SLIPSTREAM_INLINE void read_into(Vector<T>* scratch) const {
    cover(
        [&](int64_t at) __attribute__((always_inline)) {
          Vector<T> rows[kCount];
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kCount; ++i) rows[i] = read<T>(line(i) + at);
          transpose_square<T>(rows);
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kCount; ++i) scratch[at + i] = rows[i];
        },
        [&](int64_t at, const T* from) __attribute__((always_inline)) {
          const Vector<T> first = scratch[at] = read<T>(from);
          if (parts == 1) return;
          const Vector<T> second = read<T>(from + kCount);
          scratch[at] = shuffled<[](int i) { return 2 * i; }>(first, second);
          scratch[at + 1] = shuffled<[](int i) { return 2 * i + 1; }>(first, second);
        },
        [&](int64_t at, int64_t offset) __attribute__((always_inline)) {
          scratch[at] = tabulate<T>([&](int lane) { return line(lane)[offset]; });
        });
  }

  // `result(at)` gives that number of each line.
  SLIPSTREAM_INLINE void write_from(auto result) const {
    cover(
        [&](int64_t at) __attribute__((always_inline)) {
          Vector<T> rows[kCount];
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kCount; ++i) rows[i] = result(at + i);
          transpose_square<T>(rows);
          SLIPSTREAM_UNROLL
          for (int i = 0; i < kCount; ++i) write(line(i) + at, rows[i]);
        },
        [&](int64_t at, T* to) __attribute__((always_inline)) {
          const Vector<T> first = result(at);
          if (parts == 1) return write(to, first);
          const Vector<T> second = result(at + 1);
          constexpr auto kLow = [](int i) { return i / 2 + i % 2 * kCount; };
          constexpr auto kHigh = [](int i) { return (kCount + i) / 2 + i % 2 * kCount; };
          write(to, shuffled<kLow>(first, second));
          write(to + kCount, shuffled<kHigh>(first, second));
        },
        [&](int64_t at, int64_t offset) __attribute__((always_inline)) {
          const Vector<T> numbers = result(at);
          for (int lane = 0; lane < lines; ++lane) line(lane)[offset] = numbers[lane];
        });
  }
};

template <class T>
bool transform(const FourierShape& shape, const double* turns, T* from, T* to, int64_t lines) {
  const int64_t points = shape.points.size;
  const int64_t pairs = shape.kind == Kind::Complex ? points : points / 2;
  const int64_t spectrum = shape.kind == Kind::Complex ? points : pairs + 1;
  const auto strip = [&](T* data, bool is_real, int64_t FourierShape::Dimension::* stride) {
    return Strip<T>{data,
                    lines,
                    shape.lines.*stride,
                    is_real ? points : spectrum,
                    shape.points.*stride,
                    is_real ? 1 : 2};
  };
  const Strip<T> source =
      strip(from, shape.kind == Kind::FromReal, &FourierShape::Dimension::from_stride);
  const Strip<T> target =
      strip(to, shape.kind == Kind::ToReal, &FourierShape::Dimension::to_stride);

  const int64_t room = 2 * (pairs + 1);
  auto* line = reinterpret_cast<Vector<T>*>(scratch_floats(2 * room * kLanes));
  Vector<T>* other = line + room;
  source.read_into(line);
  if (shape.kind == Kind::ToReal) untangle<T>(line, pairs, true, turns);
  const auto* splits = shape.is_inverse ? kSplits<T, true> : kSplits<T, false>;
  for (int left = static_cast<int>(pairs), done = 1; left > 1;) {
    const int radix = left % 4 == 0 ? 4 : left % 2 == 0 ? 2 : left % 3 == 0 ? 3 : 5;
    Vector<T>* const before = line;
    line = other;
    other = before;
    splits[radix - 2](before, line, left, done, turns, shape.kind == Kind::Complex ? 1 : 2);
    left /= radix;
    done *= radix;
  }
  if (shape.kind == Kind::FromReal) untangle<T>(line, pairs, false, turns);

  const auto scale = static_cast<T>(shape.kind == Kind::FromReal ? shape.scale / 2 : shape.scale);
  MaskOf<Vector<T>> is_wild = {};
  target.write_from([&, line, scale](int64_t at) __attribute__((always_inline)) {
    const Vector<T> result = line[at] * scale;
    is_wild |= is_nan(result * 0);
    return result;
  });
  return !any_of(is_wild);
}

template <class T>
bool transform_all(const FourierShape& shape, const double* turns, const std::byte* from,
                   std::byte* to, int64_t begin, int64_t end) {
  T* const source = reinterpret_cast<T*>(const_cast<std::byte*>(from));
  bool is_finite = true;
  for (int64_t line = begin; line < end; line += kLanesOf<T>) {
    is_finite &= transform(shape, turns, source + line * shape.lines.from_stride,
                           reinterpret_cast<T*>(to) + line * shape.lines.to_stride,
                           min<int64_t>(kLanesOf<T>, end - line));
  }
  return is_finite;
}

}  // namespace

bool transform_lines(const FourierShape& shape, const double* turns, const std::byte* from,
                     std::byte* to, int64_t begin, int64_t end) {
  const auto run = shape.format == Format::Float ? transform_all<float> : transform_all<double>;
  return run(shape, turns, from, to, begin, end);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
