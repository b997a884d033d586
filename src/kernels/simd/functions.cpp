// The elementary functions in float32. Each polynomial is a weighted minimax fit on the interval
// that its comment gives.
#include "kernels/simd/bundle.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using Floats = Bundle<float>;
using Ints = Bundle<std::int32_t>;

SLIPSTREAM_INLINE Floats to_floats(const Ints& a) {
  SLIPSTREAM_EACH(Floats, __builtin_convertvector(a.v[i], Vec));
}

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269502F;
// The first part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693145751953125F;
constexpr float kLn2Low = 1.42860677e-6F;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

// Only the low nine bits of `n` count.
SLIPSTREAM_INLINE Floats power_of_two(const Ints& n) { return from_bits((n + 127) << 23); }

// exp(x) = 2^n * (1 + fraction)
struct Exponential {
  Ints n;  // plus the bits of kRounder
  Floats fraction;
};

SLIPSTREAM_INLINE Exponential split_exp(const Floats& x) {
  const Floats rounded = mul_add(x, kLog2E, kRounder);
  const Floats n = rounded - kRounder;
  const Floats r = mul_add(n, -kLn2Low, mul_add(n, -kLn2High, x));
  // (expm1(r) - r) / r^2, for |r| <= ln(2) / 2
  const Floats rest =
      polynomial(r, 0.49999997F, 0.166665465F, 0.0416674353F, 0.00836627185F, 0.00138706958F);
  return {bits(rounded), mul_add(r * r, rest, r)};
}

SLIPSTREAM_INLINE Floats exp(const Floats& x) {
  // Masked scores are common, and many processors are slow to underflow.
  const Ints vanishes = x < -104.0F;
  const auto [n, fraction] = split_exp(at_most(zero_where(vanishes, x), 89.0F));
  // In two factors, since 2^n itself may not be a normal number.
  const Ints half = n >> 1;
  const Floats scale = power_of_two(half);
  return zero_where(vanishes, mul_add(fraction, scale, scale) * power_of_two(n - half));
}

// For x from -87 to 88.
SLIPSTREAM_INLINE Floats moderate_expm1(const Floats& x) {
  const auto [n, fraction] = split_exp(x);
  const Floats scale = power_of_two(n);
  return mul_add(fraction, scale, scale - 1.0F);
}

SLIPSTREAM_INLINE Floats expm1(const Floats& x) {
  const auto [n, fraction] = split_exp(at_most(at_least(x, -20.0F), 89.0F));
  const Floats half_scale = power_of_two(n - 1);
  return with_sign(mul_add(fraction, half_scale, half_scale - 0.5F) * 2.0F, x);
}

SLIPSTREAM_INLINE Floats tanh(const Floats& x) {
  const Floats size = at_most(abs(x), 10.0F);
  const Floats grown = moderate_expm1(size + size);
  return with_sign(grown / (grown + 2.0F), x);
}

SLIPSTREAM_INLINE Floats sigmoid(const Floats& x) { return 1.0F / (exp(-x) + 1.0F); }
SLIPSTREAM_INLINE Floats silu(const Floats& x) { return x / (exp(-x) + 1.0F); }

SLIPSTREAM_INLINE Floats log(const Floats& x) {
  constexpr std::int32_t kRootOfHalf = 0x3F3504F3;
  const Ints subnormal = x < 0x1p-126F;
  const Ints shifted = bits(where(subnormal, x * 0x1p24F, x)) - kRootOfHalf;
  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
  const Floats n = to_floats((shifted >> 23) - (subnormal & 24));
  const Floats f = from_bits((shifted & 0x7FFFFF) + kRootOfHalf) - 1.0F;
  // log(1 + f) = 2 atanh(s) = f - s * (f - rest)
  const Floats s = f / (f + 2.0F);
  const Floats z = s * s;
  // 2 atanh(s) / s - 2, for z <= 0.0295
  const Floats rest = z * polynomial(z, 0.666667759F, 0.399775535F, 0.298721373F);
  const Floats finite = mul_add(n, kLn2High, mul_add(s, rest - f, n * kLn2Low) + f);
  const Floats edge = where(x == 0.0F, -kInfinity, where(x < 0.0F, __builtin_nanf(""), x));
  return where((0.0F < x) & (x < kInfinity), finite, edge);
}

SLIPSTREAM_INLINE Floats log1p(const Floats& x) {
  const Floats sum = x + 1.0F;
  const Floats lost = (x - (sum - 1.0F)) / sum;
  // `lost` is NaN where the logarithm is infinite.
  const Floats result = log(sum) + where(abs(lost) < kInfinity, lost, 0.0F);
  return where(sum == 1.0F, x, result);
}

SLIPSTREAM_INLINE Floats erf(const Floats& x) {
  const Floats size = at_most(abs(x), 4.0F);
  // erf(x) / x - 1, in x^2 <= 1
  const Floats near = polynomial(size * size, 0.128379166F, -0.376126289F, 0.112836182F,
                                 -0.026855126F, 0.00519073382F, -0.000803076138F, 7.92036808e-05F);
  // log(erfc(x)), in x - 1 from 0 to 3
  const Floats far = polynomial(size - 1.0F, -1.84960556F, -2.63896298F, -0.843168676F,
                                -0.0412792936F, 0.0094845295F, -0.00150612753F, 9.6969874e-05F);
  return with_sign(where(size < 1.0F, mul_add(size, near, size), -moderate_expm1(far)), x);
}

SLIPSTREAM_INLINE Floats gelu(const Floats& x) {
  const Floats size = abs(x);
  // log2 of the normal distribution's upper tail, from 0 to 6
  const Floats power = polynomial(at_most(size, 6.0F), -0.99999994F, -1.1511085F, -0.459177673F,
                                  -0.0525995418F, 0.0072278711F, -0.000273238664F, -0.000125918465F,
                                  2.5975578e-05F, -1.66203961e-06F);
  const Floats rounded = power + kRounder;
  // 2^r, for |r| <= 1/2
  const Floats fraction =
      polynomial(power - (rounded - kRounder), 1.0F, 0.693147182F, 0.240226477F, 0.0555035956F,
                 0.00961849932F, 0.00133909704F, 0.000153293106F);
  const Floats tail = zero_where(6.0F < size, from_bits(bits(fraction) + (bits(rounded) << 23)));
  return x * where(x < 0.0F, tail, 1.0F - tail);
}

// Up to here a float finds the nearest quarter turn. Beyond, the C library does the work.
constexpr float kLargestReducible = 0x1p17F;

SLIPSTREAM_INLINE Vec remove_quarter_turns(Vec x, Vec turns) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  constexpr double kHalfPiHigh = 0x1.921FB544p0;
  constexpr double kHalfPiLow = 0x1.0B4611A626331p-34;
  const Doubles n = __builtin_convertvector(turns, Doubles);
  const Doubles near = __builtin_convertvector(x, Doubles) - n * kHalfPiHigh;
  return __builtin_convertvector(near - n * kHalfPiLow, Vec);
}

SLIPSTREAM_INLINE Floats remove_quarter_turns(const Floats& x, const Floats& turns) {
  SLIPSTREAM_EACH(Floats, remove_quarter_turns(x.v[i], turns.v[i]));
}

template <bool Cosine>
SLIPSTREAM_INLINE Floats sine(const Floats& x) {
  const Floats rounded = mul_add(x, 0.636619747F, kRounder);  // 2 / pi
  const Floats r = remove_quarter_turns(x, rounded - kRounder);
  const Floats z = r * r;
  // Both for |r| <= pi / 4
  const Floats odd =
      mul_add(r * z, polynomial(z, -0.166666552F, 0.00833218824F, -0.00019517995F), r);
  const Floats even = polynomial(z, 1.0F, -0.5F, 0.0416666456F, -0.00138873013F, 2.44306611e-05F);
  const Floats result = turned(bits(rounded) + (Cosine ? 1 : 0), with_sign(odd, r), even);
  return mended(result, x, kLargestReducible,
                [](float far) { return Cosine ? __builtin_cosf(far) : __builtin_sinf(far); });
}

SLIPSTREAM_INLINE Floats sin(const Floats& x) { return sine<false>(x); }
SLIPSTREAM_INLINE Floats cos(const Floats& x) { return sine<true>(x); }

}  // namespace

void apply_function(Op function, Vec* values, int count) {
  switch (function) {
#define SLIPSTREAM_CASE(name, kernel) \
  case Op::name: return apply<float, kernel>(values, count);
    SLIPSTREAM_FUNCTIONS(SLIPSTREAM_CASE)
#undef SLIPSTREAM_CASE
    default: __builtin_unreachable();
  }
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
