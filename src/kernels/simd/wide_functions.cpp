// The elementary functions in float64. Each polynomial is a Chebyshev fit on the interval that its
// comment gives.
#include "kernels/simd/bundle.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using Doubles = Bundle<double>;
using Longs = Bundle<std::int64_t>;

constexpr double kInfinity = __builtin_inf();
// The first part has so few bits that its product with an exponent is exact.
constexpr double kLn2High = 0x1.62e42fee00000p-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
constexpr double kRounder = 0x1.8p52;

// Only the low twelve bits of `n` count.
SLIPSTREAM_INLINE Doubles power_of_two(const Longs& n) { return from_bits((n + 1023) << 52); }

// exp(x) = 2^n * (1 + fraction)
struct Exponential {
  Longs n;  // plus the bits of kRounder
  Doubles fraction;
};

SLIPSTREAM_INLINE Exponential split_exp(const Doubles& x) {
  const Doubles rounded = mul_add(x, 1.4426950408889634, kRounder);
  const Doubles n = rounded - kRounder;
  const Doubles r = mul_add(n, -kLn2Low, mul_add(n, -kLn2High, x));
  // (expm1(r) - r) / r^2, for |r| <= ln(2) / 2
  const Doubles rest = polynomial(
      r, 0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326084, 0.0013888888888883711,
      0.0001984126987500228, 2.480158732567746e-05, 2.755725517000089e-06, 2.755727347871858e-07,
      2.5105312729622103e-08, 2.09147553258932e-09);
  return {bits(rounded), mul_add(r * r, rest, r)};
}

SLIPSTREAM_INLINE Doubles exp(const Doubles& x) {
  // Many processors are slow to underflow.
  const Longs vanishes = x < -746.0;
  const auto [n, fraction] = split_exp(at_most(zero_where(vanishes, x), 710.0));
  // In two factors, since 2^n itself may not be a normal number.
  const Longs half = shifted_down(n, 1);
  const Doubles scale = power_of_two(half);
  return zero_where(vanishes, mul_add(fraction, scale, scale) * power_of_two(n - half));
}

SLIPSTREAM_INLINE Doubles expm1(const Doubles& x) {
  const auto [n, fraction] = split_exp(at_most(at_least(x, -40.0), 710.0));
  const Doubles half_scale = power_of_two(n - 1);
  const Doubles grown = mul_add(fraction, half_scale, half_scale - 0.5) * 2.0;
  // Halving would lose the last bit of a subnormal number.
  return where(abs(x) < 0x1p-60, x, grown);
}

SLIPSTREAM_INLINE Doubles tanh(const Doubles& x) {
  const Doubles size = at_most(abs(x), 20.0);
  const auto [n, fraction] = split_exp(size + size);
  const Doubles scale = power_of_two(n);
  const Doubles grown = mul_add(fraction, scale, scale - 1.0);
  return with_sign(grown / (grown + 2.0), x);
}

SLIPSTREAM_INLINE Doubles sigmoid(const Doubles& x) { return 1.0 / (exp(-x) + 1.0); }
SLIPSTREAM_INLINE Doubles silu(const Doubles& x) { return x / (exp(-x) + 1.0); }

SLIPSTREAM_INLINE Doubles log(const Doubles& x) {
  constexpr std::int64_t kRootOfHalf = 0x3FE6A09E667F3BCD;
  constexpr std::int64_t kOne = 0x3FF0000000000000;
  constexpr std::int64_t kFraction = (std::int64_t{1} << 52) - 1;
  const Longs subnormal = x < 0x1p-1022;
  const Longs shifted = bits(where(subnormal, x * 0x1p54, x)) + (kOne - kRootOfHalf);
  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
  const Longs biased = shifted_down(shifted, 52) - (subnormal & 54);
  const Doubles n = from_bits(biased + bits(Doubles(kRounder))) - (kRounder + 1023);
  const Doubles f = from_bits((shifted & kFraction) + kRootOfHalf) - 1.0;
  // log(1 + f) = 2 atanh(s) = f - s * (f - rest)
  const Doubles s = f / (f + 2.0);
  const Doubles z = s * s;
  // 2 atanh(s) / s - 2, for z <= 0.0295
  const Doubles rest = z * polynomial(z, 0.666666666666667, 0.3999999999989924, 0.2857142862609589,
                                      0.2222221111514416, 0.18182890556695602, 0.1533167403016786,
                                      0.1461703754879165);
  const Doubles finite = mul_add(n, kLn2High, mul_add(s, rest - f, n * kLn2Low) + f);
  const Doubles edge = where(x == 0.0, -kInfinity, where(x < 0.0, __builtin_nan(""), x));
  return where((0.0 < x) & (x < kInfinity), finite, edge);
}

SLIPSTREAM_INLINE Doubles log1p(const Doubles& x) {
  const Doubles sum = x + 1.0;
  const Doubles lost = (x - (sum - 1.0)) / sum;
  // `lost` is NaN where the logarithm is infinite.
  const Doubles result = log(sum) + where(abs(lost) < kInfinity, lost, 0.0);
  return where(sum == 1.0, x, result);
}

SLIPSTREAM_INLINE Doubles erf(const Doubles& x) {
  const Doubles size = at_most(abs(x), 6.0);
  const Doubles square = size * size;
  // erf(x) / x - 1, in x^2 <= 1
  const Doubles near =
      polynomial(square, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006,
                 -0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692,
                 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
                 -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
  // erfc(x) exp(x^2), in (x - 3) / (x + 3) for x from 1 to 6
  const Doubles far = polynomial(
      (size - 3.0) / (size + 3.0), 0.17900115118138996, -0.3262335600430372, 0.24560380171233093,
      -0.15011593650077582, 0.07166583719797331, -0.024392499318790735, 0.004269136333077869,
      0.0007077464435611972, -0.0005970619531815352, 4.525520140579536e-05, 6.405657794051666e-05,
      -1.2859347351455289e-05, -7.977696579644072e-06, 2.1124428949403864e-06,
      1.2459620847174093e-06, -2.6915157592850126e-07, -2.0355575642200858e-07);
  const auto [n, fraction] = split_exp(-square);
  const Doubles scale = -power_of_two(n);
  const Doubles beyond = mul_add(mul_add(fraction, scale, scale), far, 1.0);
  return with_sign(where(size < 1.0, mul_add(size, near, size), beyond), x);
}

SLIPSTREAM_INLINE Doubles gelu(const Doubles& x) {
  return x * 0.5 * (erf(x * 0.7071067811865476) + 1.0);
}

template <bool Cosine>
SLIPSTREAM_INLINE Doubles sine(const Doubles& x) {
  // Up to kLargestReducible, a count of quarter turns times each part but the last is exact.
  constexpr double kLargestReducible = 0x1p20;
  constexpr double kHalfPi[] = {0x1.921fb54400000p+0, 0x1.0b4611a600000p-34, 0x1.3198a2e000000p-69,
                                0x1.b839a252049c1p-104};
  const Doubles rounded = mul_add(x, 0.6366197723675814, kRounder);  // 2 / pi
  const Doubles turns = rounded - kRounder;
  Doubles r = x;
  SLIPSTREAM_UNROLL
  for (const double part : kHalfPi) r = mul_add(turns, -part, r);
  const Doubles z = r * r;
  // Both for |r| <= pi / 4
  const Doubles odd =
      mul_add(r * z,
              polynomial(z, -0.16666666666666666, 0.008333333333333331, -0.0001984126984126504,
                         2.755731921932058e-06, -2.50521062259944e-08, 1.6058530596645953e-10,
                         -7.586636882825159e-13),
              r);
  const Doubles even =
      polynomial(z, 1.0, -0.5, 0.041666666666666664, -0.0013888888888887389, 2.48015872987544e-05,
                 -2.755731726587808e-07, 2.087614504941318e-09, -1.138254464534925e-11);
  const Doubles result = turned(bits(rounded) + (Cosine ? 1 : 0), with_sign(odd, r), even);
  return mended(result, x, kLargestReducible,
                [](double far) { return Cosine ? __builtin_cos(far) : __builtin_sin(far); });
}

SLIPSTREAM_INLINE Doubles sin(const Doubles& x) { return sine<false>(x); }
SLIPSTREAM_INLINE Doubles cos(const Doubles& x) { return sine<true>(x); }

}  // namespace

void apply_function(Op function, WideVec* values, int count) {
  switch (function) {
#define SLIPSTREAM_CASE(name, kernel) \
  case Op::name: return apply<double, kernel>(values, count);
    SLIPSTREAM_FUNCTIONS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
    default: __builtin_unreachable();
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
