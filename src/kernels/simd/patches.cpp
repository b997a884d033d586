// A copy is written from its start to its end in whole vectors, which run on into what comes next.
#include "kernels/simd/patches.h"

#include "kernels/simd/quads.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// Each team has a list of its taps, and with more than this those would take too much memory.
constexpr int64_t kMostTrimmedTaps = 512;

// For a `size` of either sign.
SLIPSTREAM_INLINE int64_t ceiling_of(int64_t size, int64_t unit) {
  if (unit == 1) return size;
  return size > 0 ? divide_up(size, unit) : size / unit;
}

WindowAxis axis_of(const ConvolutionShape& shape, int index) {
  if (index == 0) return {shape.images, shape.images, 1, 1, 1, 0, shape.image_stride};
  return index == 1 ? shape.depth : index == 2 ? shape.height : shape.width;
}

}  // namespace

Boxes::Boxes(const ConvolutionShape& shape, int64_t pixels) {
  for (int i = kBoxAxes; i-- > 0;) {
    const WindowAxis axis = axis_of(shape, i);
    const int64_t unit = shape.transposed && pixels >= axis.step ? axis.step : 1;
    totals_[i] = axis.output;
    sizes_[i] = min(even_piece(axis.output, max<int64_t>(pixels, 1), unit), axis.output);
    pixels = sizes_[i] == axis.output ? (pixels + axis.output / 2) / axis.output : 1;
    count_ *= divide_up(axis.output, sizes_[i]);
  }
}

Box Boxes::operator[](int64_t index) const {
  Box box{{}, {}, 0, 1};
  int64_t within = 1;
  for (int i = kBoxAxes; i-- > 0; within *= totals_[i]) {
    const int64_t along = divide_up(totals_[i], sizes_[i]);
    box.first[i] = index % along * sizes_[i];
    box.count[i] = min(sizes_[i], totals_[i] - box.first[i]);
    box.first_pixel += box.first[i] * within;
    box.pixels *= box.count[i];
    index /= along;
  }
  return box;
}

Patch::Patch(const ConvolutionShape& shape, const Box& box, PatchChannels channels, Trim trim)
    : shape_(shape),
      box_(box),
      channels_(channels),
      is_copied_(channels.pitch != channels.count || channels.repeats != 1 ||
                 (shape.channel_stride != 1 && channels.count != 1)) {
  for (int i = 0; i < kBoxAxes; ++i) {
    Axis& axis = axes_[i];
    const WindowAxis window = axis_of(shape, i);
    const int64_t reach = (window.window - 1) * window.dilation;
    axis = {window,      box.first[i] * window.step - window.padding,
            1,           (box.count[i] - 1) * window.step + reach + 1,
            1,           1,
            window.step, window.dilation};
    if (shape.transposed) {
      axis.start = ceiling_of(box.first[i] + window.padding - reach, window.step);
      axis.length = (box.count[i] - 1 + reach) / window.step + 1;
      axis.apart = window.step;
      axis.pixel_step = axis.tap_step = 1;
    }
  }
  // A narrow group among many channels would fall in few sets of the cache, which each tap then
  // fills anew.
  const WindowAxis& width = shape.width;
  is_copied_ |= trim == Trim::WhereItPays && width.window > 1 && width.stride % 128 == 0 &&
                width.stride >= 8 * channels.count;
  if (trim == Trim::WhereItPays) choose_trims();
  int64_t floats = channels.pitch;
  for (int i = kBoxAxes; i-- > 0;) {
    Axis& axis = axes_[i];
    if (is_copied_ && !shape.transposed && axis.window.window * box.count[i] < axis.length) {
      axis.pieces = axis.window.window;
      axis.length = axis.tap_step = box.count[i];
      axis.spacing = axis.window.step;
      axis.pixel_step = 1;
    }
    axis.pixel_step *= is_copied_ ? floats : axis.window.stride;
    axis.tap_step *= is_copied_ ? floats : axis.window.stride;
    floats *= axis.pieces * axis.length;
  }
}

// Tries each choice of axes. The work of all teams is a product of sums along the axes.
void Patch::choose_trims() {
  // For each team, a tile has about so many idle rows, or their worth in starting up.
  constexpr double kIdleRows = 3;
  constexpr double kCostOfCopying = 1.03;
  struct Taps {
    double of_pixels = 0;
    double of_teams = 0;
  };
  Taps taps[kBoxAxes][2];
  bool overhangs[kBoxAxes] = {};
  const bool may_trim = taps_of(shape_) <= kMostTrimmedTaps;
  for (int i = 1; i < kBoxAxes; ++i) {
    Axis& axis = axes_[i];
    overhangs[i] = axis.start < 0 || axis.start + axis.length > axis.window.input;
    for (int trimmed = 0; trimmed <= static_cast<int>(may_trim && overhangs[i]); ++trimmed) {
      axis.is_trimmed = trimmed != 0;
      for (int64_t remainder = 0; remainder < min(axis.apart, box_.count[i]); ++remainder) {
        for (int64_t first = remainder, end = 0; first < box_.count[i]; first = end) {
          end = team_end(i, first);
          int64_t met = 0;
          for (int64_t tap = 0, offset = 0; tap < axis.window.window; ++tap) {
            met += static_cast<int>(find_tap(i, first, tap, offset));
          }
          taps[i][trimmed].of_pixels +=
              static_cast<double>(met * ceiling_of(end - first, axis.apart));
          taps[i][trimmed].of_teams += static_cast<double>(met);
        }
      }
    }
  }
  const bool must_copy = is_copied_;
  for (unsigned choice = 0; choice < (may_trim ? 1U << kBoxAxes : 1); choice += 2) {
    Taps all{static_cast<double>(box_.count[0]), kIdleRows};
    bool copies = must_copy;
    for (int i = 1; i < kBoxAxes; ++i) {
      const bool trimmed = overhangs[i] && (choice >> i & 1) != 0;
      all.of_pixels *= taps[i][static_cast<int>(trimmed)].of_pixels;
      all.of_teams *= taps[i][static_cast<int>(trimmed)].of_teams;
      copies |= overhangs[i] && !trimmed;
    }
    const double work = (all.of_pixels + all.of_teams) * (copies != must_copy ? kCostOfCopying : 1);
    if (choice != 0 && work >= work_) continue;
    work_ = work;
    is_copied_ = copies;
    for (int i = 1; i < kBoxAxes; ++i) axes_[i].is_trimmed = overhangs[i] && (choice >> i & 1) != 0;
  }
}

int64_t Patch::floats() const {
  int64_t floats = channels_.pitch;
  for (int i = 0; i < kBoxAxes; ++i) {
    const int64_t length = axes_[i].pieces * axes_[i].length;
    floats *= shape_.transposed ? length : min(length, axes_[i].window.window * box_.count[i]);
  }
  return round_up(floats + kLanes, kLanes);
}

inline float* Patch::pad(int64_t pixels, float* to) const {
  const int64_t floats = pixels * channels_.pitch;
  for (int64_t at = 0; at < floats; at += kLanes) store(to + at, Vec{});
  return to + floats;
}

// `from` is at the input's first channel.
float* Patch::copy_pixels(const float* from, int64_t step, int64_t count, float* to) const {
  const auto [first, channels, pitch, repeats] = channels_;
  const int64_t stride = shape_.channel_stride;
  if (repeats == 1 && (stride == 1 || (channels == 1 && step == 1 && pitch == 1))) {
    const bool is_dense = step == channels && pitch == channels;
    const int64_t length = is_dense ? count * channels : channels;
    from += first * stride;
    for (int64_t pixel = 0; pixel < (is_dense ? 1 : count); ++pixel, from += step) {
      float* into = to + pixel * pitch;
      int64_t c = 0;
      for (; c + kLanes <= length; c += kLanes) store(into + c, load(from + c));
      if (c < length) store(into + c, load_first(from + c, static_cast<int>(length - c)));
    }
  } else if (repeats == 1 && step == 1 && count >= 4) {
    // The last channels go first, since their vector may run on into the next pixel.
    for (int64_t c = (channels - 1) / kLanes * kLanes; c >= 0; c -= kLanes) {
      const LaneRows rows(from + (first + c) * stride, stride, min<int64_t>(channels - c, kLanes));
      for (int64_t next = 0; next < count; next += 4) {
        const int64_t pixel = min(next, count - 4);
        Vec four[4];
        rows.read_four(pixel, four);
        SLIPSTREAM_UNROLL
        for (int i = 0; i < 4; ++i) store(to + (pixel + i) * pitch + c, four[i]);
      }
    }
  } else {
    if (pitch > channels) pad(count, to);
    for (int64_t c = 0; c < channels; ++c) {
      const float* source = from + (first + c) / repeats * stride;
#pragma GCC unroll 4
      for (int64_t pixel = 0; pixel < count; ++pixel) to[pixel * pitch + c] = source[pixel * step];
    }
  }
  return to + count * pitch;
}

template <int Index>
float* Patch::copy(const float* from, float* to) const {
  const Axis& axis = axes_[Index];
  int64_t within = 1;
  for (int i = Index + 1; i < kBoxAxes; ++i) within *= axes_[i].pieces * axes_[i].length;
  for (int64_t piece = 0; piece < axis.pieces; ++piece) {
    const int64_t start = axis.start + piece * axis.window.dilation;
    const int64_t begin = min(max<int64_t>(ceiling_of(-start, axis.spacing), 0), axis.length);
    const int64_t end =
        min(max(ceiling_of(axis.window.input - start, axis.spacing), begin), axis.length);
    const int64_t step = axis.spacing * axis.window.stride;
    const int64_t offset = start * axis.window.stride;
    to = pad(begin * within, to);
    if constexpr (Index + 1 < kBoxAxes) {
      for (int64_t i = begin; i < end; ++i) to = copy<Index + 1>(from + (offset + i * step), to);
    } else if (begin < end) {
      to = copy_pixels(from + (offset + begin * step), step, end - begin, to);
    }
    to = pad((axis.length - end) * within, to);
  }
  return to;
}

const float* Patch::read(const float* input, float* room) const {
  if (is_copied_) {
    copy<0>(input, room);
    return room;
  }
  for (const Axis& axis : axes_) input += axis.start * axis.window.stride;
  return input + channels_.first * shape_.channel_stride;
}

int64_t Patch::most_teams() const {
  if (taps_of(shape_) > kMostTrimmedTaps) return 1;
  int64_t teams = 1;
  for (int i = 1; i < kBoxAxes; ++i) {
    const WindowAxis& window = axes_[i].window;
    const int64_t reach = (window.window - 1) * window.dilation;
    const bool is_padded = shape_.transposed || window.padding > 0 ||
                           (window.output - 1) * window.step + reach >= window.input;
    if (is_padded) teams *= min(box_.count[i], 2 * window.window + 1);
  }
  return teams;
}

// A team ends at the first pixel for which a tap enters or leaves the input.
int64_t Patch::team_end(int index, int64_t first) const {
  const Axis& axis = axes_[index];
  const WindowAxis& window = axis.window;
  int64_t end = box_.count[index];
  if (!axis.is_trimmed || index == 0) return end;
  const int64_t pixel = box_.first[index] + first;
  for (int64_t tap = 0; tap < window.window; ++tap) {
    const int64_t shift = tap * window.dilation - window.padding;
    if (shape_.transposed && (pixel - shift) % window.step != 0) continue;
    const int64_t position =
        shape_.transposed ? (pixel - shift) / window.step : pixel * window.step + shift;
    if (position >= window.input) continue;
    const int64_t left = position < 0 ? -position : window.input - position;
    end =
        min(end, first + (shape_.transposed ? left * window.step : ceiling_of(left, window.step)));
  }
  return end;
}

Team Patch::first_team() const {
  Team team{};
  for (int i = 0; i < kBoxAxes; ++i) team.end[i] = team_end(i, 0);
  return team;
}

bool Patch::advance(Team& team) const {
  for (int i = kBoxAxes; i-- > 0;) {
    const int64_t apart = axes_[i].apart;
    const int64_t remainder = team.first[i] % apart + 1;
    const bool is_last = team.end[i] == box_.count[i];
    const bool wraps = is_last && remainder == min(apart, box_.count[i]);
    team.first[i] = wraps ? 0 : is_last ? remainder : team.end[i];
    team.end[i] = team_end(i, team.first[i]);
    if (!wraps) return true;
  }
  return false;
}

Spot* Patch::list_pixels(const Team& team, Spot* to) const {
  const auto each = [&](int i, Spot outer, auto visit) __attribute__((always_inline)) {
    const int64_t apart = axes_[i].apart;
    const int64_t step = axes_[i].pixel_step;
    const int64_t end = team.end[i];
    outer.index *= box_.count[i];
    // The taps of a transposed convolution are found from a team's first pixel.
    if (!shape_.transposed) outer.offset += team.first[i] * step;
    for (int64_t at = team.first[i]; at < end; at += apart, outer.offset += step) {
      visit(Spot{outer.offset, outer.index + at});
    }
  };
  each(0, {0, 0}, [&](Spot image) {
    each(1, image, [&](Spot plane) {
      each(2, plane, [&](Spot row) { each(3, row, [&](Spot pixel) { *to++ = pixel; }); });
    });
  });
  return to;
}

// Adds to `offset` where the tap lies. Returns whether that pixel of the box meets it.
inline bool Patch::find_tap(int index, int64_t pixel, int64_t tap, int64_t& offset) const {
  const Axis& axis = axes_[index];
  const WindowAxis& window = axis.window;
  const int64_t shift = tap * window.dilation - window.padding;
  pixel += box_.first[index];
  if (shape_.transposed && (pixel - shift) % window.step != 0) return false;
  const int64_t position =
      shape_.transposed ? (pixel - shift) / window.step : pixel * window.step + shift;
  offset += (shape_.transposed ? position - axis.start : tap) * axis.tap_step;
  return !axis.is_trimmed || (position >= 0 && position < window.input);
}

Spot* Patch::list_taps(const Team& team, Spot* to) const {
  const auto each = [&](int i, Spot outer, auto visit) __attribute__((always_inline)) {
    const int64_t count = axes_[i].window.window;
    for (int64_t tap = 0; tap < count; ++tap) {
      Spot spot{outer.offset, outer.index * count + tap};
      if (find_tap(i, team.first[i], tap, spot.offset)) visit(spot);
    }
  };
  each(1, {0, 0}, [&](Spot plane) {
    each(2, plane, [&](Spot row) { each(3, row, [&](Spot tap) { *to++ = tap; }); });
  });
  return to;
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
