// Generated code against the interpreter, on random formulas.
#include "kernels/loop.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "testing.h"

namespace slipstream::kernels {
namespace {

using std::int64_t;

class Draws {
 public:
  explicit Draws(int seed) : source_(seed) {}
  int below(std::size_t end) { return static_cast<int>(source_() % end); }

  template <class T>
  T number() {
    using Limits = std::numeric_limits<T>;
    const T edges[] = {0,
                       static_cast<T>(-0.0),
                       1,
                       Limits::lowest(),
                       Limits::max(),
                       Limits::infinity(),
                       Limits::quiet_NaN(),
                       Limits::denorm_min()};
    return below(8) == 0 ? edges[below(std::size(edges))] : static_cast<T>(below(81) - 40) / 4;
  }

 private:
  std::mt19937 source_;
};

// The first `loads` streams are read, and the others written. In place, the last is the first.
std::vector<Term> random_formula(Draws& draw, Format domain, int loads, int stores, bool in_place) {
  std::vector<Term> terms;
  terms.reserve(loads);
  for (int stream = 0; stream < loads; ++stream)
    terms.push_back({.op = Op::Load, .stream = stream});
  if (in_place) terms[0].overwritten_by = loads + stores - 1;
  for (int i = 0; i < 3; ++i)
    terms.push_back({.op = Op::Constant, .constant = 1.0 + draw.below(9)});
  const int given = static_cast<int>(terms.size());
  for (int left = 1 + draw.below(40); left > 0;) {
    Term term{.op = static_cast<Op>(
                  static_cast<int>(Op::Neg) +
                  draw.below(static_cast<int>(Op::AddProduct) - static_cast<int>(Op::Neg)))};
    const Term alone[] = {
        {.op = Op::Load}, {.op = term.op}, {.op = Op::Store, .arguments = {1}, .stream = 1}};
    if (!info(term.op).works_in(domain) || !x86::can_generate(assemble(alone, 2, domain))) continue;
    for (int& argument : term.arguments) argument = draw.below(terms.size());
    if (draw.below(2) == 0)
      term.arguments[draw.below(info(term.op).arity)] = static_cast<int>(terms.size()) - 1;
    // A shift is short, and nothing looks at the bits of a NaN that was computed.
    if (term.op == Op::ShiftLeft || term.op == Op::ShiftRight) term.arguments[1] = loads;
    if (term.op == Op::CopySign || term.op == Op::And || term.op == Op::Or)
      term.arguments = {draw.below(given), draw.below(given)};
    terms.push_back(term);
    --left;
  }
  const int last = static_cast<int>(terms.size()) - 1;
  for (int i = 0; i < stores; ++i)
    terms.push_back({.op = Op::Store, .arguments = {std::max(last - i, 0)}, .stream = loads + i});
  return terms;
}

template <class T>
void compare_on_a_formula(Isa isa, Format domain, Draws& draw) {
  const int loads = 1 + draw.below(14);
  const int stores = 1 + draw.below(12);
  const bool in_place = draw.below(3) == 0;
  const Code code =
      assemble(random_formula(draw, domain, loads, stores, in_place), loads + stores, domain);
  const int64_t width = 1 + draw.below(draw.below(2) == 0 ? 40 : 400);
  const int64_t rows = 1 + 5000 / width;
  const int64_t pitch = width + 1 + draw.below(8);
  constexpr int64_t kItem = sizeof(T);

  LoopNest nest{.sizes = {width, rows}};
  std::vector<std::vector<T>> got(code.streams);
  for (int i = 0; i < code.streams; ++i) {
    const bool repeats = i > 0 && i < loads && draw.below(4) == 0;
    nest.streams.push_back({.format = domain, .strides = {repeats ? 0 : kItem, pitch * kItem}});
    std::ranges::generate_n(std::back_inserter(got[i]), rows * pitch,
                            [&] { return draw.number<T>(); });
  }
  std::vector<std::vector<T>> want = got;
  const auto run = [&](const Loop& loop, std::vector<std::vector<T>>& arrays, int64_t row,
                       int64_t count) {
    std::byte* data[kMaxStreams];
    for (int i = 0; i < code.streams; ++i) {
      const int array = in_place && i == code.streams - 1 ? 0 : i;
      data[i] = reinterpret_cast<std::byte*>(&arrays[array][row * pitch]);
    }
    loop(data, 0, count);
  };
  const Loop whole(isa, code, nest);
  nest.sizes = {width};
  const Loop one_row(isa, code, nest);
  EXPECT(whole.is_generated() == (isa != Isa::Baseline) && !one_row.is_generated());
  run(whole, got, 0, rows * width);
  for (int64_t row = 0; row < rows; ++row) run(one_row, want, row, width);
  const auto is_same = [](T a, T b) {
    return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
  };
  for (int i = 0; i < code.streams; ++i) EXPECT(std::ranges::equal(got[i], want[i], is_same));
}

TEST_EACH_ISA(a_large_loop_gives_the_bits_of_a_small_one) {
  for (int seed = 0; seed < 1200; ++seed) {
    const testing::Note note("seed ", seed);
    Draws draw(seed);
    const Format domain = kFormats[seed % 4].domain;
    with_lane(domain, [&]<class T> { compare_on_a_formula<T>(isa, domain, draw); });
  }
}

}  // namespace
}  // namespace slipstream::kernels
