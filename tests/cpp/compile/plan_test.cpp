// Plans against ATen, on every instruction set.
#include "compile/pipeline.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <string>
#include <vector>

#include "testing.h"
#include "tracer.h"

namespace slipstream::testing {
namespace {

using at::Tensor;
using Ints = std::vector<std::int64_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

std::mt19937 seeded(unsigned seed) { return std::mt19937(seed); }

template <class Make>
Tensor filled(const Ints& sizes, Make make) {
  Tensor tensor = eager("empty.memory_format", {sizes});
  std::generate_n(tensor.mutable_data_ptr<float>(), tensor.numel(), make);
  return tensor;
}

// Small integers, on which sums and products are exact in any order, and a few that are not finite.
Tensor integers(std::mt19937& random, const Ints& sizes, bool finite = true) {
  return filled(sizes, [&] {
    constexpr float kOdd[] = {kNan, kInfinity, -kInfinity};
    if (!finite && random() % 64 == 0) return kOdd[random() % 3];
    return static_cast<float>(random() % 9) - 4;
  });
}

bool same_values(const Tensor& a, const Tensor& b) {
  return a.eq(b).logical_or(a.ne(a).logical_and(b.ne(b))).all().item<bool>();
}

// Returns the plan's description.
std::string expect_exact(kernels::Isa isa, const Tracer& trace,
                         const std::vector<Tensor>& outputs) {
  const Tracer::Replay replay = trace.replay(isa, outputs);
  const Note note(replay.description);
  for (std::size_t i = 0; i < outputs.size(); ++i)
    EXPECT(same_values(replay.outputs[i], outputs[i]));
  return replay.description;
}

bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

// Floats of every magnitude, the edge cases, and a dense sweep of where functions bend.
Tensor every_kind_of_float() {
  std::vector<float> values = {0.0F, -0.0F, kInfinity, -kInfinity, kNan, 1, -1, 0.5F, 2.5F, -1.5F};
  for (std::uint64_t bits = 1; bits < (std::uint64_t{1} << 32); bits += 42'961) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  for (int i = -50'000; i < 50'000; ++i) values.push_back(static_cast<float>(i) * 2.1e-4F);
  return filled({std::ssize(values)}, [next = values.begin()]() mutable { return *next++; });
}

// The largest error, in units of the last place of the larger of the exact value and `floor`.
// Where eager is not finite, the result must be the same as eager's.
double worst_error(const Tensor& actual, const Tensor& in_eager, const Tensor& exact, float floor) {
  double worst = 0;
  for (std::int64_t i = 0; i < actual.numel(); ++i) {
    const float value = actual.const_data_ptr<float>()[i];
    const float expected = in_eager.const_data_ptr<float>()[i];
    const double truth = exact.const_data_ptr<double>()[i];
    if (std::isnan(value) && std::isnan(expected)) continue;
    if (!std::isfinite(value) && value == expected) continue;
    if (!std::isfinite(value) || !std::isfinite(truth)) return kInfinity;
    const float size = std::max(std::abs(static_cast<float>(truth)), floor);
    worst = std::max(worst, std::abs(value - truth) / (size - std::nextafter(size, -1.0F)));
  }
  return worst;
}

// The operator takes `x` and then `rest`.
void expect_accurate(kernels::Isa isa, const char* name, const Tensor& x,
                     const std::vector<c10::IValue>& rest = {}, float floor = 0) {
  const auto arguments = [&](const Tensor& first) {
    std::vector<c10::IValue> all = rest;
    all.insert(all.begin(), first);
    return all;
  };
  Tracer trace;
  const Tensor in_eager = trace(name, arguments(trace.input(x)));
  const Tensor exact = eager(name, arguments(x.to(at::kDouble)));
  const Tracer::Replay replay = trace.replay(isa, {in_eager});
  const Note note(name, " of ", x.sizes(), '\n', replay.description);
  EXPECT(!mentions(replay.description, "call"));
  const double eager_error = worst_error(in_eager, in_eager, exact, floor);
  EXPECT_LE(worst_error(replay.outputs[0], in_eager, exact, floor),
            std::max(4.0, std::isfinite(eager_error) ? 2 * eager_error : 0));
}

TEST_EACH_ISA(functions_are_accurate_over_all_floats) {
  const Tensor x = every_kind_of_float();
  for (const char* name : {"sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}) {
    expect_accurate(isa, name, x);
  }
  for (const char* name : {"tan", "asin", "acos", "atan", "exp2", "log2", "log10"}) {
    expect_accurate(isa, name, x);
  }
  for (const double exponent : {1.5, -1.5, 0.3, 5.0})
    expect_accurate(isa, "pow.Tensor_Scalar", x, {exponent}, 1e-30F);
  // ATen lets exp(-x) overflow in these, and so loses results near the smallest normal float.
  for (const char* name : {"sigmoid", "silu"}) expect_accurate(isa, name, x, {}, 1e-28F);
  for (const char* name : {"softplus", "mish", "elu"}) expect_accurate(isa, name, x, {}, 1e-28F);
  // ATen's own error in these is absolute near zero.
  expect_accurate(isa, "erf", x, {}, 0.5F);
  const Tensor moderate = x.clamp(-1e30, 1e30);
  for (const char* form : {"none", "tanh"}) expect_accurate(isa, "gelu", moderate, {form}, 0.5F);
}

// The same for doubles.
Tensor every_kind_of_double() {
  constexpr double kWideInfinity = std::numeric_limits<double>::infinity();
  std::vector<double> values = {0.0, -0.0, kWideInfinity, -kWideInfinity, std::nan(""), 1, -1, 2.5};
  constexpr std::uint64_t kStep = 0x0004'1234'5678'9ABD;
  for (std::uint64_t bits = 1; bits < -kStep; bits += kStep)
    values.push_back(std::bit_cast<double>(bits));
  for (int i = -20'000; i < 20'000; ++i) values.insert(values.end(), {i * 3.1e-4, i * 0.0377});
  for (int i = 1; i < 600'000; i += 997) values.push_back(i * std::numbers::pi / 2);
  Tensor tensor = eager("empty.memory_format", {Ints{std::ssize(values)}}).to(at::kDouble);
  std::ranges::copy(values, tensor.mutable_data_ptr<double>());
  return tensor;
}

TEST_EACH_ISA(functions_are_accurate_over_all_doubles) {
  using Exact = long double;
  struct Function {
    const char* name;
    Exact (*exact)(Exact);
    double ulps;
  };
  const Function functions[] = {
      {"exp", expl, 1.5},   {"expm1", expm1l, 2.5}, {"log", logl, 1.5},   {"log1p", log1pl, 2},
      {"tanh", tanhl, 3},   {"erf", erfl, 2},       {"sin", sinl, 2.5},   {"cos", cosl, 2.5},
      {"floor", floorl, 0}, {"ceil", ceill, 0},     {"trunc", truncl, 0}, {"round", nearbyintl, 0}};
  // Where a long double is a double, the reference has an error of its own.
  const double slack = sizeof(Exact) == sizeof(double) ? 1 : 0;
  const Tensor x = every_kind_of_double();
  for (const auto& [name, exact, ulps] : functions) {
    Tracer trace;
    const Tracer::Replay replay = trace.replay(isa, {trace(name, {trace.input(x)})});
    const Note note(name, '\n', replay.description);
    EXPECT(!mentions(replay.description, "call"));
    double worst = 0;
    for (std::int64_t i = 0; i < x.numel(); ++i) {
      const double value = replay.outputs[0].const_data_ptr<double>()[i];
      const Exact truth = exact(x.const_data_ptr<double>()[i]);
      const auto rounded = static_cast<double>(truth);
      if (std::isnan(value) && std::isnan(rounded)) continue;
      if (!std::isfinite(value) || !std::isfinite(rounded) ||
          std::signbit(value) != std::signbit(rounded)) {
        if (std::bit_cast<std::int64_t>(value) != std::bit_cast<std::int64_t>(rounded))
          worst = kInfinity;
        continue;
      }
      const double ulp = std::abs(rounded) - std::nextafter(std::abs(rounded), -1.0);
      worst = std::max(worst, static_cast<double>(std::abs(value - truth) / ulp));
    }
    EXPECT_LE(worst, ulps + slack);
  }
}

TEST_EACH_ISA(exact_functions_keep_every_bit) {
  const Tensor x = every_kind_of_float();
  for (const char* name : {"floor", "ceil", "round", "trunc", "abs", "neg", "reciprocal"}) {
    const Note note(name);
    Tracer trace;
    const Tensor expected = trace(name, {trace.input(x)});
    const Tensor actual = trace.replay(isa, {expected}).outputs[0];
    EXPECT(
        actual.view(at::kInt).eq(expected.view(at::kInt)).logical_or(x.ne(x)).all().item<bool>());
    EXPECT(same_values(actual, expected));
  }
}

TEST_EACH_ISA(row_operators_are_accurate) {
  std::mt19937 random = seeded(1);
  std::normal_distribution<float> normal(3, 2);
  for (const std::int64_t width : {1, 3, 8, 17, 100, 1027, 50'000}) {
    const Tensor x = filled({20, width}, [&] { return normal(random); });
    expect_accurate(isa, "sum.dim_IntList", x, {Ints{-1}}, 4);
    expect_accurate(isa, "mean.dim", x, {Ints{-1}}, 1);
    expect_accurate(isa, "softmax.int", x, {-1});
    expect_accurate(isa, "log_softmax.int", x, {-1}, 1);
    expect_accurate(isa, "logsumexp", x, {Ints{-1}}, 1);
    expect_accurate(isa, "layer_norm", x, {Ints{width}}, 2);
    expect_accurate(isa, "rms_norm", x, {Ints{width}, {}, 1e-6});
  }
}

TEST_EACH_ISA(loops_handle_every_tail_stride_and_broadcast) {
  std::mt19937 random = seeded(2);
  for (std::int64_t width = 1; width < 600; width += width < 140 ? 1 : 93) {
    const Note note("width ", width);
    Tracer trace;
    const Tensor x = trace.input(integers(random, {3, 5, width}, false));
    const Tensor gapped = trace.input(integers(random, {5, width + 2}, false).narrow(1, 1, width));
    const Tensor flipped = trace.input(integers(random, {width, 5}, false).t());
    const Tensor column = trace.input(integers(random, {3, 5, 1}, false));
    const Tensor counts = trace.input(integers(random, {width}).to(at::kLong));
    const Tensor mask = trace.input(integers(random, {3, 1, width}).gt(0));
    const Tensor sum = trace("add.Tensor", {trace("mul.Tensor", {x, gapped}), counts});
    const Tensor most = trace("maximum", {trace("sub.Tensor", {column, sum}), flipped});
    const Tensor chosen = trace("where.self", {mask, most, trace("relu", {x})});
    const std::vector<Tensor> outputs = {
        chosen, trace("lt.Tensor", {sum, most}), trace("amax", {chosen, Ints{-1}}),
        trace("amin", {gapped, Ints{-1}}), trace("sum.dim_IntList", {x, Ints{-1}})};
    EXPECT(!mentions(expect_exact(isa, trace, outputs), "call"));
  }
}

TEST_EACH_ISA(bands_and_epilogues_split_among_threads) {
  std::mt19937 random = seeded(3);
  for (const int count : {1, 3}) {
    const Threads threads(count);
    Tracer trace;
    const Tensor x = trace.input(integers(random, {7, 67, 45}));
    const Tensor weight = trace.input(integers(random, {301, 45}));
    const Tensor row = trace.input(integers(random, {301}));
    const Tensor hidden = trace("relu", {trace("sub.Tensor", {trace("linear", {x, weight}), row})});
    const Tensor peak = trace("amax", {hidden, Ints{-1}, true});
    const Tensor joined = trace("cat", {std::vector{trace("sub.Tensor", {hidden, peak}), x}, -1});
    const std::string plan =
        expect_exact(isa, trace, {trace("sum.dim_IntList", {joined, Ints{2}})});
    EXPECT(mentions(plan, "with epilogue") && mentions(plan, "band of"));
  }
}

// Random programs of views, in-place writes, kernels and boxed calls, on values that stay exact.
class RandomProgram {
 public:
  explicit RandomProgram(unsigned seed) : random_(seed) {
    const std::vector<Ints> shapes = {{6},         {4, 6},      {2, 3, 4}, {5, 1, 7},
                                      {3, 37},     {6, 40, 48}, {70, 67},  {20, 30, 3},
                                      {300, 2, 4}, {2, 3, 1030}};
    const c10::ScalarType dtype = seed % 3 == 0 ? at::kDouble : at::kFloat;
    const Ints& shape = shapes[below(std::ssize(shapes))];
    for (int i = 0; i < 3; ++i) {
      pool_.push_back(trace_.input(integers(random_, shape, i != 0).to(dtype)));
      inputs_.push_back(pool_.back());
    }
    for (std::int64_t steps = 1 + below(seed % 8 == 0 ? 150 : 25); steps > 0; --steps) {
      pool_.push_back(step(pick()));
    }
  }

  void check(kernels::Isa isa) {
    std::vector<Tensor> outputs;
    for (std::size_t i = inputs_.size(); i < pool_.size(); ++i) {
      const auto is_it = [&](const Tensor& other) { return other.is_same(pool_[i]); };
      if (std::ranges::any_of(outputs, is_it) || std::ranges::any_of(inputs_, is_it)) continue;
      if (i + 1 == pool_.size() || below(8) == 0) outputs.push_back(pool_[i]);
    }
    expect_exact(isa, trace_, outputs);
  }

 private:
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }

  // Mostly a recent value, so that chains grow long.
  Tensor pick() {
    const std::int64_t size = std::ssize(pool_);
    return pool_[size - 1 - below(below(3) == 0 ? size : 3)];
  }

  // A value that broadcasts to `x`, and shares no memory with it unless `may_share`.
  Tensor partner(const Tensor& x, bool may_share = true) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      Tensor other = pick();
      bool fits = other.dim() <= x.dim() && (may_share || !other.is_alias_of(x));
      for (std::int64_t back = -1; fits && back >= -other.dim(); --back) {
        fits = other.size(back) == 1 || other.size(back) == x.size(back);
      }
      if (fits) return other;
    }
    return trace_("neg", {x});
  }

  Tensor small(const Tensor& x) { return trace_("clamp", {x, -8, 8}); }

  Tensor write(Tensor x) {
    const auto shares = [&](const Tensor& input) { return input.is_alias_of(x); };
    if (std::ranges::any_of(inputs_, shares) || std::ranges::count(x.strides(), 0) != 0) {
      x = trace_("clone", {x});
    }
    switch (below(6)) {
      case 0: return trace_("clamp_", {trace_("add_.Tensor", {x, partner(x, false)}), -8, 8});
      case 1: return trace_("copy_", {x, partner(x, false)});
      case 2: return trace_("fill_.Scalar", {x, below(3)});
      case 3: return trace_("neg_", {x});
      case 4:
        return below(2) == 0 ? trace_("fmod_.Scalar", {x, 3}) : trace_("round_.decimals", {x, 0});
      default: return trace_("relu_", {x});
    }
  }

  Tensor view(const Tensor& x, std::int64_t dim) {
    const std::int64_t size = x.size(dim);
    switch (below(6)) {
      case 0: return trace_("transpose.int", {x, dim, below(x.dim())});
      case 1: return trace_("slice.Tensor", {x, dim, below(size), size, 1 + below(2)});
      case 2: return trace_("select.int", {trace_("unsqueeze", {x, -1}), dim, below(size)});
      case 3: return trace_("reshape", {x, Ints{size, -1}});
      case 4: return trace_("reshape", {x, Ints{-1, size}});
      default: return trace_("expand", {trace_("narrow", {x, dim, below(size), 1}), x.sizes()});
    }
  }

  Tensor step(const Tensor& x) {
    const std::int64_t dim = below(x.dim());
    const bool may_grow = x.numel() < 20'000;
    switch (below(20)) {
      case 0:
      case 1: return small(trace_("sub.Tensor", {partner(x), x, 1 + below(2)}));
      case 2: return small(trace_("mul.Tensor", {x, partner(x)}));
      case 3: return trace_("minimum", {x, partner(x)});
      case 4: return trace_("where.self", {trace_("ge.Tensor", {x, partner(x)}), partner(x), x});
      case 5: return trace_("to.dtype", {trace_("gt.Scalar", {x, 0}), x.scalar_type()});
      case 6: return trace_("amax", {x, Ints{dim}, true});
      case 7: return small(trace_("sum.dim_IntList", {x, Ints{below(2) == 0 ? -1 : dim}, true}));
      case 8:
        switch (below(4)) {
          case 0: return trace_("flip", {x, Ints{dim}});
          case 1: return trace_("round.decimals", {x, 0});
          default: return trace_("roll", {x, Ints{below(5) - 2}, Ints{dim}});
        }
      case 9: return trace_("zeros_like", {x});
      case 10:
        if (may_grow) return trace_("cat", {std::vector{x, trace_("abs", {x})}, dim});
        [[fallthrough]];
      case 11:
        if (may_grow) return trace_("constant_pad_nd", {x, Ints{below(2), below(3)}, 1});
        [[fallthrough]];
      case 12:
        if (x.dim() >= 2 && x.size(-2) < 64) {
          return small(trace_("matmul", {x, trace_("transpose.int", {x, -1, -2})}));
        }
        [[fallthrough]];
      case 13:
      case 14:
      case 15: return write(x);
      default: return view(x, dim);
    }
  }

  std::mt19937 random_;
  Tracer trace_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> pool_;
};

TEST_EACH_ISA(random_programs_agree_with_eager) {
  const unsigned first = 100'000 * static_cast<unsigned>(isa);
  for (unsigned seed = first; seed < first + 1500; ++seed) {
    const Note note("seed ", seed);
    RandomProgram(seed).check(isa);
  }
}

}  // namespace
}  // namespace slipstream::testing
