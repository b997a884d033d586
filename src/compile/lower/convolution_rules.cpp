// Convolutions and pools.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "compile/lower/builder.h"

namespace slipstream::compile {
namespace {

using kernels::Combine;
using kernels::ConvolutionShape;
using kernels::Op;
using kernels::WindowAxis;

// Of any position along an axis, so that sums of a few fit 31 bits.
constexpr std::int64_t kLongestAxis = std::int64_t{1} << 28;
// Of the weights of one output. A kernel's scratch memory grows with it.
constexpr std::int64_t kLargestFilter = std::int64_t{1} << 16;

// Depth, height and width. An operator with fewer has the last ones.
using Axes = std::array<WindowAxis, 3>;

// Sets one field of the last `count` axes from an argument with one number, or one for each.
void read_axes(Builder& b, std::string_view name, std::int64_t count,
               std::int64_t WindowAxis::* field, Axes& axes) {
  const c10::IValue& argument = b.constant(name);
  if (!argument.isIntList()) return;
  const c10::DimVector values = argument.toDimVector();
  if (values.empty() || !b.require(values.size() == 1 || std::ssize(values) == count)) return;
  for (std::int64_t i = 0; i < count; ++i) axes[3 - count + i].*field = values[i % values.size()];
}

// As [image, channel, depth, height, width].
Array with_all_axes(Array x, std::int64_t count) {
  while (x.rank() < count + 2) x = x.unsqueeze(0);
  while (x.rank() < 5) x = x.unsqueeze(2);
  return x;
}

Array channels_last(const Array& x) { return x.permuted({0, 2, 3, 4, 1}); }

// Some large windows on single channels, for which the kernels have no good method.
bool is_faster_in_aten(const ConvolutionShape& shape) {
  if (!kernels::is_channelwise(shape) || shape.height.window == 1) return false;
  const WindowAxis& width = shape.width;
  if (shape.combine != Combine::Weighted) {
    // Nearly all lanes would be idle.
    return !shape.channels_last && width.window > 5 && shape.height.output * width.output <= 4 &&
           shape.images * shape.groups >= 16;
  }
  if (shape.groups == 1 || shape.outputs != 1) return false;
  if (shape.channels_last) return shape.depth.window > 5 && width.window > 5;
  if (shape.depth.window > 1) return width.window > (width.step > 1 ? 5 : 7);
  return width.window > 7 && width.step > 1;
}

// The arrays have all five dimensions, and `out` is dense. A pool has no weight. Of `shape`, only
// what says how a window is combined is given.
void slide(Builder& b, ConvolutionShape shape, const Array& x, Array weight, Array bias, Axes axes,
           std::int64_t groups, const Array& out) {
  if (!b.require(x.rank() == 5 && out.rank() == 5)) return;
  shape.images = x.sizes[0];
  shape.groups = groups;
  shape.inputs = x.sizes[1] / groups;
  shape.outputs = out.sizes[1] / groups;
  b.require(bias.is_number() || bias.has_sizes(out.sizes[1]));
  const bool is_planar = out.access().is_adjacent_floats();
  // Some results are both. Vectors then run along the channels, if there are several.
  shape.channels_last = channels_last(out).access().is_adjacent_floats() && out.sizes[1] > 1;
  b.require(is_planar || shape.channels_last);
  if (is_planar && shape.inputs == 1 && x.strides[1] != kFloatBytes) shape.channels_last = false;
  if (!weight.is_number() && !weight.access().is_adjacent_floats()) {
    shape.weight_channels_last = channels_last(weight).access().is_adjacent_floats();
    if (!shape.weight_channels_last) weight = b.row_major(weight);
  }
  if (!bias.is_number()) bias = b.row_major(bias);
  shape.image_stride = x.strides[0] / kFloatBytes;
  shape.channel_stride = x.strides[1] / kFloatBytes;
  std::int64_t filter = shape.inputs;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    WindowAxis& axis = axes[i];
    axis.input = x.sizes[2 + i];
    axis.output = out.sizes[2 + i];
    axis.stride = axis.input == 1 ? 1 : x.strides[2 + i] / kFloatBytes;
    // Along a size of 1 these may be anything.
    if (axis.output == 1 && !shape.transposed) axis.step = 1;
    if (axis.window == 1) axis.dilation = 1;
    b.require(std::max({axis.input, axis.padding, axis.output * axis.step,
                        axis.window * axis.dilation}) < kLongestAxis);
    filter *= axis.window;
  }
  shape.depth = axes[0];
  shape.height = axes[1];
  shape.width = axes[2];
  b.require(filter <= kLargestFilter && !is_faster_in_aten(shape));
  const Array written = shape.channels_last ? channels_last(out) : out;
  b.add(shape, out.elements(),
        {x.access(), weight.access(), bias.access(), {}, {}, {}, written.access()});
}

struct Operands {
  std::int64_t count = 0;  // of axes
  Array x;
  Array weight;
  Array bias;
  Array out;
  Axes axes;
  std::int64_t groups = 1;
};

Operands read_operands(Builder& b, const Array& out) {
  Operands o{.x = b.input("input"), .weight = b.input("weight")};
  if (b.has("bias")) o.bias = b.input("bias");
  o.count = o.weight.rank() - 2;
  for (const Array* array : {&o.x, &o.weight, &o.bias}) b.require(array->dtype == at::kFloat);
  if (!b.require(o.count >= 1 && o.count <= 3 && out.dtype == at::kFloat)) return o;
  o.x = with_all_axes(o.x, o.count);
  o.weight = with_all_axes(o.weight, o.count);
  o.out = with_all_axes(out, o.count);
  o.groups = static_cast<std::int64_t>(b.number("groups", 1));
  read_axes(b, "stride", o.count, &WindowAxis::step, o.axes);
  read_axes(b, "dilation", o.count, &WindowAxis::dilation, o.axes);
  read_axes(b, "padding", o.count, &WindowAxis::padding, o.axes);
  for (std::size_t i = 0; i < o.axes.size(); ++i) o.axes[i].window = o.weight.sizes[2 + i];
  return o;
}

// Reads through a padding with zeros that was made just before, which then need not be made.
void look_through_padding(Builder& b, Operands& o) {
  const Padding* padding = b.zero_padding_of("input");
  if (padding == nullptr || b.widened_from() || std::ssize(padding->widths) > 2 * o.count) return;
  o.x = with_all_axes(padding->source, o.count);
  for (std::size_t pair = 0; pair < padding->widths.size() / 2; ++pair) {
    o.axes[2 - pair].padding += padding->widths[2 * pair];
  }
}

void forward_convolution(Builder& b, Operands o) {
  if (const c10::IValue& padding = b.constant("padding");
      padding.isString() && padding.toStringRef() == "same") {
    for (WindowAxis& axis : o.axes) {
      const std::int64_t both = axis.dilation * (axis.window - 1);
      b.require(both % 2 == 0);  // or ATen warns
      axis.padding = both / 2;
    }
  }
  look_through_padding(b, o);
  const auto is_one_pixel = [](const Array& a) { return a.elements() == a.sizes[0] * a.sizes[1]; };
  const auto is_unpadded = [](const WindowAxis& axis) { return axis.padding == 0; };
  if (o.groups == 1 && is_one_pixel(o.x) && is_one_pixel(o.weight) && is_one_pixel(o.out) &&
      std::ranges::all_of(o.axes, is_unpadded)) {
    const auto matrix = [](const Array& a) { return a.squeeze(4).squeeze(3).squeeze(2); };
    const Array bias = o.bias.is_number() ? o.bias : b.row_major(o.bias);
    return b.copy(multiply_matrices(b, matrix(o.x), matrix(o.weight).transposed(), bias),
                  matrix(o.out));
  }
  slide(b, {}, o.x, o.weight, o.bias, o.axes, o.groups, o.out);
}

// The results whose positions leave the same remainders by the strides see the same taps. Each such
// phase is an ordinary convolution, with those taps in reverse order.
void transposed_by_phases(Builder& b, const Operands& o) {
  constexpr std::int64_t kMostPhases = 16;
  std::int64_t phases = 1;
  for (const WindowAxis& axis : o.axes) {
    if (!b.require(axis.step <= axis.window && (axis.step == 1 || axis.dilation == 1))) return;
    phases *= axis.step;
  }
  if (!b.require(phases <= kMostPhases)) return;
  // As [group, output, input, depth, height, width].
  const Array filters = o.weight.split(0, o.groups).permuted({0, 2, 1, 3, 4, 5});
  for (std::int64_t phase = 0; phase < phases; ++phase) {
    Array x = o.x;
    Array taps = filters;
    Array out = o.out;
    Axes axes = o.axes;
    for (std::int64_t i = 0, rest = phase; i < 3; rest /= o.axes[i++].step) {
      const WindowAxis& given = o.axes[i];
      const std::int64_t first = rest % given.step;
      if (!b.require(first < out.sizes[2 + i])) return;
      out = out.every(2 + i, first, given.step);
      taps = taps.every(3 + i, (first + given.padding) % given.step, given.step).flipped(3 + i);
      const std::int64_t window = taps.sizes[3 + i];
      const std::int64_t before =
          (window - 1) * given.dilation - (first + given.padding) / given.step;
      if (!b.require(x.sizes[2 + i] + before > 0)) return;
      if (before < 0) x = x.narrow(2 + i, -before, x.sizes[2 + i] + before);
      axes[i] = {.window = window,
                 .dilation = given.dilation,
                 .padding = std::max<std::int64_t>(before, 0)};
    }
    Array weight = b.row_major(taps).squeeze(0);
    weight.sizes[0] = out.sizes[1];
    weight.strides[0] = weight.elements() / weight.sizes[0] * kFloatBytes;
    const Array part = phases == 1 ? out : b.temporary_like(o.out, out.sizes);
    slide(b, {}, x, weight, o.bias, axes, o.groups, part);
    if (phases > 1) b.copy(part, out, true);
  }
}

void transposed_convolution(Builder& b, const Operands& o) {
  // The kernel's vectors run along the outputs or the inputs of a group, so one must be enough.
  const std::int64_t inputs = o.x.sizes[1] / o.groups;
  const bool is_narrow = o.out.sizes[1] / o.groups < 6 && inputs < 16;
  auto reach = static_cast<double>(inputs);
  for (const WindowAxis& axis : o.axes) {
    reach *= static_cast<double>(axis.window) * static_cast<double>(axis.dilation);
  }
  if (is_narrow || reach > kLargestFilter) return transposed_by_phases(b, o);
  slide(b, {.transposed = true}, o.x, o.weight, o.bias, o.axes, o.groups, o.out);
}

template <bool Transposed>
void convolution(Builder& b) {
  const Operands operands = read_operands(b, b.result());
  if (!b.accepted()) return;
  const bool is_transposed = Transposed || b.number("transposed", 0) != 0;
  // In 16 bits, eager rounds the sums of a transposed one as they grow.
  if (const auto narrow = b.widened_from())
    b.require(!is_transposed && !has_native_products(*narrow));
  if (is_transposed) return transposed_convolution(b, operands);
  forward_convolution(b, operands);
}

// A weight's gradient is a convolution too. Images and channels change places, as do steps and
// dilations, and the result's gradient is the filter.
void weight_gradient(Builder& b, const Operands& o, const Array& x, const Array& given,
                     const Array& out) {
  // The windows of a block must fit the second-level cache, so the images go in parts.
  constexpr std::int64_t kLargestSum = std::int64_t{1} << 14;
  constexpr std::int64_t kMostParts = 16;
  const auto swapped = [](const Array& array) { return array.permuted({1, 0, 2, 3, 4}); };
  const std::int64_t images = given.sizes[0];
  const std::int64_t part = kLargestSum / (given.elements() / given.sizes[1] / images);
  if (!b.require(part * kMostParts >= images)) return;
  Axes axes = o.axes;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    std::swap(axes[i].step, axes[i].dilation);
    axes[i].window = given.sizes[2 + i];
  }
  Array total;
  for (std::int64_t first = 0; first < images; first += part) {
    const std::int64_t count = std::min(part, images - first);
    const Array sums = b.temporary(swapped(out).sizes);
    slide(b, {}, swapped(x.narrow(0, first, count)), swapped(given.narrow(0, first, count)), {},
          axes, 1, sums);
    total = first == 0 ? sums : b.map(Op::Add, {total, sums});
  }
  b.copy(swapped(total), out, o.groups > 1);
}

void convolution_gradients(Builder& b) {
  const Operands o = read_operands(b, b.input("grad_output"));
  // Each group takes a kernel of its own. ATen is faster with very many, or if single channels
  // step.
  constexpr std::int64_t kMostGroups = 128;
  if (!b.accepted()) return;
  const bool is_depthwise = o.groups > 1 && o.groups == o.x.sizes[1];
  if (!b.require(o.groups <= kMostGroups && (!is_depthwise || o.axes[2].step == 1) &&
                 b.number("transposed", 0) == 0))
    return;
  const Array& given = o.out;
  b.compute_in(at::kFloat);
  if (b.gives(0)) {
    Operands back = o;
    back.x = given;
    back.out = with_all_axes(b.result(0), o.count);
    transposed_convolution(b, back);
  }
  for (std::int64_t group = 0; b.gives(1) && group < o.groups; ++group) {
    const auto own = [&](const Array& array, std::int64_t dim) {
      const std::int64_t channels = array.sizes[dim] / o.groups;
      return array.narrow(dim, group * channels, channels);
    };
    weight_gradient(b, o, own(o.x, 1), own(given, 1), own(with_all_axes(b.result(1), o.count), 0));
  }
  if (!b.gives(2)) return;
  const Array total = b.reduce(kernels::Reduction::Sum, given, Dims().set().reset(1));
  b.copy(total.squeeze(4).squeeze(3).squeeze(2).squeeze(0), b.result(2));
}

// ---- Pools ----

void pool(Builder& b, Combine combine, const Array& x, const Axes& axes, const Array& out,
          double divisor = 1) {
  b.require(x.dtype == at::kFloat);
  slide(b, {.combine = combine, .divisor = static_cast<float>(divisor)}, x, {}, {}, axes,
        x.sizes[1], out);
}

Axes read_pool_axes(Builder& b, std::int64_t count) {
  Axes axes;
  read_axes(b, "kernel_size", count, &WindowAxis::window, axes);
  read_axes(b, "kernel_size", count, &WindowAxis::step, axes);
  read_axes(b, "stride", count, &WindowAxis::step, axes);
  read_axes(b, "padding", count, &WindowAxis::padding, axes);
  read_axes(b, "dilation", count, &WindowAxis::dilation, axes);
  return axes;
}

double window_size(const Axes& axes) {
  return static_cast<double>(axes[0].window * axes[1].window * axes[2].window);
}

// The dimensions that a single window covers, if it does nothing along the others.
std::optional<Dims> covered_dims(const Array& x, const Axes& axes, const Array& out) {
  Dims dims;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const WindowAxis& axis = axes[i];
    dims[2 + i] = axis.window == x.sizes[2 + i] && axis.dilation == 1 && out.sizes[2 + i] == 1;
    if (axis.padding != 0 || !(dims[2 + i] || (axis.window == 1 && axis.step == 1))) return {};
  }
  return dims;
}

// Where windows overlap in depth, a pool takes each plane once, and then pools the planes.
void pool_any(Builder& b, Combine combine, const Array& x, const Axes& axes, const Array& out,
              double divisor = 1) {
  if (!b.require(x.rank() == 5 && out.rank() == 5 && x.dtype == at::kFloat)) return;
  // A reduction is more accurate than a pool, and faster unless that has whole vectors of channels.
  constexpr double kLargestCovering = 64;
  const bool is_short =
      x.strides[1] == kFloatBytes && x.sizes[1] >= 16 && window_size(axes) <= kLargestCovering;
  if (const std::optional<Dims> dims = covered_dims(x, axes, out); dims && !is_short) {
    if (combine == Combine::Max) return b.copy(b.reduce(kernels::Reduction::Max, x, *dims), out);
    return b.copy(b.map(Op::Div, {b.reduce(kernels::Reduction::Sum, x, *dims), divisor}), out);
  }
  const WindowAxis& depth = axes[0];
  if (depth.window <= depth.step) return pool(b, combine, x, axes, out, divisor);
  c10::DimVector sizes = out.sizes;
  sizes[2] = x.sizes[2];
  const Array planes = b.temporary_like(out, sizes);
  pool(b, combine, x, {WindowAxis(), axes[1], axes[2]}, planes);
  pool(b, combine, planes, {depth, WindowAxis(), WindowAxis()}, out, divisor);
}

template <int Count>
void max_pool(Builder& b) {
  // In one dimension ATen has a kernel that is as fast on short windows.
  constexpr std::int64_t kLargestLines = std::int64_t{1} << 14;
  const Array x = with_all_axes(b.input("self"), Count);
  const Axes axes = read_pool_axes(b, Count);
  b.require(Count > 1 || x.elements() < kLargestLines || axes[2].window >= 16);
  pool_any(b, Combine::Max, x, axes, with_all_axes(b.result(), Count));
}

void max_pool_with_indices(Builder& b) {
  const Array x = with_all_axes(b.input("self"), 2);
  const Array peaks = with_all_axes(b.result(0), 2);
  const Array& places = b.result(1);
  Axes axes = read_pool_axes(b, 2);
  // With a dilation, a window may lie wholly in the padding.
  if (!b.require(peaks.access().is_adjacent_floats() &&
                 places.access().is_adjacent(places.item_size()) && axes[1].dilation == 1 &&
                 axes[2].dilation == 1))
    return;
  pool(b, Combine::Max, x, axes, peaks);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    axes[i].input = x.sizes[2 + i];
    axes[i].output = peaks.sizes[2 + i];
  }
  b.add(kernels::Routine(kernels::Peaks{x.sizes[0] * x.sizes[1], axes[1], axes[2]}), x.elements(),
        {b.row_major(x).access(), peaks.access(), places.access()});
}

Array window_sums(Builder& b, const Array& x, const Axes& axes, const Array& like) {
  const Array sums = b.temporary_like(like, like.sizes);
  pool_any(b, Combine::Sum, x, axes, sums);
  return sums;
}

template <int Count>
void average_pool(Builder& b) {
  const Array x = with_all_axes(b.input("self"), Count);
  const Array out = with_all_axes(b.result(), Count);
  const Axes axes = read_pool_axes(b, Count);
  const bool counts_padding = b.number("count_include_pad", 1) != 0;
  // What counts is a box of ones, and most often it holds every window whole.
  c10::DimVector box = {1, 1, 0, 0, 0};
  Axes in_box = axes;
  bool is_whole = true;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    WindowAxis& axis = in_box[i];
    box[2 + i] = x.sizes[2 + i] + (counts_padding ? 2 * std::exchange(axis.padding, 0) : 0);
    is_whole &= axis.padding == 0 && (out.sizes[2 + i] - 1) * axis.step + axis.window <= box[2 + i];
  }
  if (is_whole || b.has("divisor_override")) {
    return pool_any(b, Combine::Sum, x, axes, out, b.number("divisor_override", window_size(axes)));
  }
  const Array ones = b.temporary(box);
  b.copy(1.0, ones);
  const Array counts = window_sums(b, ones, in_box, out.narrow(0, 0, 1).narrow(1, 0, 1));
  b.copy(b.map(Op::Div, {window_sums(b, x, axes, out), counts}), out);
}

// Only where the windows are alike and evenly spaced.
template <int Count, Combine How>
void adaptive_pool(Builder& b) {
  const Array x = with_all_axes(b.input("self"), Count);
  const Array out = with_all_axes(b.result(), Count);
  // To a single pixel, ATen pools any number of dimensions.
  if (!b.require(b.result().rank() <= Count + 2)) return;
  Axes axes;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t from = x.sizes[2 + i];
    const std::int64_t to = out.sizes[2 + i];
    WindowAxis& axis = axes[i];
    axis.window = (from + to - 1) / to;
    axis.step = from / to;
    for (std::int64_t at = 1; at < to && b.accepted(); ++at) {
      b.require(at * from / to == at * axis.step &&
                ((at + 1) * from + to - 1) / to == at * axis.step + axis.window);
    }
    b.require(axis.step > 0);
  }
  if (b.accepted()) pool_any(b, How, x, axes, out, window_size(axes));
}

constexpr Rule kConvolutionRules[] = {
    {"conv1d", convolution<false>},
    {"conv2d", convolution<false>},
    {"conv3d", convolution<false>},
    {"convolution", convolution<false>},
    {"convolution_backward", convolution_gradients},
    {"conv_transpose1d", convolution<true>},
    {"conv_transpose2d", convolution<true>},
    {"conv_transpose3d", convolution<true>},

    {"max_pool1d", max_pool<1>},
    {"max_pool2d", max_pool<2>},
    {"max_pool3d", max_pool<3>},
    {"max_pool2d_with_indices", max_pool_with_indices},
    {"avg_pool1d", average_pool<1>},
    {"avg_pool2d", average_pool<2>},
    {"avg_pool3d", average_pool<3>},
    {"adaptive_avg_pool1d", adaptive_pool<1, Combine::Sum>},
    {"adaptive_avg_pool2d", adaptive_pool<2, Combine::Sum>},
    {"_adaptive_avg_pool2d", adaptive_pool<2, Combine::Sum>},
    {"adaptive_avg_pool3d", adaptive_pool<3, Combine::Sum>},
    {"adaptive_max_pool1d", adaptive_pool<1, Combine::Max>},
    {"adaptive_max_pool2d", adaptive_pool<2, Combine::Max>},
    {"adaptive_max_pool3d", adaptive_pool<3, Combine::Max>},
};

}  // namespace

std::span<const Rule> convolution_rules() { return kConvolutionRules; }

}  // namespace slipstream::compile
