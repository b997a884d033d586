// Convolutions and pools through plans, against ATen, on every instruction set.
#include <ATen/ops/randn.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "numeric.h"
#include "testing.h"
#include "tracer.h"

namespace slipstream::testing {
namespace {

using at::Tensor;
using std::int64_t;
using Ints = std::vector<int64_t>;

enum class Layout : std::uint8_t { Planar, ChannelsLast, Gapped, Transposed };

Tensor random_tensor(const Ints& sizes, Layout layout) {
  Tensor tensor = at::randn(sizes);
  switch (layout) {
    case Layout::ChannelsLast: return tensor.movedim(1, -1).contiguous().movedim(-1, 1);
    case Layout::Gapped: return tensor.repeat_interleave(2, -1).slice(-1, 0, std::nullopt, 2);
    case Layout::Transposed: return tensor.transpose(-1, -2).contiguous().transpose(-1, -2);
    case Layout::Planar: break;
  }
  return tensor;
}

struct Problem {
  Tensor x, weight, bias;
  Ints stride = {1, 1};
  Ints padding = {1, 1};
  Ints dilation = {1, 1};
  bool transposed = false;
  Ints output_padding = {0, 0};
  int64_t groups = 1;

  template <class Convert>
  [[nodiscard]] std::vector<c10::IValue> arguments(Convert convert) const {
    return {convert(x), convert(weight), bias.defined() ? convert(bias) : c10::IValue(),
            stride,     padding,         dilation,
            transposed, output_padding,  groups};
  }

  // The result of a plan, which must have a kernel with this method.
  [[nodiscard]] Tensor run(kernels::Isa isa, const std::string& method, Tensor* by_aten) const {
    Tracer trace;
    const Tensor expected =
        trace("convolution", arguments([&](const Tensor& t) { return trace.input(fenced(t)); }));
    const Tracer::Replay replay = trace.replay(isa, {expected});
    const Note note(replay.description);
    EXPECT(!replay.mentions("call") && replay.mentions(method));
    if (by_aten != nullptr) *by_aten = expected;
    return replay.outputs[0];
  }

  void check(kernels::Isa isa, const std::string& method = "") const {
    const Note note("input ", x.sizes(), x.strides(), ", weight ", weight.sizes(), weight.strides(),
                    ", stride ", stride, ", padding ", padding, ", dilation ", dilation);
    Tensor by_aten;
    const Tensor result = run(isa, method, &by_aten);
    const Tensor exact =
        eager("convolution", arguments([](const Tensor& t) { return t.to(at::kDouble); }));
    expect_accurate(result, by_aten, exact, std::sqrt(weight[0].numel()));
  }
};

Problem square(int64_t images, int64_t inputs, int64_t outputs, Ints size, int64_t window,
               Layout layout = Layout::Planar, int64_t groups = 1) {
  return {.x = random_tensor({images, inputs, size[0], size[1]}, layout),
          .weight = at::randn({outputs, inputs / groups, window, window}),
          .bias = at::randn({outputs}),
          .padding = {window / 2, window / 2},
          .groups = groups};
}

Problem random_problem(std::mt19937& random, bool transposed) {
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  const auto layout = [&] { return static_cast<Layout>(random() % 2 == 0 ? 0 : random() % 4); };
  const int64_t axes = random() % 2 == 0 ? 2 : up_to(3);
  const bool depthwise = random() % 3 == 0;
  const int64_t groups = depthwise ? up_to(70) : random() % 2 == 0 ? 1 : up_to(3);
  const int64_t inputs = depthwise ? 1 : up_to(random() % 4 == 0 ? 40 : 11);
  const int64_t outputs = depthwise ? (random() % 3 == 0 ? 2 : 1) : up_to(55);
  Ints sizes = {up_to(3), groups * inputs};
  Ints filter = transposed ? Ints{groups * inputs, outputs} : Ints{groups * outputs, inputs};
  Problem problem{.stride = {}, .padding = {}, .dilation = {}, .output_padding = {}};
  const bool is_three = random() % 3 == 0;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t window = is_three ? 3 : up_to(axes == 3 ? 3 : 6);
    const int64_t stride = random() % 2 == 0 ? 1 : up_to(axes == 3 ? 2 : 3);
    problem.stride.push_back(transposed ? std::min(stride, window) : stride);
    const bool may_dilate = !transposed || problem.stride.back() == 1;
    problem.dilation.push_back(may_dilate && random() % 4 == 0 ? up_to(3) : 1);
    const int64_t extent = (window - 1) * problem.dilation.back() + 1;
    problem.padding.push_back(up_to(transposed ? extent : extent + 1) - 1);
    problem.output_padding.push_back(transposed ? up_to(problem.stride.back()) - 1 : 0);
    const int64_t least =
        transposed ? extent + 1 : std::max<int64_t>(extent - 2 * problem.padding.back(), 1);
    sizes.push_back(least - 1 + up_to(axes == 1 ? 150 : axis == axes - 1 ? 40 / axes : 7));
    filter.push_back(window);
  }
  problem.x = random_tensor(sizes, layout());
  problem.weight = random_tensor(filter, layout());
  if (random() % 2 == 0) problem.bias = at::randn({groups * outputs});
  problem.transposed = transposed;
  problem.groups = groups;
  return problem;
}

TEST_EACH_ISA(convolutions_of_every_shape_and_layout_are_accurate) {
  std::mt19937 random(static_cast<unsigned>(isa));
  for (int i = 0; i < 400; ++i) random_problem(random, i % 4 == 0).check(isa);
}

TEST_EACH_ISA(convolutions_by_winograd_are_accurate) {
  for (const Layout layout : {Layout::Planar, Layout::ChannelsLast, Layout::Gapped}) {
    for (const Ints& size : {Ints{14, 14}, Ints{15, 23}, Ints{4, 300}, Ints{7, 7}}) {
      Problem problem = square(2, 150, 77, size, 3, layout);
      if (size[0] == 4) problem.padding = {2, 0};
      if (size[0] == 15) problem.weight = random_tensor({77, 150, 3, 3}, layout);
      // Whether squares pay if they are gathered lane by lane depends on the instruction set.
      problem.check(isa, layout == Layout::Gapped && isa != kernels::Isa::Avx2 ? "" : "winograd");
    }
  }
  Problem flat = square(2, 150, 77, {1, 300}, 3);
  flat.padding = {2, 0};
  flat.check(isa);
  square(1, 128, 128, {24, 24}, 3, Layout::Planar, 2).check(isa, "winograd");
  // Terms of one sign, whose errors grow fastest.
  const Problem positive = square(1, 256, 64, {16, 16}, 3);
  positive.x.abs_();
  positive.weight.abs_();
  positive.check(isa, "winograd");
}

Problem cube(int64_t inputs, int64_t outputs, Ints size, Ints window, Layout layout,
             int64_t groups = 1) {
  return {
      .x = random_tensor({2, inputs, size[0], size[1], size[2]}, layout),
      .weight = random_tensor({outputs, inputs / groups, window[0], window[1], window[2]}, layout),
      .bias = at::randn({outputs}),
      .stride = {1, 1, 1},
      .padding = {window[0] / 2, window[1] / 2, window[2] / 2},
      .dilation = {1, 1, 1},
      .output_padding = {0, 0, 0},
      .groups = groups};
}

Problem upwards(int64_t inputs, int64_t outputs, int64_t side, int64_t window, int64_t stride,
                Layout layout) {
  return {.x = random_tensor({2, inputs, side, side + 1}, layout),
          .weight = random_tensor({inputs, outputs, window, window}, layout),
          .bias = at::randn({outputs}),
          .stride = {stride, stride},
          .transposed = true,
          .output_padding = {0, stride - 1}};
}

constexpr Layout kDenseLayouts[] = {Layout::Planar, Layout::ChannelsLast};

TEST_EACH_ISA(convolutions_in_three_dimensions_are_accurate) {
  for (const Layout layout : kDenseLayouts) {
    cube(70, 150, {7, 12, 11}, {3, 3, 3}, layout).check(isa, "winograd");
    cube(40, 150, {6, 16, 16}, {1, 3, 3}, layout).check(isa, "winograd");
    cube(20, 30, {5, 9, 10}, {1, 1, 1}, layout).check(isa);
    for (const int64_t window : {3, 5}) {
      cube(77, 77, {5, 9, 10}, {window, window, window}, layout, 77).check(isa, "channelwise");
    }
  }
  cube(9, 9, {5, 9, 10}, {7, 7, 7}, Layout::Planar, 9).check(isa, "channelwise");
  cube(32, 64, {6, 7, 8}, {5, 5, 5}, Layout::ChannelsLast).check(isa, "packed");
}

TEST_EACH_ISA(convolutions_with_packed_weights_are_accurate) {
  const Layout last = Layout::ChannelsLast;
  // Several boxes, several batches of strips, and sums that are cut in pieces.
  square(1, 200, 128, {40, 31}, 5, last).check(isa, "packed");
  square(2, 640, 512, {25, 25}, 1, last, 16).check(isa, "packed");
  square(1, 256, 256, {25, 25}, 3, last, 16).check(isa);
  square(1, 3, 32, {40, 33}, 23, last).check(isa, "packed");
  square(1, 3, 32, {70, 300}, 3, last).check(isa, "packed");
  // A dilation at which a patch has a piece for each tap, and some windows lie in the padding.
  for (const Layout layout : kDenseLayouts) {
    Problem dilated = square(1, 16, 16, {40, 45}, 3, layout);
    dilated.dilation = {17, 9};
    dilated.padding = {40, 9};
    dilated.check(isa, "packed");
    for (const int64_t outputs : {1, 2, 3, 4}) {
      square(2, 171, outputs, {30, 21}, 5, layout).check(isa, "packed");
      upwards(45, outputs, 9, 4, 2, layout).check(isa, "packed");
    }
  }
}

TEST_EACH_ISA(convolutions_that_are_transposed_take_any_window_and_stride) {
  for (const Layout layout : kDenseLayouts) {
    for (const int64_t window : {1, 2, 3, 4, 9}) {
      for (const int64_t stride : {1, 2, 5}) {
        Problem problem = upwards(19, 37, 13, window, stride, layout);
        problem.check(isa, "packed");
        problem.dilation = {2, 3};
        problem.check(isa, "packed");
      }
    }
    upwards(300, 70, 3, 4, 2, layout).check(isa, "packed");
  }
}

std::vector<Problem> large_problems() {
  return {square(1, 64, 80, {30, 30}, 3),
          upwards(24, 40, 20, 4, 2, Layout::Planar),
          square(1, 32, 64, {20, 37}, 1, Layout::ChannelsLast),
          square(2, 200, 130, {19, 19}, 1),
          square(1, 40, 50, {21, 21}, 5, Layout::ChannelsLast),
          square(1, 6, 6, {150, 170}, 3, Layout::Planar, 6),
          square(1, 90, 90, {23, 23}, 5, Layout::ChannelsLast, 90)};
}

TEST_EACH_ISA(convolutions_give_the_same_bits_on_any_threads) {
  for (const Problem& problem : large_problems()) {
    problem.check(isa);
    const Tensor serial = problem.run(isa, "convolution", nullptr);
    const Threads threads(3);
    EXPECT(problem.run(isa, "convolution", nullptr).equal(serial));
  }
}

TEST_EACH_ISA(convolutions_keep_nan_and_infinity_to_their_windows) {
  for (const Problem& problem : large_problems()) {
    problem.x[0][1][0][-1].fill_(INFINITY);
    problem.x[0][2][9][9].fill_(-INFINITY);
    problem.check(isa);
    problem.x[0][0][-1][0].fill_(NAN);
    problem.check(isa);
  }
}

TEST_EACH_ISA(convolutions_round_what_they_absorb_as_loops_do) {
  for (const Problem& problem : large_problems()) {
    const int64_t channels = problem.bias.size(0);
    problem.x[0][0][3][3].fill_(NAN);
    Tracer trace;
    const auto per_channel = [&] { return trace.input(fenced(at::randn({channels}).abs())); };
    const Tensor sums =
        trace("convolution", problem.arguments([&](const Tensor& t) { return trace.input(t); }));
    const Tensor normal = trace("batch_norm", {sums, per_channel(), per_channel(), per_channel(),
                                               per_channel(), false, 0.1, 1e-5, false});
    const Tensor residual = trace.input(fenced(sums.clone().normal_()));
    const Tensor result = trace("hardtanh_", {trace("add.Tensor", {residual, normal}), -20, 30});
    const Tracer::Replay absorbed = trace.replay(isa, {result});
    const Tracer::Replay apart = trace.replay(isa, {result, sums});
    EXPECT(absorbed.mentions("scaled, with residual, bounded") && !apart.mentions("scaled"));
    EXPECT(absorbed.outputs[0].nan_to_num(99).equal(apart.outputs[0].nan_to_num(99)));
    EXPECT(absorbed.outputs[0].allclose(result, 1e-3, 1e-2, /*equal_nan=*/true));
  }
}

TEST_EACH_ISA(pools_of_every_shape_and_layout_are_accurate) {
  std::mt19937 random(static_cast<unsigned>(isa));
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int i = 0; i < 500; ++i) {
    const int64_t axes = up_to(3);
    const bool is_max = i % 2 == 0;
    Ints sizes = {up_to(2), up_to(axes == 2 ? 70 : 5)};
    Ints window, stride, padding, dilation;
    for (int64_t axis = 0; axis < axes; ++axis) {
      window.push_back(up_to(5));
      stride.push_back(up_to(3));
      padding.push_back(up_to(window.back() / 2 + 1) - 1);
      dilation.push_back(is_max ? up_to(2) : 1);
      sizes.push_back((window.back() - 1) * dilation.back() + up_to(axis == axes - 1 ? 60 : 9));
    }
    const Tensor x = random_tensor(sizes, static_cast<Layout>(random() % 4));
    x.masked_fill_(x.gt(3.2), NAN).masked_fill_(x.lt(-3.2), -INFINITY);
    const std::string name = join(is_max ? "max" : "avg", "_pool", axes, 'd');
    std::vector<c10::IValue> arguments = {x.to(at::kDouble), window, stride, padding};
    arguments.push_back(is_max ? c10::IValue(dilation) : c10::IValue(random() % 2 == 0));
    arguments.emplace_back(random() % 2 == 0);
    const Note note(name, " of ", x.sizes(), x.strides(), " by ", window, ", case ", i);
    const Tensor exact = eager(name, arguments);
    Tracer trace;
    arguments[0] = trace.input(fenced(x));
    const Tensor expected = trace(name, arguments);
    const Tracer::Replay replay = trace.replay(isa, {expected});
    EXPECT(!replay.mentions("call"));
    expect_accurate(replay.outputs[0], expected, exact, 1);
  }
}

}  // namespace
}  // namespace slipstream::testing
